"""Conversions between types, and between real numbers and quantised ones."""

from __future__ import annotations

import numpy as np

from nnkiln.core.semantics.numbers import ties_away
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT32, DType, Shape, is_float, is_integer, limits
from nnkiln.layers.common.floats import complex_of, real_part, widened
from nnkiln.layers.common.lookup import every_step, look_up
from nnkiln.layers.common.quantized import float32_ratio, requantize, rounds_as_onnx
from nnkiln.layers.table import Layer, Operand, Result, core_dtype, layer_op

_CASTABLE = (
    "float32|float16|bfloat16|float64|int8|uint8|int16|uint16|int32|uint32|int64|bool|complex64"
)
_SUB_BYTE_LIMITS = {"int2": (-2, 1), "int4": (-8, 7), "uint4": (0, 15)}
_SUB_BYTE = "|".join(_SUB_BYTE_LIMITS)


@layer_op(
    "CAST",
    "input",
    [f"{_CASTABLE} -> {_CASTABLE}", f"{_SUB_BYTE} -> float32", f"float32 -> {_SUB_BYTE}"],
    note="A float beyond an integer type saturates, and NaN becomes the greatest integer.",
)
def cast(layer: Layer, x: Operand) -> Value:
    builder, dtype = layer.builder, layer.output.dtype
    if x.dtype == dtype:
        return x.value
    y = real_part(builder, x.value) if x.dtype.kind == "c" else widened(builder, x.value)
    if dtype.kind == "c":
        return complex_of(builder, builder.cast(y, FLOAT32), constant(0, FLOAT32))
    if dtype.name in _SUB_BYTE_LIMITS:
        low, high = _SUB_BYTE_LIMITS[dtype.name]
        y = builder.op("clamp", y, low=float(low), high=float(high))
    if is_float(y.dtype) and is_integer(core_dtype(dtype)):
        whole = builder.op("cast", y, dtype=core_dtype(dtype), rounding="truncate")
        return builder.op("select", builder.op("equal", y, y), whole, _limits(dtype)[1])
    if is_float(dtype) and dtype.itemsize < 4:
        y = builder.cast(y, FLOAT32)  # LiteRT rounds twice
    return builder.cast(y, dtype)


@layer_op(
    "QUANTIZE",
    "input",
    [
        "float32 -> int8|uint8|int16|int4|uint4",
        "int8|uint8|int16|int32 -> int8|uint8|int16",
        "int8|int16 -> int32",
    ],
    note="Infinities and other huge values saturate, and NaN becomes the zero point.",
)
def quantize(layer: Layer, x: Operand) -> Value:
    builder, output = layer.builder, layer.output
    if x.is_integer and rounds_as_onnx(layer):
        return _through_float32(layer, x)
    if x.is_integer:
        return requantize(builder, x.value, x.scale / output.scale, output, input_zp=x.zero_point)
    scale, zero_point = _parameters(output, x.shape)
    low, high = _limits(output.dtype)
    # Bounding the steps keeps the sum below from wrapping, whatever the input.
    steps = builder.op("divide", x.value, scale)
    steps = builder.op("clamp", steps, low=float(low - high), high=float(high - low))
    ties = "even" if rounds_as_onnx(layer) else "away"
    stored = builder.op("add", builder.op("cast", steps, dtype=INT32, rounding=ties), zero_point)
    return builder.cast(builder.op("clamp", stored, low=low, high=high), core_dtype(output.dtype))


def _through_float32(layer: Layer, x: Operand) -> Value:
    """What dequantising a byte and quantising it gives: by one product, if that never differs."""
    output, steps = layer.output, every_step(x).astype(FLOAT32)
    ratio = float32_ratio(x.scale, 1, output.scale)
    with np.errstate(over="ignore"):
        exact = np.rint(steps * np.float32(x.scale) / np.float32(output.scale))
        if not np.array_equal(exact, np.rint(steps * ratio)):
            return look_up(layer, x, exact)
    return requantize(
        layer.builder, x.value, ratio, output, input_zp=x.zero_point, rounding="float32_even"
    )


@layer_op("DEQUANTIZE", "input", [f"int8|uint8|int16|{_SUB_BYTE}|float16 -> float32"])
def dequantize(layer: Layer, x: Operand) -> Value:
    builder = layer.builder
    if is_float(x.dtype):
        return builder.cast(x.value, FLOAT32)
    scale, zero_point = _parameters(x, x.shape)
    steps = builder.op("sub", builder.cast(x.value, INT32), zero_point)
    return builder.op("mul", builder.cast(steps, FLOAT32), scale)


@layer_op("FAKE_QUANT", "input", ["float32 -> float32"])
def fake_quant(layer: Layer, x: Operand) -> Value:
    builder, op = layer.builder, layer.builder.op
    low, high, step = _nudged_range(layer)
    above_low = op("sub", op("clamp", x.value, low=low, high=high), low)
    steps = op("mul", above_low, float(1 / np.float32(step)))
    whole = builder.cast(op("cast", steps, dtype=INT32, rounding="away"), FLOAT32)
    return op("add", op("mul", whole, step), low)


def _nudged_range(layer: Layer) -> tuple[float, float, float]:
    """FAKE_QUANT's bounds, moved so that zero is a whole number of steps away, and its step."""
    bits = layer.options.get("num_bits", 0)
    if not 2 <= bits <= 16:
        raise GraphError(f"num_bits is {bits}; it must be from 2 to 16")
    low, high = (np.float32(layer.options.get(name, 0)) for name in ("min", "max"))
    ends = np.array([layer.options.get("narrow_range", False), 2**bits - 1], FLOAT32)
    with np.errstate(all="ignore"):
        step = (high - low) / (ends[1] - ends[0])
        zero_point = ties_away(np.clip(ends[0] - low / step, *ends))
        nudged = (ends - zero_point) * step
        if not (step > 0 and np.isfinite([*nudged, 1 / step]).all()):
            raise GraphError(f"the range from {low:g} to {high:g} cannot be divided into steps")
    return float(nudged[0]), float(nudged[1]), float(step)


def _limits(dtype: DType) -> tuple[int, int]:
    return _SUB_BYTE_LIMITS.get(dtype.name) or limits(dtype)


def _parameters(tensor: Result, shape: Shape) -> tuple[Value, Value]:
    """The scales and zero points, as constants that broadcast to `shape`."""
    quantization = tensor.checked_quantization()
    count, axis = len(quantization.scales), quantization.axis
    layout: Shape = ()
    if quantization.per_channel:
        if shape[axis : axis + 1] != (count,):
            raise GraphError(
                f"the {tensor.role} has {count} scales along axis {axis}, "
                f"but its shape is {list(shape)}"
            )
        layout = (count,) + (1,) * (len(shape) - axis - 1)
    return (
        constant(np.reshape(quantization.scales, layout), FLOAT32),
        constant(np.reshape(quantization.zero_points, layout), INT32),
    )
