"""Where PyPTO's tensors lie: on chip as the leaf says, and in GM as its caller does."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnkiln.errors import FormatError
from nnkiln.ir.sizes import rounded_up
from nnkiln.ir.types import DType, Shape
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.program import Tensor
from nnkiln.targets.ascend.pypto.records import Function, Value, constant, field, is_integer
from nnkiln.targets.ascend.tiles import Tile, bits

_GM_ALIGNMENT = 512
_STARTS = {"ioperands": 1 << 28, "ooperands": 2 << 28}


@dataclass(frozen=True, slots=True)
class Argument:
    """A box of one of the caller's tensors. It has no `offset` if that is chosen at run time."""

    caller: Function
    value: Value
    offset: Shape | None
    shape: Shape
    room: Shape


def arguments_of(call: Any, caller: Function) -> dict[int, Argument]:
    """By the numbers that the leaf has for them.

    Those count the caller's own inputs and outputs, what other calls give, and what they take,
    each from its own start.
    """
    operands = [
        (0 if value.buffer in caller.inputs or value.buffer in caller.outputs else start, value)
        for key, start in _STARTS.items()
        for value in caller.operands(call, key)
    ]
    boxes, arguments = _boxes(field(call, "attr", list)), {}
    counts: Counter[int] = Counter()
    for start, value in operands:
        numbers = next(boxes)
        known, rank = tuple(n for n in numbers if n is not None and n >= 0), len(numbers) // 4
        is_known = len(known) == len(numbers) and min(value.room) >= 0
        offset, room, shape = known[:rank], known[2 * rank : 3 * rank], known[3 * rank :]
        number, counts[start] = start + counts[start], counts[start] + 1
        arguments[number] = Argument(caller, value, offset if is_known else None, shape, room)
    return arguments


def _boxes(items: list[Any]) -> Iterator[list[int | None]]:
    """For each operand: an offset, a shape, the buffer's shape and a valid shape, end to end.

    They follow the callee's hash and a count, each led by its length and a number.
    """
    position = 2
    while position < len(items):
        length = items[position]
        if not (is_integer(length) and length % 4 == 1 and 1 < length < len(items) - position):
            break
        yield [constant(each) for each in items[position + 2 : position + 1 + length]]
        position += 1 + length
    raise FormatError("its 'attr' does not describe all its operands")


class GlobalMemory:
    """Gives out addresses. The file has none, and does not link one caller's tensors to another's.

    A window is writable and counts as written, so it stands for what is not fully known.
    """

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}
        self._partly_known: set[Hashable] = set()
        self._names: set[str] = set()
        self._free = 0

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(
            replace(tensor, role="window") if key in self._partly_known else tensor
            for key, tensor in self._tensors.items()
        )

    def box(self, argument: Argument) -> Tile:
        assert argument.offset is not None
        value, caller = argument.value, argument.caller
        key, layout = (caller.number, value.buffer), "nz" if value.is_nz else "nd"
        if key not in self._tensors:
            role = {(True, False): "input", (False, True): "output", (True, True): "window"}.get(
                (value.buffer in caller.inputs, value.buffer in caller.outputs), "workspace"
            )
            self._add(key, role, value.name, Tile("GM", 0, value.dtype, value.room, layout))
        whole = Tile("GM", self._tensors[key].tile.address, value.dtype, argument.room, layout)
        return part(whole, argument.offset, argument.shape)

    def apart(self, argument: Argument | None, dtype: DType, shape: Shape) -> Tile:
        """Bytes that no other access shares, for one whose place is chosen at run time."""
        if argument:
            self._partly_known.add((argument.caller.number, argument.value.buffer))
        name = argument.value.name if argument else ""
        return self._add(len(self._tensors), "window", name, Tile("GM", 0, dtype, shape))

    def updated(self, tile: Tile) -> Tile:
        """Notes that an instruction writes to what it reads."""
        self._partly_known.update(
            key
            for key, tensor in self._tensors.items()
            if tensor.tile.address <= tile.address < tensor.tile.end
        )
        return tile

    def _add(self, key: Hashable, role: str, name: str, tile: Tile) -> Tile:
        while not name or name in self._names:
            name = f"{name or role}.{len(self._tensors)}"
        tile = replace(tile, address=self._free)
        self._names.add(name)
        self._tensors[key] = Tensor(role, name, tile)
        self._free = rounded_up(max(tile.end, tile.address), _GM_ALIGNMENT)
        return tile


def on_chip(value: Value, chip: Chip, is_plain: bool = False) -> Tile:
    """A buffer in L1 holds fractals unless it `is_plain`, as a row of biases is."""
    layouts = {"L1": "nz", "L0A": chip.l0a_layout, "L0B": "zn", "L0C": "acc"}
    layout = "nd" if is_plain else layouts.get(value.memory, "nd")
    whole = Tile(value.memory, value.span[0], value.dtype, value.room, layout, buffer=_name(value))
    # PyPTO has padded the rows already, unless it means them to be packed.
    packed = tuple(math.prod(value.room[axis + 1 :]) for axis in range(len(value.room)))
    if layout == "nd" and packed != tuple(axis.outer for axis in whole.axes):
        whole = replace(whole, strides=packed)
    return part(whole, value.offset, value.shape)


def scratch(value: Value) -> Tile:
    """All of its bytes, since its shape says nothing of which a routine uses."""
    count = (value.span[1] - value.span[0]) * 8 // bits(value.dtype)
    return Tile(value.memory, value.span[0], value.dtype, (count,), buffer=_name(value))


def part(whole: Tile, offset: Sequence[int], shape: Sequence[int]) -> Tile:
    if not len(offset) == len(shape) == len(whole.shape):
        raise FormatError(f"a box of {list(whole.shape)} cannot have the shape {list(shape)}")
    if any(start % axis.block for start, axis in zip(offset, whole.axes, strict=True)):
        raise FormatError(f"a box cannot start at {list(offset)}, within a fractal")
    return whole.part(offset, shape)


def _name(value: Value) -> str:
    return f"{value.name or 'raw'}.{value.buffer}"
