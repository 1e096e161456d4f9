"""Replaces composites by their bodies, for targets that do not go by their names."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.passes.rewriting import Rules, rewrite

_RULES = Rules()


def inline_composites(graph: Graph) -> Graph:
    return rewrite(graph, _RULES)


@_RULES.on("composite")
def inline(b: Builder, node: Node) -> tuple[Value, ...]:
    return b.inline(node.attrs["body"], node.inputs)
