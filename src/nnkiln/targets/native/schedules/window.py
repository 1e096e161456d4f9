"""Chooses the register tile of a window."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnkiln.ir.types import Shape
from nnkiln.targets.native.problems import Window
from nnkiln.targets.native.processors import Processor

_MOST_UNROLLED_TAPS = 25


@dataclass(frozen=True, slots=True)
class WindowSchedule:
    rows: int  # of a tile
    columns: int  # of a tile, in vectors
    width: int  # the elements in a vector of input
    fold: int  # the pixels in a vector, if they have few channels
    unrolled: bool
    gaps: Shape = (1, 1)  # between the rows of a tile, and between its columns
    alternates: bool = False  # whether even and odd lanes of 16 bits have a vector of sums each
    overlaps: bool = False  # whether the last channels fill a vector with some of those before
    uniform: float | None = None  # the value of every weight, which then need not be stored


def tile_count(length: int, size: int, gap: int) -> int:
    """`gap` tiles interleave to cover a stretch. The last stretch has only those that it needs."""
    stretches, rest = divmod(length, size * gap)
    return stretches * gap + min(rest, gap)


def schedule_window(cpu: Processor, problem: Window, shape: Shape) -> WindowSchedule:
    _, height, width, channels = shape
    elements = cpu.lanes(problem.dot.sums) * problem.depth
    fold = max(min(elements // channels, width), 1)
    # With a stride, results share little input, and larger tiles only spill.
    most = max(8 // problem.depth // max(problem.stride), 1)
    taps = math.prod(problem.kernel)

    def gaps(tile: tuple[int, int]) -> Shape:
        """Results that lie as far apart as the taps of a dilated window share their input."""
        sides = zip(tile, problem.dilation, problem.stride, (height, width), strict=True)
        return tuple(
            gap if step == fold == 1 and 1 < n <= length // gap else 1
            for n, gap, step, length in sides
        )

    def cost(tile: tuple[int, int]) -> float:
        (rows, columns), (down, across) = tile, gaps(tile)
        tiles = tile_count(height, rows, down) * tile_count(width, columns * fold, across)
        sides = zip(tile, problem.kernel, problem.stride, strict=True)
        loads = taps + math.prod((n - 1) * min(step, size) + size for n, size, step in sides)
        return tiles * (rows * columns * taps + loads / 2)

    tiles = [
        (rows, columns)
        for rows in range(1, min(most, height) + 1)
        for columns in range(1, min(most // rows, width // fold) + 1)
    ]
    best = min(tiles, key=cost)
    return WindowSchedule(*best, elements, fold, taps <= _MOST_UNROLLED_TAPS, gaps(best))
