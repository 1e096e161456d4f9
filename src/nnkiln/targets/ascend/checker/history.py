"""The accesses so far to one memory or tensor, as far as a later one can conflict with them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from nnkiln.targets.ascend.checker.clocks import Clock
from nnkiln.targets.ascend.checker.spans import ByteMap, Bytes, shared
from nnkiln.targets.ascend.simulator.execution import Touch
from nnkiln.targets.ascend.tiles import Tile

WRITES = ("write", "signal")
_FEW = 2  # exact comparisons that take about as long as a look at the byte map


class Record(NamedTuple):
    step: int
    touch: Touch


class _Log:
    """An access replaces the like one before it on its lane: whoever knows of it knows of both."""

    def __init__(self) -> None:
        self._records: list[Record] = []
        self._slots: dict[Hashable, int] = {}
        self._table = np.empty((4, 16), np.int64)  # the start, end, lane and step of each

    def add(self, record: Record, lane: int, end: int) -> None:
        touch, count = record.touch, len(self._records)
        slot = self._slots.setdefault((touch.tile, touch.how, touch.atomic, lane), count)
        if slot == count:
            if count == self._table.shape[1]:
                self._table = np.concatenate((self._table, self._table), axis=1)
            self._table[:, slot] = touch.tile.address, end, lane, record.step
            self._records.append(record)
        elif record.step >= self._records[slot].step:
            self._table[3, slot], self._records[slot] = record.step, record

    def unordered(self, start: int, end: int, clock: Clock) -> list[Record]:
        """Those in the range that the clock does not know to be done."""
        if not (count := len(self._records)):
            return []
        table = self._table[:, :count]
        found = (clock[table[2]] < table[3]) & (table[0] < end) & (table[1] > start)
        return [self._records[slot] for slot in found.nonzero()[0].tolist()]


class History:
    def __init__(self, start: int, end: int, is_initialised: bool = False) -> None:
        self._reads, self._writes = _Log(), _Log()
        self._written, self._is_initialised = ByteMap(start, end), is_initialised
        self._written_tiles: set[Tile] = set()

    def conflicts(self, touch: Touch, clock: Clock) -> Iterator[tuple[Record, Bytes]]:
        tile, end = touch.tile, touch.tile.end
        records = self._writes.unordered(tile.address, end, clock)
        if len(records) > _FEW and not self._written.has_any(tile):
            records = []
        if touch.how in WRITES:
            records += self._reads.unordered(tile.address, end, clock)
        for record in records:
            commutes = touch.atomic and touch.atomic == record.touch.atomic
            if not commutes and (common := shared(tile, record.touch.tile)):
                yield record, common

    def unwritten(self, tile: Tile) -> Bytes | None:
        if self._is_initialised or tile in self._written_tiles:
            return None
        return self._written.missing(tile)

    def add(self, record: Record, lane: int) -> None:
        tile, is_write = record.touch.tile, record.touch.how in WRITES
        (self._writes if is_write else self._reads).add(record, lane, tile.end)
        if is_write and tile not in self._written_tiles:
            self._written_tiles.add(tile)
            self._written.mark(tile)

    def forget_accesses(self) -> None:
        """For when all later ones are known to follow them."""
        self._reads, self._writes = _Log(), _Log()
