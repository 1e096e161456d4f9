"""Chooses the loops of a loop nest, and the axis along which it uses vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnkiln.ir.types import Shape

_MOST_CHANNELS_IN_A_LANE = 4
_FEWEST_LANES_IN_PLACE = 4


@dataclass(frozen=True, slots=True)
class NestSchedule:
    """Vectors run either along the last loop or along the reduced axis."""

    loops: tuple[tuple[int, int], ...]  # the axis and the count, outermost first
    lanes: int
    reduction_lanes: int = 1
    within: tuple[int, int] = (0, 1)  # a short loop further in, of which each lane takes the whole

    @property
    def overlaps(self) -> bool:
        """Whether the last vector of a line repeats elements of the one before."""
        return bool(self.loops and self.loops[-1][1] % self.lanes)


def schedule_nest(
    shape: Shape, strides: Sequence[Shape], lanes: int, reduced: int | None = None
) -> NestSchedule:
    """`strides` has those of every tensor that is touched, the result's first."""
    kept = [axis for axis, size in enumerate(shape) if size > 1 and axis != reduced]
    loops: list[tuple[int, int]] = []
    for axis in sorted(kept, key=lambda axis: -abs(strides[0][axis])):
        size = shape[axis]
        if loops and all(steps[loops[-1][0]] == steps[axis] * size for steps in strides):
            size *= loops.pop()[1]
        loops.append((axis, size))
    if reduced is not None and (not loops or any(steps[reduced] == 1 for steps in strides)):
        return NestSchedule(tuple(loops), 1, _fitted(lanes, shape[reduced]))
    return NestSchedule(tuple(loops), _fitted(lanes, loops[-1][1]) if loops else 1)


def with_short_loop_in_lanes(
    schedule: NestSchedule, strides: Sequence[Shape], lanes: int
) -> NestSchedule:
    """Pixels of few channels fill vectors together, where no tensor needs a gather for that."""
    if len(schedule.loops) < 2:
        return schedule
    *outer, (across, count), (axis, size) = schedule.loops
    patterns = [(steps[across], steps[axis]) for steps in strides]
    are_dense = all(pattern == (size, 1) or pattern[0] in (0, 1) for pattern in patterns)
    fits = size <= _MOST_CHANNELS_IN_A_LANE and count >= lanes
    if not (fits and are_dense and patterns[0] == (size, 1)):
        return schedule
    return NestSchedule((*outer, (across, count)), lanes, within=(axis, size))


def without_overlap(schedule: NestSchedule) -> NestSchedule:
    """Vectors that divide the line let a nest run in place, which is worth some of their lanes."""
    lanes = math.gcd(schedule.lanes, schedule.loops[-1][1]) if schedule.loops else 1
    return replace(schedule, lanes=lanes) if lanes >= _FEWEST_LANES_IN_PLACE else schedule


def _fitted(lanes: int, size: int) -> int:
    """The largest power of two that exceeds neither."""
    return min(lanes, 1 << (size.bit_length() - 1))
