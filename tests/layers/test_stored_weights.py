"""Corners and errors of sparse, packed and block-quantised weights."""

import itertools

import numpy as np
import pytest

import nnkiln
from nnkiln import formats
from support import engines
from support.layer_cases.stored_weights import ggml, mostly_zero, sparse
from support.targets import TARGETS
from support.tflite_models import Operator, Tensor, const, model

DENSE = np.float32([[0, 1, 0, 0], [0, 0, 0, 0], [2, 0, 0, 3]])


def densify(weights):
    return model([Operator("DENSIFY", [weights], [Tensor(weights.dtype)], "Densify")])


def run(data, target="reference"):
    return nnkiln.compile(data, target=target)()


def test_every_traversal_order_of_blocks_along_three_axes():
    dense = mostly_zero(np.random.default_rng(0), "int8", (4, 6, 4))
    for outer, inner in itertools.product(
        itertools.permutations(range(3)), itertools.permutations(range(3, 6))
    ):
        compressed = [False, True, True, False, False, False]
        weights = sparse(dense, [*outer, *inner], compressed, {0: 2, 1: 3, 2: 4})
        np.testing.assert_array_equal(run(densify(weights)), dense)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("compressed", [(False, True), (True, True), (True, False)])
def test_sparse_weights_that_are_all_zero(compressed, target):
    zeros = np.zeros((2, 3), np.float32)
    np.testing.assert_array_equal(run(densify(sparse(zeros, [0, 1], compressed)), target), zeros)


@pytest.mark.parametrize(
    ("vector", "values"),
    [
        ("arrayIndices", [1, 0, 4]),
        ("arrayIndices", [1, -1, 3]),
        ("arrayIndices", [1, 0]),
        ("arraySegments", [0, 2, 1, 3]),
        ("arraySegments", [0, 1, 3]),
        ("arraySegments", []),
    ],
)
def test_impossible_sparse_positions(vector, values):
    weights = sparse(DENSE, [0, 1], [False, True])
    getattr(weights.sparsity.dimMetadata[1], vector).values = values
    with pytest.raises(nnkiln.GraphError, match=r"node 0 \(DENSIFY\): level 1 .* impossible"):
        run(densify(weights))


def test_sparse_weights_too_large_to_make_dense():
    weights = sparse(DENSE, [0, 1], [False, True])
    weights.shape = (3, 2**30)
    with pytest.raises(nnkiln.LimitError, match="folded_bytes"):
        run(densify(weights))


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (Tensor("int4", (5,), scale=1, data=bytes(2)), "take 3 bytes, but their buffer has 2"),
        (Tensor("GGML_Q4_0", (2, 32), data=bytes(35)), "take 36 bytes"),
        (Tensor("GGML_Q8_0", (32, 2), data=bytes(68)), "is not blocks of 32"),
        (const(np.zeros((2, 4)), "int4", blockwise=(const([1], "float16"), 4)), "1 scales for 2"),
    ],
)
def test_weights_that_do_not_fit_their_shape(weights, words):
    with pytest.raises(nnkiln.GraphError, match=words):
        run(model([], outputs=[weights]))


@pytest.mark.parametrize("layout", ["GGML_Q4_0", "GGML_Q4_1", "GGML_Q8_0", "GGML_Q8_1"])
def test_ggml_weights_become_floats_in_tflite(layout):
    weights, values = ggml(np.random.default_rng(0), layout, (2, 64))
    circle = model([Operator("NEG", [weights], [Tensor("float32")])])
    (got,) = engines.litert(formats.to_bytes(nnkiln.load(circle).module, "tflite"), [])
    np.testing.assert_array_equal(got, np.float32(-values))
