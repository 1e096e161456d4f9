"""What convolutions and matrix products share: their types, biases, zero points and scales."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Array, DType, is_integer
from nnkiln.layers.common.quantized import float32_ratio, integer_scale, requantize, rounds_as_onnx
from nnkiln.layers.products import hybrid
from nnkiln.layers.table import Layer, Operand

# A core convolution with its window decided. It takes x, the weights as the file has them and a
# bias, and for integers the attributes input_zp and weight_zp.
Contraction: TypeAlias = Callable[..., Value]

# The types of an input, a filter, a bias and a result.
TYPES = (
    "float32 float32|float16 float32|float16 -> float32",
    "float32 int8|uint8|int4 float32 -> float32",
    "int8 int8|int4 int32 -> int8",
    "uint8 uint8 int32 -> uint8",
    "int16 int8|int4|int16 int32|int64 -> int16",
)
NOTE = (
    "float16, int4 and int16 weights, and uint8 weights with a zero point for each channel, are "
    "taken even where LiteRT has no kernel for them. For int16 data, the type of the bias decides "
    "the width of the sums. The hybrid quantiser rounds 0.49999997 to 0, where LiteRT on x86-64 "
    "may give 1."
)


def is_hybrid(x: Operand, weights: Operand) -> bool:
    return not x.is_integer and is_integer(weights.value.dtype)


def convolve(
    layer: Layer,
    contract: Contraction,
    x: Operand,
    weights: Operand,
    bias: Operand | None,
    channel_axis: int = 0,
    asymmetric: bool = True,
) -> Value:
    """A layer's output before its activation. `asymmetric` picks the quantiser, if it is hybrid."""
    builder = layer.builder
    if is_hybrid(x, weights):
        y = _hybrid(builder, contract, x, weights, channel_axis, asymmetric)
        return add_bias(layer, y, bias)
    total = sums(layer, contract, x, weights, bias, channel_axis)
    if not x.is_integer:
        return total
    return narrow(layer, total, output_scale(layer, x, weights, channel_axis))


def sums(
    layer: Layer,
    contract: Contraction,
    x: Operand,
    weights: Operand,
    bias: Operand | None,
    channel_axis: int = 0,
) -> Value:
    """The sums of products with the bias, for a layer that is not hybrid."""
    builder = layer.builder
    start = bias_vector(layer, bias, weights.shape[channel_axis], _sum_type(layer, weights, bias))
    if not x.is_integer:
        return contract(x.value, builder.cast(weights.value, FLOAT32), start)
    matrix, weight_zp = _with_one_zero_point(builder, weights, channel_axis)
    return contract(x.value, matrix, start, input_zp=x.zero_point, weight_zp=weight_zp)


def bias_vector(layer: Layer, bias: Operand | None, channels: int, dtype: DType) -> Value:
    if bias is None:
        return constant(np.broadcast_to(np.zeros((), dtype), channels))
    if math.prod(bias.shape) != channels:
        raise GraphError(
            f"the filter has {channels} output channels, but the bias is {bias.value.type}"
        )
    return layer.builder.cast(layer.builder.reshape(bias.value, (channels,)), dtype)


def add_bias(layer: Layer, y: Value, bias: Operand | None) -> Value:
    if bias is None:
        return y
    return layer.builder.op("add", y, bias_vector(layer, bias, y.shape[-1], y.dtype))


def output_scale(layer: Layer, x: Operand, weights: Operand, channel_axis: int = 0) -> Array:
    """What a sum is multiplied by to become the layer's output."""
    weight_scales = hybrid.channel_scales(weights, channel_axis)
    if rounds_as_onnx(layer):
        return float32_ratio(x.scale, weight_scales, layer.output.scale)
    return np.asarray(x.scale * weight_scales / layer.output.scale)


def narrow(layer: Layer, total: Value, scale: Array) -> Value:
    """Integer sums round twice if they are int32, and once, by a 16-bit multiplier, if int64."""
    if rounds_as_onnx(layer):
        return requantize(layer.builder, total, scale, layer.output, rounding="float32_even")
    if total.dtype == INT32:
        return requantize(layer.builder, total, scale, layer.output)
    multiplier, shift = integer_scale(scale)
    most = np.iinfo(INT16).max
    # A scale of 2**15 or more takes any sum but 0 to the end of the output's range.
    multiplier = np.where(shift < 16, most, np.minimum((multiplier + 2**15) >> 16, most))
    return layer.builder.op(
        "rescale",
        total,
        constant(multiplier, INT16),
        constant(np.maximum(shift - 16, 0), INT8),
        dtype=layer.output.dtype,
        rounding="single",
        output_zp=layer.output.zero_point,
    )


def require_symmetric(x: Operand, weights: Operand) -> None:
    """The engines refuse or ignore the zero point of a signed filter."""
    signed = x.is_integer and weights.value.dtype != UINT8
    if signed and any(weights.checked_quantization().zero_points):
        raise UnsupportedError(f"with an {weights.dtype.name} filter whose zero point is not 0")


def _sum_type(layer: Layer, weights: Operand, bias: Operand | None) -> DType:
    if not layer.output.is_integer:
        return FLOAT32
    if layer.output.dtype != INT16 or weights.dtype == UINT8:
        return INT32
    if weights.dtype == INT16:
        return INT64
    if bias is not None:
        return bias.dtype
    return INT32 if layer.options.get("quantized_bias_type") == "INT32" else INT64


def _with_one_zero_point(builder: Builder, weights: Operand, axis: int) -> tuple[Value, int]:
    """Circle gives uint8 weights a zero point for each channel. Without them they are int16."""
    zero_points = weights.checked_quantization().zero_points
    if len(set(zero_points)) == 1:
        return weights.value, zero_points[0]
    channels = hybrid.channel_scales(weights, axis).size
    if len(zero_points) != channels:
        raise GraphError(f"the filter has {channels} scales, but {len(zero_points)} zero points")
    shape = [channels if each == axis else 1 for each in range(len(weights.shape))]
    offsets = constant(np.reshape(zero_points, shape), INT16)
    return builder.op("sub", builder.cast(weights.value, INT16), offsets), 0


def _hybrid(
    builder: Builder,
    contract: Contraction,
    x: Operand,
    weights: Operand,
    channel_axis: int,
    asymmetric: bool,
) -> Value:
    """Each item of the batch is quantised as one row."""
    batch, *item = x.shape
    rows = hybrid.quantize(builder, builder.reshape(x.value, (batch, math.prod(item))), asymmetric)
    cells = builder.reshape(hybrid.centered(builder, rows), x.shape)
    total = contract(cells, hybrid.signed_weights(builder, weights), constant(0, INT32))
    total = builder.cast(total, FLOAT32)
    input_scale = builder.reshape(rows.scale, (batch, *[1] * len(item)))
    filter_scale = constant(hybrid.channel_scales(weights, channel_axis), FLOAT32)
    # The order is that of each of LiteRT's kernels: one last bit can change what a later layer
    # quantises. Only the depthwise one has its channels last.
    if asymmetric and channel_axis == 0:
        return builder.op("mul", builder.op("mul", total, filter_scale), input_scale)
    return builder.op("mul", total, builder.op("mul", input_scale, filter_scale))
