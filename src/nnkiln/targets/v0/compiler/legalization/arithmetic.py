"""Elementwise ops and reductions that lack an instruction, for some types or for all."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import bitcast, is_nonzero
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import BOOL, INT64, is_float, limits
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.v0.compiler.legalization.idioms import is_number

RULES = Rules()


@RULES.on("cast")
def cast_to_bool(b: Builder, node: Node) -> Value | None:
    return is_nonzero(b, node.inputs[0]) if node.output.dtype == BOOL else None


@RULES.on("abs")
def size_of_an_integer(b: Builder, node: Node) -> Value | None:
    """`abs_i` is signed, and C leaves it undefined for the least integer."""
    (x,) = node.inputs
    if is_float(x.dtype):
        return None
    return x if x.dtype.kind == "u" else b.op("maximum", x, b.op("sub", 0, x))


@RULES.on("negate")
def negate(b: Builder, node: Node) -> Value:
    (x,), zero_points = node.inputs, (node.attrs["input_zp"], node.attrs["output_zp"])
    if is_float(x.dtype):
        return b.op("mul", x, -1)
    if x.dtype.itemsize > 2 and not any(zero_points):
        return b.op("sub", 0, x)
    # Holding x to where the result fits leaves nothing to saturate, so the rest may wrap.
    total, (least, most) = sum(zero_points), limits(x.dtype)
    if total - least < least or total - most > most:
        return constant(np.broadcast_to(np.array(most if total > 0 else least, x.dtype), x.shape))
    held = b.op("clamp", x, low=max(total - most, least), high=min(total - least, most))
    return b.op("sub", (total - least) % (most - least + 1) + least, held)


@RULES.on("mul")
def widening_product(b: Builder, node: Node) -> Value | None:
    shift, dtype = node.attrs["shift"], node.output.dtype
    if not shift and node.inputs[0].dtype == dtype:
        return None
    product = b.op("mul", *(b.cast(x, INT64 if shift else dtype) for x in node.inputs))
    if shift:
        product = b.op("arithmetic_right_shift", product, shift, round=True)
    return b.cast(product, dtype)


@RULES.on("arithmetic_right_shift")
def rounding_shift(b: Builder, node: Node) -> Value | None:
    """Adds the last bit lost. Doubling x first loses a zero where the count is zero."""
    if not node.attrs["round"]:
        return None
    x, count = node.inputs
    lost = b.op("logical_right_shift", b.op("logical_left_shift", x, 1), count)
    return b.op("add", b.op("arithmetic_right_shift", x, count), b.op("bitwise_and", lost, 1))


@RULES.on("clz")
def leading_zeros(b: Builder, node: Node) -> Value:
    """A binary search for the highest bit."""
    (x,) = node.inputs
    width = 8 * x.dtype.itemsize
    count = constant(width, x.dtype)
    for step in (width >> halvings for halvings in range(1, width.bit_length())):
        upper = b.op("logical_right_shift", x, step)
        is_short = b.op("equal", upper, 0)
        x = b.op("select", is_short, x, upper)
        count = b.op("select", is_short, count, b.op("sub", count, step))
    return b.op("sub", count, x)


@RULES.on("clamp")
def clamp(b: Builder, node: Node) -> Value | None:
    """`clamp_i_u` compares as if signed, and `clamp_f` lets NaN through."""
    (x,), low, high = node.inputs, node.attrs["low"], node.attrs["high"]
    if is_float(x.dtype):
        if node.attrs["nan_mode"] == "propagate":
            return None
        return b.op("clamp", b.op("select", is_number(b, x), x, low), low=low, high=high)
    if (low, high) == limits(x.dtype):
        return x
    return b.op("minimum", b.op("maximum", x, low), high) if x.dtype.kind == "u" else None


@RULES.on("reduce_max", "reduce_min")
def extreme_of_unsigned(b: Builder, node: Node) -> Value | None:
    """The reductions are signed. Turning the top bit over keeps the order."""
    (x,) = node.inputs
    if x.dtype.kind != "u":
        return None
    top = limits(x.dtype)[1] // 2 + 1
    signed = bitcast(b, b.op("bitwise_xor", x, top), np.dtype(f"i{x.dtype.itemsize}"))
    return b.op("bitwise_xor", bitcast(b, b.op(node.op, signed, **node.attrs), x.dtype), top)
