"""Gathers and scatters within TOSA's limits."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.control import for_loop
from nnkiln.core.idioms import gathered
from nnkiln.formats.tosa.legalization.windows import part
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import INT32, INT64
from nnkiln.passes.rewriting import Rules

RULES = Rules()

# Up to this many updates are combined without a loop, which SPIR-V graphs lack.
_MOST_UNROLLED = 64
# Finding repeated indices compares each with every other.
_MOST_COMPARISONS = 1 << 22
# The low bits of their results depend on the low bits of their operands alone.
_KEEP_LOW_BITS = ("add", "sub", "mul", "reduce_sum", "select", "reshape", "tile", "transpose")


def _padded(b: Builder, x: Value, axis: int, before: int, after: int) -> Value:
    padding = tuple((before, after) if each == axis else (0, 0) for each in range(len(x.shape)))
    return b.op("pad", x, constant(0, x.dtype), padding=padding)


@RULES.on("gather")
def gather(b: Builder, node: Node) -> Value | None:
    values, indices = node.inputs
    return b.op("gather", values, _narrowed(b, indices, {})) if indices.dtype == INT64 else None


def _narrowed(b: Builder, x: Value, done: dict[Value, Value]) -> Value:
    """An index is within its axis or else an error, so its low 32 bits say all."""
    if x.dtype != INT64:
        return x
    if x not in done:
        node = b.producer(x)
        if node and node.op in _KEEP_LOW_BITS:
            done[x] = b.op(node.op, *(_narrowed(b, v, done) for v in node.inputs), **node.attrs)
        else:
            done[x] = b.cast(x, INT32)
    return done[x]


@RULES.on("scatter")
def scatter(b: Builder, node: Node) -> Value:
    """SCATTER only replaces, and requires that no index is repeated."""
    (values, indices, updates), combine = node.inputs, node.attrs["combine"]
    batches, count = indices.shape
    if not count:
        return values
    indices = _narrowed(b, indices, {})
    if count == 1 or (indices.data is not None and np.diff(np.sort(indices.data)).all()):
        return _combined(b, combine, values, indices, updates)
    if combine == "replace" and batches * count**2 <= _MOST_COMPARISONS:
        return _last_one_wins(b, values, indices, updates)
    if count <= _MOST_UNROLLED:
        for at in range(count):
            one = (part(b, x, 1, at, 1) for x in (indices, updates))
            values = _combined(b, combine, values, *one)
        return values

    def step(inner: Builder, at: Value, so_far: Value) -> list[Value]:
        one = (gathered(inner, x, 1, inner.reshape(at, (1,))) for x in (indices, updates))
        return [_combined(inner, combine, so_far, *one)]

    return for_loop(b, count, [values], step)[0]


def _combined(b: Builder, combine: str, values: Value, indices: Value, updates: Value) -> Value:
    if combine != "replace":
        updates = b.cast(b.op(combine, b.op("gather", values, indices), updates), values.dtype)
    return b.op("scatter", values, indices, updates)


def _last_one_wins(b: Builder, values: Value, indices: Value, updates: Value) -> Value:
    """An update that a later one would overwrite goes to a spare row of its own."""
    (batches, count), rows = indices.shape, values.shape[1]
    positions = constant(np.arange(count), INT32)
    is_later = b.op("greater", positions, b.reshape(positions, (count, 1)))
    sides = b.reshape(indices, (batches, count, 1)), b.reshape(indices, (batches, 1, count))
    repeats = b.op("logical_and", b.op("equal", *sides), is_later)
    is_lost = b.reshape(b.op("reduce_any", repeats, axis=2), indices.shape)
    indices = b.op("select", is_lost, b.op("add", positions, rows), indices)
    return part(b, b.op("scatter", _padded(b, values, 1, 0, count), indices, updates), 1, 0, rows)
