"""Calibration, and the steps that are tried after it."""

import numpy as np
import pytest

import nnkiln
from nnkiln.datasets import Sample, open_samples
from nnkiln.quantization import STEPS
from nnkiln.quantization.preparing import float_layers
from nnkiln.quantization.rewriting import with_entry_graph
from nnkiln.quantization.tuning import equalization, filters, refitting
from nnkiln.quantization.tuning.histograms import Histogram
from nnkiln.quantization.tuning.judging import Judge
from nnkiln.quantization.tuning.observing import Probe, survey
from support.float_layers import PLAIN, SAME, conv, file_of, ints, layer, real, samples_for, weights
from support.tflite_models import Tensor, const, model, one_operator

WIDTH = 32
UNEVEN = np.geomspace(0.01, 1, 8)
UNUSED_FIRST = np.float32(np.arange(WIDTH) > 0)


def dense(x, matrix, name="", activation="NONE"):
    operands = [x, const(matrix, "float32"), None]
    result = real((np.prod(x.shape[:-1]), len(matrix)), name)
    return layer(
        "FULLY_CONNECTED",
        operands,
        "FullyConnected",
        [result],
        fused_activation_function=activation,
    )


def rows(count, seed, width=WIDTH):
    return np.random.default_rng(seed).normal(size=(count, 1, width)).astype(np.float32)


def only(*steps):
    return {"calibration": "minmax", "skip": [step for step in STEPS if step not in steps]}


def decibels(data, quantized, inputs):
    exact, run = nnkiln.compile(data, target="reference"), nnkiln.compile(quantized)
    expected, got = np.array([exact(x) for x in inputs]), np.array([run(x) for x in inputs])
    return 10 * np.log10(np.sum(expected**2) / np.sum((got - expected) ** 2))


def gain_of(step, data, make_inputs, **options):
    """In dB over plain min-max, on inputs that calibration has not seen."""
    samples, others = make_inputs(100, 0), make_inputs(40, 1)
    plain, tuned = (
        decibels(data, nnkiln.quantize(data, samples, io="float", **options, **each), others)
        for each in (PLAIN, only(step))
    )
    return tuned - plain


def with_one_large_weight():
    """It meets an input that is always 0, and leaves the others only a few steps."""
    matrix = np.random.default_rng(0).normal(size=(16, WIDTH))
    matrix[:, 0] = 200
    return model([dense(real((1, WIDTH)), matrix)])


def uneven_pair(batch=1):
    rng, sizes = np.random.default_rng(0), np.geomspace(0.02, 1, WIDTH)
    first = dense(
        real((batch, WIDTH)), rng.normal(size=(WIDTH, WIDTH)) * sizes[:, None], "a", "RELU"
    )
    return model([first, dense(first.outputs[0], rng.normal(size=(8, WIDTH)) / sizes, "b")])


def test_bias_correction_removes_the_mean_error_of_the_weights():
    def inputs(count, seed):
        return (5 + rows(count, seed) / 4) * UNUSED_FIRST

    assert gain_of("bias", with_one_large_weight(), inputs) > 10


def test_rounding_hides_errors_where_the_inputs_do_not_vary():
    def inputs(count, seed):
        return rows(count, seed, 3) @ rows(3, 9)[:, 0] * UNUSED_FIRST

    assert gain_of("rounding", with_one_large_weight(), inputs) > 3


def test_equalisation_helps_narrow_channels():
    assert gain_of("equalize", uneven_pair(), rows) > 4


@pytest.mark.parametrize("op", ["LOGISTIC", "TANH"])
def test_a_saturating_reader_narrows_its_input(op):
    first = dense(
        real((1, WIDTH)),
        8 * rows(WIDTH, 5)[:, 0] * np.eye(WIDTH) + 30 * np.diag(np.arange(WIDTH) == 0),
    )
    data = model([first, layer(op, first.outputs, results=[real((1, WIDTH))])])

    def inputs(count, seed):
        return np.rint(rows(count, seed) * 30).clip(-127, 127) / 30

    assert gain_of("readers", data, inputs, keep=[0]) > 6


def test_a_softmax_drops_only_logits_far_below_every_winner():
    data = model([layer("SOFTMAX", [real((1, WIDTH))], "Softmax", [real((1, WIDTH))], beta=0.5)])
    samples = rows(20, 0) - 300 * (np.arange(WIDTH) > 9).astype(np.float32)
    (tensor,) = nnkiln.quantize(data, samples, **only("readers")).inputs
    lowest = (-128 - tensor.zero_point) * tensor.scale
    share = WIDTH * np.exp(0.5 * (lowest - samples.max(axis=2).min()))
    assert 1 / 600 < share < 1 / 450


