"""Says the core's extra ops with those that TOSA has, in the types that they came in."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.formats.tosa.legalization import floats, indexing, variables
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import INT64
from nnkiln.passes.constant_folding import fold_constants
from nnkiln.passes.expansions import indexing as boxes
from nnkiln.passes.flattening import inline
from nnkiln.passes.rewriting import Rules, rewrite
from nnkiln.passes.simplification import simplify

_STRUCTURE = Rules()


def expand(graph: Graph) -> Graph:
    graph = simplify(fold_constants(rewrite(graph, _STRUCTURE)))
    for rules in (floats.QUANTIZING, floats.RULES, boxes.RULES, indexing.RULES, variables.RULES):
        graph = rewrite(graph, rules, repeat=False)
    return graph


_STRUCTURE.on("composite")(inline)


@_STRUCTURE.on("check")
def drop_check(_: Builder, __: Node) -> tuple[Value, ...]:
    """A TOSA graph cannot report a failure. Its result is then unpredictable."""
    return ()


@_STRUCTURE.on("if", "while")
def drop_what_only_checked(_: Builder, node: Node) -> tuple[Value, ...] | None:
    return None if node.outputs else ()


@_STRUCTURE.on("rescale")
def rescale_before_reshape(b: Builder, node: Node) -> Value | None:
    """RESHAPE does not take int48."""
    x, *scale = node.inputs
    reshape = b.producer(x)
    if x.dtype != INT64 or not reshape or reshape.op != "reshape" or x.shape != node.output.shape:
        return None
    (sums,) = reshape.inputs
    channels = ((), (1,), *(x.shape[-1:],) * (sums.shape[-1:] == x.shape[-1:]))
    if not sums.shape or any(each.shape not in channels for each in scale):
        return None
    return b.reshape(b.op("rescale", sums, *scale, **node.attrs), x.shape)
