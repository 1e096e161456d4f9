"""Convolutions and products against the reference. NNKILN_TEST_ROUNDS makes the tests longer."""

import os
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Origin, constant
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler import compile_program, notes_on
from nnkiln.targets.ascend.simulator.estimate import estimate
from nnkiln.targets.ascend.simulator.execution import run

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "8"))
# With so little room, even a small product is cut along every axis.
CRAMPED = replace(
    CHIPS["910b"],
    cores={"aic": 2, "aiv": 4, "cpu": 1},
    capacities={**CHIPS["910b"].capacities, "L1": 64 << 10, "L0A": 4096, "L0B": 4096, "L0C": 4096},
)
MACHINES = {**CHIPS, "cramped": CRAMPED}
SUMS = {"float32": "float32", "float16": "float16", "int8": "int32", "uint8": "int32"}


class Draft:
    """A graph of random values, with its inputs."""

    def __init__(self, seed=0):
        self.random, self.b, self.inputs = np.random.default_rng(seed), Builder(), []

    def number(self, least, most):
        return int(self.random.integers(least, most + 1))

    def numbers(self, count, least, most):
        return tuple(self.number(least, most) for _ in range(count))

    def array(self, dtype, shape):
        if np.dtype(dtype).kind == "f":
            return self.random.normal(size=shape).astype(dtype)
        return self.random.integers(-1000, 1000, shape).astype(dtype)

    def given(self, array):
        self.inputs.append(array)
        return self.b.input(array.dtype, array.shape)

    def tensor(self, dtype, shape, may_be_constant=False):
        """An input may be stored with its last axes swapped."""
        if may_be_constant and self.number(0, 2):
            return constant(self.array(dtype, shape))
        if self.number(0, 2):
            return self.given(self.array(dtype, shape))
        perms = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        return self.b.transpose(self.given(self.array(dtype, [shape[i] for i in perms])), perms)

    def zero_points(self, dtype, *names):
        if np.dtype(dtype).kind == "f":
            return {}
        return {name: int(self.array(dtype, ())) * self.number(0, 1) for name in names}


def compiled(graph, chip):
    program = compile_program(graph, graph, chip)
    assert not check(program)
    return program


def assert_agrees(draft, result, chip):
    graph = draft.b.graph(result)
    (got,), (expected,) = run(compiled(graph, chip), draft.inputs, 1), evaluate(graph, draft.inputs)
    assert got.dtype == expected.dtype
    if expected.dtype.kind == "i":
        np.testing.assert_array_equal(got, expected)
    else:
        share = 2e-3 if expected.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(got, expected, 0, share * float(np.abs(expected).max()))


def convolution(draft, dtype):
    groups, depth, filters = draft.number(0, 3) // 3 + 1, draft.number(1, 40), draft.number(1, 40)
    x = draft.tensor(dtype, (draft.number(1, 2), *draft.numbers(2, 1, 12), groups * depth))
    kernel, window = (1, 1), {}
    if draft.number(0, 3):
        kernel = draft.numbers(2, 1, 3)
        window = {name: draft.numbers(2, 1, 2) for name in ("stride", "dilation")}
        window["pad"] = draft.numbers(4, 0, 2)
    weights = draft.tensor(dtype, (groups * filters, *kernel, depth), may_be_constant=True)
    bias = constant(draft.array(SUMS[dtype], weights.shape[0] if draft.number(0, 2) else 1))
    zero_points = draft.zero_points(dtype, "input_zp", "weight_zp")
    return draft.b.op("conv2d", x, weights, bias, **window, **zero_points)


def transposed_convolution(draft, dtype):
    depth, filters = draft.numbers(2, 1, 12)
    x = draft.tensor(dtype, (draft.number(1, 2), *draft.numbers(2, 1, 5), depth))
    weights = constant(draft.array(dtype, (filters, *draft.numbers(2, 1, 4), depth)))
    window = {"stride": draft.numbers(2, 1, 3), "out_pad": draft.numbers(4, -1, 2)}
    zero_points = draft.zero_points(dtype, "input_zp", "weight_zp")
    bias = constant(draft.array(SUMS[dtype], filters))
    return draft.b.op("transpose_conv2d", x, weights, bias, **window, **zero_points)


def product(draft, dtype):
    batches, (rows, depth, columns) = draft.number(1, 3), draft.numbers(3, 1, 90)
    a = draft.tensor(dtype, (batches, rows, depth))
    b = draft.tensor(dtype, (batches, depth, columns), may_be_constant=True)
    zero_points = draft.zero_points(dtype, "a_zp", "b_zp")
    return draft.b.op("matmul", a, b, dtype=np.dtype(SUMS[dtype]), **zero_points)


@pytest.mark.parametrize("chip", MACHINES)
@pytest.mark.parametrize("make", [convolution, transposed_convolution, product])
def test_random_products_agree_with_the_reference(make, chip):
    compared = 0
    for seed in range(ROUNDS):
        draft = Draft([seed, list(MACHINES).index(chip)])
        try:
            result = make(draft, list(SUMS)[seed % len(SUMS)])
        except GraphError:  # the window is larger than the image
            continue
        if result.dtype.kind == "f" and draft.number(0, 1):
            result = draft.b.op("clamp", result, low=0.0, high=np.inf)
        assert_agrees(draft, result, MACHINES[chip])
        compared += 1
    assert compared > ROUNDS // 2


