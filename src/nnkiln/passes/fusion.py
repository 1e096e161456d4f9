"""Gathers the arithmetic of a graph into composites named "fused", each to become one kernel.

A group has one result and at most one anchor: a contraction, a window or a reduction. All the rest
is elementwise and has the anchor's shape, or for what goes into a reduction, its operand's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import is_integer

ANCHORS = (Kind.CONTRACTION, Kind.WINDOW, Kind.REDUCTION)
# An epilogue is repeated for each vector of a tile, so its size decides the time to compile.
_LARGEST_GROUP = 64


@dataclass(eq=False, slots=True)
class _Group:
    nodes: list[Node]  # the last gives the result
    anchor: Node | None = None


def anchor_of(body: Graph) -> Node | None:
    return next((node for node in body.nodes if OPS[node.op].kind in ANCHORS), None)


def fuse(graph: Graph, apart: Callable[[Node], bool] = lambda _: False) -> Graph:
    """What is faster `apart` does not follow an anchor in its group."""
    consumers = graph.consumers()
    # Reading a value outside the graph is like reading it in no group at all.
    outside = Node("outside", (), ())
    for value in graph.outputs:
        consumers.setdefault(value, []).append(outside)
    groups = _elementwise_trees(graph, consumers)
    order = {node: position for position, node in enumerate(graph.nodes)}
    finished: dict[Value, _Group] = {}
    for node in graph.nodes:
        if OPS[node.op].kind in ANCHORS:
            groups[node] = _Group([node], node)
        if (group := groups.get(node)) and group.nodes[-1] is node:
            _absorb_producers(group, finished, consumers, order, any(map(apart, group.nodes)))
            finished[node.output] = group
    nodes = [
        _composite(finished[node.output], order) if node in groups else _fused_within(node, apart)
        for node in graph.nodes
        if node not in groups or node.output in finished
    ]
    return replace(graph, nodes=tuple(nodes))


def _fused_within(node: Node, apart: Callable[[Node], bool]) -> Node:
    fused = {name: fuse(graph, apart) for name, graph in node.subgraphs().items()}
    return replace(node, attrs={**node.attrs, **fused})


def _reads_in_step(node: Node, value: Value) -> bool:
    """Whether the node uses each element of the value once, at that element's own position."""
    if OPS[node.op].kind is Kind.REDUCTION:
        return True
    is_table = node.op == "table" and value is node.inputs[1]
    return (
        OPS[node.op].kind is Kind.ELEMENTWISE and value.shape == node.output.shape and not is_table
    )


def _elementwise_trees(
    graph: Graph, consumers: Mapping[Value, Sequence[Node]]
) -> dict[Node, _Group]:
    """Trees end at narrow integers, so that if they must be stored, they are stored narrow."""
    groups: dict[Node, _Group] = {}
    for node in reversed(graph.nodes):
        if OPS[node.op].kind is not Kind.ELEMENTWISE:
            continue
        value, readers = node.output, consumers.get(node.output, ())
        group, *others = {groups.get(reader) for reader in readers} or {None}
        narrow = is_integer(value.dtype) and value.dtype.itemsize <= 2
        joins = group and not others and not narrow and len(group.nodes) < _LARGEST_GROUP
        if not (group and joins and all(_reads_in_step(reader, value) for reader in readers)):
            group = _Group([])
        group.nodes.insert(0, node)
        groups[node] = group
    return groups


def _absorb_producers(
    group: _Group,
    finished: dict[Value, _Group],
    consumers: Mapping[Value, Sequence[Node]],
    order: Mapping[Node, int],
    apart: bool,
) -> None:
    """Take in the groups that only this one reads. Of several anchors, the latest wins."""
    members = set(group.nodes)
    producers = {finished[x]: x for node in group.nodes for x in node.inputs if x in finished}
    for producer in sorted(producers, key=lambda other: -order[other.nodes[-1]]):
        value = producers[producer]
        if (
            all(reader in members and _reads_in_step(reader, value) for reader in consumers[value])
            and not (producer.anchor and (group.anchor or apart))
            and len(group.nodes) + len(producer.nodes) <= _LARGEST_GROUP
        ):
            group.nodes[:0] = producer.nodes
            group.anchor = group.anchor or producer.anchor
            del finished[value]


def _composite(group: _Group, order: Mapping[Node, int]) -> Node:
    nodes = sorted(group.nodes, key=order.__getitem__)
    inner = {node.output: Value(node.output.type) for node in nodes}
    operands = dict.fromkeys(
        x for node in nodes for x in node.inputs if x.data is None and x not in inner
    )
    inner |= {x: Value(x.type) for x in operands}
    copies = [
        Node(n.op, tuple(map(inner.get, n.inputs, n.inputs)), (inner[n.output],), n.attrs, n.origin)
        for n in nodes
    ]
    body = Graph(tuple(inner[x] for x in operands), tuple(copies), copies[-1].outputs, "fused")
    attrs = {"name": "fused", "body": body}
    origin = (group.anchor or nodes[-1]).origin
    return Node("composite", tuple(operands), nodes[-1].outputs, attrs, origin)
