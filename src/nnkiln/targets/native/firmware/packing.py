"""Packs buffers that may overlap wherever their parts are in use at different times.

A result can so follow a few rows behind the image that it is made from, over the same bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import product, starmap
from typing import NamedTuple, TypeVar

import numpy as np

from nnkiln.ir.types import INT64, Array
from nnkiln.passes.arena import Lifetime, alive_together

Key = TypeVar("Key", bound=Hashable)

_ORDERS: tuple[Callable[[Lifetime], int], ...] = (
    lambda x: -x.nbytes,
    lambda x: x.first,
    lambda x: -x.last,
    lambda x: -x.nbytes * (x.last - x.first + 1),
)
_FAR = 1 << 42
_MOST_PLACEMENTS = 6000  # of a buffer, in the search for a better order


class _Barred(NamedTuple):
    """Open intervals of a buffer's offset less that of each of the `rivals`."""

    rivals: Array
    intervals: Array


class _Packing(NamedTuple):
    offsets: dict[int, int]
    size: int
    order: list[int]
    prefers_low: bool


def bytes_in_use(uses: Mapping[Key, Array], steps: int) -> Array:
    """At each step."""
    total = np.zeros(steps, INT64)
    for parts in uses.values():
        changes = np.zeros(steps + 1, INT64)
        start, end, first, last = parts.T
        np.add.at(changes, first, end - start)
        np.add.at(changes, last + 1, start - end)
        total += np.minimum(np.cumsum(changes[:-1]), end.max(initial=0))
    return total


def pack(uses: Mapping[Key, Array], alignment: int, enough: int) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the size of all. The search stops when that is small `enough`."""
    keys = [key for key, parts in uses.items() if len(parts)]
    parts = [uses[key] for key in keys]
    lives = [Lifetime(int(x[:, 1].max()), int(x[:, 2].min()), int(x[:, 3].max())) for x in parts]
    barred = [
        _barred_distances(parts[own], rivals, [parts[rival] for rival in rivals])
        for own, rivals in enumerate(alive_together(lives))
    ]

    def attempt(order: list[int], prefers_low: bool) -> _Packing:
        return _Packing(*_place(order, lives, barred, alignment, prefers_low), order, prefers_low)

    orders = [sorted(range(len(keys)), key=lambda i: rank(lives[i])) for rank in _ORDERS]
    best = min(starmap(attempt, product(orders, (True, False))), key=lambda packing: packing.size)
    # The same model must always give the same arena, so these draws are always the same.
    rng = np.random.default_rng(0)
    for _ in range(_MOST_PLACEMENTS // len(keys) if keys else 0):
        if best.size <= enough:
            break
        order = best.order.copy()
        moved = order.pop(rng.integers(len(order)))
        order.insert(rng.integers(len(keys)), moved)
        other = attempt(order, best.prefers_low != (rng.random() < 0.2))
        best = other if other.size <= best.size else best
    offsets, size = best[:2]
    return dict.fromkeys(uses, 0) | {keys[i]: offset for i, offset in offsets.items()}, size


def _barred_distances(own: Array, numbers: Sequence[int], rivals: Sequence[Array]) -> _Barred:
    theirs = np.concatenate([np.empty((0, 4), INT64), *rivals])
    a, b = own.T[:, :, None], theirs.T[:, None, :]
    together = (a[2] <= b[3]) & (b[2] <= a[3])
    # Each rival's intervals are moved far from the others', so that all can be merged at once.
    far = np.repeat(np.array(numbers, INT64), list(map(len, rivals))) * _FAR
    ends = [(far + b[0] - a[1])[together], (far + b[1] - a[0])[together]]
    intervals = _merged(np.stack(ends, axis=1))
    owners = (intervals[:, 0] + _FAR // 2) // _FAR
    return _Barred(owners, intervals - owners[:, None] * _FAR)


def _merged(intervals: Array) -> Array:
    if not len(intervals):
        return intervals
    starts, ends = intervals[np.argsort(intervals[:, 0])].T
    ends = np.maximum.accumulate(ends)
    gaps = starts[1:] >= ends[:-1]
    return np.stack([starts[np.append(True, gaps)], ends[np.append(gaps, True)]], axis=1)


def _place(
    order: Sequence[int],
    lives: Sequence[Lifetime],
    barred: Sequence[_Barred],
    alignment: int,
    prefers_low: bool,
) -> tuple[dict[int, int], int]:
    """Each buffer goes where the arena grows least, at either of its ends."""
    offsets, is_placed = np.zeros(len(lives), INT64), np.zeros(len(lives), bool)
    bottom = top = 0
    for own in order:
        size, (rivals, intervals) = lives[own].nbytes, barred[own]
        starts, ends = _merged((intervals + offsets[rivals, None])[is_placed[rivals]]).T
        below, above = np.append(starts, top - size), np.append(ends, bottom)
        places = np.concatenate([below // alignment, -(-above // alignment)]) * alignment
        places = np.sort(places)[:: 1 if prefers_low else -1]
        places = places[np.searchsorted(starts, places) == np.searchsorted(ends, places, "right")]
        growth = np.maximum(places + size, top) - np.minimum(places, bottom)
        offset = int(places[growth.argmin()])
        offsets[own], is_placed[own] = offset, True
        bottom, top = min(bottom, offset), max(top, offset + size)
    return dict(enumerate((offsets - bottom).tolist())), top - bottom
