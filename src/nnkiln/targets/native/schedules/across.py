"""Schedules a contraction for dot products that add across a vector, into a scalar register."""

from __future__ import annotations

from nnkiln.ir.sizes import ceil_div
from nnkiln.targets.native.problems import Contraction
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.schedules.contraction import ContractionSchedule

# A step of four channels is 36 bytes of code, and setting up an inner loop takes 7 instructions.
_MOST_UNROLLED_STEPS = 10
_REACH = 128  # Helium's offsets have seven bits


def schedule_across(cpu: Processor, problem: Contraction) -> ContractionSchedule:
    """One pixel, and as many channels as fill a vector for the epilogue.

    Helium sums into even registers only, so there is no room for a second pixel. That costs little:
    loads and products then alternate, and the Cortex-M55 overlaps each such pair.
    """
    dot = problem.dot
    run_steps = ceil_div(problem.run_length, dot.depth)
    most = 1 if cpu.short_code else _MOST_UNROLLED_STEPS
    steps, unrolled = 1, 0
    for count in (run_steps, *(count for count, _ in reversed(problem.runs))):
        if (steps := steps * count) <= most:
            unrolled += 1
    return ContractionSchedule(
        pixels=1,
        vectors=min(cpu.lanes(dot.sums), problem.channels),
        lanes=1,
        wraps=False,
        block=1,
        stored_weights=dot.weights,
        permutes=False,
        unrolled=unrolled,
        reach=_REACH,
    )
