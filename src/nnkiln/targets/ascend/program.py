"""A tile program: tensors in GM, and tasks that the control CPUs hand to the cores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from nnkiln.ir.types import Quantization
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.tiles import Tile

if TYPE_CHECKING:
    from nnkiln.targets.ascend.opcodes.table import Opcode


@dataclass(frozen=True, slots=True, eq=False)
class Instruction:
    """`attrs` is complete. Each is a bool, a number, a word or a tuple of numbers."""

    opcode: Opcode
    outputs: tuple[Tile, ...] = ()
    inputs: tuple[Tile, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    comment: str = ""

    @property
    def output(self) -> Tile:
        return self.outputs[0]

    @property
    def pipes(self) -> tuple[str, str]:
        """The pipe on which it waits, and the one that can signal that it is done."""
        return self.opcode.pipes_of(self)


class Core(NamedTuple):
    kind: str  # "aic", "aiv" or "cpu"
    number: int = 0

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    """It starts once those in `after`, and the earlier tasks of its core, have drained.

    A task's name is unique in its rank, and `after` names tasks of that rank.
    """

    name: str
    core: Core
    instructions: tuple[Instruction, ...]
    after: tuple[str, ...] = ()
    rank: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A part of GM, at the same address on every rank.

    With several ranks, the caller's inputs and outputs have a first axis with an entry for each.
    A constant starts as `data`, and a window, which other ranks may reach, as zeros.
    """

    role: str  # "input", "output", "constant", "window" or "workspace"
    name: str
    tile: Tile
    data: bytes = field(default=b"", repr=False)
    quantization: Quantization | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    chip: Chip
    tensors: tuple[Tensor, ...]
    tasks: tuple[Task, ...]
    ranks: int = 1

    def with_role(self, role: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.role == role]

    @property
    def gm_bytes(self) -> int:
        return max((tensor.tile.end for tensor in self.tensors), default=0)


def place(task: Task, index: int) -> str:
    """How a message points to an instruction."""
    return f"{task_place(task)}, instruction {index} ({task.instructions[index].opcode.name})"


def task_place(task: Task) -> str:
    return f"rank {task.rank}, task {task.name}" if task.rank else f"task {task.name}"
