"""What an instruction accesses, where that can be told without the values."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nnkiln.errors import Error
from nnkiln.ir.types import Array
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.memory import space_of
from nnkiln.targets.ascend.program import Instruction, Program, Task
from nnkiln.targets.ascend.simulator.execution import Touch
from nnkiln.targets.ascend.tiles import Tile


class _Use(NamedTuple):
    how: str
    operand: int  # among the inputs, and then the outputs
    atomic: str | None = None


class Accesses:
    """A row with `perform` is tried on zeros, once for each set of shapes and attributes.

    If it touches all its operands, each as a whole, no value can make it touch anything else.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._known: dict[Hashable, list[_Use] | None] = {}
        self._uses = {
            (it, task.rank): self._uses_of(it, task.rank)
            for task in program.tasks
            for it in task.instructions
        }
        self._unknown = {it for (it, _), uses in self._uses.items() if uses is None}
        self.depend_on_data = bool(self._unknown)

    def of(self, it: Instruction, task: Task) -> list[Touch]:
        tiles = (*it.inputs, *it.outputs)
        return [
            Touch(how, space_of(tiles[operand], task, self._program), tiles[operand], atomic)
            for how, operand, atomic in self._uses[it, task.rank] or ()
        ]

    def may_signal(self, it: Instruction) -> bool:
        return it in self._unknown and not it.opcode.awaits

    def _uses_of(self, it: Instruction, rank: int) -> list[_Use] | None:
        opcode, tiles = it.opcode, (*it.inputs, *it.outputs)
        if opcode.awaits:
            return None
        if not (opcode.perform or opcode.compute):
            return []
        key: Hashable = len(it.inputs), len(it.outputs)
        if opcode.perform:
            kinds = tuple((t.memory, t.dtype, t.shape, t.layout, t.rank) for t in tiles)
            key = key, opcode, rank, kinds, *it.attrs.items()
        if key not in self._known:
            hows = ["read"] * len(it.inputs) + ["write"] * len(it.outputs)
            plain = [_Use(how, operand) for operand, how in enumerate(hows)]
            self._known[key] = _tried(it, self._program, rank) if opcode.perform else plain
        return self._known[key]


def _tried(it: Instruction, program: Program, rank: int) -> list[_Use] | None:
    # Copies, so that each operand is an object of its own.
    inputs, outputs = (tuple(map(replace, tiles)) for tiles in (it.inputs, it.outputs))
    probe = _Probe(program.chip, rank, program.ranks, (*inputs, *outputs))
    assert it.opcode.perform
    try:
        with np.errstate(all="ignore"):
            it.opcode.perform(probe, replace(it, inputs=inputs, outputs=outputs))
    except Error:
        return None
    return probe.uses if len({use.operand for use in probe.uses}) == len(probe.operands) else None


@dataclass(slots=True)
class _Probe:
    """Raises an Error at any access that only an execution can follow."""

    chip: Chip
    rank: int
    ranks: int
    operands: tuple[Tile, ...]
    uses: list[_Use] = field(default_factory=list)

    def read(self, tile: Tile) -> Array:
        self._note("read", tile, None)
        return np.zeros(tile.shape, tile.dtype)

    def write(self, tile: Tile, values: Array, atomic: str | None = None) -> None:
        self._note("write", tile, atomic)

    def signal(self, tile: Tile, values: Array, atomic: str | None = None) -> None:
        raise Error

    def observe(self, tile: Tile) -> Array:
        raise Error

    def peek(self, tile: Tile) -> Array:
        raise Error

    def _note(self, how: str, tile: Tile, atomic: str | None) -> None:
        operand = next((i for i, each in enumerate(self.operands) if each is tile), None)
        if operand is None:
            raise Error
        self.uses.append(_Use(how, operand, atomic))
