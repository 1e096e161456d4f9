"""Keeps from the machine what has no elements, what changes nothing, and more than five axes."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Node, Value
from nnkiln.passes.expansions.ranks import MERGING_OPS, with_fewer_axes
from nnkiln.passes.rewriting import Rules
from nnkiln.passes.simplification import merge_reshapes, transpose_of_unit_axes, unchanged
from nnkiln.targets.v0.compiler.legalization.idioms import broadcast, zeros
from nnkiln.targets.v0.operands import MOST_RANK

RULES = Rules()

# These may fail, or never end, even when their results are empty.
_RUN_ANYWAY = ("gather", "if", "scatter", "while")


@RULES.on(*(op for op in OPS if op not in _RUN_ANYWAY))
def nothing_to_compute(_: Builder, node: Node) -> tuple[Value, ...] | None:
    if any(x.type.size for x in node.outputs or node.inputs):
        return None
    return tuple(zeros(y.dtype, y.shape) for y in node.outputs)


RULES.on("cast", "concat", "dynamic_slice", "pad", "reshape", "slice", "tile")(unchanged)
RULES.on("reshape")(merge_reshapes)
RULES.on("transpose")(transpose_of_unit_axes)


@RULES.on("dynamic_update_slice")
def whole_or_no_update(_: Builder, node: Node) -> Value | None:
    x, update = node.inputs[:2]
    if not update.type.size:
        return x
    return update if update.shape == x.shape else None


@RULES.on(*MERGING_OPS)
def merge_axes(b: Builder, node: Node) -> Value | None:
    return with_fewer_axes(b, node, MOST_RANK)


@RULES.on(*(op for op in OPS if OPS[op].kind is Kind.ELEMENTWISE and op != "table"))
def broadcast_many_axes(b: Builder, node: Node) -> Value | None:
    """Operands that are whole, or have one element, need no shape."""
    whole = node.output.type
    if len(whole.shape) <= MOST_RANK or all(x.type.size in (1, whole.size) for x in node.inputs):
        return None
    return b.op(node.op, *(broadcast(b, x, whole.shape) for x in node.inputs), **node.attrs)
