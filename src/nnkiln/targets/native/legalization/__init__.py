"""Rewrites core ops into the few forms that have an emitter."""

from __future__ import annotations

from nnkiln.ir.graph import Graph
from nnkiln.passes.expansions import fourier, general, reductions, resizing, transposed
from nnkiln.passes.expansions.small_floats import without_small_floats
from nnkiln.passes.rewriting import Rules, rewrite
from nnkiln.targets.native.legalization import convolutions, products

# The general rules come first, so that no other meets an empty tensor.
_RULES = Rules.joined(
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
    return rewrite(without_small_floats(graph), _RULES)
