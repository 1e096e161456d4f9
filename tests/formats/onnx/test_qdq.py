"""Whole quantised models give ONNX Runtime's values, and are left with no product of floats."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import nnkiln
from nnkiln import api
from support.onnx_models import in_evaluator, in_runtime, model, ours
from support.targets import TARGETS

PRODUCTS = ("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d", "matmul")


def reals(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def node(op, inputs, outputs, **attrs):
    return helper.make_node(op, inputs.split(), outputs.split(), outputs, **attrs)


def optimized(built):
    return api.graph_at(nnkiln.load(built.SerializeToString()), "optimized")


def product_types(graph):
    return [each.inputs[0].dtype.kind for each in graph.walk() if each.op in PRODUCTS]


def assert_close(built, inputs, share, engine=in_runtime):
    (expected,) = engine(built, inputs)
    assert np.ptp(expected) > 0
    for target in TARGETS:
        (y,) = ours(built, inputs, target)
        np.testing.assert_allclose(y, expected, 0, share * np.ptp(expected), strict=True)


def convolutional():
    nodes = [
        node("Conv", "x w1 b1", "c1", pads=[1] * 4),
        node("Relu", "c1", "r1"),
        node("MaxPool", "r1", "p1", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p1 w2", "c2", pads=[1] * 4, group=8),
        node("Add", "p1 c2", "sum"),
        node("Sigmoid", "sum", "gate"),
        node("Mul", "sum gate", "gated"),
        node("Concat", "gated p1", "joined", axis=1),
        node("AveragePool", "joined", "p2", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "p2", "p3"),
        node("Flatten", "p3", "flat"),
        node("Gemm", "flat w3 b3", "y", transB=1),
    ]
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (10, 16), "b3": (10,)}
    return nodes, shapes, (2, 3, 8, 8)


def attention():
    nodes = [
        node("MatMul", "x w1", "q"),
        node("MatMul", "x w2", "k"),
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q kt", "y"),
    ]
    return nodes, {"w1": (12, 8), "w2": (12, 8)}, (2, 5, 12)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, shape):
        self.feeds = ({"x": reals(*shape, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.feeds, None)


def quantized(family, folder, static=True, **options):
    """The weights have 7 bits, because ONNX Runtime's sums of pairs saturate on some processors."""
    nodes, shapes, shape = family()
    stored = {name: reals(*each, seed=i) / 3 for i, (name, each) in enumerate(shapes.items())}
    inputs, paths = {"x": reals(*shape)}, (folder / "float.onnx", folder / "small.onnx")
    onnx.save(model(nodes, inputs, ["y"], stored, opset=21), paths[0])
    if static:
        quantization.quantize_static(*paths, Samples(shape), reduce_range=True, **options)
    else:
        quantization.quantize_dynamic(*paths, reduce_range=True, **options)
    return onnx.load(paths[1]), inputs


@pytest.mark.parametrize("family", [convolutional, attention])
@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True},
        {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
        {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
    ],
    ids=["qdq_int8", "qdq_uint8", "qoperator"],
)
def test_a_static_model_has_floats_only_at_its_ends(family, options, tmp_path):
    built, inputs = quantized(family, tmp_path, **options)
    assert_close(built, inputs, 0.02)
    graph = optimized(built)
    assert len(product_types(graph)) >= 3
    floats = [each.op for each in graph.nodes if each.output.dtype.kind == "f"]
    assert [op for op in floats if op not in ("transpose", "reshape")] == [
        "divide",
        "clamp",
        "cast",
        "mul",
    ]


@pytest.mark.parametrize(
    "options", [{"activation_type": QuantType.QUInt16}, {"weight_type": QuantType.QInt4}]
)
def test_other_widths_multiply_integers(options, tmp_path):
    built, inputs = quantized(attention, tmp_path, **options)
    assert_close(built, inputs, 0.01)
    assert len(kinds := product_types(optimized(built))) == 3
    assert "f" not in kinds


@pytest.mark.parametrize(("family", "of_floats"), [(convolutional, 0), (attention, 1)])
def test_a_dynamic_model_multiplies_bytes(family, of_floats, tmp_path):
    built, inputs = quantized(family, tmp_path, static=False, weight_type=QuantType.QUInt8)
    assert_close(built, inputs, 0.005)
    assert sorted(product_types(optimized(built))) == ["f"] * of_floats + ["u"] * (3 - of_floats)


