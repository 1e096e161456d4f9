import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import nnkiln
from nnkiln.comparison.differences import Tally
from support import engines
from support.onnx_text import parsed
from support.outside import shared
from support.spoiling import photos, scrambled, spoiled, with_values
from support.tflite_models import Operator, Tensor, const, model


def compare(*sides, **options):
    return nnkiln.compare(*sides, **{"target": "reference", **options})


def sample_model(name):
    return nnkiln.load(shared(f"models/{name}.tflite"))


def worst(found):
    return found.layers[found.ranking[0]]


def floats(*shape, name=""):
    return Tensor("float32", shape, name=name)


def dense_network(gains=1.0, compensated=True, is_fused=True, dead=0):
    """Three layers. The first one's channels are multiplied by `gains`."""
    rng = np.random.default_rng(1)
    x, operators = floats(1, 8, name="x"), []
    for index in range(3):
        weights, bias = rng.normal(size=(8, 8)), rng.normal(size=8)
        if index == 0:
            weights[:dead], bias[:dead] = 0, 1
            weights, bias = (weights.T * gains).T, bias * gains
        if index == 1 and compensated:
            weights = weights / gains
        operands, x = [x, const(weights, "float32"), const(bias, "float32")], floats(1, 8)
        options = {"fused_activation_function": "RELU" if is_fused else "NONE"}
        operators.append(Operator("FULLY_CONNECTED", operands, [x], "FullyConnected", options))
        if not is_fused:
            operators.append(Operator("RELU", [x], [x := floats(1, 8)]))
    return model(operators)


def unary(op):
    return model([Operator(op, [floats(1, 4, name="x")], [floats(1, 4, name="y")])])


def test_the_figures_are_those_of_litert_s_outputs():
    paths = [shared(f"models/mlperf_resnet_{kind}.tflite") for kind in ("f32", "int8")]
    samples = photos(32, 255).round()
    exact = np.array([engines.litert(paths[0].read_bytes(), [x[None]])[0] for x in samples])
    stored = [[(x[None] - 128).astype(np.int8)] for x in samples]
    rough = (np.array([engines.litert(paths[1].read_bytes(), x)[0] for x in stored]) + 128.0) / 256
    truth = [int(exact[0].argmax()), int(exact[1].argmax()), int(exact[2].argmin())]
    found = compare(*paths, samples, truth=truth)
    difference = found.outputs[0].difference
    error = np.linalg.norm(rough - exact) / np.linalg.norm(exact)
    assert difference.error == pytest.approx(error, rel=1e-3)
    assert difference.snr_db == pytest.approx(-20 * np.log10(error), abs=0.01)
    assert difference.largest == pytest.approx(np.abs(rough - exact).max(), rel=1e-3)
    assert found.a.accuracy == 2 / 3
    assert found.b.accuracy == np.mean(rough.argmax(-1).ravel() == truth)
    assert all(layer.accumulated for layer in found.layers)
    assert found.layers[4].inputs == (1, 3)


@pytest.mark.parametrize(
    ("index", "kind", "advice"),
    [
        (0, "coarse", "--calibration percentile"),
        (11, "coarse", "--keep 11"),
        (5, "clipping", "--calibration minmax"),
        (6, "weights", "its weights lose more than its output's scale does: use --keep 6"),
    ],
)
def test_a_spoiled_layer_ranks_first_and_its_readers_are_not_blamed(index, kind, advice):
    rough = scrambled(spoiled(sample_model("mlperf_resnet_int8"), index, kind))
    found = compare(sample_model("mlperf_resnet_f32"), rough, photos(32, 255)[:1])
    assert worst(found).node == index
    assert advice in worst(found).remedy
    assert (worst(found).clipped > 0.1) == (kind == "clipping")
    readers = [x for x in found.layers if worst(found).index in x.inputs]
    assert max(x.own.error for x in readers) < 0.05 < min(x.accumulated.error for x in readers)


def test_the_first_difference_of_two_quantised_models_is_the_spoiled_layer():
    good = sample_model("mlperf_kws_int8")
    sample = np.load(shared("models/inputs/mlperf_kws_sample_int8.npy")).reshape(1, 49, 10, 1)
    found = compare(good, scrambled(spoiled(good, 3, "weights")), [sample])
    assert found.ranking == (found.first_difference,)
    assert worst(found).node == 3


