"""What the rows for copies, products and layouts ask of their operands."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, Tile

ATOMICS = ("none", "add", "max", "min")
_ATOMIC_TYPES = ("f32", "f16", "bf16", "i32", "i16", "i8")


def need(condition: object, message: str) -> None:
    if not condition:
        raise FormatError(message)


def type_of(tile: Tile) -> str:
    return DTYPE_NAMES[tile.dtype]


def need_type(tile: Tile, names: Sequence[str]) -> None:
    message = f"the tile in {tile.memory} must be {' or '.join(names)}, not {type_of(tile)}"
    need(type_of(tile) in names, message)


def need_layout(tile: Tile, layouts: str) -> None:
    """`layouts` is like "nd|nz". A blocked one decides the strides, and the number of axes."""
    choice = layouts.replace("|", " or ")
    message = f"the tile in {tile.memory} must have the layout {choice}, not {tile.layout}"
    need(tile.layout in layouts.split("|"), message)
    need(tile.layout == "nd" or tile.strides is None, f"the layout {tile.layout} takes no strides")
    need(len(tile.axes) == len(tile.shape), f"the tile in {tile.memory} lacks a stride for an axis")


def need_rank(tile: Tile, *ranks: int) -> None:
    choice = " or ".join(map(str, ranks))
    message = f"the tile in {tile.memory} must have {choice} axes, not {len(tile.shape)}"
    need(len(tile.shape) in ranks, message)


def need_shape(tile: Tile, shape: Sequence[int]) -> None:
    message = f"the tile in {tile.memory} must have the shape {list(shape)}, not {list(tile.shape)}"
    need(tile.shape == tuple(shape), message)


def need_row(tile: Tile, count: int) -> None:
    """One value for each column of a matrix."""
    need_shape(tile, (count,) if len(tile.shape) == 1 else (1, count))


def need_same_size(it: Instruction) -> None:
    source, target = it.inputs[0].size, it.output.size
    need(source == target, f"the source has {source} elements, and the target {target}")


def need_distinct_places(tile: Tile) -> None:
    """Two elements of a target may not share their bytes."""
    if tile.strides is not None and tile.size and tile.nbytes >= tile.size:
        starts, length = tile.runs()
        is_apart = (starts[1:] - starts[:-1] >= length).all()
        is_whole = starts.size * length >= tile.nbytes
        need(is_apart and is_whole, f"the strides {list(tile.strides)} make the target overlap")


def integers(it: Instruction, key: str, count: int, least: int, most: int) -> tuple[int, ...]:
    value = it.attrs[key]
    is_list = isinstance(value, tuple) and len(value) == count
    is_valid = is_list and all(type(each) is int and least <= each <= most for each in value)
    need(is_valid, f"{key} must be {count} integers from {least} to {most}, not {value!r}")
    return tuple(value)


def atomic_of(it: Instruction) -> str | None:
    kind: str = it.attrs.get("atomic", "none")
    return None if kind == "none" else kind


def need_valid_atomic(it: Instruction) -> None:
    if (kind := atomic_of(it)) is not None:
        need(kind in ATOMICS, f"atomic must be one of {', '.join(ATOMICS)}, not {kind!r}")
        need_type(it.output, _ATOMIC_TYPES)


def input_in(it: Instruction, memory: str) -> Tile | None:
    """Optional operands are told apart by their memories."""
    return next((tile for tile in it.inputs if tile.memory == memory), None)
