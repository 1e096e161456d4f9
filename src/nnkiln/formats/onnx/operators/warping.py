"""Operators that read or write an image at positions other than a plain window's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx import interpolation, windows
from nnkiln.formats.onnx.interpolation import Tap, as_image, interpolated
from nnkiln.formats.onnx.operators.convolutions import bias_vector
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.formats.onnx.windows import channels_first, in_floats, spatial_sizes
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32, Array, Shape, TensorType
from nnkiln.layers.common.windows import Span
from nnkiln.layers.scope import check_size

_TAPS = {
    **dict.fromkeys(("linear", "bilinear"), interpolation.linear_taps),
    "nearest": interpolation.nearest_taps,
    **dict.fromkeys(("cubic", "bicubic"), interpolation.cubic_taps),
}
# A sample has two or four cells to the power of this.
_MOST_DIMENSIONS = 3
_NOTE = "In one, two or three dimensions."


def _image_sizes(x: Value) -> Shape:
    sizes = spatial_sizes(x)
    if len(sizes) > _MOST_DIMENSIONS:
        raise UnsupportedError(f"in {len(sizes)} dimensions")
    if not all(sizes):
        raise GraphError(f"there is nothing to sample in {x.type}")
    return sizes


@onnx_op("GridSample", "input grid", _NOTE)
def grid_sample(t: Translation, x: Value, grid: Value) -> Value:
    b, sizes, corners = t.builder, _image_sizes(x), bool(t.integer("align_corners", 0))
    if len(grid.shape) != len(x.shape) or (grid.shape[0], grid.shape[-1]) != (
        x.shape[0],
        len(sizes),
    ):
        raise GraphError(f"a grid {list(grid.shape)} does not suit an input {list(x.shape)}")
    *places, last = grid.shape
    if not grid.type.size:
        return constant(np.zeros((*x.shape[:2], *places[1:]), x.dtype))
    taps_at = _TAPS[t.choice("mode", _TAPS)]
    padding = t.choice("padding_mode", ("zeros", "border", "reflection"))
    working = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    grid, axes = b.cast(grid, working), []
    for axis, size in enumerate(sizes):
        share = b.reshape(sliced(b, grid, len(places), last - 1 - axis, 1), places)
        at = t.op("mul", t.op("add", share, 1), (size - corners) / 2)
        taps = taps_at(b, at if corners else t.op("sub", at, 0.5))
        if padding == "reflection":
            taps = [Tap(_reflected(b, tap.cell, size, corners), tap.weight) for tap in taps]
        axes.append(taps)
    is_picked = taps_at is interpolation.nearest_taps
    image = as_image(b, x if is_picked else b.cast(x, working), margin=int(padding == "zeros"))
    return b.cast(channels_first(b, interpolated(b, image, axes)), x.dtype)


def _reflected(b: Builder, cell: Value, size: int, corners: bool) -> Value:
    """The mirrors stand on the outermost cells if the corners are aligned, or else beside them."""
    period = max(2 * (size - corners), 1)
    rest = b.op("sub", cell, b.op("mul", b.op("floor", b.op("divide", cell, period)), period))
    return b.op("minimum", rest, b.op("sub", period - (not corners), rest))


def _tap_positions(axes: Sequence[Span]) -> list[Array]:
    """For each axis, where the taps lie along it, as [taps, windows]."""
    if any(axis.count < 1 for axis in axes):
        raise GraphError(f"the window does not fit in {[axis.size for axis in axes]} cells")
    taps, counts = [axis.taps for axis in axes], [axis.count for axis in axes]
    windows.check_table_size(*taps, *counts)
    tap, window = (np.indices(each).reshape(len(axes), -1) for each in (taps, counts))
    return [
        tap[n, :, np.newaxis] * axis.dilation + window[n] * axis.stride - axis.before
        for n, axis in enumerate(axes)
    ]


@onnx_op("DeformConv", "input filter offset bias? mask?", _NOTE)
def deform_conv(
    t: Translation, x: Value, weights: Value, offset: Value, bias: Value | None, mask: Value | None
) -> Value:
    """Each window's taps are sampled into a row, and then the filter meets the rows."""
    b, sizes, (batch, channels) = t.builder, _image_sizes(x), x.shape[:2]
    axes = windows.spans(t, x.shape, windows.filter_taps(t, x, weights))
    windows.group_count(t, channels, weights.shape)
    groups, counts, positions = t.integer("offset_group", 1), _counts(axes), _tap_positions(axes)
    if groups < 1 or channels % groups:
        raise GraphError(f"{channels} channels cannot form {groups} offset groups")
    (taps, places), images, rank = positions[0].shape, batch * groups, len(sizes)
    for role, operand, depth in (("offset", offset, rank), ("mask", mask, 1)):
        if operand and operand.shape != (shape := (batch, groups * taps * depth, *counts)):
            raise GraphError(f"the {role} must have the shape {list(shape)}, not {operand.type}")
    if not batch:
        return constant(np.zeros((0, weights.shape[0], *counts), x.dtype))
    cells = b.reshape(in_floats(b, x), (images, channels // groups, *sizes))
    offset, along = b.reshape(b.cast(offset, cells.dtype), (images, taps, rank, places)), []
    for axis, regular in enumerate(positions):
        moved = b.reshape(sliced(b, offset, 2, axis, 1), (images, taps, places))
        along.append(
            interpolation.linear_taps(b, t.op("add", moved, constant(regular, moved.dtype)))
        )
    samples = interpolated(b, as_image(b, cells, margin=1), along)
    if mask:
        mask = b.reshape(b.cast(mask, cells.dtype), (images, taps, places, 1))
        samples = t.op("mul", samples, mask)
    samples = b.reshape(samples, (batch, groups, taps, places, channels // groups))
    rows = b.reshape(b.transpose(samples, (0, 3, 2, 1, 4)), (batch, places, taps, channels))
    filters = b.reshape(in_floats(b, weights, "filter"), (*weights.shape[:2], 1, taps))
    start = bias_vector(b, bias, weights.shape[0], cells.dtype)
    spans = [Span(places, 1, 1, 1, 0, 0), Span(taps, taps, 1, 1, 0, 0)]
    y = b.reshape(windows.convolve(b, rows, filters, start, spans), (batch, *counts, *start.shape))
    return b.cast(channels_first(b, y), x.dtype)


def _counts(axes: Sequence[Span]) -> Shape:
    return tuple(axis.count for axis in axes)


@onnx_op("Col2Im", "input image_shape block_shape")
def col2im(t: Translation, x: Value, image_shape: Value, block_shape: Value) -> Value:
    b, sizes = t.builder, t.known_integers(image_shape, "image_shape")
    if len(x.shape) != 3 or min(sizes, default=0) < 1:
        raise GraphError(f"columns {list(x.shape)} cannot form an image of {list(sizes)} cells")
    block = t.known_integers(block_shape, "block_shape")
    positions = _tap_positions(windows.spans(t, (1, 1, *sizes), block))
    (taps, places), (batch, depth, columns), area = positions[0].shape, x.shape, math.prod(sizes)
    if depth % taps or columns != places:
        raise GraphError(f"{places} blocks of {taps} cells cannot be held in {list(x.shape)}")
    channels = depth // taps
    check_size(TensorType(x.dtype, (max(batch * channels, 1), area + 1)), "output")
    # What falls on the padding is added to a spare row.
    inside = np.all([(at >= 0) & (at < n) for at, n in zip(positions, sizes, strict=True)], axis=0)
    rows = np.where(inside, np.ravel_multi_index(positions, sizes, mode="clip"), area)
    updates = b.transpose(b.reshape(x, (1, batch * channels, taps * places)), (0, 2, 1))
    zeros = t.op("tile", constant([[[0]]], x.dtype), multiples=(1, area + 1, batch * channels))
    sums = t.op("scatter", zeros, constant(rows.reshape(1, -1), INT32), updates, combine="add")
    y = b.transpose(sliced(b, sums, 1, 0, area), (0, 2, 1))
    return b.reshape(y, (batch, channels, *sizes))
