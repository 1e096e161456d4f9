"""Pools, in any number of dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError
from nnkiln.formats.onnx import windows
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.formats.onnx.windows import channels_first, channels_last, in_floats, spatial_sizes
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import INT32, INT64, Array, TensorType, is_float, is_integer, limits
from nnkiln.layers.common.windows import Span, placement
from nnkiln.layers.scope import check_size
from nnkiln.passes.expansions.movement import padded, taken


def pool_spans(t: Translation, x: Value) -> list[Span]:
    """With more padding after the cells where `ceil_mode` adds a window."""
    spatial_sizes(x)
    axes = windows.spans(t, x.shape, t.integers("kernel_shape"))
    if t.integer("ceil_mode", 0):
        axes = list(map(_rounded_up, axes))
    for axis in axes:
        if axis.count < 1 or not axis.size:
            raise GraphError(f"a window of {axis.extent} cells does not fit in {axis.size}")
    return axes


def _rounded_up(axis: Span) -> Span:
    """A window that would start beyond the cells is left out."""
    more = (axis.extent - axis.padded_size) % axis.stride
    last_start = axis.padded_size + more - axis.extent
    if last_start >= axis.before + axis.size:
        more -= axis.stride
    return replace(axis, after=max(axis.after + more, 0))


def _positions(axis: Span) -> Array:
    """Of each window's taps, counted from the start of the padding."""
    windows.check_table_size(axis.count, axis.taps)
    return np.arange(axis.count)[:, np.newaxis] * axis.stride + np.arange(axis.taps) * axis.dilation


def _suits_core(axis: Span) -> bool:
    return axis.dilation == 1 and max(axis.before, axis.after) < axis.taps


def _core_pool(b: Builder, op: str, x: Value, axes: Sequence[Span]) -> Value:
    """Of a channels-last tensor. Other than a plane, it is pooled one axis at a time."""
    if len(axes) == 2:
        return b.op(op, x, kernel=tuple(axis.taps for axis in axes), **placement(axes))
    for number, axis in enumerate(axes, start=1):
        before, after = x.shape[:number], x.shape[number + 1 :]
        rows = b.reshape(x, (math.prod(before), 1, axis.size, math.prod(after)))
        pooled = _core_pool(b, op, rows, [Span(1, 1, 1, 1, 0, 0), axis])
        x = b.reshape(pooled, (*before, axis.count, *after))
    return x


def _taps(b: Builder, x: Value, number: int, axis: Span, fill: float) -> Value:
    """The axis with that number becomes two: the windows along it, and their taps."""
    return taken(
        b, padded(b, x, fill, {number: (axis.before, axis.after)}), number, _positions(axis)
    )


def _reduce_taps(b: Builder, op: str, x: Value, axes: Sequence[Span], fill: float) -> Value:
    for number, axis in enumerate(axes, start=1):
        reduced = b.op(op, _taps(b, x, number, axis, fill), axis=number + 1)
        x = b.reshape(reduced, resized(x.shape, number, axis.count))
    return x


def _lowest(x: Value) -> float:
    if not (is_float(x.dtype) or is_integer(x.dtype)):
        raise GraphError(f"the input must hold numbers, but is {x.type}")
    return -math.inf if is_float(x.dtype) else limits(x.dtype)[0]


def maxima(b: Builder, x: Value, axes: Sequence[Span]) -> Value:
    """Of a channels-last tensor."""
    if all(map(_suits_core, axes)):
        return _core_pool(b, "max_pool2d", x, axes)
    return _reduce_taps(b, "reduce_max", x, axes, _lowest(x))


def _sums_over(b: Builder, x: Value, axes: Sequence[Span], divisors: Array) -> Value:
    """The sums of the windows of a channels-last tensor, each over its divisor."""
    if all(map(_suits_core, axes)):
        y, cells = _core_pool(b, "avg_pool2d", x, axes), _cell_counts(axes)
    else:
        y, cells = _reduce_taps(b, "reduce_sum", x, axes, 0), np.ones(())
    factors = cells / np.maximum(divisors, 1)
    return y if (factors == 1).all() else b.op("mul", y, constant(factors, y.dtype))


