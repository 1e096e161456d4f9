"""Builds one task. The writer names buffers; addresses and synchronisation are then found."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from nnkiln.errors import UnsupportedError
from nnkiln.ir.sizes import rounded_up
from nnkiln.ir.types import DType
from nnkiln.passes.arena import Lifetime, plan_arena
from nnkiln.targets.ascend.chips import ALIGNMENTS, BLOCK, Chip
from nnkiln.targets.ascend.compiler.synchronization import synchronize
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile

Finished: TypeAlias = dict[Hashable, tuple[Instruction, ...]]


class Overflow(UnsupportedError):  # noqa: N818 - the usual word
    """The buffers do not fit. Smaller tiles may."""


@dataclass(eq=False, slots=True)
class _Buffer:
    name: str
    memory: str
    nbytes: int
    copies: int
    first: int | None = None  # the instructions that use it
    last: int = 0


class Kernel:
    """A task may not read the bytes of GM that it writes."""

    def __init__(self, chip: Chip, core: str) -> None:
        self.chip, self.core = chip, core
        self._instructions: list[Instruction] = []
        self._buffers: dict[str, _Buffer] = {}

    def allocate(
        self,
        name: str,
        memory: str,
        dtype: DType,
        shape: Sequence[int],
        layout: str | None = None,
        copies: int = 1,
    ) -> Tile:
        """A fresh buffer, which lives from its first use to its last.

        Buffers of one name take turns at the same addresses, and at no fewer than `copies` of them.
        So 2 in a loop is double buffering: a load need not wait for the work on the tile before.
        """
        usual = {"L1": "nz", "L0A": self.chip.l0a_layout, "L0B": "zn", "L0C": "acc"}
        key = f"{name}#{len(self._buffers)}"
        tile = Tile(memory, 0, dtype, tuple(shape), layout or usual.get(memory, "nd"), buffer=key)
        self._buffers[key] = _Buffer(name, memory, rounded_up(tile.end, BLOCK), copies)
        return tile

    def emit(
        self, opcode: str, outputs: Tile | Sequence[Tile], /, *inputs: Tile, **attrs: Any
    ) -> Tile:
        """Returns the first output."""
        it = instruction(opcode, outputs, *inputs, **attrs)
        for tile in (*it.inputs, *it.outputs):
            if tile.memory != "GM":
                buffer = self._buffers[tile.buffer]
                buffer.last = len(self._instructions)
                buffer.first = buffer.last if buffer.first is None else buffer.first
        self._instructions.append(it)
        return it.output

    def finish(self, earlier: Finished | None = None) -> tuple[Instruction, ...]:
        """Kernels that differ only in GM and in attributes share their addresses and their flags.

        `earlier` is where those of a stage keep them for each other.
        """
        earlier = {} if earlier is None else earlier
        sizes = tuple((buffer.nbytes, buffer.copies) for buffer in self._buffers.values())
        key = self.core, sizes, tuple(map(_on_chip, self._instructions))
        if (model := earlier.get(key)) is None:
            model = earlier[key] = self._placed_and_synchronized()
            return model
        own = iter(self._instructions)
        return tuple(it if it.opcode.sync else _placed_like(it, next(own)) for it in model)

    def _placed_and_synchronized(self) -> tuple[Instruction, ...]:
        places: dict[_Buffer, tuple[str, int]] = {}
        for memory in dict.fromkeys(buffer.memory for buffer in self._buffers.values()):
            places |= self._place(memory)

        def placed(tile: Tile) -> Tile:
            if tile.memory == "GM":
                return tile
            name, address = places[self._buffers[tile.buffer]]
            return replace(tile, address=tile.address + address, buffer=name)

        instructions = [
            Instruction(
                it.opcode, (*map(placed, it.outputs),), (*map(placed, it.inputs),), it.attrs
            )
            for it in self._instructions
        ]
        return synchronize(instructions, self.chip, self.core)

    def _place(self, memory: str) -> dict[_Buffer, tuple[str, int]]:
        used = [b for b in self._buffers.values() if b.memory == memory and b.first is not None]
        slots = _slots(sorted(used, key=lambda buffer: buffer.first or 0))
        lifetimes = [
            Lifetime(max(buffer.nbytes for buffer in turns), turns[0].first or 0, turns[-1].last)
            for turns in slots.values()
        ]
        addresses, needed = plan_arena(lifetimes, ALIGNMENTS.get(memory, BLOCK))
        if needed > (capacity := self.chip.capacities[memory]):
            sizes = (f"{name}: {each.nbytes}" for name, each in zip(slots, lifetimes, strict=True))
            raise Overflow(f"{needed} bytes of {memory} are needed, and it has {capacity}:", sizes)
        return {
            buffer: (name, address)
            for (name, turns), address in zip(slots.items(), addresses, strict=True)
            for buffer in turns
        }


def _on_chip(it: Instruction) -> Hashable:
    tiles = [None if tile.memory == "GM" else tile for tile in it.outputs + it.inputs]
    return it.opcode, len(it.outputs), *tiles


def _placed_like(model: Instruction, it: Instruction) -> Instruction:
    def placed(own: tuple[Tile, ...], others: tuple[Tile, ...]) -> tuple[Tile, ...]:
        return tuple([a if a.memory == "GM" else b for a, b in zip(own, others, strict=True)])

    outputs, inputs = placed(it.outputs, model.outputs), placed(it.inputs, model.inputs)
    return Instruction(it.opcode, outputs, inputs, it.attrs)


def _slots(buffers: Sequence[_Buffer]) -> dict[str, list[_Buffer]]:
    """The buffers that take turns at one address. Each takes the one that was freed first."""
    by_name: dict[str, list[list[_Buffer]]] = {}
    for buffer in buffers:
        slots = by_name.setdefault(buffer.name, [])
        oldest = min(slots, key=lambda turns: turns[-1].last, default=None)
        if oldest and len(slots) >= buffer.copies and oldest[-1].last < (buffer.first or 0):
            oldest.append(buffer)
        else:
            slots.append([buffer])
    return {
        f"{name}.{number}" if len(slots) > 1 else name: turns
        for name, slots in by_name.items()
        for number, turns in enumerate(slots)
    }
