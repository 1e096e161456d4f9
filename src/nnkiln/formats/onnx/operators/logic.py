"""Comparisons, logic, choices and the operators on bits."""

from __future__ import annotations

import functools
import math

from nnkiln.core.checks import FLOATS, INTEGERS, check_elements, check_same_dtype
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import BOOL
from nnkiln.layers.common.floats import widened
from nnkiln.layers.movement.basics import broadcast_to

# The core op of the same meaning, and the operands.
_CORE_OPS = {
    "And": ("logical_and", "a b"),
    "Or": ("logical_or", "a b"),
    "Xor": ("logical_xor", "a b"),
    "BitwiseAnd": ("bitwise_and", "a b"),
    "BitwiseOr": ("bitwise_or", "a b"),
    "BitwiseXor": ("bitwise_xor", "a b"),
    "BitwiseNot": ("bitwise_not", "input"),
    "Greater": ("greater", "a b"),
    "GreaterOrEqual": ("greater_equal", "a b"),
    "Where": ("select", "condition a b"),
}


def _core_op(op: str, t: Translation, *operands: Value) -> Value:
    return t.op(op, *operands)


def _swapped(op: str, t: Translation, a: Value, b: Value) -> Value:
    return t.op(op, b, a)


for _name, (_op, _operands) in _CORE_OPS.items():
    onnx_op(_name, _operands)(functools.partial(_core_op, _op))
onnx_op("Not", "input", since=1)(functools.partial(_core_op, "logical_not"))
for _name, _op in {"Less": "greater", "LessOrEqual": "greater_equal"}.items():
    onnx_op(_name, "a b")(functools.partial(_swapped, _op))


@onnx_op("Equal", "a b")
def equal(t: Translation, a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return t.op("logical_not", t.op("logical_xor", a, b))
    return t.op("equal", a, b)


@onnx_op("IsNaN", "input")
def is_nan(t: Translation, x: Value) -> Value:
    check_elements("the input", x.dtype, FLOATS)
    x = widened(t.builder, x)
    return t.op("logical_not", t.op("equal", x, x))


@onnx_op("IsInf", "input")
def is_inf(t: Translation, x: Value) -> Value:
    check_elements("the input", x.dtype, FLOATS)
    x = widened(t.builder, x)
    positive, negative = t.integer("detect_positive", 1), t.integer("detect_negative", 1)
    if positive and negative:
        return t.op("equal", t.op("abs", x), math.inf)
    if positive or negative:
        return t.op("equal", x, math.inf if positive else -math.inf)
    return broadcast_to(t.builder, constant(False, BOOL), x.shape)


@onnx_op("BitShift", "input count")
def bit_shift(t: Translation, x: Value, count: Value) -> Value:
    """A count that is negative, or not less than the width, shifts every bit out."""
    check_same_dtype(x.type, count.type)
    check_elements("the input", x.dtype, INTEGERS)
    t.text("direction")  # which has no default
    leftwards = t.choice("direction", ("LEFT", "RIGHT")) == "LEFT"
    last = 8 * x.dtype.itemsize - 1
    fits = t.op("equal", count, t.op("bitwise_and", count, last))
    if x.dtype.kind == "i" and not leftwards:
        return t.op("arithmetic_right_shift", x, t.op("select", fits, count, last))
    shifted = t.op("logical_left_shift" if leftwards else "logical_right_shift", x, count)
    return t.op("select", fits, shifted, 0)
