"""The table of instructions of each dialect.

A tensor instruction is named `tensor.conv2d`, and has `function == "conv2d"`. In an instruction's
operands a register is its number, an enumeration its word ("f32", "add"), and a flag a bool.
`instruction.opcode.popped(instruction.operands)` names what it takes from the stack.
"""

from __future__ import annotations

import functools

from nnkiln.targets.bytecode.encoding import InstructionSet
from nnkiln.targets.stackvm.dialects import dialect_named
from nnkiln.targets.stackvm.rows import StackOpcode
from nnkiln.targets.stackvm.scalar_instructions import scalar_opcodes
from nnkiln.targets.stackvm.tensor_instructions import tensor_opcodes


@functools.cache
def instruction_set(dialect: str) -> InstructionSet[StackOpcode]:
    dialect = dialect_named(dialect)
    return InstructionSet((*scalar_opcodes(dialect), *tensor_opcodes(dialect)))
