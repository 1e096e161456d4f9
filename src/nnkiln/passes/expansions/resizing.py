"""`resize` as a pass along the rows and a pass along the columns."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import is_float
from nnkiln.passes.expansions.movement import narrowed, resized, taken
from nnkiln.passes.rewriting import Rules

RULES = Rules()


@RULES.on("resize")
def one_axis_at_a_time(b: Builder, node: Node) -> Value:
    """Moving pixels costs more than moving rows, so it is done while there are fewer rows."""
    (x,) = node.inputs
    along = _nearest if node.attrs["mode"] == "nearest" else _linear
    for axis in (2, 1) if node.output.shape[1] > x.shape[1] else (1, 2):
        unit, step = node.attrs["scale"][2 * axis - 2 : 2 * axis]
        x = along(b, node, x, axis, unit, step, node.attrs["offset"][axis - 1])
    return x


def _nearest(b: Builder, node: Node, x: Value, axis: int, unit: int, step: int, at: int) -> Value:
    cells = (np.arange(node.output.shape[axis]) * step + at + unit // 2) // unit
    return taken(b, x, axis, cells.clip(0, x.shape[axis] - 1))


def _linear(b: Builder, node: Node, x: Value, axis: int, unit: int, step: int, at: int) -> Value:
    """Enlarged a whole number of times, each pair of cells is broadcast over the results between.

    The first and last of those runs are completed, and what that adds is cut off again.
    """
    count, dtype = node.output.shape[axis], node.output.dtype
    run = unit // step if unit % step == 0 and unit // step <= count else 1
    lead = at % unit // step if run > 1 else 0
    runs = -(-(lead + count) // run)
    cells, rest = np.divmod((np.arange(runs * run).reshape(runs, run) - lead) * step + at, unit)
    before, after = (np.clip(cells[:, :1] + side, 0, x.shape[axis] - 1) for side in (0, 1))
    if run > 1:
        extended = b.cast(taken(b, x, axis, np.concatenate([before, after[-1:]])), dtype)
        neighbours = [narrowed(b, extended, axis, side, runs) for side in (0, 1)]
        rest = rest[:1]
    else:
        neighbours = [taken(b, x, axis, positions) for positions in (before, after)]
    rest = rest.reshape(resized((1, 1, 1, 1), axis, *rest.shape))
    shares = (
        b.op(
            "mul", b.cast(cell, dtype), constant(share / unit if is_float(dtype) else share, dtype)
        )
        for cell, share in zip(neighbours, (unit - rest, rest), strict=True)
    )
    blended = b.reshape(b.op("add", *shares), resized(x.shape, axis, runs * run))
    return narrowed(b, blended, axis, lead, count)
