"""Adds the flags and barriers that the hazards of one task call for, and no others.

Each pipe has a clock: for every pipe, the last instruction that it knows to be done. A hazard that
the clock already covers needs nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend.chips import BLOCK, EVENT_IDS, PIPES, Chip
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.opcodes.synchronization import BARRIERS
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile

# The first and the last id belong to the library's routines.
_EVENTS = range(1, EVENT_IDS - 1)
_NEVER = -1

_Clock = dict[str, int]


def synchronize(code: Sequence[Instruction], chip: Chip, core: str) -> tuple[Instruction, ...]:
    hazards, pipes = _Hazards(chip, PIPES[core]), _Pipes(PIPES[core])
    for position, it in enumerate(code):
        pipes.order(position, *it.pipes, hazards.of(it, position))
    return tuple(
        each
        for position, it in enumerate(code)
        for each in (*pipes.before[position], it, *pipes.after[position])
    )


class _Hazards:
    """For each block of each on-chip memory, the last instruction of each pipe to touch it."""

    def __init__(self, chip: Chip, pipes: Sequence[str]) -> None:
        self._chip, self._pipes = chip, pipes
        self._last: dict[str, Array] = {}  # by memory: [block, written or touched, pipe]
        self._blocks: dict[Tile, slice | Array] = {}

    def of(self, it: Instruction, position: int) -> _Clock:
        """What it must wait for."""
        latest = np.full(len(self._pipes), _NEVER)
        operands = [
            (self._history(tile.memory), self._blocks_of(tile), is_written)
            for tiles, is_written in ((it.inputs, False), (it.outputs, True))
            for tile in tiles
            if tile.memory != "GM"
        ]
        for history, blocks, is_written in operands:
            np.maximum(latest, history[int(is_written)][:, blocks].max(axis=1), out=latest)
        pipe = self._pipes.index(it.pipes[1])
        for history, blocks, is_written in operands:
            history[int(not is_written) :, pipe, blocks] = position
        return dict(zip(self._pipes, latest.tolist(), strict=True))

    def _history(self, memory: str) -> Array:
        if memory not in self._last:
            shape = (2, len(self._pipes), self._chip.capacities[memory] // BLOCK)
            self._last[memory] = np.full(shape, _NEVER, np.int32)
        return self._last[memory]

    def _blocks_of(self, tile: Tile) -> slice | Array:
        if tile not in self._blocks:
            starts, length = tile.runs()
            within = np.append(np.arange(0, length, BLOCK), length - 1)
            blocks = np.unique((starts[:, None] + within) // BLOCK)
            is_whole = blocks[-1] - blocks[0] < blocks.size
            self._blocks[tile] = slice(blocks[0], blocks[-1] + 1) if is_whole else blocks
        return self._blocks[tile]


class _Pipes:
    def __init__(self, pipes: Sequence[str]) -> None:
        self.before: dict[int, list[Instruction]] = defaultdict(list)
        self.after: dict[int, list[Instruction]] = defaultdict(list)
        self._clocks = {pipe: dict.fromkeys(pipes, _NEVER) for pipe in pipes}
        self._latest = dict.fromkeys(pipes, _NEVER)
        self._told: list[_Clock] = []  # what a flag that is set after each instruction tells
        # For each flag, the instruction that follows its last wait, and the pipe that it ends on.
        self._consumers: dict[tuple[str, str, int], tuple[str, int]] = {}

    def order(self, position: int, first: str, last: str, needs: _Clock) -> None:
        # The latest hazard goes first, since its flag may cover the others. A barrier goes last.
        for source in sorted(needs, key=lambda pipe: (pipe in (first, last), -needs[pipe])):
            if needs[source] <= max(self._clocks[first][source], self._clocks[last][source]):
                continue
            if source in (first, last):
                self._barrier(position, source)
            elif not any(
                self._flag(producer, source, position, first, last)
                for producer in (needs[source], self._latest[source])
            ):
                self._barrier(position, "ALL")
        self._told.append(_joined(self._clocks[first], self._clocks[last]) | {last: position})
        self._latest[last] = position
        if last == "S":
            self._clocks[last][last] = position

    def _flag(self, producer: int, source: str, consumer: int, target: str, ends_on: str) -> bool:
        """An id is free once the source pipe knows that its last wait is over."""
        told = self._told[producer]
        for event in _EVENTS:
            pipe, follower = self._consumers.get((source, target, event), (target, _NEVER))
            if follower <= told[pipe]:
                flag = {"source": source, "target": target, "event": event}
                self.after[producer].append(instruction("SYNC_SRC", **flag))
                self.before[consumer].append(instruction("SYNC_DST", **flag))
                self._consumers[source, target, event] = ends_on, consumer
                self._clocks[target] = _joined(self._clocks[target], told)
                return True
        return False

    def _barrier(self, position: int, pipe: str) -> None:
        self.before[position].append(instruction(BARRIERS.get(pipe, "BAR_ALL")))
        if pipe in BARRIERS:
            self._clocks[pipe] = _joined(self._clocks[pipe], self._told[self._latest[pipe]])
        else:
            self._clocks = {each: dict(self._latest) for each in self._clocks}


def _joined(a: _Clock, b: _Clock) -> _Clock:
    return {pipe: max(a[pipe], b[pipe]) for pipe in a}
