"""A tile: which bytes of which memory hold each element of an operand.

One rule covers all layouts. An axis is cut into blocks, and index i lies at
(i // block) * outer + (i % block) * inner elements. Row-major axes have blocks of 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.sizes import ceil_div, rounded_up
from nnkiln.ir.types import Array, DType, Shape
from nnkiln.targets.ascend.chips import BLOCK, FRACTAL_ROWS
from nnkiln.targets.strides import row_major_strides

DTYPES: dict[str, DType] = {
    "bool": np.dtype(np.bool_),
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "i4": np.dtype(ml_dtypes.int4),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_HALF_BYTES = (DTYPES["e2m1"], DTYPES["i4"])


class Axis(NamedTuple):
    outer: int
    block: int = 1
    inner: int = 0


@dataclass(frozen=True, slots=True)
class Tile:
    """`shape` is the valid part. A blocked axis is accessed to the end of its last block."""

    memory: str
    address: int  # in bytes
    dtype: DType
    shape: Shape
    layout: str = "nd"
    strides: Shape | None = None  # of "nd", in elements; else dense, but for rows padded on chip
    room: Shape | None = None  # the shape that the layout was made for, if it is not `shape`
    buffer: str = ""  # what reports call it
    rank: int | None = None  # whose GM it is in, if it is another rank's
    core: int | None = None  # which of a cluster's vector cores, for a cube core's access to UB

    @property
    def axes(self) -> tuple[Axis, ...]:
        if self.strides is not None:
            return tuple(map(Axis, self.strides))
        return _axes(self.layout, self.room or self.shape, self.dtype, self.memory == "GM")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of its valid elements."""
        return ceil_div(self.size * bits(self.dtype), 8)

    @property
    def end(self) -> int:
        """The address after its last byte."""
        return self.address + _extent(self.shape, self.axes, self.dtype)

    def part(self, start: Sequence[int], shape: Sequence[int]) -> Tile:
        """A box of it. Along a blocked axis, the box must start where a block does."""
        offset = 0
        for index, axis in zip(start, self.axes, strict=True):
            assert not index % axis.block, (self, start)
            offset += index // axis.block * axis.outer
        room = None if self.strides is not None else self.room or self.shape
        address = self.address + offset * bits(self.dtype) // 8
        # `replace` would take three times as long, and the compiler calls this for every operand.
        geometry = tuple(shape), self.layout, self.strides, room
        return Tile(self.memory, address, self.dtype, *geometry, self.buffer, self.rank, self.core)

    def viewed(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tile:
        """The same memory under other strides, from `offset` elements on."""
        address = self.address + offset * bits(self.dtype) // 8
        return replace(
            self,
            address=address,
            shape=tuple(shape),
            strides=tuple(strides),
            layout="nd",
            room=None,
        )

    def runs(self) -> tuple[Array, int]:
        """Exactly the bytes that it covers: the rising addresses of some runs, and their length."""
        starts, length = _runs(self.shape, self.axes, self.dtype)
        return starts + self.address, length


def bits(dtype: DType) -> int:
    return 4 if dtype in _HALF_BYTES else 8 * dtype.itemsize


def per_block(dtype: DType) -> int:
    """C0: the elements in 32 bytes."""
    return 8 * BLOCK // bits(dtype)


def split(shape: Shape, axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """A count and a stride for each axis, or for a blocked one, for its blocks and within them."""
    steps = []
    for size, axis in zip(shape, axes, strict=True):
        steps.append((ceil_div(size, axis.block), axis.outer))
        if axis.block > 1:
            steps.append((axis.block, axis.inner))
    return steps


def _nz(room: Shape, c0: int) -> tuple[Axis, ...]:
    return Axis(c0), Axis(rounded_up(room[0], FRACTAL_ROWS) * c0, c0, 1)


def _zz(room: Shape, c0: int) -> tuple[Axis, ...]:
    row_of_fractals = FRACTAL_ROWS * rounded_up(room[1], c0)
    return Axis(row_of_fractals, FRACTAL_ROWS, c0), Axis(FRACTAL_ROWS * c0, c0, 1)


def _nc1hwc0(room: Shape, c0: int) -> tuple[Axis, ...]:
    _, channels, *plane = room
    batch, block, *spatial = row_major_strides((1, ceil_div(channels, c0), *plane), c0)
    return Axis(batch), Axis(block, c0, 1), *map(Axis, spatial)


def _ndc1hwc0(room: Shape, c0: int) -> tuple[Axis, ...]:
    _, channels, depth, *plane = room
    batch, layer, block, *spatial = row_major_strides(
        (1, depth, ceil_div(channels, c0), *plane), c0
    )
    return Axis(batch), Axis(block, c0, 1), Axis(layer), *map(Axis, spatial)


def _fractal_z(room: Shape, c0: int) -> tuple[Axis, ...]:
    filters, channels, *depth, height, width = room
    tap = rounded_up(filters, FRACTAL_ROWS) * c0
    *layer, block, row, column = row_major_strides(
        (*depth, ceil_div(channels, c0), height, width), tap
    )
    return Axis(c0), Axis(block, c0, 1), *map(Axis, (*layer, row, column))


def _mx_scales(pairs: int) -> tuple[Axis, ...]:
    """For [rows, pairs, 2]: one block holds a pair of scales for each of 16 rows."""
    return Axis(pairs * BLOCK, FRACTAL_ROWS, 2), Axis(BLOCK), Axis(1)


# The rank of each blocked layout, and its axes for a shape and a C0. Shapes are always the logical
# ones: [rows, columns], [N, C, (D,) H, W] for features and [O, I, (D,) H, W] for weights.
LAYOUTS: dict[str, tuple[int, Callable[[Shape, int], tuple[Axis, ...]]]] = {
    "nz": (2, _nz),  # L1, and L0A on the newer chips
    "zz": (2, _zz),  # L0A
    "zn": (2, lambda room, c0: _nz(room[::-1], c0)[::-1]),  # L0B: [K1, N1, N0, K0]
    "acc": (2, lambda room, _: _nz(room, FRACTAL_ROWS)),  # L0C: [N1, M1, M0, N0]
    "nc1hwc0": (4, _nc1hwc0),
    "ndc1hwc0": (5, _ndc1hwc0),
    "fractal_z": (4, _fractal_z),
    "fractal_z_3d": (5, _fractal_z),
    "scale_a": (3, lambda room, _: _mx_scales(room[1])),  # [M, K / 64, 2]
    "scale_b": (3, lambda room, _: tuple(_mx_scales(room[0])[i] for i in (1, 0, 2))),
}


@functools.lru_cache(maxsize=4096)
def _axes(layout: str, room: Shape, dtype: DType, is_global: bool) -> tuple[Axis, ...]:
    if layout == "nd":
        rows = (
            room if is_global or not room else (*room[:-1], rounded_up(room[-1], per_block(dtype)))
        )
        return tuple(map(Axis, row_major_strides(rows)))
    rank, axes = LAYOUTS[layout]
    if len(room) != rank:
        raise FormatError(f"a tile in the layout {layout} has {rank} axes, not {len(room)}")
    return axes(room, per_block(dtype))


@functools.lru_cache(maxsize=4096)
def _extent(shape: Shape, axes: tuple[Axis, ...], dtype: DType) -> int:
    last = sum((count - 1) * stride for count, stride in split(shape, axes))
    return 0 if 0 in shape else ceil_div((last + 1) * bits(dtype), 8)


@functools.lru_cache(maxsize=1024)
def _runs(shape: Shape, axes: tuple[Axis, ...], dtype: DType) -> tuple[Array, int]:
    starts, length = np.zeros(0 if 0 in shape else 1, np.int64), 1
    for count, stride in sorted(split(shape, axes), key=lambda step: step[1]):
        if stride <= length and starts.size == 1:
            length += (count - 1) * stride
        elif count > 1:
            starts = (np.arange(count)[:, None] * stride + starts).ravel()
    return np.unique(starts * bits(dtype) // 8), ceil_div(length * bits(dtype), 8)
