"""What the compiled code looks like, and how it fails."""

import math

import numpy as np
import pytest

import nnkiln
from nnkiln.api import graph_at
from nnkiln.core import control
from nnkiln.core.builder import Builder
from nnkiln.errors import ExecutionError
from nnkiln.ir.graph import Origin, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT8, INT32, INT64
from nnkiln.limits import Limits
from nnkiln.targets.machine import Options
from nnkiln.targets.v0 import MACHINE, container
from nnkiln.targets.v0.instructions import INSTRUCTIONS
from nnkiln.targets.v0.operands import Constant
from support.outside import shared
from support.v0_original import (
    OPTIONS,
    assert_matches_reference,
    compiled,
    instructions,
    run_as_the_original,
)


def applied(op, *arrays, **attrs):
    b = Builder(Origin(4, "LAYER"))
    graph = b.graph(*b.results(op, *(b.input(x.dtype, x.shape) for x in arrays), **attrs))
    return run_as_the_original(compiled(graph), arrays)


def test_a_long_chain_needs_few_locals_and_little_memory():
    b, size = Builder(), 10_000
    x = b.input(INT32, (size,))
    for step in range(100):
        x = b.op("add", x, step)
    data = compiled(b.graph(x))
    assert container.read(data).functions[0].local_count == 3
    run = MACHINE.program(data, Options(limits=Limits(memory=8 * 4 * size)))
    assert (run([np.zeros(size, INT32)])[0] == sum(range(100))).all()
    assert not MACHINE.check(data, OPTIONS)


def test_weights_are_stored_once_and_as_bytes():
    b, weights = Builder(), np.random.default_rng(0).integers(-127, 128, (64, 3, 3, 64), INT8)
    images = [b.input(INT8, (1, 3, 3, 64)) for _ in range(3)]
    sums = [b.op("conv2d", x, constant(weights), constant([0], INT32)) for x in images]
    assert len(compiled(b.graph(*sums))) < 1.1 * weights.nbytes


def test_a_loop_updates_its_own_copy_in_place():
    b = Builder()
    x = b.input(INT32, (6,))

    def body(inner, turn, rows):
        at = inner.reshape(inner.cast(turn, INT32), (1,))
        return [inner.op("dynamic_update_slice", rows, at, at)]

    graph = b.graph(*control.for_loop(b, 4, [x], body), x)
    assert_matches_reference(graph, [np.full(6, 9, INT32)])
    names = [each.opcode.name for each in instructions(compiled(graph))]
    assert "clone" not in names[names.index("cond_br") :]


ROWS = np.zeros((1, 3, 2), INT8)
SCALE = {"dtype": INT8, "rounding": "single"}
FAILURES = [
    ("gather", [ROWS, np.array([[0, 3]], INT32)], {}, "an index is outside an axis of size 3"),
    ("gather", [ROWS, np.array([[2**32]], INT64)], {}, "an index is outside"),
    ("gather", [ROWS[:, :0], np.array([[0]], INT32)], {}, "an index is outside"),
    ("scatter", [ROWS, np.array([[0, 1, -1]], INT32), ROWS], {}, "an index is outside"),
    ("intdiv", [np.int32([1, 2]), np.int32([1, 0])], {}, "division by zero"),
    ("check", [np.array([True, False])], {"message": "not so"}, "not so"),
    ("rescale", [np.int32([1]), np.int32([-1]), np.int8([3])], SCALE, "the multiplier must be"),
    ("rescale", [np.int32([1]), np.int32([1]), np.int8([63])], SCALE, "the shift must be"),
]


@pytest.mark.parametrize(("op", "arrays", "attrs", "message"), FAILURES)
def test_a_failure_names_the_layer_and_the_cause(op, arrays, attrs, message):
    with pytest.raises(ExecutionError, match=rf"node 4 \(LAYER\): {message}"):
        applied(op, *arrays, **attrs)


@pytest.mark.parametrize(("dtype", "bits"), [(FLOAT32, INT32), (FLOAT64, INT64)], ids=str)
def test_square_roots_are_correctly_rounded(dtype, bits):
    infinity = np.array(np.inf, dtype).view(bits)
    x = np.random.default_rng(0).integers(0, infinity, 50_000, bits).view(dtype)
    np.testing.assert_array_equal(*applied("sqrt", x), np.sqrt(x))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_erf_is_accurate_everywhere(dtype):
    x = np.concatenate([np.linspace(-7, 7, 3001), np.geomspace(1e-30, 1e30, 500)]).astype(dtype)
    expected = [math.erf(each) for each in x.tolist()]
    tolerance = {FLOAT32: 2e-7, FLOAT64: 1e-13}[dtype]
    np.testing.assert_allclose(*applied("erf", x), expected, rtol=tolerance)


def test_remainders_are_exact_however_large_the_quotient():
    x, y = np.float32([3e38, -1e20, 1e-40, 7]), np.float32([1e-3, 3, 3e-44, np.inf])
    np.testing.assert_array_equal(*applied("remainder", x, y), np.fmod(x, y))


def test_a_real_model_stays_within_what_the_original_defined():
    graph = graph_at(nnkiln.load(shared("models/mlperf_kws_int8.tflite")), "optimized")
    x = np.random.default_rng(0).integers(-128, 128, graph.inputs[0].shape, INT8)
    assert_matches_reference(graph, [x])


@pytest.mark.parametrize(
    ("x", "line"),
    [
        (np.int32([32, 0]), ("sll", 0, 0, 1)),
        (np.int32([1, 1]), ("add_i", 0, 1, 1)),
        (np.int32([1, 1, 1]), ("add_i", 0, 0, 1)),
        (np.int32([-(2**31), 0]), ("abs_i", 0, 1)),
        (np.int32([1, 1]), ("clamp_i_u", 0, 0, 0, 1)),
        (np.float32([3e9, 0]), ("convert_s_s", "f32", 0, "i32", 1)),
    ],
)
def test_relying_on_more_than_the_original_would_be_noticed(x, line):
    lines = ("constant", Constant.of(x), 0), ("alloc_heap", 0, "i32", (2,), (), 1), line
    code = INSTRUCTIONS.encode(INSTRUCTIONS.instruction(*each) for each in (*lines, ("return", ())))
    main = container.Function("main", local_count=2, code=code)
    data = container.write(container.Emod("module", (main,)))
    assert not MACHINE.program(data, OPTIONS)([])
    with pytest.raises(AssertionError):
        run_as_the_original(data, [])
