"""Every scalar opcode is executed."""

import pytest

from nnkiln import ExecutionError
from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE
from nnkiln.targets.stackvm.instructions import instruction_set
from support.stackvm_assembly import assembled, scalar_program
from support.stackvm_scalar_cases import CASES, IMPORTS

NAMES = [each.name for each in instruction_set("1.9").opcodes.values() if each.family != "tensor"]


def traced(data, executed):
    process = MACHINE.start(data, [], Options(imports=IMPORTS))
    while process.frames():
        executed.add(process.instruction().split()[0])
        process.step()
    return process.outputs()[0].item()


@pytest.mark.parametrize("name", NAMES)
def test_opcode(name):
    assert CASES.get(name), f"{name} has no case"
    for code, expected in CASES[name]:
        data, executed = assembled(scalar_program(code, isinstance(expected, float))), set()
        if isinstance(expected, str):
            with pytest.raises(ExecutionError, match=expected):
                traced(data, executed)
        else:
            assert traced(data, executed) == expected, code
        assert name in executed
        assert assembled("\n".join(MACHINE.disassemble(data, Options()))) == data
