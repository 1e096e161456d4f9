"""The tensor instructions that are more than one core op, as small core graphs."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Value
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT8, INT16, INT32, UINT32, DType, Shape, is_float
from nnkiln.targets.v0.kernels import Meaning


def core(op: str) -> Meaning:
    return lambda b, *operands: b.op(op, *operands)


def multiply(b: Builder, x: Value, y: Value) -> Value:
    return b.cast(b.op("mul", x, y), x.dtype)


def multiply_add(b: Builder, addend: Value, x: Value, y: Value) -> Value:
    return b.op("add", addend, multiply(b, x, y))


def shift(op: str) -> Meaning:
    """C shifts narrow integers as 32-bit ones, so an i8 can be shifted by up to 31."""

    def meaning(b: Builder, x: Value, count: Value) -> Value:
        promoted = x.dtype if x.dtype.itemsize >= 4 else INT32 if x.dtype.kind == "i" else UINT32
        return b.cast(b.op(op, b.cast(x, promoted), b.cast(count, promoted)), x.dtype)

    return meaning


def minimum(b: Builder, x: Value, y: Value) -> Value:
    return b.op("select", b.op("greater", x, y), y, x)


def maximum(b: Builder, x: Value, y: Value) -> Value:
    return b.op("select", b.op("greater", y, x), y, x)


def clamp(b: Builder, x: Value, low: Value, high: Value) -> Value:
    capped = b.op("select", b.op("greater_equal", x, high), high, x)
    return b.op("select", b.op("greater_equal", low, x), low, capped)


def select(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.op("select", b.op("equal", condition, 0), y, x)


def convert(b: Builder, x: Value, dtype: DType) -> Value:
    return b.op("cast", x, dtype=dtype, rounding="truncate")


_ORDERED: dict[str, Meaning] = {
    "false": lambda b, x, y: b.op("greater", x, x),
    "oeq": core("equal"),
    "ogt": core("greater"),
    "oge": core("greater_equal"),
    "olt": lambda b, x, y: b.op("greater", y, x),
    "ole": lambda b, x, y: b.op("greater_equal", y, x),
    "one": lambda b, x, y: b.op("logical_or", b.op("greater", x, y), b.op("greater", y, x)),
    "ord": lambda b, x, y: b.op("logical_and", b.op("equal", x, x), b.op("equal", y, y)),
}
_NEGATIONS = {
    "ueq": "one",
    "ugt": "ole",
    "uge": "olt",
    "ult": "oge",
    "ule": "ogt",
    "une": "oeq",
    "uno": "ord",
    "true": "false",
}


def compare(b: Builder, x: Value, y: Value, predicate: str) -> Value:
    """`predicate` is one of those for floats."""
    if predicate in _ORDERED:
        return _ORDERED[predicate](b, x, y)
    return b.op("logical_not", _ORDERED[_NEGATIONS[predicate]](b, x, y))


def reduction(op: str, combine: Meaning) -> Meaning:
    """A minimum or maximum passes over a NaN, as `combine` does in its second operand."""
    attrs = {} if op == "reduce_sum" else {"nan_mode": "ignore"}

    def meaning(b: Builder, x: Value, initial: Value, axis: int) -> Value:
        return combine(b, initial, b.op(op, x, axis=axis, **attrs))

    return meaning


def product(b: Builder, x: Value, y: Value) -> Value:
    """Of floats, or of integers of up to 16 bits, which gives int32."""
    dtype = x.dtype if is_float(x.dtype) else INT32
    return b.op("matmul", b.reshape(x, (1, *x.shape)), b.reshape(y, (1, *y.shape)), dtype=dtype)


def short_product(b: Builder, x: Value, y: Value) -> Value:
    """Of int32 matrices whose values fit in 16 bits."""
    return product(b, b.cast(x, INT16), b.cast(y, INT16))


def long_product(b: Builder, x: Value, y: Value) -> Value:
    """Of any int32 matrices, by halves. The product of the high halves wraps to nothing."""

    def high(whole: Value) -> Value:
        low = b.cast(b.cast(whole, INT16), INT32)
        return b.op("arithmetic_right_shift", b.op("sub", whole, low), 16)

    crossed = b.op("add", short_product(b, high(x), y), short_product(b, x, high(y)))
    return b.op("add", short_product(b, x, y), b.op("logical_left_shift", crossed, 16))


def scaled_product(b: Builder, x: Value, y: Value, mantissa: Value, exponent: Value) -> Value:
    sums = b.op("logical_left_shift", product(b, x, y), b.op("maximum", exponent, 0))
    right = b.cast(b.op("sub", 31, b.op("minimum", exponent, 0)), INT8)
    return b.op("rescale", sums, mantissa, right, dtype=x.dtype, rounding="double")


def transpose(b: Builder, x: Value, permutation: Shape) -> Value:
    return b.op("transpose", x, perms=permutation)


def reverse(b: Builder, x: Value, axes: Shape) -> Value:
    for axis in sorted(set(axes)):
        x = b.op("reverse", x, axis=axis)
    return x


def _crop(b: Builder, x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else b.op("slice", x, start=(0,) * len(shape), size=shape)


def tile(b: Builder, x: Value, shape: Shape) -> Value:
    x = _crop(b, x, tuple(map(min, x.shape, shape)))
    multiples = tuple(ceil_div(wanted, max(n, 1)) for n, wanted in zip(x.shape, shape, strict=True))
    return _crop(b, b.op("tile", x, multiples=multiples), shape)


def pad(b: Builder, x: Value, fill: Value, low: Shape, high: Shape, interior: Shape) -> Value:
    for axis, gap in enumerate(interior):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if gap and size > 1:
            # Each element becomes a row, which is padded; the last row's padding is cut off.
            rows = b.reshape(x, (math.prod(before) * size, 1, math.prod(after)))
            rows = b.op("pad", rows, fill, padding=((0, 0), (0, gap), (0, 0)))
            spread = b.reshape(rows, (*before, size * (gap + 1), *after))
            x = _crop(b, spread, (*before, size * (gap + 1) - gap, *after))
    return b.op("pad", x, fill, padding=tuple(zip(low, high, strict=True)))
