"""The rules of flags and semaphores."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nnkiln.targets.ascend.chips import LIBRARY_EVENT_IDS, PIPES
from nnkiln.targets.ascend.ordering import Flag, Ordering
from nnkiln.targets.ascend.program import Instruction, Task

_LARGEST_COUNT = 15  # a semaphore has 4 bits
_DISTRIBUTED = ("shmem", "moe")


class Rule(NamedTuple):
    """`earlier` must be over before `later`. In `fault`, {} stands for `earlier`."""

    earlier: int
    later: int
    fault: str
    is_warning: bool = False


def name_of(it: Instruction) -> str:
    if it.opcode.sync in ("set", "wait"):
        return f"the flag {it.attrs['source']}>{it.attrs['target']} {it.attrs['event']}"
    return f"the semaphore {it.attrs['event']}"


def unmatched(ordering: Ordering) -> Iterator[tuple[int, str]]:
    for flag, it in _flags(ordering):
        counts = f"(sets: {len(flag.sets)}, waits: {len(flag.waits)})"
        for step in flag.waits[len(flag.sets) :][:1]:
            yield step, f"unmatched flag: it waits for {name_of(it)}, which is not set {counts}"
        for step in flag.sets[len(flag.waits) :][:1]:
            yield step, f"unmatched flag: {name_of(it)} is left set {counts}"


def rules(ordering: Ordering) -> Iterator[Rule]:
    reserved: dict[Task, list[tuple[Flag, Instruction]]] = defaultdict(list)
    for flag, it in _flags(ordering):
        if it.opcode.sync in ("cross_set", "cross_wait"):
            yield from _of_semaphore(flag, name_of(it))
            continue
        fault = f"second set: {name_of(it)} may still be set, as nothing puts {{}} before this"
        yield from (Rule(*pair, fault) for pair in zip(flag.waits, flag.sets[1:], strict=False))
        if it.attrs["event"] in LIBRARY_EVENT_IDS and flag.sets:
            reserved[ordering.steps[flag.sets[0]].task].append((flag, it))
    for step, (task, _, routine) in enumerate(ordering.steps if reserved else ()):
        for flag, it in reserved.get(task, ()):
            if routine and {it.attrs["source"], it.attrs["target"]} <= _hidden(routine, task):
                yield from _of_routine(step, flag, name_of(it))


def _flags(ordering: Ordering) -> Iterator[tuple[Flag, Instruction]]:
    for flag in ordering.flags.values():
        it = ordering.steps[(flag.sets or flag.waits)[0]].instruction
        assert it
        yield flag, it


def _of_semaphore(flag: Flag, name: str) -> Iterator[Rule]:
    fault = (
        f"semaphore overflow: {name} may pass {_LARGEST_COUNT}, as nothing puts {{}} before this"
    )
    for pair in zip(flag.waits, flag.sets[_LARGEST_COUNT:], strict=False):
        yield Rule(*pair, fault)
    fault = f"ambiguous signal: it may overtake {{}} on {name}; give each pipe an id of its own"
    for steps in (flag.sets, flag.waits):
        yield from (Rule(*pair, fault) for pair in itertools.pairwise(steps))


def _hidden(it: Instruction, task: Task) -> set[str]:
    """The pipes between which the library's routine for it sets flags of its own."""
    if it.opcode.family in _DISTRIBUTED and it.opcode.kind == "executable":
        return set(PIPES[task.core.kind])
    return set(it.pipes)


def _of_routine(routine: int, flag: Flag, name: str) -> Iterator[Rule]:
    """The flag must be clear for all of it. Which routines use which pipes is inferred."""
    advice = "use an id from 1 to 6"
    following = bisect.bisect(flag.sets, routine)
    if 0 < following <= len(flag.waits):
        fault = f"hidden event id: its routine uses {name}, which {{}} may not yet have cleared"
        yield Rule(flag.waits[following - 1], routine, f"{fault}; {advice}", is_warning=True)
    if following < len(flag.sets):
        fault = f"hidden event id: the routine of {{}} may still be using {name}"
        yield Rule(routine, flag.sets[following], f"{fault}; {advice}", is_warning=True)
