"""What the cores of a chip share on their way to GM: L2, the memory behind it, and the links."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend.costs import RATES
from nnkiln.targets.ascend.program import Program
from nnkiln.targets.ascend.tiles import Tile

L2_LINE = 512
_MISS_LATENCY = 150
_EVICTED_AT_ONCE = 16  # one part in this many


class Cache:
    """Fully associative, and empty at first. When it is full, the least recently used lines go."""

    def __init__(self, capacity: int, gm_bytes: int) -> None:
        self._capacity = capacity // L2_LINE
        self._last_use = np.zeros(gm_bytes // L2_LINE + 1, np.int32)  # 0 for an absent line
        self._uses = self._held = 0

    def use(self, lines: Array) -> int:
        """Returns how many were absent."""
        absent = lines.size - int(np.count_nonzero(self._last_use[lines]))
        self._uses += 1
        self._last_use[lines] = self._uses
        self._held += absent
        if self._held > self._capacity:
            held = np.flatnonzero(self._last_use)
            evicted = self._held - self._capacity + self._capacity // _EVICTED_AT_ONCE
            self._last_use[held[np.argpartition(self._last_use[held], evicted - 1)[:evicted]]] = 0
            self._held -= evicted
        return absent


class Traffic:
    """Each shared channel serves one transfer at a time, so they must come in the order of time."""

    def __init__(self, program: Program) -> None:
        self._rates, self._has_l2 = RATES[program.chip.name], program.chip.l2_bytes > 0
        self._caches: dict[int, Cache] = defaultdict(
            functools.partial(Cache, program.chip.l2_bytes, program.gm_bytes)
        )
        self._free: dict[tuple[object, ...], float] = defaultdict(float)  # by channel
        self.lines_read = self.lines_missed = 0

    def transfer(self, start: float, rank: int, tile: Tile, is_write: bool) -> float:
        """When the shared parts are done with an access by a core of `rank`."""
        owner, rates = rank if tile.rank is None else tile.rank, self._rates
        lines = _lines(replace(tile, address=tile.address % L2_LINE)) + tile.address // L2_LINE
        nbytes = min(tile.nbytes, lines.size * L2_LINE)  # a stride of 0 repeats what it has read
        if self._has_l2:
            missed = self._caches[owner].use(lines)
            end = self._serve(("l2", owner), start, nbytes / rates.l2_rate)
            if missed:
                cycles = missed * L2_LINE / rates.memory_rate
                filled = self._serve(("memory", owner), start, cycles) + _MISS_LATENCY
                # New lines that are written go back to memory too, but the core does not wait.
                end = end if is_write else max(end, filled)
            if not is_write:
                self.lines_read += lines.size
                self.lines_missed += missed
        else:
            end = self._serve(("memory", owner), start, nbytes / rates.memory_rate) + _MISS_LATENCY
        if owner != rank:
            link = ("link", rank, owner) if is_write else ("link", owner, rank)
            end = max(end, self._serve(link, start, nbytes / rates.link_rate) + rates.link_latency)
        return end

    def _serve(self, channel: tuple[object, ...], start: float, cycles: float) -> float:
        self._free[channel] = max(self._free[channel], start) + cycles
        return self._free[channel]


@functools.lru_cache(maxsize=1024)
def _lines(tile: Tile) -> Array:
    starts, length = tile.runs()
    within = np.append(np.arange(0, length, L2_LINE), length - 1)
    return np.unique((starts[:, None] + within) // L2_LINE)
