"""Operators that users register."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nnkiln
from nnkiln.layers import LAYER_OPS
from nnkiln.layers.common.flexible_options import read_map
from support.targets import TARGETS
from support.tflite_models import Operator, Tensor, const, model

MANUAL = Path(__file__).parents[2] / "docs" / "custom-operators.md"
X = np.linspace(-4, 5, 6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def forget_registrations():
    with mock.patch.dict(LAYER_OPS):
        yield


def custom(inputs=None, outputs=None, options=None, code="Mine"):
    inputs = [Tensor("float32", (2, 3), free_axes=(0,))] if inputs is None else inputs
    outputs = outputs or [Tensor("float32")]
    return model([Operator("CUSTOM", inputs, outputs, custom_code=code, custom_options=options)])


@pytest.mark.parametrize("target", TARGETS)
def test_the_manuals_example(target, tmp_path, monkeypatch):
    data = custom(None, [Tensor("float32"), Tensor("float32")], {"limit": 2.5}, "SoftClip")
    assert nnkiln.load(data).blockers() == ("custom operator 'SoftClip': node 0",)
    monkeypatch.chdir(tmp_path)
    Path("soft_clip.tflite").write_bytes(data)
    exec(re.search("```python(.*?)```", MANUAL.read_text(), re.DOTALL)[1], {})
    run = nnkiln.compile(data, target=target)
    for x in (X, np.vstack([X, -X])):
        y, peaks = run(x)
        np.testing.assert_allclose(y, 2.5 * np.tanh(x / 2.5), atol=1e-5)
        np.testing.assert_array_equal(peaks, np.abs(x).max(axis=1))


@pytest.mark.parametrize("target", TARGETS)
def test_scales_arrays_omitted_inputs_and_inputs_that_decide_a_shape(target):
    @nnkiln.register_custom_op("Mine")
    def dequantize_and_tile(op, x, omitted, multiples, last=None):
        assert omitted is last is None
        real = op.apply("sub", op.apply("cast", x, dtype="float32"), op.inputs[0].zero_point)
        real = op.apply("mul", real, np.full(2, op.inputs[0].scale, np.float32))
        return op.apply("tile", real, multiples=op.value_of(multiples))

    inputs = [Tensor("int8", (2,), 0.5, 3), None, Tensor("int32", (1,)), None]
    run = nnkiln.compile(custom(inputs), target=target)
    for count in (2, 3):
        assert run(np.int8([5, -1]), np.int32([count])).tolist() == [1, -2] * count


def test_options_are_decoded_only_when_they_are_asked_for():
    seen = []

    @nnkiln.register_custom_op("Mine")
    def record(op, x):
        seen.append(op.raw_options if x.data is not None else op.options)
        return x

    options = {"a": [1, [2.5, "three"]], "b": {"c": True, "d": None}, "e": b"\0"}
    for data in (custom(options=options), custom(), custom([const(X)], options=b"struct")):
        nnkiln.compile(data, target="reference")
    assert seen == [options, {}, b"struct"]
    with pytest.raises(nnkiln.GraphError, match="not a flexbuffer map"):
        nnkiln.compile(custom(options=b"struct"), target="reference")


def test_damaged_options_give_a_map_or_a_graph_error():
    builder = flexbuffers.Builder()
    with builder.Map():
        builder.TypedVectorFromElements("sizes", [1, 2, 300])
        builder.Add("nested", {"list": [1.5, "text", [2]]})
    whole, rng, refused = bytes(builder.Finish()), np.random.default_rng(0), 0
    assert read_map(whole) == {"sizes": [1, 2, 300], "nested": {"list": [1.5, "text", [2]]}}
    for _ in range(2000):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        try:
            assert isinstance(read_map(bytes(damaged)), dict)
        except nnkiln.GraphError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda op, x: op.options["limit"], r"test_custom_operators.py:\d+: KeyError: 'limit'"),
        (lambda op, x, y: x, "TypeError.*missing 1 required"),
        (lambda op, x: None, "a tensor or an array of numbers is needed, not NoneType"),
        (
            lambda op, x: (x, x),
            r"gave \['float32', 'float32'\], but the file declares \['float32'\]",
        ),
        (lambda op, x: op.apply("equal", x, x), r"gave \['bool'\], but"),
        (lambda op, x: op.apply("TANH", x), "no core op 'TANH'; did you mean tanh"),
        (lambda op, x: op.apply("reduce_sum", x), r"needs \['axis'\]"),
        (lambda op, x: op.apply("abs", x, axis=1), r"but got \['axis'\]"),
        (lambda op, x: op.apply("add", x, np.float32([1, 2])), "broadcast"),
        (lambda op, x: op.value_of(op.apply("abs", x)), "own inputs"),
    ],
)
def test_a_mistake_is_explained(lowering, message):
    nnkiln.register_custom_op("Mine")(lowering)
    with pytest.raises(
        nnkiln.GraphError, match=rf"node 0 \(CUSTOM\): the lowering of 'Mine'.*{message}"
    ):
        nnkiln.compile(custom(), target="reference")


def test_a_tensor_cannot_outlive_its_call():
    kept = []
    nnkiln.register_custom_op("Mine")(lambda op, x: kept.append(x) or kept[0])
    nnkiln.compile(custom(), target="reference")
    with pytest.raises(nnkiln.GraphError, match="kept from another call"):
        nnkiln.compile(custom(), target="reference")


def test_a_refusal_is_listed_as_a_blocker():
    @nnkiln.register_custom_op("Mine")
    def refuse(op, x):
        raise nnkiln.UnsupportedError("with two axes")

    assert nnkiln.load(custom()).blockers() == ("CUSTOM 'Mine' with two axes: node 0",)


def test_the_decorator_needs_a_code():
    with pytest.raises(nnkiln.OptionError, match="TheCode"):
        nnkiln.register_custom_op(print)
