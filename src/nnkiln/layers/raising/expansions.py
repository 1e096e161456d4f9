"""Rewrites the core ops that have no layer op, or more axes than LiteRT takes, into others."""

from __future__ import annotations

import itertools
import math

import numpy as np

from nnkiln.core import control
from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import FLOAT32, INT32, is_float, limits
from nnkiln.passes.constant_folding import empty_results
from nnkiln.passes.expansions import fourier, general, indexing, ranks, resizing
from nnkiln.passes.rewriting import Rules

RULES = Rules()
_MOST_BROADCAST_AXES, _MOST_MOVED_AXES = 4, 5
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
_ERF_SLOPE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_FIXED_BY_SIZES = (Kind.CONTRACTION, Kind.WINDOW, Kind.REDUCTION, Kind.ELEMENTWISE)

RULES.on(*(op for op, each in OPS.items() if each.kind in _FIXED_BY_SIZES))(general.over_nothing)
RULES.on("fft2d", "rfft2d")(fourier.rows_then_columns)
RULES.on("resize")(resizing.one_axis_at_a_time)
RULES.on("dynamic_slice")(indexing.dynamic_slice)


RULES.on(*(op for op, each in OPS.items() if each.kind in (Kind.MOVEMENT, Kind.OTHER)))(
    empty_results
)


@RULES.on("pad", "slice", "transpose", "concat", "reverse")
def fewer_axes(b: Builder, node: Node) -> Value | None:
    return ranks.with_fewer_axes(b, node, _MOST_MOVED_AXES)


@RULES.on(*(op for op, each in OPS.items() if each.kind is Kind.ELEMENTWISE and op != "table"))
def fewer_broadcast_axes(b: Builder, node: Node) -> Value | None:
    """Merges the neighbours that broadcast alike, and repeats the operands if that is too few."""
    shape = node.output.shape
    if len(node.inputs) < 2 or len(shape) <= _MOST_BROADCAST_AXES:
        return None
    operands = [b.reshape(x, ranks.aligned(x.shape, len(shape))) for x in node.inputs]
    axes = (axis for axis, size in enumerate(shape) if size > 1)
    alike = itertools.groupby(axes, lambda axis: [x.shape[axis] == 1 for x in operands])
    runs = [list(run) for _, run in alike]
    if len(runs) > _MOST_BROADCAST_AXES:
        runs = [list(range(len(shape)))]
        operands = [
            b.op("tile", x, multiples=tuple(n // m for n, m in zip(shape, x.shape, strict=True)))
            for x in operands
        ]
    merged = (b.reshape(x, ranks.merged(x.shape, runs)) for x in operands)
    return b.reshape(b.op(node.op, *merged, **node.attrs), shape)


@RULES.on("rescale")
def rescale_in_float(b: Builder, node: Node) -> Value | None:
    x, scale, _ = node.inputs
    if node.attrs["rounding"] != "float32_even" or node.output.dtype.itemsize > 2:
        return None
    centred = b.cast(b.op("sub", b.cast(x, INT32), node.attrs["input_zp"]), FLOAT32)
    zero = node.attrs["output_zp"]
    low, high = (float(end - zero) for end in limits(node.output.dtype))
    steps = b.cast(b.op("clamp", b.op("mul", centred, scale), low=low, high=high), INT32)
    return b.cast(b.op("add", steps, zero), node.output.dtype)


@RULES.on("scatter")
def scatter(b: Builder, node: Node) -> Value:
    """SCATTER_ND only adds to zeros, so the rows are gathered, or else updated in a loop."""
    values, indices, updates = node.inputs
    (batches, rows, depth), count = values.shape, indices.shape[1]
    combine, known = node.attrs["combine"], indices.data
    if not count:
        return values
    if combine == "replace" and known is not None and ((known >= 0) & (known < rows)).all():
        sources = np.tile(np.arange(rows), (batches, 1))
        np.maximum.at(sources, (np.arange(batches)[:, None], known), rows + np.arange(count))
        return b.op("gather", b.op("concat", values, updates, axis=1), constant(sources, INT32))
    first_rows = constant(np.arange(batches)[:, None] * rows, INT32)
    places = b.reshape(b.op("add", b.cast(indices, INT32), first_rows), (1, batches * count, 1))
    news = b.reshape(updates, (1, batches * count, depth))

    def step(inner: Builder, turn: Value, table: Value) -> list[Value]:
        turn = inner.reshape(turn, (1, 1))
        place = inner.reshape(inner.op("gather", places, turn), (1, 1))
        row = inner.op("gather", news, turn)
        if combine != "replace":
            row = inner.cast(inner.op(combine, inner.op("gather", table, place), row), row.dtype)
        start = inner.op("mul", inner.reshape(place, (1,)), constant([0, 1, 0], INT32))
        return [inner.op("dynamic_update_slice", table, row, start)]

    flat = b.reshape(values, (1, batches * rows, depth))
    return b.reshape(control.for_loop(b, batches * count, [flat], step)[0], values.shape)


def erf(b: Builder, x: Value) -> Value:
    """Not among the `RULES`, since most are part of a GELU."""
    assert is_float(x.dtype)
    magnitude = b.op("abs", x)
    t = b.op("reciprocal", b.op("add", b.op("mul", magnitude, _ERF_SLOPE), 1))
    series = b.op("mul", t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        series = b.op("mul", b.op("add", series, term), t)
    square = b.op("mul", x, x)
    far = b.op("sub", 1, b.op("mul", series, b.op("exp", b.op("negate", square))))
    far = b.op("select", b.op("greater", 0, x), b.op("negate", far), far)
    # Near zero that loses its digits, and Taylor's series is within 3e-8 of the value.
    near = b.op("add", b.op("mul", b.op("add", b.op("mul", square, 1 / 10), -1 / 3), square), 1)
    near = b.op("mul", near, b.op("mul", x, 2 / math.sqrt(math.pi)))
    return b.op("select", b.op("greater", 0.1, magnitude), near, far)
