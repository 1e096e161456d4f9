"""Vector clocks over the graph of `ordering`.

A pipe's work is not in order, so it cannot count its own steps. But others learn of that work only
from a step that drains all of the pipe, so one number still tells what is done. Each pipe has two
lanes: the step up to which its work is done, and the step up to which its waits are over.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import TypeAlias

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend.chips import PIPES
from nnkiln.targets.ascend.ordering import Ordering
from nnkiln.targets.ascend.program import Core, Task

Clock: TypeAlias = Array  # a step for each lane; shared, and so never changed


class Clocks:
    def __init__(self, ordering: Ordering) -> None:
        self._ordering = ordering
        self._first_lanes: dict[tuple[int, Core], int] = {}
        self._starts: dict[Task, int] = {}
        count = 0
        for step, (task, position, _) in enumerate(ordering.steps):
            if position < 0:
                self._starts[task] = step
                if self._first_lanes.setdefault((task.rank, task.core), count) == count:
                    count += 2 * len(PIPES[task.core.kind])
        self._origin = np.full(count, -1, np.int32)
        self._lanes = [0] * len(ordering.steps)
        self._readers = Counter(step for before in ordering.before for step in before)
        self._clocks: dict[int, Clock] = {}
        self._at_ends: dict[Task, Clock] = {}

    def enter(self, step: int) -> Clock:
        """What has happened before the step. All the steps that it waits for have been entered."""
        known = {}
        for earlier in self._ordering.before[step]:
            self._readers[earlier] -= 1
            clock = self._clocks[earlier] if self._readers[earlier] else self._clocks.pop(earlier)
            known[id(clock)] = clock
        clock = functools.reduce(np.maximum, known.values()) if known else self._origin
        self._lanes[step], ticked = self._lanes_of(step)
        if ticked:
            clock = clock.copy()
            clock[ticked] = step
        task, position, _ = self._ordering.steps[step]
        if position == len(task.instructions):
            self._at_ends[task] = clock
        self._clocks[step] = clock
        return clock

    def learn(self, step: int, published: Clock) -> Clock:
        """The step that was entered last has seen a signal."""
        self._clocks[step] = np.maximum(self._clocks[step], published)
        return self._clocks[step]

    def lane(self, step: int) -> int:
        """Of a step that has been entered: it is over for any clock that has reached it there."""
        return self._lanes[step]

    def is_over(self, step: int, clock: Clock) -> bool:
        return bool(clock[self._lanes_of(step)[0]] >= step)

    def can_follow(self, later: Task, earlier: Task) -> bool:
        """Whether the one could wait for the end of the other. It is asked once all is entered."""
        end = self._at_ends.get(earlier)
        return end is not None and not self.is_over(self._starts[later], end)

    def _lanes_of(self, step: int) -> tuple[int, slice | None]:
        """Its own lane, and those that it moves on."""
        task, position, it = self._ordering.steps[step]
        base, pipes = self._first_lanes[task.rank, task.core], PIPES[task.core.kind]
        pipe = it.pipes[1] if it else "ALL"
        if pipe == "ALL":
            return base, slice(base, base + 2 * len(pipes))
        assert it, position
        work, sync = base + 2 * pipes.index(pipe), it.opcode.sync
        if sync in ("wait", "cross_wait"):
            return work + 1, slice(work + 1, work + 2)
        return work, slice(work, work + 1) if sync or pipe == "S" else None
