"""Mathematical functions of one tensor.

Those that the core lacks are formulas that neither cancel near zero nor overflow on the way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from nnkiln.core.checks import FLOATS, NUMBERS, check_elements
from nnkiln.core.idioms import other_leg
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import FLOAT32, is_float, is_integer
from nnkiln.layers.common.floats import in_float32
from nnkiln.layers.reducing.softmax import log_of_sum

Function: TypeAlias = Callable[[Translation, Value], Value]

_CORE_OPS = (
    "Ceil",
    "Cos",
    "Erf",
    "Exp",
    "Floor",
    "Reciprocal",
    "Sigmoid",
    "Sin",
    "Sqrt",
    "Tanh",
)
# From here on x*x + 1 is x*x, even in float64.
_HUGE = 2.0**28


def of_floats(name: str) -> Callable[[Function], Function]:
    """Enter a function of one float operand. It is given float32 or float64."""

    def register(function: Function) -> Function:
        @onnx_op(name, "input")
        def translate(t: Translation, x: Value) -> Value:
            check_elements("the input", x.dtype, FLOATS)
            return in_float32(t.builder, functools.partial(function, t), x)

        return function

    return register


def _core_op(op: str, t: Translation, x: Value) -> Value:
    return t.op(op, x)


for _name in _CORE_OPS:
    of_floats(_name)(functools.partial(_core_op, _name.lower()))
onnx_op("Abs", "input")(functools.partial(_core_op, "abs"))


@onnx_op("Neg", "input")
def neg(t: Translation, x: Value) -> Value:
    # The core's negation of a narrow integer saturates, and ONNX's wraps.
    return t.op("sub", 0, x) if is_integer(x.dtype) else t.op("negate", x)


@onnx_op("Sign", "input")
def sign(t: Translation, x: Value) -> Value:
    check_elements("the input", x.dtype, NUMBERS)
    if x.dtype.kind == "u":
        return t.op("minimum", x, 1)
    return in_float32(t.builder, functools.partial(t.layer, "SIGN"), x)


@of_floats("Round")
def round_to_even(t: Translation, x: Value) -> Value:
    if x.dtype == FLOAT32:
        return t.layer("ROUND", x)
    # The last place of a float64 this large is 1, so the sum does the rounding.
    size, anchor = t.op("abs", x), 2.0**52
    whole = _with_sign_of(t, x, t.op("sub", t.op("add", size, anchor), anchor))
    return t.op("select", t.op("greater", anchor, size), whole, x)


@of_floats("Expm1")
def expm1(t: Translation, x: Value) -> Value:
    """tanh(x / 2) is (exp(x) - 1) / (exp(x) + 1)."""
    power = t.op("exp", x)
    y = t.op("mul", t.op("tanh", t.op("mul", x, 0.5)), t.op("add", power, 1))
    return t.op("select", t.op("equal", power, 1), x, y)


@of_floats("Log")
def log(t: Translation, x: Value) -> Value:
    """A LogSoftmax that is spelt out keeps its digits near 0, as the operator does."""
    total = _behind_casts(t, x)
    if total and total.op == "reduce_sum" and total.output.dtype == x.dtype:
        (terms,) = total.inputs
        if (powers := _behind_casts(t, terms)) and powers.op == "exp":
            return log_of_sum(t.builder, x, terms, total.attrs["axis"])
    return t.op("log", x)


@of_floats("Log1p")
def log1p(t: Translation, x: Value) -> Value:
    """log(1 + x) / x changes slowly, so it may be taken at the x that the rounded sum holds."""
    total = t.op("add", x, 1)
    held = t.op("sub", total, 1)
    correction = t.op("select", t.op("equal", held, x), 1, t.op("divide", x, held))
    return t.op("select", t.op("equal", held, 0), x, t.op("mul", t.op("log", total), correction))


@of_floats("Tan")
def tan(t: Translation, x: Value) -> Value:
    return t.op("divide", t.op("sin", x), t.op("cos", x))


@of_floats("Asin")
def asin(t: Translation, x: Value) -> Value:
    return t.op("atan2", x, other_leg(t.builder, x))


@of_floats("Acos")
def acos(t: Translation, x: Value) -> Value:
    return t.op("atan2", other_leg(t.builder, x), x)


@of_floats("Atan")
def atan(t: Translation, x: Value) -> Value:
    return t.op("atan2", x, 1)


@of_floats("Cosh")
def cosh(t: Translation, x: Value) -> Value:
    """exp(x) overflows a little before half of it does."""
    root = t.op("exp", t.op("mul", t.op("abs", x), 0.5))
    larger = t.op("mul", t.op("mul", root, 0.5), root)
    return t.op("add", larger, t.op("divide", 0.25, larger))


@of_floats("Sinh")
def sinh(t: Translation, x: Value) -> Value:
    return t.op("mul", t.op("tanh", x), cosh(t, x))


@of_floats("Asinh")
def asinh(t: Translation, x: Value) -> Value:
    size, square = t.op("abs", x), t.op("mul", x, x)
    root_less_one = t.op("divide", square, t.op("add", t.op("sqrt", t.op("add", square, 1)), 1))
    return _with_sign_of(t, x, _area(t, size, t.op("add", size, root_less_one)))


@of_floats("Acosh")
def acosh(t: Translation, x: Value) -> Value:
    excess = t.op("sub", x, 1)
    root = t.op("mul", t.op("sqrt", excess), t.op("sqrt", t.op("add", x, 1)))
    return _area(t, x, t.op("add", excess, root))


@of_floats("Atanh")
def atanh(t: Translation, x: Value) -> Value:
    size = t.op("abs", x)
    excess = t.op("divide", t.op("add", size, size), t.op("sub", 1, size))
    return _with_sign_of(t, x, t.op("mul", log1p(t, excess), 0.5))


def _behind_casts(t: Translation, x: Value) -> Node | None:
    """What made x, before it was reshaped or rounded to another float."""
    node = t.builder.producer(x)
    while node and node.op in ("cast", "reshape") and is_float(node.output.dtype):
        node = t.builder.producer(node.inputs[0])
    return node


def _area(t: Translation, x: Value, excess: Value) -> Value:
    """log(1 + excess), which for a huge x is log(2 * x), though the excess has overflowed."""
    is_huge = t.op("greater", x, _HUGE)
    y = log1p(t, t.op("select", is_huge, t.op("sub", x, 1), excess))
    return t.op("select", is_huge, t.op("add", y, math.log(2)), y)


def _with_sign_of(t: Translation, x: Value, size: Value) -> Value:
    """The `size` is 0 wherever x is."""
    unless_positive = t.op("select", t.op("greater", 0, x), t.op("negate", size), x)
    return t.op("select", t.op("greater", x, 0), size, unless_positive)
