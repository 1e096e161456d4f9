"""Small pieces of core graph that lowerings, readers and targets all need."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Value
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import DType, is_float


def bitcast(b: Builder, x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else b.op("bitcast", x, dtype=dtype)


def is_nonzero(b: Builder, x: Value) -> Value:
    return b.op("logical_not", b.op("equal", x, 0))


def has_no_fraction(b: Builder, x: Value) -> Value:
    return b.op("equal", b.op("floor", x), x)


def order_reversed(b: Builder, x: Value) -> Value:
    """Numbers that compare the other way round, without overflow. Doing it twice gives x."""
    return b.op("negate" if is_float(x.dtype) else "bitwise_not", x)


def other_leg(b: Builder, x: Value) -> Value:
    """sqrt(1 - x*x), in the form that is accurate near 1."""
    return b.op("sqrt", b.op("mul", b.op("sub", 1, x), b.op("add", 1, x)))


def tiled(b: Builder, x: Value, multiples: Sequence[int]) -> Value:
    unchanged = all(multiple == 1 for multiple in multiples)
    return x if unchanged else b.op("tile", x, multiples=tuple(multiples))


def boxed(b: Builder, x: Value, start: Sequence[int], size: Sequence[int]) -> Value:
    whole = tuple(size) == x.shape
    return x if whole else b.op("slice", x, start=tuple(start), size=tuple(size))


def sliced(b: Builder, x: Value, axis: int, start: int, size: int) -> Value:
    corner = resized([0] * len(x.shape), axis, start)
    return boxed(b, x, corner, resized(x.shape, axis, size))


def gathered(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    """As NumPy's `take`, without negative indices."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = b.reshape(x, (math.prod(before), x.shape[axis], math.prod(after)))
    picks = tiled(b, b.reshape(indices, (1, indices.type.size)), (rows.shape[0], 1))
    return b.reshape(b.op("gather", rows, picks), (*before, *indices.shape, *after))
