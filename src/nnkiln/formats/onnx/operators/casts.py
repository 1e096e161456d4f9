"""Conversions between element types, by value and by bits."""

from __future__ import annotations

from nnkiln.core.checks import ANY
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx import schema
from nnkiln.formats.onnx.tensors import element_type
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value
from nnkiln.ir.types import BOOL, FLOAT64, UINT8, UNKNOWN, DType, is_float, is_integer
from nnkiln.layers.common.floats import widened

_NOTE = "A float beyond an integer type saturates, and NaN becomes 0."
_GREATEST_FLOAT8 = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


@onnx_op("Cast", "input", _NOTE)
def cast(t: Translation, x: Value) -> Value:
    return _converted(t, x, _wanted_type(t))


@onnx_op("CastLike", "input example", _NOTE)
def cast_like(t: Translation, x: Value, example: Value) -> Value:
    declared = t.node.inputs[1].dtype
    return _converted(t, x, example.dtype if declared == UNKNOWN else declared)


@onnx_op("BitCast", "input")
def bit_cast(t: Translation, x: Value) -> Value:
    dtype = _wanted_type(t)
    _check_held(dtype)
    if dtype.itemsize != x.dtype.itemsize:
        raise GraphError(f"{x.dtype} and {dtype} differ in width")
    bits = t.builder.cast(x, UINT8) if x.dtype == BOOL else x
    if dtype == BOOL:
        return t.builder.cast(t.op("bitcast", bits, dtype=UINT8), BOOL)
    return t.op("bitcast", bits, dtype=dtype)


def _wanted_type(t: Translation) -> DType:
    if t.integer("to") not in schema.ELEMENT_TYPES:
        raise GraphError(f"the attribute to is {t.integer('to')}, which stands for no element type")
    return element_type(t.integer("to"))


def _check_held(dtype: DType) -> None:
    if not ANY.includes(dtype):
        raise UnsupportedError(f"to {'string' if dtype.hasobject else dtype.name}")


def _converted(t: Translation, x: Value, dtype: DType) -> Value:
    _check_held(dtype)
    if is_float(x.dtype) and is_integer(dtype):
        return t.op("cast", x, dtype=dtype, rounding="truncate")
    if dtype.name in _GREATEST_FLOAT8 and t.integer("saturate", 1):
        real = widened(t.builder, x) if is_float(x.dtype) else t.builder.cast(x, FLOAT64)
        x = t.op(
            "clamp", real, low=-_GREATEST_FLOAT8[dtype.name], high=_GREATEST_FLOAT8[dtype.name]
        )
    return t.builder.cast(x, dtype)
