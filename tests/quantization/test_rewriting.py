"""Scales that are shared, what stays float, the interface, and the real models."""

import numpy as np
import pytest

import nnkiln
from support import engines
from support.float_layers import (
    IMAGE,
    PLAIN,
    SAME,
    conv,
    file_of,
    ints,
    layer,
    real,
    samples_for,
    weights,
)
from support.outside import shared
from support.tflite_models import Operator, Signature, Subgraph, const, model


def quantize(data, samples=None, **options):
    samples = samples_for(data) if samples is None else samples
    return nnkiln.quantize(data, samples, **PLAIN | {"io": "float"} | options)


def ops(quantized):
    return [node.op for node in quantized.graph.nodes]


def first(quantized, op):
    return next(node for node in quantized.graph.nodes if node.op == op)


def assert_near_float(quantized, data, share=0.03, inputs=None):
    """Both files run in LiteRT. `quantized` has float inputs and outputs."""
    inputs = inputs or samples_for(data)[0]
    results = engines.litert(file_of(quantized), inputs)
    for got, expected in zip(results, engines.litert(data, inputs), strict=True):
        np.testing.assert_allclose(got, expected, atol=share * np.abs(expected).max())


def chain(*steps):
    operators = [steps[0](real(name="x"))]
    for step in steps[1:]:
        operators.append(step(operators[-1].outputs[0]))
    return model(operators)


def three_convolutions():
    return chain(
        lambda x: conv(x, "stem"),
        lambda x: layer("RELU", [x], None, [real(name="stem/relu")]),
        lambda x: conv(x, "block/first", 1),
        lambda x: layer("REVERSE_V2", [x, ints([1])], None, [real(name="turned")]),
        lambda x: conv(x, "block/second", 2),
    )


def test_weights_and_bias_follow_the_specification():
    operator = conv(real())
    data = model([operator])
    samples = samples_for(data)
    x, filters, bias = first(quantize(data, samples), "CONV_2D").inputs
    low, high = np.min(samples), np.max(samples)
    assert x.type.quantization.scales == pytest.approx([(high - low) / 255])
    assert x.type.quantization.zero_points == (round(-128 - 255 * low / (high - low)),)
    scales = np.array(filters.type.quantization.scales)
    assert (filters.dtype, bias.dtype, scales.shape) == (np.int8, np.int32, (8,))
    assert filters.data.min() >= -127
    assert not any(filters.type.quantization.zero_points)
    error = filters.data * scales[:, None, None, None] - operator.inputs[1].data
    assert np.all(np.abs(error).mean((1, 2, 3)) < scales / 2)
    assert bias.type.quantization.scales == pytest.approx(scales * x.type.quantization.scales[0])


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("size", [0, 1e-12, 1e-7])
def test_a_large_bias_survives_tiny_weights(scheme, size):
    filters = const(weights(8, 1, 1, 8).data * size, "float32")
    bias = const(np.linspace(-50, 50, 8), "float32")
    data = model([layer("CONV_2D", [real(), filters, bias], "Conv2D", **SAME)])
    assert_near_float(quantize(data, scheme=scheme), data, 0.005)


@pytest.mark.parametrize(
    ("factor", "has_other_reader", "requantized"), [(1.1, True, 0), (100, True, 1), (100, False, 0)]
)
def test_a_concatenation_does_not_spoil_other_readers(factor, has_other_reader, requantized):
    x = real()
    scaled = layer("MUL", [x, const(factor, "float32")], "Mul")
    small = layer("ABS", [x])
    joined = layer("CONCATENATION", [*small.outputs, *scaled.outputs], "Concatenation", axis=3)
    operators = [scaled, small, joined, *[layer("TANH", small.outputs)] * has_other_reader]
    data = model(operators, outputs=[each.outputs[0] for each in operators[2:]])
    quantized = quantize(data)
    assert ops(quantized).count("QUANTIZE") == 1 + requantized
    assert_near_float(quantized, data, 0.04)


@pytest.mark.parametrize(("other", "requantized"), [("LOGISTIC", 0), ("TANH", 2), ("ABS", 1)])
def test_fixed_scales_survive_a_concatenation(other, requantized):
    x = real()
    parts = [layer("LOGISTIC", [x]), layer(other, [x])]
    joined = layer("CONCATENATION", [each.outputs[0] for each in parts], "Concatenation", axis=1)
    data = model([*parts, joined])
    quantized = quantize(data)
    assert ops(quantized).count("QUANTIZE") == 1 + requantized
    assert_near_float(quantized, data)


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_a_tiny_difference_of_large_tensors_has_a_scale_that_the_kernel_takes(scheme):
    data = model([layer("SUB", [real(), real()], "Sub")])
    x = samples_for(data)[0][0]
    quantized = quantize(data, [(x, x + np.float32(1e-6))], scheme=scheme)
    np.testing.assert_allclose(engines.litert(file_of(quantized), [x, x])[0], 0, atol=5 / 255)


