"""Cancels transposes, by running the ops between them with their axes in another order.

Elementwise ops, reductions, pads, slices and concatenations work in any order of axes. A region is
a connected set of them. It is turned only where fewer elements are then moved at its border, so a
graph never gets worse by that count. Results are exact.

A resize works channels-first too, with each plane as an image. It joins regions in a second phase,
since it allows them only that one other order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.sizes import permuted
from nnkiln.ir.types import Shape, inverse_order
from nnkiln.passes.shuffles import with_shuffled_axes_last
from nnkiln.passes.unit_axes import with_transposes_unblocked

Order: TypeAlias = tuple[int, ...]


# What an attribute becomes when the axes are put in another order.
_TURNED_ATTRIBUTES: dict[str, Callable[[Any, Order], Any]] = {
    "axis": lambda axis, order: order.index(axis),
    **dict.fromkeys(("start", "size", "padding", "multiples"), permuted),
}
_ORDERLESS = {op for op, each in OPS.items() if each.kind in (Kind.ELEMENTWISE, Kind.REDUCTION)}
_ORDERLESS |= {"concat", "cumsum", "pad", "reverse", "slice", "tile"}
# Their other operand has no axes in common with the result.
_ONLY_FIRST_OPERAND = ("pad", "table")
_CHANNELS_FIRST = (0, 3, 1, 2)


@dataclass(frozen=True, slots=True)
class _Crossing:
    """At a region's border, a tensor of `shape` is transposed by `before` and by `after`.

    If the region is turned, the change of order comes between the two.
    """

    shape: Shape
    before: Order
    after: Order
    is_entry: bool
    transpose: Node | None

    def cost(self, order: Order) -> int:
        change = order if self.is_entry else inverse_order(order)
        return _moved(self.shape, permuted(permuted(self.before, change), self.after))

    @property
    def best_order(self) -> Order:
        return inverse_order(self.before) if self.is_entry else self.after


def cancel_transposes(graph: Graph) -> Graph:
    if not any(node.op == "transpose" for node in graph.walk()):
        return graph
    forms = (graph, with_shuffled_axes_last(graph), with_transposes_unblocked(graph))
    return min((_in_better_orders(form) for form in forms if form), key=moved_elements)


def _in_better_orders(graph: Graph) -> Graph:
    """Each round lowers the cost, so they come to an end."""
    graph = _rebuilt(graph, {}, into_subgraphs=True)
    has_resize = any(node.op == "resize" for node in graph.nodes)
    for ops in (_ORDERLESS, _ORDERLESS | {"resize"})[: 1 + has_resize]:
        while orders := _better_orders(graph, ops):
            turned = _rebuilt(graph, orders)
            if moved_elements(turned) >= moved_elements(graph):
                break
            graph = turned
    return graph


def moved_elements(graph: Graph) -> int:
    transposes = (node for node in graph.nodes if node.op == "transpose")
    return sum(_moved(node.inputs[0].shape, node.attrs["perms"]) for node in transposes)


def _moved(shape: Shape, order: Order) -> int:
    """Moving only axes of size 1 is a reshape, which is free."""
    long_axes = [axis for axis in order if shape[axis] != 1]
    return 0 if long_axes == sorted(long_axes) else math.prod(shape)


def _turned_operands(node: Node) -> tuple[Value, ...]:
    return node.inputs[:1] if node.op in _ONLY_FIRST_OPERAND else node.inputs


def _regions(graph: Graph, ops: set[str]) -> list[list[Node]]:
    """Of tensors of one rank."""
    region_of: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if node.op not in ops:
            continue
        region, rank = [node], len(node.output.shape)
        region_of[node.output] = region
        for x in _turned_operands(node):
            if len(x.shape) == rank and (other := region_of.get(x, region)) is not region:
                small, region = sorted((region, other), key=len)
                region += small
                region_of.update((member.output, region) for member in small)
    return list({id(region): region for region in region_of.values()}.values())


def _border(
    region: Sequence[Node],
    producers: Mapping[Value, Node],
    readers: Mapping[Value, Sequence[Node]],
    outputs: set[Value],
) -> Iterator[_Crossing]:
    members, rank = set(region), len(region[0].output.shape)
    same = tuple(range(rank))
    for x in dict.fromkeys(x for node in region for x in _turned_operands(node)):
        source = producers.get(x)
        if source in members or x.data is not None:
            continue
        if source and source.op == "transpose" and len(x.shape) == rank:
            yield _Crossing(source.inputs[0].shape, source.attrs["perms"], same, True, source)
        else:
            yield _Crossing((1,) * (rank - len(x.shape)) + x.shape, same, same, True, None)
    for y in (node.output for node in region):
        outside = [node for node in readers.get(y, ()) if node not in members]
        transposes = [node for node in outside if node.op == "transpose"]
        yield from (_Crossing(y.shape, same, t.attrs["perms"], False, t) for t in transposes)
        if y in outputs or len(outside) > len(transposes):
            yield _Crossing(y.shape, same, same, False, None)


def _better_orders(graph: Graph, ops: set[str]) -> dict[Node, Order]:
    """Two regions must not both count on one transpose, so the second waits for the next round."""
    if not moved_elements(graph):
        return {}
    producers = {y: node for node in graph.nodes for y in node.outputs}
    readers, outputs = graph.consumers(), set(graph.outputs)
    orders: dict[Node, Order] = {}
    claimed: set[Node] = set()
    for region in _regions(graph, ops):
        border = list(_border(region, producers, readers, outputs))
        transposes = {crossing.transpose for crossing in border if crossing.transpose}
        same = tuple(range(len(region[0].output.shape)))
        candidates = dict.fromkeys([same, *(crossing.best_order for crossing in border)])
        if any(node.op == "resize" for node in region):
            candidates = dict.fromkeys([same, _CHANNELS_FIRST])
        costs = {order: sum(crossing.cost(order) for crossing in border) for order in candidates}
        best = min(costs, key=costs.__getitem__)
        if best != same and claimed.isdisjoint(transposes):
            claimed |= transposes
            orders |= dict.fromkeys(region, best)
    return orders


def _rebuilt(graph: Graph, orders: Mapping[Node, Order], into_subgraphs: bool = False) -> Graph:
    """With some nodes turned. Transposes in a row are merged, and equal ones are made once."""
    b = Builder()
    current = {x: b.input(x.dtype, x.shape, x.name) for x in graph.inputs}
    made: dict[tuple[Value, Order], Value] = {}

    def transposed(x: Value, order: Order) -> Value:
        while (inner := b.producer(x)) and inner.op == "transpose":
            source, merged = inner.inputs[0], permuted(inner.attrs["perms"], order)
            if _moved(source.shape, merged) > _moved(x.shape, order):
                break
            x, order = source, merged
        if (x, order) not in made:
            made[x, order] = b.transpose(x, order)
        return made[x, order]

    def turned(node: Node, inputs: Sequence[Value], order: Order) -> Value:
        operands = list(inputs)
        for index, x in enumerate(inputs[: len(_turned_operands(node))]):
            if x.type.size != 1 or len(x.shape) == len(order):
                aligned = b.reshape(x, (1,) * (len(order) - len(x.shape)) + x.shape)
                operands[index] = transposed(aligned, order)
        names = node.attrs.keys() & _TURNED_ATTRIBUTES
        attrs = {name: _TURNED_ATTRIBUTES[name](node.attrs[name], order) for name in names}
        if node.op == "resize":
            images, channels, *plane = operands[0].shape
            y = b.op("resize", b.reshape(operands[0], (images * channels, *plane, 1)), **node.attrs)
            y = b.reshape(y, permuted(node.output.shape, order))
        else:
            y = b.op(node.op, *operands, **{**node.attrs, **attrs})
        return transposed(y, inverse_order(order))

    for node in graph.nodes:
        b.origin, inputs = node.origin, tuple(map(current.get, node.inputs, node.inputs))
        if node.op == "transpose":
            results: Sequence[Value] = [transposed(inputs[0], node.attrs["perms"])]
        elif node in orders:
            results = [turned(node, inputs, orders[node])]
        elif into_subgraphs and (nested := node.subgraphs()):
            attrs = {**node.attrs, **{name: cancel_transposes(g) for name, g in nested.items()}}
            results = b.add(replace(node, inputs=inputs, attrs=attrs))
        else:
            results = b.add(node.reading(inputs))
        current.update(zip(node.outputs, results, strict=True))
    return b.graph(*(current.get(y, y) for y in graph.outputs), name=graph.name)
