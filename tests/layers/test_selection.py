"""Corner cases of sorting, searching and suppression."""

import numpy as np
import pytest

import nnkiln
from support import engines
from support.layer_cases.selection import detection_operator
from support.targets import TARGETS
from support.tflite_models import Operator, Tensor, const, model

APART = np.float32([[0, 0, 1, 1], [0, 2, 1, 3], [0, 4, 1, 5]])
each_target = pytest.mark.parametrize("target", TARGETS)


def top_k(length, k):
    operands = [Tensor("float32", (length,)), k]
    return model([Operator("TOPK_V2", operands, [Tensor("float32"), Tensor("int32")], "TopKV2")])


def suppression(count, size, sigma=None):
    operands = [Tensor("float32", (count, 4)), Tensor("float32", (count,)), size]
    operands += [const(0.5, "float32"), const(0, "float32"), sigma or const(0, "float32")]
    results = [Tensor("int32"), Tensor("float32"), Tensor("int32")]
    return model([Operator("NON_MAX_SUPPRESSION_V5", operands, results)])


def detector(anchors=((0.5, 0.5, 1, 1),), **options):
    operands = Tensor("float32", (1, 1, 4)), Tensor("float32", (1, 1, 2)), const(anchors, "float32")
    return detection_operator(*operands, **options)


@each_target
def test_top_k_of_special_floats(target):
    x = np.float32([-0.0, np.nan, -np.inf, 0.0, np.inf, -1e-45, 1e-45, -0.0])
    values, indices = nnkiln.compile(top_k(8, const(8, "int32")), target=target)(x)
    assert indices.tolist() == [4, 6, 0, 3, 7, 5, 2, 1]
    assert values.tobytes() == x[indices].tobytes()


@each_target
def test_k_at_run_time(target):
    run, x = nnkiln.compile(top_k(3, Tensor("int32")), target=target), np.float32([1, 3, 2])
    for k in (2, 0, 3):
        assert run(x, np.array(k, "int32"))[1].tolist() == [1, 2, 0][:k]
    with pytest.raises(nnkiln.Error, match="k is 4"):
        run(x, np.array(4, "int32"))


@each_target
def test_where_gives_a_new_length_at_each_call(target):
    data = model([Operator("WHERE", [Tensor("float32", (2, 2))], [Tensor("int64")])])
    run = nnkiln.compile(data, target=target)
    for x in np.float32([[[1, 2], [3, 4]], [[0, -0.0], [0, 0]], [[0, np.nan], [-1, 0]]]):
        engines.assert_same(run(x), [np.argwhere(x)])


@each_target
def test_unique_keeps_the_first_of_two_zeros(target):
    results = [Tensor("float32"), Tensor("int32")]
    data = model([Operator("UNIQUE", [Tensor("float32", (4,))], results, "Unique")])
    values, indices = nnkiln.compile(data, target=target)(np.float32([5, -0.0, 0.0, 5]))
    assert values.tobytes() == np.float32([5, -0.0]).tobytes()
    assert indices.tolist() == [0, 1, 1, 0]


@each_target
def test_suppression_takes_the_first_of_equal_scores(target):
    run = nnkiln.compile(suppression(3, Tensor("int32")), target=target)
    for size, expected in [(2, [0, 1]), (5, [0, 1, 2, 0, 0])]:
        indices, _, count = run(APART, np.ones(3, "float32"), np.array(size, "int32"))
        assert (indices.tolist(), count) == (expected, min(size, 3))


@each_target
def test_suppression_of_a_box_without_area_and_of_no_number(target):
    boxes = APART.copy()
    boxes[1, 2] = 0
    data = suppression(3, const(5, "int32"))
    for scores in ([0.9, 0.8, 0.7], [np.nan, 0, 0.7], [-1, -1, -1]):
        engines.assert_matches_engine(data, [boxes, np.float32(scores)], target)


@each_target
def test_a_negative_sigma(target):
    run = nnkiln.compile(suppression(3, const(2, "int32"), Tensor("float32")), target=target)
    with pytest.raises(nnkiln.ExecutionError, match="sigma must not be negative"):
        run(APART, np.ones(3, "float32"), np.array(-1, "float32"))


@each_target
def test_detection_orders_equal_classes_and_zeroes_the_rest(target):
    data = model([detector(num_classes=2, max_detections=2, max_classes_per_detection=3)])
    run = nnkiln.compile(data, target=target)
    boxes, classes, scores, count = run(np.zeros((1, 1, 4), "f4"), np.full((1, 1, 2), 0.5, "f4"))
    assert boxes.tolist() == [[[0, 0, 1, 1]] * 2 + [[0, 0, 0, 0]] * 4]
    assert classes.tolist() == [[0, 1, 0, 0, 0, 0]]
    assert (scores.tolist(), count.tolist()) == ([[0.5, 0.5, 0, 0, 0, 0]], [1])


@each_target
def test_detection_with_an_anchor_of_negative_size(target):
    run = nnkiln.compile(model([detector([[0, 0, -1, 1]])]), target=target)
    with pytest.raises(nnkiln.ExecutionError, match="anchor has a negative"):
        run(np.zeros((1, 1, 4), "f4"), np.ones((1, 1, 2), "f4"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_classes": 5}, "num_classes is 5, but the predictions have 2 columns"),
        ({"nms_iou_threshold": 0.0}, "nms_iou_threshold is 0"),
        ({"max_detections": -1}, "max_detections is -1"),
        ({"max_detections": 2**30}, r"1073741824,4\], which has over 2,147,483,647 elements"),
        ({"y_scale": None}, "y_scale is missing"),
        ({"y_scale": "ten"}, "not a flexbuffer map of numbers"),
    ],
)
def test_a_wrong_detection_option_is_named(options, words):
    with pytest.raises(nnkiln.Error, match=words):
        nnkiln.compile(model([detector(**options)]), target="reference")


def test_an_fft_length_that_is_no_power_of_two():
    operands = [Tensor("float32", (4, 6)), const([4, 6], "int32")]
    with pytest.raises(nnkiln.GraphError, match="powers of two"):
        nnkiln.compile(model([Operator("RFFT2D", operands, [Tensor("complex64")])]))
