"""A lowered instruction is, to the flags around it, one instruction on its own pipes."""

from dataclasses import replace

import numpy as np
import pytest

from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.lowering import lower
from nnkiln.targets.ascend.simulator.execution import Deadlock, run
from nnkiln.targets.ascend.text import parse_program
from support.ascend import covers
from support.ascend_programs import checked

X = np.arange(48, dtype=np.float32).reshape(6, 8)
# The two RESHAPEs need no flag between them, and use the same ones inside.
SEQUENCES = """
.chip 910b
.input "x" GM(0, f32[6,8])
.output "y" GM(512, f32[2,4,12])
.workspace "w" GM(1024, u8[1024])
.task "t" aiv0
    VIEW UB(0, f32[6,8]) <- GM(0, f32[6,8])
    SYNC_SRC source=S, target=V, event=1
    SYNC_DST source=S, target=V, event=1
    MULS UB(256, f32[6,8]) <- UB(0, f32[6,8]) scalar=2
    BAR_V
    RESHAPE UB(512, f32[4,12]), GM(1024, u8[192]) <- UB(0, f32[6,8])
    RESHAPE UB(768, f32[4,12]), GM(1536, u8[192]) <- UB(256, f32[6,8])
    SYNC_SRC source=V, target=MTE3, event=1
    SYNC_DST source=V, target=MTE3, event=1
    UB_COPY_OUT GM(512, f32[2,4,12]) <- UB(512, f32[2,4,12])
    BAR_ALL
    ATOMIC_RMW GM(512, f32[4,12]), UB(1024, u8[64]) <- GM(0, f32[4,12])
"""

CONVOLUTION = """
.chip 950
.input "x" GM(0, f16[1,20,4,4])
.input "w" GM(1024, f16[20,20,1,1])
.output "y" GM(2048, f32[1,20,4,4])
.task "t" aic0
    L1_COPY_IN_CONV L1(0, f16[1,20,4,4], layout=nc1hwc0) <- GM(0, f16[1,20,4,4])
    L1_COPY_IN_CONV L1(1024, f16[20,20,1,1], layout=fractal_z) <- GM(1024, f16[20,20,1,1])
    SYNC_SRC source=MTE2, target=M, event=1
    SYNC_DST source=MTE2, target=M, event=1
    CONV2D GM(2048, f32[1,20,4,4]), {scratch} <- {operands}
""".format(
    scratch="L0C(0, f32[8,16], layout=acc), L0A(0, f16[8,16], layout=nz), "
    "L0B(0, f16[16,16], layout=zn)",
    operands="L1(0, f16[1,20,4,4], layout=nc1hwc0), L1(1024, f16[20,20,1,1], layout=fractal_z)",
)

REQUEST = """
.chip 910b
.input "x" GM(0, f32[6,8])
.output "y" GM(512, f32[6,8])
.window "mailbox" GM(1024, i32[1])
.task "serve" cpu0
    SHMEM_WAIT_UNTIL <- GM(1024, i32[1]) value=7
.task "copy" aiv1 after=["serve"]
    DUPLICATE GM(512, f32[6,8]), UB(0, u8[64]) <- GM(0, f32[6,8])
.task "ask" {core}0
    {name} GM(1024, i32[1]) request={request}
"""
CALLS = {"AICPU_CALL_AIC": "aic", "AICPU_CALL_AIV": "aiv"}


@pytest.mark.parametrize("seed", range(8))
def test_values_under_any_ordering(seed):
    (y,) = run(checked(parse_program(SEQUENCES)), [X], seed)
    np.testing.assert_array_equal(y, [2 * X.reshape(4, 12)] * 2)


@pytest.mark.parametrize("text", [SEQUENCES, CONVOLUTION], ids=["vector", "cube"])
def test_the_checker_finds_nothing(text):
    assert check(lower(parse_program(text))) == []


def test_only_the_library_ids_are_added():
    code = lower(parse_program(SEQUENCES)).tasks[0].instructions
    assert {it.attrs["event"] for it in code if it.comment and "event" in it.attrs} == {0, 7}
    assert not any(it.opcode.lower for it in code)


def test_a_sequence_does_not_hide_a_missing_flag_around_it():
    program = parse_program(CONVOLUTION)
    (task,) = program.tasks
    bare = replace(task, instructions=tuple(it for it in task.instructions if not it.opcode.sync))
    findings = check(replace(program, tasks=(bare,)))
    assert any("race" in finding.message for finding in findings)


def test_every_executable_opcode_of_the_graph_has_a_case():
    covers({"graph"}, CALLS)


@pytest.mark.parametrize(("name", "core"), CALLS.items())
def test_a_control_cpu_gets_the_request(name, core):
    def result(request):
        text = REQUEST.format(core=core, name=name, request=request)
        return run(checked(parse_program(text)), [X])[0]

    np.testing.assert_array_equal(result(7), X)
    with pytest.raises(Deadlock):
        result(8)
