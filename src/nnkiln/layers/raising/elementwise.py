"""Raises arithmetic, comparisons, casts and reductions."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import BOOL, FLOAT32, INT32, TensorType, is_float, is_integer, limits
from nnkiln.layers.raising.gates import gated_activation
from nnkiln.layers.raising.raiser import Raiser, integers, raises

_ALIKE = {
    **{op: op.upper() for op in "add sub ceil cos exp floor log rsqrt sin sqrt tanh".split()},  # noqa: SIM905
    **{op: op.upper() for op in ("logical_and", "logical_not", "logical_or", "bitwise_xor")},
    "minimum": "MINIMUM",
    "maximum": "MAXIMUM",
    "mul": "MUL",
    "divide": "DIV",
    "intdiv": "DIV",
    "logical_xor": "NOT_EQUAL",
    "sigmoid": "LOGISTIC",
}
_REDUCTIONS = {
    **{op: op.upper() for op in ("reduce_all", "reduce_any", "reduce_max", "reduce_min")},
    "reduce_product": "REDUCE_PROD",
    "reduce_sum": "SUM",
}
_CLAMPS = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


@raises(" ".join(_ALIKE))
def alike(r: Raiser, node: Node, *operands: Value) -> Value:
    if node.attrs.get("shift"):
        raise UnsupportedError("a product with a shift")
    if activation := gated_activation(r, node):
        return activation
    x, other = operands[0], operands[-1].data
    is_against_zero = other is not None and not other.any() and x.shape == node.output.shape
    if node.op == "maximum" and x.dtype == FLOAT32 and is_against_zero:
        return r.map("RELU", x)
    options = {"fused_activation_function": "NONE"} if _ALIKE[node.op] == "DIV" else {}
    return r.map(_ALIKE[node.op], *operands, dtype=x.dtype, **options)


@raises("equal greater greater_equal")
def compare(r: Raiser, node: Node, a: Value, b: Value) -> Value:
    return r.map(node.op.upper(), a, b, dtype=BOOL)


@raises("select", "float32 int32 int64 bool")
def select(r: Raiser, _: Node, condition: Value, a: Value, b: Value) -> Value:
    return r.map("SELECT_V2", condition, a, b)


@raises("pow")
def power(r: Raiser, node: Node, a: Value, b: Value) -> Value:
    if b.data is not None and (b.data == 2).all() and a.shape == node.output.shape:
        return r.map("MUL", a, a)
    return r.map("POW", a, b)


@raises("atan2", "float32")
def atan2(r: Raiser, node: Node, a: Value, b: Value) -> Value:
    """LiteRT's kernel does not broadcast."""
    shape = node.output.shape
    wide = (
        x if x.shape == shape else r.moved("BROADCAST_TO", shape, x, integers(shape))
        for x in (a, b)
    )
    return r.map("ATAN2", *wide)


@raises("abs")
def absolute(r: Raiser, _: Node, x: Value) -> Value:
    return r.map("ABS", x) if x.dtype == FLOAT32 else r.map("MAXIMUM", x, r.map("NEG", x))


@raises("negate")
def negate(r: Raiser, node: Node, x: Value) -> Value:
    offset, dtype = node.attrs["input_zp"] + node.attrs["output_zp"], node.output.dtype
    y = r.map("SUB", offset, x) if offset else r.map("NEG", x)
    return _bounded(r, y, *limits(dtype)) if is_integer(dtype) and dtype.itemsize < 4 else y


@raises("reciprocal")
def reciprocal(r: Raiser, _: Node, x: Value) -> Value:
    return r.map("DIV", 1, x, fused_activation_function="NONE")


@raises("bitwise_not")
def complement(r: Raiser, _: Node, x: Value) -> Value:
    return r.map("SUB", -1, x)


@raises("arithmetic_right_shift logical_right_shift", "int8 int16 int32 uint8 uint16 uint32")
def right_shift(r: Raiser, node: Node, a: Value, b: Value) -> Value:
    """RIGHT_SHIFT copies the sign if the type has one, and clamps the count."""
    if node.attrs.get("round") or (a.dtype.kind == "u") != node.op.startswith("logical"):
        raise UnsupportedError(f"{node.op} of {a.dtype.name}")
    count = r.map("FLOOR_MOD", r.cast(b, INT32), 8 * a.dtype.itemsize)
    return r.map("RIGHT_SHIFT", a, r.cast(count, a.dtype))


