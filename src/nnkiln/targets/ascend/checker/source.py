"""The lowered program, and for reports, the way back to the instructions as they were written."""

from __future__ import annotations

from dataclasses import replace

from nnkiln.targets.ascend.lowering import lower
from nnkiln.targets.ascend.program import Instruction, Program, Task, place


class Source:
    def __init__(self, program: Program) -> None:
        self._origins: dict[Task, tuple[Task, list[int]]] = {}
        for task in program.tasks:
            parts = [
                (position, part)
                for position, it in enumerate(task.instructions)
                for part in _parts(it, task, program)
            ]
            lowered = replace(task, instructions=tuple(part for _, part in parts))
            self._origins[lowered] = task, [position for position, _ in parts]
        self.lowered = replace(program, tasks=tuple(self._origins))

    def position(self, task: Task, position: int) -> int:
        return self._origins[task][1][position]

    def place(self, task: Task, position: int) -> str:
        return place(self._origins[task][0], self.position(task, position))


def _parts(it: Instruction, task: Task, program: Program) -> tuple[Instruction, ...]:
    if not it.opcode.lower:
        return (it,)
    alone = replace(program, tasks=(replace(task, instructions=(it,)),))
    return lower(alone).tasks[0].instructions
