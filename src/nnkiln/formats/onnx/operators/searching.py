"""Operators that search a tensor: for its greatest, distinct or chosen elements, or for boxes."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import BOOLS, FLOATS, NUMBERS, check_elements, check_rank
from nnkiln.core.control import for_loop
from nnkiln.core.idioms import order_reversed, sliced
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operators.indexing import as_rows, from_rows, gather_along
from nnkiln.formats.onnx.operators.shapes import known_number, single
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import BOOL, FLOAT32, INT32, INT64, UINT8, TensorType
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.common.rows import filled, positions, put, row, take
from nnkiln.layers.searching.sorting import with_nan_lowest
from nnkiln.layers.searching.suppression import OUT, suppress
from nnkiln.layers.table import Sized


def _cut(b: Builder, x: Value, length: Value, axis: int = 0) -> Value | Sized:
    """The first `length` along the axis. If that is a constant, the shape stays static."""
    if length.data is None:
        return Sized(x, b.reshape(length, ()), axis)
    return sliced(b, x, axis, 0, length.data.item())


@onnx_op("TopK", "input k?", note="The results are always sorted, and NaN comes last.")
def top_k(t: Translation, x: Value, k: Value | None) -> list[Value]:
    b, axis = t.builder, resolve_axis(t.integer("axis", -1), x.shape)
    check_elements("the input", x.dtype, NUMBERS)
    count = t.integer("k") if k is None else known_number(t, k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise GraphError(f"k is {count}, but axis {axis} has {x.shape[axis]} elements")
    rows, is_largest = as_rows(b, x, axis), t.integer("largest", 1)
    operands = rows if is_largest else order_reversed(b, rows), constant(count, INT32)
    values, indices = t.layers("TOPK_V2", operands, [x.type, TensorType(INT32, ())])
    assert isinstance(values, Value) and isinstance(indices, Value)
    results = values if is_largest else order_reversed(b, values), b.cast(indices, INT64)
    return [from_rows(b, y, x.shape, axis) for y in results]


def _non_zero(t: Translation, x: Value) -> tuple[Value, Value]:
    """A row of coordinates for each element that is not 0, then rows of zeros, and the count."""
    if x.data is not None or not x.type.size:
        found = np.argwhere(np.zeros(x.shape) if x.data is None else x.data)
        return constant(found, INT64), constant(len(found), INT32)
    (where,) = t.layers("WHERE", [x], [TensorType(INT64, ())])
    assert isinstance(where, Sized)
    return where.value, where.length


@onnx_op("NonZero", "input", note="A scalar gives no rows, as ONNX defines; ONNX Runtime gives 1.")
def non_zero(t: Translation, x: Value) -> Value | Sized:
    b = t.builder
    coordinates, count = _non_zero(t, b.reshape(x, x.shape or (1,)))
    return _cut(b, sliced(b, b.transpose(coordinates, (1, 0)), 0, 0, len(x.shape)), count, 1)


@onnx_op("Compress", "input condition")
def compress(t: Translation, x: Value, condition: Value) -> Value | Sized:
    b = t.builder
    check_rank("the condition", condition.type, 1)
    check_elements("the condition", condition.dtype, BOOLS)
    x, axis = _along_axis_or_flat(t, x)
    places, count = _non_zero(t, sliced(b, condition, 0, 0, min(condition.shape[0], x.shape[axis])))
    return _cut(b, gather_along(t, x, b.reshape(places, places.shape[:1]), axis), count, axis)


def _along_axis_or_flat(t: Translation, x: Value) -> tuple[Value, int]:
    if (axis := t.integer("axis", None)) is None:
        return t.builder.reshape(x, [x.type.size]), 0
    return x, resolve_axis(axis, x.shape)


@onnx_op("Unique", "input", note="All NaNs count as one value, which is the greatest.")
def unique(t: Translation, x: Value) -> list[Value | Sized]:
    b, (x, axis) = t.builder, _along_axis_or_flat(t, x)
    if not (size := x.shape[axis]):
        return [x, *[constant([], INT64)] * 3]
    order, groups = _sorted_groups(b, as_rows(b, x, axis))
    zeros = filled(b, 0, INT32, (size,))
    count = t.op("add", sliced(b, groups, 0, size - 1, 1), 1)
    # The groups that do not exist get a position that sorts last, and that can be read.
    firsts = put(b, filled(b, size - 1, INT32, (size,)), groups, order, "minimum")
    counts = put(b, zeros, groups, filled(b, 1, INT32, (size,)), "add")
    inverse = put(b, zeros, order, groups)
    if not t.integer("sorted", 1):
        by_first = t.op("argsort", order_reversed(b, firsts), count=size)
        firsts, counts = take(b, firsts, by_first), take(b, counts, by_first)
        inverse = take(b, put(b, zeros, by_first, positions(b, size)), inverse)
    return [
        _cut(b, gather_along(t, x, firsts, axis), count, axis),
        _cut(b, b.cast(firsts, INT64), count),
        b.cast(inverse, INT64),
        _cut(b, b.cast(counts, INT64), count),
    ]


def _sorted_groups(b: Builder, x: Value) -> tuple[Value, Value]:
    """The rising order of a matrix's columns, and for each the number of lesser distinct ones."""
    digits, size = x.shape
    keys = with_nan_lowest(b, order_reversed(b, b.cast(x, UINT8) if x.dtype == BOOL else x))

    def sort_by_digit(b: Builder, turn: Value, order: Value) -> list[Value]:
        """Stably, and by the last row first."""
        digit = row(b, keys, b.op("sub", digits - 1, turn))
        return [take(b, order, b.op("argsort", take(b, digit, order), count=size))]

    (order,) = for_loop(b, digits, [positions(b, size)], sort_by_digit)
    ordered = take(b, b.transpose(keys, (1, 0)), order)
    agree = b.op("equal", sliced(b, ordered, 0, 1, size - 1), sliced(b, ordered, 0, 0, size - 1))
    is_new = b.op("logical_not", b.reshape(b.op("reduce_all", agree, axis=1), [size - 1]))
    steps = b.op("pad", b.cast(is_new, INT32), 0, padding=((1, 0),))
    return order, b.op("cumsum", steps, axis=0)


