"""Core ops and random graphs as C, under the sanitizers. Ten rounds take every case."""

import os
import subprocess

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.ir.types import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT64, is_float
from nnkiln.passes import optimize
from support.closeness import assert_same
from support.core_cases import CASES, values
from support.graph_trials import Trial
from support.outside import tool
from support.portable_c import SANITIZED, STRICT, Batch, compile_c

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "1"))
SHARES = 10


def share_of_cases(number):
    """With the first case of each op, so that even one share leaves no op out."""
    firsts = {case.op: case for case in reversed(CASES)}.values() if number == 0 else ()
    return list({case.name: case for case in (*firsts, *CASES[number::SHARES])}.values())


def as_bits(results):
    """C leaves the sign and the payload of a NaN open."""
    return [
        np.where(np.isnan(y), np.nan, y).tobytes() if is_float(y.dtype) else y.tobytes()
        for outputs in results
        for y in outputs
    ]


@pytest.mark.parametrize("number", range(min(ROUNDS, SHARES)))
def test_core_ops_equal_the_reference(number, tmp_path):
    cases = share_of_cases(number)
    batch = Batch(tmp_path, [case.graph for case in cases])
    results = batch.run([case.inputs for case in cases], "clang", *SANITIZED)
    for case, outputs in zip(cases, results, strict=True):
        for got, expected in zip(outputs, evaluate(case.graph, case.inputs), strict=True):
            assert_same(case, got, expected)
    for compiler in ("gcc", "arm-none-eabi-gcc"):
        compile_c(compiler, *STRICT, "-fsyntax-only", batch.source)


@pytest.mark.parametrize("number", range(ROUNDS))
@pytest.mark.parametrize(("compiler", "most_bytes"), [("gcc", None), ("clang", 0)])
def test_random_graphs_equal_the_reference(number, compiler, most_bytes, tmp_path):
    first = 12 * number + 6 * (compiler == "clang")
    trials = [Trial.numbered(each) for each in range(first, first + 6)]
    batch = Batch(tmp_path, [optimize(trial.graph) for trial in trials], most_bytes)
    results = batch.run([trial.arrays for trial in trials], compiler, *SANITIZED)
    for trial, outputs in zip(trials, results, strict=True):
        print(trial)
        trial.assert_right(outputs)


def float_graph(dtype):
    b = Builder()
    x, y = b.input(dtype, (200,)), b.input(dtype, (200,))
    functions = [b.op(op, x) for op in ("exp", "sqrt", "floor")]
    return b.graph(b.op("sub", b.op("mul", x, y), x), b.op("remainder", x, y), *functions)


def test_floats_have_the_same_bits_however_they_are_compiled(tmp_path):
    """Outside its ISO modes GCC would fuse products and sums, and Clang would in all."""
    batch = Batch(tmp_path, [float_graph(FLOAT32), float_graph(FLOAT64)])
    inputs = [values(dtype, 2, 200, special=True) for dtype in (FLOAT32, FLOAT64)]
    expected = as_bits(batch.run(inputs, "gcc", "-O0"))
    for compiler, standard in (("gcc", "c99"), ("gcc", "gnu11"), ("clang", "gnu11")):
        results = batch.run(inputs, compiler, "-O2", "-march=native", f"-std={standard}")
        assert as_bits(results) == expected, (compiler, standard)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("gcc -ffast-math", "without -ffast-math"),
        ("arm-none-eabi-gcc -mbig-endian", "for a little-endian processor"),
    ],
)
def test_a_compiler_that_would_change_results_is_refused(command, message, tmp_path):
    compiler, flag = command.split()
    source = Batch(tmp_path, [float_graph(FLOAT32)]).source
    arguments = [tool(compiler), flag, "-fsyntax-only", source]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in done.stderr


def test_indices_and_fills_keep_their_64_bits_where_addresses_have_32(tmp_path):
    x, far = np.arange(8, dtype=INT8), 2**32 + 1
    rows, row = x.reshape(1, 4, 2), np.ones((1, 1, 2), INT8)
    lowest = np.full((1, 2, 2, 1), -(2**40), INT64)
    calls = [
        ("gather", [rows, np.array([[far]], INT64)], {}),
        ("scatter", [rows, np.array([[far]], INT64), row], {}),
        ("dynamic_slice", [x, np.array([far], UINT64)], {"size": (2,)}),
        ("dynamic_slice", [x, np.array([2 - far], INT64)], {"size": (2,)}),
        ("dynamic_update_slice", [np.zeros(4, INT32), np.ones(1, INT32), np.array([far])], {}),
        ("max_pool2d", [lowest], {"kernel": (2, 2), "pad": (1, 0, 1, 0)}),
    ]
    graphs = []
    for op, arrays, attrs in calls:
        b = Builder()
        graphs.append(b.graph(b.op(op, *(b.input(a.dtype, a.shape) for a in arrays), **attrs)))
    inputs = [arrays for _, arrays, _ in calls]
    gathered, scattered, *results = Batch(tmp_path, graphs).run(inputs, "gcc", *SANITIZED)
    assert "an index is outside an axis of size 4" in gathered
    assert "an index is outside an axis of size 4" in scattered
    expected = [[6, 7], [0, 1], [0, 0, 0, 1], lowest.tolist()]
    assert [y.tolist() for (y,) in results] == expected
