"""Elementwise ops, out of those that have an instruction."""

from __future__ import annotations

import math

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import FLOAT32, INT32, limits
from nnkiln.targets.ascend.compiler.vector.builder import Arithmetic, integers, recipe
from nnkiln.targets.ascend.compiler.vector.limbs import exact, quotient


@recipe("float", "add", "sub", "mul", "divide", "remainder", "pow", "atan2", "negate", "abs")
@recipe("float", "equal", "greater", "greater_equal", "ceil", "floor", "reciprocal")
@recipe("float", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf")
@recipe("integer", "add", "sub", "maximum", "minimum", "equal")
@recipe("integer", "bitwise_and", "bitwise_or", "bitwise_xor")
@recipe("bool", "logical_and", "logical_not", "select")
def as_it_is(b: Arithmetic, node: Node, *operands: Value) -> Value:
    return b.op(node.op, *operands)


@recipe("float", "sigmoid")
def sigmoid(b: Arithmetic, _: Node, x: Value) -> Value:
    return b.op("reciprocal", b.op("add", b.op("exp", b.op("negate", x)), 1))


def _extremum(b: Arithmetic, op: str, x: Value, y: Value, nan_mode: str) -> Value:
    if nan_mode == "ignore":
        x, y = (
            one
            if one.data is not None and (one.data == one.data).all()
            else b.op("select", b.op("equal", one, one), one, other)
            for one, other in ((x, y), (y, x))
        )
    return b.op(op, x, y)


@recipe("float", "maximum", "minimum")
def float_extremum(b: Arithmetic, node: Node, x: Value, y: Value) -> Value:
    return _extremum(b, node.op, x, y, node.attrs["nan_mode"])


@recipe("float", "clamp")
def float_clamp(b: Arithmetic, node: Node, x: Value) -> Value:
    low, high, nan_mode = (node.attrs[key] for key in ("low", "high", "nan_mode"))
    if low > -math.inf or nan_mode == "ignore":
        x = _extremum(b, "maximum", x, constant(low, FLOAT32), nan_mode)
    return b.op("minimum", x, high) if high < math.inf else x


@recipe("bool", "logical_or")
def logical_or(b: Arithmetic, _: Node, x: Value, y: Value) -> Value:
    neither = b.op("logical_and", b.op("logical_not", x), b.op("logical_not", y))
    return b.op("logical_not", neither)


@recipe("bool", "logical_xor", "equal")
def compared_bools(b: Arithmetic, node: Node, x: Value, y: Value) -> Value:
    one, zero = constant(1, FLOAT32), constant(0, FLOAT32)
    ends = (one, zero) if node.op == "equal" else (zero, one)
    return b.op("equal", b.op("select", x, one, zero), b.op("select", y, *ends))


@recipe("integer", "greater_equal")
def greater_equal(b: Arithmetic, _: Node, x: Value, y: Value) -> Value:
    return b.at_least(x, y)


@recipe("integer", "greater")
def greater(b: Arithmetic, _: Node, x: Value, y: Value) -> Value:
    return b.op("logical_not", b.at_least(y, x))


@recipe("integer", "clamp")
def clamp(b: Arithmetic, node: Node, x: Value) -> Value:
    return b.held(x, node.attrs["low"], node.attrs["high"])


@recipe("integer", "abs")
def magnitude(b: Arithmetic, _: Node, x: Value) -> Value:
    return b.op("maximum", x, b.op("sub", 0, x))


@recipe("integer", "bitwise_not")
def bitwise_not(b: Arithmetic, _: Node, x: Value) -> Value:
    return b.op("sub", -1, x)


@recipe("integer", "negate")
def negate(b: Arithmetic, node: Node, x: Value) -> Value:
    zeros, dtype = (node.attrs["input_zp"], node.attrs["output_zp"]), node.output.dtype
    total, (least, most) = sum(zeros), limits(dtype)
    if dtype.itemsize <= 2 or any(zeros):
        x = b.held(x, max(total - most, least), min(total - least, most))
        return b.held(b.op("sub", integers(total), x), least, most)
    return b.op("sub", 0, x)


@recipe("integer", "mul")
def mul(b: Arithmetic, node: Node, x: Value, y: Value) -> Value:
    if not (shift := node.attrs["shift"]):
        return b.op("mul", x, y)
    x, y = sorted((x, y), key=lambda each: (each.data is not None, max(map(abs, b.range(each)))))
    return quotient(b, [(x, y), (exact(1), exact(1 << shift - 1))], shift)


def _count(b: Arithmetic, node: Node, count: Value) -> Value:
    return b.low_bits(count, (8 * node.output.dtype.itemsize).bit_length() - 1)


@recipe("integer", "logical_left_shift")
def left_shift(b: Arithmetic, node: Node, x: Value, count: Value) -> Value:
    return b.op(node.op, x, _count(b, node, count))


@recipe("integer", "arithmetic_right_shift")
def arithmetic_right_shift(b: Arithmetic, node: Node, x: Value, count: Value) -> Value:
    count = _count(b, node, count)
    if not node.attrs["round"]:
        return b.op(node.op, x, count)
    # With one bit more kept, rounding is taking away half of it, rounded down.
    rounds = b.op("minimum", count, 1)
    finer = b.op(node.op, x, b.knowing(b.op("sub", count, rounds), (0, 30)))
    half = b.right(finer, 1)
    return b.op("sub", finer, half if b.range(count)[0] else b.op("mul", half, rounds))


@recipe("integer", "logical_right_shift")
def logical_right_shift(b: Arithmetic, node: Node, x: Value, count: Value) -> Value:
    count, width = _count(b, node, count), 8 * node.output.dtype.itemsize
    x = b.low_bits(x, width) if width < 32 else x
    shifted = b.op("arithmetic_right_shift", x, count)
    if b.range(x)[0] >= 0:
        return shifted
    sign_copies = b.op("logical_left_shift", b.left(b.right(x, 31), 1), b.op("sub", 31, count))
    return b.op("sub", shifted, sign_copies)


@recipe("integer", "clz")
def clz(b: Arithmetic, node: Node, x: Value) -> Value:
    """A float's exponent is the length of a number, if that has few enough bits not to round."""

    def length(small: Value) -> Value:
        biased = b.right(b.op("bitcast", b.cast(small, FLOAT32), dtype=INT32), 23)
        return b.op("maximum", b.op("sub", biased, 126), 0)

    width = 8 * node.output.dtype.itemsize
    if width < 32:
        return b.op("sub", width, length(b.low_bits(x, width)))
    high = b.left(b.right(x, 8), 8)
    total = length(b.op("maximum", b.op("maximum", high, b.op("minimum", x, 255)), 0))
    return b.op("mul", b.op("sub", 32, total), b.op("add", b.right(x, 31), 1))


@recipe("integer", "intdiv")
def intdiv(b: Arithmetic, node: Node, x: Value, y: Value) -> Value:
    low, high = b.range(y)
    if not (y.data.all() if y.data is not None else low > 0 or high < 0):
        raise UnsupportedError("the vector unit cannot report intdiv's division by zero")
    floor = b.opaque("floor_divide", (x, y), INT32, node.output.shape)
    is_whole = b.op("equal", b.op("mul", floor, y), x)
    return b.op("select", is_whole, floor, b.op("sub", floor, b.right(floor, 31)))
