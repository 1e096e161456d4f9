"""Schedules a window for a microcontroller with few vector registers, whose loads widen."""

from __future__ import annotations

import math

from nnkiln.ir.types import INT16, INT32, Shape
from nnkiln.targets.native.problems import Window
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.schedules.scalar_window import uniform_weight
from nnkiln.targets.native.schedules.window import WindowSchedule

_MOST_UNROLLED_TAPS = 9
_FEWEST_LANES = 4  # no load widens bytes further


def schedule_widening_window(
    cpu: Processor, problem: Window, shape: Shape
) -> WindowSchedule | None:
    """One result at a time, since two would spill. None if only a scalar schedule will do."""
    kind, channels = problem.dot, shape[3]
    are_halves = max(kind.data.itemsize, kind.weights.itemsize) <= INT16.itemsize
    widest = cpu.lanes(INT16 if kind.sums == INT32 and are_halves else kind.sums)
    width = min(widest, 1 << (channels.bit_length() - 1))
    if width < _FEWEST_LANES:
        return None
    return WindowSchedule(
        rows=1,
        columns=1,
        width=width,
        fold=1,
        unrolled=math.prod(problem.kernel) <= _MOST_UNROLLED_TAPS and not cpu.short_code,
        alternates=width > cpu.lanes(kind.sums),
        overlaps=True,
        uniform=uniform_weight(problem),
    )
