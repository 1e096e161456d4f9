"""From a model to the strict TOSA graph that .tosa, .spv and .vgf files hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.core.ops import OPS
from nnkiln.formats.tosa.instructions import PREFIX
from nnkiln.formats.tosa.legalization import to_tosa
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.module import Module
from nnkiln.ir.types import Shape
from nnkiln.layers.lowering import Remainder, dynamic_shapes, lower_stage


def tosa_graph(
    module: Module, shapes: Sequence[Shape] | None = None, rounding: str = "litert"
) -> Graph:
    """Of the main subgraph. `shapes` has one for each input, by default the stored one."""
    source = module.graph
    shapes = [x.shape for x in source.inputs] if shapes is None else shapes
    stage = lower_stage(Remainder(source), shapes, (), rounding)
    is_from_tosa = any(node.op in OPS for node in source.nodes)
    graph = to_tosa(stage.graph, [*dynamic_shapes(source, stage)], wraps=not is_from_tosa)
    return _with_output_names(graph, [y.name for y in source.outputs])


def _with_output_names(graph: Graph, names: Sequence[str]) -> Graph:
    """A tensor has one name, so an output that is an input or an earlier output is a copy."""
    named: dict[Value, Value] = {}
    outputs, copies = [], []
    for y, name in zip(graph.outputs, names, strict=True):
        if y in graph.inputs or y in named:
            outputs.append(Value(y.type, name))
            copies.append(Node(PREFIX + "IDENTITY", (y,), (outputs[-1],)))
        else:
            outputs.append(named.setdefault(y, replace(y, name=name)))

    def renamed(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(named.get(value, value) for value in values)

    nodes = (
        replace(node, inputs=renamed(node.inputs), outputs=renamed(node.outputs))
        for node in (*graph.nodes, *copies)
    )
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
