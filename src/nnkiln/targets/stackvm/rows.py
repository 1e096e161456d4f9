"""The columns of the StackVM's table of instructions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.targets.bytecode.encoding import Instruction, Opcode

# An entry of the stack: a signed 64-bit integer, which may be an address, or a real.
Number: TypeAlias = int | np.float32

INTEGER, REAL = "int", "real"
ANY = "any"
ALIKE = "alike"  # either, but the same in each such slot of one instruction
_NOUNS = {INTEGER: "an integer", REAL: "a real"}


class Slot(NamedTuple):
    """A place on the stack. One that `repeats` is there as often as those operands add up to."""

    name: str
    tag: str = INTEGER
    repeats: tuple[str, ...] = ()


def slots(text: str, repeats: tuple[str, ...] = ()) -> tuple[Slot, ...]:
    """From text such as "src dst scale:real"."""
    parts = (word.partition(":") for word in text.split())
    return tuple(Slot(name, tag or INTEGER, repeats) for name, _, tag in parts)


@dataclass(frozen=True, eq=False)
class StackOpcode(Opcode):
    """`pops` and `pushes` are in the order of pushing. Slots that repeat come first, as a group."""

    pops: tuple[Slot, ...] = ()
    pushes: tuple[Slot, ...] = ()
    # Instructions of one family differ only in the other columns.
    family: str = ""
    # In the family "compute": the result, from the operands and then the popped values.
    compute: Callable[..., Number] | None = None
    element: str = ""  # in the families "load" and "store": a datatype
    function: str = ""  # in the family "tensor": the name without its prefix
    is_extension: bool = False  # nncase refuses it, or computes something else

    def popped(self, operands: Mapping[str, Any]) -> tuple[Slot, ...]:
        """`pops`, with a repeated group written out as addr0, stride0, addr1, stride1..."""
        group = [slot for slot in self.pops if slot.repeats]
        if not group:
            return self.pops
        count = sum(operands[name] for name in group[0].repeats)
        repeated = (Slot(f"{s.name}{index}", s.tag) for index in range(count) for s in group)
        return (*repeated, *self.pops[len(group) :])


StackInstruction: TypeAlias = Instruction[StackOpcode]


def tag_of(value: Number) -> str:
    return INTEGER if isinstance(value, int) else REAL


def check_tags(expected: Sequence[Slot], tags: Sequence[str]) -> str:
    """Returns the tag of the ALIKE slots. Where a tag is ANY, it is not known and passes."""
    alike = ANY
    for slot, tag in zip(expected, tags, strict=True):
        wanted = alike if slot.tag == ALIKE else slot.tag
        if ANY not in (wanted, tag) and tag != wanted:
            raise ExecutionError(f"{slot.name} must be {_NOUNS[wanted]}, but is {_NOUNS[tag]}")
        if slot.tag == ALIKE and tag != ANY:
            alike = tag
    return alike