def test_two_roundings_differ_where_the_two_engines_do():
    path = shared("models/mlperf_ad_int8.tflite")
    x = np.random.default_rng(0).integers(-128, 128, (1, 640), np.int8)
    (first,), (second,) = (run(path.read_bytes(), [x]) for run in (engines.litert, engines.micro))
    found = compare(path, path, [x], rounding=("litert", "micro"), tolerance=0)
    assert found.outputs[0].difference.differing == np.mean(first != second) > 0
    assert found.is_within is False


@pytest.mark.parametrize("extension", ["circle", "tosa", "vgf", "kmodel"])
def test_a_converted_model_matches_inside(extension, tmp_path):
    source, path = sample_model("tflm_hello_world_int8"), tmp_path / f"converted.{extension}"
    source.save(path, rounding="litert" if extension == "circle" else "micro")
    for sides in ((source, path), (path, source)):
        found = compare(*sides, rounding="micro", tolerance=0)
        assert (found.is_within, found.is_random, found.first_difference) == (True, True, None)
        assert sum(bool(x.accumulated) for x in found.layers) >= 4


def test_layouts_and_open_sizes_follow_the_other_model(tmp_path):
    weights = ",".join(map(str, np.random.default_rng(0).normal(size=12).round(2)))
    text = f"""g (float[1,3,H,W] x) => (float[1,4,H,W] y) <float[4,3,1,1] w = {{{weights}}}> {{
        c = Conv(x, w)
        y = Tanh(c)
    }}"""
    source = nnkiln.load(parsed(text).SerializeToString())
    source.save(tmp_path / "last.tflite", shapes={"x": (1, 3, 4, 4)}, layout="nhwc")
    for shapes in (None, {"x": (1, 3, 4, 4)}):
        found = compare(source, tmp_path / "last.tflite", shapes=shapes, tolerance=1e-6)
        assert found.is_within
        assert max(x.accumulated.error for x in found.layers) < 1e-6
        assert "axes reordered" in found.notes[0]
    with pytest.raises(nnkiln.OptionError, match="leaves the sizes of input 'x' open"):
        compare(source, source)


def test_an_activation_matches_whether_it_is_fused_or_not():
    found = compare(dense_network(), dense_network(is_fused=False))
    matched = [x.operator for x in found.layers if x.accumulated]
    assert (matched, found.ranking) == (["INPUT", "RELU", "RELU", "RELU"], ())
    found = compare(dense_network(is_fused=False), dense_network())
    assert all(x.accumulated.error == 0 for x in found.layers)


def test_channel_factors_are_undone_only_if_the_next_layer_undoes_them():
    gains = np.linspace(1, 6, 8)
    found = compare(dense_network(), dense_network(gains))
    assert [x.rescaled for x in found.layers] == [False, True, False, False]
    assert max(max(x.own.error, x.accumulated.error) for x in found.layers) < 1e-5
    found = compare(dense_network(), dense_network(gains, compensated=False))
    assert [found.layers[i].node for i in found.ranking] == [0]


def test_a_channel_without_weights_has_the_factor_of_its_bias():
    found = compare(dense_network(dead=5), dense_network(np.linspace(6, 1, 8), dead=5))
    assert max(x.own.error for x in found.layers) < 1e-5


def test_a_transposed_output_of_the_right_shape_is_a_difference():
    def network(*order):
        return model([Operator("TRANSPOSE", [floats(3, 3), const(order, "int32")], [floats(3, 3)])])

    found = compare(network(0, 1), network(1, 0), tolerance=0.5)
    assert (found.is_within, worst(found).operator) == (False, "TRANSPOSE")


def test_a_wrong_scale_shows_among_channel_factors():
    equalised = nnkiln.load(dense_network(np.linspace(1, 6, 8)))
    for index, node in enumerate(equalised.graph.nodes):
        doubled = {x: replace(x, data=2 * x.data) for x in node.inputs[1:]}
        found = compare(dense_network(), with_values(equalised, doubled))
        assert [x.node for x in found.layers if x.own.error > 1e-5] == [index]


