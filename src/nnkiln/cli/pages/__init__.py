"""The pages that `inspect --html` and `compare --html` write."""

from nnkiln.cli.pages.comparison import comparison_page
from nnkiln.cli.pages.document import write_page
from nnkiln.cli.pages.inspection import inspection_page

__all__ = ["comparison_page", "inspection_page", "write_page"]
