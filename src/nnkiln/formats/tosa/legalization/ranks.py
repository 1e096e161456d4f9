"""Gives broadcast operands equal ranks, and merges axes where there are more than TOSA's six."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from nnkiln.core.ops import OPS, Kind
from nnkiln.formats.tosa.legalization.legalizer import Legalizer, Rules
from nnkiln.ir.graph import Node, Value
from nnkiln.passes.expansions.ranks import MERGING_OPS, aligned, merged, with_fewer_axes

_MOST_AXES = 6
_MOST_PARTS = 64


def _runs(keys: Sequence[Hashable]) -> list[list[int]]:
    """The axes, grouped where neighbours have equal keys."""
    return [list(run) for _, run in itertools.groupby(range(len(keys)), keys.__getitem__)]


def _elementwise(b: Legalizer, node: Node) -> Value | None:
    whole = node.output.shape
    operands = node.inputs[:1] if node.op == "table" else node.inputs
    shapes = [aligned(x.shape, len(whole)) for x in operands]
    if len(whole) > _MOST_AXES:
        axes = [axis for axis, size in enumerate(whole) if size > 1]
        runs = _runs([tuple(shape[axis] == 1 for shape in shapes) for axis in axes])
        if len(runs) <= _MOST_AXES:
            shapes = [merged([shape[axis] for axis in axes], runs) for shape in shapes]
    elif node.op == "rescale":
        return None
    if shapes == [x.shape for x in operands]:
        return None
    inputs = (*map(b.reshape, operands, shapes), *node.inputs[len(operands) :])
    return b.reshape(b.op(node.op, *inputs, **node.attrs), whole)


def _movement(b: Legalizer, node: Node) -> Value | None:
    return with_fewer_axes(b, node, _MOST_AXES)


def _concat(b: Legalizer, node: Node) -> Value | None:
    parts = [x for x in node.inputs if x.type.size]
    if len(parts) > _MOST_PARTS:
        groups = (parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS))
        parts = [b.op("concat", *group, **node.attrs) for group in groups]
    if len(parts) < len(node.inputs):
        return b.op("concat", *parts, **node.attrs)
    return _movement(b, node)


RULES: Rules = {
    **{op: _elementwise for op in OPS if OPS[op].kind is Kind.ELEMENTWISE},
    **dict.fromkeys(MERGING_OPS, _movement),
    "concat": _concat,
}
