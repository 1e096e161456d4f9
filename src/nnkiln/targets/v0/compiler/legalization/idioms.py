"""Small pieces of graph that several rules need."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import bitcast
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import DType, Shape
from nnkiln.passes.expansions.ranks import aligned
from nnkiln.passes.ranges import lies_within, own_range


def zeros(dtype: DType, shape: Shape) -> Value:
    return constant(np.broadcast_to(np.zeros((), dtype), shape))


def flat(b: Builder, x: Value) -> Value:
    return b.reshape(x, (x.type.size,))


def broadcast(b: Builder, x: Value, shape: Shape) -> Value:
    x = b.reshape(x, aligned(x.shape, len(shape)))
    multiples = tuple(whole // part for whole, part in zip(shape, x.shape, strict=True))
    return x if x.shape == shape else b.op("tile", x, multiples=multiples)


def centred(b: Builder, x: Value, dtype: DType, zero_point: int) -> Value:
    return b.op("sub", b.cast(x, dtype), zero_point) if zero_point else b.cast(x, dtype)


def reach(x: Value, zero_point: int) -> int:
    """How far an integer can be from its zero point."""
    return max(abs(end - zero_point) for end in own_range(x))


def is_number(b: Builder, x: Value) -> Value:
    return b.op("equal", x, x)


def has_sign_bit(b: Builder, x: Value) -> Value:
    return b.op("greater", 0, bitcast(b, x, np.dtype(f"i{x.dtype.itemsize}")))


def negated_where(b: Builder, condition: Value, x: Value) -> Value:
    """Of a float."""
    return b.op("select", condition, b.op("mul", x, -1), x)


def check_range(b: Builder, x: Value, least: int, most: int, message: str) -> None:
    if not lies_within(own_range(x), (least, most)):
        inside = b.op("clamp", x, low=least, high=min(most, np.iinfo(x.dtype).max))
        b.results("check", b.op("equal", inside, x), message=message)
