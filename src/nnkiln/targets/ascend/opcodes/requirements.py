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


def _misfit(tile: Tile, wanted: str, found: object) -> FormatError:
    return FormatError(f"the tile in {tile.memory} must {wanted}, not {found}")


def need_type(tile: Tile, names: Sequence[str]) -> None:
    if type_of(tile) not in names:
        raise _misfit(tile, f"be {' or '.join(names)}", type_of(tile))


def need_layout(tile: Tile, layouts: str) -> None:
    """`layouts` is like "nd|nz". A blocked one decides the number of axes."""
    if tile.layout not in layouts.split("|"):
        raise _misfit(tile, f"have the layout {layouts.replace('|', ' or ')}", tile.layout)


def need_rank(tile: Tile, *ranks: int) -> None:
    if len(tile.shape) not in ranks:
        raise _misfit(tile, f"have {' or '.join(map(str, ranks))} axes", len(tile.shape))


def need_shape(tile: Tile, shape: Sequence[int]) -> None:
    if tile.shape != tuple(shape):
        raise _misfit(tile, f"have the shape {list(shape)}", list(tile.shape))


def need_row(tile: Tile, count: int) -> None:
    """One value for each column of a matrix."""
    need_shape(tile, (count,) if len(tile.shape) == 1 else (1, count))


def need_same_size(it: Instruction) -> None:
    source, target = it.inputs[0].size, it.output.size
    need(source == target, f"the source has {source} elements, and the target {target}")


def is_same_place(a: Tile, b: Tile) -> bool:
    """Whether each element of one has the bytes of that element of the other."""

    def place(tile: Tile) -> tuple[object, ...]:
        axes = zip(tile.shape, tile.axes, strict=True)
        steps = [axis for size, axis in axes if size > 1 or axis.block > 1]
        return tile.memory, tile.rank, tile.core or 0, tile.address, tile.dtype, tile.shape, steps

    return place(a) == place(b)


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
