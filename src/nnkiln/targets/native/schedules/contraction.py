"""Chooses the register tile and the cache block of a contraction."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT8, DType, Shape, is_float, limits
from nnkiln.targets.native.excess import cost_again
from nnkiln.targets.native.problems import Contraction
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.schedules.sharing import shared_loop, shares_for
from nnkiln.targets.native.views import View

_MOST_VECTORS = 8
# Pixels that are not evenly spaced need an address register each.
_MOST_SCATTERED_PIXELS = 8
_MOST_PIXELS = 14
# Among more tiles, the wait of the first hardly counts.
_MOST_TILES_THAT_PREFETCH = 32
# With fewer, threads that share panels spend their time passing the result's cache lines around.
_STEPS_THAT_OUTWEIGH_STORES = 128


@dataclass(frozen=True, slots=True)
class ContractionSchedule:
    """Loops run over blocks of tiles, then panels of channels, then the tiles of the block."""

    pixels: int  # of a tile
    vectors: int  # of a panel
    lanes: int
    wraps: bool  # whether a tile may run on into the next row
    block: int
    stored_weights: DType
    permutes: bool  # whether channels may go to any lane
    prefetches: bool = False  # whether the tiles of a block fetch the next panel between them
    unrolled: int = 0  # how many of the reduction's loops, from the innermost
    reach: int = 0  # of the offset in an unrolled load, in units of its alignment
    shared: str | None = None  # what threads divide between them: "sets", "tiles" or "panels"
    shares: int = 1
    shared_cycles: float = 0

    def line_length(self, problem: Contraction) -> int:
        return math.prod(problem.pixels) if self.wraps else problem.pixels[2]

    def tiles(self, problem: Contraction) -> int:
        length = self.line_length(problem)
        return math.prod(problem.pixels) // length * ceil_div(length, self.pixels)


def schedule_contraction(
    cpu: Processor, problem: Contraction, result_strides: Sequence[Shape]
) -> ContractionSchedule:
    """`result_strides` are those of all that the epilogue reads and writes."""
    scattered_input = not evenly_spaced(problem.pixels, problem.x_strides[1:])
    scattered = scattered_input + sum(
        not (problem.batched or evenly_spaced(problem.pixels, strides[:3]))
        for strides in result_strides
    )
    best = min(
        _candidates(cpu, problem, scattered > 0),
        key=lambda schedule: cycles(cpu, problem, schedule, scattered if schedule.wraps else 0),
    )
    best = replace(best, block=_block(cpu, problem, best), stored_weights=_storage(problem, best))
    return replace(best, prefetches=_gains_by_prefetching(cpu, problem, best))


def with_threads(
    cpu: Processor, problem: Contraction, schedule: ContractionSchedule
) -> ContractionSchedule:
    """Each thread reads only its part of whichever is larger: the pixels or the weights."""
    work = problem.sets * cycles(cpu, problem, schedule)
    if (shares := shares_for(cpu, work)) == 1:
        return schedule
    counts = {
        "tiles": schedule.tiles(problem),
        "panels": ceil_div(problem.channels, schedule.lanes * schedule.vectors),
    }
    order = ["tiles", "panels"]
    if (
        problem.channels > math.prod(problem.pixels)
        and problem.steps >= _STEPS_THAT_OUTWEIGH_STORES
    ):
        order.reverse()
    counts = {"sets": problem.sets} | {name: counts[name] for name in order}
    shared = list(counts)[shared_loop(list(counts.values()), shares)]
    return replace(schedule, shared=shared, shares=min(shares, counts[shared]), shared_cycles=work)


def is_far(cpu: Processor, view: View) -> bool:
    """Whether a float tensor is too large to count on any cache."""
    return is_float(view.dtype) and view.buffer.nbytes > 8 * cpu.l2_bytes


def evenly_spaced(sizes: Shape, strides: Shape) -> bool:
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


def _candidates(
    cpu: Processor, problem: Contraction, scattered: bool
) -> Iterator[ContractionSchedule]:
    dot, lanes = problem.dot, cpu.lanes(problem.dot.sums)
    permutes = bool(cpu.narrows) and dot.sums.kind == "i" and not isinstance(problem.weights, View)
    permutes &= dot.sums.itemsize == 4
    for wraps in (True, False):
        length = math.prod(problem.pixels) if wraps else problem.pixels[2]
        most = min(length, _MOST_SCATTERED_PIXELS if wraps and scattered else _MOST_PIXELS)
        for vectors in range(1, min(_MOST_VECTORS, ceil_div(problem.channels, lanes)) + 1):
            for pixels in range(1, most + 1):
                # Beside the sums: the weights, unless each is used once, a pixel and a product.
                others = (vectors if pixels > 1 else 0) + 1 + (not dot.accumulates)
                if cpu.is_microcontroller and pixels > 1:  # A product takes its pixel as a scalar.
                    others -= 1
                if dot.widening:  # the same for each step of a chain, and a vector of ones
                    others = dot.chain * (vectors if pixels > 1 else 1) + 4
                if pixels * vectors + others <= cpu.registers:
                    yield ContractionSchedule(
                        pixels, vectors, lanes, wraps, 1, dot.weights, permutes
                    )


def cycles(
    cpu: Processor, problem: Contraction, schedule: ContractionSchedule, scattered: int = 0
) -> float:
    """A core that starts two products, two loads and five instructions in a cycle."""
    dot, pixels, steps = problem.dot, schedule.pixels, problem.steps
    full, rest = divmod(ceil_div(problem.channels, schedule.lanes), schedule.vectors)
    total = 0.0
    for count, vectors in ((full, schedule.vectors), (bool(rest), rest)):
        products, loads = pixels * vectors, pixels + vectors
        instructions = products * (1 if dot.accumulates else 2) + loads + 2
        latency = 4 if dot.accumulates or is_float(dot.sums) else 1
        weight_bytes = vectors * cpu.vector_bytes
        # The pixels that pass through L1 push out a panel that would just fit.
        room = cpu.l1_bytes // 2 if is_float(dot.sums) and pixels > 1 else cpu.l1_bytes
        from_l2 = weight_bytes / 24 if weight_bytes * steps > room else 0
        work = products * dot.step_cost(dot.chain)
        step = max(work / 2, loads / 2, instructions / 5, latency, from_l2) + loads / 50
        if cpu.is_microcontroller:  # which starts one at a time
            step = instructions
        # Narrowing takes vectors in pairs.
        epilogue = pixels * (vectors + vectors % 2 * 0.3) * (1 if is_float(dot.sums) else 3)
        again = min(_excess_per_channel(problem) * vectors * schedule.lanes, steps)
        epilogue += again * products * cost_again(dot) / 2
        total += count * (steps * step + epilogue + pixels * scattered + 8)
    return total * schedule.tiles(problem)


def _excess_per_channel(problem: Contraction) -> float:
    return len(problem.excess.steps) / problem.bias.size if problem.excess else 0


def _block(cpu: Processor, problem: Contraction, schedule: ContractionSchedule) -> int:
    """Weights that stay in L1 anyway take a tile at a time. Others get a block of input in L2."""
    step_bytes = problem.dot.depth * problem.dot.weights.itemsize
    if problem.steps * problem.channels * step_bytes <= cpu.l1_bytes // 2:
        return 1
    pixel_bytes = problem.steps * step_bytes // math.prod(count for count, _ in problem.runs)
    tile_bytes = schedule.pixels * (pixel_bytes + problem.channels * problem.dot.data.itemsize)
    tiles = schedule.tiles(problem)
    blocks = ceil_div(tiles * tile_bytes, cpu.l2_bytes // 2)
    return ceil_div(tiles, blocks)


def _gains_by_prefetching(
    cpu: Processor, problem: Contraction, schedule: ContractionSchedule
) -> bool:
    """Without it, the first tile of a panel waits for memory, and the others leave memory idle.

    The loop of an integer product has no room for another instruction.
    """
    if (
        cpu.is_microcontroller
        or isinstance(problem.weights, View)
        or not is_float(problem.dot.sums)
    ):
        return False
    weight_bytes = problem.sets * problem.steps * problem.channels * problem.dot.weights.itemsize
    return weight_bytes > cpu.l2_bytes // 4 and 1 < schedule.block <= _MOST_TILES_THAT_PREFETCH


def _storage(problem: Contraction, schedule: ContractionSchedule) -> DType:
    """Weights that are used only once cost more to fetch than to widen."""
    weights, wide = problem.weights, problem.dot.weights
    if (
        problem.batched
        or isinstance(weights, View)
        or is_float(wide)
        or schedule.tiles(problem) > 1
    ):
        return wide
    least, most = limits(INT8)
    return INT8 if least <= weights.min() and weights.max() <= most else wide