@onnx_op(
    "NonMaxSuppression",
    "boxes scores max_output_boxes_per_class? iou_threshold? score_threshold?",
    note="A box whose score is NaN or minus infinity is never selected.",
)
def non_max_suppression(
    t: Translation,
    boxes: Value,
    scores: Value,
    most: Value | None,
    iou_threshold: Value | None,
    score_threshold: Value | None,
) -> Value | Sized:
    b = t.builder
    check_rank("the scores", scores.type, 3)
    check_elements("the scores", scores.dtype, FLOATS)
    batches, classes, count = scores.shape
    if boxes.shape != (batches, count, 4):
        raise GraphError(f"the scores {scores.type} do not go with the boxes {boxes.type}")
    room = int(min(known_number(t, most, "max_output_boxes_per_class"), count)) if most else 0
    if room <= 0 or not scores.type.size:
        return filled(b, 0, INT64, (0, 3))
    most_overlap = b.cast(single(t, iou_threshold or constant(0), "iou_threshold"), FLOAT32)
    least_score = b.cast(single(t, score_threshold or constant(OUT), "score_threshold"), FLOAT32)
    corners = _corners(t, b.cast(boxes, FLOAT32))
    lists = b.reshape(b.cast(scores, FLOAT32), (batches * classes, 1, count))
    lists = t.op("select", t.op("greater", lists, least_score), lists, OUT)
    numbers = positions(b, count)

    def rescore(b: Builder, scores: Value, overlaps: Value, kept: Value) -> Value:
        is_near, is_kept = b.op("greater", overlaps, most_overlap), b.op("equal", numbers, kept)
        return b.op("select", b.op("logical_or", is_near, is_kept), OUT, scores)

    def one_class(b: Builder, turn: Value, total: Value, found: Value) -> list[Value]:
        batch = b.op("intdiv", turn, classes)
        class_ = b.op("sub", turn, b.op("mul", batch, classes))
        kept = suppress(b, row(b, corners, batch), row(b, lists, turn), rescore, room, room)
        labels = (b.op("tile", b.reshape(x, (1, 1)), multiples=(room, 1)) for x in (batch, class_))
        triples = b.op("concat", *labels, b.reshape(kept.indices, (room, 1)), axis=1)
        # What lies past the count is overwritten by the next class, or cut off.
        corner = b.op("mul", total, constant([1, 0], INT32))
        return [
            b.op("add", total, kept.count),
            b.op("dynamic_update_slice", found, triples, corner),
        ]

    turns = batches * classes
    nothing = [constant(0, INT32), filled(b, 0, INT32, (turns * room, 3))]
    total, found = for_loop(b, turns, nothing, one_class)
    return _cut(b, b.cast(found, INT64), total)


def _corners(t: Translation, boxes: Value) -> Value:
    """[batches, 4, boxes]: the two low sides, then the two high ones."""
    b = t.builder
    first, second = (sliced(b, b.transpose(boxes, (0, 2, 1)), 1, start, 2) for start in (0, 2))
    if t.integer("center_point_box", 0):
        half = t.op("mul", second, 0.5)
        return t.op("concat", t.op("sub", first, half), t.op("add", first, half), axis=1)
    return t.op("concat", t.op("minimum", first, second), t.op("maximum", first, second), axis=1)
