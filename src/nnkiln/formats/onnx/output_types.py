"""Finds the element types of outputs for which a file declares none."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from nnkiln.core.checks import ANY
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.types import UNKNOWN
from nnkiln.layers.lowering import Remainder, lower_stage
from nnkiln.layers.table import core_dtype

# Types do not depend on sizes, so any that the model accepts on its free axes will do.
_TRIAL_SIZES = (1, 64, 224)


def with_output_types(graph: Graph) -> Graph:
    """An output whose type is not found before the model runs stays untyped, and is a blocker."""
    if all(y.dtype != UNKNOWN for y in graph.outputs):
        return graph
    if not all(ANY.includes(core_dtype(x.dtype)) for x in graph.inputs):
        return graph
    for size in _TRIAL_SIZES:
        shapes = [
            tuple(size if axis in x.type.free_axes else n for axis, n in enumerate(x.shape))
            for x in graph.inputs
        ]
        with contextlib.suppress(GraphError, UnsupportedError):
            trial = Remainder(graph, dtypes=tuple(x.dtype for x in graph.inputs))
            stage = lower_stage(trial, shapes, (), "litert")
            return graph if stage.rest else _retyped(graph, stage.graph.outputs)
    return graph


def _retyped(graph: Graph, found: tuple[Value, ...]) -> Graph:
    """The reader's last node gives the outputs."""
    outputs = tuple(
        replace(y, type=replace(y.type, dtype=result.dtype)) if y.dtype == UNKNOWN else y
        for y, result in zip(graph.outputs, found, strict=False)
    )
    nodes = (*graph.nodes[:-1], replace(graph.nodes[-1], outputs=outputs))
    return replace(graph, nodes=nodes, outputs=outputs)