@raises("remainder", "float32")
def remainder(r: Raiser, _: Node, a: Value, b: Value) -> Value:
    magnitude = r.map("FLOOR_MOD", r.map("ABS", a), r.map("ABS", b))
    return r.map("MUL", magnitude, r.map("SIGN", a))


@raises("clamp", keeps_scale=(0,))
def clamp(r: Raiser, node: Node, x: Value) -> Value:
    low, high = node.attrs["low"], node.attrs["high"]
    if quantization := x.type.quantization:
        shift = limits(x.dtype)[0] - limits(node.output.dtype)[0]
        low, high = low + shift, high + shift
        if (low, high) == (quantization.zero_points[0], limits(x.dtype)[1]):
            return r.map("RELU", x)
    elif x.dtype == FLOAT32:
        top = math.inf if high >= np.finfo(FLOAT32).max else high
        if (low, top) in _CLAMPS:
            return r.map(_CLAMPS[low, top], x)
    return _bounded(r, x, low, high)


def _bounded(r: Raiser, x: Value, low: float, high: float) -> Value:
    least, greatest = limits(x.dtype) if is_integer(x.dtype) else (-math.inf, math.inf)
    x = r.map("MAXIMUM", x, low) if low > least else x
    return r.map("MINIMUM", x, high) if high < greatest else x


@raises("cast", "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 bool")
def cast(r: Raiser, node: Node, x: Value) -> Value:
    """A float beyond the range of 32 or 64 bits is left to the engine."""
    dtype, rounding = node.output.dtype, node.attrs["rounding"]
    if is_float(x.dtype) and is_integer(dtype) and (rounding != "truncate" or dtype.itemsize < 4):
        if rounding == "away" or x.dtype.itemsize > 4:
            raise UnsupportedError(f"a cast of {x.dtype} that rounds '{rounding}' and saturates")
        x = r.cast(x, FLOAT32)
        x = r.map("ROUND", x) if rounding == "even" else x
        x = _bounded(r, x, *limits(dtype)) if dtype.itemsize < 4 else x
    return r.cast(x, dtype)


@raises("bitcast", "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64")
def bitcast(r: Raiser, node: Node, x: Value) -> Value:
    return r.map("BITCAST", x, dtype=node.output.dtype)


@raises("table", "int8 uint8 int16 int32 int64 float32 bool")
def table(r: Raiser, node: Node, x: Value, entries: Value) -> Value:
    if x.dtype.itemsize > 1:
        raise UnsupportedError("a table that interpolates")
    indices, lowest = r.cast(x, INT32), limits(x.dtype)[0]
    indices = r.map("SUB", indices, lowest) if lowest else indices
    return r.moved("GATHER", node.output.shape, entries, indices, axis=0)


@raises(" ".join(_REDUCTIONS))
def reduce(r: Raiser, node: Node, x: Value) -> Value:
    """Core ops take one axis at a time, and a layer op all of them."""
    op, axes = _REDUCTIONS[node.op], [node.attrs["axis"]]
    before = r.producers.get(x)
    is_alike = before and before.op == op and before.attrs.get("keep_dims")
    if before and is_alike and (earlier := before.inputs[1].data) is not None:
        x, axes = before.inputs[0], sorted({*(earlier.ravel() % len(x.shape)).tolist(), *axes})
    return r.moved(op, node.output.shape, x, integers(axes), keep_dims=True)


@raises("argmax", "float32 int32")
def argmax(r: Raiser, node: Node, x: Value) -> Value:
    axis = constant([node.attrs["axis"]], INT32)
    return r.op("ARG_MAX", node.output.type, x, axis, output_type="INT32")


@raises("argsort", "float32 int32 int64")
def argsort(r: Raiser, node: Node, x: Value) -> Value:
    tensors = [TensorType(x.dtype, node.output.shape), node.output.type]
    return r.results("TOPK_V2", tensors, x, integers(node.attrs["count"]))[1]


@raises("cumsum", "float32 int32 int64")
def cumsum(r: Raiser, node: Node, x: Value) -> Value:
    return r.moved("CUMSUM", x.shape, x, integers(node.attrs["axis"]), exclusive=False)
