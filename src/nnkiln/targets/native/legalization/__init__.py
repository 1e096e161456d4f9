"""Rewrites core ops into the few forms that have an emitter."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.passes.expansions import fourier, general, reductions, resizing, transposed
from nnkiln.passes.expansions.small_floats import without_small_floats
from nnkiln.passes.rewriting import rewrite
from nnkiln.targets.native.legalization import convolutions, products

# The general rules come first, so that no other meets an empty tensor.
_FAMILIES = (
    general.RULES,
    transposed.RULES,
    convolutions.RULES,
    fourier.RULES,
    products.RULES,
    reductions.RULES,
    resizing.RULES,
)


def legalize(graph: Graph) -> Graph:
    """Inputs and outputs that are floats narrower than float32 become integers of their bits."""
    return rewrite(without_small_floats(graph), _first_rule)


def _first_rule(b: Builder, node: Node) -> Value | tuple[Value, ...] | None:
    results = (rules(b, node) for rules in _FAMILIES)
    return next((result for result in results if result is not None), None)
