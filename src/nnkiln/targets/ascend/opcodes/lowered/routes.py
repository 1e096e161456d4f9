"""The copies that take a tile from one place to another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.sizes import ceil_div
from nnkiln.targets.ascend.chips import BLOCK
from nnkiln.targets.ascend.opcodes.layout import REPACKINGS
from nnkiln.targets.ascend.opcodes.requirements import is_same_place, need, need_shape, need_type
from nnkiln.targets.ascend.opcodes.table import instruction
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, Tile, bits

_LONGEST_SEQUENCE = 4096
_CONVOLUTION_LAYOUTS = ("nc1hwc0", "ndc1hwc0", "fractal_z", "fractal_z_3d")
# By the two memories, or for a route that takes precedence, by those and their layouts.
_ROUTES: dict[tuple[str, ...], str] = {
    ("GM", "UB"): "UB_COPY_IN",
    ("GM", "L1"): "L1_COPY_IN",
    ("UB", "GM"): "UB_COPY_OUT",
    ("UB", "UB"): "COPY_UB_TO_UB",
    ("UB", "L1"): "UB_COPY_L1_ND",
    ("UB", "VECTOR_REG"): "VLD",
    ("VECTOR_REG", "UB"): "VST",
    ("L1", "GM"): "L1_COPY_OUT",
    ("L1", "UB"): "L1_COPY_UB",
    ("L1", "L1"): "L1_TO_L1",
    ("L1", "L0A"): "L1_TO_L0A",
    ("L1", "L0B"): "L1_TO_L0B",
    ("L1", "L0AMX"): "L1_TO_L0A_SCALE",
    ("L1", "L0BMX"): "L1_TO_L0B_SCALE",
    ("L1", "BT"): "L1_TO_BT",
    ("L1", "FIX_QUANT_PRE"): "L1_TO_FIX_QUANT_PRE",
    ("L1", "FIX_RELU_PRE"): "L1_TO_FIX_RELU_PRE",
    ("L0C", "GM"): "L0C_COPY_OUT",
    ("L0C", "L1"): "L0C_TO_L1",
    ("L0C", "UB"): "L0C_COPY_UB",
    ("UB", "UB", "nd", "nz"): "UB_COPY_ND2NZ",
    ("UB", "L1", "nz", "nz"): "UB_COPY_L1",
    **{("UB", "GM", *layouts): name for name, layouts in REPACKINGS.items()},
    **{("L1", "GM", layout, layout): "L1_COPY_OUT_DMA" for layout in _CONVOLUTION_LAYOUTS},
    **{
        ("GM", "L1", source, layout): "L1_COPY_IN_CONV"
        for layout in _CONVOLUTION_LAYOUTS
        for source in ("nd", layout)
    },
}


def moved(
    source: Tile, target: Tile, scratch: Sequence[Tile] = (), atomic: str = "none"
) -> list[Instruction]:
    """Nothing, if the values are already there. From GM to GM they pass through scratch in UB."""
    need_shape(target, source.shape)
    if atomic == "none" and is_same_place(source, target):
        return []
    memories = source.memory, target.memory
    if memories == ("GM", "GM"):
        need_type(target, [DTYPE_NAMES[source.dtype]])
        need_apart([target], [source])
        return bounded(_staged(source, target, scratch_in("UB", scratch), atomic))
    if atomic != "none":
        return [instruction("COPY_OUT", target, source, atomic=atomic)]
    name = _ROUTES.get((*memories, source.layout, target.layout)) or _ROUTES.get(memories)
    if name is None:
        raise FormatError(f"no copy leads from {source.memory} to {target.memory}")
    return [instruction(name, target, source)]


def _staged(source: Tile, target: Tile, scratch: Tile, atomic: str) -> Iterator[Instruction]:
    """Halves the first axis that can be halved, until a part fits."""
    stage = _at(scratch, source, source.layout)
    if stage.end <= scratch.end:
        yield from moved(source, stage)
        yield from moved(stage, target, atomic=atomic)
        return
    for axis, size in enumerate(source.shape):
        step = math.lcm(source.axes[axis].block, target.axes[axis].block)
        if size > step:
            half = ceil_div(size, 2 * step) * step
            for start, count in ((0, half), (half, size - half)):
                parts = (along(tile, axis, start, count) for tile in (source, target))
                yield from _staged(next(parts), next(parts), scratch, atomic)
            return
    raise FormatError(f"the scratch tile in UB needs {stage.end - stage.address} bytes or more")


def scratch_in(memory: str, tiles: Sequence[Tile]) -> Tile:
    """All the bytes from its first to its last are free to use."""
    for tile in tiles:
        if tile.memory == memory:
            need(tile.strides is None and tile.room is None, "a scratch tile must be whole")
            return tile
    raise FormatError(f"these operands need a scratch tile in {memory} as a further output")


def _at(scratch: Tile, model: Tile, layout: str = "nd") -> Tile:
    return replace(scratch, dtype=model.dtype, shape=model.shape, layout=layout)


def carved(scratch: Tile, *models: Tile) -> list[Tile]:
    """Row-major tiles of the models' types and shapes, one after another in the scratch tile."""
    tiles, address = [], scratch.address
    for model in models:
        tiles.append(replace(_at(scratch, model), address=address))
        address = tiles[-1].end + -tiles[-1].end % BLOCK
    needed = tiles[-1].end - scratch.address
    need(tiles[-1].end <= scratch.end, f"the scratch tile in {scratch.memory} needs {needed} bytes")
    return tiles


