"""Core graphs, compiled to kmodels and interpreted, against the reference."""

from collections import Counter

import numpy as np
import pytest

import nnkiln
from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.ir.graph import Origin, constant
from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE, container
from nnkiln.targets.stackvm.decoding import decode
from nnkiln.targets.stackvm.dialects import DIALECTS
from support import stackvm_cases
from support.core_cases import F32, F64, I32, I64
from support.outside import shared
from support.stackvm_cases import GRAPHS, OPS, fault

# Every op but these must be written for its commonest type.
NEVER_WRITTEN = {"atan2", "remainder"}


def written(graph, dialect=None):
    return MACHINE.write(graph, graph, Options(dialect))


def run(data, inputs):
    return MACHINE.program(data, Options())(inputs)


def functions(data):
    return Counter(each.opcode.function for each in decode(data).entry_code if each.opcode.function)


def is_right_or_refused(case, dialect):
    try:
        file = written(case.graph, dialect)
    except nnkiln.UnsupportedError as error:
        assert error.blockers
        for blocker in error.blockers:
            assert blocker.startswith(("node 0 (", "input ", "output ")), case
        return False
    assert fault(case, run(file.data, case.inputs), bool(file.notes)) is None, (case, dialect)
    return True


@pytest.mark.parametrize("op", sorted({case.name.partition("-")[0] for case in OPS}))
def test_each_case_is_right_or_refused_by_name(op):
    """The cases take turns among the dialects. `make conformance-nncase` runs all in nncase."""
    cases = [case for case in OPS if case.name.startswith(f"{op}-")]
    cases = cases[:: 1 + len(cases) // 7]
    turns = [*reversed(DIALECTS)] * len(cases)
    found = [is_right_or_refused(*pair) for pair in zip(cases, turns, strict=False)]
    assert any(found) or op in NEVER_WRITTEN


@pytest.mark.parametrize("number", [*range(24), -3, -2, -1])
def test_whole_graphs(number):
    dialect = DIALECTS[number % len(DIALECTS)]
    assert is_right_or_refused(GRAPHS[number], dialect) or dialect == "seed"


def test_a_network_changes_layout_once_and_fuses_its_clamps(tmp_path):
    nnkiln.load(shared("models/mlperf_resnet_f32.tflite")).save(tmp_path / "resnet.kmodel")
    data = (tmp_path / "resnet.kmodel").read_bytes()
    used = functions(data)
    assert (used["transpose"], used["conv2d"], used["copy"]) == (1, 10, 0)
    assert used["binary"] == 5  # three residual sums, and two steps of the softmax
    assert container.read(data).modules[0].pool_size("data") <= 3 * 32 * 32 * 16 * 4


def test_reshapes_and_transposes_that_cancel_cost_nothing():
    b = Builder()
    x = b.transpose(b.input(F32, (2, 3, 4)), (2, 0, 1))
    y = b.transpose(b.op("exp", b.reshape(x, (2, 2, 6))), (2, 0, 1))
    assert functions(written(b.graph(y)).data) == {"unary": 1}


def test_every_blocker_is_listed_with_its_layer():
    b = Builder(Origin(3, "ATAN2"))
    x, wide = b.input(F32, (4,)), b.input(F64, (4,))
    angle = b.op("atan2", x, x)
    b.origin = Origin(4, "GELU")
    error = b.op("erf", angle)
    b.origin = Origin(5, "EXP")
    with pytest.raises(nnkiln.UnsupportedError) as refusal:
        written(b.graph(error, b.op("exp", wide)), "1.0")
    assert refusal.value.blockers == (
        "node 3 (ATAN2): atan2 of float32: the machine has no instructions for it",
        "node 4 (GELU): erf of float32: dialect 1.0 has no erf",
        "node 5 (EXP): exp of float64: the machine computes in float32",
    )


@pytest.mark.parametrize("index", [-1, 3, 2**32])
def test_the_code_checks_an_index_that_comes_from_an_input(index):
    b = Builder(Origin(2, "GATHER"))
    rows = constant([[[5], [6], [7]]], F32)
    data = written(b.graph(b.op("gather", rows, b.input(I64, (1, 2))))).data
    assert run(data, [np.array([[2, 0]])])[0].ravel().tolist() == [7, 5]
    with pytest.raises(nnkiln.ExecutionError, match="reads at 0"):
        run(data, [np.array([[1, index]])])
    assert "outside an axis of size 3" in "\n".join(MACHINE.disassemble(data, Options()))


def test_integer_division_by_zero_fails():
    b = Builder()
    data = written(b.graph(b.op("intdiv", 7, b.input(I32, (2,))))).data
    with pytest.raises(nnkiln.ExecutionError):
        run(data, [np.array([1, 0], I32)])


def test_outputs_that_are_inputs_constants_or_repeated():
    b = Builder()
    x = b.input(F32, (2,))
    doubled = b.op("mul", x, 2)
    data = written(b.graph(x, doubled, doubled, constant([9], I32))).data
    outputs = run(data, [np.array([1, 3], F32)])
    assert [y.tolist() for y in outputs] == [[1, 3], [2, 6], [2, 6], [9]]


def test_more_shapes_than_registers():
    b = Builder()
    y = b.input(F32, (200,))
    for size in range(199, 1, -1):
        y = b.op("slice", b.reshape(y, (1, size + 1)), start=(0, 1), size=(1, size))
    assert run(written(b.graph(y)).data, [np.arange(200, dtype=F32)])[0].tolist() == [[198, 199]]


def test_a_quantised_layer_is_noted_and_nearly_exact():
    case = stackvm_cases.quantised_layer("double")
    file = written(case.graph)
    assert "no integer convolution" in file.notes[0]
    assert np.mean(run(file.data, case.inputs)[0] == evaluate(case.graph, case.inputs)[0]) > 0.99


def test_a_quantised_model_stays_straight_line_code(tmp_path):
    source = nnkiln.load(shared("models/mlperf_kws_int8.tflite"))
    assert source.save(tmp_path / "kws.kmodel")
    x = np.load(shared("models/inputs/mlperf_kws_sample_int8.npy"))
    got, wanted = (
        nnkiln.compile(model, target="reference")(x) for model in (tmp_path / "kws.kmodel", source)
    )
    assert np.abs(got.astype(int) - wanted).max() <= 2
