"""Loops, branches and state, where buffers live longer than in straight code."""

import numpy as np
import pytest

from nnkiln.core import control
from nnkiln.core.builder import Builder
from nnkiln.core.text import from_text
from nnkiln.errors import ExecutionError
from nnkiln.ir.graph import constant
from nnkiln.ir.types import BOOL, INT8, INT32
from nnkiln.passes import optimize
from nnkiln.targets import native, reference
from nnkiln.targets.native.processors import host
from support.native import assert_matches_reference
from support.random_control import SHAPE, RandomControl

both_targets = pytest.mark.parametrize("target", [reference, native], ids=["reference", "native"])


@pytest.mark.parametrize("turn", range(40))
def test_random_nests(turn):
    random = RandomControl(turn)
    values = [random.input(INT8, SHAPE) for _ in range(2)]
    for _ in range(2):
        values += random.statement(values, depth=2)
    graph = random.b.graph(*values[-2:])
    assert_matches_reference(graph, host(), random.arrays, optimize(graph))


def test_a_row_is_updated_without_copying_the_rest():
    b = Builder()

    def step(inner, index, rows):
        start = inner.op("concat", inner.reshape(index, (1,)), constant([0], INT32), axis=0)
        row = inner.op("add", first_row, index)
        return [inner.op("dynamic_update_slice", rows, row, start)]

    first_row, rows = b.input(INT32, (1, 64)), b.input(INT32, (500, 64))
    graph = b.graph(*control.for_loop(b, 500, [rows], step))
    program = native.compile_graph(graph)
    result = program.call(np.ones((1, 64), INT32), np.zeros((500, 64), INT32))
    assert result[:, 7].tolist() == list(range(1, 501))
    assert program.arena_bytes < 1.1 * rows.type.nbytes


@both_targets
def test_variables_swap_and_survive_a_failed_call(target):
    graph = from_text("""
        graph main(%ok: bool[]) {
          %a = variable(int32[2](1, 2), name="a")
          %b = variable(int32[2](3, 4), name="b")
          %reversed = reverse(%b, axis=0)
          assign(%reversed, name="a")
          assign(%a, name="b")
          check(%ok, message="refused")
          return %a
        }""")
    call = target.compile_graph(graph).call
    assert [call(np.array(True)).tolist() for _ in range(2)] == [[1, 2], [4, 3]]
    with pytest.raises(ExecutionError, match="refused"):
        call(np.array(False))
    assert [call(np.array(True)).tolist() for _ in range(2)] == [[2, 1], [3, 4]]


@both_targets
def test_a_failure_counts_only_in_the_branch_that_is_taken(target):
    b = Builder()
    one, zero = constant(1, INT32), constant(0, INT32)
    divides = b.input(BOOL, ())
    results = control.branch(
        b, divides, lambda inner: [inner.op("intdiv", one, zero)], lambda _: [one]
    )
    call = target.compile_graph(optimize(b.graph(*results))).call
    assert call(np.array(False)) == 1
    with pytest.raises(ExecutionError, match="zero"):
        call(np.array(True))
