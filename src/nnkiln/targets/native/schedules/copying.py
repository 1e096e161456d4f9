"""Chooses how a scalar core copies or fills runs of bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnkiln.ir.types import BOOL, INT32
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.schedules.nest import schedule_nest
from nnkiln.targets.native.views import Space, View

WORD_BYTES = INT32.itemsize
_UNITS_IN_A_TURN = 8  # on a Cortex-M4, the loop then adds a fifth to the loads and stores


@dataclass(frozen=True, slots=True)
class Moves:
    """How to move a run of bytes whose start and length are multiples of `alignment`."""

    alignment: int
    unit: int  # the bytes of one load or store
    unrolled: int  # the units in a turn of the main loop


@dataclass(frozen=True, slots=True)
class CopySchedule:
    loops: tuple[tuple[int, int], ...]  # around a run: the axis and the count, outermost first
    run_bytes: int
    fills: bool  # whether the source has a single element for each run
    moves: Moves


def moves_for(cpu: Processor, *distances: int) -> Moves:
    """Every run starts and ends at some sum of the `distances` from the start of a buffer."""
    alignment = math.gcd(WORD_BYTES, cpu.alignment, *distances)
    unit = WORD_BYTES if cpu.has_unaligned_words else alignment
    return Moves(alignment, unit, 2 if cpu.short_code else _UNITS_IN_A_TURN)


def schedule_copy(cpu: Processor, source: View, destination: View) -> CopySchedule | None:
    """None unless the core is scalar, and the copy is of plain runs of neighbouring bytes."""
    stored = destination.encoding.dtype
    if not cpu.is_scalar or stored == BOOL or stored.itemsize > WORD_BYTES:
        return None
    source = source.broadcast(destination.shape)
    strides = [destination.strides, source.strides]
    if not (loops := schedule_nest(destination.shape, strides, 1).loops):
        return None
    *outer, (axis, count) = loops
    fills = strides[1][axis] == 0
    is_plain = strides[1][axis] == 1 and source.encoding == destination.encoding
    if strides[0][axis] != 1 or not (fills or is_plain):
        return None
    views = (destination,) if fills else (destination, source)
    distances = [count, *(n for view in views for n in _distances(view, outer))]
    moves = moves_for(cpu, *(n * stored.itemsize for n in distances))
    return CopySchedule(tuple(outer), count * stored.itemsize, fills, moves)


def _distances(view: View, loops: Sequence[tuple[int, int]]) -> list[int]:
    """In elements."""
    if view.buffer.space is Space.CALLER:
        return [1]
    return [view.offset, view.buffer.drift, *(view.strides[axis] for axis, _ in loops)]
