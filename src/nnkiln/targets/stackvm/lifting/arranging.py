"""Makes a tensor from chosen elements of others, with the plainest ops that do it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import boxed
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import INT32, Array, Shape
from nnkiln.layers.common.rows import take
from nnkiln.layers.movement.basics import broadcast_to, flipped, joined, padded_along
from nnkiln.targets.stackvm.tensors import Window


def arranged(b: Builder, sources: Sequence[Value], which: Array, places: Array) -> Value:
    """Element i is element `places[i]`, counted flat, of the source `which[i]`."""
    used = np.flatnonzero(np.bincount(which.ravel())).tolist()
    if len(used) == 1:
        x = sources[used[0]]
        return _as_box(b, x, places) or _as_strided(b, x, places) or _gathered(b, x, places)
    for axis in range(which.ndim):
        if cuts := _cuts(which, axis, len(sources)):
            parts = zip(np.split(which, cuts, axis), np.split(places, cuts, axis), strict=True)
            return joined(b, [arranged(b, sources, *part) for part in parts], axis)
    flat = [b.reshape(sources[index], (sources[index].type.size,)) for index in used]
    starts = np.zeros(len(sources), np.int64)
    starts[used[1:]] = np.cumsum([x.type.size for x in flat[:-1]])
    return _gathered(b, joined(b, flat, 0), starts[which] + places)


def _cuts(which: Array, axis: int, count: int) -> list[int]:
    """The places along an axis that no source lies on both sides of."""
    rows = np.moveaxis(which, axis, 0).reshape(which.shape[axis], -1)
    numbers = np.arange(len(rows))
    last = np.zeros(count, np.int64)
    np.maximum.at(last, rows.ravel(), np.repeat(numbers, rows.shape[1]))
    reached = np.maximum.accumulate(last[rows].max(axis=1))
    return [int(row) + 1 for row in np.flatnonzero(reached == numbers)[:-1]]


def _as_box(b: Builder, x: Value, places: Array) -> Value | None:
    """A slice in the source's own axes, which transposes can then be moved through."""
    first, last = (np.unravel_index(places.flat[end], x.shape or (1,)) for end in (0, -1))
    start = [int(index) for index in first[: len(x.shape)]]
    size = tuple(int(end) - begin + 1 for begin, end in zip(start, last, strict=False))
    if min(size, default=1) < 1 or math.prod(size) != places.size:
        return None
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
    if not _follows(places.reshape(size), strides):
        return None
    return b.reshape(boxed(b, x, start, size), places.shape)


def _follows(places: Array, strides: Shape) -> bool:
    offsets = Window(0, INT32, places.shape, strides).offsets()
    return bool((places == places.flat[0] + offsets).all())


def _as_strided(b: Builder, x: Value, places: Array) -> Value | None:
    """A slice of some reshape of the source, with its axes reordered, reversed or repeated."""
    first = int(places.flat[0])
    corners = (
        np.moveaxis(places, axis, -1).flat[min(1, n - 1)] for axis, n in enumerate(places.shape)
    )
    strides = tuple(int(corner) - first for corner in corners)
    if not _follows(places, strides):
        return None
    moving = [axis for axis, stride in enumerate(strides) if stride]
    order = sorted(moving, key=lambda axis: -abs(strides[axis]))
    steps = [*(abs(strides[axis]) for axis in order), 1]
    if any(outer % inner for outer, inner in itertools.pairwise(steps)):
        return None
    size = (*(places.shape[axis] for axis in order), 1)
    lowest = int(places.min())
    grid = [size[0], *(outer // inner for outer, inner in itertools.pairwise(steps))]
    if any(n > length for n, length in zip(size, grid, strict=True)):
        return None
    # Whole rows are cut from the flat source, so that the box starts at their first element.
    flat, length = b.reshape(x, (x.type.size,)), math.prod(grid)
    there = min(length, x.type.size - lowest)
    flat = padded_along(b, boxed(b, flat, [lowest], [there]), 0, after=length - there)
    y = b.reshape(boxed(b, b.reshape(flat, grid), [0] * len(grid), size), size[:-1])
    y = b.transpose(y, [order.index(axis) for axis in moving])
    y = b.reshape(y, [n if stride else 1 for n, stride in zip(places.shape, strides, strict=True)])
    y = flipped(b, y, [axis for axis in moving if strides[axis] < 0])
    return broadcast_to(b, y, places.shape)


def _gathered(b: Builder, x: Value, places: Array) -> Value:
    flat = b.reshape(x, (x.type.size,))
    return b.reshape(take(b, flat, constant(places.ravel(), INT32)), places.shape)
