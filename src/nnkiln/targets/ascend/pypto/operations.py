"""Turns the operations of a leaf into our instructions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnkiln.errors import FormatError, UnsupportedError, within
from nnkiln.ir.types import Shape
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes import OPCODES, instruction
from nnkiln.targets.ascend.opcodes.table import Opcode
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.pypto import operands
from nnkiln.targets.ascend.pypto.attributes import attributes_of
from nnkiln.targets.ascend.pypto.operands import Argument, GlobalMemory
from nnkiln.targets.ascend.pypto.records import (
    Function,
    Value,
    constant,
    field,
    integers,
    looked_up,
)
from nnkiln.targets.ascend.tiles import Tile

# The file's spellings that differ from ours in more than case and punctuation.
_SPELLINGS = {
    "COMP_SWAP": "COMPARE_SWAP",
    "FIX_COPY_IN": "L1_TO_FIX",
    "FIX_COPY_IN_QUANT_PRE": "L1_TO_FIX_QUANT_PRE",
    "L0C_COPY_L1": "L0C_TO_L1",
    "UB_TO_UB": "COPY_UB_TO_UB",
}
# These only give bytes a second name, or mark a place.
_WITHOUT_CODE = ("VIEW", "VIEW_TYPE", "ASSEMBLE", "RESHAPE", "HUB", "NOP", "PHASE1", "PHASE2")
_IN_PLACE = ("INDEX_PUT", "INDEX_OUTCAST")  # their output is a new name for their input in GM
_TRANSPOSING = ("L1_TO_L0_AT", "L1_TO_L0_BT")
_FROM_A_BOX_OF_L1 = ("L1_TO_L0A", "L1_TO_L0B", "L1_TO_BT", *_TRANSPOSING)
_COPIES = ("COPY_IN", "COPY_OUT", "UB_COPY_IN", "UB_COPY_OUT", "L1_COPY_IN", "L0C_COPY_OUT")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).upper()


_NAMES = {_letters(name): ours for name, ours in ({n: n for n in OPCODES} | _SPELLINGS).items()}


def instructions_of(
    leaf: Function, arguments: Mapping[int, Argument] | None, memory: GlobalMemory, chip: Chip
) -> Iterator[Instruction]:
    """`arguments` is None if nothing calls the leaf."""
    call = _Call(leaf, arguments, memory, chip, set())
    for index, operation in enumerate(leaf.operations):
        with within(f"operation {index}"):
            spelling = field(operation, "opcode", str)
            if spelling in _WITHOUT_CODE:
                continue
            if field(operation, "op_attr", dict, {}).get("isConv"):
                raise UnsupportedError("PyPTO's convolutions are not imported")
            if _letters(spelling) not in _NAMES:
                raise UnsupportedError(f"the opcode {spelling!r:.60} is not known")
            it = call.translate(operation, _NAMES[_letters(spelling)])
        yield it


def core_kind(instructions: Sequence[Instruction]) -> str:
    memories = {tile.memory for it in instructions for tile in (*it.outputs, *it.inputs)}
    if any(it.opcode.core == "cpu" for it in instructions):
        return "cpu"
    return "aic" if memories - {"GM", "UB"} else "aiv"


@dataclass(frozen=True, slots=True)
class _Call:
    leaf: Function
    arguments: Mapping[int, Argument] | None
    memory: GlobalMemory
    chip: Chip
    plain: set[int]  # the buffers of L1 that were loaded as rows

    def translate(self, operation: Any, name: str) -> Instruction:
        outputs = self.leaf.operands(operation, "ooperands")
        inputs = self.leaf.operands(operation, "ioperands")
        notes = field(operation, "op_attr", dict, {})
        if name == "INDEX_ADD" and outputs and outputs[0].memory == "UB":
            name = "INDEX_ADD_UB"
        if notes.get("op_attr_copy_in_mode") == 0:
            self.plain.update(value.buffer for value in outputs)
        local = [value.shape for value in (*outputs, *inputs) if value.memory != "GM"]
        copied = local[0] if local and name in _COPIES else None

        sources = self._tiles(inputs, integers(operation, "in_param_loc", []), copied)
        if name in _IN_PLACE:
            results = [self.memory.updated(tile) for tile in sources if tile.memory == "GM"]
        else:
            results = self._tiles(outputs, integers(operation, "out_param_loc", []), copied)
        for index, memory in enumerate(
            OPCODES[name].outputs.split()[: min(len(outputs), len(results))]
        ):
            if memory == "UB?" and outputs[index].memory == "UB":
                results[index] = operands.scratch(outputs[index])
        if results and sources:
            sources = _sources(OPCODES[name], operation, sources, results[0])
        attrs, lost = attributes_of(operation, OPCODES[name])
        comment = f"operation {field(operation, 'opmagic', int, 0)}"
        if lost:
            comment += f"; the file lacks the value of {' and '.join(lost)}"
        return replace(instruction(name, results, *sources, **attrs), comment=comment)

    def _tiles(self, values: Sequence[Value], places: Shape, copied: Shape | None) -> list[Tile]:
        """`places` has the number among the arguments of each of the values in GM."""
        remaining = iter(places)
        return [
            self._in_gm(value, next(remaining, None), copied)
            if value.memory == "GM"
            else operands.on_chip(value, self.chip, value.buffer in self.plain)
            for value in values
        ]

    def _in_gm(self, value: Value, place: int | None, copied: Shape | None) -> Tile:
        if self.arguments is None:
            return self.memory.apart(None, value.dtype, copied or value.shape)
        argument = looked_up(self.arguments, place, "argument in GM")
        # A tile on chip is taken at its full size, even in a call that fills only a part of it.
        if argument.offset is None or copied not in (None, argument.shape):
            return self.memory.apart(argument, value.dtype, copied or value.shape)
        return self.memory.box(argument)


def _sources(opcode: Opcode, operation: Any, sources: list[Tile], result: Tile) -> list[Tile]:
    """The parts of the inputs that the instruction reads."""
    first, *others = sources
    if opcode.name in _FROM_A_BOX_OF_L1:
        shape = result.shape[::-1] if opcode.name in _TRANSPOSING else result.shape
        return [operands.part(first, _offset_in_source(operation), shape), *others]
    notes = field(operation, "op_attr", dict, {})
    if opcode.name == "TILEDMRGSORT":  # the last run is repeated until there are four
        return sources[: field(notes, "op_attr_validBit", int)]
    # BRCB has spread a column over blocks of 32 bytes, and this input is the result.
    spread = field(notes, "brcb_idx", int, 0)
    return [
        replace(tile, shape=(*tile.shape[:-1], 1)) if number == spread else tile
        for number, tile in enumerate(sources, 1)
    ]


def _offset_in_source(operation: Any) -> Shape:
    match field(operation, "attr", list):
        case [_, _, 2, 1, row, 1, column, *_]:
            return constant(row) or 0, constant(column) or 0
    raise FormatError("its 'attr' has no offset of two numbers")
