"""Transformations from a core graph to a core graph."""

from __future__ import annotations

from nnkiln.ir.graph import Graph
from nnkiln.passes.constant_folding import fold_constants
from nnkiln.passes.lookups import use_lookups
from nnkiln.passes.shortening import shorten_byte_chains
from nnkiln.passes.simplification import simplify
from nnkiln.passes.transposes import cancel_transposes
from nnkiln.passes.weight_folding import fold_into_weights

# What helps every target. Fusion and arena planning are for a target to call when it is ready.
PASSES = (
    fold_constants,
    cancel_transposes,
    simplify,
    fold_into_weights,
    use_lookups,
    shorten_byte_chains,
    simplify,
)


def optimize(graph: Graph) -> Graph:
    for run in PASSES:
        graph = run(graph)
    return graph
