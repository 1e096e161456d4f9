"""Makes a channel shuffle work on the last axis, so that the transposes around it can cancel."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.passes.rewriting import rewrite


def with_shuffled_axes_last(graph: Graph) -> Graph | None:
    """None if the graph has no shuffle: a reshape, a transpose and a reshape within one axis."""
    found = []

    def turn(b: Builder, node: Node) -> Value | None:
        turned = _shuffle_last(b, node)
        found.append(turned)
        return turned

    result = rewrite(graph, turn, repeat=False)
    return result if any(found) else None


def _shuffle_last(b: Builder, node: Node) -> Value | None:
    swap = b.producer(node.inputs[0]) if node.op == "reshape" else None
    split = b.producer(swap.inputs[0]) if swap and swap.op == "transpose" else None
    if not swap or not split or split.op != "reshape" or split.inputs[0].type != node.output.type:
        return None
    x, parts, perms = split.inputs[0], split.output.shape, swap.attrs["perms"]
    moved = [axis for axis, source in enumerate(perms) if axis != source]
    if not moved or moved[0] >= len(x.shape) - 1:
        return None
    axis, end, last = moved[0], moved[-1] + 1, len(x.shape) - 1
    if parts[:axis] != x.shape[:axis] or math.prod(parts[axis:end]) != x.shape[axis]:
        return None
    turned = b.transpose(x, (*range(axis), *range(axis + 1, last + 1), axis))
    groups = b.reshape(turned, (*turned.shape[:-1], *parts[axis:end]))
    order = (*range(last), *(last + source - axis for source in perms[axis:end]))
    shuffled = b.reshape(b.transpose(groups, order), turned.shape)
    return b.transpose(shuffled, (*range(axis), last, *range(axis, last)))
