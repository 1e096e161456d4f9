"""Ops on tensors of any rank, by way of the same ops on four axes at most."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import Shape


def aligned(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def merged(shape: Sequence[int], runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def _along_an_axis(b: Builder, node: Node) -> Value:
    axis = node.attrs["axis"]
    runs = range(axis), [axis], range(axis + 1, len(node.inputs[0].shape))
    inputs = (b.reshape(x, merged(x.shape, runs)) for x in node.inputs)
    return b.reshape(b.op(node.op, *inputs, **{**node.attrs, "axis": 1}), node.output.shape)


def _axis_by_axis(b: Builder, node: Node) -> Value:
    """Pads, slices and tiles treat each axis on its own."""
    x, *others = node.inputs
    for axis, size in enumerate(node.output.shape):
        if size != x.shape[axis]:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            outer, inner = math.prod(before), math.prod(after)
            untouched = {"padding": ((0, 0),) * 2, "start": (0, 0), "size": (outer, inner)}
            attrs = {}
            for name, entries in node.attrs.items():
                first, last = untouched.get(name, (1, 1))
                attrs[name] = (first, entries[axis], last)
            changed = b.op(node.op, b.reshape(x, (outer, x.shape[axis], inner)), *others, **attrs)
            x = b.reshape(changed, (*before, size, *after))
    return x


def _transpose(b: Builder, node: Node) -> Value:
    """Brings one axis after another to its place, which takes four merged axes each time."""
    (x,) = node.inputs
    sizes = x.shape
    order = [axis for axis, size in enumerate(sizes) if size > 1]
    for place, axis in enumerate(axis for axis in node.attrs["perms"] if sizes[axis] > 1):
        if (now := order.index(axis)) != place:
            runs = order[:place], order[place:now], [axis], order[now + 1 :]
            x = b.transpose(b.reshape(x, merged(sizes, runs)), (0, 2, 1, 3))
            order.insert(place, order.pop(now))
    return b.reshape(x, node.output.shape)


_RULES = {
    **{op: _along_an_axis for op in OPS if "axis" in OPS[op].attrs},
    **dict.fromkeys(("pad", "slice", "tile"), _axis_by_axis),
    "transpose": _transpose,
}
MERGING_OPS = tuple(_RULES)


def with_fewer_axes(b: Builder, node: Node, most_axes: int) -> Value | None:
    """For the `MERGING_OPS`. None if the node may stay as it is."""
    x, *others = node.inputs
    if node.op == "pad" and not x.type.size:
        fill = b.reshape(others[0], (1,) * len(x.shape))
        return b.op("tile", fill, multiples=node.output.shape)
    return _RULES[node.op](b, node) if len(x.shape) > most_axes else None
