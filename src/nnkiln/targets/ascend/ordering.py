"""What must finish before what: the one definition that values, timing and the checker share.

Only the scalar pipe keeps its own work in order. Other work, on one pipe too, is ordered by flags,
barriers and the ends of tasks alone. The signals between ranks depend on data, and are not here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nnkiln.targets.ascend.chips import PIPES, SEMAPHORES, Chip
from nnkiln.targets.ascend.program import Core, Instruction, Program, Task


class Step(NamedTuple):
    """An instruction, or with none the start (index -1) or the end of a task."""

    task: Task
    position: int
    instruction: Instruction | None


@dataclass(slots=True)
class Flag:
    """The steps that set it and those that wait for it, in program order. They pair off in turn."""

    sets: list[int] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Ordering:
    steps: list[Step]  # in program order
    before: list[list[int]]  # for each step, those that must have finished
    flags: dict[Hashable, Flag]

    def never_signalled(self) -> list[int]:
        """The waits that no set pairs with, which therefore block for ever."""
        return [wait for flag in self.flags.values() for wait in flag.waits[len(flag.sets) :]]


def order(program: Program) -> Ordering:
    ordering = Ordering([], [], defaultdict(Flag))
    starts: dict[Task, int] = {}
    ends: dict[tuple[int, str], int] = {}
    last_on_core: dict[tuple[int, Core], int] = {}
    for task in program.tasks:
        starts[task] = len(ordering.steps)
        _add_task(ordering, task, program.chip)
        if (task.rank, task.core) in last_on_core:
            ordering.before[starts[task]].append(last_on_core[task.rank, task.core])
        ends[task.rank, task.name] = last_on_core[task.rank, task.core] = len(ordering.steps) - 1
    for task, start in starts.items():
        ordering.before[start] += [ends[task.rank, name] for name in task.after]
    for flag in ordering.flags.values():
        for setter, waiter in zip(flag.sets, flag.waits, strict=False):
            ordering.before[waiter].append(setter)
    return ordering


def _add_task(ordering: Ordering, task: Task, chip: Chip) -> None:
    def add(position: int, instruction: Instruction | None, before: list[int]) -> int:
        ordering.steps.append(Step(task, position, instruction))
        ordering.before.append(before)
        return len(ordering.steps) - 1

    pipes = PIPES[task.core.kind]
    # For each pipe: what its next instruction waits for, and what is not yet known to be done.
    gate = dict.fromkeys(pipes, add(-1, None, []))
    running: dict[str, list[int]] = {pipe: [] for pipe in pipes}

    def drained(*of: str) -> list[int]:
        return list({step: None for pipe in of for step in (gate[pipe], *running[pipe])})

    for position, instruction in enumerate(task.instructions):
        (first, last), sync = instruction.pipes, instruction.opcode.sync
        if sync == "barrier":
            held = pipes if first == "ALL" else (first,)
            step = add(position, instruction, drained(*held))
            for pipe in held:
                gate[pipe], running[pipe] = step, []
        elif sync in ("set", "cross_set"):
            step = add(position, instruction, drained(first))
            running[first] = [step]
            if first == "S":
                gate[first] = step
            for key in _flags_of(instruction, task, chip):
                ordering.flags[key].sets.append(step)
        elif sync:
            gate[first] = add(position, instruction, [gate[first]])
            for key in _flags_of(instruction, task, chip):
                ordering.flags[key].waits.append(gate[first])
        else:
            step = add(position, instruction, list({gate[first], gate[last]}))
            running[last].append(step)
            if last == "S":
                gate[last], running[last] = step, []
    add(len(task.instructions), None, drained(*pipes))


def _flags_of(instruction: Instruction, task: Task, chip: Chip) -> Iterator[Hashable]:
    """A flag between pipes lasts for one task. One in a cluster links its cube to a vector core."""
    attrs, is_set = instruction.attrs, instruction.opcode.sync == "cross_set"
    if instruction.opcode.sync in ("set", "wait"):
        yield task, attrs["source"], attrs["target"], attrs["event"]
        return
    towards_cube = is_set == (task.core.kind == "aiv")
    if task.core.kind == "aiv":
        yield task.rank, task.core.number, towards_cube, attrs["event"]
        return
    per_cluster = chip.cores["aiv"] // chip.cores["aic"]
    chosen, event = divmod(attrs["event"], SEMAPHORES)
    for member in (chosen,) if chip.signals_one_core else range(per_cluster):
        yield task.rank, task.core.number * per_cluster + member, towards_cube, event
