"""`resize` as a pass along the rows and a pass along the columns."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.sizes import ceil_div, resized, rounded_up
from nnkiln.ir.types import Array, is_float
from nnkiln.passes.expansions.movement import taken
from nnkiln.passes.rewriting import Rules

RULES = Rules()

# Below so many results, a copy takes less time than is worth two more kernels.
_FEWEST_RESULTS_BLENDED_IN_PARTS = 1 << 17


@RULES.on("resize")
def one_pixel(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    if x.shape[1:3] != (1, 1) or not is_float(x.dtype):
        return None
    return b.op("tile", x, multiples=(1, *node.output.shape[1:3], 1))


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

    The first and last of those runs are completed, and what that adds is cut off again. In a large
    result they are blended apart instead, so that it can be written straight to its place.
    """
    count, dtype = node.output.shape[axis], node.output.dtype
    run = unit // step if unit % step == 0 and unit // step <= count else 1
    lead = at % unit // step if run > 1 else 0
    runs = ceil_div(lead + count, run)
    cells, rest = np.divmod((np.arange(runs * run).reshape(runs, run) - lead) * step + at, unit)
    before, after = (np.clip(cells[:, :1] + side, 0, x.shape[axis] - 1) for side in (0, 1))
    if run > 1:
        extended = b.cast(taken(b, x, axis, np.concatenate([before, after[-1:]])), dtype)
        neighbours = [sliced(b, extended, axis, side, runs) for side in (0, 1)]
        rest = rest[:1]
    else:
        neighbours = [taken(b, x, axis, positions) for positions in (before, after)]
    rest = rest.reshape(resized((1, 1, 1, 1), axis, *rest.shape))

    def blended(pair: Iterable[Value], distances: Array) -> Value:
        shares = (unit - distances, distances)
        weights = (constant(share / unit if is_float(dtype) else share, dtype) for share in shares)
        terms = (b.op("mul", b.cast(v, dtype), w) for v, w in zip(pair, weights, strict=True))
        y = b.op("add", *terms)
        return b.reshape(y, resized(x.shape, axis, y.shape[axis] * y.shape[axis + 1]))

    if run == 1 or x.type.size // x.shape[axis] * count < _FEWEST_RESULTS_BLENDED_IN_PARTS:
        return sliced(b, blended(neighbours, rest), axis, lead, count)
    end = lead + count
    parts = []
    for start, stop in pairwise(sorted({lead, rounded_up(lead, run), end // run * run, end})):
        first, skipped = divmod(start, run)
        pair = (sliced(b, v, axis, first, ceil_div(stop - start, run)) for v in neighbours)
        parts.append(blended(pair, rest.take(range(run)[skipped:][: stop - start], axis + 1)))
    return b.op("concat", *parts, axis=axis)