@pytest.mark.parametrize("keep", [(), "PADV2", "MAX_POOL_2D"])
def test_padding_with_the_least_float_does_not_widen_a_range(keep):
    edges, least = ints([[0, 0], [2, 1], [2, 1], [0, 0]]), const(-np.inf, "float32")
    window = {"padding": "VALID", "stride_h": 2, "stride_w": 2, "filter_height": 3}
    data = chain(
        lambda x: layer("PADV2", [x, edges, least]),
        lambda x: layer("MAX_POOL_2D", [x], "Pool2D", filter_width=3, **window),
        lambda x: layer("ABS", [x]),
    )
    quantized = quantize(data, keep=keep)
    assert (first(quantized, "MAX_POOL_2D").output.dtype == np.int8) == (not keep)
    assert_near_float(quantized, data, 0.01)


def test_a_mask_of_huge_numbers_stays_float():
    mask = const([0, -1e9] * 4, "float32")
    data = chain(
        lambda x: layer("ADD", [x, mask], "Add"),
        lambda x: layer("SOFTMAX", [x], "Softmax", beta=1.0),
        conv,
    )
    quantized = quantize(data)
    assert ops(quantized) == ["ADD", "SOFTMAX", "QUANTIZE", "CONV_2D", "DEQUANTIZE"]
    assert quantized.notes[1] == "SOFTMAX (node 1) stays float: its values are infinite or huge"
    assert_near_float(quantized, data)


def test_what_has_no_kernel_stays_float_and_is_reported():
    data = chain(
        lambda x: layer("ABS", [x]),
        lambda x: layer("SIN", [x]),
        lambda x: layer("REVERSE_V2", [x, ints([1])]),
        lambda x: layer("COS", [x]),
        conv,
    )
    quantized = quantize(data)
    assert ops(quantized)[1:-1] == [
        "ABS",
        "DEQUANTIZE",
        "SIN",
        "REVERSE_V2",
        "COS",
        "QUANTIZE",
        "CONV_2D",
    ]
    assert "SIN (node 1) stays float: it has no int8 kernel" in quantized.notes
    assert_near_float(quantized, data)


@pytest.mark.parametrize("op", ["NEG", "SQUARE", "DIV"])
def test_what_a_product_can_do_becomes_one(op):
    data = model([layer(op, [real(), *[const(0.3, "float32")] * (op == "DIV")])])
    quantized = quantize(data)
    assert ops(quantized) == ["QUANTIZE", "MUL", "DEQUANTIZE"]
    assert_near_float(quantized, data)


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (2, "int8 float32 int8 int8"),
        (["0"], "float32 int8 int8 int8"),
        ("stem", "float32 int8 int8 int8"),
        ([1], "float32 int8 int8 int8"),
        (["block/*"], "int8 float32 float32 float32"),
        ("conv_2d", "float32 float32 float32 float32"),
        (["block/*=int16"], "int8 int16 int16 int16"),
        ({"CONV_2D": "int16", 4: "float"}, "int16 int16 int8 float32"),
    ],
)
def test_keep(keep, expected):
    data = three_convolutions()
    quantized = quantize(data, keep=keep)
    layers = [node for node in quantized.graph.nodes if "QUANTIZE" not in node.op]
    assert [node.output.dtype.name for node in layers] == expected.split()
    assert "named in keep" in quantized.notes[0]
    assert_near_float(quantized, data)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ("block/frist", "did you mean 'block/first'"),
        (9, "numbered from 0 to 4"),
        ("zzz", "the operators are CONV_2D, RELU, REVERSE_V2"),
        ("2=int4", "must be one of 'float', 'int16'"),
        ([1.5], "numbers and names"),
    ],
)
def test_keep_explains_what_matches_nothing(keep, message):
    with pytest.raises(nnkiln.OptionError, match=message):
        quantize(three_convolutions(), keep=keep)


