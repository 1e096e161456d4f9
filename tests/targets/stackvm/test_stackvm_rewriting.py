"""A kmodel's code, taken from one dialect to another."""

import numpy as np
import pytest

import nnkiln
from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Origin
from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE, container
from nnkiln.targets.stackvm.dialects import DIALECTS
from nnkiln.targets.stackvm.notes import notes_of
from support.core_cases import F32
from support.outside import shared
from support.stackvm_cases import GRAPHS, fault, swapping_loop


def rewritten(data, dialect):
    return MACHINE.rewrite(data, Options(), Options(dialect)).data


def compiled(graph, dialect):
    return MACHINE.write(graph, graph, Options(dialect)).data


def code(data):
    return container.read(data).modules[0].section(".text")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_real_file_gives_its_recorded_outputs_in_every_dialect(dialect):
    path = shared("samples/kmodel/kws_f32_v1_0.kmodel")
    data = rewritten(path.read_bytes(), dialect)
    (got,) = MACHINE.program(data, Options(dialect))([np.load(path.with_suffix(".in0.npy"))])
    np.testing.assert_allclose(got, np.load(path.with_suffix(".out0.npy")), atol=1e-5)


def test_going_back_restores_the_code():
    data = shared("samples/kmodel/mixops_f32_v1_1.kmodel").read_bytes()
    older = rewritten(data, "1.0")
    assert len(code(older)) < len(code(data))
    assert code(rewritten(older, "1.1")) == code(data)


@pytest.mark.parametrize("case", [*GRAPHS[:8], swapping_loop()], ids=str)
@pytest.mark.parametrize("dialect", ["1.3", "1.9"])
def test_compiled_code_keeps_its_meaning_and_its_layers(case, dialect):
    source = compiled(case.graph, "1.0")
    data = rewritten(source, dialect)
    assert fault(case, MACHINE.program(data, Options(dialect))(case.inputs), False) is None
    before, after = (notes_of(container.read(each)) for each in (source, data))
    assert (after.dialect, [*after.layers.values()]) == (dialect, [*before.layers.values()])


def test_equal_and_matmul_change_their_form():
    b = Builder(Origin(0, "EQUAL"))
    x = b.input(F32, (1, 2, 2))
    graph = b.graph(b.op("equal", b.op("matmul", x, x, dtype=F32), x), b.op("sigmoid", x))
    inputs = [np.array([[[1, 1], [0, 1]]], F32)]
    older = rewritten(compiled(graph, "1.9"), "1.3")
    for data, dialect in ((older, "1.3"), (rewritten(older, "1.8"), "1.8")):
        same, _ = MACHINE.program(data, Options(dialect))(inputs)
        assert same.tolist() == [[[True, False], [True, True]]]


def test_all_that_the_other_dialect_lacks_is_listed():
    b = Builder()
    x = b.input(F32, (2, 2, 2))
    graph = b.graph(b.op("greater", b.op("erf", b.op("matmul", x, x, dtype=F32)), x))
    with pytest.raises(nnkiln.UnsupportedError) as refusal:
        rewritten(compiled(graph, "1.9"), "1.4")
    assert [blocker.partition(": ")[2] for blocker in refusal.value.blockers] == [
        "dialect 1.4 has no batch axis in matmul",
        "dialect 1.4 has no erf",
        "dialect 1.4 has no tensor.equal with compare_op greater",
    ]
