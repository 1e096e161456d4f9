"""The quantised operators one at a time, against ONNX Runtime and ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import nnkiln
from support.onnx_models import (
    Stored,
    agrees,
    in_evaluator,
    in_runtime,
    matches,
    model,
    one_node,
    ours,
)
from support.targets import TARGETS

MICROSOFT = {"domain": "com.microsoft"}


def steps(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def weights(*shape):
    """Of 7 bits, because ONNX Runtime's sums of pairs saturate on some processors."""
    return steps(np.int8, *shape, seed=1) // 2


def reals(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def scales(*shape):
    return np.abs(reals(*shape, seed=2)) / 50 + np.float32(0.01)


def scaling(scale, zero, dtype=np.uint8, kind=Stored):
    return kind(np.asarray(scale, np.float32)), kind(np.asarray(zero, dtype))


def within_a_step(op, *operands, **options):
    built, inputs = one_node(op, *operands, **MICROSOFT, **options)
    (expected,) = in_runtime(built, inputs)
    first, *others = (ours(built, inputs, target)[0] for target in TARGETS)
    assert (first.dtype, first.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 2
    error = np.abs(first.astype(int) - expected)
    assert error.max() <= 1
    assert error.mean() < 0.05
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_ties_go_to_even_and_huge_values_saturate(dtype):
    x = np.array([-1e9, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, 1e9], np.float32)
    built, inputs = one_node("QuantizeLinear", x, *scaling(0.5, 7, dtype))
    for target in TARGETS:
        wanted = [np.iinfo(dtype).min, 5, 5, 7, 7, 9, 9, np.iinfo(dtype).max]
        assert ours(built, inputs, target)[0].tolist() == wanted


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (np.int8, (), {}),
        (np.uint8, (3,), {"axis": -3}),
        (np.int16, (7,), {}),
        (ml_dtypes.int4, (3, 3, 2), {"block_size": 3}),
        (ml_dtypes.uint4, (3, 7, 1), {"axis": 2, "block_size": 16}),
    ],
)
def test_quantize_and_dequantize(dtype, shape, options):
    stored = {"scale": scales(*shape) * 10, "zero": steps(dtype, *shape)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", *stored], ["q"], **options),
        helper.make_node("DequantizeLinear", ["q", *stored], ["y"], **options),
    ]
    inputs = {"x": reals(3, 7, 2)}
    matches(model(nodes, inputs, ["y"], stored), inputs, in_evaluator, tolerance=0)


@pytest.mark.parametrize("x", [reals(5, 9), np.abs(reals(7)), -np.abs(reals(7)), reals(4) * 0])
def test_dynamic_quantize_linear(x):
    agrees("DynamicQuantizeLinear", x, outputs=3, tolerance=0)


@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((2, 5, 9, 8), (7, 5, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 4, 7, 7), (8, 1, 3, 3), {"group": 4, "auto_pad": "SAME_UPPER"}),
        ((1, 4, 11), (6, 2, 3), {"group": 2, "dilations": [2], "pads": [2, 1]}),
        ((1, 2, 3, 4, 4), (3, 2, 2, 2, 2), {"pads": [1] * 6}),
    ],
)
@pytest.mark.parametrize("kind", [Stored, np.asarray])
def test_qlinear_conv(shape, filters, options, kind):
    count = filters[0]
    x = steps(np.uint8, *shape), *scaling(0.02, 121, kind=kind)
    w = Stored(weights(*filters)), *scaling(scales(count), np.zeros(count), np.int8, kind)
    bias = Stored(steps(np.int16, count).astype(np.int32) // 8)
    agrees("QLinearConv", *x, *w, *scaling(0.1, 99, kind=kind), bias, **options)


def test_conv_integer_with_a_zero_point_for_each_filter():
    operands = steps(np.uint8, 1, 3, 5, 5), steps(np.uint8, 4, 3, 2, 2, seed=1)
    zeros = np.uint8(200), steps(np.uint8, 4)
    agrees("ConvInteger", *operands, *zeros, pads=[1, 1, 0, 1], engine=in_evaluator)


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 5, 9), (9, 4)), ((2, 1, 3, 9), (3, 9, 4)), ((9,), (2, 9, 4)), ((3, 9), (9,))],
)
def test_matrix_products(left, right):
    a, b = steps(np.uint8, *left), Stored(weights(*right))
    agrees("MatMulInteger", a, b, np.uint8(77), Stored(np.int8(-3)))
    agrees("QLinearMatMul", a, *scaling(0.02, 77), b, *scaling(0.01, 0, np.int8), *scaling(0.05, 9))


@pytest.mark.parametrize("kind", [Stored, np.asarray])
def test_sums_of_pairs_do_not_saturate(kind):
    """microsoft/onnxruntime#14642"""
    column = kind(np.full((2, 1), 127, np.int8))
    built, inputs = one_node("MatMulInteger", np.full((1, 2), 255, np.uint8), column)
    for target in TARGETS:
        assert ours(built, inputs, target)[0].tolist() == [[64770]]


