"""Ways to rearrange a tensor that several rules need, each by the cheapest ops that will do."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import INT32, Array, Shape


def padded(b: Builder, x: Value, fill: float, amounts: Mapping[int, Shape]) -> Value:
    """`amounts` has (before, after) by axis. A constant stays one, however much it grows."""
    padding = tuple(amounts.get(axis, (0, 0)) for axis in range(len(x.shape)))
    if not any(map(any, padding)):
        return x
    if x.data is not None:
        return constant(np.pad(x.data, np.array(padding), constant_values=fill))
    return b.op("pad", x, fill, padding=padding)


def taken(b: Builder, x: Value, axis: int, positions: Array) -> Value:
    """As np.take: the axes of `positions` stand in for `axis`."""
    flat, shape = positions.reshape(-1), resized(x.shape, axis, *positions.shape)
    first = int(flat[0])
    repeats = int(np.count_nonzero(flat == first))
    count = len(flat) // repeats
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if np.array_equal(flat, np.repeat(first + np.arange(count), repeats)):
        x = sliced(b, x, axis, first, count)
        if repeats > 1:
            x = b.reshape(x, resized(x.shape, axis, count, 1))
            x = b.op("tile", x, multiples=resized((1,) * len(x.shape), axis + 1, repeats))
        return b.reshape(x, shape)
    indices = b.op("tile", constant(flat[np.newaxis], INT32), multiples=(outer, 1))
    return b.reshape(b.op("gather", b.reshape(x, (outer, x.shape[axis], inner)), indices), shape)
