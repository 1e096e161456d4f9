"""What every source of samples yields, before it is prepared for a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from nnkiln.ir.types import Array

Notes = Callable[[str], None]
Part = Array | Path
Parts = Mapping[str, Part] | tuple[Part, ...]  # by the inputs' names, or in their order


class Record(NamedTuple):
    name: str  # within its data set
    place: Path  # for messages; a file, or words that stand where a file's name would
    parts: Parts


class Records(Protocol):
    """Can be iterated again and again, with the same result."""

    @property
    def count(self) -> int | None: ...

    def __iter__(self) -> Iterator[Record]: ...
