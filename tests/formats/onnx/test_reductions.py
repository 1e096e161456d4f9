import numpy as np
import pytest
from onnx import helper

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

KINDS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


def reductions(x, axes, opset=18, kinds=KINDS, **attrs):
    """A model with every reduction of x. The axes are an attribute or an operand, by the opset."""
    stored = {"axes": np.int64(axes)} if opset >= 18 and axes is not None else {}
    if axes is not None and not stored:
        attrs["axes"] = axes
    nodes = [helper.make_node(f"Reduce{kind}", ["x", *stored], [kind], **attrs) for kind in kinds]
    return model(nodes, {"x": x}, kinds, stored, opset), {"x": x}


@pytest.mark.parametrize(
    ("shape", "axes", "options"),
    [
        ((2, 3, 4, 5), [2, 3], {}),
        ((2, 3, 4, 5), [-1, 0], {"keepdims": 0, "opset": 11}),
        ((2, 3, 17), [-1], {"opset": 7}),
        ((3, 4), None, {"keepdims": 0}),
        ((3, 4), [], {"noop_with_empty_axes": 1}),
        ((), None, {}),
    ],
)
def test_reductions_of_floats(shape, axes, options):
    x = np.random.default_rng(0).uniform(0.5, 1.5, shape).astype("float32")
    matches(*reductions(x, axes, **options))


def test_reductions_of_integers():
    x = np.random.default_rng(0).integers(-9, 9, (4, 3, 5), "int32")
    matches(*reductions(x, [1], kinds=KINDS[:-2]))
    matches(*reductions(x > 5, [0, 2], opset=20, kinds=["Max", "Min"]))


def test_reductions_of_nothing():
    kinds = [kind for kind in KINDS if kind != "Mean"]
    matches(*reductions(np.zeros((2, 0, 3), "float32"), [1], kinds=kinds))
    matches(*reductions(np.zeros((0, 2, 3), "float32"), [1, 2]))


def test_float16_is_summed_in_float32():
    x = np.full(5000, 300, "float16")
    results = ours(*reductions(x, None, kinds=["Mean", "L2"], keepdims=0), "native")
    assert results == [300, np.float16(300 * 5000**0.5)]


def test_log_sum_exp_neither_overflows_nor_loses_infinities():
    x = np.float32([[1000, 1000], [-1000, -1001], [-np.inf, -np.inf], [np.inf, 1], [np.nan, 1]])

    def in_numpy(*_):
        with np.errstate(invalid="ignore"):
            return [np.logaddexp(x[:, :1], x[:, 1:])]

    matches(*reductions(x, [1], kinds=["LogSumExp"]), in_numpy, tolerance=1e-7)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"opset": 7}),
        ("int8", {"axis": -1, "keepdims": 0}),
        ("float32", {"axis": 1, "select_last_index": 1}),
    ],
)
def test_positions_of_extremes_with_ties(op, dtype, options):
    x = np.random.default_rng(0).choice([-128, 0, 127], (4, 5, 6)).astype(dtype)
    agrees(op, x, engine=in_evaluator if dtype == "int8" else in_runtime, **options)


@pytest.mark.parametrize("op", ["CumSum", "CumProd"])
@pytest.mark.parametrize(
    ("dtype", "axis", "options"),
    [
        ("float32", 1, {}),
        ("int64", -1, {"exclusive": 1}),
        ("float64", 0, {"exclusive": 1, "reverse": 1}),
    ],
)
def test_running_sums_and_products(op, dtype, axis, options):
    x = np.random.default_rng(0).normal(0, 4, (3, 4, 5)).astype(dtype)
    agrees(op, x, Stored(np.int32(axis)), opset=26, engine=in_evaluator, **options)


@pytest.mark.parametrize(
    ("op", "operands", "options", "message"),
    [
        ("ReduceSum", [np.float32([1]), np.int64([1])], {}, "no axis 1"),
        ("ArgMax", [np.float32([])], {}, "is empty"),
        ("CumSum", [np.float32([1]), np.int64([])], {}, "one element"),
    ],
)
def test_broken_nodes_are_refused(op, operands, options, message):
    with pytest.raises(nnkiln.Error, match=message):
        ours(*one_node(op, *operands, **options))
