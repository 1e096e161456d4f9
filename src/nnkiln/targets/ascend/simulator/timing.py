"""When each step starts and ends, if it starts as soon as its order and its pipe allow."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnkiln.errors import OptionError
from nnkiln.ir.types import Array
from nnkiln.targets.ascend.costs import RATES
from nnkiln.targets.ascend.ordering import Ordering, order
from nnkiln.targets.ascend.program import Instruction, Program, place
from nnkiln.targets.ascend.simulator.execution import Deadlock, Execution
from nnkiln.targets.ascend.simulator.traffic import Traffic
from nnkiln.targets.ascend.tiles import Tile

_INDEXED_FAMILIES = ("gather-scatter", "shmem", "moe")

Accesses = list[tuple[Tile, bool]]  # of GM, each with whether it is a write


class Work(NamedTuple):
    """All that timing needs to know of a program, apart from the chip's rates."""

    program: Program
    ordering: Ordering
    after: list[list[int]]  # for each step, those that wait for its results
    queued: list[int | None]  # the one that takes its pipe or its core next
    accesses: dict[int, Accesses]
    has_run: bool  # for its values


@dataclass(frozen=True, slots=True)
class Timeline:
    """For each step, the cycles at which it took its pipe and gave it back."""

    work: Work
    starts: list[float]
    ends: list[float]
    cycles: float
    l2_hits: float | None  # of the lines that were read


def depends_on_data(program: Program) -> bool:
    """Whether values decide what it accesses in GM, or how long it waits."""
    return any(
        it.opcode.family in _INDEXED_FAMILIES and (it.opcode.awaits or _operands_in_gm(it))
        for task in program.tasks
        for it in task.instructions
    )


def prepare(program: Program, inputs: Sequence[Array] | None = None) -> Work:
    """The program must have been verified and lowered. `inputs` matter if it depends on data."""
    if has_run := depends_on_data(program):
        if inputs is None and program.with_role("input"):
            raise OptionError("the time of this program depends on its inputs, so it needs some")
        ordering, accesses = _executed(Execution(program, inputs or ()))
    else:
        ordering = order(program)
        accesses = {
            step: found
            for step, (_, _, it) in enumerate(ordering.steps)
            if it and not it.opcode.sync and (found := _operands_in_gm(it))
        }
    after: list[list[int]] = [[] for _ in ordering.steps]
    queued: list[int | None] = [None] * len(after)
    last: dict[object, int] = {}  # by pipe of a task, and by core
    for step, (task, position, it) in enumerate(ordering.steps):
        before = ordering.before[step]
        if it is None and position >= 0:
            last[task.rank, task.core] = step
        elif it is None:
            if (previous := last.get((task.rank, task.core))) is not None:
                # A core goes from one task to the next without asking the control CPUs.
                queued[previous], before = step, [each for each in before if each != previous]
        elif not it.opcode.sync:
            pipe = task, it.pipes[1]
            if pipe in last:
                queued[last[pipe]] = step
            last[pipe] = step
        for earlier in before:
            after[earlier].append(step)
    return Work(program, ordering, after, queued, accesses, has_run)


def schedule(work: Work) -> Timeline:
    """Only the steps that reach GM affect each other, so only they are taken in order of time."""
    program, ordering, after, queued, accesses, _ = work
    steps, traffic = ordering.steps, Traffic(program)
    durations, latencies = _costs(work)
    missing = _predecessors(work)
    starts, ends = [RATES[program.chip.name].launch] * len(steps), [0.0] * len(steps)
    ready = [step for step, count in enumerate(missing) if not count]
    transfers: list[tuple[float, int]] = []
    while ready or transfers:
        if ready:
            step = ready.pop()
            if step in accesses:
                heapq.heappush(transfers, (starts[step], step))
                continue
            end = starts[step] + durations[step]
        else:
            start, step = heapq.heappop(transfers)
            rank = steps[step].task.rank
            shared = (traffic.transfer(start, rank, *access) for access in accesses[step])
            end = max(start + durations[step], *shared)
        ends[step], visible = end, end + latencies[step]
        for later in after[step]:
            if visible > starts[later]:
                starts[later] = visible
            missing[later] -= 1
            if not missing[later]:
                ready.append(later)
        if (follower := queued[step]) is not None:
            starts[follower] = max(starts[follower], end)
            missing[follower] -= 1
            if not missing[follower]:
                ready.append(follower)
    if any(missing):
        raise _deadlock(ordering, missing)
    hits = 1 - traffic.lines_missed / traffic.lines_read if traffic.lines_read else None
    return Timeline(work, starts, ends, max(ends, default=0), hits)


def _operands_in_gm(it: Instruction) -> Accesses:
    roles = ((it.inputs, False), (it.outputs, True))
    return [
        (tile, is_write)
        for tiles, is_write in roles
        for tile in tiles
        if tile.memory == "GM" and it.opcode.kind == "executable"
    ]


def _executed(execution: Execution) -> tuple[Ordering, dict[int, Accesses]]:
    """What each step really accessed, and an ordering in which it follows the signals it saw."""
    accesses: dict[int, Accesses] = defaultdict(list)
    signals: dict[tuple[int, int], list[int]] = defaultdict(list)  # by rank and address
    while (step := execution.upcoming()) is not None:
        for how, space, tile, *_ in execution.advance():
            if space.memory != "GM":
                continue
            accesses[step].append((tile, how in ("write", "signal")))
            if how not in ("signal", "observe"):
                continue
            runs, length = tile.runs()
            for run in runs.tolist():
                for address in range(run, run + length, tile.dtype.itemsize):
                    senders = signals[space.rank, address]
                    if how == "signal":
                        senders.append(step)
                    else:
                        execution.ordering.before[step] += set(senders) - {step}
    return execution.ordering, dict(accesses)


def _costs(work: Work) -> tuple[list[float], list[float]]:
    """How long each step keeps its pipe, and how much later its results can be used."""
    chip, rates = work.program.chip, RATES[work.program.chip.name]
    count = len(work.ordering.steps)
    durations, latencies = [0.0] * count, [0.0] * count
    known: dict[Instruction, tuple[float, float]] = {}
    for step, (_, position, it) in enumerate(work.ordering.steps):
        if it is None and position < 0:
            durations[step] = rates.dispatch
        elif it is None:
            latencies[step] = rates.resolve
        elif it.opcode.cost:
            if it not in known:
                known[it] = it.opcode.cost(chip, it), rates.latencies.get(it.pipes[1], 0)
            durations[step], latencies[step] = known[it]
    return durations, latencies


def _predecessors(work: Work) -> list[int]:
    counts = [0] * len(work.after)
    followers = [step for step in work.queued if step is not None]
    for later in itertools.chain(*work.after, followers, work.ordering.never_signalled()):
        counts[later] += 1
    return counts


def _deadlock(ordering: Ordering, missing: Sequence[int]) -> Deadlock:
    """The first step in the program that never starts."""
    task, position, it = next(s for s, count in zip(ordering.steps, missing, strict=True) if count)
    if it is None:
        return Deadlock({f"task {task.name}": "a task that never ends"})
    return Deadlock({place(task, position): "a flag that is never set; `nnkiln check` says why"})