def _cell_counts(axes: Sequence[Span], stated: Sequence[Span] = ()) -> Array:
    """How many taps of each window lie on cells, or on them and on the `stated` padding."""
    windows.check_table_size(*(axis.count for axis in axes))
    along = []
    for number, axis in enumerate(axes):
        first = 0 if stated else axis.before
        end = stated[number].padded_size if stated else axis.before + axis.size
        starts = np.arange(axis.count) * axis.stride
        ends = (np.clip(-((starts - at) // axis.dilation), 0, axis.taps) for at in (first, end))
        along.append(np.diff(list(ends), axis=0)[0])
    return np.asarray(functools.reduce(np.multiply.outer, along))[..., np.newaxis]


@onnx_op("MaxPool", "input", since=1)
def max_pool(t: Translation, x: Value) -> list[Value | None]:
    b, axes = t.builder, pool_spans(t, x)
    cells = channels_last(b, in_floats(b, x) if is_float(x.dtype) else x)
    peaks = maxima(b, cells, axes)
    indices = channels_first(b, _peak_indices(t, cells, peaks, axes)) if t.wants(1) else None
    return [b.cast(channels_first(b, peaks), x.dtype), indices]


def _peak_indices(t: Translation, x: Value, peaks: Value, axes: Sequence[Span]) -> Value:
    """Of the first greatest cell of each window, in the whole channels-first tensor."""
    b, (batch, *sizes, channels) = t.builder, x.shape
    area = math.prod(sizes)
    windows.check_table_size(*(n for axis in axes for n in (axis.count, axis.taps)))
    places = b.reshape(b.op("cumsum", _ones(b, area), axis=0), (1, *sizes, 1))
    places, lowest = b.op("sub", places, 1), _lowest(x)
    for number, axis in reversed(list(enumerate(axes, start=1))):
        x, places = _taps(b, x, number, axis, lowest), _taps(b, places, number, axis, area)
    spaced = (batch, *(n for axis in axes for n in (axis.count, 1)), channels)
    is_peak = b.op("equal", x, b.reshape(peaks, spaced))
    is_peak = b.op("logical_or", is_peak, b.op("logical_not", b.op("equal", x, x)))
    first = b.op("select", is_peak, places, area)
    for number in range(len(axes)):
        first = b.op("reduce_min", first, axis=2 * number + 2)
    first = b.reshape(first, peaks.shape)
    if t.integer("storage_order", 0):
        first = _in_column_order(b, first, sizes)
    planes = np.arange(batch * channels).reshape(batch, *[1] * len(sizes), channels)
    return b.cast(b.op("add", first, constant(planes * area, INT32)), INT64)


def _ones(b: Builder, count: int) -> Value:
    return b.op("tile", constant([1], INT32), multiples=(count,))


def _in_column_order(b: Builder, places: Value, sizes: Sequence[int]) -> Value:
    turned = constant(0, INT32)
    for size in reversed(sizes):
        rest = b.op("intdiv", places, size)
        along = b.op("sub", places, b.op("mul", rest, size))
        turned, places = b.op("add", b.op("mul", turned, size), along), rest
    return turned


@onnx_op(
    "AveragePool",
    "input",
    "What `ceil_mode` adds beyond the pads is not counted, as in PyTorch and ONNX Runtime. "
    "With dilation, which PyTorch lacks, `count_include_pad` counts it, as in ONNX's evaluator.",
)
def average_pool(t: Translation, x: Value) -> Value:
    b = t.builder
    return b.cast(channels_first(b, averages(t, channels_last(b, in_floats(b, x)), x)), x.dtype)


def averages(t: Translation, cells: Value, like: Value) -> Value:
    """Of channels-last floats, which channels-first have the shape of `like`."""
    return _sums_over(t.builder, cells, pool_spans(t, like), divisors(t, like))


def divisors(t: Translation, like: Value) -> Array:
    """Of each window's sum, for a channels-last result."""
    axes, counts_padding = pool_spans(t, like), t.integer("count_include_pad", 0)
    stated = windows.spans(t, like.shape, t.integers("kernel_shape")) if counts_padding else ()
    if stated and any(axis.dilation > 1 for axis in axes):
        stated = axes
    return _cell_counts(axes, stated)


@onnx_op("LpPool GlobalLpPool", "input", since=2)
def lp_pool(t: Translation, x: Value) -> Value:
    b, p = t.builder, t.integer("p", 2)
    if p < 1:
        raise GraphError(f"p is {p}; it must be at least 1")
    is_global = t.node.op.endswith("GlobalLpPool")
    axes = _whole(x) if is_global else pool_spans(t, x)
    cells = channels_last(b, in_floats(b, x))
    powers = t.op("mul", cells, cells) if p == 2 else t.op("pow", t.op("abs", cells), p)
    total = _sums_over(b, powers, axes, np.ones(()))
    y = t.op("sqrt", total) if p == 2 else t.op("pow", total, 1 / p)
    return b.cast(channels_first(b, y), x.dtype)


def _whole(x: Value) -> list[Span]:
    if not all(sizes := spatial_sizes(x)):
        raise GraphError(f"there is nothing to pool in {x.type}")
    return [Span(size, size, 1, 1, 0, 0) for size in sizes]


@onnx_op("GlobalMaxPool", "input", since=1)
def global_max_pool(t: Translation, x: Value) -> Value:
    b, axes = t.builder, _whole(x)
    return b.cast(channels_first(b, maxima(b, channels_last(b, in_floats(b, x)), axes)), x.dtype)


@onnx_op("GlobalAveragePool", "input", since=1)
def global_average_pool(t: Translation, x: Value) -> Value:
    b, axes = t.builder, _whole(x)
    y = _core_pool(b, "avg_pool2d", channels_last(b, in_floats(b, x)), axes)
    return b.cast(channels_first(b, y), x.dtype)


@onnx_op(
    "MaxUnpool",
    "input indices output_shape?",
    "The indices count in the result's shape, as MaxPool gives them and ONNX Runtime reads them.",
)
def max_unpool(t: Translation, x: Value, indices: Value, output_shape: Value | None) -> Value:
    b, sizes, rank = t.builder, spatial_sizes(x), len(x.shape) - 2
    if indices.shape != x.shape:
        raise GraphError(f"the indices must have the shape {list(x.shape)}, not {indices.type}")
    taps, strides = (windows.counts(t, name, rank, 1) for name in ("kernel_shape", "strides"))
    pads = windows.counts(t, "pads", 2 * rank, 0)
    reached = (
        (size - 1) * strides[axis] + taps[axis] - pads[axis] - pads[rank + axis]
        for axis, size in enumerate(sizes)
    )
    shape = (*x.shape[:2], *reached)
    if output_shape is not None:
        shape = t.known_integers(output_shape, "output_shape")
    if len(shape) != len(x.shape) or min(shape) < 0:
        raise GraphError(f"{x.type} cannot be unpooled to {list(shape)}")
    check_size(TensorType(x.dtype, shape), "output")
    zeros = t.op("tile", constant([[[0]]], x.dtype), multiples=(1, math.prod(shape), 1))
    places, updates = b.reshape(indices, (1, x.type.size)), b.reshape(x, (1, x.type.size, 1))
    return b.reshape(t.op("scatter", zeros, places, updates), shape)
