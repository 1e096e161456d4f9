"""Convolutions, pools, resizes and the other operators on images."""

import numpy as np
import onnx
import pytest

import nnkiln
from support.onnx_models import Stored, agrees, in_evaluator, one_node, ours
from support.targets import TARGETS


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def stored(values, dtype=np.float32):
    return Stored(np.array(values, dtype))


def gives(expected, op, *operands, **attrs):
    for target in TARGETS:
        (y,) = ours(*one_node(op, *operands, **attrs), target)
        np.testing.assert_allclose(y, np.array(expected, np.float32), 1e-6, strict=True)


@pytest.mark.parametrize(
    ("x", "weights", "attrs"),
    [
        ((2, 4, 9), (6, 2, 3), {"group": 2, "dilations": [2], "pads": [0, 3]}),
        ((1, 3, 8), (3, 1, 4), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2]}),
        ((1, 3, 7, 6), (6, 1, 3, 2), {"group": 3, "auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ((1, 3, 7, 6), (4, 3, 1, 1), {"pads": [2, 0, 1, 3], "opset": 7}),
        ((1, 4, 4, 5, 3), (2, 2, 2, 3, 2), {"group": 2, "auto_pad": "VALID"}),
        ((0, 3, 4, 4), (2, 3, 3, 3), {}),
    ],
)
def test_conv(x, weights, attrs):
    agrees("Conv", floats(*x), Stored(floats(*weights)), Stored(floats(weights[0])), **attrs)


def test_conv_of_float16():
    x, weights = floats(1, 2, 5, 5, dtype="f2"), floats(3, 2, 2, 2, dtype="f2")
    agrees("Conv", x, weights, engine=in_evaluator, tolerance=2e-3)


@pytest.mark.parametrize(
    ("x", "weights", "attrs"),
    [
        ((1, 2, 4, 3), (2, 3, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 2, 4, 3), (2, 3, 3, 3), {"strides": [2, 3], "output_padding": [1, 2]}),
        ((2, 2, 3, 3), (2, 1, 3, 2), {"strides": [2, 2], "output_shape": [6, 6]}),
        ((1, 4, 3, 3), (4, 3, 3, 2), {"strides": [2, 1], "group": 2, "dilations": [1, 2]}),
        ((1, 3, 5), (3, 2, 4), {"strides": [3], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 6), (2, 1, 2), {"strides": [2], "group": 2, "pads": [3, 4]}),
        ((1, 2, 2, 3, 2), (2, 2, 2, 2, 3), {"strides": [2, 1, 2]}),
    ],
)
def test_conv_transpose(x, weights, attrs):
    bias = floats(weights[1] * attrs.get("group", 1))
    agrees("ConvTranspose", floats(*x), Stored(floats(*weights)), Stored(bias), **attrs)


@pytest.mark.parametrize(
    ("x", "parameters", "attrs"),
    [((2, 3, 4, 2), (3,), {}), ((4, 3), (3,), {}), ((2, 3, 4), (3, 4), {"spatial": 0, "opset": 7})],
)
def test_batch_normalization(x, parameters, attrs):
    scale, bias, mean, variance = map(Stored, np.abs(floats(4, *parameters)))
    agrees("BatchNormalization", floats(*x), scale, bias, mean, variance, **attrs)


def test_lrn():
    agrees("LRN", floats(1, 6, 2, 3), size=3, alpha=0.5)


def test_an_even_lrn_reaches_further_up_than_down():
    x = np.array([[[1], [2], [3]]], np.float32)
    gives([[[1 / 5], [2 / 13], [3 / 9]]], "LRN", x, size=2, alpha=2.0, beta=1.0, bias=0.0)


POOLS = [
    ((1, 2, 7, 6), {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1]}),
    ((2, 2, 8, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
    ((1, 3, 9), {"kernel_shape": [3], "dilations": [2], "pads": [2, 1]}),
    ((1, 2, 4, 3, 5), {"kernel_shape": [2, 3, 2], "auto_pad": "SAME_LOWER"}),
]


@pytest.mark.parametrize(("x", "attrs"), POOLS)
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("MaxPool", {"outputs": 2}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_pools(op, options, x, attrs):
    agrees(op, floats(*x), **attrs, **options)


def test_of_equal_maxima_the_first_has_its_index_given():
    x = np.random.default_rng(0).integers(-128, -126, (2, 2, 4, 5), np.int8)
    attrs = {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "storage_order": 1, "outputs": 2}
    agrees("MaxPool", x.astype(np.float32), **attrs)
    agrees("MaxPool", x, kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 1, 0, 0])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 3, 4, 5)])
def test_global_pools(op, shape):
    agrees(op, floats(*shape), opset=13)


def test_max_unpool():
    indices = np.array([[[[0, 7]], [[13, 10]]]])
    agrees("MaxUnpool", floats(1, 2, 1, 2), indices, kernel_shape=[2, 2], strides=[2, 2])


def test_padding_at_the_end_counts_in_an_average():
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 6, 2)
    expected = np.reshape([1.2, 1.8, 2.4, 3.2, 4, 5, 6, 7, 5.6, 6.4, 4.8, 5.4], x.shape)
    attrs = {"kernel_shape": [5, 1], "auto_pad": "SAME_LOWER", "count_include_pad": 1}
    gives(expected, "AveragePool", x, opset=19, **attrs)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_ceil_mode_adds_no_window_beyond_the_input(op):
    x = np.array([[[1, 2]]], np.float32)
    gives([[[1]]], op, x, kernel_shape=[1], strides=[2], ceil_mode=1)