def test_inputs_and_outputs_in_another_order_are_paired():
    def network(step, prefix):
        x, y = floats(1, 4, name="x"), floats(1, 4, name="y")
        low, high = floats(1, 4, name=f"{prefix}0"), floats(1, 4, name=f"{prefix}1")
        operators = [Operator("SUB", [x, y], [low], "Sub"), Operator("MAXIMUM", [x, y], [high])]
        return model(operators, [x, y][::step], [low, high][::step])

    found = compare(network(1, "a"), network(-1, "b"), tolerance=0)
    assert [(y.name, y.counterpart) for y in found.outputs] == [("b1", "a1"), ("b0", "a0")]
    assert (found.is_within, found.ranking) == (True, ())


def test_state_carries_over_unless_it_is_reset():
    path = shared("models/tflm_mnist_lstm_f32.tflite")
    stream = [np.random.default_rng(0).random((1, 28, 28), np.float32)] * 2
    rough = shared("models/tflm_mnist_lstm_int8.tflite")
    once, reset, carried = (
        compare(path, rough, samples, reset=is_reset)
        for samples, is_reset in ((stream[:1], False), (stream, True), (stream, False))
    )
    assert reset.layers[1].own.error == pytest.approx(once.layers[1].own.error)
    assert carried.layers[1].own.error != pytest.approx(once.layers[1].own.error)
    assert "state carries over" in carried.notes[-1]


def test_nan_counts_only_where_the_sides_disagree():
    x = np.array([[-1, 4, 9, -2]], np.float32)
    assert compare(unary("SQRT"), unary("SQRT"), [x], tolerance=0).is_within
    found = compare(unary("ABS"), unary("SQRT"), [x], tolerance=1e9)
    assert (found.outputs[0].difference.non_finite, found.is_within) == (2, False)
    assert "NaN" in worst(found).remedy
    json.dumps(found.as_dict(), allow_nan=False)


def test_a_tally_survives_huge_values_and_unequal_lengths():
    tally = Tally()
    tally.add(np.array([3e200, 4e200]), np.array([3e200, 3e200, 7]))
    assert (tally.difference().error, tally.non_finite) == (pytest.approx(0.2), 1)


def test_the_outputs_are_the_same_whether_layers_are_shown_or_not():
    sides = dense_network(), dense_network(np.linspace(1, 6, 8))
    shown, plain = (
        compare(*sides, target=("native", "reference"), layers=each) for each in (True, False)
    )
    assert (shown.outputs, plain.layers) == (plain.outputs, ())


def test_memory_does_not_grow_with_the_samples():
    data = model([Operator("ABS", [floats(1, 4096)], [floats(1, 4096)])])

    def peak(count):
        tracemalloc.start()
        compare(data, data, (np.full((1, 4096), i, np.float32) for i in range(count)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(100) < 1.2 * peak(10)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (dense_network, {}, "inputs do not match: 'x' has no counterpart of its size"),
        (
            lambda: model([Operator("MAXIMUM", [floats(1, 4), floats(1, 4)], [floats(1, 4)])]),
            {},
            "one has 1 and the other 2",
        ),
        (
            lambda: model([Operator("CAST", [Tensor("int8", (1, 4))], [floats(1, 4)])]),
            {},
            "integers without a scale",
        ),
        (None, {"tolerance": float("nan")}, "tolerance must be"),
        (None, {"rounding": ("micro",)}, "one for each model"),
        (None, {"target": "gpu"}, "target must be one of"),
        (None, {"shapes": {"z": (1, 4)}}, "an input of neither"),
        (None, {"truth": [0]}, "need the samples"),
        (None, {"samples": [np.ones((1, 4), np.float32)], "truth": [4]}, "go up to 4"),
    ],
)
def test_a_mistake_is_named(other, options, message):
    with pytest.raises(nnkiln.Error, match=message):
        compare(unary("ABS"), other() if other else unary("ABS"), **options)


def test_an_input_in_the_wrong_range_comes_first_with_its_remedy():
    real, small = (shared(f"models/mlperf_resnet_{kind}.tflite") for kind in ("f32", "int8"))
    pixels_to_one = np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    layers = nnkiln.compare(real, small, pixels_to_one).layers
    worst = max((layer for layer in layers if layer.own), key=lambda layer: layer.own.error)
    assert worst.operator == "INPUT"
    assert "--range" in worst.remedy
