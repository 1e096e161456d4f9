"""MatMul, Gemm, Einsum and Det."""

import numpy as np
import pytest
from onnx import helper

import nnkiln
from support.onnx_models import Stored, agrees, in_evaluator, matches, model, one_node, ours


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("store", [np.asarray, Stored])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((4, 5), (1, 1, 5, 19)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((3, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ],
)
def test_matmul(left, right, store):
    agrees("MatMul", normal(*left), store(normal(*right)), engine=in_evaluator)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.uint32, np.uint64])
def test_matmul_of_other_types(dtype):
    a, b = (np.abs(normal(*shape) * 9).astype(dtype) for shape in ((3, 5), (5, 4)))
    if a.dtype.kind != "f":
        a[0, 0] = np.iinfo(dtype).max
    agrees("MatMul", a, Stored(b), engine=in_evaluator, tolerance=1e-3)


@pytest.mark.parametrize("addend", [(), (4,), (1, 4), (3, 1), (3, 4)])
@pytest.mark.parametrize("factors", [{}, {"alpha": 0.5, "beta": -2.0}])
def test_gemm(addend, factors):
    operands = normal(5, 3), Stored(normal(4, 5)), Stored(normal(*addend))
    agrees("Gemm", *operands, transA=1, transB=1, opset=7, **factors)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bA, Ac", [(2, 3), (3, 4)]),
        ("bhqd,bhkd->bqhk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,jkj->ki", [(3, 3, 2), (2, 4, 2)]),
        ("iii", [(3, 3, 3)]),
        ("ab,cd,bc->da", [(2, 3), (4, 5), (3, 4)]),
        ("ij,ij,ij->i", [(2, 3), (1, 3), (2, 1)]),
        ("i,j,->ji", [(2,), (3,), ()]),
        ("ij,jk->k", [(2, 0), (0, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_einsum(equation, shapes, dtype):
    operands = [(normal(*shape) * 20).astype(dtype) for shape in shapes]
    built, inputs = one_node("Einsum", *operands, equation=equation)
    matches(built, inputs, lambda *_: [np.einsum(equation, *operands)])


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 2, 5, 5), (2, 0, 0), (0, 3, 3)])
def test_determinant(shape):
    agrees("Det", normal(*shape), engine=lambda _, inputs: [np.linalg.det(inputs["x0"])])


def test_determinants_that_need_a_pivot_or_have_none():
    swap, rotation = np.eye(3)[[1, 0, 2]], np.eye(3)[[1, 2, 0]]
    matrices = np.array([swap, rotation, np.ones((3, 3)), np.zeros((3, 3))])
    agrees("Det", matrices, engine=lambda *_: [np.array([-1.0, 1.0, 0.0, 0.0])], tolerance=0)


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "cause"),
    [
        ("MatMul", [(2, 3), (4, 2)], {}, "rows of 3 values cannot meet columns of 4"),
        ("MatMul", [(), (4,)], {}, "a scalar is no matrix"),
        ("Gemm", [(2, 3), (3, 1), (2, 4)], {}, "does not broadcast"),
        ("Einsum", [(2, 3)], {"equation": "ii"}, "the sizes 2 and 3"),
        ("Einsum", [(2, 3)], {"equation": "ijk"}, "does not fit"),
        ("Einsum", [(2, 3)], {"equation": "ij->ik"}, "has one of its own"),
        ("Det", [(2, 3)], {}, "square"),
    ],
)
def test_broken_rules_are_named(op, shapes, attrs, cause):
    built, inputs = one_node(op, *(normal(*shape) for shape in shapes), **attrs)
    built.graph.output[0].type.tensor_type.elem_type = 1
    with pytest.raises(nnkiln.Error, match=cause):
        ours(built, inputs)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (1, 2, 0, 3)])
@pytest.mark.parametrize(
    ("op", "right"),
    [("MatMul", (2, 3, 5, 9)), ("MatMul", (5, 17)), ("Add", (5,))],
)
def test_results_that_are_written_transposed(order, op, right):
    nodes = [
        helper.make_node(op, ["a", "b"], ["c"]),
        helper.make_node("Transpose", ["c"], ["y"], perm=order),
    ]
    inputs = {"a": normal(2, 3, 4, 5)}
    matches(model(nodes, inputs, ["y"], {"b": normal(*right)}), inputs)