def opcodes_of(program):
    return {it.opcode.name for task in program.tasks for it in task.instructions}


def test_bias_and_relu_need_no_vector_core():
    draft = Draft()
    x = draft.given(draft.array("float32", (1, 8, 8, 5)))
    weights, bias = (constant(draft.array("float32", shape)) for shape in ((20, 3, 3, 5), 20))
    draft.b.origin = Origin(7, "CONV_2D")
    y = draft.b.op("conv2d", x, weights, bias, pad=(1, 1, 1, 1))
    y = draft.b.reshape(draft.b.op("clamp", y, low=0.0, high=np.inf), (64, 20))
    assert_agrees(draft, y, CHIPS["910b"])
    program = compiled(draft.b.graph(y), CHIPS["910b"])
    assert {task.core.kind for task in program.tasks} == {"aic"}
    assert {"L1_TO_BT", "LOAD3D_CONV", "LOAD2D_CONV"} <= opcodes_of(program)
    assert {task.instructions[0].comment for task in program.tasks} == {"node 7 (CONV_2D)"}


def test_views_of_the_factors_cost_nothing():
    draft = Draft()
    b, x = draft.b, draft.given(draft.array("float32", (24, 96)))
    heads = b.transpose(b.reshape(x, (24, 6, 16)), (1, 0, 2))
    queries = b.op("slice", heads, start=(0, 0, 0), size=(3, 24, 16))
    keys = b.op(
        "tile", b.op("slice", heads, start=(4, 0, 0), size=(1, 24, 16)), multiples=(3, 1, 1)
    )
    y = b.op("matmul", queries, b.transpose(keys, (0, 2, 1)), dtype=x.dtype)
    assert_agrees(draft, y, CHIPS["950"])
    program = compiled(b.graph(y), CHIPS["950"])
    assert {task.core.kind for task in program.tasks} == {"aic"}
    assert not program.with_role("workspace")


@pytest.mark.parametrize("scales", [(1e9, 1.0), (1e-12, 1e10), (1.0, 1e-20)])
def test_factors_beyond_float16_are_scaled_into_it(scales):
    draft = Draft()
    x = draft.given(draft.array("float32", (1, 4, 4, 8)) * np.float32(scales[0]))
    weights = constant(draft.array("float32", (8, 3, 3, 8)) * np.float32(scales[1]))
    y = draft.b.op("conv2d", x, weights, constant([0], "float32"))
    assert_agrees(draft, y, CHIPS["kirin9030"])
    assert "float16" in notes_on(draft.b.graph(y), CHIPS["kirin9030"])[0]
    assert not notes_on(draft.b.graph(y), CHIPS["910b"])


@pytest.mark.parametrize(
    ("size", "kernel", "window"),
    [
        ((1, 720), (1, 700), {"pad": (0, 0, 3, 2)}),
        ((130, 130), (2, 3), {"dilation": (128, 64), "pad": (1, 0, 0, 1)}),
        ((3, 3), (2, 2), {"pad": (3, 2, 4, 2), "stride": (2, 1)}),
        ((2, 70_001), (1, 1), {"stride": (100_000, 70_000)}),
    ],
)
def test_outsized_windows(size, kernel, window):
    draft = Draft()
    x = draft.given(draft.array("int8", (1, *size, 2)))
    weights, bias = constant(draft.array("int8", (3, *kernel, 2))), constant([5, 6, 7], "int32")
    assert_agrees(draft, draft.b.op("conv2d", x, weights, bias, input_zp=9, **window), CHIPS["950"])


@pytest.mark.parametrize(
    ("name", "chip"), [("bfloat16", "910b"), ("bfloat16", "kirin9030"), ("float8_e4m3fn", "950")]
)
def test_small_floats(name, chip):
    draft, dtype = Draft(), np.dtype(getattr(ml_dtypes, name))
    a, b = (draft.given(draft.array("float32", (1, 20, 20)).astype(dtype)) for _ in range(2))
    assert_agrees(draft, draft.b.op("matmul", a, b, dtype=np.dtype("float32")), CHIPS[chip])


def test_one_error_lists_every_blocker():
    b = Builder(Origin(0, "BATCH_MATMUL"))
    x = b.input(np.dtype("int16"), (1, 4, 4))
    first = b.op("matmul", x, x, dtype=np.dtype("int64"))
    b.origin = Origin(1, "CONV_2D")
    image, weights = b.input(x.dtype, (1, 4, 4, 1)), constant(np.ones((1, 2, 2, 1), "int8"))
    second = b.op("conv2d", image, weights, constant([0], "int64"))
    graph = b.graph(first, second)
    with pytest.raises(UnsupportedError) as caught:
        compile_program(graph, graph, CHIPS["910b"])
    assert caught.value.blockers == (
        "node 0 (BATCH_MATMUL): the cube cannot multiply int16 by int16 into int64",
        "node 1 (CONV_2D): the cube cannot multiply int16 by int8 into int64",
    )


def test_a_large_product_keeps_the_cube_busy():
    b = Builder()
    factors = [b.input(np.dtype("float16"), (1, 3072, 3072)) for _ in range(2)]
    graph = b.graph(b.op("matmul", *factors, dtype=np.dtype("float32")))
    assert estimate(compile_program(graph, graph, CHIPS["910b"])).utilisation["aic", "M"] >= 0.7
