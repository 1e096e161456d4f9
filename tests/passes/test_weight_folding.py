import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.core.verify import verify
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8
from nnkiln.passes.weight_folding import fold_into_weights

FILTERS = {
    "conv2d": (4, 1, 1, 2),
    "depthwise_conv2d": (1, 1, 2, 2),
    "transpose_conv2d": (4, 1, 1, 2),
}


def numbers(*shape):
    return constant(np.random.default_rng(shape).uniform(1, 2, shape), FLOAT32)


def product(op="conv2d"):
    b = Builder()
    return b, b.op(op, b.input(FLOAT32, (1, 4, 4, 2)), numbers(*FILTERS[op]), numbers(4))


def ops_after_folding(b, *outputs):
    graph = b.graph(*outputs)
    folded = fold_into_weights(graph)
    verify(folded)
    inputs = [numbers(*x.shape).data for x in graph.inputs]
    for y, wanted in zip(evaluate(folded, inputs), evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(y, wanted, 1e-5, 1e-5, strict=True)
    return " ".join(node.op for node in folded.nodes)


@pytest.mark.parametrize("op", FILTERS)
def test_scales_and_shifts_are_folded(op):
    b, y = product(op)
    y = b.op("sub", 3, b.op("add", b.op("mul", numbers(4), y), numbers(1, 1, 4)))
    assert ops_after_folding(b, b.op("divide", b.op("sub", y, 1), numbers(4))) == op


def test_channels_are_followed_through_a_reshape():
    b, y = product()
    y = b.op("mul", b.reshape(y, (16, 4, 1, 1)), numbers(1, 4, 1, 1))
    assert ops_after_folding(b, y) == "conv2d reshape"


@pytest.mark.parametrize(
    ("left", "step"),
    [
        ("mul", lambda b, y: [b.op("mul", y, numbers(4, 1))]),
        ("divide", lambda b, y: [b.op("divide", 2, y)]),
        ("mul", lambda b, y: [b.op("mul", y, 2), y]),
        ("mul", lambda b, y: [b.op("mul", y, float("inf"))]),
        ("mul cast", lambda b, y: [b.cast(b.op("mul", y, 3), INT8)]),
        ("add floor", lambda b, y: [b.op("floor", b.op("add", y, 3))]),
    ],
)
def test_what_is_left_alone(left, step):
    b, y = product()
    assert ops_after_folding(b, *step(b, y)) == f"conv2d {left}"


def test_a_transpose_within_the_channels_is_folded():
    b = Builder()
    x = b.reshape(b.transpose(b.input(FLOAT32, (5, 2, 3, 4)), (0, 3, 1, 2)), (1, 1, 5, 24))
    y = b.op("conv2d", x, numbers(3, 1, 1, 24), numbers(3))
    assert ops_after_folding(b, y) == "reshape conv2d"


@pytest.mark.parametrize(("is_output", "expected"), [(False, "mul"), (True, "divide")])
def test_a_division_that_only_a_convolution_reads_is_a_product(is_output, expected):
    b = Builder()
    x = b.op("divide", b.input(FLOAT32, (1, 4, 4, 2)), 6)
    y = b.op("conv2d", x, numbers(3, 1, 1, 2), numbers(3))
    assert ops_after_folding(b, y, *[x] * is_output) == f"{expected} conv2d"
