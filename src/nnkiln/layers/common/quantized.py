"""The arithmetic of quantised tensors, as TFLite's reference kernels define it.

Scales are stored as float32 and combined in float64, unless a function says otherwise.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, Array, DType, limits
from nnkiln.layers.table import Layer, Operand, Result


def rounds_as_onnx(layer: Layer) -> bool:
    """With the option rounding="onnx", scales are combined in float32 and ties go to even."""
    return layer.options.get("rounding") == "onnx"


def float32_ratio(first: ArrayLike, second: ArrayLike, divisor: ArrayLike) -> Array:
    """first * second / divisor as ONNX Runtime computes it, but never infinite."""
    with np.errstate(all="ignore"):
        product = np.asarray(first, FLOAT32) * np.asarray(second, FLOAT32)
        return np.asarray(np.minimum(product / np.asarray(divisor, FLOAT32), np.finfo(FLOAT32).max))


def is_quantized(tensor: Result) -> bool:
    """How arithmetic reads a tensor: bytes are always quantised, and 32 bits or more never."""
    if tensor.dtype == INT16:
        return tensor.quantization is not None
    return tensor.is_integer and tensor.dtype.itemsize == 1


def check_symmetric(*tensors: Result) -> None:
    """Most int16 kernels have no room for a zero point."""
    for tensor in tensors:
        if tensor.dtype == INT16 and tensor.zero_point:
            raise GraphError(
                f"the {tensor.role} is int16, so its zero point must be 0, not {tensor.zero_point}"
            )


def check_quantized_as(tensor: Result, steps: int, zero_point: int) -> None:
    """For a kernel whose result is always in `steps` steps to the unit."""
    if tensor.zero_point != zero_point or abs(steps * tensor.scale - 1) > 1e-3:
        raise GraphError(
            f"the {tensor.role} must have the scale 1/{steps} and the zero point {zero_point}, "
            f"but has {tensor.scale:g} and {tensor.zero_point}"
        )


def scale_exponent(tensor: Result) -> int | None:
    """The scale's binary logarithm, if that is as near to an integer as the engines demand."""
    exponent = math.log2(tensor.scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def integer_scale(scale: ArrayLike) -> tuple[Array, Array]:
    """A 31-bit multiplier and a shift, such that `scale` is nearly multiplier / 2**shift.

    A scale too small for that becomes 0. One too large is cut down, and still saturates.
    """
    mantissa, exponent = np.frexp(np.asarray(scale, FLOAT64))
    multiplier = np.floor(mantissa * 2**31 + 0.5).astype(INT64)
    carry = multiplier >> 31
    shift = 31 - exponent - carry
    return np.where(shift > 62, 0, multiplier >> carry), np.clip(shift, 0, 62)


def rescale(
    builder: Builder,
    x: Value,
    scale: ArrayLike,
    dtype: DType,
    *,
    input_zp: int = 0,
    output_zp: int = 0,
    rounding: str = "double",
) -> Value:
    """(x - input_zp) * scale + output_zp, saturated. `scale` is one number, or one per channel."""
    if rounding == "float64_away":
        operands = constant(scale, FLOAT64), constant(0, INT8)
    elif rounding == "float32_even":
        operands = constant(scale, FLOAT32), constant(0, INT8)
    else:
        multiplier, shift = integer_scale(scale)
        operands = constant(multiplier, INT32), constant(shift, INT8)
    zero_points = {"input_zp": input_zp, "output_zp": output_zp}
    return builder.op("rescale", x, *operands, dtype=dtype, rounding=rounding, **zero_points)


def requantize(
    builder: Builder,
    x: Value,
    scale: ArrayLike,
    output: Result,
    *,
    input_zp: int = 0,
    rounding: str = "double",
) -> Value:
    """`rescale` to the type and the zero point of a layer's output."""
    zero_points = {"input_zp": input_zp, "output_zp": output.zero_point}
    return rescale(builder, x, scale, output.dtype, rounding=rounding, **zero_points)


def centered(builder: Builder, x: Operand) -> Value:
    """The stored integers less the zero point, as int32."""
    wide = builder.cast(x.value, INT32)
    return builder.op("sub", wide, x.zero_point) if x.zero_point else wide


def quantize_bound(bound: float, tensor: Result) -> int:
    """The stored integer nearest to a real number, by a float32 division with ties away from 0."""
    low, high = limits(tensor.dtype)
    with np.errstate(over="ignore"):
        steps = float(np.float32(bound) / np.float32(tensor.scale))
    nearest = math.copysign(math.floor(min(abs(steps), high - low) + 0.5), steps)
    return max(low, min(tensor.zero_point + int(nearest), high))