def box(tile: Tile, start: Sequence[int], shape: Sequence[int], is_written: bool = True) -> Tile:
    """`Tile.part`, for a box that comes from a file."""
    what = f"a box of {list(shape)} at {list(start)}"
    need(len(start) == len(shape) == len(tile.shape), f"{what} must have {len(tile.shape)} axes")
    offset = 0
    for first, count, size, axis in zip(start, shape, tile.shape, tile.axes, strict=True):
        need(0 <= first <= size - count, f"{what} reaches outside {list(tile.shape)}")
        # A write clears what is left of its last block, so that must be padding.
        ends_well = not is_written or count % axis.block == 0 or first + count == size
        need(first % axis.block == 0 and ends_well, f"{what} cuts a block of {axis.block} in two")
        offset += first // axis.block * axis.outer
    need(offset * bits(tile.dtype) % 8 == 0, f"{what} starts inside a byte")
    return tile.part(start, shape)


def along(tile: Tile, axis: int, first: int, count: int) -> Tile:
    start, shape = [0] * len(tile.shape), list(tile.shape)
    start[axis], shape[axis] = first, count
    return box(tile, start, shape)


def bounded(parts: Iterable[Instruction]) -> list[Instruction]:
    sequence = list(itertools.islice(parts, _LONGEST_SEQUENCE + 1))
    message = f"it takes more than {_LONGEST_SEQUENCE} instructions: give it larger scratch tiles"
    need(len(sequence) <= _LONGEST_SEQUENCE, message)
    return sequence


def need_apart(written: Sequence[Tile], read: Sequence[Tile]) -> None:
    """A sequence writes some of its results before it has read all of its operands."""
    for a, b in (*itertools.combinations(written, 2), *itertools.product(written, read)):
        need(not _overlap(a, b), f"the tiles at {a.address} and {b.address} of {a.memory} overlap")


def _overlap(a: Tile, b: Tile) -> bool:
    if a.memory != b.memory or a.end <= b.address or b.end <= a.address:
        return False
    if None not in (a.rank, b.rank) and a.rank != b.rank:
        return False
    (starts, length), (others, other_length) = a.runs(), b.runs()
    first_to_reach = np.searchsorted(others + other_length, starts, side="right")
    return bool((first_to_reach < np.searchsorted(others, starts + length)).any())