def test_trials_tell_the_truth_and_only_gains_are_kept():
    data, samples, trials = uneven_pair(64), rows(6400, 0).reshape(100, 64, WIDTH), []
    quantized = nnkiln.quantize(data, samples, io="float", on_trial=trials.append)
    assert {x.step for x in trials} >= {"minmax", "percentile", "bias", "rounding", "equalize"}
    assert {x.samples for x in trials} == {100}
    best = -np.inf
    for trial in trials:
        assert trial.kept == (trial.decibels >= best + 0.1)
        best = trial.decibels if trial.kept else best
    assert decibels(data, quantized, samples) == pytest.approx(best, abs=0.01)
    assert file_of(nnkiln.quantize(data, samples, io="float")) == file_of(quantized)


def test_a_fixed_method_and_skipped_steps_are_not_tried():
    trials = []
    nnkiln.quantize(
        uneven_pair(), rows(9, 0), calibration="mse", skip="equalize", on_trial=trials.append
    )
    assert {trial.step for trial in trials} == {"mse", "bias", "rounding"}
    with pytest.raises(nnkiln.OptionError, match=r"skip must be one of 'bias'.*not 'all'"):
        nnkiln.quantize(uneven_pair(), rows(9, 0), skip=["all"])


def test_a_layer_that_stays_float_keeps_its_weights():
    data = uneven_pair()
    quantized = nnkiln.quantize(data, rows(30, 0), keep=["b"])
    before, after = (
        [n for n in m.graph.nodes if n.op == "FULLY_CONNECTED"][1]
        for m in (nnkiln.load(data), quantized)
    )
    np.testing.assert_array_equal(after.inputs[1].data, before.inputs[1].data)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_each_method_sets_the_range_that_it_names(method):
    values = np.random.default_rng(0).laplace(size=(40, 1, 8192)).astype(np.float32)
    data = model([layer("ABS", [real((1, 8192))], results=[real((1, 8192))])])
    (tensor,) = nnkiln.quantize(data, values, calibration=method, skip=STEPS).inputs
    low, high = (np.array([-128, 127]) - tensor.zero_point) * tensor.scale

    def error(low, high):
        step = (high - low) / 255
        return np.mean((np.rint(values.clip(low, high) / step) * step - values) ** 2)

    if method == "mse":
        assert error(low, high) < 1.03 * min(error(-end, end) for end in np.linspace(6, 15, 19))
    else:
        expected = np.percentile(values, [0, 100] if method == "minmax" else [0.01, 99.99])
        np.testing.assert_allclose([low, high], expected, atol=tensor.scale)


