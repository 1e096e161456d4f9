"""One-hot products as gathers, and arithmetic on their tables."""

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT64
from nnkiln.passes.lookups import use_lookups

LABELS = np.array([[-2], [-1], [0], [1], [2], [2**32], [-(2**63)], [1]])
WEIGHTS = np.random.default_rng(0).normal(size=(4, 1, 1, 3)).astype(np.float32)


def embedding(classes=(-1, 0, 1), weights=WEIGHTS, off=0, factors=(4,)):
    b = Builder()
    is_hot = b.op("equal", b.input(INT64, LABELS.shape), constant(classes, INT64))
    one_hot = b.reshape(b.op("select", is_hot, constant(1, FLOAT32), off), (1, 1, 8, 3))
    y = b.op("conv2d", one_hot, constant(weights), constant([1, 2, 3, 4], FLOAT32))
    y = b.reshape(y, (8, 4))
    scale = constant(np.random.default_rng(1).normal(size=factors), FLOAT32)
    return b.graph(b.op("mul", b.op("mul", y, b.op("tanh", y)), scale))


def ops_after_the_pass(graph):
    rewritten = use_lookups(graph)
    np.testing.assert_array_equal(evaluate(rewritten, [LABELS]), evaluate(graph, [LABELS]))
    return [node.op for node in rewritten.nodes if node.op != "reshape"]


def test_only_a_gather_remains():
    ops = ops_after_the_pass(embedding())
    assert ops[-1] == "gather"
    assert "conv2d" not in ops


def test_what_differs_between_rows_stays():
    assert ops_after_the_pass(embedding(factors=(8, 1)))[-2:] == ["gather", "mul"]


@pytest.mark.parametrize(
    "change", [{"classes": (0, 1, 1)}, {"off": -1}, {"weights": WEIGHTS * np.inf}]
)
def test_other_products_stay(change):
    assert "conv2d" in ops_after_the_pass(embedding(**change))