def group(between, shape, filters, axis, quantizes=True, **more):
    """`between` makes "real" of the dequantised "a" and "w"."""
    count = filters[axis]
    stored = {
        "step": np.float32(0.03),
        "zero": np.int8(-7),
        "taps": (reals(*filters) * 30).astype(np.int8),
        "steps": np.linspace(0.01, 0.02, count, dtype=np.float32),
        "zeros": np.zeros(count, np.int8),
        "last_step": np.float32(0.0513),
        **more,
    }
    nodes = [
        node("QuantizeLinear", "x step zero", "q"),
        node("DequantizeLinear", "q step zero", "a"),
        node("DequantizeLinear", "taps steps zeros", "w", axis=axis),
        *between,
        node("QuantizeLinear", "real last_step zero", "last"),
        node("DequantizeLinear", "last last_step zero", "y"),
    ]
    inputs = {"x": reals(*shape, seed=1)}
    return model(nodes, inputs, ["y" if quantizes else "real"], stored), inputs


LIMITS = {"low": np.float32(-1), "high": np.float32(2)}
GROUPS = {
    "clip": (
        [node("Conv", "a w bias", "c"), node("Clip", "c low high", "real")],
        *((1, 3, 5, 5), (4, 3, 2, 2), 0, {"bias": reals(4), **LIMITS}),
    ),
    "relu": (
        [node("Gemm", "a w bias", "c", alpha=0.5, beta=2.0), node("Relu", "c", "real")],
        *((5, 6), (6, 4), 1, {"bias": reals(5, 1)}),
    ),
    "transposed_weights": (
        [node("Transpose", "w", "t"), node("MatMul", "a t", "real")],
        *((2, 5, 6), (4, 6), 0, {}),
    ),
    "conv_transpose": (
        [node("ConvTranspose", "a w bias", "real", strides=[2, 2], pads=[1, 0, 0, 1])],
        *((1, 3, 4, 4), (3, 5, 3, 3), 1, {"bias": reals(5)}),
    ),
    "grouped_conv_transpose": (
        [node("ConvTranspose", "a w", "real", strides=[2], dilations=[2], group=2)],
        *((1, 4, 6), (4, 3, 3), 1, {}),
    ),
    "resize": (
        [node("Conv", "a w", "c"), helper.make_node("Resize", ["c", "", "by"], ["real"])],
        *((1, 3, 5, 5), (4, 3, 2, 2), 0, {"by": np.float32([1, 1, 2, 2])}),
    ),
}


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize("quantizes", [True, False])
def test_a_group_multiplies_integers(name, quantizes):
    *layout, more = GROUPS[name]
    built, inputs = group(*layout, quantizes, **more)
    assert_close(built, inputs, 0.02 if quantizes else 1e-6)
    graph = optimized(built)
    assert product_types(graph) == ["i"]
    assert sum(each.op == "rescale" for each in graph.nodes) == quantizes


@pytest.mark.parametrize("name", ["clip", "conv_transpose"])
def test_a_group_of_16_bits_with_a_far_zero_point(name):
    *layout, more = GROUPS[name]
    wide = {"zero": np.uint16(40000), "step": np.float32(1e-4), "last_step": np.float32(1e-3)}
    assert_close(*group(*layout, **more, **wide), 1e-3)


def test_scales_along_the_summed_axis_stay_with_floats():
    built, inputs = group([node("MatMul", "a w", "real")], (5, 6), (6, 6), 0, quantizes=False)
    assert_close(built, inputs, 1e-6, in_evaluator)
    assert product_types(optimized(built)) == ["f"]


def test_a_channel_shuffle_stays_channels_last_and_in_bytes():
    between = [
        node("Conv", "a w", "c"),
        node("QuantizeLinear", "c last_step zero", "cq"),
        node("DequantizeLinear", "cq last_step zero", "cd"),
        node("Concat", "cd a", "joined", axis=1),
        node("Reshape", "joined apart", "halves"),
        node("Transpose", "halves", "mixed", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "mixed whole", "shuffled"),
        node("QuantizeLinear", "shuffled step zero", "sq"),
        node("DequantizeLinear", "sq step zero", "sd"),
        node("Split", "sd", "left right", axis=1, num_outputs=2),
        node("Conv", "right w", "real"),
    ]
    shapes = {"apart": np.array([1, 2, 4, 5, 3]), "whole": np.array([1, 8, 5, 3])}
    built, inputs = group(between, (1, 4, 5, 3), (4, 4, 1, 1), 0, **shapes)
    assert_close(built, inputs, 0.01)
    graph = optimized(built)
    assert product_types(graph) == ["i", "i"]
    orders = [each.attrs["perms"] for each in graph.nodes if each.op == "transpose"]
    assert orders == [(0, 2, 3, 1), (0, 1, 2, 4, 3), (0, 3, 1, 2)]