@pytest.mark.parametrize("choose", [Histogram.percentile, Histogram.least_squares])
def test_a_histogram_of_zeros_or_of_nothing_gives_no_range(choose):
    histogram = Histogram(0, 0)
    histogram.add(np.zeros(5))
    histogram.add(np.zeros((0, 3)))
    assert choose(histogram, 8) == (0, 0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_sample_that_is_not_finite_is_named(value, tmp_path):
    for index, sample in enumerate(rows(3, 0)):
        np.save(tmp_path / f"row{index}.npy", np.where(index == 1, value, sample))
    with pytest.raises(nnkiln.InputError, match=r"row1\.npy.*(NaN|infinit)"):
        nnkiln.quantize(uneven_pair(), tmp_path)


def test_a_tensor_that_is_not_finite_is_named_with_its_sample(tmp_path):
    data = model([layer("LOG", [real((1, 4))], results=[real((1, 4), "logarithm")])])
    np.save(tmp_path / "a.npy", np.float32([1, 2, 3, 4]))
    np.save(tmp_path / "b.npy", np.float32([1, 2, 0, 4]))
    notes = nnkiln.quantize(data, tmp_path).notes
    assert "b.npy makes the tensor 'logarithm' infinite" in notes
    np.save(tmp_path / "c.npy", np.float32([1, -2, 3, 4]))
    with pytest.raises(nnkiln.InputError, match=r"c\.npy makes the tensor 'logarithm' NaN"):
        nnkiln.quantize(data, tmp_path)


def uneven_conv(x, name, activation="NONE", seed=0):
    made = conv(x, name, seed, fused_activation_function=activation)
    made.inputs[1].data *= np.float32(UNEVEN[:, None, None, None])
    made.inputs[2].data *= np.float32(UNEVEN)
    return made


def depthwise(x, multiplier=1, **options):
    operands = [x, weights(1, 3, 2, 8 * multiplier, axis=3), weights(8 * multiplier)]
    result = real((*x.shape[:3], 8 * multiplier))
    return layer(
        "DEPTHWISE_CONV_2D",
        operands,
        "DepthwiseConv2D",
        [result],
        **SAME | options,
        depth_multiplier=multiplier,
    )


def chains():
    """Layers, and the names of the tensors that may get gains."""
    for activation, scaled in (("RELU6", {"a"}), ("RELU_N1_TO_1", set())):
        a = uneven_conv(real(), "a", activation)
        yield [a, depthwise(a.outputs[0], 2)], scaled
    a = uneven_conv(real(), "a")
    x = a.outputs[0]
    b = uneven_conv(x, "b", seed=1)
    total = layer("ADD", [x, b.outputs[0]], "Add", [real(name="sum")])
    yield [a, b, total, conv(total.outputs[0])], {"a", "b", "sum"}
    for between in (
        layer("MUL", [x, x], "Mul"),
        layer("ADD", [x, real()], "Add"),
        layer("TANH", [x]),
        layer("REVERSE_V2", [x, ints([3])]),
    ):
        other = conv(x, seed=2)
        joined = layer("ADD", [other.outputs[0], between.outputs[0]], "Add")
        yield [a, between, other, joined], set()
    mean = layer("MEAN", [x, ints([1, 2])], "Reducer", [real((1, 8), "mean")])
    yield [a, mean, dense(mean.outputs[0], rows(4, 0, 8)[:, 0])], {"a", "mean"}


@pytest.mark.parametrize(("operators", "scaled"), list(chains()))
def test_equalisation_changes_no_float_result(operators, scaled):
    data = model(operators)
    layers = float_layers(nnkiln.load(data))
    graph, samples = layers.graph, samples_for(data, 4)
    probe = Probe(layers, [node.output for node in graph.nodes], layers.inputs)
    extents = survey(probe, open_samples(samples, layers.inputs), []).extents
    gains = equalization.channel_gains(
        graph, extents, list(filter(filters.is_filter, graph.nodes)), 100
    )
    assert {tensor.name for tensor in gains} == scaled
    after = with_entry_graph(layers, equalization.equalized(graph, gains))
    runs = [nnkiln.compile(each, target="reference") for each in (layers, after)]
    for sample in samples:
        np.testing.assert_allclose(*(run(*sample) for run in runs), atol=1e-4)


@pytest.mark.parametrize(
    "operator",
    [
        conv(real(), dilation_w_factor=2),
        depthwise(real(), 2, stride_h=2, dilation_w_factor=3),
        depthwise(real(), padding="VALID", stride_w=2),
        dense(real((3, 2, 8)), rows(5, 0, 8)[:, 0]),
    ],
)
def test_patches_times_matrices_are_the_layer(operator):
    data = model([operator])
    (node,), ((x,),) = nnkiln.load(data).graph.nodes, samples_for(data, 1)
    patches = filters.patches(node, x, 1000, np.random.default_rng(0))
    got = patches @ filters.matrices(node).transpose(0, 2, 1) + filters.biases(node)[:, None]
    expected = nnkiln.compile(data, target="reference")(x)
    np.testing.assert_allclose(got.transpose(1, 0, 2).ravel(), expected.ravel(), atol=1e-4)


@pytest.mark.parametrize("depth", [1, 40, 1201])
def test_rounded_weights_lie_on_the_grid_of_their_largest(depth):
    matrix = rows(6, 0, depth)[:, 0] * np.float32([[0], [1e-3], [1], [1], [1], [50]])
    (node,) = nnkiln.load(model([dense(real((1, depth)), matrix)])).graph.nodes
    inputs = rows(200, 1, 4)[:, 0] @ rows(4, 2, depth)[:, 0]
    moments = refitting.Moments(node)
    moments.add(inputs[None])
    (rounded,) = refitting.compensated(matrix[None], moments)
    steps = np.abs(matrix[1:]).max(axis=1, keepdims=True) / 127
    integers = rounded[1:] / steps
    assert not rounded[0].any()
    np.testing.assert_allclose(integers, np.rint(integers), atol=1e-3)
    np.testing.assert_allclose(np.abs(integers).max(axis=1), 127, atol=1e-3)
    errors = [
        np.sum((inputs @ (x - matrix[1:] / steps).T) ** 2)
        for x in (integers, np.rint(matrix[1:] / steps))
    ]
    assert errors[0] <= errors[1] / 2 + 1e-4


def test_both_parts_of_a_complex_output_are_judged():
    cast = nnkiln.load(one_operator("CAST", [real((2,))], Tensor("complex64", (2,))))
    judge = Judge(cast.inputs, [[np.complex64([3 + 4j, 0])]])
    found = judge.decibels(cast, [Sample("first", (np.float32([3, 0]),))])
    assert found == pytest.approx(10 * np.log10(5**2 / 4**2))