@pytest.mark.parametrize("scale", [0.25, 1e-3, 3e4])
def test_requantising_is_exact_at_ties_and_far_beyond_the_range(scale):
    a, b = steps(np.int8, 64, 2), np.array([[1, 0, 127], [0, 3, -127]], np.int8)
    ones = scaling(1, 0, np.int8)
    operands = a, *scaling(scale, 0, np.int8), Stored(b), *ones, *scaling(1, -5, np.int8)
    sums = (a.astype(int) @ b).astype(np.float32)
    expected = np.clip(np.rint(sums * np.float32(scale)) - 5, -128, 127)
    for target in TARGETS:
        np.testing.assert_array_equal(
            ours(*one_node("QLinearMatMul", *operands), target)[0], expected
        )


def test_products_with_a_float_result():
    b, of_b = Stored(weights(9, 4)), scaling(scales(4), [1, 0, -2, 3], np.int8)
    agrees("DynamicQuantizeMatMul", reals(2, 3, 9), b, *of_b, Stored(reals(4)), **MICROSOFT)
    a = steps(np.uint8, 3, 9)
    agrees(
        "MatMulIntegerToFloat", a, b, np.float32(0.1), of_b[0], np.uint8(5), of_b[1], **MICROSOFT
    )


@pytest.mark.parametrize(("bias", "result"), [((4,), scaling(0.04, 100)), ((3, 4), ())])
def test_qgemm(bias, result):
    a = steps(np.uint8, 9, 3), *scaling(0.02, 130)
    b = Stored(weights(4, 9)), *scaling(scales(4), np.zeros(4), np.int8)
    c = Stored(steps(np.int8, *bias).astype(np.int32) * 9)
    agrees("QGemm", *a, *b, c, *result, alpha=0.5, transA=1, transB=1, **MICROSOFT)


@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_qlinear_arithmetic(op):
    a, b = steps(np.int8, 40, 1), steps(np.int8, 1, 33, seed=1)
    of_a, of_b = scaling(0.0213, -9, np.int8), scaling(0.0347, 4, np.int8)
    within_a_step(op, a, *of_a, b, *of_b, *scaling(0.0611, 3, np.int8))


@pytest.mark.parametrize(
    ("op", "scale", "options"),
    [
        ("QLinearSigmoid", 1 / 256, {}),
        ("QLinearLeakyRelu", 0.0171, {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", 0.0071, {"channels_last": 1}),
        ("QLinearAveragePool", 0.0171, {"kernel_shape": [2, 2], "strides": [2, 2]}),
        (
            "QLinearAveragePool",
            0.0171,
            {"kernel_shape": [3, 3], "pads": [1] * 4, "channels_last": 1},
        ),
    ],
)
def test_qlinear_functions_and_pools(op, scale, options):
    x = steps(np.uint8, 2, 5, 6, 8)
    within_a_step(op, x, *scaling(0.0313, 120), *scaling(scale, 11), **options)


@pytest.mark.parametrize("opset", [11, 13])
def test_qlinear_softmax_follows_its_own_opset(opset):
    names, x = ["x", "xs", "xz", "ys", "yz"], steps(np.uint8, 2, 3, 4)
    stored = dict(
        zip(
            names[1:],
            (*scaling(0.02, 0, kind=np.asarray), *scaling(1 / 256, 0, kind=np.asarray)),
            strict=True,
        )
    )
    node = helper.make_node("QLinearSoftmax", names, ["y"], axis=1, opset=opset, **MICROSOFT)
    powers = np.exp(x * 0.02)
    expected = 256 * powers / powers.sum(1 if opset == 13 else (1, 2), keepdims=True)
    for target in TARGETS:
        (y,) = ours(model([node], {"x": x}, ["y"], stored), {"x": x}, target)
        np.testing.assert_allclose(y, expected, atol=0.501)


def test_qlinear_concat_and_where():
    a = steps(np.uint8, 8, 32), *scaling(0.03, 100)
    b = steps(np.uint8, 8, 32, seed=1), *scaling(0.02, 7)
    agrees("QLinearConcat", *a[1:], *a, *b, axis=-1, **MICROSOFT)
    agrees("QLinearWhere", reals(8, 32) > 0, *a, *b, *scaling(0.04, 60), **MICROSOFT)


@pytest.mark.parametrize(
    ("op", "operands", "words"),
    [
        ("QuantizeLinear", (reals(2, 3), Stored(scales(4))), "needs .3. scales"),
        ("DequantizeLinear", (steps(np.int8, 3), *scaling(1, 0)), "zero point is uint8"),
        ("MatMulInteger", (steps(np.int8, 2, 3), steps(np.int8, 4, 2)), "cannot be multiplied"),
        ("MatMulInteger", (reals(2, 3), reals(3, 2)), "integers of at most 16 bits"),
        (
            "ConvInteger",
            (steps(np.int8, 1, 2, 3), weights(2, 2, 1), None, weights(3)),
            "2 channels cannot have",
        ),
    ],
)
def test_a_broken_rule_is_named(op, operands, words):
    built, inputs = one_node(op, *operands)
    built.graph.output[0].type.tensor_type.elem_type = TensorProto.INT32
    with pytest.raises(nnkiln.Error, match=words):
        ours(built, inputs)


@pytest.mark.filterwarnings("error")
def test_scales_whose_product_overflows_saturate():
    a, b = np.uint8([[1, 2]]), np.int8([[3, -3], [4, -4]])
    operands = (a, *scaling(1e30, 0), b, *scaling(1e30, 0, np.int8), *scaling(1.0, 9))
    (y,) = ours(*one_node("QLinearMatMul", *operands), "native")
    np.testing.assert_array_equal(y, [[255, 0]])
