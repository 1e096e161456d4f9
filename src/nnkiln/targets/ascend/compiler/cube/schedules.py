"""Chooses the tile sizes of a product, and how many cores share it, by counting cycles."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from nnkiln.ir.sizes import ceil_div, rounded_up
from nnkiln.ir.types import DType
from nnkiln.targets.ascend.chips import BLOCK, FRACTAL_ROWS, Chip
from nnkiln.targets.ascend.costs import RATES, product_cycles, transfer_cycles
from nnkiln.targets.ascend.tiles import per_block

_SUM_BYTES = 4
# Of schedules that are this near to the quickest, the one with the fewest instructions wins.
_AS_GOOD = 1.05
# Longer loads into L1 save no time, and the cube waits for the first.
_STEPS_PER_LOAD = (1, 2, 4, 8)


@dataclass(frozen=True, slots=True)
class Problem:
    """`count` images, each convolved with a window. A matrix is one row of pixels."""

    dtype: DType
    result_dtype: DType
    count: int
    plane: tuple[int, int]  # of the result
    channels: int
    filters: int
    has_bias: bool = False
    kernel: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def depth_unit(self) -> int:
        """Channels are loaded in whole blocks, and a fractal of the right operand is as deep."""
        return max(per_block(self.dtype), FRACTAL_ROWS if self.taps == 1 else 0)

    def reach(self, axis: int, outputs: int) -> int:
        """The rows or columns of the padded input that so many of the result's depend on."""
        return (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1


@dataclass(frozen=True, slots=True)
class Schedule:
    """L1, L0A and L0B are always double-buffered, and L0C is if two tiles fit."""

    patch: tuple[int, int]  # of the result in one tile: whole rows, or a part of one
    filters: int  # of one tile
    channels: int  # of one load into L1
    depth: int  # of one product, out of channels times taps
    accumulators: int
    cores: int


@functools.lru_cache(maxsize=256)
def choose(problem: Problem, chip: Chip) -> Schedule:
    """The problem must `fit`."""
    estimates = {each: _estimate(problem, each, chip) for each in _candidates(problem, chip)}
    quickest = min(cycles for cycles, _ in estimates.values())
    good = (each for each, (cycles, _) in estimates.items() if cycles <= _AS_GOOD * quickest)
    return min(good, key=lambda each: estimates[each][::-1])


def fits(problem: Problem, chip: Chip) -> bool:
    """Whether L1 has room for the smallest tile: one window of one block of channels."""
    return any(_candidates(problem, chip))


def _sizes(length: int, unit: int, most: int) -> list[int]:
    """Doubling multiples of the unit, and then the whole."""
    doubled = itertools.takewhile(lambda n: n < length, (unit << i for i in itertools.count()))
    return [n for n in (*doubled, length) if n <= most]


def _patches(plane: tuple[int, int], most: int) -> list[tuple[int, int]]:
    height, width = plane
    parts = [(1, n) for n in (1, *_sizes(width, FRACTAL_ROWS, most))]
    rows = {min(height, n // width) for n in _sizes(most, FRACTAL_ROWS, most)}
    return parts + [(n, width) for n in sorted(rows) if n > 1]


def _candidates(problem: Problem, chip: Chip) -> Iterator[Schedule]:
    room, size, unit = chip.capacities, problem.dtype.itemsize, problem.depth_unit
    # An operand's tile is padded to whole fractals, whichever way round it is loaded.
    side = max(FRACTAL_ROWS, per_block(problem.dtype))
    most_filters = room["BT"] // 2 // _SUM_BYTES if problem.has_bias else problem.filters
    channels = rounded_up(problem.channels, unit)
    for patch, filters in itertools.product(
        _patches(problem.plane, room["L0A"] // 2 // BLOCK),
        _sizes(problem.filters, side, most_filters),
    ):
        rows, columns = rounded_up(math.prod(patch), FRACTAL_ROWS), rounded_up(filters, side)
        accumulators = min(2, room["L0C"] // (rows * columns * _SUM_BYTES))
        depth = min(room["L0A"] // rows, room["L0B"] // columns) // (2 * size * unit) * unit
        if not (accumulators and depth):
            continue
        pixels = rounded_up(_pixels(problem, patch), side)
        free = room["L1"] // 2 - room["BT"]
        fitting = min(channels, free // ((pixels + problem.taps * columns) * size))
        wanted = (max(unit, n * depth // problem.taps) for n in _STEPS_PER_LOAD)
        loads = {min(n, fitting) // unit * unit for n in (*wanted, channels)} - {0}
        cores = min(chip.cores["aic"], _tiles(problem, patch, filters))
        for load in sorted(loads):
            yield Schedule(patch, filters, load, depth, accumulators, cores)


def _pixels(problem: Problem, patch: tuple[int, int]) -> int:
    return problem.reach(0, patch[0]) * problem.reach(1, patch[1])


def _tiles(problem: Problem, patch: tuple[int, int], filters: int) -> int:
    cuts = zip((*problem.plane, problem.filters), (*patch, filters), strict=True)
    return problem.count * math.prod(ceil_div(length, size) for length, size in cuts)


def _estimate(problem: Problem, schedule: Schedule, chip: Chip) -> tuple[float, int]:
    """The cycles of the busiest core, and a count of the instructions of all."""
    rates, size = RATES[chip.name], problem.dtype.itemsize
    rows, columns = math.prod(schedule.patch), schedule.filters
    tiles = _tiles(problem, schedule.patch, columns)
    turns = ceil_div(tiles, schedule.cores)
    loads = ceil_div(problem.channels, schedule.channels)
    deep = schedule.channels * problem.taps
    depth, steps = min(schedule.depth, deep), loads * ceil_div(deep, schedule.depth)
    in_steps = rounded_up(problem.channels, problem.depth_unit) * problem.taps / depth

    def loading(elements: int) -> float:
        nbytes = elements * size
        return max(
            transfer_cycles(chip, "GM", "L1", nbytes), nbytes * schedule.cores / rates.l2_rate
        )

    weights = loading(deep * columns)
    features = loading(_pixels(problem, schedule.patch) * schedule.channels)
    # Weights that are loaded whole stay in L1 for the tiles that follow.
    reuses = 1 if loads > 1 else min(turns, tiles // ceil_div(problem.filters, columns))
    load = features + weights / reuses
    move = sum(
        transfer_cycles(chip, "L1", memory, width * depth * size)
        for memory, width in (("L0A", rows), ("L0B", columns))
    )
    product = product_cycles(chip, rows, depth, columns, problem.dtype)
    store = transfer_cycles(chip, "L0C", "GM", rows * columns * problem.result_dtype.itemsize, rows)
    cube = in_steps * product + (store if schedule.accumulators == 1 else 0)
    tile = max(load * problem.channels / schedule.channels, in_steps * move, cube, store)
    filling = features + weights + move + product + store
    cycles = rates.dispatch + rates.resolve + filling + turns * tile
    return cycles, tiles * (3 * steps + 2 * loads + 3)
