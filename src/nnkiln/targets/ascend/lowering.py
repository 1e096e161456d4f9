"""Replaces each graph-level instruction by executable ones, ordered among themselves.

From outside, the sequence is as one instruction: it waits on that instruction's pipes, and the last
of them can signal that all of it is done.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnkiln.errors import within
from nnkiln.targets.ascend.chips import EVENT_IDS, PIPES, Chip
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.opcodes.synchronization import BARRIERS
from nnkiln.targets.ascend.program import Instruction, Program, Task, place

_REQUEST, _REPLY = 0, EVENT_IDS - 1  # the library's ids


def lower(program: Program) -> Program:
    """The program must have been verified. Markers stay, and tasks with nothing to lower too."""
    return replace(program, tasks=tuple(_lower_task(task, program.chip) for task in program.tasks))


def _lower_task(task: Task, chip: Chip) -> Task:
    if not any(it.opcode.lower for it in task.instructions):
        return task
    code: list[Instruction] = []
    for position, it in enumerate(task.instructions):
        if it.opcode.lower is None:
            code.append(it)
            continue
        with within(place(task, position)):
            parts = it.opcode.lower(chip, it)
            sequence = _in_sequence(parts, it.pipes, PIPES[task.core.kind])
            code += (replace(each, comment=f"from {it.opcode.name}") for each in sequence)
    return replace(task, instructions=tuple(code))


def _in_sequence(
    parts: Sequence[Instruction], outside: tuple[str, str], of_core: Sequence[str]
) -> Iterator[Instruction]:
    """An outside pipe that the core lacks leaves the parts on their own pipes."""
    if not parts:
        return
    for pipe in dict.fromkeys(outside):
        if pipe in of_core and pipe not in parts[0].pipes:
            yield from _handshake(pipe, parts[0].pipes[0])
    yield parts[0]
    for earlier, later in itertools.pairwise(parts):
        source = earlier.pipes[1]
        yield from _drain(source) if source in later.pipes else _handshake(source, later.pipes[0])
        yield later
    if outside[1] in of_core and outside[1] != parts[-1].pipes[1]:
        yield from _handshake(parts[-1].pipes[1], outside[1])


def _handshake(source: str, target: str) -> Iterator[Instruction]:
    """The reply keeps the next use of either flag from setting it before it has been cleared."""
    for setter, waiter, event in ((source, target, _REQUEST), (target, source, _REPLY)):
        for name in ("SYNC_SRC", "SYNC_DST"):
            yield instruction(name, source=setter, target=waiter, event=event)


def _drain(pipe: str) -> Iterator[Instruction]:
    """A pipe without a barrier of its own waits for itself by way of the scalar pipe."""
    if pipe in BARRIERS:
        yield instruction(BARRIERS[pipe])
    elif pipe != "S":
        yield from _handshake(pipe, "S")
