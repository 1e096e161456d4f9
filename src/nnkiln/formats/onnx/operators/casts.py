"""Conversions between element types, by value and by bits."""

from __future__ import annotations

from nnkiln.core.checks import ANY
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx import schema
from nnkiln.formats.onnx.tensors import bit_width, element_type
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    UINT8,
    UNKNOWN,
    DType,
    is_float,
    is_integer,
)
from nnkiln.layers.common.floats import widened
from nnkiln.layers.table import core_dtype

_NOTE = (
    "A float beyond an integer type saturates, or gives 0 if that has under 8 bits. NaN gives 0. "
    "No strings. Of the floats under 16 bits, all but E4M3FN and E5M2 must be constants."
)
GREATEST_FLOAT8 = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


@onnx_op("Cast", "input", _NOTE)
def cast(t: Translation, x: Value) -> Value:
    return _converted(t, x, _wanted_type(t))


@onnx_op("CastLike", "input example", "As Cast. A computed example of under 8 bits counts as 8.")
def cast_like(t: Translation, x: Value, example: Value) -> Value:
    return _converted(t, x, _declared_type(t, 1, example))


@onnx_op("BitCast", "input")
def bit_cast(t: Translation, x: Value) -> Value:
    source, dtype = _declared_type(t, 0, x), _wanted_type(t)
    _check_held("from", source)
    _check_held("to", dtype)
    if bit_width(source) != bit_width(dtype):
        raise GraphError(f"{source} and {dtype} differ in width")
    if bit_width(dtype) < 8:
        return _wrapped(t, x, dtype)
    bits = t.builder.cast(x, UINT8) if x.dtype == BOOL else x
    if dtype == BOOL:
        return t.builder.cast(t.op("bitcast", bits, dtype=UINT8), BOOL)
    return t.op("bitcast", bits, dtype=core_dtype(dtype))


def _wanted_type(t: Translation) -> DType:
    if t.integer("to") not in schema.ELEMENT_TYPES:
        raise GraphError(f"the attribute to is {t.integer('to')}, which stands for no element type")
    return element_type(t.integer("to"))


def _declared_type(t: Translation, position: int, operand: Value) -> DType:
    """The core holds an integer of under 8 bits in a byte, so only the file tells them apart."""
    declared = t.node.inputs[position].dtype
    return operand.dtype if declared == UNKNOWN else declared


def _check_held(side: str, dtype: DType) -> None:
    if not ANY.includes(core_dtype(dtype)):
        raise UnsupportedError(f"{side} {'string' if dtype.hasobject else dtype.name}")


def _converted(t: Translation, x: Value, dtype: DType) -> Value:
    if dtype.kind == "c":
        raise GraphError("complex numbers cannot be cast")
    if x.data is not None and not ANY.includes(x.dtype):
        x = constant(x.data.astype(FLOAT32))
    _check_held("from", x.dtype)
    _check_held("to", dtype)
    if bit_width(dtype) < 8:
        whole = _converted(t, x, INT32) if is_float(x.dtype) else x
        y = _wrapped(t, whole, dtype)
        if is_float(x.dtype):
            return t.op("select", t.op("equal", t.builder.cast(y, INT32), whole), y, 0)
        return y
    if is_float(x.dtype) and is_integer(dtype):
        return t.op("cast", x, dtype=dtype, rounding="truncate")
    if dtype.name in GREATEST_FLOAT8 and t.integer("saturate", 1):
        greatest = GREATEST_FLOAT8[dtype.name]
        real = widened(t.builder, x) if is_float(x.dtype) else t.builder.cast(x, FLOAT64)
        x = t.op("clamp", real, low=-greatest, high=greatest)
    return t.builder.cast(x, dtype)


def _wrapped(t: Translation, x: Value, dtype: DType) -> Value:
    """The lowest bits of an integer, as a type of under 8 bits."""
    held, spare = core_dtype(dtype), 8 - bit_width(dtype)
    topmost = t.op("logical_left_shift", t.builder.cast(x, held), spare)
    return t.op(
        "logical_right_shift" if held == UINT8 else "arithmetic_right_shift", topmost, spare
    )
