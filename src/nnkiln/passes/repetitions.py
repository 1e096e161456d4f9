"""Lets fused arithmetic read repeated elements by broadcasting, so that they are never stored.

An enlarged image is a tile of a shape with more axes, reshaped. Its reader takes that shape too.
"""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import Shape
from nnkiln.passes.fusion import anchor_of
from nnkiln.passes.rewriting import rewrite


def broadcast_repetitions(fused: Graph) -> Graph:
    if all(node.op != "tile" for node in fused.nodes):
        return fused
    return rewrite(fused, _in_split_shape, repeat=False)


def _in_split_shape(b: Builder, node: Node) -> Value | None:
    if node.op != "composite" or anchor_of(body := node.attrs["body"]):
        return None
    shape = node.output.shape
    tiles = (_repeated(b, x) for x in node.inputs if x.shape == shape)
    tile = next(filter(None, tiles), None)
    parts = _parts_of_axes(shape, tile.shape) if tile else None
    if not parts or parts[-1] != shape[-1:]:
        return None

    def split(builder: Builder, x: Value) -> Value:
        """A table or a vector of channels stays as it is."""
        if len(x.shape) <= 1:
            return x
        axes = zip(x.shape, parts[-len(x.shape) :], strict=True)
        return builder.reshape(x, [n if size > 1 else 1 for size, part in axes for n in part])

    operands = [
        tile if tile and _repeated(b, x) is tile and x.shape == shape else split(b, x)
        for x in node.inputs
    ]
    inner = Builder()
    pairs = zip(body.inputs, operands, strict=True)
    current = {parameter: inner.input(x.dtype, x.shape) for parameter, x in pairs}
    for each in body.nodes:
        inner.origin = each.origin
        inputs = (current.get(x) or split(inner, x) for x in each.inputs)
        current[each.output] = inner.op(each.op, *inputs, **each.attrs)
    graph = inner.graph(current[body.outputs[0]], name=body.name)
    return b.reshape(b.op("composite", *operands, name=node.attrs["name"], body=graph), shape)


def _repeated(b: Builder, x: Value) -> Value | None:
    """The result of a tile, if x is that reshaped."""
    reshape = b.producer(x)
    tile = b.producer(reshape.inputs[0]) if reshape and reshape.op == "reshape" else None
    return tile.output if tile and tile.op == "tile" else None


def _parts_of_axes(shape: Shape, split: Shape) -> list[Shape] | None:
    """The sizes into which each axis is split, unless `split` also merges some."""
    parts = []
    for size in shape:
        ends = (end for end in range(1, len(split) + 1) if math.prod(split[:end]) == size)
        if (end := next(ends, None)) is None:
            return None
        parts.append(split[:end])
        split = split[end:]
    return None if split else parts
