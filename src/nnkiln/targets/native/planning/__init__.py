"""Turns a fused graph into kernel calls, with a place in memory for everything."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from nnkiln.ir.graph import Graph
from nnkiln.ir.types import Array, TensorType

# Importing a family enters its steps in the table.
from nnkiln.targets.native.planning import arithmetic, control, indexing, movement  # noqa: F401
from nnkiln.targets.native.planning.planner import (
    STEPS,
    Action,
    Branch,
    Call,
    Loop,
    Observer,
    Planner,
    Tape,
)
from nnkiln.targets.native.planning.streaming import taping  # noqa: F401
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.views import Buffer, Encoding, Space, View

__all__ = [
    "STEPS",
    "Action",
    "Branch",
    "Call",
    "Loop",
    "Observer",
    "Tape",
    "first_values",
    "interface_of",
    "plan_actions",
    "variables_of",
]


def variables_of(graph: Graph) -> Mapping[str, TensorType]:
    stateful = (node for node in graph.nodes if node.op in ("variable", "assign"))
    return {node.attrs["name"]: node.inputs[0].type for node in stateful}


def first_values(graph: Graph) -> dict[str, Array]:
    """Of the variables. One that is only ever assigned starts at zero."""
    given = {n.attrs["name"]: n.inputs[0].data for n in graph.nodes if n.op == "variable"}
    return {
        name: np.array(given[name], order="C") if name in given else np.zeros(x.shape, x.dtype)
        for name, x in variables_of(graph).items()
    }


def interface_of(graph: Graph, space: Space) -> list[View]:
    """The inputs, the outputs and the variables, in that order."""
    tensors = [*(x.type for x in (*graph.inputs, *graph.outputs)), *variables_of(graph).values()]
    return [
        Buffer(space, Encoding(x.dtype), x.shape, position=position).whole(x.dtype)
        for position, x in enumerate(tensors)
    ]


def plan_actions(
    graph: Graph,
    cpu: Processor,
    on_kernel: Observer = lambda _: None,
    interface: Sequence[View] | None = None,
) -> list[Action]:
    """By default, the `interface` lies in the caller's memory."""
    views = interface or interface_of(graph, Space.CALLER)
    inputs, outputs = len(graph.inputs), len(graph.outputs)
    planner = Planner(graph, cpu, views[:inputs], views[inputs : inputs + outputs], on_kernel)
    planner.variables = dict(zip(variables_of(graph), views[inputs + outputs :], strict=True))
    return planner.plan()
