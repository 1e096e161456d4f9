"""Chooses the register tile of a window on a scalar core."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT16, INT32, DType, Shape, is_float, limits
from nnkiln.targets.native.problems import Window
from nnkiln.targets.native.processors import Dot, Processor

_MOST_UNROLLED_TAPS = 9
# On a Cortex-M4, 5x5 then takes 1.4 instructions for a product and not 2.3, in 500 more bytes.
_MOST_PAIRED_TAPS = 25
# Pointers, a counter, and the weights and the input of one row of taps.
_REGISTERS_BESIDE_SUMS = 8
# On a Cortex-M0+, three results with their spills still take an eighth less than one alone.
_FEWEST_RESULTS, _MOST_RESULTS = 3, 6
# Instructions on a Cortex-M4: to rescale and store a result, and for a tile's loop and constants.
_RESULT_COST, _TILE_COST = 7, 12


@dataclass(frozen=True, slots=True)
class ScalarWindowSchedule:
    rows: int  # of a tile
    columns: int
    block: Shape  # the rows and columns of taps that are unrolled; it divides the window
    halves: Dot | None = None  # takes two taps at once, from weights that are kept in 16 bits
    uniform: float | None = None  # the value of every weight, which then need not be stored
    channels: int = 1  # taken at once: more only for the maximum of the bytes in a word


def schedule_scalar_window(cpu: Processor, problem: Window, shape: Shape) -> ScalarWindowSchedule:
    _, height, width, _ = shape
    uniform = uniform_weight(problem)
    halves = _halves(cpu, problem) if uniform is None and not cpu.short_code else None
    block = _block(problem.kernel, _MOST_PAIRED_TAPS if halves else _MOST_UNROLLED_TAPS)
    taps = math.prod(block)
    most = _most_results(cpu, problem.dot.sums)

    def cost(tile: tuple[int, int]) -> int:
        rows, columns = tile
        sides = zip(tile, block, problem.stride, problem.dilation, strict=True)
        loads = math.prod(_distinct(*side) for side in sides)
        blocks = math.prod(problem.kernel) // taps
        each = blocks * (rows * columns * taps + loads + taps) + rows * columns * _RESULT_COST
        return ceil_div(height, rows) * ceil_div(width, columns) * (each + _TILE_COST)

    # In a tile of several rows and columns, too many weights are in use at once.
    tiles = [(1, columns) for columns in range(1, min(most, width) + 1)]
    if block[1] == 1:
        tiles += [(rows, 1) for rows in range(2, min(most, height) + 1)]
    channels = _channels_at_once(cpu, problem)
    return ScalarWindowSchedule(*min(tiles, key=cost), block, halves, uniform, channels)


def _most_results(cpu: Processor, sums: DType) -> int:
    """Arithmetic that takes calls or pairs of registers gains nothing from a tile."""
    has_unit = sums in cpu.square_roots  # which come with every floating-point unit
    is_direct = has_unit if is_float(sums) else sums.itemsize <= cpu.index.itemsize
    if cpu.short_code or not is_direct:
        return 1
    return min(max(cpu.registers - _REGISTERS_BESIDE_SUMS, _FEWEST_RESULTS), _MOST_RESULTS)


def _channels_at_once(cpu: Processor, problem: Window) -> int:
    takes_bytes = cpu.byte_differences is not None and cpu.has_unaligned_words
    is_pool_of_bytes = problem.weights is None and problem.x.encoding.dtype.itemsize == 1
    fills_words = problem.x.shape[3] % INT32.itemsize == 0
    return INT32.itemsize if takes_bytes and is_pool_of_bytes and fills_words else 1


def _block(kernel: Shape, most_taps: int) -> Shape:
    def unrolled(size: int, most: int) -> int:
        return max(n for n in range(1, most + 1) if size % n == 0)

    columns = unrolled(kernel[1], _MOST_UNROLLED_TAPS)
    return unrolled(kernel[0], most_taps // columns), columns


def _distinct(results: int, taps: int, stride: int, dilation: int) -> int:
    """The elements that so many results read along one axis."""
    return len({i * stride + tap * dilation for i in range(results) for tap in range(taps)})


def uniform_weight(problem: Window) -> float | None:
    weights = problem.weights
    if weights is None or not np.all(weights == weights.flat[0]):
        return None
    value: float = weights.flat[0].item()
    return value


def _halves(cpu: Processor, problem: Window) -> Dot | None:
    """Only if taps can be paired: other weights stay as small as they are."""
    kind, (rows, _) = problem.dot, _block(problem.kernel, _MOST_PAIRED_TAPS)
    if kind.sums != INT32 or problem.weights is None or rows == 1:
        return None
    if any(limits(dtype)[1] > limits(INT16)[1] for dtype in (kind.data, kind.weights)):
        return None
    return next((dot for dot in cpu.dots if dot.unpacking), None)
