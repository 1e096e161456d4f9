"""What the vector unit's families share: rules of types, shapes and scalars, and a row builder."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.types import Array, DType, Shape
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.table import Compute, Cost, Opcode
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, DTYPES, Tile

Function = Callable[..., Array]
Rule = Callable[[Chip, Instruction], None]


@dataclass(frozen=True, slots=True)
class Types:
    """The names of some element types: those of every chip, and those that the 950 adds."""

    everywhere: str
    newer: str = ""

    def on(self, chip: Chip) -> list[str]:
        return f"{self.everywhere} {self.newer if is_newer(chip) else ''}".split()


FLOATS = Types("f16 f32")
SUMS = Types("f16 f32 i16 i32", "bf16 i8 u8 u16 u32")
PRODUCTS = Types("f16 f32 i16 i32", "bf16 u16 u32")
BITS = Types("i8 u8 i16 u16 i32 u32")


def is_newer(chip: Chip) -> bool:
    """Whether it has the A5 generation's vector unit. The others are held to the A2's."""
    return chip.name == "950"


def is_whole(dtype: DType) -> bool:
    return DTYPE_NAMES[dtype].startswith(("i", "u"))


def need_type(chip: Chip, tile: Tile, types: Types, what: str = "the operands") -> None:
    if not (allowed := types.on(chip)):
        raise FormatError(f"the {chip.name} lacks this opcode")
    if (name := DTYPE_NAMES[tile.dtype]) not in allowed:
        raise FormatError(f"on the {chip.name}, {what} must be {' or '.join(allowed)}, not {name}")


def need_one_type(*tiles: Tile) -> None:
    if len(names := dict.fromkeys(DTYPE_NAMES[tile.dtype] for tile in tiles)) > 1:
        raise FormatError(f"the operands must have one type, not {' and '.join(names)}")


def need_shape(tile: Tile, what: str, *shapes: Shape) -> None:
    if tile.shape not in shapes:
        allowed = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise FormatError(f"{what} must have the shape {allowed}, not {list(tile.shape)}")


def need_one_shape(chip: Chip, it: Instruction) -> None:
    for tile in it.inputs:
        need_shape(tile, "each input", it.output.shape)


def need_broadcast(chip: Chip, it: Instruction) -> None:
    whole = it.output.shape
    for tile in it.inputs:
        pairs = zip(reversed(tile.shape), reversed(whole), strict=False)
        if len(tile.shape) > len(whole) or any(size not in (1, full) for size, full in pairs):
            raise FormatError(f"the shape {list(tile.shape)} does not broadcast to {list(whole)}")


def need_word(it: Instruction, key: str, words: Collection[str]) -> None:
    if not isinstance(word := it.attrs[key], str) or word not in words:
        raise FormatError(f"{key} must be one of {', '.join(words)}, not {word!r}")


def need_integer(value: Any, what: str, low: int, high: int) -> None:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise FormatError(f"{what} must be an integer from {low} to {high}, not {value!r}")


def need_scalar(value: Any, what: str, dtype: DType) -> None:
    """A float type rounds a scalar, and any other must hold it exactly."""
    if not isinstance(value, numbers.Real) or (isinstance(value, int) and value.bit_length() > 128):
        raise FormatError(f"{what} must be a number that a tile can hold, not {value!r}")
    exact = int(value) if isinstance(value, float) and value.is_integer() else value
    if dtype == DTYPES["bool"]:
        need_integer(exact, what, 0, 1)
    elif is_whole(dtype):
        need_integer(exact, what, np.iinfo(dtype).min, np.iinfo(dtype).max)


def checked_axis(it: Instruction) -> int:
    """The attribute `axis`, counted from the front of the first input."""
    rank = len(it.inputs[0].shape)
    need_integer(it.attrs["axis"], "axis", -rank, rank - 1)
    return int(it.attrs["axis"]) % rank


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """With `sizes` in place of one axis."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def scalar_of(value: Any, dtype: DType) -> Array:
    return np.asarray(int(value) if is_whole(dtype) else float(value), dtype)


def precise(function: Function) -> Function:
    """Computes in float64, so that a result is rounded only when it is stored."""
    return lambda *arrays: function(*(array.astype(np.float64) for array in arrays))


def row(
    name: str,
    family: str,
    meaning: str,
    compute: Compute,
    cost: Cost,
    rules: Sequence[Rule],
    *,
    inputs: int = 1,
    results: int = 1,
    scratch: int = 0,
    attrs: Mapping[str, Any] | None = None,
    pipes: str = "V",
    is_inferred: bool = False,
) -> Opcode:
    """An opcode from UB to UB. Its rules are tried in order, so each may rely on those before."""

    def verify(chip: Chip, it: Instruction) -> None:
        for tile in (*it.outputs[:results], *it.inputs):
            if tile.layout != "nd" or not tile.shape or 0 in tile.shape:
                raise FormatError("each operand must be in the layout nd, with axes and elements")
        for rule in rules:
            rule(chip, it)

    return Opcode(
        name,
        family,
        "aiv",
        pipes,
        " ".join(["UB"] * inputs),
        " ".join(["UB"] * results + ["UB?"] * scratch),
        meaning,
        attrs or {},
        is_inferred,
        compute,
        verify=verify,
        cost=cost,
    )


def keeps(types: Types) -> Rule:
    """The inputs and the first result have one of these types, all the same."""

    def rule(chip: Chip, it: Instruction) -> None:
        need_one_type(it.output, *it.inputs)
        need_type(chip, it.output, types)

    return rule


def converts(types: Types, results: Types) -> Rule:
    def rule(chip: Chip, it: Instruction) -> None:
        need_one_type(*it.inputs)
        need_type(chip, it.inputs[0], types, "the input")
        need_type(chip, it.output, results, "the result")

    return rule


def scalars(*keys: str, like_input: bool = False) -> Rule:
    """These attributes are values of the result's type, or of the first input's."""

    def rule(chip: Chip, it: Instruction) -> None:
        for key in keys:
            need_scalar(it.attrs[key], key, (it.inputs[0] if like_input else it.output).dtype)

    return rule


def applying(function: Function) -> Compute:
    """Of the inputs alone, which may broadcast."""

    def compute(it: Instruction, *arrays: Array) -> Array:
        values = function(*arrays)
        whole = it.output.shape
        return values if values.shape == whole else np.broadcast_to(values, whole)

    return compute
