"""The row of an opcode that is lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.table import Opcode
from nnkiln.targets.ascend.program import Instruction


def lowered(
    name: str,
    family: str,
    core: str,
    pipes: str | Callable[[Instruction], str],
    signature: str,
    meaning: str,
    parts: Callable[[Instruction], Sequence[Instruction]],
    **fields: Any,
) -> Opcode:
    """`signature` is like "GM UB? <- GM". The verifier checks the parts, and so the operands."""
    outputs, _, inputs = signature.partition(" <- ")

    def lower(_: Chip, it: Instruction) -> Sequence[Instruction]:
        return parts(it)

    return Opcode(name, family, core, pipes, inputs, outputs, meaning, lower=lower, **fields)
