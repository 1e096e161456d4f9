"""Transfers and signals between ranks. A tile with `rank=` lies in that rank's window.

They take no dependency tokens: the scalar pipe keeps them in order, and so do the ends of tasks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.errors import ExecutionError
from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.indexing import (
    expect,
    expect_like,
    need_in_place,
    overwrite_scratch,
)
from nnkiln.targets.ascend.opcodes.requirements import atomic_of, need, need_valid_atomic
from nnkiln.targets.ascend.opcodes.table import Access, Opcode, enter
from nnkiln.targets.ascend.opcodes.vector_rules import need_integer, need_word
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile

_FAMILY = "shmem"


def missing_signal(access: Access, signals: Tile, expected: int) -> str | None:
    """What a wait for all of them to equal `expected` lacks. One that has passed it never ends."""
    values = access.peek(signals)
    wrong = np.argwhere(values != expected)
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    name = repr(signals.buffer) if signals.buffer else f"at {signals.address}"
    which = f"entry {list(first)} of " if signals.size > 1 else ""
    others = f" ({len(wrong)} entries differ)" if len(wrong) > 1 else ""
    return f"{which}the signal {name} to be {expected}, but it is {values[first]}{others}"


def _need_own(access: Access, tile: Tile) -> None:
    if tile.rank not in (None, access.rank):
        raise ExecutionError(f"it works on this rank's own memory, and not on rank {tile.rank}'s")


def _verify_transfer(_: Chip, it: Instruction) -> None:
    expect(it.inputs[0], "the source")
    expect_like(it.output, "the target", it.inputs[0])
    if "atomic" in it.attrs:
        need_word(it, "atomic", ("none", "add"))
        need_valid_atomic(it)


def _transfer(access: Access, it: Instruction) -> None:
    values = access.read(it.inputs[0])
    overwrite_scratch(access, it)
    access.write(it.output, values, atomic_of(it))


def _send(access: Access, it: Instruction) -> None:
    _need_own(access, it.inputs[0])
    _transfer(access, it)


def _fetch(access: Access, it: Instruction) -> None:
    _need_own(access, it.output)
    _transfer(access, it)


def _clear(access: Access, it: Instruction) -> None:
    _need_own(access, it.output)
    overwrite_scratch(access, it, results=0)


def _need_signal(it: Instruction, tile: Tile) -> None:
    expect(tile, "a signal", ("i32",))
    need_integer(it.attrs["value"], "value", -(2**31), 2**31 - 1)


def _verify_signal(_: Chip, it: Instruction) -> None:
    _need_signal(it, it.output)
    need_word(it, "atomic", ("none", "add"))


def _signal(access: Access, it: Instruction) -> None:
    values: Array = np.full(it.output.shape, it.attrs["value"])
    overwrite_scratch(access, it)
    access.signal(it.output, values, atomic_of(it))


def _verify_wait(_: Chip, it: Instruction) -> None:
    _need_signal(it, it.inputs[0])
    need(it.inputs[0].rank is None, "a rank can wait only for a signal in its own window")
    if it.outputs:
        need_in_place(it, it.inputs[0])


def _end_wait(access: Access, it: Instruction) -> None:
    access.observe(it.inputs[0])
    overwrite_scratch(access, it, results=0)


_ATOMIC = {"atomic": "none"}
_MOVING: dict[str, Any] = {"verify": _verify_transfer, "cost": costs.transfer()}

# fmt: off
enter(
    Opcode("SHMEM_SET", _FAMILY, "aiv", "S", "", "GM UB?",
           "Fills a part of this rank's window with zeros.",
           perform=_clear, verify=lambda _, it: expect(it.output, "the target"),
           cost=costs.transfer()),
    Opcode("SHMEM_PUT", _FAMILY, "aiv", "S", "GM", "GM UB?",
           "Copies a tile of this rank's GM to a window, or with atomic=add adds it there.",
           _ATOMIC, perform=_send, **_MOVING),
    Opcode("SHMEM_STORE", _FAMILY, "aiv", "S", "UB", "GM",
           "As SHMEM_PUT, from UB.",
           _ATOMIC, is_inferred=True, perform=_send, **_MOVING),
    Opcode("SHMEM_GET", _FAMILY, "aiv", "S", "GM", "GM UB?",
           "Copies a tile of a window to this rank's GM.",
           perform=_fetch, **_MOVING),
    Opcode("SHMEM_LOAD", _FAMILY, "aiv", "S", "GM", "UB",
           "As SHMEM_GET, into UB.",
           is_inferred=True, perform=_fetch, **_MOVING),
    Opcode("SHMEM_SIGNAL", _FAMILY, "aiv", "S", "", "GM UB?",
           "Stores the value in each i32 of a signal, or with atomic=add adds it. A rank that has "
           "waited for it sees all that came before it.",
           {"value": 1, **_ATOMIC}, perform=_signal, verify=_verify_signal, cost=costs.scalar()),
    Opcode("SHMEM_WAIT_UNTIL", _FAMILY, "cpu", "S", "GM", "GM?",
           "Blocks until each i32 of a signal equals the value. If the signal is the output too, "
           "it is then cleared.",
           {"value": REQUIRED}, perform=_end_wait, verify=_verify_wait, cost=costs.scalar(),
           awaits=lambda access, it: missing_signal(access, it.inputs[0], it.attrs["value"])),
)
# fmt: on
