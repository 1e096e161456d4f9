"""The last step of SSD detectors: decode boxes against anchors, and keep the best of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32, limits
from nnkiln.layers.common.axes import check_shape
from nnkiln.layers.common.flexible_options import read_numbers
from nnkiln.layers.common.rows import fitted, positions, take, take_along_rows
from nnkiln.layers.searching.suppression import OUT, Kept, suppress
from nnkiln.layers.table import Layer, Operand, layer_op


@dataclass(frozen=True, slots=True)
class DetectionOptions:
    max_detections: int
    max_classes_per_detection: int
    detections_per_class: int
    use_regular_nms: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float


_DEFAULTS = {"detections_per_class": 100, "use_regular_nms": 0, "nms_score_threshold": 0}


@layer_op(
    "CUSTOM:TFLite_Detection_PostProcess",
    "box_encodings class_predictions anchors",
    [f"{boxes} float32|uint8 {boxes} -> float32..." for boxes in ("float32", "uint8")],
    note="Rows past the count are zero, where LiteRT leaves old data. Of a box's equal scores the "
    "lowest class comes first.",
)
def detection_postprocess(
    layer: Layer, encodings: Operand, predictions: Operand, anchors: Operand
) -> list[Value]:
    return detect(layer.builder, _read_options(layer), encodings, predictions, anchors)


def detect(
    b: Builder,
    options: DetectionOptions,
    encodings: Operand,
    predictions: Operand,
    anchors: Operand,
) -> list[Value]:
    """The boxes, their classes, their scores and their count."""
    corners = _decoded(b, encodings, anchors, options)
    box_count, columns = corners.shape[1], predictions.shape_of_rank(3)[2]
    check_shape(predictions, 1, box_count, columns)
    if columns - options.num_classes not in (0, 1):
        raise GraphError(
            f"num_classes is {options.num_classes}, but the predictions have {columns} columns, of "
            "which only one may be for the background"
        )
    stored = b.reshape(predictions.value, (box_count, columns))
    stored = sliced(b, stored, 1, columns - options.num_classes, options.num_classes)

    select = _by_class if options.use_regular_nms else _by_box
    kept, classes, scores = select(b, corners, stored, predictions, options)
    room, per_box = scores.shape
    boxes = b.reshape(take(b, b.transpose(corners, (1, 0)), kept.indices), (room, 1, 4))
    boxes = b.op("tile", boxes, multiples=(1, per_box, 1))
    present = b.op("greater", kept.count, positions(b, room))
    total = options.max_detections * options.max_classes_per_detection

    def result(x: Value) -> Value:
        mask = b.reshape(present, (room, *[1] * (len(x.shape) - 1)))
        x = b.op("select", mask, b.cast(x, FLOAT32), 0)
        if not options.use_regular_nms:
            x = fitted(b, x, 1, options.max_classes_per_detection)
        return fitted(b, b.reshape(x, (1, room * x.shape[1], *x.shape[2:])), 1, total)

    return [*map(result, (boxes, classes, scores)), b.reshape(b.cast(kept.count, FLOAT32), (1,))]


def _by_box(
    b: Builder, corners: Value, stored: Value, predictions: Operand, options: DetectionOptions
) -> tuple[Kept, Value, Value]:
    """Each box competes with its best score. Only those that are kept need their classes."""
    best = b.reshape(b.op("reduce_max", stored, axis=1), (1, stored.shape[0]))
    kept = _suppress(b, corners, _real(b, best, predictions), options)
    rows = take(b, stored, kept.indices)
    count = min(options.max_classes_per_detection, options.num_classes)
    classes = b.op("argsort", rows, count=count)
    return kept, classes, _real(b, take_along_rows(b, rows, classes), predictions)


def _by_class(
    b: Builder, corners: Value, stored: Value, predictions: Operand, options: DetectionOptions
) -> tuple[Kept, Value, Value]:
    """A box suppresses others within a class, and may be kept for several classes."""
    scores = _real(b, b.transpose(stored, (1, 0)), predictions)
    kept = _suppress(b, corners, scores, options, options.detections_per_class)
    column = (*kept.scores.shape, 1)
    return kept, b.reshape(kept.classes, column), b.reshape(kept.scores, column)


def _suppress(
    b: Builder,
    corners: Value,
    scores: Value,
    options: DetectionOptions,
    most_per_class: int | None = None,
) -> Kept:
    indices = positions(b, corners.shape[1])

    def rescore(b: Builder, scores: Value, overlaps: Value, index: Value) -> Value:
        covered = b.op("greater", overlaps, options.nms_iou_threshold)
        gone = b.op("logical_or", covered, b.op("equal", indices, index))
        return b.op("select", gone, OUT, scores)

    eligible = b.op("greater_equal", scores, options.nms_score_threshold)
    room = min(options.max_detections, scores.type.size)
    candidates = b.op("select", eligible, scores, OUT)
    return suppress(b, corners, candidates, rescore, room, room, most_per_class)


def _decoded(b: Builder, encodings: Operand, anchors: Operand, options: DetectionOptions) -> Value:
    """The corners, as [4, boxes]. Both operands hold a centre and a size for each box."""
    _, box_count, length = encodings.shape_of_rank(3)
    check_shape(encodings, 1, max(box_count, 1), max(length, 4))
    check_shape(anchors, box_count, 4)

    def halves(operand: Operand) -> list[Value]:
        rows = b.transpose(b.reshape(operand.value, operand.shape[-2:]), (1, 0))
        return [
            b.cast(_real(b, sliced(b, rows, 0, start, 2), operand), FLOAT64) for start in (0, 2)
        ]

    (offsets, growths), (centres, sizes) = halves(encodings), halves(anchors)
    offsets = b.op("divide", offsets, constant([[options.y_scale], [options.x_scale]], FLOAT64))
    growths = b.op("divide", growths, constant([[options.h_scale], [options.w_scale]], FLOAT64))
    centres = b.cast(b.op("add", b.op("mul", offsets, sizes), centres), FLOAT32)
    reaches = b.cast(b.op("mul", b.op("exp", growths), b.op("mul", sizes, 0.5)), FLOAT32)
    valid = b.op("logical_not", b.op("greater", 0, sizes))
    b.results("check", valid, message="an anchor has a negative height or width")
    return b.op("concat", b.op("sub", centres, reaches), b.op("add", centres, reaches), axis=0)


def _real(b: Builder, x: Value, tensor: Operand) -> Value:
    if not tensor.is_integer:
        return x
    return b.op("mul", b.op("sub", b.cast(x, FLOAT32), tensor.zero_point), tensor.scale)


def _read_options(layer: Layer) -> DetectionOptions:
    names = [field.name for field in fields(DetectionOptions)]
    stored = read_numbers(layer.options.get("custom_options") or b"", names)
    return checked_options(_DEFAULTS | stored)


def checked_options(given: Mapping[str, float]) -> DetectionOptions:
    values: dict[str, Any] = {}
    for field in fields(DetectionOptions):
        if field.name not in given:
            raise GraphError(f"the option {field.name} is missing")
        number = given[field.name]
        if math.isnan(number) or (field.type == "int" and abs(number) > limits(INT32)[1]):
            raise GraphError(f"the option {field.name} cannot be {number}")
        with np.errstate(over="ignore"):
            values[field.name] = int(number) if field.type == "int" else float(np.float32(number))
    counts = ["max_detections", "max_classes_per_detection", "num_classes"]
    for name in counts + ["detections_per_class"] * bool(values["use_regular_nms"]):
        if values[name] < 1:
            raise GraphError(f"{name} is {values[name]}; it must be at least 1")
    if not 0 < (threshold := values["nms_iou_threshold"]) <= 1:
        raise GraphError(f"nms_iou_threshold is {threshold:g}; it must be above 0 and at most 1")
    return DetectionOptions(**values)
