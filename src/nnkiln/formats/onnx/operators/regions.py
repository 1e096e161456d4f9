"""Pooling of regions of interest. Each turn of a loop adds one sample to every bin of every region.

Tensors are [regions, rows of bins, columns of bins], or broadcast to that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.control import for_loop
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.formats.onnx import interpolation, windows
from nnkiln.formats.onnx.interpolation import Image, Tap, combined, for_channels
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.formats.onnx.windows import channels_first, in_floats
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import INT32, INT64, DType, Shape, TensorType
from nnkiln.layers.scope import check_size

_MOST_UNROLLED = 4
# A bin may have this many samples along an axis, or twice as many as the image has cells there.
_ALWAYS_SAMPLES = 64


@onnx_op(
    "RoiAlign",
    "input rois batch_indices",
    f"Along each axis, a bin takes at most {_ALWAYS_SAMPLES} samples or twice the image's size.",
)
def roi_align(t: Translation, x: Value, rois: Value, batch_indices: Value) -> Value:
    b, bins = t.builder, (t.integer("output_height", 1), t.integer("output_width", 1))
    if empty := _empty_result(x, rois, 4, bins):
        return empty
    if batch_indices.shape != rois.shape[:1]:
        raise GraphError(f"there are {rois.shape[0]} regions, but {batch_indices.type} indices")
    modes = ("half_pixel", "output_half_pixel")[:: 1 if t.opset >= 16 else -1]
    is_centred = t.choice("coordinate_transformation_mode", modes) == "half_pixel"
    is_mean, ratio = t.choice("mode", ("avg", "max")) == "avg", t.integer("sampling_ratio", 0)
    image, first_row = _stacked(b, x, batch_indices)
    dtype = image.rows.dtype
    box = t.op("mul", b.cast(rois, dtype), t.real("spatial_scale", 1.0))
    box = t.op("sub", box, 0.5) if is_centred else box
    starts, steps, counts = [], [], []
    for axis, size in enumerate(image.sizes):
        start, end = _column(b, box, 1 - axis), _column(b, box, 3 - axis)
        length = t.op("sub", end, start)
        length = t.op("divide", length if is_centred else t.op("maximum", length, 1), bins[axis])
        count = constant([[[ratio]]], dtype) if ratio > 0 else t.op("ceil", length)
        is_few = t.op("greater_equal", max(2 * size, _ALWAYS_SAMPLES), count)
        b.results("check", is_few, message="a region needs too many samples, or is not a number")
        starts.append(t.op("add", start, t.op("mul", _numbers(bins, axis, dtype), length)))
        counts.append(t.op("maximum", count, 0))
        steps.append(t.op("divide", length, t.op("maximum", count, 1)))

    def add_sample(b: Builder, total: Value, sample: Sequence[Value]) -> Value:
        axes, inside = [], []
        for start, step, number, size in zip(starts, steps, sample, image.sizes, strict=True):
            at = b.op("add", start, b.op("mul", b.op("add", number, 0.5), step))
            inside += [b.op("greater_equal", at, -1), b.op("greater_equal", size, at)]
            axes.append(interpolation.linear_taps(b, b.op("clamp", at, low=0, high=size - 1)))
        op = "add" if is_mean else "maximum"
        found = combined(b, op, list(interpolation.corners(b, image, axes, first_row)))
        is_inside = for_channels(b, combined(b, "logical_and", inside))
        return b.op(op, total, b.op("select", is_inside, found, 0))

    shape = (rois.shape[0], *bins, x.shape[1])
    y = _over_samples(b, counts, shape, 0 if is_mean else -math.inf, add_sample)
    if is_mean:
        y = t.op("divide", y, for_channels(b, t.op("maximum", t.op("mul", *counts), 1)))
    return b.cast(channels_first(b, y), x.dtype)


@onnx_op("MaxRoiPool", "input rois", since=1)
def max_roi_pool(t: Translation, x: Value, rois: Value) -> Value:
    b, bins = t.builder, windows.counts(t, "pooled_shape", 2, 1)
    if empty := _empty_result(x, rois, 5, bins):
        return empty
    rois = b.cast(rois, in_floats(b, x).dtype)
    which = t.op("cast", _column(b, rois, 0), dtype=INT32, rounding="truncate")
    image, first_row = _stacked(b, x, which)
    box = t.op("mul", rois, t.real("spatial_scale", 1.0))
    box = b.cast(t.op("cast", box, dtype=INT32, rounding="away"), rois.dtype)
    firsts, counts = [], []
    for axis, size in enumerate(image.sizes):
        start, end = _column(b, box, 2 - axis), _column(b, box, 4 - axis)
        length = t.op("maximum", t.op("add", t.op("sub", end, start), 1), 1)
        length, numbers = t.op("divide", length, bins[axis]), _numbers(bins, axis, rois.dtype)
        low = t.op("floor", t.op("mul", numbers, length))
        high = t.op("ceil", t.op("mul", t.op("add", numbers, 1), length))
        low, high = (t.op("clamp", t.op("add", at, start), low=0, high=size) for at in (low, high))
        firsts.append(low)
        counts.append(t.op("sub", high, low))

    def add_sample(b: Builder, peak: Value, sample: Sequence[Value]) -> Value:
        axes = [[Tap(b.op("add", *terms))] for terms in zip(firsts, sample, strict=True)]
        return b.op("maximum", peak, interpolation.interpolated(b, image, axes, first_row))

    y = _over_samples(b, counts, (rois.shape[0], *bins, x.shape[1]), -math.inf, add_sample)
    return b.cast(channels_first(b, y), x.dtype)


def _empty_result(x: Value, rois: Value, columns: int, bins: Shape) -> Value | None:
    """Checks the shapes. Gives the result if there is no region."""
    if len(x.shape) != 4 or not all(x.shape[2:]) or rois.shape[1:] != (columns,):
        raise GraphError(
            f"it needs images and regions of {columns} numbers, not {x.type} and {rois.type}"
        )
    if min(bins) < 1:
        raise GraphError(f"a region cannot have {list(bins)} bins")
    windows.check_table_size(*bins)
    shape = (rois.shape[0], x.shape[1], *bins)
    check_size(TensorType(x.dtype, shape), "output")
    return None if math.prod(shape) else constant(np.zeros(shape, x.dtype))


def _stacked(b: Builder, x: Value, which: Value) -> tuple[Image, Value]:
    """The images one below the other, and the first row of the image that each region is in."""
    rows, sizes, _ = interpolation.as_image(b, in_floats(b, x), margin=0)
    batch, area, channels = rows.shape
    which = b.reshape(b.cast(which, INT64), (which.type.size, 1, 1))
    exists = b.op("logical_and", b.op("greater_equal", which, 0), b.op("greater", batch, which))
    b.results("check", exists, message=f"a region is in none of the batch's {batch} images")
    image = Image(b.reshape(rows, (1, batch * area, channels)), sizes, 0)
    return image, b.op("mul", b.cast(which, INT32), area)


def _column(b: Builder, boxes: Value, number: int) -> Value:
    return b.reshape(sliced(b, boxes, 1, number, 1), (boxes.shape[0], 1, 1))


def _numbers(bins: Shape, axis: int, dtype: DType) -> Value:
    return constant(np.arange(bins[axis]).reshape((1, -1, 1) if axis == 0 else (1, 1, -1)), dtype)


def _over_samples(
    b: Builder,
    counts: Sequence[Value],
    shape: Shape,
    initial: float,
    add_sample: Callable[[Builder, Value, Sequence[Value]], Value],
) -> Value:
    """`counts` are each bin's rows and columns of samples, as floats. A bin with none gives 0."""
    dtype = counts[0].dtype
    rows, columns = (
        b.cast(b.reshape(b.op("reduce_max", b.reshape(n, (n.type.size,)), axis=0), ()), INT32)
        for n in counts
    )

    def has(b: Builder, sample: Sequence[Value]) -> Value:
        below = [b.op("greater", *pair) for pair in zip(counts, sample, strict=True)]
        return for_channels(b, combined(b, "logical_and", below))

    def step(b: Builder, turn: Value, total: Value) -> list[Value]:
        row = b.op("intdiv", turn, columns)
        sample = [b.cast(n, dtype) for n in (row, b.op("sub", turn, b.op("mul", row, columns)))]
        return [b.op("select", has(b, sample), add_sample(b, total, sample), total)]

    total = b.op("tile", constant([[[[initial]]]], dtype), multiples=shape)
    turns = b.op("mul", rows, columns)
    if turns.data is not None and turns.data <= _MOST_UNROLLED:
        for turn in range(int(turns.data)):
            (total,) = step(b, constant(turn, INT32), total)
    else:
        (total,) = for_loop(b, turns, [total], step)
    return b.op("select", has(b, [constant(0, dtype)] * 2), total, 0)
