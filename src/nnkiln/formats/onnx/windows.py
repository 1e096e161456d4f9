"""Where the windows of ONNX's convolutions and pools lie, and the way to channels-last and back."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnkiln.core.builder import Builder
from nnkiln.core.checks import MOST_COUNT
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.translation import Translation
from nnkiln.ir.graph import Value
from nnkiln.ir.types import FLOAT32, Shape, is_float
from nnkiln.layers.common.windows import Span, check_padded_size, placement

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def spatial_sizes(x: Value, role: str = "input") -> Shape:
    if len(x.shape) < 3:
        raise GraphError(f"the {role} must have 3 or more axes, but its shape is {list(x.shape)}")
    return x.shape[2:]


def channels_last(b: Builder, x: Value) -> Value:
    return b.transpose(x, (0, *range(2, len(x.shape)), 1))


def channels_first(b: Builder, x: Value) -> Value:
    last = len(x.shape) - 1
    return b.transpose(x, (0, last, *range(1, last)))


def in_floats(b: Builder, x: Value, role: str = "input") -> Value:
    """In float32 or wider."""
    if not is_float(x.dtype):
        raise GraphError(f"the {role} must hold floats, but is {x.type}")
    return b.cast(x, FLOAT32) if x.dtype.itemsize < 4 else x


def counts(t: Translation, name: str, length: int, least: int) -> Shape:
    """An attribute with so many entries, which by default are the least that is allowed."""
    values = t.integers(name, ()) or (least,) * length
    if len(values) != length or not all(least <= value <= MOST_COUNT for value in values):
        raise GraphError(
            f"{name} must be {length} numbers from {least} to {MOST_COUNT:,}, not {list(values)}"
        )
    return values


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def spans(t: Translation, shape: Shape, taps: Shape) -> list[Span]:
    """How a window slides over a tensor [batch, channels, ...], by the node's attributes."""
    sizes, rank = shape[2:], len(shape) - 2
    if len(taps) != rank or not all(0 < each <= MOST_COUNT for each in taps):
        raise GraphError(f"a window of {list(taps)} cells cannot slide over {list(sizes)}")
    auto_pad = t.choice("auto_pad", AUTO_PADS) if t.text("auto_pad", "") else "NOTSET"
    pads = counts(t, "pads", 2 * rank, 0) if auto_pad == "NOTSET" else (0,) * 2 * rank
    steps = zip(counts(t, "strides", rank, 1), counts(t, "dilations", rank, 1), strict=True)
    found = []
    for axis, (stride, dilation) in enumerate(steps):
        size, margins = sizes[axis], (pads[axis], pads[rank + axis])
        if auto_pad.startswith("SAME"):
            reach = (size - 1) // stride * stride + (taps[axis] - 1) * dilation + 1
            margins = split_padding(max(reach - size, 0), auto_pad)
        found.append(Span(size, taps[axis], stride, dilation if taps[axis] > 1 else 1, *margins))
    check_padded_size((shape[0], *sizes, shape[1]), found)
    return found


def filter_taps(t: Translation, x: Value, weights: Value) -> Shape:
    taps = spatial_sizes(weights, "filter")
    if len(taps) != len(spatial_sizes(x)):
        raise GraphError(f"a filter {list(weights.shape)} does not suit an input {list(x.shape)}")
    if (stated := t.integers("kernel_shape", ()) or taps) != taps:
        raise GraphError(f"kernel_shape is {list(stated)}, but the filter has {list(taps)} cells")
    return taps


def group_count(t: Translation, channels: int, weights: Shape) -> int:
    groups, (filters, depth, *_) = t.integer("group", 1), weights
    if groups < 1 or filters % groups:
        raise GraphError(f"{filters} filters cannot form {groups} groups")
    if groups * depth != channels:
        raise GraphError(
            f"the filter expects {groups * depth} input channels, but the input has {channels}"
        )
    return groups


def convolve(
    b: Builder, x: Value, weights: Value, bias: Value, axes: Sequence[Span], **zero_points: int
) -> Value:
    """`x` and the result are channels-last, and the weights are ONNX's [filters, depth, ...].

    The shapes give the groups. The result has the type of the bias, which has one for each filter.
    """
    if len(axes) > 3:
        raise UnsupportedError(f"in {len(axes)} dimensions")
    (filters, depth, *taps), channels = weights.shape, x.shape[-1]
    if len(axes) == 1:
        x = b.reshape(x, (x.shape[0], 1, *x.shape[1:]))
        weights = b.reshape(weights, (filters, depth, 1, *taps))
        y = convolve(b, x, weights, bias, [Span(1, 1, 1, 1, 0, 0), *axes], **zero_points)
        return b.reshape(y, (y.shape[0], *y.shape[2:]))
    window = {"dilation": tuple(axis.dilation for axis in axes), **placement(axes), **zero_points}
    weights = channels_last(b, weights)
    if len(axes) == 2 and depth == 1 < channels:
        weights = b.transpose(weights, (1, 2, 0, 3))
        weights = b.reshape(weights, (*taps, channels, filters // channels))
        return b.op("depthwise_conv2d", x, weights, bias, **window)
    if len(axes) == 2 or depth == channels:
        return b.op(f"conv{len(axes)}d", x, weights, bias, **window)
    groups, parts = channels // depth, []
    for group in range(groups):
        share = (group * filters // groups, filters // groups)
        operands = sliced(b, x, 4, group * depth, depth), sliced(b, weights, 0, *share)
        parts.append(b.op("conv3d", *operands, sliced(b, bias, 0, *share), **window))
    return b.op("concat", *parts, axis=4)


def check_table_size(*sizes: int) -> None:
    """Of positions or weights that are computed in advance."""
    if math.prod(sizes) > 2**26:
        raise UnsupportedError(f"with {math.prod(sizes):,} positions to sample")
