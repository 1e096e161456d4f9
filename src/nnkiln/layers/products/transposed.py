"""Transposed convolutions: each input cell adds a copy of the filter to the output."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import Shape
from nnkiln.layers.common.windows import WINDOW_CHOICES, Span, filter_spans
from nnkiln.layers.elementwise.activations import activate
from nnkiln.layers.products import basics as products
from nnkiln.layers.table import Layer, Operand, layer_op

_OPERANDS = "output_shape filter input bias?"
_TYPES = [
    "int32 float32|int8 float32 float32 -> float32",
    "int32 int8 int8 int32 -> int8",
    "int32 uint8 uint8 int32 -> uint8",
    "int32 int8|int16 int16 int32|int64 -> int16",
]

# MediaPipe stores a C structure: the padding, and the strides along the width and the height.
_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_PADDINGS = {1: "SAME", 2: "VALID"}
_MOST_STRIDE = 2**15 - 1  # as in LiteRT


@layer_op(
    "TRANSPOSE_CONV",
    _OPERANDS,
    _TYPES,
    note="Circle's int16 weights, and its uint8 weights with a zero point for each channel, are "
    "taken too. Hybrid products are summed exactly, where LiteRT sums them as floats.",
    **WINDOW_CHOICES,
)
def transpose_conv(
    layer: Layer, output_shape: Operand, weights: Operand, x: Operand, bias: Operand | None
) -> Value:
    return _transpose_conv(layer, _stated_shape(output_shape, 4), weights, x, bias)


@layer_op(
    "CUSTOM:Convolution2DTransposeBias",
    "input filter bias",
    ["float32 float32 float32 -> float32"],
    note="MediaPipe's operator, with the output size that MediaPipe's kernel computes.",
)
def mediapipe_transpose_conv(layer: Layer, x: Operand, weights: Operand, bias: Operand) -> Value:
    options = mediapipe_options(layer.options)
    layer = replace(layer, options=options)
    batch, *cells, _ = x.shape_of_rank(4)
    outputs, *taps, _ = weights.shape_of_rank(4)
    sizes = []
    for size, last, stride in zip(cells, taps, layer.positive("stride_h", "stride_w"), strict=True):
        if options["padding"] == "SAME":
            last = min(last, (size - 1) % stride + 1)
        sizes.append((size - 1) * stride + last)
    return _transpose_conv(layer, (batch, *sizes, outputs), weights, x, bias)


def mediapipe_options(custom: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the TRANSPOSE_CONV that does the same."""
    stored = custom.get("custom_options") or b""
    if len(stored) < _MEDIAPIPE_OPTIONS.size:
        raise GraphError(f"the options take {_MEDIAPIPE_OPTIONS.size} bytes, not {len(stored)}")
    padding, stride_w, stride_h = _MEDIAPIPE_OPTIONS.unpack_from(stored)
    if padding not in _MEDIAPIPE_PADDINGS:
        raise GraphError(f"the padding is {padding}; it must be 1 (SAME) or 2 (VALID)")
    return {
        "padding": _MEDIAPIPE_PADDINGS[padding],
        "stride_h": stride_h,
        "stride_w": stride_w,
        "fused_activation_function": "NONE",
    }


@layer_op(
    "CONV_3D_TRANSPOSE", _OPERANDS, ["int32 float32 float32 float32 -> float32"], **WINDOW_CHOICES
)
def conv_3d_transpose(
    layer: Layer, output_shape: Operand, weights: Operand, x: Operand, bias: Operand | None
) -> Value:
    """A plain convolution, with the mirrored filter, of the input spread out among zeros."""
    builder = layer.builder
    *taps, outputs, _ = weights.shape_of_rank(5)
    spans = _spans(layer, _stated_shape(output_shape, 5), x, tuple(taps), outputs, dilated=True)
    cells, mirrored, pad = x.value, builder.transpose(weights.value, (3, 0, 1, 2, 4)), []
    for axis, span in enumerate(spans, start=1):
        cells = spread(builder, cells, axis, span.stride)
        mirrored = builder.op("reverse", mirrored, axis=axis)
        pad += [span.extent - 1 - span.before, span.size + span.before - cells.shape[axis]]
    start = products.bias_vector(layer, bias, outputs, x.dtype)
    dilation = tuple(span.dilation for span in spans)
    y = builder.op("conv3d", cells, mirrored, start, pad=tuple(pad), dilation=dilation)
    return activate(layer, y)


def _transpose_conv(
    layer: Layer, shape: Shape, weights: Operand, x: Operand, bias: Operand | None
) -> Value:
    outputs, *taps, _ = weights.shape_of_rank(4)
    spans = _spans(layer, shape, x, tuple(taps), outputs, dilated=False)
    out_pad = []
    for span in spans:
        reached = (span.count - 1) * span.stride + span.taps
        out_pad += [-span.before, span.before + span.size - reached]
    stride = tuple(span.stride for span in spans)
    contract = functools.partial(
        layer.builder.op, "transpose_conv2d", out_pad=tuple(out_pad), stride=stride
    )
    products.require_symmetric(x, weights)
    return activate(layer, products.convolve(layer, contract, x, weights, bias))


def _stated_shape(output_shape: Operand, rank: int) -> Shape:
    if output_shape.shape != (rank,):
        raise GraphError(f"the output_shape must be int32[{rank}], not {output_shape.value.type}")
    return tuple(output_shape.constant().tolist())


def _spans(
    layer: Layer, shape: Shape, x: Operand, taps: Shape, outputs: int, dilated: bool
) -> list[Span]:
    """The windows of the convolution that leads from the output's `shape` back to the input's."""
    batch, *sizes, _ = x.shape_of_rank(len(shape))
    if min(shape[1:]) < 1 or (shape[0], shape[-1]) != (batch, outputs):
        raise GraphError(
            f"the output's shape cannot be {list(shape)}, for a batch of {batch} "
            f"and a filter with {outputs} output channels"
        )
    spans = filter_spans(layer, shape, taps, dilated)
    if (stride := max(span.stride for span in spans)) > _MOST_STRIDE:
        raise GraphError(f"a stride is {stride}; it must be at most {_MOST_STRIDE}")
    if (counts := [span.count for span in spans]) != sizes:
        raise GraphError(
            f"an output of {list(shape[1:-1])} cells needs an input of {counts}, not of {sizes}"
        )
    return spans


def spread(builder: Builder, x: Value, axis: int, stride: int) -> Value:
    """With stride - 1 zeros between neighbours."""
    if stride == 1:
        return x
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    padding = (*[(0, 0)] * (axis + 1), (0, stride - 1), *[(0, 0)] * len(after))
    spaced = builder.op("pad", builder.reshape(x, (*before, size, 1, *after)), 0, padding=padding)
    spaced = builder.reshape(spaced, (*before, size * stride, *after))
    kept = (*before, (size - 1) * stride + 1, *after)
    return builder.op("slice", spaced, start=(0,) * len(kept), size=kept)