def test_a_same_transposed_convolution_keeps_the_size():
    x, ones = np.array([[[[2, 3], [4, 5]]]], np.float32), stored(np.ones((1, 1, 3, 3)))
    gives(np.full(x.shape, 14), "ConvTranspose", x, ones, auto_pad="SAME_UPPER")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
)
def test_resize(mode, coordinates):
    attrs = {"mode": mode, "coordinate_transformation_mode": coordinates}
    agrees("Resize", floats(1, 2, 4, 7), None, stored([1, 1, 2, 0.6]), **attrs)


@pytest.mark.parametrize(
    ("shape", "sizes", "attrs"),
    [
        ((1, 2, 3, 4), [1, 2, 6, 12], {"nearest_mode": "floor"}),
        ((1, 3, 4, 2), [1, 5, 9, 2], {"mode": "linear"}),
        ((1, 2, 3, 2, 4), [1, 2, 5, 4, 3], {"mode": "linear"}),
        ((1, 2, 9, 14), [1, 2, 4, 3], {"mode": "linear", "antialias": 1, "exclude_outside": 1}),
        ((5, 4), [7, 7], {"keep_aspect_ratio_policy": "not_larger", "nearest_mode": "ceil"}),
        ((2, 3, 5), [8], {"axes": [-1], "coordinate_transformation_mode": "pytorch_half_pixel"}),
    ],
)
def test_resize_to_sizes(shape, sizes, attrs):
    agrees("Resize", floats(*shape), None, None, stored(sizes, np.int64), **attrs)


def test_resize_fills_what_a_crop_takes_from_outside():
    roi, sizes = stored([0, 0, -0.2, 0.3, 1, 1, 0.9, 1.4]), stored([1, 2, 5, 4], np.int64)
    attrs = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    agrees("Resize", floats(1, 2, 4, 5), roi, None, sizes, mode="linear", **attrs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizes_of_old_opsets(mode):
    x = floats(1, 2, 3, 10)
    agrees("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    agrees("Resize", x, np.array([1, 1, 3, 0.7], np.float32), mode=mode, opset=10)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("padding", "corners"), [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)]
)
def test_grid_sample(mode, padding, corners):
    attrs = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    agrees("GridSample", floats(2, 3, 4, 5), 1.5 * floats(2, 3, 6, 2), **attrs)


def test_a_grid_far_outside_reads_zeros():
    grid = np.array([[[[1e30, 0], [0, -1e30], [3e9, 3e9]]]], np.float32)
    gives(np.zeros((1, 1, 1, 3)), "GridSample", floats(1, 1, 2, 2), grid)


REGIONS = np.array([[0, 0, 13, 9], [3.3, 2.1, 7.7, 4], [-4, -3, 20, 30], [5, 5, 5, 5]], np.float32)


@pytest.mark.parametrize(
    "attrs",
    [{}, {"sampling_ratio": 2}, {"sampling_ratio": 3, "mode": "max"}, {"mode": "max", "opset": 10}],
)
def test_roi_align(attrs):
    attrs = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "opset": 16} | attrs
    agrees("RoiAlign", floats(2, 3, 6, 8), REGIONS, np.array([1, 0, 1, 0]), **attrs)


def test_max_roi_pool():
    rois = np.hstack([np.array([[1], [0], [1], [0]], np.float32), REGIONS])
    agrees("MaxRoiPool", floats(2, 3, 6, 8), rois, pooled_shape=[3, 4], spatial_scale=0.5, opset=13)


def test_col2im():
    shapes = stored([4, 5], np.int64), stored([2, 3], np.int64)
    agrees("Col2Im", floats(2, 12, 8), *shapes, pads=[1, 0, 1, 2], strides=[1, 2], dilations=[2, 2])


def test_deform_conv():
    weights, bias = Stored(floats(6, 2, 2, 3)), Stored(floats(6))
    offset, mask = 2 * floats(2, 24, 5, 2), floats(2, 12, 5, 2)
    attrs = {"group": 2, "offset_group": 2, "pads": [1, 0, 0, 1], "strides": [1, 2]}
    agrees("DeformConv", floats(2, 4, 5, 5), weights, offset, bias, mask, **attrs)


IMAGE, BOX = floats(1, 2, 4, 4), np.array([[0, 0, 2, 2]], np.float32)


@pytest.mark.parametrize(
    ("cause", "op", "operands", "attrs"),
    [
        ("expects 3 input channels", "Conv", [floats(1, 3, 1, 1)], {}),
        ("cannot form 0 groups", "Conv", [floats(1, 2, 1, 1)], {"group": 0}),
        ("strides must be 2 numbers", "Conv", [floats(1, 2, 1, 1)], {"strides": [0, 1]}),
        ("pads", "Conv", [floats(1, 2, 1, 1)], {"pads": [2**20] * 4}),
        ("does not fit", "MaxPool", [], {"kernel_shape": [5, 1]}),
        ("scales must be positive", "Resize", [None, stored([1, 1, -1, 1])], {}),
        ("elements", "Resize", [None, stored([1, 1, 1e6, 1e6])], {}),
        ("none of the batch's 1 images", "RoiAlign", [BOX, np.array([2**32])], {}),
        ("too many samples", "RoiAlign", [BOX * 1e9, np.array([0])], {}),
        ("index", "MaxUnpool", [np.full(IMAGE.shape, 50)], {"kernel_shape": [2, 2]}),
    ],
)
def test_what_breaks_a_rule_is_named(cause, op, operands, attrs):
    built, inputs = one_node(op, IMAGE, *operands, **attrs)
    built.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for target in TARGETS:
        with pytest.raises(nnkiln.Error, match=cause):
            ours(built, inputs, target)
