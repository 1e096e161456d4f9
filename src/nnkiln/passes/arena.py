"""Places buffers in one arena, so that those which are alive together never overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnkiln.ir.sizes import rounded_up


class Lifetime(NamedTuple):
    """A buffer is alive from step `first` to step `last`, both included."""

    nbytes: int
    first: int
    last: int


def plan_arena(lifetimes: Sequence[Lifetime], alignment: int) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, into the lowest gap."""
    sizes = [rounded_up(lifetime.nbytes, alignment) for lifetime in lifetimes]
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
