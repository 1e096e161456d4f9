"""Functions that work element by element."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import FLOATS, check_elements
from nnkiln.core.idioms import is_nonzero, other_leg
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, UINT8, Array, is_float, is_integer
from nnkiln.layers.movement.basics import broadcast_to
from nnkiln.targets.stackvm.tensors.table import Number, Operation, defines, real

_Function = Callable[..., Value]


def _core(op: str) -> _Function:
    return lambda b, *operands: b.op(op, *operands)


def _negated(function: _Function) -> _Function:
    return lambda b, *operands: b.op("logical_not", function(b, *operands))


def _logical(op: str) -> _Function:
    return lambda b, *xs: b.cast(b.op(op, *(is_nonzero(b, x) for x in xs)), xs[0].dtype)


def _as_integers(op: str) -> _Function:
    def apply(b: Builder, *operands: Value) -> Value:
        dtype = operands[0].dtype
        bits = (b.op("bitcast", x, dtype=np.dtype(f"u{dtype.itemsize}")) for x in operands)
        return b.op("bitcast", b.op(op, *bits), dtype=dtype)

    return lambda b, *xs: apply(b, *xs) if is_float(xs[0].dtype) else b.op(op, *xs)


def _divide(b: Builder, x: Value, y: Value) -> Value:
    return b.op("divide" if is_float(x.dtype) else "intdiv", x, y)


def _power(b: Builder, x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return b.op("pow", x, y)
    power = b.op("pow", b.cast(x, FLOAT32), b.cast(y, FLOAT32))
    return b.op("cast", power, dtype=x.dtype, rounding="truncate")


def _floor_mod(b: Builder, x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        rest = b.op("remainder", x, y)
    else:
        rest = b.op("sub", x, b.cast(b.op("mul", b.op("intdiv", x, y), y), x.dtype))
    signs_differ = b.op("logical_xor", b.op("greater", 0, rest), b.op("greater", 0, y))
    wraps = b.op("logical_and", signs_differ, is_nonzero(b, rest))
    return b.op("select", wraps, b.op("add", rest, y), rest)


def _floor_div(b: Builder, x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return b.op("floor", b.op("divide", x, y))
    quotient = b.op("intdiv", x, y)
    is_inexact = is_nonzero(b, _floor_mod(b, x, y))
    is_negative = b.op("logical_xor", b.op("greater", 0, x), b.op("greater", 0, y))
    return b.op("sub", quotient, b.cast(b.op("logical_and", is_inexact, is_negative), x.dtype))


_BINARY: dict[str, _Function] = {
    "add": _core("add"),
    "sub": _core("sub"),
    "mul": _core("mul"),
    "div": _divide,
    "min": _core("minimum"),
    "max": _core("maximum"),
    "pow": _power,
    "floor_div": _floor_div,
    "floor_mod": _floor_mod,
    **{op: _as_integers(op) for op in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{op: _logical(op) for op in ("logical_and", "logical_or", "logical_xor")},
}


def clamped(op: Operation, y: Value) -> Value:
    """The fused activation."""
    low, high = op["fused_clamp_low"], op["fused_clamp_high"]
    if (low, high) == (-math.inf, math.inf):
        return y
    return op.b.op("clamp", y, low=float(low), high=float(high))


@defines("binary")
def binary(op: Operation, left: Number, right: Number, dst: Number) -> None:
    b, name = op.b, op["binary_op"]
    x = op.source(left, suffix="1")
    y = b.cast(_BINARY[name](b, x, op.source(right, suffix="2")), x.dtype)
    if x.dtype in (FLOAT32, FLOAT64):
        y = clamped(op, y)
    elif not name.startswith("bitwise"):
        # Integers pass through f32 for the clamp, and so lose their bits beyond the 24th.
        y = b.op("cast", clamped(op, b.cast(y, FLOAT32)), dtype=x.dtype, rounding="truncate")
    op.write(dst, _spread(op, y))


def _spread(op: Operation, y: Value) -> Value:
    if "rshape_dest" not in op.fields:
        return y
    return broadcast_to(op.b, y, op.shape("rshape_dest"))


_COMPARISONS: dict[str, _Function] = {
    "equal": _core("equal"),
    "not_equal": _negated(_core("equal")),
    "greater": _core("greater"),
    "greater_equal": _core("greater_equal"),
    "less": lambda b, x, y: b.op("greater", y, x),
    "less_equal": lambda b, x, y: b.op("greater_equal", y, x),
}


@defines("compare")
@defines("equal")
def compare(op: Operation, left: Number, right: Number, dst: Number) -> None:
    function = _COMPARISONS[op.fields.get("compare_op", "equal")]
    truth = function(op.b, op.source(left, suffix="1"), op.source(right, suffix="2"))
    op.write(dst, _spread(op, op.b.cast(truth, UINT8)))


@defines("ternary")
def ternary(op: Operation, condition: Number, left: Number, right: Number, dst: Number) -> None:
    is_zero = op.b.op("equal", op.source(condition, FLOAT32, "1"), 0)
    chosen, other = op.source(left, suffix="2"), op.source(right, suffix="3")
    op.write(dst, op.b.op("select", is_zero, other, chosen))


def _sign(b: Builder, x: Value) -> Value:
    positive, negative = b.op("greater", x, 0), b.op("greater", 0, x)
    return b.op("sub", b.cast(positive, FLOAT32), b.cast(negative, FLOAT32))


def _rounded(b: Builder, x: Value, ties_to_even: bool) -> Value:
    size = b.op("abs", x)
    whole = b.op("floor", size)
    rest = b.op("sub", size, whole)
    goes_up = b.op("greater_equal", rest, 0.5)
    if ties_to_even:
        half = b.op("mul", whole, 0.5)
        is_odd = b.op("greater", half, b.op("floor", half))
        goes_up = b.op("select", is_odd, goes_up, b.op("greater", rest, 0.5))
    size = b.op("add", whole, b.cast(goes_up, FLOAT32))
    return b.op("select", b.op("greater", 0, x), b.op("negate", size), size)


_UNARY: dict[str, _Function] = {
    **{op: _core(op) for op in ("abs", "ceil", "cos", "erf", "exp", "floor", "log")},
    **{op: _core(op) for op in ("rsqrt", "sin", "sqrt", "tanh")},
    "acos": lambda b, x: b.op("atan2", other_leg(b, x), x),
    "asin": lambda b, x: b.op("atan2", x, other_leg(b, x)),
    "bitwise_not": _as_integers("bitwise_not"),
    "logical_not": _logical("logical_not"),
    "neg": _core("negate"),
    "sign": _sign,
    "square": lambda b, x: b.op("mul", x, x),
}


@defines("unary")
def unary(op: Operation, src: Number, dst: Number) -> None:
    x, name = op.source(src, FLOAT32), op["unary_op"]
    if name == "round":
        op.write(dst, _rounded(op.b, x, ties_to_even=not op.is_before("1.4")))
    else:
        op.write(dst, _UNARY[name](op.b, x))


@defines("sigmoid")
def sigmoid(op: Operation, src: Number, dst: Number) -> None:
    """Where the destination has no strides of its own, it has the source's."""
    strides = "rstride_dest" if "rstride_dest" in op.fields else "rstride_src"
    op.write(dst, op.b.op("sigmoid", op.source(src)), strides)


