"""Exact sets of bytes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend.tiles import Tile


class Bytes(NamedTuple):
    """`total` of them, between the two addresses."""

    total: int
    start: int
    end: int

    def __str__(self) -> str:
        whole = f"bytes {self.start} to {self.end}"
        return whole if self.total == self.end - self.start else f"{self.total} of the {whole}"


def shared(a: Tile, b: Tile) -> Bytes | None:
    (starts, ends), (others, other_ends) = _spans(a), _spans(b)
    firsts = np.searchsorted(other_ends, starts, "right")
    counts = np.searchsorted(others, ends) - firsts
    if not counts.any():
        return None
    mine = np.repeat(np.arange(starts.size), counts)
    theirs = firsts[mine] + np.arange(mine.size) - (np.cumsum(counts) - counts)[mine]
    lows = np.maximum(starts[mine], others[theirs])
    highs = np.minimum(ends[mine], other_ends[theirs])
    return Bytes(int((highs - lows).sum()), int(lows[0]), int(highs[-1]))


def _spans(tile: Tile) -> tuple[Array, Array]:
    """Its runs, with those that overlap joined."""
    starts, length = tile.runs()
    is_apart = np.diff(starts) > length
    return starts[np.append(True, is_apart)], starts[np.append(is_apart, True)] + length


class ByteMap:
    """Which bytes of a range are marked."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._marks = start, np.zeros(end - start, np.bool_)

    def mark(self, tile: Tile) -> None:
        windows, rows = self._windows(tile)
        windows[rows] = True

    def has_any(self, tile: Tile) -> bool:
        windows, rows = self._windows(tile)
        return bool(windows[rows].any())

    def missing(self, tile: Tile) -> Bytes | None:
        """Of its valid elements. What pads a block reaches no result, so it may be unmarked."""
        windows, rows = self._windows(tile)
        if windows[rows].all():
            return None
        valid = ByteMap(tile.address, tile.end)
        for piece in _unpadded(tile):
            valid.mark(piece)
        absent = valid._marks & ~self._marks[tile.address - self._start : tile.end - self._start]
        if not (total := int(np.count_nonzero(absent))):
            return None
        return Bytes(
            total, tile.address + int(absent.argmax()), tile.end - int(absent[::-1].argmax())
        )

    def _windows(self, tile: Tile) -> tuple[Array, Array | int]:
        """A row for a run at each address, and the rows that are the tile's."""
        starts, length = tile.runs()
        shape = self._marks.size - length + 1, length
        windows = np.ndarray(shape, np.bool_, self._marks, 0, (1, 1))
        return windows, starts - self._start if starts.size > 1 else int(starts[0]) - self._start


def _unpadded(tile: Tile) -> Iterator[Tile]:
    """Strided tiles that together are its valid elements: each axis has whole blocks and a rest."""
    pieces_of_axes = []
    for size, (outer, block, inner) in zip(tile.shape, tile.axes, strict=True):
        whole, rest = divmod(size, block)
        pieces = (0, (whole, block), (outer, inner)), (whole * outer, (rest,), (inner,))
        pieces_of_axes.append([piece for piece in pieces if all(piece[1])])
    for chosen in itertools.product(*pieces_of_axes):
        shape = [count for _, counts, _ in chosen for count in counts]
        strides = [stride for _, _, steps in chosen for stride in steps]
        yield tile.viewed(shape, strides, sum(offset for offset, _, _ in chosen))
