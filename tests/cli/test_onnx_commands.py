"""run, inspect and bench on ONNX models, whose files suggest no sizes for free axes."""

import sys

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from support.onnx_models import model, with_shapes

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
WEIGHTS = np.arange(20, dtype=np.float32).reshape(4, 5)


@pytest.fixture
def write(tmp_path):
    """The model (a + b) @ WEIGHTS, with this shape for both inputs."""

    def written(shape):
        nodes = [
            helper.make_node("Add", ["a", "b"], ["sum"]),
            helper.make_node("MatMul", ["sum", "w"], ["y"]),
        ]
        built = model(nodes, {"a": X, "b": X}, ["y"], {"w": WEIGHTS})
        built = with_shapes(built, a=shape, b=shape, y=None)
        (tmp_path / "m.onnx").write_bytes(built.SerializeToString())
        np.save(tmp_path / "x.npy", X)
        return "m.onnx"

    return written


@pytest.mark.parametrize("shape", [["n", "length", 4], None])
def test_run_takes_the_sizes_of_its_files(cli, write, shape):
    assert cli("run", write(shape), "x.npy", "x.npy", "-o", "y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), 2 * X @ WEIGHTS)


def test_run_asks_how_to_lay_out_an_image(cli, write):
    Image.new("L", (4, 4)).save("x.png")
    assert "give its --shape" in cli("run", write(None), "x.png", "x.png").refusal()
    assert cli("run", "m.onnx", "x.png", "x.png", "--shape", "1,4,4").status == 0


def test_inspect_gives_figures_only_for_real_sizes(cli, write):
    outcome = cli("inspect", write(["n", "length", 4]), "--json")
    assert "--shape a=n,length,4 --shape b=n,length,4" in outcome.err
    assert outcome.json()["multiply_accumulates"] is None
    assert "--shape a=" in cli("inspect", "m.onnx", "--ir", "core").refusal()
    report = cli("inspect", "m.onnx", "--shape", "2,3,4", "--json").json()
    assert report["multiply_accumulates"] == 2 * 3 * 4 * 5
    types = [(layer["inputs"], layer["outputs"]) for layer in report["layers"]]
    assert types[1] == (["float32[2,3,4]"], ["float32[2,3,5]"])
    assert "float32[...]" in cli("inspect", write(None)).out


def test_a_free_batch_is_one(cli, write):
    assert cli("inspect", write(["n", 3, 4]), "--json").json()["multiply_accumulates"] == 3 * 4 * 5


def test_bench_compares_with_onnx_runtime(cli, write, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    words = ("bench", write(["n", "length", 4]), "--seconds", "0.01")
    assert "--shape a=n,length,4" in cli(*words).refusal()
    (report,) = cli(*words, "--input", "x.npy", "--input", "b=x.npy", "--compare", "--json").json()
    assert list(report["engines"]) == ["nnkiln", "ONNX Runtime"]
    assert list(report["not_measured"]) == ["OpenVINO"]
