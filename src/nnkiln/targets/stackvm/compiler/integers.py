"""Integer and boolean ops in float32, which is all that most tensor instructions take.

That is exact where every value is within 2**24. Quantised arithmetic is taken too, though it is
only approximated: products, `rescale`, and wide sums of their results, which are assumed not to
wrap. What is left becomes a loop of scalar instructions, or is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import BOOL, FLOAT32, is_float, is_integer, limits
from nnkiln.passes.expansions.reductions import first_that_equals_the_maximum
from nnkiln.passes.ranges import Range, lies_within, own_range, unwrapped_range
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.stackvm.compiler.floats import rounded
from nnkiln.targets.stackvm.compiler.legalizer import WHOLE, Legalizer, Results, on

RULES = Rules()

_PRODUCTS = ("conv2d", "depthwise_conv2d", "matmul")
_MOVEMENTS = [op for op, signature in OPS.items() if signature.kind is Kind.MOVEMENT]


def _plus(b: Legalizer, x: Value, amount: float) -> Value:
    return b.op("add", x, amount) if amount else x


def _wrapped(b: Legalizer, x: Value, into: Range) -> Value:
    """The range has a power of two of values."""
    count = into[1] + 1 - into[0]
    turns = b.op("floor", b.op("mul", _plus(b, x, -into[0]), 1 / count))
    return b.op("sub", x, b.op("mul", turns, count))


def _saturated(b: Legalizer, node: Node, x: Value) -> Value:
    low, high = limits(node.output.dtype)
    return b.op("clamp", _plus(b, x, node.attrs["output_zp"]), low=low, high=high)


def _ties_up(b: Legalizer, x: Value) -> Value:
    return b.op("floor", b.op("add", x, 0.5))


def _unchanged(b: Legalizer, node: Node, *operands: Value) -> Value:
    return b.op(node.op, *operands, **node.attrs)


def _mul(b: Legalizer, node: Node, x: Value, y: Value) -> Value:
    product, shift = b.op("mul", x, y), node.attrs["shift"]
    return _ties_up(b, b.op("mul", product, 0.5**shift)) if shift else product


def _shift(b: Legalizer, node: Node, x: Value, count: Value) -> Value:
    counts = (0, 8 * node.output.dtype.itemsize - 1)
    if not lies_within(b.range(node.inputs[1]), counts):
        count = _wrapped(b, count, counts)
    if node.op == "logical_left_shift":
        return b.op("mul", x, b.op("pow", 2, count))
    quotient = b.op("mul", x, b.op("pow", 0.5, count))
    return _ties_up(b, quotient) if node.attrs["round"] else b.op("floor", quotient)


def _clz(b: Legalizer, node: Node, x: Value) -> Value:
    """Counts the powers of two above x. A negative x has no leading zeros."""
    powers = constant(np.exp2(np.arange(8 * node.output.dtype.itemsize)), FLOAT32)
    above = b.op("clamp", b.op("sub", powers, b.reshape(x, (x.type.size, 1))), low=0, high=1)
    zeros = b.reshape(b.op("reduce_sum", above, axis=1), x.shape)
    return b.op("mul", zeros, b.op("clamp", b.op("add", x, 1), low=0, high=1))


def _select(b: Legalizer, node: Node, condition: Value, x: Value, y: Value) -> Value:
    if b.abilities.has("ternary"):
        return b.op("select", node.inputs[0], x, y)
    return b.op("add", b.op("mul", condition, x), b.op("mul", b.op("sub", 1, condition), y))


def _product(b: Legalizer, node: Node, x: Value, y: Value, *bias: Value) -> Value:
    names = ("a_zp", "b_zp") if node.op == "matmul" else ("input_zp", "weight_zp")
    attrs: dict[str, Any] = {**node.attrs, **dict.fromkeys(names, 0)}
    attrs |= {"dtype": FLOAT32} if "dtype" in attrs else {}
    centred = (_plus(b, each, -node.attrs[name]) for each, name in zip((x, y), names, strict=True))
    return b.op(node.op, *centred, *bias, **attrs)


# Each takes the builder, the node and its operands as floats. The result has not wrapped yet.
_FORMS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("abs", "add", "sub", "clamp", "cumsum", "max_pool2d"), _unchanged),
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_sum", *_MOVEMENTS), _unchanged),
    **dict.fromkeys(("maximum", "minimum"), lambda b, node, x, y: b.keep(node.op, x, y)),
    **dict.fromkeys(("logical_left_shift", "arithmetic_right_shift"), _shift),
    **dict.fromkeys(_PRODUCTS, _product),
    "mul": _mul,
    "clz": _clz,
    "select": _select,
    "cast": lambda b, node, x: x,
    "bitwise_not": lambda b, node, x: b.op("sub", -1, x),
    "logical_not": lambda b, node, x: b.op("sub", 1, x),
    "logical_and": lambda b, node, x, y: b.op("mul", x, y),
    "logical_or": lambda b, node, x, y: b.keep("maximum", x, y),
    "logical_xor": lambda b, node, x, y: b.op("abs", b.op("sub", x, y)),
    "reduce_all": lambda b, node, x: b.op("reduce_min", x, **node.attrs),
    "reduce_any": lambda b, node, x: b.op("reduce_max", x, **node.attrs),
}


@on(RULES, *_FORMS)
def in_float32(b: Legalizer, node: Node) -> Value | None:
    dtype = node.output.dtype
    if any(is_float(x.dtype) for x in (*node.inputs, node.output)):
        return None
    if node.op == "cast" and dtype == BOOL:
        return None
    if node.op in _MOVEMENTS and not any(x in b.held for x in node.inputs):
        return None
    reach = (0, 1) if dtype == BOOL else unwrapped_range(node, [*map(b.range, node.inputs)])
    fits = reach is not None and lies_within(reach, own_range(node.output))
    # Ties of a shift are found by adding a half, which needs a bit to spare.
    room = (WHOLE[0] // 2, WHOLE[1] // 2)
    is_exact = reach is not None and lies_within(reach, room) and _has_exact_operands(b, node)
    may_deviate = dtype.itemsize >= 4 and not b.inexact.isdisjoint(node.inputs)
    if node.op in _PRODUCTS:
        may_deviate = fits
    elif fits and node.op == "cast":
        may_deviate = node.inputs[0] in b.held and node.inputs[0] in b.inexact
    if not (is_exact or may_deviate):
        return None
    found = _FORMS[node.op](b, node, *map(b.as_float, node.inputs))
    if is_exact and not fits and dtype.itemsize <= 2:
        found = _wrapped(b, found, limits(dtype))
    elif is_exact and not fits:
        return None
    result = b.from_float(found, dtype, reach if fits else None)
    if not is_exact:
        b.inexact.add(result)
    return result


def _has_exact_operands(b: Legalizer, node: Node) -> bool:
    """Rounding keeps the order, so that a clamp to a small range may take any integer."""
    if node.op == "mul" and node.attrs["shift"]:
        x, y = (max(map(abs, b.range(each))) for each in node.inputs)
        return x * y < WHOLE[1] // 2 and node.attrs["shift"] < 24
    if node.op == "arithmetic_right_shift" and node.attrs["round"]:
        return max(map(abs, b.range(node.inputs[0]))) < WHOLE[1] // 2 and b.is_whole(node.inputs[1])
    return node.op == "clamp" or all(map(b.is_whole, node.inputs))


@on(RULES, "equal", "greater", "greater_equal", "argmax")
def order_in_float32(b: Legalizer, node: Node) -> Value | None:
    """Rounding cannot take a large integer to a small one, so one small side is enough."""
    if is_float(node.inputs[0].dtype):
        return None
    is_small = (max(map(abs, b.range(x))) < WHOLE[1] for x in node.inputs)
    if any(is_small) or any(x in b.held for x in node.inputs):
        return _unchanged(b, node, *map(b.as_float, node.inputs))
    return None


@on(RULES, "argmax")
def position_of_a_wide_integer(b: Legalizer, node: Node) -> Results:
    return None if is_float(node.inputs[0].dtype) else first_that_equals_the_maximum(b, node)


@on(RULES, "negate")
def saturating_negate(b: Legalizer, node: Node) -> Value | None:
    (x,) = node.inputs
    if not is_integer(x.dtype) or x.dtype.itemsize > 2:
        return None
    negated = b.op("sub", node.attrs["input_zp"], b.as_float(x))
    return b.from_float(_saturated(b, node, negated), x.dtype)


@on(RULES, "avg_pool2d")
def quantised_average(b: Legalizer, node: Node) -> Value | None:
    (x,) = node.inputs
    if is_float(x.dtype):
        return None
    window = {name: node.attrs[name] for name in ("kernel", "pad", "stride")}
    mean = b.op("avg_pool2d", _plus(b, b.as_float(x), -node.attrs["input_zp"]), **window)
    return _approximated(b, node, rounded(b, mean, "away"))


@on(RULES, "rescale")
def rescale(b: Legalizer, node: Node) -> Value | None:
    (x, multiplier, shift), rounding = node.inputs, node.attrs["rounding"]
    if multiplier.data is None or shift.data is None:
        return None
    if (shift.data < 0).any() or (not is_float(multiplier.dtype) and (multiplier.data < 0).any()):
        return None
    centred = _plus(b, b.as_float(x), -node.attrs["input_zp"])
    unit = np.exp2(-shift.data.astype(np.float64))
    scaled = b.op("mul", centred, constant(multiplier.data * unit, FLOAT32))
    if rounding == "double" and (shift.data > 31).any():
        nudge = constant(np.where(shift.data > 31, 2**30 * unit, 0), FLOAT32)
        scaled = b.op("add", scaled, b.op("mul", b.op("clamp", centred, low=-1, high=1), nudge))
    if is_float(multiplier.dtype):
        return _approximated(b, node, rounded(b, scaled, rounding.partition("_")[2]))
    return _approximated(b, node, _ties_up(b, scaled))


def _approximated(b: Legalizer, node: Node, whole: Value) -> Value:
    result = b.from_float(_saturated(b, node, whole), node.output.dtype)
    b.inexact.add(result)
    return result
