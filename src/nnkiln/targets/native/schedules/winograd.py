"""Chooses between a direct convolution and Winograd's algorithms."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import ceil_div
from nnkiln.targets.native import winograd
from nnkiln.targets.native.problems import Contraction
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.schedules.contraction import (
    ContractionSchedule,
    cycles,
    schedule_contraction,
)
from nnkiln.targets.native.schedules.sharing import shares_for

# For each vector of a plane, to transform it and to store and load it. Measured on Zen 3.
_TRANSFORM_CYCLES = 2.5
# From beyond L2, on one core.
_BYTES_PER_CYCLE = 12


@dataclass(frozen=True, slots=True)
class WinogradSchedule:
    """Blocks of tiles are transformed, multiplied and transformed back, and stay in cache."""

    algorithm: winograd.Algorithm
    block: int
    products: ContractionSchedule
    shares: int = 1  # each takes some of the blocks
    shared_cycles: float = 0


def schedule_winograd(
    cpu: Processor, node: Node, direct: Contraction, schedule: ContractionSchedule
) -> WinogradSchedule | None:
    """None if the direct schedule is about as fast."""
    if cpu.is_microcontroller:  # the weights would grow
        return None
    if direct.x.shape[-1] < cpu.lanes(direct.dot.sums):  # too few to transform as a vector
        return None
    if cpu.strict and direct.dot.sums.kind == "f":
        return None
    options = [_schedule(cpu, direct, each) for each in winograd.algorithms(node, direct)]
    cost, best = min(options, key=lambda option: option[0], default=(math.inf, None))
    if not best or cost >= 0.9 * cycles(cpu, direct, schedule):
        return None
    # The algorithm decides how floats round, so it must not depend on the threads.
    shares = min(shares_for(cpu, cost), math.prod(winograd.tile_counts(direct, best.algorithm)))
    return best if shares == 1 else _schedule(cpu, direct, best.algorithm, shares)[1]


def _schedule(
    cpu: Processor, direct: Contraction, algorithm: winograd.Algorithm, shares: int = 1
) -> tuple[float, WinogradSchedule]:
    dot, planes, depth = direct.dot, algorithm.planes, direct.x.shape[3]
    tiles = math.prod(winograd.tile_counts(direct, algorithm))
    tile_bytes = planes * (depth * dot.data.itemsize + direct.channels * dot.sums.itemsize)
    weight_bytes = planes * depth * direct.channels * dot.weights.itemsize
    streamed = weight_bytes if weight_bytes > cpu.l2_bytes // 2 else 0
    # Every block reads all the weights again, so large ones call for large blocks.
    most = min(max(cpu.l2_bytes // 4, streamed) // tile_bytes + 12, 96 if streamed else 24)
    block = ceil_div(tiles, shares * ceil_div(tiles, most * shares))
    blocks = ceil_div(tiles, block)
    problem, results = winograd.products(direct, algorithm, block)
    inner = schedule_contraction(cpu, problem, [results.strides])
    vectors = ceil_div(depth, cpu.lanes(dot.data)) + ceil_div(direct.channels, cpu.lanes(dot.sums))
    transforms = block * planes * vectors * _TRANSFORM_CYCLES
    cost = blocks * (cycles(cpu, problem, inner) + transforms + streamed / _BYTES_PER_CYCLE)
    return cost, WinogradSchedule(algorithm, block, inner, min(shares, blocks), cost)
