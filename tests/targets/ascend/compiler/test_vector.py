"""What runs on the vector cores, against the reference: it is right, or is refused by name."""

import itertools
import re

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.core.ops import OPS, RESCALE_ROUNDINGS, Kind
from nnkiln.errors import ExecutionError, UnsupportedError
from nnkiln.ir.graph import constant
from nnkiln.ir.types import is_float, limits
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler import compile_program
from nnkiln.targets.ascend.simulator.execution import run
from nnkiln.targets.ascend.verifier import verify
from support.closeness import assert_same
from support.core_cases import BF16, BOOL, CASES, F16, F32, I8, I16, I32, U8, U16

VECTOR_TYPES = {BOOL, I8, U8, I16, U16, I32, F16, BF16, F32}
# With those types, nothing else may be refused.
REASONS = {
    **dict.fromkeys(("if", "while", "check", "variable", "assign"), "no core can do"),
    "intdiv": "division by zero",
    "rescale": "as constants|33 bits|only for results of 8 or 16 bits",
    "scatter": "by (mul|maximum|minimum)|uint16 by add",
}
VECTOR_CASES = [case for case in CASES if OPS[case.op].kind is not Kind.CONTRACTION]


def chip_for(seed):
    return list(CHIPS.values())[seed % len(CHIPS)]


def executed(graph, inputs, chip, checker=check):
    program = compile_program(graph, graph, chip)
    assert not checker(program)
    return program, run(program, inputs, seed=1)


def agrees(b, result, inputs, chip, tolerance=0):
    graph = b.graph(result)
    program, (got,) = executed(graph, inputs, chip)
    (expected,) = evaluate(graph, inputs)
    scale = np.abs(expected).max() if tolerance else 0
    np.testing.assert_allclose(got, expected, 0, tolerance * scale, strict=True)
    return program


def opcodes(program):
    return [it.opcode.name for task in program.tasks for it in task.instructions]


def any_integers(random, dtype, shape):
    """Of every length, with both extremes."""
    least, most = limits(dtype)
    x = random.integers(least, most, shape, endpoint=True)
    x >>= random.integers(0, 8 * dtype.itemsize, shape)
    x.flat[:2] = least, most
    return x.astype(dtype)


@pytest.mark.parametrize("op", sorted({case.op for case in VECTOR_CASES}))
def test_core_cases(op):
    """The chips take turns."""
    for number, case in enumerate(case for case in VECTOR_CASES if case.op == op):
        # A Fourier transform is a product, which the last chip's cube rounds to float16.
        chip = chip_for(number % 2 if "fft" in op else number)
        try:
            _, results = executed(case.graph, case.inputs, chip, verify)
        except UnsupportedError as error:
            causes = [dtype.name for dtype in case.dtypes - VECTOR_TYPES]
            causes += [REASONS[op]] if op in REASONS else []
            assert any(re.search(cause, str(error)) for cause in causes), (case.name, error)
            continue
        # The vector unit may take either zero for the greater.
        signed_zeros = op not in ("maximum", "minimum", "clamp")
        for got, expected in zip(results, evaluate(case.graph, case.inputs), strict=True):
            assert_same(case, got, expected, signed_zeros)


@pytest.mark.parametrize("seed", range(7))
@pytest.mark.parametrize("rounding", RESCALE_ROUNDINGS)
def test_rescale_on_both_sides_of_its_steps(rounding, seed):
    random, b = np.random.default_rng(seed), Builder()
    dtype, channels = (I8, U8, I16, U16 if rounding.startswith("float") else I32)[seed % 4], 5
    shift = random.integers(20, 45, channels) if seed < 4 else random.integers(0, 63, channels)
    multiplier = random.integers(2**30, 2**31, channels) >> random.choice([0, 0, 12, 31], channels)
    scale = np.ldexp(multiplier + random.random(channels), -shift)
    operands = constant(multiplier, I32), constant(shift, I8)
    if rounding.startswith("float"):
        operands = constant(scale, rounding.partition("_")[0]), constant(0, I8)
    zeros = {"input_zp": int(random.integers(-99, 99)) * (seed in (1, 4, 6)), "output_zp": seed * 9}
    levels = any_integers(random, dtype, (300, 1)) - (zeros["output_zp"] + 0.5)
    steps = levels // scale + zeros["input_zp"]
    x = np.concatenate([steps - 1, steps, steps + 1, any_integers(random, I32, (99, channels))])
    x = x.clip(*limits(I32)).astype(I32)
    y = b.op("rescale", b.input(I32, x.shape), *operands, dtype=dtype, rounding=rounding, **zeros)
    agrees(b, y, [x], chip_for(seed))