def test_keep_speaks_of_an_onnx_model_in_its_own_terms():
    path = shared("models/onnx_zoo_mnist_f32.onnx")
    relu = [node for node in nnkiln.load(path).graph.nodes if node.op == "onnx.Relu"][1]
    for keep in (relu.origin.index, relu.output.name):
        quantized = quantize(path, keep=["Conv=int16", keep])
        convolutions = [node for node in quantized.graph.nodes if node.op == "CONV_2D"]
        assert [node.output.dtype.name for node in convolutions] == ["int16", "float32"]


def test_the_transposed_convolution_of_mediapipe_becomes_the_builtin():
    operands, result = [real(), weights(4, 2, 2, 8), weights(4)], real((1, 8, 12, 4))
    options = np.array([1, 2, 2], "<i4").tobytes()
    custom = {"custom_code": "Convolution2DTransposeBias", "custom_options": options}
    data = model([Operator("CUSTOM", operands, [result], **custom)])
    quantized = quantize(data)
    assert ops(quantized) == ["QUANTIZE", "TRANSPOSE_CONV", "DEQUANTIZE"]
    inputs = samples_for(data)[0]
    expected = nnkiln.compile(data, target="reference")(*inputs)
    engines.assert_same(expected, engines.litert(file_of(quantized), inputs), 0.02)


@pytest.mark.parametrize("keep", [(), "CONV_2D", "CONV_2D=int16"])
def test_the_interface_is_integer_and_keeps_its_names(keep):
    quantized = nnkiln.load(file_of(quantize(three_convolutions(), keep=keep, io="integer")))
    described = [(x.name, x.dtype.name, x.shape) for x in (*quantized.inputs, *quantized.outputs)]
    assert described == [("x", "int8", IMAGE), ("block/second", "int8", IMAGE)]


def test_signatures_are_quantised_one_by_one():
    one, two = conv(real()), conv(real(), seed=1)
    signatures = {
        key: Signature({"in": each.inputs[0]}, {"out": each.outputs[0]}, index)
        for index, (key, each) in enumerate({"one": one, "two": two}.items())
    }
    data = model([one], subgraphs=[Subgraph([two])], signatures=signatures)
    half = quantize(data, signature="two", io="integer")
    assert half.notes[0].startswith("signature 'one' stays float")
    whole = quantize(file_of(half), samples_for(data), signature="one", io="integer")
    assert whole.notes == ()
    for key in signatures:
        entry = nnkiln.load(file_of(whole)).for_signature(key)
        assert [(x.name, x.dtype) for x in entry.inputs] == [("in", np.int8)]


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
def test_a_quantised_model_is_refused(scheme):
    data = three_convolutions()
    with pytest.raises(nnkiln.UnsupportedError, match="quantised already"):
        quantize(file_of(quantize(data)), samples_for(data), scheme=scheme)


@pytest.mark.parametrize("size", [1e6, 1e-7])
def test_weights_that_float16_cannot_hold_stay_as_they_are(size):
    data = model([layer("MUL", [real(), const(weights(8).data * size, "float32")], "Mul")])
    quantized = nnkiln.quantize(data, scheme="float16")
    assert "outside the range of float16" in quantized.notes[0]
    assert_near_float(quantized, data, 1e-6)


@pytest.mark.parametrize(
    ("name", "note"), [("dtln_while_f32", "WHILE"), ("tflm_mnist_lstm_f32", "UNIDIRECTIONAL")]
)
def test_control_flow_and_state_stay_float(name, note):
    data = shared(f"models/{name}.tflite").read_bytes()
    samples = samples_for(data, low=0, high=1)
    quantized = quantize(data, samples)
    assert quantized.notes[0].startswith(note)
    assert_near_float(quantized, data, 0.1, samples[0])


@pytest.mark.parametrize("name", ["mlperf_kws_hybrid.tflite", "onnx_zoo_mnist_f32.onnx"])
def test_real_models_give_the_bits_of_both_engines(name, tmp_path):
    source = nnkiln.load(shared(f"models/{name}"))
    quantized = quantize(source, samples_for(shared(f"models/{name}")), io="integer")
    assert quantized.module.metadata == source.module.metadata
    assert [x.name for x in quantized.outputs] == [x.name for x in source.outputs]
    inputs = engines.random_inputs(np.random.default_rng(0), quantized)
    for rounding in engines.ENGINES:
        engines.assert_matches_engine(file_of(quantized), inputs, "reference", rounding)
    for suffix in ("circle", "tosa"):
        quantized.save(path := tmp_path / f"model.{suffix}")
        got = nnkiln.compile(path, target="reference")(*inputs)
        engines.assert_same(got, engines.litert(file_of(quantized), inputs))
