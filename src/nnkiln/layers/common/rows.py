"""Tensors as lists of rows, for the ops that walk along them or pick among them."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import INT32, DType, Shape

# A wild number in a file must not make a small model ask for gigabytes of padding.
_MOST_PADDING = 2**24


def filled(b: Builder, number: float, dtype: DType, shape: Shape) -> Value:
    one = b.reshape(constant(number, dtype), (1,) * len(shape))
    return b.op("tile", one, multiples=shape)


def positions(b: Builder, count: int) -> Value:
    """0, 1, 2 and so on, as int32. The builder makes a constant of it unless it is long."""
    return b.op("sub", b.op("cumsum", filled(b, 1, INT32, (count,)), axis=0), 1)


def fitted(b: Builder, x: Value, axis: int, size: int) -> Value:
    """Cut short along an axis, or padded with zeros."""
    if size <= x.shape[axis]:
        return sliced(b, x, axis, 0, size)
    padding = [(0, 0)] * len(x.shape)
    padding[axis] = (0, size - x.shape[axis])
    padded = b.op("pad", x, 0, padding=tuple(padding))
    if padded.type.size > 4 * x.type.size + _MOST_PADDING:
        raise UnsupportedError(f"that pads {list(x.shape)} to {list(padded.shape)}")
    return padded


def row(b: Builder, x: Value, index: Value) -> Value:
    """x[index], for an int32 scalar that is known to be within range."""
    if x.shape[0] != 1:
        x = b.op("dynamic_slice", x, _start(b, x, index), size=(1, *x.shape[1:]))
    return b.reshape(x, x.shape[1:])


def with_row(b: Builder, x: Value, index: Value, new: Value) -> Value:
    new = b.reshape(new, (1, *x.shape[1:]))
    return new if x.shape[0] == 1 else b.op("dynamic_update_slice", x, new, _start(b, x, index))


def take(b: Builder, x: Value, indices: Value) -> Value:
    """x[indices], for a vector of them."""
    rows = b.reshape(x, (1, x.shape[0], math.prod(x.shape[1:])))
    taken = b.op("gather", rows, b.reshape(indices, (1, *indices.shape)))
    return b.reshape(taken, (*indices.shape, *x.shape[1:]))


def take_along_rows(b: Builder, x: Value, indices: Value) -> Value:
    """From each row of a matrix, the elements that the same row of `indices` names."""
    return b.reshape(b.op("gather", b.reshape(x, (*x.shape, 1)), indices), indices.shape)


def put(b: Builder, x: Value, indices: Value, updates: Value, combine: str = "replace") -> Value:
    """x[indices] = updates, for three vectors."""
    values, updates = (b.reshape(vector, (1, *vector.shape, 1)) for vector in (x, updates))
    indices = b.reshape(indices, (1, *indices.shape))
    return b.reshape(b.op("scatter", values, indices, updates, combine=combine), x.shape)


def _start(b: Builder, x: Value, index: Value) -> Value:
    return b.op("mul", index, constant([1] + [0] * (len(x.shape) - 1), INT32))