@pytest.mark.parametrize("scale", [0.3, 1 / 6, 0.7, 1 / 98, 0.5, 2.3, 1 / 3 / 2**20, 0])
def test_products_that_float64_rounds_up_to_a_tie(scale):
    x = np.arange(-3000, 3000, dtype=I32) << (19 if 0 < scale < 1e-3 else 0)
    for dtype in (I8, I16):
        b, operands = Builder(), (constant(scale, np.float64), constant(0, I8))
        y = b.op("rescale", b.input(I32, x.shape), *operands, dtype=dtype, rounding="float64_away")
        agrees(b, y, [x], CHIPS["910b"])


@pytest.mark.parametrize("shift", [1, 2, 14, 16, 30, 31, 32, 33, 47, 62, 63])
def test_mul_with_a_shift(shift):
    random, b = np.random.default_rng(shift), Builder()
    x, y = any_integers(random, I32, (60, 1)), any_integers(random, I32, (60,))
    factors = b.input(I32, x.shape), b.input(I32, y.shape) if shift % 2 else constant(y)
    agrees(b, b.op("mul", *factors, shift=shift), [x, y][: 1 + shift % 2], chip_for(shift))


def test_clz_around_each_power_of_two():
    x = ((1 << np.arange(33))[:, None] + np.arange(-2, 3)).astype(I32)
    b = Builder()
    agrees(b, b.op("clz", b.input(I32, x.shape)), [x], CHIPS["910b"])


@pytest.mark.parametrize("dtype", [I8, U16, I32])
def test_intdiv_by_constants(dtype):
    random, b = np.random.default_rng(0), Builder()
    x, y = any_integers(random, dtype, (50, 1)), any_integers(random, dtype, (50,)) | 1
    y[2] = ~dtype.type(0)
    agrees(b, b.op("intdiv", b.input(dtype, x.shape), constant(y)), [x], CHIPS["910b"])


def random_step(b, random, values):
    x, y = values[-1], values[random.integers(len(values))]
    axis = int(random.integers(len(x.shape)))
    steps = [
        lambda: b.op(str(random.choice(["add", "sub", "maximum", "minimum"])), x, y),
        lambda: b.cast(b.op("mul", x, y), x.dtype),
        lambda: b.op("select", b.op("greater", x, y), y, b.op("negate", x)),
        lambda: b.op("clamp", x, low=1, high=90),
        lambda: b.op(str(random.choice(["reduce_max", "reduce_min"])), x, axis=axis),
        lambda: b.op("add", b.op("reduce_sum", x, axis=axis), y),
        lambda: b.op("reverse", x, axis=axis),
    ]
    if not is_float(x.dtype):
        steps += [
            lambda: b.op(str(random.choice(["logical_left_shift", "logical_right_shift"])), x, y),
            lambda: b.op("bitwise_xor", b.op("clz", x), y),
            lambda: b.cast(b.op("abs", b.cast(x, I8)), x.dtype),
        ]
    return steps[random.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(25))
def test_random_chains_of_broadcast_and_transposed_operands(seed):
    random, b = np.random.default_rng(seed), Builder()
    dtype = (F32, I32, I8, U16, I16)[seed % 5]
    shape = random.choice([1, 2, 3, 9, 33], seed % 4 + 1)
    values, inputs = [], []
    for own in (np.where(random.random(len(shape)) < share, 1, shape) for share in (0.5, 0.3, 0)):
        perms = random.permutation(len(shape))
        stored = own[np.argsort(perms)].tolist()
        inputs.append(random.integers(-200, 200, stored).astype(dtype))
        values.append(b.transpose(b.input(dtype, stored), perms.tolist()))
    for _ in range(7):
        values.append(random_step(b, random, values))
    agrees(b, values[-1], inputs, chip_for(seed), 1e-5 * is_float(dtype))


