"""Reshapes that only add or drop axes of size 1."""

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32
from nnkiln.passes.fusion import fuse
from nnkiln.passes.transposes import cancel_transposes, moved_elements
from nnkiln.passes.unit_axes import sink_unit_reshapes


def checked(run, graph):
    random = np.random.default_rng(0)
    inputs = [random.integers(-4, 5, x.shape).astype(np.float32) for x in graph.inputs]
    result = run(graph)
    for y, expected in zip(evaluate(result, inputs), evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(y, expected, strict=True)
    return result


def test_a_product_takes_in_the_arithmetic_after_its_reshape():
    b = Builder()
    x = b.input(FLOAT32, (2, 3, 3))
    y = b.reshape(b.op("matmul", x, x, dtype=FLOAT32), (1, 2, 3, 3))
    y = b.op("add", b.op("mul", y, 2), b.input(FLOAT32, (1, 1, 1, 3)))
    fused = fuse(checked(sink_unit_reshapes, b.graph(y)))
    assert [node.op for node in fused.nodes].count("composite") == 1


def test_transposes_cancel_across_a_squeeze():
    b = Builder()
    y = b.reshape(b.transpose(b.input(FLOAT32, (1, 5, 1, 4)), (0, 3, 1, 2)), (1, 4, 5))
    y = b.op("add", y, constant(np.arange(4).reshape(4, 1), FLOAT32))
    assert not moved_elements(checked(cancel_transposes, b.graph(b.transpose(y, (0, 2, 1)))))


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_keep_their_values(seed):
    random, b = np.random.default_rng(seed), Builder()
    y = b.op("abs", b.input(FLOAT32, (2, 1, 3, 2)))
    for _ in range(6):
        shape = [size for size in y.shape if size != 1]
        for _ in range(random.integers(not shape, 3)):
            shape.insert(random.integers(len(shape) + 1), 1)
        y = b.reshape(y, shape)
        match random.integers(3):
            case 0:
                y = b.op("reduce_max", y, axis=int(random.integers(len(shape))))
            case 1:
                y = b.transpose(y, random.permutation(len(shape)).tolist())
            case 2:
                sizes = [int(random.choice([1, size if size > 1 else 2])) for size in shape]
                other = b.op("negate", b.input(FLOAT32, sizes[random.integers(len(shape)) :]))
                y = b.op("select", b.op("greater", y, other), b.op("sub", y, other), other)
    checked(sink_unit_reshapes, b.graph(y))