@defines("convert")
def convert(op: Operation, src: Number, dst: Number) -> None:
    x, dtype = op.source(src, op.dtype("in_datatype")), op.dtype("dst_datatype")
    truncates = is_float(x.dtype) and is_integer(dtype)
    y = op.b.op("cast", x, dtype=dtype, rounding="truncate") if truncates else op.b.cast(x, dtype)
    op.write(dst, y)


@defines("quantize")
@defines("dequantize")
def scale_and_convert(op: Operation, src: Number, dst: Number, scale: Number, bias: Number) -> None:
    b, x = op.b, op.source(src, op.dtype("in_datatype"))
    scaled = b.op("mul", b.cast(x, FLOAT32), real(scale, "the scale"))
    op.write(dst, b.cast(b.op("add", scaled, real(bias, "the bias")), op.dtype("dst_datatype")))


@defines("lut1d")
def lut1d(op: Operation, src: Number, table: Number, dst: Number, *_bounds: Number) -> None:
    if op.dtype() != UINT8:
        raise GraphError(f"the elements must be u8, not {op['datatype']}")
    op.write(dst, op.b.op("table", op.source(src), op.read(table, UINT8, (256,))))


@defines("random_normal")
def random_normal(op: Operation, dst: Number) -> None:
    _write_random(op, dst, lambda source, n: op["mean"] + op["std"] * source.standard_normal(n))


@defines("random_uniform")
def random_uniform(op: Operation, dst: Number) -> None:
    width = op["high"] - op["low"]
    _write_random(op, dst, lambda source, n: op["low"] + width * source.random_sample(n))


def _write_random(
    op: Operation, dst: Number, draw: Callable[[np.random.RandomState, int], Array]
) -> None:
    """Each execution starts from the seed, so the result is a constant.

    NumPy promises that the streams of `RandomState`, unlike `Generator`'s, never change.
    """
    dtype, shape = op.dtype("datatype_dest"), op.shape("rshape_dest")
    check_elements("the result", dtype, FLOATS)
    op.allow(FLOAT64, shape)
    source = np.random.RandomState(int.from_bytes(struct.pack("<f", op["seed"]), "little"))
    op.write(dst, constant(draw(source, math.prod(shape)).reshape(shape), dtype))
