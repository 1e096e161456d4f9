"""nnkiln.onnxruntime against ONNX Runtime, and nnkiln.onnx_backend under ONNX's own runner."""

import unittest

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx.backend.test import BackendTest, runner
from onnx.backend.test.case.test_case import TestCase as Case

import nnkiln
import nnkiln.onnxruntime as ours
from nnkiln import demo, onnx_backend
from support.onnx_models import model, with_shapes
from support.outside import shared

X, N = np.arange(12, dtype=np.float32).reshape(2, 2, 3), np.array([1, -2])
FEED = {"x": X, "n": N}
META = ("producer_name", "domain", "version", "description", "graph_name", "graph_description")


@pytest.fixture
def built():
    nodes = [helper.make_node("Add", ["x", "x"], ["y"]), helper.make_node("Neg", ["n"], ["0"])]
    shape = ["batch", None, 3]
    return with_shapes(model(nodes, FEED, ["y", "0"]), x=shape, y=shape)


def sessions(source):
    for engine in (ours, onnxruntime):
        options = engine.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = engine.GraphOptimizationLevel.ORT_ENABLE_BASIC
        yield engine.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def described(session):
    meta, ends = session.get_modelmeta(), (session.get_inputs(), session.get_outputs())
    return (
        [[(x.name, x.type, x.shape) for x in end] for end in ends],
        [getattr(meta, name) for name in (*META, "custom_metadata_map")],
        session.get_providers(),
        session.get_session_options().intra_op_num_threads,
    )


@pytest.mark.parametrize("has_notes", [False, True])
def test_session_describes_a_model_alike(built, has_notes):
    if has_notes:
        built.producer_name, built.domain, built.model_version = "maker", "org.example", 3
        built.doc_string, built.graph.doc_string = "of the model", "of the graph"
        helper.set_model_props(built, {"labels": "ja, 否"})
    got, expected = map(described, sessions(built.SerializeToString()))
    assert got == expected


@pytest.mark.parametrize("name", ["onnx_zoo_mnist_f32", "ppocr_cls_mobilenet_v3_f32", "magika_f32"])
def test_session_describes_real_models_alike(name):
    got, expected = map(described, sessions(shared(f"models/{name}.onnx")))
    assert got == expected


def test_session_runs_alike(built):
    session, real = sessions(built.SerializeToString())
    for names in (None, [], ["0"], ["0", "y"]):
        for feed in (FEED, {"n": [3, 4], "x": X[:0]}):
            got, expected = session.run(names, feed), real.run(names, feed)
            assert type(got) is list
            for y, wanted in zip(got, expected, strict=True):
                np.testing.assert_array_equal(y, wanted, strict=True)


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (["z"], FEED, "output_names must be a list from"),
        (None, {"x": X}, "with the keys"),
        (None, FEED | {"z": X}, "with the keys"),
        (None, FEED | {"x": X.astype(float)}, "must be float32"),
        (None, FEED | {"x": X[0]}, "has the shape"),
    ],
)
def test_session_refuses_what_the_real_one_does(built, names, feed, words):
    session, real = sessions(built.SerializeToString())
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT|missing"):
        real.run(names, feed)
    with pytest.raises(nnkiln.Error, match=words):
        session.run(names, feed)


def test_session_reads_output_names_once(built):
    session = ours.InferenceSession(built.SerializeToString(), target="reference")
    for names in (iter(["0", "y"]), np.array(["0", "y"])):
        negated, doubled = session.run(names, FEED)
        np.testing.assert_array_equal(negated, -N)
        np.testing.assert_array_equal(doubled, 2 * X)


def test_session_names_an_argument_of_the_wrong_kind(built):
    data = built.SerializeToString()
    with pytest.raises(nnkiln.OptionError, match="sess_options must be"):
        ours.InferenceSession(data, ["CPUExecutionProvider"])
    for providers in (3, "CPUExecutionProvider", [()]):
        with pytest.raises(nnkiln.OptionError, match="providers must be a list"):
            ours.InferenceSession(data, providers=providers)
    session = ours.InferenceSession(data)
    for names in (session.get_outputs(), 1, "y", [["y"]]):
        with pytest.raises(nnkiln.OptionError, match="output_names must be a list"):
            session.run(names, FEED)


def test_session_refuses_other_devices_and_formats(built):
    data = built.SerializeToString()
    with pytest.raises(nnkiln.OptionError, match="includes CPUExecutionProvider"):
        ours.InferenceSession(data, providers=["CUDAExecutionProvider"])
    with pytest.raises(nnkiln.OptionError, match="threads"):
        ours.InferenceSession(data, ours.SessionOptions(intra_op_num_threads=-1))
    with pytest.raises(nnkiln.FormatError, match=r"a \.tflite model"):
        ours.InferenceSession(demo.MODEL)


def test_the_standard_runner_drives_the_backend(built, monkeypatch):
    """With two cases of our own, since making ONNX's takes many seconds."""
    cases = [
        Case(name, name, None, None, built, [([X, N], [X * factor, -N])], "node", 1e-3, 1e-7)
        for name, factor in (("test_right", 2), ("test_wrong", 3))
    ]
    monkeypatch.setattr(runner, "load_model_tests", lambda kind: cases if kind == "node" else [])
    result = BackendTest(onnx_backend).test_suite.run(unittest.TestResult())
    assert (result.testsRun - len(result.skipped), result.errors) == (2, [])
    assert ["test_wrong_cpu" in str(test) for test, _ in result.failures] == [True]


def test_backend_runs_models_and_nodes(built):
    outputs = onnx_backend.prepare(built, target="reference").run(FEED)
    np.testing.assert_array_equal(outputs["y"], 2 * X)
    np.testing.assert_array_equal(outputs["0"], -N)
    clip = helper.make_node("Clip", ["x", "", "most"], ["y"])
    (y,) = onnx_backend.run_node(clip, [X, np.float32(4)], opset_version=13)
    np.testing.assert_array_equal(y, np.minimum(X, 4), strict=True)
    with pytest.raises(nnkiln.InputError, match="an array for each"):
        onnx_backend.run_node(clip, [X])


def test_backend_knows_what_it_lacks(built):
    assert onnx_backend.is_compatible(built)
    assert not onnx_backend.is_compatible(built, "CUDA")
    with pytest.raises(nnkiln.OptionError, match="CPU"):
        onnx_backend.prepare(built, "CUDA:1")
    built.graph.node[0].op_type = "Mystery"
    assert not onnx_backend.is_compatible(built)
