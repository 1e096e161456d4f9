"""Computes at compile time all that does not depend on an input."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.passes.rewriting import rewrite


def fold_constants(graph: Graph) -> Graph:
    """The builder evaluates each node of constant operands, so rebuilding does nearly all."""
    return rewrite(graph, empty_results)


def empty_results(_: Builder, node: Node) -> tuple[Value, ...] | None:
    """A tensor without elements is a constant."""
    if any(value.type.size for value in node.outputs) or node.has_effect:
        return None
    return tuple(constant(np.empty(value.shape, value.dtype)) for value in node.outputs)
