"""Gathers arithmetic into chains, whose inner values never leave UB.

A chain has one result. It may hold any number of reductions, as a softmax does, or one window.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import Shape
from nnkiln.passes.ranges import Range, own_range, result_range
from nnkiln.targets.ascend.compiler.vector.conversions import kind_of_type

# The elements that a tile must hold for a chain's reductions. Sixteen such tiles fit any UB.
MOST_REDUCED = 2048
_LEAST_ROW = 8  # float32s in a block
_MOST_NODES = 64
_CHAINED = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.WINDOW)


@dataclass(eq=False, slots=True)
class _Chain:
    nodes: list[Node] = field(default_factory=list)  # the last to run comes first
    is_open: bool = True


def kind_of(node: Node) -> Kind:
    return OPS[node.op].kind if node.op in OPS else Kind.OTHER


def in_step(node: Node) -> tuple[Value, ...]:
    """The operands whose axes are those of the result."""
    if kind_of(node) is Kind.WINDOW:
        return ()
    return node.inputs[:1] if node.op == "table" else node.inputs


def reduced_axes(nodes: list[Node] | tuple[Node, ...]) -> set[int]:
    """Counted back from the last, which is -1."""
    reductions = (node for node in nodes if kind_of(node) is Kind.REDUCTION)
    return {node.attrs["axis"] - len(node.output.shape) for node in reductions}


def least_tile(shape: Shape, whole: set[int]) -> int:
    *rows, columns = (n if i - len(shape) in whole else 1 for i, n in enumerate(shape or (1,)))
    return math.prod(rows) * max(columns, _LEAST_ROW)


def gather_chains(graph: Graph) -> Graph:
    consumers, outputs = graph.consumers(), set(graph.outputs)
    chains: dict[Node, _Chain] = {}
    for node in reversed(graph.nodes):
        if kind_of(node) not in _CHAINED or (node.op == "bitcast" and not _has_vector_types(node)):
            continue
        readers = consumers.get(node.output, ())
        chain, *others = {chains.get(reader) for reader in readers} or {None}
        is_inner = not others and node.output not in outputs
        is_inner = is_inner and all(_only_in_step(reader, node.output) for reader in readers)
        if not (chain and is_inner and _may_join(chain, node)):
            chain = _Chain(is_open=_has_vector_types(node))
        chain.nodes.append(node)
        chains[node] = chain
    ranges = _ranges(graph)
    nodes = (
        _as_node(chains[node], ranges) if node in chains else node
        for node in graph.nodes
        if node not in chains or chains[node].nodes[0] is node
    )
    return replace(graph, nodes=tuple(nodes))


def _has_vector_types(node: Node) -> bool:
    return all(kind_of_type(node.op, value.dtype) for value in (*computed_with(node), node.output))


def computed_with(node: Node) -> tuple[Value, ...]:
    """A rescale's scale is taken apart while compiling."""
    return node.inputs[:1] if node.op == "rescale" else node.inputs


def _only_in_step(reader: Node, value: Value) -> bool:
    return reader.inputs.count(value) == in_step(reader).count(value)


def _may_join(chain: _Chain, node: Node) -> bool:
    nodes = [*chain.nodes, node]
    if not (chain.is_open and _has_vector_types(node)) or len(nodes) > _MOST_NODES:
        return False
    whole = reduced_axes(nodes)
    if windows := [each for each in nodes if kind_of(each) is Kind.WINDOW]:
        return len(windows) == 1 and not whole and windows[0].output.shape == nodes[0].output.shape
    values = (value for each in nodes for value in (*in_step(each), each.output))
    return all(least_tile(value.shape, whole) <= MOST_REDUCED for value in values)


def _ranges(graph: Graph) -> dict[Value, Range]:
    ranges: dict[Value, Range] = {}
    for node in graph.nodes:
        if node.op in OPS and len(node.outputs) == 1 and node.output.dtype.kind in "iu":
            operands = [ranges.get(x) or own_range(x) for x in node.inputs]
            ranges[node.output] = result_range(node, operands)
    return ranges


def _as_node(chain: _Chain, ranges: dict[Value, Range]) -> Node:
    nodes, last = tuple(reversed(chain.nodes)), chain.nodes[0]
    made = {node.output for node in nodes}
    read = dict.fromkeys(x for node in nodes for x in node.inputs)
    inputs = tuple(x for x in read if x.data is None and x not in made)
    known = {x: ranges[x] for x in (*inputs, *made) if x in ranges}
    attrs = {"body": Graph(inputs, nodes, last.outputs), "ranges": known}
    return Node("chain", inputs, last.outputs, attrs, last.origin)
