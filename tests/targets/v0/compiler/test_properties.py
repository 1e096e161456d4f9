"""V0 equals the reference on random graphs. NNKILN_TEST_ROUNDS makes the tests longer."""

import os

import numpy as np
import pytest

from nnkiln.core.ops import RESCALE_ROUNDINGS
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from nnkiln.passes import optimize
from support.random_control import SHAPE, RandomControl
from support.random_layers import DTYPES, RandomLayers
from support.v0_original import assert_matches_reference, compiled, instructions

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "4"))


def generators(*names):
    return (RandomLayers(turn, *str(names).encode()) for turn in range(ROUNDS))


def check(random, *outputs):
    graph = random.b.graph(*outputs)
    data = compiled(optimize(graph))
    assert_matches_reference(graph, random.arrays, data)
    return instructions(data)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layers_that_feed_each_other(dtype):
    for random in generators(dtype):
        x = random.input(dtype, (random.between(1, 2), *(random.between(1, 9) for _ in range(3))))
        layers = [random.convolution, random.depthwise, random.pool, random.residual]
        y = random.pick(layers)(random.rearranged(random.pick(layers)(x)))
        check(random, y, x, y)


@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
@pytest.mark.parametrize("rounding", RESCALE_ROUNDINGS)
def test_matmul_i_requantises_only_with_its_own_rounding(rounding, dtype):
    """Scales that are powers of two, and small weights, make ties common."""
    for random in generators(rounding, dtype):
        x = random.input(dtype, (1, 6, 7, 3))
        kernel, window = random.window(x)
        weights = constant(random.rng.integers(-1, 2, (5, *kernel, 3)), INT8)
        bias = constant(random.rng.integers(-99, 99, 5) * [1, 1, 1, 1, 1000], INT32)
        sums = random.b.op("conv2d", x, weights, bias, input_zp=random.zero_point(dtype), **window)
        scale = 2.0 ** np.array([1, -1, -2, random.rng.uniform(-5, 0), -10])
        code = check(random, random.rescaled(sums, dtype, scale, rounding))
        widens = any(each.operands.get("dst_type") == "i64" for each in code)
        assert widens == (rounding != "double")
        assert [each.opcode.name for each in code].count("matmul_i") == 1


@pytest.mark.parametrize(("bias", "scale"), [(2**31 - 9, 2**-24), (70_000, 2**16), (0, 2**-32)])
def test_what_would_overflow_matmul_i_is_rescaled_apart(bias, scale):
    random = RandomLayers(0)
    operands = constant(random.values(INT8, (2, 1, 1, 9))), constant([bias], INT32)
    sums = random.b.op("conv2d", random.input(INT8, (1, 4, 4, 9)), *operands)
    check(random, random.rescaled(sums, INT8, scale, "double"))


@pytest.mark.parametrize("rounding", ["single", "double"])
def test_sums_of_64_bits_are_rescaled_exactly(rounding):
    for random in generators(rounding):
        x, shifts = random.input(INT64, (40, 63)), constant(range(63), INT8)
        random.arrays[0] >>= random.rng.integers(0, 64, x.shape)
        multipliers = constant(random.values(INT32, 63) & 0x7FFFFFFF)
        check(
            random, random.b.op("rescale", x, multipliers, shifts, dtype=INT64, rounding=rounding)
        )


def test_more_axes_than_the_machine_has():
    for random in generators("axes"):
        b, rank = random.b, random.between(5, 7)
        x = random.input(INT32, tuple(random.between(1, 3) for _ in range(rank)))
        y = b.op("add", x, random.input(INT32, tuple(random.pick([1, n]) for n in x.shape[1:])))
        y = b.transpose(y, random.rng.permutation(rank).tolist())
        y = b.op("pad", y, 7, padding=tuple((random.between(0, 1), 0) for _ in range(rank)))
        y = b.op("concat", y, b.op("reverse", y, axis=1), axis=random.between(0, rank - 1))
        size = tuple(random.between(1, n) for n in y.shape)
        y = b.op("slice", y, start=tuple(np.subtract(y.shape, size).tolist()), size=size)
        check(random, y, b.op("reduce_max", y, axis=2), b.op("argmax", x, axis=rank - 1))


@pytest.mark.parametrize("dtype", [INT8, INT16, INT64, FLOAT32], ids=str)
def test_each_way_to_gather(dtype):
    for random in generators(dtype):
        batches, rows, length = random.between(1, 2), random.between(1, 30), random.pick([1, 1, 3])
        values = random.input(dtype, (batches, rows, length))
        indices = random.rng.integers(0, rows, (batches, random.between(1, 12)), INT32)
        random.arrays.append(indices)
        unknown = random.b.input(INT32, indices.shape)
        ways = unknown, constant(indices), constant(indices[[0] * batches])
        check(random, *(random.b.op("gather", values, each) for each in ways))


@pytest.mark.parametrize("turn", range(2 * ROUNDS))
def test_nests_of_loops_and_branches(turn):
    random = RandomControl(turn)
    values = [random.input(INT8, SHAPE) for _ in range(2)]
    values += random.statement(values, depth=2)
    check(random, *values[-2:])
