import itertools
import json

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from nnkiln.demo import MODEL
from nnkiln.targets.native import profiling

BRIEFLY = ("--seconds", "0.01")
WEIGHTS = numpy_helper.from_array(np.eye(8, dtype=np.float32) / 2, "w")
# One row times the weights, with a product and an addition for each of those.
OPERATIONS_OF_A_PRODUCT = 2 * 8 * 8


def row(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 8))


def scalar(name, dtype):
    return helper.make_tensor_value_info(name, dtype, ())


def save(folder, nodes, inputs, output=None):
    graph = helper.make_graph(nodes, "main", inputs, [output or row("y")], [WEIGHTS])
    (folder / "m.onnx").write_bytes(helper.make_model(graph).SerializeToString())


def save_loop(folder, turns):
    nodes = [
        helper.make_node("MatMul", ["a", "w"], ["b"]),
        helper.make_node("Identity", ["go"], ["on"]),
    ]
    carried = [scalar("i", TensorProto.INT64), scalar("go", TensorProto.BOOL), row("a")]
    body = helper.make_graph(nodes, "body", carried, [scalar("on", TensorProto.BOOL), row("b")])
    loop = helper.make_node("Loop", ["n", "", "x"], ["y"], body=body)
    save(folder, [loop], [scalar("n", TensorProto.INT64), row("x")])
    np.save(folder / "n.npy", np.array(turns))
    np.save(folder / "x.npy", np.ones((1, 8), np.float32))
    return "m.onnx", "--input", "n.npy", "--input", "x.npy"


def profiled(cli, *words):
    (report,) = cli("bench", *words, "--profile", "--json", *BRIEFLY).json()
    return report["profile"]


def products(profile):
    return [kernel for kernel in profile["kernels"] if kernel["weights"]]


def spans(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_each_layer_has_its_operations_and_the_trace_follows_the_kernels(cli, tmp_path):
    profile = profiled(cli, MODEL, "--trace", "t.json")
    work = {kernel["layers"][0]["node"]: kernel["operations"] for kernel in products(profile)}
    # Outputs times taps. The average is a depthwise convolution of ones.
    taps = {0: 64 * 16 * 9, 1: 64 * 32 * 9 * 16, 2: 16 * 32 * 4, 4: 10 * 512}
    assert work == {node: 2 * count for node, count in taps.items()}
    assert sum(kernel["share"] for kernel in profile["kernels"]) == pytest.approx(1)
    for kernel in filter(lambda kernel: kernel["seconds"], products(profile)):
        peak = profile["peak_operations_per_second"]["int32"]
        assert kernel["share_of_peak"] == pytest.approx(
            kernel["operations"] / kernel["seconds"] / peak
        )
    events = spans(tmp_path / "t.json")
    assert [e["args"]["kind"] for e in events] == [k["kind"] for k in profile["kernels"]]
    for first, second in itertools.pairwise(events):
        assert second["ts"] == pytest.approx(first["ts"] + first["dur"])


def test_the_table_names_every_layer_of_a_fused_kernel(cli, tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["a"]), helper.make_node("Tanh", ["a"], ["y"])]
    save(tmp_path, nodes, [row("x")])
    text = cli("bench", "m.onnx", "--profile", *BRIEFLY).out
    assert "0 MatMul, 1 Tanh" in text
    assert "Peak of one core" in text


@pytest.mark.parametrize("turns", [0, 7])
def test_the_turns_of_a_loop_add_up(cli, tmp_path, turns):
    (kernel,) = products(profiled(cli, *save_loop(tmp_path, turns), "--trace", "t.json"))
    assert (kernel["executions"], kernel["operations"]) == (turns, turns * OPERATIONS_OF_A_PRODUCT)
    assert sum(bool(event["args"]["weights"]) for event in spans(tmp_path / "t.json")) == turns


def test_a_long_trace_is_cut_short_and_said_to_be(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(profiling, "MOST_EVENTS", 20)
    outcome = cli("bench", *save_loop(tmp_path, 50), "--trace", "t.json", "--json", *BRIEFLY)
    assert "the trace holds only the first" in outcome.err
    assert 0 < len(spans(tmp_path / "t.json")) < 20
    assert products(json.loads(outcome.out)[0]["profile"])[0]["executions"] == 50


def test_the_kernels_after_a_shape_that_depends_on_data_are_there(cli, tmp_path):
    nodes = [
        helper.make_node("Expand", ["x", "shape"], ["rows"]),
        helper.make_node("MatMul", ["rows", "w"], ["y"]),
    ]
    shape = helper.make_tensor_value_info("shape", TensorProto.INT64, (2,))
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, (None, 8))
    save(tmp_path, nodes, [row("x"), shape], y)
    np.save(tmp_path / "x.npy", np.ones((1, 8), np.float32))
    np.save(tmp_path / "shape.npy", np.array([3, 8]))
    (kernel,) = products(profiled(cli, "m.onnx", "--input", "x.npy", "--input", "shape.npy"))
    assert kernel["operations"] == 3 * OPERATIONS_OF_A_PRODUCT


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--profile", "--compare"], "--compare does not go with"),
        (["--profile", "--target", "reference"], "--profile applies only to"),
        (["--trace", "absent/t.json"], "absent"),
    ],
)
def test_refusals(cli, words, reason):
    assert reason in cli("bench", MODEL, *words, *BRIEFLY).refusal()
