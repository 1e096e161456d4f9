"""A shuffle of one axis, as three nodes that engines run well or as one that any layout takes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import INT32
from nnkiln.layers.rewrites.editing import Editor
from nnkiln.layers.rewrites.movement import permutation, transposed


def as_gather(edit: Editor, node: Node) -> Value | None:
    """To split an axis in two, swap them and merge them again is to gather along it. Exact."""
    swap = edit.sole_producer(node.inputs[0], "TRANSPOSE")
    split = swap and edit.sole_producer(swap.inputs[0], "RESHAPE")
    if not swap or not split or not (order := permutation(swap)):
        return None
    x, parts = split.inputs[0], split.output.shape
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if x.type != node.output.type or x.type.free_axes or not x.type.size or len(moved) != 2:
        return None
    axis = moved[0]
    halves = parts[axis : axis + 2]
    if moved[1] != axis + 1 or x.shape != (*parts[:axis], math.prod(halves), *parts[axis + 2 :]):
        return None
    if x.type.quantization and x.type.quantization.per_channel:
        return None
    indices = constant(np.arange(x.shape[axis]).reshape(halves).T.ravel(), INT32)
    return edit.op("GATHER", x.type, x, indices, axis=axis, groups=halves[0])


def as_transpose(edit: Editor, node: Node) -> Value | None:
    """The reverse of `as_gather`, for the nodes that it made."""
    if "groups" not in node.attrs:
        return None
    x, axis, groups = node.inputs[0], node.attrs["axis"], node.attrs["groups"]
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    parts = (before, groups, x.shape[axis] // groups, after)
    split = edit.op("RESHAPE", replace(x.type, shape=parts), x, constant(parts, INT32))
    swapped = transposed(edit, split, [0, 2, 1, 3])
    return edit.op("RESHAPE", x.type, swapped, constant(x.shape, INT32))
