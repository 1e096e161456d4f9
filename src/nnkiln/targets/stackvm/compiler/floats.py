"""Float ops in terms of the machine's, and casts from floats.

nncase's max and min give their first operand if either is NaN, and its `convert` is undefined for
NaN. So `max(0, x)` guards a `convert`, after which NaN is 0 in nncase as it is here.
"""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import BOOL, FLOAT32, INT32, TensorType, is_float, is_integer, limits
from nnkiln.passes.expansions.reductions import first_that_equals_the_maximum
from nnkiln.passes.ranges import lies_within
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.stackvm.compiler.legalizer import WHOLE, Legalizer, Results, float_limits, on

RULES = Rules()

HALF_FLOATS = ("float16", "bfloat16")
_ARITHMETIC = (Kind.ELEMENTWISE, Kind.CONTRACTION, Kind.WINDOW, Kind.REDUCTION)
_COMPUTING = [op for op in OPS if OPS[op].kind in _ARITHMETIC and "cast" not in op]
# From here on, a float32 has no fraction.
_NO_FRACTION = float(1 << 23)


def rounded(b: Legalizer, x: Value, rounding: str) -> Value:
    """The machine's own `round` is not used, since its ties differ between releases."""
    size = b.op("abs", x)
    whole = b.op("floor", size)
    if rounding == "away":
        whole = b.op("add", whole, b.op("floor", b.op("mul", b.op("sub", size, whole), 2)))
    elif rounding == "even":
        lifted = b.op("add", b.op("clamp", size, low=0, high=_NO_FRACTION), _NO_FRACTION)
        whole = b.keep("maximum", whole, b.op("sub", lifted, _NO_FRACTION))
    return b.op("mul", whole, b.op("clamp", b.op("mul", x, 2), low=-1, high=1))


@on(RULES, *_COMPUTING, "argmax", "resize")
def half_floats_in_float32(b: Legalizer, node: Node) -> Value | None:
    if not any(x.dtype.name in HALF_FLOATS for x in node.inputs) or node.op == "table":
        return None
    operands = [b.as_float(x) if is_float(x.dtype) else x for x in node.inputs]
    attrs = {**node.attrs, "dtype": FLOAT32} if "dtype" in node.attrs else node.attrs
    return b.cast(b.op(node.op, *operands, **attrs), node.output.dtype)


@on(RULES, "cast")
def cast_by_way_of_float32(b: Legalizer, node: Node) -> Value | None:
    (x,), dtype = node.inputs, node.output.dtype
    if x.dtype == dtype:
        return x
    if dtype == FLOAT32:
        return b.as_float(x)
    if x.dtype.name in HALF_FLOATS or (dtype.name in HALF_FLOATS and not is_float(x.dtype)):
        return b.op("cast", b.as_float(x), **node.attrs)
    if dtype == BOOL:
        return b.op("logical_not", b.op("equal", x, 0))
    return None


@on(RULES, "cast")
def saturating_cast(b: Legalizer, node: Node) -> Value | None:
    """`convert` truncates, and is undefined for NaN and outside the range of its result."""
    (x,), dtype = node.inputs, node.output.dtype
    if x.dtype != FLOAT32 or not is_integer(dtype):
        return None
    low, high = float_limits(dtype)
    inside = b.op("clamp", x, low=low, high=high)
    if (clamp := b.producer(x)) and clamp.op == "clamp":
        low, high = (min(max(clamp.attrs[end], low), high) for end in ("low", "high"))
    number = b.op("add", b.keep("maximum", 0, inside), b.keep("minimum", 0, inside))
    whole = rounded(b, number, node.attrs["rounding"])
    stored = b.keep("cast", whole, dtype=dtype, rounding="truncate")
    known = min(math.floor(low), 0), max(math.ceil(high), 0)
    if lies_within(known, WHOLE):
        b.bound(stored, known)
        return stored
    return b.op("select", b.op("greater", x, float_limits(dtype)[1]), limits(dtype)[1], stored)


