"""Comparisons, logic and selection.

A mask is a bool for each element, or is packed: u8, with a row's first element in the lowest bit.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.errors import FormatError
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import Array, Shape
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes import vector_rules as rules
from nnkiln.targets.ascend.opcodes.table import Opcode, enter
from nnkiln.targets.ascend.opcodes.vector_rules import Types, row
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile

_FAMILY = "compare-select"
_RELATIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_COMPARED = Types("f16 f32 i32", "bf16 i8 u8 i16 u16 u32")
_SELECTED = Types("f16 bf16 f32 i16 u16 i32 u32", "i8 u8")
_BOOL = Types("bool")


def _need_mask(chip: Chip, mask: Tile, shape: Shape) -> None:
    rules.need_type(chip, mask, Types("bool u8"), "the mask")
    packed = rules.resized(shape, -1, ceil_div(shape[-1], 8))
    rules.need_shape(mask, "the mask", packed if mask.dtype == np.uint8 else shape)


def _need_comparable(chip: Chip, it: Instruction) -> None:
    a = it.inputs[0]
    rules.need_one_type(*it.inputs)
    rules.need_type(chip, a, _COMPARED, "the input")
    rules.need_shape(it.inputs[-1], "b", a.shape)
    rules.need_word(it, "relation", _RELATIONS)
    _need_mask(chip, it.output, a.shape)
    if rules.is_whole(a.dtype) and it.attrs["relation"] != "eq" and not rules.is_newer(chip):
        raise FormatError(f"the {chip.name} compares integers only with the relation eq")


def _compare(it: Instruction, a: Array, b: Array | None = None) -> Array:
    b = rules.scalar_of(it.attrs["scalar"], a.dtype) if b is None else b
    holds: Array = _RELATIONS[it.attrs["relation"]](a, b)
    return np.packbits(holds, -1, bitorder="little") if it.output.dtype == np.uint8 else holds


def _where(name: str, sides: Sequence[str]) -> Opcode:
    """Each side is the name of an input, or that of an attribute."""
    keys = [side for side in sides if side not in ("a", "b")]

    def need_sides(chip: Chip, it: Instruction) -> None:
        mask, *tiles = it.inputs
        rules.need_one_type(it.output, *tiles)
        rules.need_type(chip, it.output, _SELECTED)
        _need_mask(chip, mask, it.output.shape)
        for tile in tiles:
            rules.need_shape(tile, "each choice", it.output.shape)

    def compute(it: Instruction, mask: Array, *arrays: Array) -> Array:
        if mask.dtype == np.uint8:
            mask = np.unpackbits(mask, -1, it.output.shape[-1], bitorder="little")
        tiles = iter(arrays)
        chosen, other = (
            rules.scalar_of(it.attrs[side], it.output.dtype) if side in keys else next(tiles)
            for side in sides
        )
        return np.where(mask, chosen, other)

    chosen, other = (f"`{side}`" if side in keys else side for side in sides)
    return row(
        name,
        _FAMILY,
        f"Takes {chosen} where the mask, its first input, is set, and {other} elsewhere.",
        compute,
        costs.vector("compare", "select"),
        (need_sides, rules.scalars(*keys)),
        inputs=3 - len(keys),
        scratch=1,
        attrs=dict.fromkeys(keys, REQUIRED),
    )


enter(
    row(
        "CMP",
        _FAMILY,
        "Marks where a has the `relation` to b: eq, ne, lt, le, gt or ge. A mask in u8 is packed.",
        _compare,
        costs.vector("compare", "select"),
        (_need_comparable,),
        inputs=2,
        scratch=1,
        attrs={"relation": REQUIRED},
    ),
    row(
        "CMPS",
        _FAMILY,
        "As CMP, with `scalar` for b.",
        _compare,
        costs.vector("compare", "select"),
        (_need_comparable, rules.scalars("scalar", like_input=True)),
        scratch=1,
        attrs={"relation": REQUIRED, "scalar": REQUIRED},
    ),
    row(
        "LOGICALNOT",
        _FAMILY,
        "Whether a is zero.",
        rules.applying(np.logical_not),
        costs.vector("compare", "select", "cast"),
        (rules.converts(Types("bool f16 f32 i8 u8 i16 u16 i32 u32"), _BOOL), rules.need_one_shape),
        scratch=1,
    ),
    row(
        "LOGICALAND",
        _FAMILY,
        "Whether neither a nor b is zero.",
        rules.applying(np.logical_and),
        costs.vector("compare", "select", "cast", passes=2),
        (rules.converts(Types("bool f16 f32 i8 u8 i16 i32"), _BOOL), rules.need_one_shape),
        inputs=2,
        scratch=1,
    ),
    _where("WHERE_TT", ("a", "b")),
    _where("WHERE_TS", ("a", "scalar")),
    _where("WHERE_ST", ("scalar", "b")),
    _where("WHERE_SS", ("scalar", "otherwise")),
)
