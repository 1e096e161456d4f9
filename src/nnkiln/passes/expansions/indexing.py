"""Running sums, and the boxes whose corner is known only at run time, by pads and gathers."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import gathered, sliced
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import INT32, limits
from nnkiln.passes.expansions.movement import padded
from nnkiln.passes.rewriting import Rules

RULES = Rules()


@RULES.on("cumsum")
def running_sum(b: Builder, node: Node) -> Value:
    """Each round doubles the number of terms that a sum covers."""
    (x,), axis = node.inputs, node.attrs["axis"]
    length = x.shape[axis]
    for distance in (1 << power for power in range((length - 1).bit_length())):
        earlier = sliced(b, x, axis, 0, length - distance)
        x = b.op("add", x, padded(b, earlier, 0, {axis: (distance, 0)}))
    return x


@RULES.on("argsort")
def only_the_greatest(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    if node.attrs["count"] != 1:
        return None
    return b.reshape(b.op("argmax", x, axis=len(x.shape) - 1), node.output.shape)


def _corner(b: Builder, start: Value, axis: int, slack: int) -> Value:
    high = min(slack, limits(start.dtype)[1])
    return b.cast(b.op("clamp", sliced(b, start, 0, axis, 1), low=0, high=high), INT32)


def _positions(count: int) -> Value:
    return constant(np.arange(count), INT32)


@RULES.on("dynamic_slice")
def dynamic_slice(b: Builder, node: Node) -> Value:
    x, start = node.inputs
    for axis, size in enumerate(node.output.shape):
        if slack := x.shape[axis] - size:
            x = gathered(b, x, axis, b.op("add", _corner(b, start, axis, slack), _positions(size)))
    return x


@RULES.on("dynamic_update_slice")
def dynamic_update_slice(b: Builder, node: Node) -> Value:
    """Spreads the update over the whole, and selects it inside its box."""
    x, update, start = node.inputs
    if not update.type.size:
        return x
    inside = None
    for axis, size in enumerate(update.shape):
        if slack := x.shape[axis] - size:
            offsets = b.op("sub", _positions(x.shape[axis]), _corner(b, start, axis, slack))
            nearest = b.op("clamp", offsets, low=0, high=size - 1)
            update = gathered(b, update, axis, nearest) if size > 1 else update
            shape = (x.shape[axis], *(1 for _ in x.shape[axis + 1 :]))
            on_axis = b.reshape(b.op("equal", offsets, nearest), shape)
            inside = b.op("logical_and", inside, on_axis) if inside else on_axis
    return b.op("select", inside, update, x) if inside else update
