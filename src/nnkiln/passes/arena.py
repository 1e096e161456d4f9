"""Places buffers in one arena, so that those which are alive together never overlap."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from nnkiln.ir.sizes import rounded_up

# Placing by size looks at each pair that is alive together, in about a microsecond.
_FEW_PAIRS, _PAIRS_FOR_EACH = 100_000, 32


class Lifetime(NamedTuple):
    """A buffer is alive from step `first` to step `last`, both included."""

    nbytes: int
    first: int
    last: int


def plan_arena(lifetimes: Sequence[Lifetime], alignment: int) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, into the lowest gap."""
    sizes = [rounded_up(lifetime.nbytes, alignment) for lifetime in lifetimes]
    if _pairs_alive_together(lifetimes) > _FEW_PAIRS + _PAIRS_FOR_EACH * len(lifetimes):
        return _in_order_of_birth(lifetimes, sizes)
    rivals = alive_together(lifetimes)
    offsets: dict[int, int] = {}
    for buffer in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        offset = 0
        for start, rival in sorted((offsets[i], i) for i in rivals[buffer] if i in offsets):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, start + sizes[rival])
        offsets[buffer] = offset
    total = max((offsets[i] + size for i, size in enumerate(sizes)), default=0)
    return [offsets[i] for i in range(len(sizes))], total


def _pairs_alive_together(lifetimes: Sequence[Lifetime]) -> int:
    firsts, lasts = sorted(x.first for x in lifetimes), sorted(x.last for x in lifetimes)
    return sum(earlier - bisect_left(lasts, first) for earlier, first in enumerate(firsts))


def _in_order_of_birth(lifetimes: Sequence[Lifetime], sizes: list[int]) -> tuple[list[int], int]:
    """Allocates and frees as a program would. It packs less tightly, but compares no pairs."""
    deaths = deque(sorted(range(len(sizes)), key=lambda i: lifetimes[i].last))
    offsets, heap = [0] * len(sizes), _Heap()
    for buffer in sorted(range(len(sizes)), key=lambda i: (lifetimes[i].first, -sizes[i])):
        while lifetimes[deaths[0]].last < lifetimes[buffer].first:
            dead = deaths.popleft()
            heap.free(offsets[dead], offsets[dead] + sizes[dead])
        offsets[buffer] = heap.allocate(sizes[buffer])
    return offsets, heap.size


class _Heap:
    """Gives out the smallest gap that fits, and joins gaps that touch."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # sizes and starts, in order
        self._end_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        if (best := bisect_left(self._gaps, (size, 0))) < len(self._gaps):
            start = self._gaps[best][1]
        else:
            start = self._start_by_end.get(self.size, self.size)
        self.free(start + size, self._take(start))
        self.size = max(self.size, start + size)
        return start

    def free(self, start: int, end: int) -> None:
        if start < end:
            start, end = self._start_by_end.get(start, start), self._take(end)
            self._take(start)
            self._end_by_start[start], self._start_by_end[end] = end, start
            insort(self._gaps, (end - start, start))

    def _take(self, start: int) -> int:
        """Remove the gap that starts there, if any, and return its end."""
        end = self._end_by_start.pop(start, start)
        if end > start:
            del self._start_by_end[end], self._gaps[bisect_left(self._gaps, (end - start, start))]
        return end


def alive_together(lifetimes: Sequence[Lifetime]) -> list[list[int]]:
    """For each buffer, the numbers of the others that are alive at some step when it is."""
    rivals: list[list[int]] = [[] for _ in lifetimes]
    alive: list[int] = []
    for buffer in sorted(range(len(lifetimes)), key=lambda i: lifetimes[i].first):
        alive = [i for i in alive if lifetimes[i].last >= lifetimes[buffer].first]
        for rival in alive:
            rivals[rival].append(buffer)
        rivals[buffer].extend(alive)
        alive.append(buffer)
    return rivals
