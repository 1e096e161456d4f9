"""Feeds damaged models to nnkiln. See README.md."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # The tests' generators make the seeds.
os.environ["NNKILN_CACHE"] = ""
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
