"""Moves reshapes that only add or drop axes of size 1 past float arithmetic and transposes.

Such a reshape is free, but it keeps the ops on its two sides from being fused, and transposes from
cancelling. So each op runs in the shape in which its latest operand was made. Results are exact.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import Shape, is_float


def sink_unit_reshapes(graph: Graph) -> Graph:
    b = Builder()
    current = {x: b.input(x.dtype, x.shape, x.name) for x in graph.inputs}
    made_at: dict[Value, int] = {}
    moved: set[Value] = set()
    for position, node in enumerate(graph.nodes):
        b.origin, inputs = node.origin, tuple(map(current.get, node.inputs, node.inputs))
        node = node.reading(inputs)
        if bodies := node.subgraphs():
            inner = {name: sink_unit_reshapes(body) for name, body in bodies.items()}
            node = replace(node, attrs={**node.attrs, **inner})
        if node.op == "reshape":
            results: Sequence[Value] = [_reshaped(b, inputs[0], node.output.shape)]
        elif _works_in_any_rank(node):
            source = _latest_source(b, node, made_at)
            # Integer arithmetic follows only what has moved, so that its chain stays in one piece.
            if source and (source in moved or any(is_float(x.dtype) for x in inputs)):
                moved.add(y := _in_shape(b, node, source.shape))
            else:
                (y,) = b.add(node)
            results, made_at[y] = [b.reshape(y, node.output.shape)], position
        else:
            results = b.add(node)
            if OPS[node.op].kind in (Kind.CONTRACTION, Kind.WINDOW):
                made_at[results[0]] = position
        current.update(zip(node.outputs, results, strict=True))
    return b.graph(*map(current.get, graph.outputs, graph.outputs), name=graph.name)


def with_transposes_unblocked(graph: Graph) -> Graph | None:
    """None unless such a reshape stands between a transpose and arithmetic."""
    transposed = {node.output for node in graph.nodes if node.op == "transpose"}
    blocked = {
        node.output
        for node in graph.nodes
        if node.op == "reshape"
        and node.inputs[0] in transposed
        and _long_sizes(node.inputs[0].shape) == _long_sizes(node.output.shape)
    }
    readers = (node for node in graph.nodes if not blocked.isdisjoint(node.inputs))
    return sink_unit_reshapes(graph) if any(map(_works_in_any_rank, readers)) else None


def _works_in_any_rank(node: Node) -> bool:
    kind = OPS[node.op].kind
    if kind is Kind.REDUCTION:
        return bool(node.inputs[0].shape[node.attrs["axis"]] != 1)
    return node.op == "transpose" or (kind is Kind.ELEMENTWISE and node.op != "table")


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _long_sizes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _domain(node: Node) -> Shape:
    """The shape over which the node works."""
    return node.output.shape if OPS[node.op].kind is Kind.ELEMENTWISE else node.inputs[0].shape


def _source(b: Builder, x: Value) -> Value:
    producer = b.producer(x)
    return producer.inputs[0] if producer and producer.op == "reshape" else x


def _reshaped(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    return b.reshape(_source(b, x), shape)


def _latest_source(b: Builder, node: Node, made_at: Mapping[Value, int]) -> Value | None:
    """None if it has the node's shape already."""
    domain = _domain(node)
    sources = [
        source
        for x in node.inputs
        if (source := _source(b, x)) in made_at and _long_sizes(source.shape) == _long_sizes(domain)
    ]
    latest = max(sources, key=made_at.__getitem__, default=None)
    return latest if latest and latest.shape != domain else None


def _in_shape(b: Builder, node: Node, shape: Shape) -> Value:
    domain, attrs = _domain(node), dict(node.attrs)
    new_axis = dict(zip(_long_axes(domain), _long_axes(shape), strict=True))

    def fitted(x: Value) -> Value:
        sizes = [1] * len(shape)
        for axis in _long_axes(x.shape):
            sizes[new_axis[axis + len(domain) - len(x.shape)]] = x.shape[axis]
        # Leading ones are left to broadcasting, unless the operand has the whole shape.
        start = 0 if tuple(sizes) == shape else min(_long_axes(tuple(sizes)), default=len(shape))
        return _reshaped(b, x, sizes[start:])

    if "axis" in attrs:
        attrs["axis"] = new_axis[attrs["axis"]]
    if "perms" in attrs:
        moved = (new_axis[axis] for axis in attrs["perms"] if axis in new_axis)
        attrs["perms"] = tuple(axis if n == 1 else next(moved) for axis, n in enumerate(shape))
    return b.op(node.op, *map(fitted, node.inputs), **attrs)
