"""What a region of memory holds while code is lifted: values of a graph, under windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import bitcast, sliced
from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import Array, DType
from nnkiln.layers.movement.basics import broadcast_to
from nnkiln.targets.stackvm.lifting.arranging import arranged
from nnkiln.targets.stackvm.tensors import Window

# Tracing takes some 40 bytes for each element, so a wild window must not be traced.
_MOST_TRACED = 1 << 24
# Each access looks at all of them, so lifting would otherwise grow with the code's square.
_MOST_PIECES = 1 << 13


class _Piece(NamedTuple):
    window: Window
    value: Value
    low: int
    high: int


@dataclass(slots=True)
class Contents:
    """Addresses count from the start of the region. What was never written is zero."""

    b: Builder
    pieces: list[_Piece] = field(default_factory=list)  # the oldest first

    def write(self, window: Window, value: Value) -> None:
        if not window.size:
            return
        start, end = _extent(window)
        if window.is_dense:
            self.pieces = [old for old in self.pieces if old.low < start or end < old.high]
        if len(self.pieces) == _MOST_PIECES:
            raise UnsupportedError(f"it writes one buffer in over {_MOST_PIECES:,} pieces")
        self.pieces.append(_Piece(window, value, start, end))

    def read(self, window: Window) -> Value:
        pieces = self._under(window)
        if not pieces:
            return broadcast_to(self.b, constant(0, window.dtype), window.shape)
        newest = pieces[-1]
        if _has_same_elements(newest.window, window):
            return self.b.reshape(newest.value, window.shape)
        data = newest.value.data
        if data is not None and _covers(newest.window, window):
            return constant(_viewed(data, window, window.address - newest.window.address))
        return self._traced(window, pieces)

    def _under(self, window: Window) -> list[_Piece]:
        """The pieces that may show through a window."""
        start, end = _extent(window)
        found = []
        for piece in reversed(self.pieces):
            if piece.low < end and start < piece.high and start < end:
                found.append(piece)
                if _covers(piece.window, window):
                    break
        return found[::-1]

    def _traced(self, window: Window, pieces: Sequence[_Piece]) -> Value:
        """Finds where each unit came from. A unit divides all sizes of elements and all offsets."""
        sizes = (piece.window.dtype.itemsize for piece in pieces)
        shifts = (piece.window.address - window.address for piece in pieces)
        unit = math.gcd(window.dtype.itemsize, *sizes, *shifts)
        which, places = _origins(window, pieces, unit)
        showing = [pieces[index - 1] for index in np.unique(which) if index]
        if 0 < len(showing) < len(pieces):
            return self._traced(window, showing)
        is_whole = unit == window.dtype.itemsize
        dtype = window.dtype if is_whole else _unsigned(unit)
        sources = [constant(0, dtype), *(_split(self.b, piece.value, dtype) for piece in pieces)]
        if is_whole:
            return arranged(self.b, sources, which[..., 0], places[..., 0])
        return _fused(self.b, arranged(self.b, sources, which, places), window.dtype)


def _extent(window: Window) -> tuple[int, int]:
    return window.address + window.low, window.address + window.high


def _covers(outer: Window, inner: Window) -> bool:
    (start, end), (low, high) = _extent(outer), _extent(inner)
    return start <= low and high <= end and outer.is_dense


def _has_same_elements(one: Window, other: Window) -> bool:
    if (one.address, one.dtype, one.size) != (other.address, other.dtype, other.size):
        return False
    return one == other or (one.is_dense and other.is_dense)


def _viewed(data: Array, window: Window, offset: int) -> Array:
    """The bytes are copied, because they may not be aligned."""
    stored = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return window.view(stored[offset + window.low : offset + window.high].copy(), -window.low)


def _origins(window: Window, pieces: Sequence[_Piece], unit: int) -> tuple[Array, Array]:
    """For each unit of each element: its piece, counted from 1, and its place in that."""
    start, end = _extent(window)
    windows = [window, *(piece.window for piece in pieces)]
    if (
        max(end - start, *(each.size * each.dtype.itemsize for each in windows))
        > unit * _MOST_TRACED
    ):
        raise UnsupportedError(f"it rearranges a tensor of over {_MOST_TRACED:,} elements")

    def units(each: Window) -> Array:
        count = each.dtype.itemsize // unit
        firsts = (each.address - start) // unit + each.offsets() * count
        return np.asarray(firsts[..., np.newaxis] + np.arange(count))

    which, places = np.zeros((2, (end - start) // unit), np.int32)
    for number, piece in enumerate(pieces, 1):
        written = units(piece.window).ravel()
        inside = np.flatnonzero((written >= 0) & (written < len(which)))
        which[written[inside]], places[written[inside]] = number, inside
    read = units(window)
    return which[read], places[read]


def _unsigned(size: int) -> DType:
    return np.dtype(f"u{size}")


def _split(b: Builder, x: Value, dtype: DType) -> Value:
    """The same bytes as elements that are no wider, the lowest first."""
    if x.dtype.itemsize == dtype.itemsize:
        return bitcast(b, x, dtype)
    bits = bitcast(b, b.reshape(x, (x.type.size, 1)), _unsigned(x.dtype.itemsize))
    shifts = constant(range(0, 8 * x.dtype.itemsize, 8 * dtype.itemsize), bits.dtype)
    parts = b.cast(b.op("logical_right_shift", bits, shifts), _unsigned(dtype.itemsize))
    return bitcast(b, parts, dtype)


def _fused(b: Builder, parts: Value, dtype: DType) -> Value:
    """The unsigned parts along the last axis as one element."""
    *shape, count = parts.shape
    wide = b.cast(parts, _unsigned(dtype.itemsize))
    shifts = constant(range(0, 8 * dtype.itemsize, 8 * parts.dtype.itemsize), wide.dtype)
    shifted = b.op("logical_left_shift", wide, shifts)
    columns = (sliced(b, shifted, len(shape), index, 1) for index in range(count))
    bits = functools.reduce(functools.partial(b.op, "bitwise_or"), columns)
    return bitcast(b, b.reshape(bits, shape), dtype)
