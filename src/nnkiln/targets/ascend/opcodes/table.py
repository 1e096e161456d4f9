"""The table of opcodes. Each family's file enters its rows."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from nnkiln.core.ops import REQUIRED
from nnkiln.errors import FormatError
from nnkiln.ir.types import Array
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile


class Access(Protocol):
    """The memories, as one instruction sees them. Every access is checked, and is noted."""

    @property
    def chip(self) -> Chip: ...
    @property
    def rank(self) -> int: ...
    @property
    def ranks(self) -> int: ...

    def read(self, tile: Tile) -> Array:
        """A copy."""

    def write(self, tile: Tile, values: Array, atomic: str | None = None) -> None:
        """`atomic` is "add", "max" or "min". Atomic writes of one kind do not race together."""

    def signal(self, tile: Tile, values: Array, atomic: str | None = None) -> None:
        """A write that publishes this instruction's writes, and all that happened before it."""

    def observe(self, tile: Tile) -> Array:
        """A read of signals, which comes after all that they publish."""

    def peek(self, tile: Tile) -> Array:
        """A read that is not noted, for `Opcode.awaits`."""


# Takes the instruction and the values of its inputs, and gives those of its first outputs, which
# are then cast and stored. The other outputs are scratch.
Compute: TypeAlias = Callable[..., Array | tuple[Array, ...]]
Cost: TypeAlias = Callable[[Chip, Instruction], float]


@dataclass(frozen=True, slots=True, eq=False)
class Opcode:
    """An executable opcode has `compute` or `perform`, or orders others and has `sync`.

    The rest have `lower`, or are markers and do nothing. One that is refused raises in `lower`.
    """

    name: str
    family: str
    core: str  # "aic", "aiv", "cpu" or "any"
    pipes: str | Callable[[Instruction], str]  # "V", or "S>V" if it starts on S and ends on V
    # The memory of each operand, as in "UB|L1 UB?". One with ? may be left out, and ... repeats.
    inputs: str
    outputs: str
    meaning: str
    attrs: Mapping[str, Any] = field(default_factory=dict)  # the defaults
    is_inferred: bool = False  # from its name and signature alone
    compute: Compute | None = None
    # For one whose accesses depend on data, or are atomic, or that updates an output.
    perform: Callable[[Access, Instruction], None] | None = None
    # For one that blocks: what it still waits for, in words, or None once it can go on.
    awaits: Callable[[Access, Instruction], str | None] | None = None
    sync: str | None = None  # "set", "wait", "barrier", "cross_set" or "cross_wait"
    lower: Callable[[Chip, Instruction], Sequence[Instruction]] | None = None
    # Raises FormatError for types, shapes or attributes that the opcode or the chip cannot take.
    verify: Callable[[Chip, Instruction], None] | None = None
    cost: Cost | None = None  # the cycles for which it keeps its pipe; see `costs`
    is_refused: bool = False  # it has no meaning in a scheduled program

    @property
    def kind(self) -> str:
        if self.compute or self.perform or self.sync:
            return "executable"
        if self.is_refused:
            return "refused"
        return "lowered" if self.lower else "marker"

    def pipes_of(self, instruction: Instruction) -> tuple[str, str]:
        pipes = self.pipes if isinstance(self.pipes, str) else self.pipes(instruction)
        first, _, last = pipes.partition(">")
        return first, last or first


OPCODES: dict[str, Opcode] = {}


def enter(*opcodes: Opcode) -> None:
    for opcode in opcodes:
        assert opcode.name not in OPCODES, opcode.name
        OPCODES[opcode.name] = opcode


def instruction(
    name: str, outputs: Tile | Sequence[Tile] = (), /, *inputs: Tile, **attrs: Any
) -> Instruction:
    if name not in OPCODES:
        near = difflib.get_close_matches(name[:64], OPCODES, n=1)
        raise FormatError(f"there is no opcode {name!r}{''.join(f'; is it {n}?' for n in near)}")
    opcode = OPCODES[name]
    if unknown := attrs.keys() - opcode.attrs.keys():
        known = ", ".join(opcode.attrs) or "none"
        raise FormatError(f"{name} has no attribute {min(unknown)!r}; it has {known}")
    attrs = {**opcode.attrs, **attrs}
    if missing := [key for key, value in attrs.items() if value is REQUIRED]:
        raise FormatError(f"{name} lacks {', '.join(missing)}")
    return Instruction(
        opcode, (outputs,) if isinstance(outputs, Tile) else tuple(outputs), inputs, attrs
    )
