"""Arithmetic on two or more operands, which broadcast."""

from __future__ import annotations

import functools

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import NUMBERS, broadcast, check_elements, check_same_dtype
from nnkiln.core.control import for_loop
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT64, UINT64, is_float, is_integer
from nnkiln.layers.common.floats import in_float32, widened
from nnkiln.layers.movement.basics import broadcast_to

_ZERO_DIVISOR = "An integer divisor of zero is an error."
# Each product adds a rounding, and beyond this `pow` is the more accurate by far.
_MOST_FLOAT_FACTORS = 8


def _fold(op: str, t: Translation, *operands: Value) -> Value:
    check_same_dtype(*(x.type for x in operands))

    def combined(*terms: Value) -> Value:
        return functools.reduce(functools.partial(t.op, op), terms)

    return in_float32(t.builder, combined, *operands)


for _name, _op in {"Add": "add", "Sub": "sub", "Mul": "mul"}.items():
    onnx_op(_name, "a b")(functools.partial(_fold, _op))
for _name, _op in {"Sum": "add", "Max": "maximum", "Min": "minimum"}.items():
    onnx_op(_name, "input...")(functools.partial(_fold, _op))


@onnx_op("Mean", "input...")
def mean(t: Translation, *operands: Value) -> Value:
    def averaged(*terms: Value) -> Value:
        return t.op("divide", _fold("add", t, *terms), len(terms))

    return in_float32(t.builder, averaged, *operands)


@onnx_op("Div", "dividend divisor", _ZERO_DIVISOR)
def div(t: Translation, a: Value, b: Value) -> Value:
    return _fold("intdiv" if is_integer(a.dtype) else "divide", t, a, b)


@onnx_op("Mod", "dividend divisor", _ZERO_DIVISOR)
def mod(t: Translation, a: Value, b: Value) -> Value:
    check_same_dtype(a.type, b.type)
    check_elements("the operands", a.dtype, NUMBERS)
    truncates = t.integer("fmod", 0) or a.dtype.kind == "u"
    if is_integer(a.dtype):
        if not truncates:
            return t.layer("FLOOR_MOD", a, b)
        return t.op("sub", a, _fold("mul", t, t.op("intdiv", a, b), b))
    if truncates:
        return _fold("remainder", t, a, b)

    def floored(a: Value, b: Value) -> Value:
        remainder = t.layer("FLOOR_MOD", a, b)
        zero = t.op("select", t.op("greater", 0, b), constant(-0.0, a.dtype), 0.0)
        return t.op("select", t.op("equal", remainder, 0), zero, remainder)

    return in_float32(t.builder, floored, a, b)


@onnx_op("Pow", "base exponent", "Powers of integers wrap, and with a negative exponent truncate.")
def power(t: Translation, base: Value, exponent: Value) -> Value:
    check_elements("the base", base.dtype, NUMBERS)
    check_elements("the exponent", exponent.dtype, NUMBERS)
    b, shape = t.builder, broadcast(base.type, exponent.type)
    x, count = widened(b, base), _count_of_factors(exponent)
    if count is not None and (is_integer(x.dtype) or count <= _MOST_FLOAT_FACTORS):
        y = broadcast_to(b, _repeated_product(t, x, count), shape)
    elif is_integer(x.dtype) and is_integer(exponent.dtype):
        y = _integer_power(b, x, exponent)
    else:
        fits = x.dtype == FLOAT32 and _is_exact_in_float32(exponent)
        y = b.op("pow", *(b.cast(each, FLOAT32 if fits else FLOAT64) for each in (x, exponent)))
    if is_float(y.dtype) and is_integer(base.dtype):
        return b.op("cast", y, dtype=base.dtype, rounding="truncate")
    return b.cast(y, base.dtype)


def _count_of_factors(exponent: Value) -> int | None:
    """Of an exponent that is one constant positive whole number."""
    if exponent.data is None or exponent.data.size != 1:
        return None
    count = exponent.data.item()
    return int(count) if 1 <= count < 2**63 and count == int(count) else None


def _is_exact_in_float32(x: Value) -> bool:
    if x.data is None:
        return x.dtype == FLOAT32 or x.dtype.itemsize < 4
    with np.errstate(over="ignore"):
        return bool((x.data.astype(FLOAT32) == x.data.astype(FLOAT64)).all())


def _repeated_product(t: Translation, x: Value, count: int) -> Value:
    if count == 1:
        return x
    root = _repeated_product(t, x, count // 2)
    return _fold("mul", t, root, root, *[x] * (count % 2))


def _integer_power(b: Builder, base: Value, exponent: Value) -> Value:
    """Squares and multiplies, once for each bit of the exponent."""

    def step(inner: Builder, turn: Value, product: Value, square: Value) -> list[Value]:
        shifted = inner.op("logical_right_shift", bits, inner.cast(turn, UINT64))
        is_set = inner.op("equal", inner.op("bitwise_and", shifted, 1), 1)
        product = inner.op("select", is_set, inner.op("mul", product, square), product)
        return [product, inner.op("mul", square, square)]

    x, bits = b.cast(base, INT64), b.cast(exponent, UINT64)
    carried = [broadcast_to(b, constant(1, INT64), broadcast(base.type, exponent.type)), x]
    y, _ = for_loop(b, 8 * exponent.dtype.itemsize, carried, step)
    # Only the powers of 1 and -1 have whole reciprocals, which are themselves.
    reciprocal = b.op("select", b.op("equal", b.op("abs", x), 1), y, 0)
    return b.op("select", b.op("greater", 0, exponent), reciprocal, y)
