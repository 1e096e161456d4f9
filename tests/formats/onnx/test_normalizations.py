"""Softmax and the normalisations."""

import numpy as np
import pytest
from onnx import helper

from support.onnx_models import Stored, agrees, in_evaluator, model, one_node, ours
from support.targets import TARGETS


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("opset", "attrs"), [(11, {}), (13, {}), (13, {"axis": 0})])
def test_rows(op, opset, attrs):
    agrees(op, np.round(normal(3, 4, 5) * 2), opset=opset, **attrs)


@pytest.mark.parametrize("target", TARGETS)
def test_log_softmax_keeps_its_digits_near_zero(target):
    inputs = {"x0": np.array([[0, -20, -21]], np.float32)}
    spelt_out = [
        helper.make_node("Exp", ["x0"], ["powers"]),
        helper.make_node("ReduceSum", ["powers"], ["total"], axes=[1]),
        helper.make_node("Log", ["total"], ["log"]),
        helper.make_node("Sub", ["x0", "log"], ["y"]),
    ]
    for built in one_node("LogSoftmax", inputs["x0"])[0], model(spelt_out, inputs, ["y"], opset=11):
        (y,) = ours(built, inputs, target)
        np.testing.assert_allclose(y, [[-np.exp(-20) - np.exp(-21), -20, -21]], rtol=1e-5)


@pytest.mark.parametrize("axis", [-1, 1])
def test_layer_normalization(axis):
    scale = Stored(normal(*(2, 3, 19)[axis:]))
    agrees("LayerNormalization", normal(2, 3, 19), scale, scale, axis=axis, outputs=3)
    agrees("RMSNormalization", normal(2, 3, 19), scale, axis=axis, opset=23)


def test_a_large_mean_does_not_swamp_the_variance():
    x = np.array([[10_000, 10_002]], np.float32)
    expected = [np.array([[-1, 1]], np.float32)]
    agrees("LayerNormalization", x, np.ones(2, np.float32), engine=lambda *_: expected)


@pytest.mark.parametrize("space", [(7,), (3, 4), (2, 3, 2)])
def test_instances_and_groups(space):
    x, scale, bias = normal(2, 6, *space), Stored(normal(6)), Stored(normal(6)[::-1])
    agrees("InstanceNormalization", x, scale, bias)
    agrees("GroupNormalization", x, scale, bias, num_groups=2, opset=21)
    agrees("GroupNormalization", x, normal(3), normal(3), num_groups=3, opset=18)


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization(p):
    x = normal(3, 4) * np.array([1, 0, 1e-10, 1], np.float32)
    agrees("LpNormalization", x, axis=0, p=p)


def test_empty_rows():
    agrees("Softmax", normal(2, 0), engine=in_evaluator)
