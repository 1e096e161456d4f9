"""Resizing images. Like the engines, it works on the stored integers and never rescales them.

The engines place samples in float32 or in fixed point. Core `resize` places them by an exact
fraction, so it is used only where that says the same. Elsewhere the samples are gathered.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import gathered
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT8, INT32, INT64, UINT8, Array, DType
from nnkiln.layers.table import Layer, Operand, for_each, layer_op

# Every position along an axis is computed in advance.
_MOST_SAMPLES = 2**20
_FRACTION_BITS = 10
# Positions this close give results within 1e-5 of the range, whatever the image.
_SAME_POSITION = 2.0**-20
# With weights in steps of 1/64, no float32 product or sum of 8-bit values rounds.
_EXACT_UNITS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True, slots=True)
class _Axis:
    """`count` samples of `size` cells. Sample i lies at (start + i * step) / unit."""

    size: int
    count: int
    start: int
    step: int
    unit: int

    @property
    def numerators(self) -> Array:
        return self.start + np.arange(self.count) * self.step

    @property
    def border(self) -> int:
        return self.start + (self.count - 1) * self.step - (self.size - 1) * self.unit

    @property
    def suits_core(self) -> bool:
        return self.step > 0 and self.border < self.unit


@dataclass(frozen=True, slots=True)
class Sampling:
    """What the file asks for along one axis."""

    size: int
    count: int
    align_corners: bool
    half_pixel: bool

    @property
    def ratio(self) -> tuple[int, int]:
        """So many cells for so many samples."""
        corners = int(self.align_corners and self.count > 1)
        return self.size - corners, self.count - corners

    def exact(self, half_cell_back: bool) -> _Axis:
        cells, samples = self.ratio
        terms = cells * self.half_pixel - samples * half_cell_back, 2 * cells, 2 * samples
        return _Axis(self.size, self.count, *(term // math.gcd(*terms) for term in terms))

    def fixed_point(self) -> _Axis:
        cells, samples = self.ratio
        unit = 1 << _FRACTION_BITS
        step = (unit * cells + samples // 2) // samples
        start = step // 2 - unit // 2 if self.half_pixel else 0
        return _Axis(self.size, self.count, start, step, unit)

    def rounded(self, half_cell_back: bool) -> Array:
        """The positions in float32."""
        cells, samples = map(np.float32, self.ratio)
        centres = np.arange(self.count, dtype=FLOAT32) + np.float32(self.half_pixel / 2)
        return np.asarray(centres * (cells / samples) - np.float32(half_cell_back / 2))


@layer_op(
    "RESIZE_NEAREST_NEIGHBOR",
    "input size",
    for_each("T int32 -> T", "float32 float16 bfloat16 int8 uint8 int16 uint16 int32 uint32 bool"),
)
def resize_nearest_neighbor(layer: Layer, x: Operand, size: Operand) -> Value:
    return nearest(layer.builder, x.value, _samplings(layer, x, size))


def nearest(builder: Builder, x: Value, samplings: Sequence[Sampling]) -> Value:
    # Rounding down is rounding to nearest from half a cell before.
    axes = [each.exact(half_cell_back=not each.align_corners) for each in samplings]
    picks = list(map(nearest_cells, samplings))
    if all(map(_picks_the_same, axes, picks)):
        return _core_resize(builder, x, "nearest", axes)
    return _take(builder, _take(builder, x, 2, picks[1]), 1, picks[0])


def nearest_cells(sampling: Sampling) -> Array:
    positions = sampling.rounded(half_cell_back=False).astype(float)
    return np.asarray(np.minimum(positions + sampling.align_corners / 2, sampling.size - 1), INT32)


def _picks_the_same(axis: _Axis, cells: Array) -> bool:
    closest = (2 * axis.numerators + axis.unit) // (2 * axis.unit)
    return axis.suits_core and np.array_equal(np.clip(closest, 0, axis.size - 1), cells)


@layer_op(
    "RESIZE_BILINEAR",
    "input size",
    for_each("T int32 -> T", "float32 int8 uint8 int16"),
    note="Where a large enlargement of int8 or int16 makes LiteRT read past the last cell, "
    "the last cell is used.",
)
def resize_bilinear(layer: Layer, x: Operand, size: Operand) -> Value:
    samplings = _samplings(layer, x, size)
    if samplings[0].align_corners and samplings[0].half_pixel:
        raise GraphError("align_corners and half_pixel_centers cannot both be set")
    if x.dtype == FLOAT32:
        is_exact = layer.options.get("rounding") == "onnx"
        return bilinear_float(layer.builder, x.value, samplings, is_exact)
    if x.dtype == UINT8:
        return _bilinear_uint8(layer.builder, x.value, samplings)
    return _bilinear_signed(layer.builder, x.value, samplings)


def bilinear_float(
    builder: Builder, x: Value, samplings: Sequence[Sampling], is_exact: bool = False
) -> Value:
    if x.shape[1:3] == (1, 1):
        return builder.op("tile", x, multiples=(1, *(each.count for each in samplings), 1))
    axes = [each.exact(each.half_pixel) for each in samplings]
    positions = [each.rounded(each.half_pixel) for each in samplings]
    if is_exact:
        positions = [axis.numerators / axis.unit for axis in axes]
    if all(map(_lies_at, axes, positions)):
        return _core_resize(builder, x, "bilinear", axes)
    return _interpolate(builder, x, positions, 1, FLOAT32)


def _bilinear_uint8(builder: Builder, x: Value, samplings: Sequence[Sampling]) -> Value:
    """LiteRT adds four float32 terms, and the order of its roundings decides ties."""
    axes = [each.exact(each.half_pixel) for each in samplings]
    positions = [each.rounded(each.half_pixel) for each in samplings]
    if all(axis.unit in _EXACT_UNITS for axis in axes) and all(map(_lies_at, axes, positions)):
        bits = (axes[0].unit * axes[1].unit).bit_length() - 1
        total = _core_resize(builder, x, "bilinear", axes)
        return builder.cast(builder.op("arithmetic_right_shift", total, bits, round=True), UINT8)
    rows, columns = (_neighbours(x, axis, positions[axis - 1], 1, FLOAT32) for axis in (1, 2))
    sides = [(_take(builder, x, 2, cells), weight) for cells, weight in columns]
    terms = []
    for (side, across), (cells, down) in itertools.product(sides, rows):
        corner = builder.cast(_take(builder, side, 1, cells), FLOAT32)
        terms.append(builder.op("mul", builder.op("mul", corner, down), across))
    total = functools.reduce(functools.partial(builder.op, "add"), terms)
    return builder.op("cast", builder.op("add", total, 0.5), dtype=UINT8, rounding="truncate")


def _bilinear_signed(builder: Builder, x: Value, samplings: Sequence[Sampling]) -> Value:
    axes = [each.fixed_point() for each in samplings]
    if all(axis.suits_core for axis in axes):
        total = _core_resize(builder, x, "bilinear", axes)
    else:
        wide = INT32 if x.dtype == INT8 else INT64
        total = _interpolate(builder, x, [axis.numerators for axis in axes], axes[0].unit, wide)
    # Taking 1 from a negative sum turns ties up into ties away from zero.
    sign = builder.op("arithmetic_right_shift", total, 8 * total.dtype.itemsize - 1)
    total = builder.op("add", total, sign)
    y = builder.op("arithmetic_right_shift", total, 2 * _FRACTION_BITS, round=True)
    return builder.cast(y, x.dtype)


def _samplings(layer: Layer, x: Operand, size: Operand) -> list[Sampling]:
    sizes = x.shape_of_rank(4)[1:3]
    if size.shape != (2,):
        raise GraphError(f"the size must be int32[2], not {size.value.type}")
    flags = [layer.options.get(name, False) for name in ("align_corners", "half_pixel_centers")]
    return checked_samplings(sizes, size.constant().tolist(), *flags)


def checked_samplings(sizes: Sequence[int], counts: list[int], *flags: bool) -> list[Sampling]:
    if min(*sizes, *counts) < 1:
        raise GraphError(f"an image of {list(sizes)} cells cannot be resized to {counts}")
    if max(*sizes, *counts) > _MOST_SAMPLES:
        raise UnsupportedError(f"with a height or width over {_MOST_SAMPLES:,}")
    return [Sampling(cells, count, *flags) for cells, count in zip(sizes, counts, strict=True)]


def _lies_at(axis: _Axis, positions: Array) -> bool:
    distances = np.abs(axis.numerators / axis.unit - positions)
    return axis.suits_core and bool(distances.max() <= _SAME_POSITION)


def _core_resize(builder: Builder, x: Value, mode: str, axes: Sequence[_Axis]) -> Value:
    return builder.op(
        "resize",
        x,
        mode=mode,
        scale=tuple(term for axis in axes for term in (axis.unit, axis.step)),
        offset=tuple(axis.start for axis in axes),
        border=tuple(axis.border for axis in axes),
    )


def _interpolate(
    builder: Builder, x: Value, positions: Sequence[Array], unit: int, dtype: DType
) -> Value:
    """Along the width first, so that the larger gather moves whole rows."""
    for axis in (2, 1):
        terms = [
            builder.op("mul", builder.cast(_take(builder, x, axis, cells), dtype), weight)
            for cells, weight in _neighbours(x, axis, positions[axis - 1], unit, dtype)
        ]
        x = builder.op("add", *terms)
    return x


def _neighbours(
    x: Value, axis: int, positions: Array, unit: int, dtype: DType
) -> list[tuple[Array, Value]]:
    """The cells on either side of each position, with weights that add up to `unit`."""
    last = x.shape[axis] - 1
    first, second = (np.clip(cell, 0, last) for cell in (positions // unit, -(-positions // unit)))
    weight = np.minimum(positions - first * unit, unit).reshape(-1, *[1] * (3 - axis))
    return [(first, constant(unit - weight, dtype)), (second, constant(weight, dtype))]


def _take(builder: Builder, x: Value, axis: int, cells: Array) -> Value:
    return gathered(builder, x, axis, constant(cells, INT32))
