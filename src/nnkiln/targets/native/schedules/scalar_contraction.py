"""Chooses the tile and the unrolling of a contraction, for a core without vectors.

Such a core runs about one instruction at a time, so the model counts instructions and registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import Shape, is_float
from nnkiln.targets.native.problems import Contraction
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.schedules.contraction import evenly_spaced

_MOST_SIDE = 8
_UNROLLINGS = (1, 2, 3, 4, 6, 8, 12, 16)
# A kernel may grow by so many instructions for each 1% that it gains, by `short_code`.
_GROWTH_PER_PERCENT = {False: 80, True: 2}
# In instructions, as read from the code for Cortex-M4.
_TURN = 4  # two pointers, a comparison and a branch
_TILE = 14  # addresses and counters, most of them on the stack
_NODE = 3  # of the epilogue, for each result


class Span(NamedTuple):
    """Tiles of one size along an axis."""

    first: int
    tiles: int
    size: int


class Tiling(NamedTuple):
    """What is left over gets a smaller tile, unless the last tile `overlaps` the one before."""

    total: int
    size: int
    overlaps: bool

    @property
    def spans(self) -> list[Span]:
        full, rest = divmod(self.total, self.size)
        if self.overlaps or not rest:
            return [Span(0, full + bool(rest), self.size)]
        return [Span(0, full, self.size), Span(full * self.size, 1, rest)]


@dataclass(frozen=True, slots=True)
class ScalarSchedule:
    """Loops run over panels of channels, then lines of pixels, then the tiles of a line."""

    pixels: Tiling  # of a line, which is a row or all the rows
    channels: Tiling
    unrolled: int  # the most steps of the reduction in one turn of a loop
    is_tight: bool  # whether the tile needs nearly all the registers

    def turns(self, count: int, steps_of_each: int) -> tuple[int, int, int]:
        """The turns of a loop over `count` parts, the parts of a turn, and those left over."""
        together = max(self.unrolled // steps_of_each, 1)
        turns, rest = divmod(count, together)
        return (turns, together, rest) if turns > 1 else (0, 0, count)


def steps_of_run(problem: Contraction) -> tuple[int, int]:
    """Whole steps, and then single products where those are cheaper than a step filled with 0."""
    steps, rest = divmod(problem.run_length, problem.dot.depth)
    return (steps + 1, 0) if 2 * rest > problem.dot.depth else (steps, rest)


def schedule_scalar(
    cpu: Processor, problem: Contraction, result_strides: Sequence[Shape], epilogue_nodes: int
) -> ScalarSchedule:
    """`result_strides` are those of all that the epilogue reads and writes."""
    walked = (problem.x_strides[1:], *(strides[:3] for strides in result_strides))
    wraps = not problem.batched and all(evenly_spaced(problem.pixels, x) for x in walked)
    length = math.prod(problem.pixels) if wraps else problem.pixels[2]

    def cost(schedule: ScalarSchedule) -> float:
        executed, written = _instructions(cpu, problem, schedule, _NODE * epilogue_nodes + 1)
        return executed * (100 + written / _GROWTH_PER_PERCENT[cpu.short_code])

    candidates = (
        ScalarSchedule(pixels, channels, unrolled, spare < 2)
        for pixels, channels in product(_tilings(length), _tilings(problem.channels))
        if (spare := _spare_registers(cpu, problem, pixels.size, channels.size)) >= 0
        or pixels.size == channels.size == 1
        for unrolled in _UNROLLINGS
    )
    return min(candidates, key=cost)


def _tilings(total: int) -> Iterator[Tiling]:
    for size in range(1, min(total, _MOST_SIDE) + 1):
        yield Tiling(total, size, False)
        if total % size:
            yield Tiling(total, size, True)


def _spare_registers(cpu: Processor, problem: Contraction, pixels: int, channels: int) -> int:
    """The operands of the shorter side are held, while those of the other pass through."""
    dot = problem.dot
    sums = pixels * channels * ceil_div(dot.sums.itemsize, cpu.index.itemsize)
    words = dot.depth // 2 if dot.unpacking else 1
    operands = (min(pixels, channels) + 1) * words + (not dot.accumulates)
    pointers = 0 if is_float(dot.sums) else 2  # floats have registers of their own
    return cpu.registers - sums - operands - pointers - bool(problem.weight_offset)


def _instructions(
    cpu: Processor, problem: Contraction, schedule: ScalarSchedule, epilogue: int
) -> tuple[int, int]:
    """Those that one line of pixels executes, and those in the kernel."""
    executed = written = 0
    for pixels, channels in product(schedule.pixels.spans, schedule.channels.spans):
        run, code = _reduction(cpu, problem, schedule, pixels.size, channels.size)
        # Each sum starts as a copy of its bias, and each channel loads its constants.
        rest = channels.size * (pixels.size * (epilogue + 1) + 3) + _TILE
        executed += pixels.tiles * channels.tiles * (run + rest)
        written += code + rest
    return executed, written


def _reduction(
    cpu: Processor, problem: Contraction, schedule: ScalarSchedule, pixels: int, channels: int
) -> tuple[int, int]:
    """The instructions that a tile executes for its sums, and their number in the code."""
    dot, (steps, singles) = problem.dot, steps_of_run(problem)
    loads = (pixels + channels) * (1 if cpu.has_load_offsets else 2)
    step = single = loads + pixels * channels * (1 if dot.accumulates else 2)
    if dot.unpacking:
        # A load for each word, and two instructions to spread a word of bytes.
        data, weights = (3 if x.itemsize == 1 else dot.depth // 2 for x in (dot.data, dot.weights))
        step = pixels * data + channels * weights + pixels * channels * dot.depth // 2
        step -= channels // 2 if pixels >= channels else 0  # weights that are held load in pairs
    turn = _TURN + (_spare_registers(cpu, problem, pixels, channels) < 1)

    def repeated(count: int, steps_of_each: int, executed: int, written: int) -> tuple[int, int]:
        turns, together, rest = schedule.turns(count, steps_of_each)
        entry = _TURN * bool(turns)
        return count * executed + turns * turn + entry, (together + rest) * written + 2 * entry

    executed, written = (total + singles * single for total in repeated(steps, 1, step, step))
    steps += bool(singles)
    for count, _ in reversed(problem.runs):
        executed, written = repeated(count, steps, executed, written)
        steps *= count
    return executed, written
