"""Turns constants into integers: a layer's weights and bias, and any other operand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT8, INT32, INT64, Array, DType, Quantization, limits

# Takes a float layer, its weights, the axis of its output channels and the least scale for each of
# them. Gives the int8 weights, within [-127, 127] and with zero points of 0.
WeightQuantizer: TypeAlias = Callable[[Node, Value, int, Array], Value]

MOST_WEIGHT = 127
# Half of what the sums hold, which is 32 bits for int8 and 48 for int16.
_MOST_BIAS = {INT32: 2**30, INT64: 2**46}
# From sums to results. Kernels flush a multiplier below 2**-31 to 0, and the bias with it.
_LEAST_MULTIPLIER = 2.0**-28


def nearest_weights(node: Node, weights: Value, axis: int, least_scales: Array) -> Value:
    """The largest weight of each channel becomes 127, unless that takes too small a scale."""
    assert weights.data is not None
    others = tuple(each for each in range(len(weights.shape)) if each != axis)
    reach = np.abs(weights.data).max(others, initial=0).astype(FLOAT64)
    return weights_with_scales(weights, axis, np.maximum(reach / MOST_WEIGHT, least_scales))


def weights_with_scales(weights: Value, axis: int, scales: Array) -> Value:
    assert weights.data is not None
    scales = scales.astype(FLOAT32)
    shape = [-1 if each == axis else 1 for each in range(len(weights.shape))]
    steps = np.clip(np.rint(weights.data / scales.reshape(shape)), -MOST_WEIGHT, MOST_WEIGHT)
    return constant(steps, INT8, weights.name, _symmetric(scales, axis))


def bias_dtype(activations: DType) -> DType:
    return INT32 if activations == INT8 else INT64


def least_weight_scales(
    bias: Array, dtype: DType, input_scale: float, output_scale: float
) -> Array:
    """Below these a channel's bias would overflow `dtype`, or its multiplier vanish."""
    for_bias = np.abs(bias.astype(FLOAT64)) / _MOST_BIAS[dtype]
    return np.asarray(np.maximum(for_bias, _LEAST_MULTIPLIER * output_scale) / input_scale)


def quantized_bias(
    bias: Array, name: str, dtype: DType, input_scale: float, weights: Value
) -> Value:
    assert weights.type.quantization
    scales = input_scale * np.array(weights.type.quantization.scales)
    steps = np.clip(np.rint(bias / scales), -_MOST_BIAS[dtype], _MOST_BIAS[dtype])
    return constant(steps, dtype, name, _symmetric(scales.astype(FLOAT32), 0))


def quantized_constant(x: Value, dtype: DType, quantization: Quantization) -> Value:
    """What lies outside the range saturates."""
    assert x.data is not None
    steps = np.rint(x.data.astype(FLOAT64) / quantization.scales[0]) + quantization.zero_points[0]
    return constant(np.clip(steps, *limits(dtype)), dtype, x.name, quantization)


def _symmetric(scales: Array, axis: int) -> Quantization:
    return Quantization(tuple(scales.tolist()), (0,) * scales.size, axis if scales.size > 1 else 0)
