"""Keeps each op to the operands for which its instruction is defined and agrees with the core.

These rules run once and last, so they make only ops that need no more rewriting.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import is_nonzero
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import INT32, INT64, UINT64, is_float, is_integer, limits
from nnkiln.passes.ranges import lies_within, own_range
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.v0.compiler.legalization.idioms import flat, is_number, negated_where

RULES = Rules()


@RULES.on("check")
def single_condition(b: Builder, node: Node) -> tuple[Value, ...]:
    return _check(b, node.inputs[0], node.attrs["message"])


def _check(b: Builder, condition: Value, message: str) -> tuple[Value, ...]:
    if condition.type.size > 1:
        condition = b.op("reduce_all", flat(b, condition), axis=0)
    return b.results("check", condition, message=message)


@RULES.on("arithmetic_right_shift", "logical_left_shift", "logical_right_shift")
def count_below_the_width(b: Builder, node: Node) -> Value | None:
    x, count = node.inputs
    most = 8 * x.dtype.itemsize - 1
    if lies_within(own_range(count), (0, most)):
        return None
    return b.op(node.op, x, b.op("bitwise_and", count, most))


@RULES.on("intdiv")
def divisor_that_cannot_trap(b: Builder, node: Node) -> Value | None:
    """Zero traps, and so does -1 under the least integer."""
    x, divisor = node.inputs
    _check(b, is_nonzero(b, divisor), "division by zero")
    if own_range(divisor)[0] >= 0:
        return None
    negates = b.op("equal", divisor, -1)
    quotient = b.op("intdiv", x, b.op("select", negates, 1, divisor))
    return b.op("select", negates, b.op("sub", 0, x), quotient)


@RULES.on("reduce_sum")
def sum_that_cannot_overflow(b: Builder, node: Node) -> Value | None:
    """The instruction adds signed integers. C widens those of 8 and 16 bits by itself."""
    (x,) = node.inputs
    if is_float(x.dtype) or x.dtype.itemsize < 4:
        return None
    wide = b.cast(x, INT64)
    if x.dtype.itemsize == 4:
        return b.cast(b.op("reduce_sum", wide, **node.attrs), x.dtype)
    limbs = b.op("logical_right_shift", wide, 32), b.op("bitwise_and", wide, 2**32 - 1)
    high, low = (b.op("reduce_sum", limb, **node.attrs) for limb in limbs)
    return b.cast(b.op("add", b.op("logical_left_shift", high, 32), low), x.dtype)


@RULES.on("maximum", "minimum")
def extreme_with_nan(b: Builder, node: Node) -> Value | None:
    """The instructions give their first operand if either is NaN."""
    first, second = node.inputs
    decides = second if node.attrs["nan_mode"] == "propagate" else first
    if not is_float(first.dtype) or (decides.data is not None and not np.isnan(decides.data).any()):
        return None
    extreme = b.op(node.op, first, second, **node.attrs)
    return b.op("select", is_number(b, decides), extreme, second)


@RULES.on("reduce_max", "reduce_min")
def reduction_without_nan(b: Builder, node: Node) -> Value | None:
    (x,), axis = node.inputs, node.attrs["axis"]
    if not is_float(x.dtype):
        return None
    counts = is_number(b, x)
    numbers = b.op("select", counts, x, -math.inf if node.op == "reduce_max" else math.inf)
    needed = "reduce_all" if node.attrs["nan_mode"] == "propagate" else "reduce_any"
    has_one = b.op(needed, counts, axis=axis)
    return b.op("select", has_one, b.op(node.op, numbers, axis=axis), math.nan)


@RULES.on("dynamic_slice", "dynamic_update_slice")
def box_within_the_tensor(b: Builder, node: Node) -> Value:
    x, *update, start = node.inputs
    lasts = np.subtract(x.shape, update[0].shape if update else node.output.shape)
    if start.dtype != INT32:
        start = b.cast(start, UINT64 if start.dtype.kind == "u" else INT64)
    held = b.op("minimum", b.op("maximum", start, 0), constant(lasts, start.dtype))
    return b.op(node.op, x, *update, b.cast(held, INT32), **node.attrs)


@RULES.on("cast")
def whole_and_in_range(b: Builder, node: Node) -> Value | None:
    """The instruction truncates, and is undefined for NaN and beyond the range of the result."""
    (x,), dtype = node.inputs, node.output.dtype
    if not (is_float(x.dtype) and is_integer(dtype)):
        return None
    if rounded := _ROUNDINGS.get(node.attrs["rounding"]):
        x = negated_where(b, b.op("greater", 0, x), rounded(b, b.op("abs", x)))
    least, most = limits(dtype)
    beyond = x.dtype.type(most + 1)
    highest = int(np.nextafter(beyond, x.dtype.type(0)))
    number = b.op("select", is_number(b, x), x, 0)
    held = b.op("clamp", number, low=float(least), high=float(highest))
    result = b.op("cast", held, dtype=dtype, rounding="truncate")
    if highest == most:
        return result
    return b.op("select", b.op("greater_equal", x, float(beyond)), most, result)


def _ties_to_even(b: Builder, size: Value) -> Value:
    """From this power of two upwards floats are whole, so adding it rounds."""
    anchor = 2.0 ** np.finfo(size.dtype).nmant
    rounded = b.op("sub", b.op("add", size, anchor), anchor)
    return b.op("select", b.op("greater", anchor, size), rounded, size)


def _ties_up(b: Builder, size: Value) -> Value:
    whole = b.op("floor", size)
    rises = b.op("greater_equal", b.op("sub", size, whole), 0.5)
    return b.op("add", whole, b.cast(rises, size.dtype))


# Of a number that is not negative.
_ROUNDINGS: dict[str, Callable[[Builder, Value], Value]] = {"even": _ties_to_even, "away": _ties_up}
