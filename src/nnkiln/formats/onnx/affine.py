"""Scales and zero points, and the conversions between real numbers and the integers they define."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnkiln.errors import GraphError
from nnkiln.formats.onnx.translation import Quantized, Translation
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    DType,
    Quantization,
    is_float,
    is_integer,
    limits,
)

BYTES = (INT8, UINT8)
_LAYER_TYPES = (*BYTES, INT16)


@dataclass(frozen=True, slots=True)
class Affine:
    """real = scale * (stored - zero). Each is a scalar, or broadcasts to the tensor."""

    scale: Value
    zero: Value

    @property
    def dtype(self) -> DType:
        return self.zero.dtype

    def stated(self, rank: int = 0) -> Quantization | None:
        """As a layer op takes it: constant, positive, and varying along at most one axis."""
        scale, zero = self.scale.data, self.zero.data
        if scale is None or zero is None or scale.dtype != FLOAT32 or not is_integer(zero.dtype):
            return None
        if len({x.shape for x in (scale, zero) if x.size != 1}) > 1:
            return None
        scale, zero = np.broadcast_arrays(scale, zero)
        axes = [rank - scale.ndim + axis for axis, size in enumerate(scale.shape) if size != 1]
        if len(axes) > 1 or min(axes, default=0) < 0 or not scale.size:
            return None
        if not (np.isfinite(scale) & (scale > 0)).all():
            return None
        return Quantization(tuple(scale.ravel().tolist()), tuple(zero.ravel().tolist()), *axes)


def affine(
    t: Translation, scale: Value | None, zero: Value | None, dtype: DType | None = None
) -> Affine:
    """For a tensor of `dtype`, by default the zero point's. Single numbers become scalars."""
    scale = scale or constant(1, FLOAT32)
    zero = zero or constant(0, UINT8 if dtype is None else dtype)
    if not is_float(scale.dtype):
        raise GraphError(f"a scale must be a float, but is {scale.type}")
    if dtype is not None and zero.dtype != dtype:
        raise GraphError(f"the zero point is {zero.dtype.name}, but its tensor is {dtype.name}")
    return Affine(*(t.builder.reshape(x, ()) if x.type.size == 1 else x for x in (scale, zero)))


def per_tensor(
    t: Translation, scale: Value | None, zero: Value | None, dtype: DType | None = None
) -> Affine:
    """For integers of at most 16 bits."""
    result = affine(t, scale, zero, dtype)
    if result.scale.shape or result.zero.shape:
        shapes = f"{list(result.scale.shape)} and {list(result.zero.shape)}"
        raise GraphError(f"it takes one scale and one zero point here, but has {shapes}")
    check_stored(result.dtype)
    return result


def check_stored(dtype: DType) -> None:
    if not is_integer(dtype) or dtype.itemsize > 2:
        raise GraphError(f"a quantised tensor has integers of at most 16 bits, not {dtype.name}")


def dequantize(t: Translation, x: Value, of: Affine) -> Value:
    """Always to float32."""
    builder, stated = t.builder, of.stated(len(x.shape))
    if stated and x.data is None and x.dtype in _LAYER_TYPES and _fits(stated, x):
        return t.layer("DEQUANTIZE", Quantized(x, stated), dtype=FLOAT32)
    wide = INT32 if is_integer(x.dtype) else FLOAT32
    steps = t.op("sub", builder.cast(x, wide), builder.cast(of.zero, wide))
    return t.op("mul", builder.cast(steps, FLOAT32), builder.cast(of.scale, FLOAT32))


def quantize(t: Translation, x: Value, to: Affine) -> Value:
    """From float32 to integers."""
    stated = to.stated(len(x.shape))
    if stated and x.data is None and to.dtype in _LAYER_TYPES and _fits(stated, x):
        return t.layer("QUANTIZE", x, dtype=to.dtype, quantization=stated, rounding="onnx")
    steps = t.op("divide", x, t.builder.cast(to.scale, FLOAT32))
    return stored(t, steps, to.zero, *limits(to.dtype))


def stored(t: Translation, steps: Value, zero: Value, low: int, high: int) -> Value:
    """Round to even, add the zero point and saturate. NaN becomes the zero point."""
    bounded = t.op("clamp", steps, low=float(low - high), high=float(high - low))
    total = t.op("add", t.builder.cast(bounded, INT32), t.builder.cast(zero, INT32))
    return t.builder.cast(t.op("clamp", total, low=low, high=high), zero.dtype)


def requantize(t: Translation, x: Value, of: Affine, to: Affine) -> Value:
    source, wanted = of.stated(), to.stated()
    if source and (source, of.dtype) == (wanted, to.dtype):
        return x
    if source and wanted and x.dtype in BYTES and to.dtype in BYTES:
        operand = Quantized(x, source)
        return t.layer("QUANTIZE", operand, dtype=to.dtype, quantization=wanted, rounding="onnx")
    return quantize(t, dequantize(t, x, of), to)


def quantize_by_range(t: Translation, x: Value) -> tuple[Value, Affine]:
    """To uint8, with the scale that spans the elements and 0. That is 1 if all are 0."""
    if x.dtype != FLOAT32:
        raise GraphError(f"the input must be float32, but is {x.type}")
    builder = t.builder
    row = builder.reshape(x, (math.prod(x.shape),)) if x.type.size else constant([0], FLOAT32)
    low = t.op("minimum", builder.reshape(t.op("reduce_min", row, axis=0), ()), 0)
    high = t.op("maximum", builder.reshape(t.op("reduce_max", row, axis=0), ()), 0)
    scale = t.op("select", t.op("equal", low, high), 1, t.op("divide", t.op("sub", high, low), 255))
    found = Affine(scale, builder.cast(t.op("divide", t.op("negate", low), scale), UINT8))
    return quantize(t, x, found), found


def _fits(stated: Quantization, x: Value) -> bool:
    return not stated.per_channel or x.shape[stated.axis] == len(stated.scales)
