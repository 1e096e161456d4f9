"""Non-maximum suppression: a turn for each box that is kept, with vector work over the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from nnkiln.core.builder import Builder
from nnkiln.core.control import while_loop
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT32
from nnkiln.layers.common.axes import check_shape
from nnkiln.layers.common.rows import filled, fitted, row, with_row
from nnkiln.layers.table import Layer, Operand, layer_op

# The score of a box that is no longer a candidate.
OUT = -math.inf

# Takes a builder, a class's scores, the overlaps with the box just kept, and that box's index.
Rescore: TypeAlias = Callable[[Builder, Value, Value, Value], Value]


@dataclass(frozen=True, slots=True)
class Kept:
    """The boxes in the order of their scores. The vectors hold zeros from `count` on."""

    count: Value
    indices: Value
    classes: Value
    scores: Value


def suppress(
    b: Builder,
    corners: Value,
    scores: Value,
    rescore: Rescore,
    room: int,
    most: int | Value,
    most_per_class: int | None = None,
) -> Kept:
    """Keep the best candidate and rescore its class, until `most` are kept, or none is left.

    `corners` is [4, boxes]: top, left, bottom and right. `scores` is [classes, boxes]. On a tie the
    lowest class wins, and then the lowest box. `room` is the results' length, and bounds `most`.
    """
    empty = [filled(b, 0, dtype, (room,)) for dtype in (INT32, INT32, FLOAT32)]
    none = constant(0, INT32)
    if not room or not scores.type.size:
        return Kept(none, *empty)
    records = b.transpose(corners, (1, 0))

    def unfinished(b: Builder, count: Value, best: Value, *_: Value) -> Value:
        any_left = b.op("greater", _greatest(b, best), OUT)
        return b.op("logical_and", any_left, b.op("greater", most, count))

    def turn(
        b: Builder, count: Value, best: Value, scores: Value, tally: Value, *kept: Value
    ) -> list[Value]:
        class_ = b.op("argmax", best, axis=0) if best.shape != (1,) else none
        of_class = row(b, scores, class_)
        index = b.op("argmax", of_class, axis=0)
        found = index, class_, row(b, best, class_)
        overlaps = _overlaps(b, corners, row(b, records, index))
        of_class = rescore(b, of_class, overlaps, index)
        next_best = _greatest(b, of_class)
        if most_per_class is not None:
            taken = b.op("add", row(b, tally, class_), 1)
            tally = with_row(b, tally, class_, taken)
            next_best = b.op("select", b.op("greater", most_per_class, taken), next_best, OUT)
        return [
            b.op("add", count, 1),
            with_row(b, best, class_, next_best),
            with_row(b, scores, class_, of_class),
            tally,
            *(with_row(b, vector, count, new) for vector, new in zip(kept, found, strict=True)),
        ]

    best = b.reshape(b.op("reduce_max", scores, axis=1), scores.shape[:1])
    carried = [none, best, scores, filled(b, 0, INT32, best.shape), *empty]
    count, _, _, _, *kept = while_loop(b, carried, unfinished, turn)
    return Kept(count, *kept)


_OPERANDS = "boxes scores max_output_size iou_threshold score_threshold"
_NOTE = (
    "Of boxes with equal scores the first is taken, where LiteRT's order is that of its C++ heap. "
    "As in LiteRT, a box without area does not suppress itself, and is selected again."
)


@layer_op(
    "NON_MAX_SUPPRESSION_V4",
    _OPERANDS,
    ["float32 float32 int32 float32 float32 -> int32 int32"],
    note=_NOTE,
)
def non_max_suppression_v4(layer: Layer, *operands: Operand) -> tuple[Value, Value]:
    indices, _, count = non_max_suppression_v5(layer, *operands)
    return indices, count


@layer_op(
    "NON_MAX_SUPPRESSION_V5",
    f"{_OPERANDS} soft_nms_sigma",
    ["float32 float32 int32 float32 float32 float32 -> int32 float32 int32"],
    note=_NOTE,
)
def non_max_suppression_v5(
    layer: Layer,
    boxes: Operand,
    scores: Operand,
    max_output_size: Operand,
    iou_threshold: Operand,
    score_threshold: Operand,
    sigma: Operand | None = None,
) -> tuple[Value, Value, Value]:
    b = layer.builder
    (box_count,) = scores.shape_of_rank(1)
    check_shape(boxes, box_count, 4)
    for scalar in (max_output_size, iou_threshold, score_threshold, sigma):
        check_shape(scalar)
    size = int(max_output_size.constant())
    if size < 0:
        raise GraphError(f"max_output_size is {size}; it must not be negative")
    decay = _decay(b, sigma)

    def candidates(b: Builder, scores: Value) -> Value:
        return b.op("select", b.op("greater", scores, score_threshold.value), scores, OUT)

    def rescore(b: Builder, scores: Value, overlaps: Value, _: Value) -> Value:
        if decay is not None:
            exponents = b.op("mul", b.op("mul", decay, overlaps), overlaps)
            scores = candidates(b, b.op("mul", scores, b.op("exp", exponents)))
        return b.op("select", b.op("greater_equal", overlaps, iou_threshold.value), OUT, scores)

    # A box may be given by either of its diagonals.
    ends = [sliced(b, b.transpose(boxes.value, (1, 0)), 0, start, 2) for start in (0, 2)]
    corners = b.op("concat", b.op("minimum", *ends), b.op("maximum", *ends), axis=0)
    initial = candidates(b, b.reshape(scores.value, (1, box_count)))
    eligible = b.op("reduce_sum", b.cast(b.op("greater", initial, OUT), INT32), axis=1)
    most = b.op("minimum", b.reshape(eligible, ()), size)
    kept = suppress(b, corners, initial, rescore, min(size, box_count), most)
    return fitted(b, kept.indices, 0, size), fitted(b, kept.scores, 0, size), kept.count


def _decay(b: Builder, sigma: Operand | None) -> Value | None:
    """What multiplies the squared overlap in soft suppression's exponent, if there is any."""
    if sigma is None or (sigma.value.data is not None and sigma.value.data == 0):
        return None
    message = "soft_nms_sigma must not be negative"
    b.results("check", b.op("greater_equal", sigma.value, 0), message=message)
    return b.op("select", b.op("greater", sigma.value, 0), b.op("divide", -0.5, sigma.value), 0)


def _greatest(b: Builder, vector: Value) -> Value:
    return b.reshape(vector if vector.shape == (1,) else b.op("reduce_max", vector, axis=0), ())


def _overlaps(b: Builder, corners: Value, box: Value) -> Value:
    """The intersection over union of each box with one, or 0 where either has no area."""

    def area(top: Value, left: Value, bottom: Value, right: Value) -> Value:
        height, width = b.op("sub", bottom, top), b.op("sub", right, left)
        return b.op("mul", b.op("maximum", height, 0), b.op("maximum", width, 0))

    many = [b.reshape(sliced(b, corners, 0, side, 1), corners.shape[1:]) for side in range(4)]
    one = [sliced(b, box, 0, side, 1) for side in range(4)]
    shared = area(*map(b.op, ("maximum", "maximum", "minimum", "minimum"), many, one))
    union = b.op("sub", b.op("add", area(*one), area(*many)), shared)
    return b.op("select", b.op("greater", shared, 0), b.op("divide", shared, union), 0)
