"""Runs a core graph with NumPy."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.core.evaluate import Variables, evaluate
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import Array
from nnkiln.targets.program import Program, checked


def compile_graph(graph: Graph, state: Variables | None = None) -> Program:
    state = {} if state is None else state

    def run(inputs: Sequence[Array]) -> list[Array]:
        # A result may be a view of an input, of a constant or of another result.
        return [result.copy(order="C") for result in evaluate(graph, inputs, state)]

    return checked(run, [x.type for x in graph.inputs])
