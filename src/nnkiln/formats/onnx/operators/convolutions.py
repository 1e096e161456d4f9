"""Convolutions, plain and transposed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.formats.onnx import windows
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.formats.onnx.windows import channels_first, channels_last, in_floats
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT32, DType, Shape, TensorType
from nnkiln.layers.common.windows import Span, check_padded_size, span
from nnkiln.layers.products.transposed import spread
from nnkiln.layers.scope import check_size

_NOTE = "In one, two or three dimensions."


def bias_vector(b: Builder, bias: Value | None, filters: int, dtype: DType) -> Value:
    if bias is None:
        return constant(np.zeros(filters, dtype))
    if bias.shape != (filters,):
        raise GraphError(f"there are {filters} filters, but the bias is {bias.type}")
    return b.cast(bias, dtype)


@onnx_op("Conv", "input filter bias?", _NOTE, since=1)
def conv(t: Translation, x: Value, weights: Value, bias: Value | None) -> Value:
    b = t.builder
    axes = windows.spans(t, x.shape, windows.filter_taps(t, x, weights))
    windows.group_count(t, x.shape[1], weights.shape)
    cells = channels_last(b, in_floats(b, x))
    start = bias_vector(b, bias, weights.shape[0], cells.dtype)
    y = windows.convolve(b, cells, in_floats(b, weights, "filter"), start, axes)
    return b.cast(channels_first(b, y), x.dtype)


@onnx_op("ConvTranspose", "input filter bias?", _NOTE, since=1)
def conv_transpose(t: Translation, x: Value, weights: Value, bias: Value | None) -> Value:
    b = t.builder
    filters, axes = transposed_filters(t, x, in_floats(b, weights, "filter"))
    cells = channels_last(b, in_floats(b, x))
    start = bias_vector(b, bias, filters.shape[0], cells.dtype)
    is_plain = t.integer("group", 1) == 1 and len(axes) <= 2 and cells.dtype == FLOAT32
    if is_plain and all(map(suits_layer, axes, x.shape[2:])):
        y = as_layer(t, cells, filters, start, axes, t.layer)
    else:
        y = among_zeros(b, cells, filters, start, axes)
    return b.cast(channels_first(b, y), x.dtype)


def transposed_filters(t: Translation, x: Value, weights: Value) -> tuple[Value, list[Span]]:
    """The weights as [filters, depth, ...], and where their copies lie."""
    b, taps, groups = t.builder, windows.filter_taps(t, x, weights), t.integer("group", 1)
    channels, share = weights.shape[:2]
    if channels != x.shape[1] or not 0 < groups <= channels or channels % groups:
        raise GraphError(
            f"a filter {list(weights.shape)} in {groups} groups does not suit {x.shape[1]} channels"
        )
    axes = _output_spans(t, x.shape[2:], taps)
    check_size(TensorType(x.dtype, (x.shape[0], groups * share, *(a.size for a in axes))), "output")
    filters = b.reshape(weights, (groups, channels // groups, share, *taps))
    filters = b.transpose(filters, (0, 2, 1, *range(3, len(filters.shape))))
    filters = b.reshape(filters, (groups * share, channels // groups, *taps))
    return filters, axes


def _output_spans(t: Translation, sizes: Shape, taps: Shape) -> list[Span]:
    """Where the copies of the filter lie in the output, of which `before` cells are cut off."""
    rank = len(sizes)
    auto_pad = t.choice("auto_pad", windows.AUTO_PADS)
    strides, dilations = (windows.counts(t, name, rank, 1) for name in ("strides", "dilations"))
    extras = windows.counts(t, "output_padding", rank, 0)
    pads = windows.counts(t, "pads", 2 * rank, 0) if auto_pad == "NOTSET" else (0,) * 2 * rank
    stated = t.integers("output_shape", ())
    if len(stated) not in (0, rank, rank + 2):
        raise GraphError(f"output_shape must have {rank} entries, unlike {list(stated)}")
    axes = []
    for axis, size in enumerate(sizes):
        whole = (size - 1) * strides[axis] + (taps[axis] - 1) * dilations[axis] + 1 + extras[axis]
        before, length = pads[axis], whole - pads[axis] - pads[rank + axis]
        if stated or auto_pad.startswith("SAME"):
            length = stated[axis - rank] if stated else size * strides[axis]
            before, _ = windows.split_padding(max(whole - length, 0), auto_pad)
        if min(size, taps[axis], length) < 1:
            raise GraphError(f"{size} cells and {taps[axis]} taps cannot give {length} cells")
        axes.append(Span(length, taps[axis], strides[axis], dilations[axis], before, 0))
    return axes


def suits_layer(axis: Span, cells: int) -> bool:
    """TRANSPOSE_CONV has no dilation, and its output ends within a stride of the last copy."""
    return axis.dilation == 1 and axis.before + axis.size < cells * axis.stride + axis.taps


def as_layer(
    t: Translation,
    x: Value,
    filters: Value,
    bias: Value,
    axes: list[Span],
    layer: Callable[..., Value],
) -> Value:
    b = t.builder
    if len(axes) == 1:
        x = b.reshape(x, (x.shape[0], 1, *x.shape[1:]))
        filters = b.reshape(filters, (*filters.shape[:2], 1, filters.shape[2]))
        y = as_layer(t, x, filters, bias, [Span(1, 1, 1, 1, 0, 0), *axes], layer)
        return b.reshape(y, (y.shape[0], *y.shape[2:]))
    pairs = list(zip(axes, x.shape[1:3], strict=True))
    same = [span("SAME", axis.size, axis.taps, axis.stride) for axis in axes]
    if [(each.before, each.count) for each in same] == [(a.before, cells) for a, cells in pairs]:
        padding, sizes, axes = "SAME", [a.size for a in axes], [replace(a, before=0) for a in axes]
    else:
        padding = "VALID"
        sizes = [max((cells - 1) * a.stride + a.taps, a.before + a.size) for a, cells in pairs]
    shape = constant([x.shape[0], *sizes, filters.shape[0]], INT32)
    operands = shape, channels_last(b, filters), x, bias
    strides = {"stride_h": axes[0].stride, "stride_w": axes[1].stride}
    y = layer("TRANSPOSE_CONV", *operands, dtype=x.dtype, padding=padding, **strides)
    for number, axis in enumerate(axes, start=1):
        y = sliced(b, y, number, axis.before, axis.size)
    return y


def among_zeros(b: Builder, x: Value, filters: Value, bias: Value, axes: Sequence[Span]) -> Value:
    """A plain convolution, with the mirrored filter, of the input spread out among zeros."""
    plain = []
    for number, axis in enumerate(axes, start=1):
        x = spread(b, x, number, axis.stride)
        check_size(x.type, "input, spread by its strides,")
        filters = b.op("reverse", filters, axis=number + 1)
        after = max(axis.before + axis.size - x.shape[number], 0)
        before = max(axis.extent - 1 - axis.before, 0)
        plain.append(Span(x.shape[number], axis.taps, 1, axis.dilation, before, after))
    check_padded_size(x.shape, plain)
    y = windows.convolve(b, x, filters, bias, plain)
    for number, axis in enumerate(axes, start=1):
        y = sliced(b, y, number, max(axis.before + 1 - axis.extent, 0), axis.size)
    return y
