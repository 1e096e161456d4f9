"""Rewrites core ops into the forms that have instructions. The result is still a core graph."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.passes.expansions import fourier, general, reductions, resizing, transposed
from nnkiln.passes.expansions.small_floats import without_small_floats
from nnkiln.passes.rewriting import rewrite
from nnkiln.targets.v0.compiler.legalization import (
    arithmetic,
    functions,
    guards,
    indexing,
    products,
    requantized,
    rescaling,
    scans,
    shapes,
)
from nnkiln.targets.v0.compiler.legalization.windows import has_too_many_taps

# The first two come first, so that no other meets an empty tensor.
_FAMILIES = (
    general.RULES,
    shapes.RULES,
    transposed.RULES,
    fourier.RULES,
    reductions.RULES,
    resizing.RULES,
    products.RULES,
    indexing.RULES,
    scans.RULES,
    rescaling.RULES,
    functions.RULES,
    arithmetic.RULES,
)


def legalize(graph: Graph) -> Graph:
    """Inputs and outputs that are floats narrower than float32 become integers of their bits."""
    graph = rewrite(without_small_floats(graph), requantized.RULES, repeat=False)
    graph = rewrite(graph, _first_rule)
    if any(node.op == "while" for node in graph.walk()):
        graph = rewrite(graph, _first_rule)  # for the bodies of the loops that rules have made
    return rewrite(graph, guards.RULES, repeat=False)


def _first_rule(b: Builder, node: Node) -> Value | tuple[Value, ...] | None:
    if node.op == "composite" or has_too_many_taps(node):
        return None
    results = (rules(b, node) for rules in _FAMILIES)
    return next((result for result in results if result is not None), None)