@on(RULES, "reciprocal")
def reciprocal(b: Legalizer, node: Node) -> Value:
    return b.op("divide", 1, *node.inputs)


@on(RULES, "sigmoid")
def sigmoid_before_its_instruction(b: Legalizer, node: Node) -> Value | None:
    if b.abilities.has("sigmoid"):
        return None
    return b.op("divide", 1, b.op("add", b.op("exp", b.op("negate", *node.inputs)), 1))


@on(RULES, "maximum", "minimum")
def extreme_with_nan(b: Legalizer, node: Node) -> Value | None:
    if node.output.dtype != FLOAT32:
        return None
    first, second = sorted(node.inputs, key=_is_never_nan)
    if node.attrs["nan_mode"] == "ignore":
        first = _unless_nan(b, first, second)
        return b.keep(node.op, first, _unless_nan(b, second, first))
    found = b.keep(node.op, first, second)
    if _is_never_nan(second):
        return found
    return b.op("add", found, b.op("clamp", second, low=0, high=0))


def _unless_nan(b: Legalizer, x: Value, otherwise: Value | float) -> Value:
    return x if _is_never_nan(x) else b.op("select", b.op("equal", x, x), x, otherwise)


def _is_never_nan(x: Value) -> bool:
    return x.data is not None and not np.isnan(x.data).any()


@on(RULES, "clamp")
def clamp_that_ignores_nan(b: Legalizer, node: Node) -> Value | None:
    if node.output.dtype != FLOAT32 or node.attrs["nan_mode"] != "ignore":
        return None
    low, high = node.attrs["low"], node.attrs["high"]
    return b.op("clamp", _unless_nan(b, node.inputs[0], low), low=low, high=high)


@on(RULES, "argmax")
def argmax_of_finite_numbers(b: Legalizer, node: Node) -> Results:
    """nncase crashes on a row with no finite number, and before 1.8 with no positive one."""
    (x,) = node.inputs
    if x.dtype != FLOAT32:
        return None
    if not b.abilities.since("1.8"):
        return first_that_equals_the_maximum(b, node)
    return b.keep("argmax", b.keep("maximum", float(np.finfo(FLOAT32).min), x), **node.attrs)


@on(RULES, "equal", "greater", "greater_equal")
def comparison_before_its_instruction(b: Legalizer, node: Node) -> Value | None:
    x, y = node.inputs
    if x.dtype != FLOAT32 or b.abilities.has("compare"):
        return None

    def is_positive(x: Value) -> Value:
        truth = b.op("ceil", b.op("clamp", b.keep("maximum", 0, x), low=0, high=1))
        return b.as_float(b.keep("cast", truth, dtype=BOOL))

    def exceeds(x: Value, y: Value) -> Value:
        return is_positive(b.op("sub", x, y))

    if node.op == "greater":
        return b.from_float(exceeds(x, y), BOOL)
    is_number = (is_positive(b.op("clamp", each, low=1, high=1)) for each in (x, y))
    holds = b.op("sub", b.op("mul", *is_number), exceeds(y, x))
    return b.from_float(b.op("sub", holds, exceeds(x, y)) if node.op == "equal" else holds, BOOL)


@on(RULES, "select")
def select_by_a_float_condition(b: Legalizer, node: Node) -> Value | None:
    """`ternary` only moves its floats, so it serves any type of four bytes."""
    (condition, *sides), dtype = node.inputs, node.output.dtype
    if dtype.itemsize != 4 or not (b.abilities.has("ternary") or dtype == FLOAT32):
        return None
    carrier = FLOAT32 if b.abilities.has("ternary") else INT32
    sides = [x if dtype == carrier else b.keep("bitcast", x, dtype=carrier) for x in sides]
    if carrier == FLOAT32:
        result = TensorType(FLOAT32, node.output.shape)
        chosen = b.machine_op("ternary", result, b.as_float(condition), *sides)
    else:
        chosen = b.keep("select", condition, *sides)
    return chosen if dtype == carrier else b.keep("bitcast", chosen, dtype=dtype)
