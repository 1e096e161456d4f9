"""The report of a race, with what would fix it."""

from __future__ import annotations

from typing import NamedTuple

from nnkiln.targets.ascend.checker.clocks import Clocks
from nnkiln.targets.ascend.checker.history import WRITES, Record
from nnkiln.targets.ascend.checker.source import Source
from nnkiln.targets.ascend.checker.spans import Bytes
from nnkiln.targets.ascend.chips import EVENT_IDS, LIBRARY_EVENT_IDS, SEMAPHORES
from nnkiln.targets.ascend.opcodes.synchronization import BARRIERS
from nnkiln.targets.ascend.ordering import Ordering, Step
from nnkiln.targets.ascend.program import Instruction, Task
from nnkiln.targets.machine import Finding

_VERBS = {"read": "reads", "write": "writes", "signal": "signals in", "observe": "waits on"}


class Race(NamedTuple):
    """`first` comes first in the program."""

    first: Record
    second: Record
    common: Bytes
    memory: str  # in words


def report(race: Race, ordering: Ordering, source: Source, clocks: Clocks) -> Finding:
    first, second = ordering.steps[race.first.step], ordering.steps[race.second.step]
    if {race.first.touch.how, race.second.touch.how} == {"signal", "observe"}:
        fix = "wait for a value that only the last signal gives, or signal again only after a reply"
    elif first.task is second.task:
        fix = _within_task(first, second, source)
    elif first.task.rank == second.task.rank:
        fix = _between_tasks(first, second, source, clocks)
    else:
        writer, other = (first, second) if race.first.touch.how in WRITES else (second, first)
        fix = (
            f"let a SHMEM_SIGNAL to rank {other.task.rank} follow {source.place(*writer[:2])}, "
            f"and a SHMEM_WAIT_UNTIL for it precede {source.place(*other[:2])}"
        )
    return Finding(
        source.place(*second[:2]),
        f"race: it {_VERBS[race.second.touch.how]} {race.common} of {race.memory}, which "
        f"{source.place(*first[:2])} {_VERBS[race.first.touch.how]}, in no fixed order. Fix: {fix}",
    )


def _within_task(first: Step, second: Step, source: Source) -> str:
    done_on, (starts_on, ends_on) = _pipes(first)[1], _pipes(second)
    before = f"before instruction {source.position(*second[:2])}"
    if done_on in (starts_on, ends_on):
        return f"put `{BARRIERS.get(done_on, 'BAR_ALL')}` {before}"
    taken = {
        it.attrs["event"]
        for it in first.task.instructions
        if it.opcode.sync in ("set", "wait")
        and (it.attrs["source"], it.attrs["target"]) == (done_on, starts_on)
    }
    if not (free := set(range(EVENT_IDS)) - taken - set(LIBRARY_EVENT_IDS)):
        return f"put `BAR_ALL` {before}"
    flag = f"source={done_on}, target={starts_on}, event={min(free)}"
    after = f"after instruction {source.position(*first[:2])}"
    return f"put `SYNC_SRC {flag}` {after} and `SYNC_DST {flag}` {before}"


def _between_tasks(first: Step, second: Step, source: Source, clocks: Clocks) -> str:
    for earlier, later in ((first.task, second.task), (second.task, first.task)):
        if clocks.can_follow(later, earlier):
            return f"add `{earlier.name}` to the `after` of task {later.name}"
    # The tasks wait for each other, so they must run at the same time.
    places = [source.place(*step[:2]) for step in (first, second)]
    semaphore = _free_semaphore(first.task, second.task, source)
    if semaphore is None:
        return f"end the task after {places[0]}, and start a task that follows it at {places[1]}"
    set_id, wait_id, sibling = semaphore
    return (
        f"put `CV_SYNC_SRC source={_pipes(first)[1]}, event={set_id}` after {places[0]} and "
        f"`CV_SYNC_DST target={_pipes(second)[0]}, event={wait_id}` before {places[1]}{sibling}"
    )


def _free_semaphore(setter: Task, waiter: Task, source: Source) -> tuple[int, int, str] | None:
    """Its id for each of the two, and what else the chip asks for."""
    chip, cores = source.lowered.chip, {task.core.kind: task.core for task in (setter, waiter)}
    if cores.keys() != {"aic", "aiv"}:
        return None
    per_cluster = chip.cores["aiv"] // chip.cores["aic"]
    cluster, member = divmod(cores["aiv"].number, per_cluster)
    free = set(range(SEMAPHORES)) - {
        it.attrs["event"] % SEMAPHORES
        for task in source.lowered.tasks
        for it in task.instructions
        if task.rank == setter.rank and task.core == cores["aic"] and _is_cross(it)
    }
    if cluster != cores["aic"].number or not free:
        return None
    ids = {"aiv": min(free), "aic": min(free) + SEMAPHORES * member * chip.signals_one_core}
    is_shared = per_cluster > 1 and not chip.signals_one_core
    sibling = ", and the same in the cluster's other vector core" if is_shared else ""
    return ids[setter.core.kind], ids[waiter.core.kind], sibling


def _is_cross(it: Instruction) -> bool:
    return it.opcode.sync in ("cross_set", "cross_wait")


def _pipes(step: Step) -> tuple[str, str]:
    assert step.instruction
    return step.instruction.pipes