@pytest.mark.parametrize("seed", range(18))
def test_windows_that_span_several_tiles(seed):
    random, b = np.random.default_rng(seed), Builder()
    dtype, shape = (F32, I8)[seed % 2], (1 + seed % 2, *random.integers(12, 40, 3).tolist())
    x = random.integers(-128, 128, shape).astype(dtype)
    kernel, stride, dilation = (tuple(random.integers(1, 4, 2).tolist()) for _ in range(3))
    window = {"stride": stride, "pad": tuple(random.integers(0, np.repeat(kernel, 2)).tolist())}
    zero = {"input_zp": 0 if is_float(dtype) else -7}
    image = b.input(dtype, shape)
    if seed < 10:
        weights = random.integers(-99, 99, (*kernel, shape[3], 1 + seed // 8))
        bias = constant(np.arange(weights[0, 0].size), F32 if is_float(dtype) else I32)
        operands = image, constant(weights, dtype), bias
        y = b.op("depthwise_conv2d", *operands, dilation=dilation, **window, **zero)
    elif seed < 14:
        y = b.op("avg_pool2d", image, kernel=kernel, **window, **zero)
    else:
        y = b.op("max_pool2d", image, kernel=kernel, **window)
    y = b.op("clamp", y, low=-100, high=120)
    agrees(b, y, [x], chip_for(seed), 1e-6 * is_float(dtype))


@pytest.mark.parametrize(
    ("op", "shape"),
    list(itertools.product(["reduce_sum", "reduce_min", "argmax"], [(2, 70_001), (1, 1009, 3)])),
)
def test_an_axis_that_no_tile_can_hold(op, shape):
    b, x = Builder(), any_integers(np.random.default_rng(0), I32, shape)[:, ::-1]
    agrees(b, b.op(op, b.input(I32, shape), axis=1), [x], CHIPS["kirin9030"])


def test_a_sort_of_int32_keeps_ties_in_order():
    random, b = np.random.default_rng(0), Builder()
    x = random.choice(any_integers(random, I32, 150), (2, 3, 200))
    agrees(b, b.op("argsort", b.input(I32, x.shape), count=120), [x], CHIPS["910b"])


def softmax(shape):
    b = Builder()
    x = b.input(F32, shape)
    powers = b.op("exp", b.op("sub", x, b.op("reduce_max", x, axis=1)))
    y = b.op("divide", powers, b.op("reduce_sum", powers, axis=1))
    return b, y, [np.random.default_rng(0).normal(0, 3, shape).astype(F32)]


def test_a_softmax_stays_in_ub_with_its_broadcasts_inlined():
    names = opcodes(agrees(*softmax((2, 50)), CHIPS["910b"], 1e-6))
    work = [name for name in names if not name.startswith(("SYNC", "BAR"))]
    assert work == "UB_COPY_IN ROWMAX_SINGLE SUB EXP ROWSUM_SINGLE DIV UB_COPY_OUT".split()  # noqa: SIM905


def test_much_work_is_shared_between_cores():
    program = agrees(*softmax((512, 500)), CHIPS["910b"], 1e-6)
    assert len({task.core for task in program.tasks}) == len(program.tasks) >= 8


def test_one_core_loads_into_two_buffers_in_turn():
    (task,) = agrees(*softmax((512, 500)), CHIPS["kirin9030"], 1e-6).tasks
    places = [it.output.address for it in task.instructions if it.opcode.name == "UB_COPY_IN"]
    assert len(places) > 4
    assert places[0] != places[1]
    assert places[2:] == places[:-2]


@pytest.mark.parametrize("index", [-1, 700])
def test_a_large_gather_and_an_index_outside_it(index):
    random, b = np.random.default_rng(0), Builder()
    inputs = [random.random((2, 700, 90), F32), random.integers(0, 700, (2, 600))]
    y = b.op("gather", *(b.input(x.dtype, x.shape) for x in inputs))
    program = agrees(b, y, inputs, CHIPS["950"])
    inputs[1][1, 77] = index
    with pytest.raises(ExecutionError, match=f"index {index} is out of range"):
        run(program, inputs)


def test_of_many_updates_to_one_row_the_last_stays():
    random, b = np.random.default_rng(0), Builder()
    rows = random.integers(0, 30, (2, 400)).astype(I32)
    inputs = [random.random((2, 40, 100), F32), rows, random.random((2, 400, 100), F32)]
    y = b.op("scatter", *(b.input(x.dtype, x.shape) for x in inputs))
    agrees(b, y, inputs, CHIPS["kirin9030"])
