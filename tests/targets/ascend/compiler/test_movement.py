"""Chains of views and copies against the reference."""

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler import compile_program
from nnkiln.targets.ascend.simulator.execution import run


def moved(b, x, random):
    rank, axis = len(x.shape), int(random.integers(len(x.shape)))

    def numbers(least, beyond):
        return tuple(random.integers(least, beyond, rank).tolist())

    start = numbers(0, x.shape)
    moves = (
        lambda: b.reshape(x, random.permutation(x.shape).tolist()),
        lambda: b.transpose(x, random.permutation(rank).tolist()),
        lambda: b.op("slice", x, start=start, size=numbers(1, np.subtract(x.shape, start) + 1)),
        lambda: b.op("tile", x, multiples=numbers(1, 3)),
        lambda: b.op("concat", x, x, axis=axis),
        lambda: b.op("pad", x, 7, padding=tuple(zip(numbers(0, 3), numbers(0, 3), strict=True))),
    )
    return moves[random.integers(len(moves))]()


@pytest.mark.parametrize("seed", range(12))
def test_random_movements(seed):
    random, b = np.random.default_rng(seed), Builder()
    shape = random.integers(1, 7, seed % 4 + 1).tolist()
    x = random.integers(0, 100, shape).astype(("int8", "float16", "float32")[seed % 3])
    values = [b.input(x.dtype, shape)]
    for _ in range(4):
        values.append(moved(b, values[-1], random))
    graph = b.graph(values[-1], values[2], values[-1], values[0])
    program = compile_program(graph, graph, CHIPS["910b"])
    assert not check(program)
    for got, expected in zip(run(program, [x], seed), evaluate(graph, [x]), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_a_copy_larger_than_ub_is_cut_up():
    b, x = Builder(), np.arange(3 * 70_001, dtype=np.int32).reshape(3, -1)
    graph = b.graph(b.op("slice", b.input(x.dtype, x.shape), start=(0, 1), size=(3, 70_000)))
    program = compile_program(graph, graph, CHIPS["kirin9030"])
    assert not check(program)
    np.testing.assert_array_equal(run(program, [x], 0)[0], x[:, 1:])
