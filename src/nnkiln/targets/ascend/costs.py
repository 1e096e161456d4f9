"""The cycles for which work keeps its pipe: for the opcodes' rows, and for choosing tile sizes.

Waiting is not counted here. The simulator adds each pipe's latency, and what sharing GM costs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nnkiln.ir.sizes import ceil_div, rounded_up
from nnkiln.ir.types import DType
from nnkiln.targets.ascend.chips import BLOCK, Chip
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile, bits, per_block

if TYPE_CHECKING:
    from nnkiln.targets.ascend.opcodes.table import Cost

REPEAT = 256  # the bytes that the vector unit takes at once
_CUBE_START = 6


@dataclass(frozen=True, slots=True)
class Rates:
    """Rates are in bytes per cycle for one core, and the rest is in cycles."""

    paths: Mapping[tuple[str, str], float]  # those from and to GM as if L2 held all of it
    memory_rate: float  # of the memory behind L2, for the whole chip
    l2_rate: float  # for the whole chip
    latencies: Mapping[str, float]  # from the end of a pipe's work until others can see it
    launch: float  # once for a program
    dispatch: float = 200  # before each task
    resolve: float = 630  # from the end of a task until those that depend on it can be dispatched
    link_rate: float = 6  # between ranks
    link_latency: float = 3600
    other_paths: float = 19
    is_calibrated: bool = False


def _paths(load: float, store: float, l0a: float, l0b: float) -> dict[tuple[str, str], float]:
    return {
        **dict.fromkeys((("GM", "UB"), ("GM", "L1"), ("GM", "GM")), load),
        **dict.fromkeys((("UB", "GM"), ("L0C", "GM")), store),
        **dict.fromkeys((("L0C", "L1"), ("L0C", "UB"), ("UB", "L1"), ("L1", "UB")), 74),
        ("L1", "L0A"): l0a,
        ("L1", "L0B"): l0b,
        ("L1", "L1"): 128,
        ("UB", "UB"): REPEAT,
    }


_LATENCIES = {"V": 28, "MTE2": 50, "MTE3": 50, "FIX": 50}
# These two are fitted to four published GEMM times, by `conformance/ascend_timing.py --fit`.
_LOAD_RATE, _LAUNCH = 82.3, 17_500
_910B = Rates(_paths(_LOAD_RATE, 64, 256, 128), 24 * 32, 24 * 110, _LATENCIES, _LAUNCH)
RATES = {
    "910b": replace(_910B, is_calibrated=True),
    "950": replace(_910B, paths=_paths(100, 40, 256, 256), memory_rate=28 * 31, l2_rate=28 * 100),
    # No rate of this chip is published. It gets those of one core of a 910b without L2.
    "kirin9030": replace(_910B, paths=_paths(32, 32, 256, 128), memory_rate=32, l2_rate=math.inf),
}

# The cycles of one repeat. An operation that is a sequence of these names each, or gives `passes`.
VECTOR_KINDS = {
    **dict.fromkeys(("scalar", "abs", "relu", "rsqrt", "fill", "copy", "block_reduce"), 1),
    **dict.fromkeys(("add", "mul", "bitwise", "compare", "select", "cast", "exp", "ln", "sqrt"), 2),
    "div": 4,
    "reduce": 7,
    "merge": 78,
    # Estimates: none of these is published.
    "transpose": 4,
    "gather": 16,
    "software": 30,  # trigonometry, erf, pow and the like
    "sort": 32,
}


def product_cycles(chip: Chip, rows: int, depth: int, columns: int, dtype: DType) -> float:
    """Of one [rows, depth] by [depth, columns] product on the cube."""
    steps = math.prod(
        ceil_div(size, step)
        for size, step in zip(
            (rows, columns, depth), (*chip.cube_step, per_block(dtype)), strict=True
        )
    )
    return _CUBE_START + steps * (2 if bits(dtype) == 32 else 1)


def transfer_cycles(chip: Chip, source: str, target: str, nbytes: int, runs: int = 1) -> float:
    """Of moving `nbytes` that lie in `runs` pieces. A piece takes whole blocks, and a cycle."""
    rates = RATES[chip.name]
    rate = rates.paths.get((source, target), rates.other_paths)
    return runs * max(1, rounded_up(ceil_div(nbytes, max(runs, 1)), BLOCK) / rate)


def vector_cycles(kind: str, nbytes: int) -> float:
    return VECTOR_KINDS[kind] * ceil_div(nbytes, REPEAT)


def vector(*kinds: str, passes: float = 1) -> Cost:
    """Each of `kinds`, `passes` times, over the largest operand."""
    slope = passes * sum(VECTOR_KINDS[kind] for kind in kinds)

    def cost(chip: Chip, instruction: Instruction) -> float:
        largest = max(map(_padded_bytes, _operands(instruction)), default=0)
        return slope * ceil_div(largest, REPEAT)

    return cost


def scalar(per_element: float = 4) -> Cost:
    """A loop of the scalar unit over the largest operand."""
    return lambda _, it: per_element * max((tile.size for tile in _operands(it)), default=1)


def cube() -> Cost:
    """The left operand is the first input, and the result is [rows, columns]."""

    def cost(chip: Chip, instruction: Instruction) -> float:
        left = next((tile for tile in instruction.inputs if tile.memory == "L0A"), None)
        left = left or instruction.inputs[0]
        *rows, columns = instruction.output.shape
        depth = left.size // max(math.prod(rows), 1)
        return product_cycles(chip, math.prod(rows), depth, columns, left.dtype)

    return cost


def transfer() -> Cost:
    """From the first input to the first output, of as many bytes as the output has."""

    def cost(chip: Chip, instruction: Instruction) -> float:
        tiles = _operands(instruction)
        if not tiles:
            return 1
        target, source = tiles[0], (instruction.inputs or tiles)[0]
        runs = max(map(_runs_in_gm, (source, target))) if source.shape == target.shape else 1
        return transfer_cycles(chip, source.memory, target.memory, target.nbytes, runs)

    return cost


def _operands(instruction: Instruction) -> tuple[Tile, ...]:
    return instruction.outputs + instruction.inputs


def _padded_bytes(tile: Tile) -> int:
    *rows, columns = tile.shape or (1,)
    return math.prod(rows) * rounded_up(columns, per_block(tile.dtype)) * bits(tile.dtype) // 8


def _runs_in_gm(tile: Tile) -> int:
    return tile.runs()[0].size if tile.memory == "GM" else 1
