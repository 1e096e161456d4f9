"""A program's estimated time, and where it goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnkiln.ir.types import Array
from nnkiln.targets.ascend.chips import PIPES
from nnkiln.targets.ascend.costs import RATES
from nnkiln.targets.ascend.program import Instruction, Program, Task
from nnkiln.targets.ascend.simulator.timing import Timeline, prepare, schedule


class Layer(NamedTuple):
    name: str
    tasks: int
    cycles: float  # by which it ends later than the layers that end before it


class Span(NamedTuple):
    """An instruction on its pipe, or with none a whole task on its core."""

    task: Task
    instruction: Instruction | None
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Estimate:
    cycles: float
    microseconds: float | None  # None where the clock is not published
    launch_cycles: float  # with those of the layers, they add up to `cycles`
    layers: Sequence[Layer]
    # By kind of core and pipe. It is a mean over all such cores of all ranks, idle ones too.
    utilisation: Mapping[tuple[str, str], float]
    l2_hits: float | None


def estimate(program: Program, inputs: Sequence[Array] | None = None) -> Estimate:
    """The program must have been verified and lowered."""
    return summarize(schedule(prepare(program, inputs)))


def summarize(timeline: Timeline) -> Estimate:
    program, cycles = timeline.work.program, timeline.cycles
    chip, launch = program.chip, min(RATES[program.chip.name].launch, cycles)
    busy: dict[tuple[str, str], float] = defaultdict(float)
    ends: dict[str, list[float]] = defaultdict(list)
    for task, it, start, end in spans(timeline):
        if it:
            busy[task.core.kind, it.pipes[1]] += end - start
        else:
            ends[layer_of(task)].append(end)
    utilisation = {
        (kind, pipe): busy[kind, pipe] / (cycles * chip.cores[kind] * program.ranks)
        for kind, pipes in PIPES.items()
        for pipe in pipes
        if busy[kind, pipe]
    }
    layers, reached = [], launch
    for name in sorted(ends, key=lambda name: max(ends[name])):
        layers.append(Layer(name, len(ends[name]), max(ends[name]) - reached))
        reached = max(ends[name])
    microseconds = chip.megahertz and cycles / chip.megahertz
    return Estimate(cycles, microseconds, launch, layers, utilisation, timeline.l2_hits)


def spans(timeline: Timeline) -> Iterator[Span]:
    """Flags and barriers take no time of their own, and are left out."""
    task_start = 0.0
    for (task, position, it), start, end in zip(
        timeline.work.ordering.steps, timeline.starts, timeline.ends, strict=True
    ):
        if position < 0:
            task_start = start
        elif it is None:
            yield Span(task, None, task_start, end)
        elif end > start:
            yield Span(task, it, start, end)


def layer_of(task: Task) -> str:
    """The compiler names the layer in the comment of a task's first instruction."""
    comment = task.instructions[0].comment if task.instructions else ""
    stage, _, number = task.name.rpartition(".")
    return comment or (stage if stage and number.isdecimal() else task.name)
