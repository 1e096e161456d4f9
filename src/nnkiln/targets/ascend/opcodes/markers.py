"""Opcodes that move no data: markers, those that are refused, and requests to a control CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import CHIPS, Chip
from nnkiln.targets.ascend.opcodes.requirements import is_same_place, need, need_type
from nnkiln.targets.ascend.opcodes.table import Access, Opcode, enter
from nnkiln.targets.ascend.program import Instruction

_MEMORIES = list(dict.fromkeys(memory for chip in CHIPS.values() for memory in chip.capacities))
ANYWHERE = "|".join(_MEMORIES)
_FIX = "|".join(memory for memory in _MEMORIES if memory.startswith("FIX"))


def _passes_through(_: Chip, it: Instruction) -> None:
    for tile in it.outputs:
        is_an_input = any(is_same_place(tile, source) for source in it.inputs)
        need(is_an_input, "it moves no data, so each of its outputs must be one of its inputs")


def _marker(name: str, family: str, meaning: str, **fields: Any) -> Opcode:
    usual: dict[str, Any] = {"core": "any", "pipes": "S", "inputs": "", "outputs": ""}
    return Opcode(name, family, meaning=meaning, cost=lambda *_: 0, **(usual | fields))


def _allocation(name: str, memories: str, core: str, is_inferred: bool = False) -> Opcode:
    meaning = "Marks where a buffer comes into use. Its address is already fixed."
    outputs = f"{memories}?"
    return _marker(name, "alloc", meaning, core=core, outputs=outputs, is_inferred=is_inferred)


def _refused(name: str, reason: str, core: str = "any", pipes: str = "S") -> Opcode:
    def refuse(_: Chip, it: Instruction) -> Sequence[Instruction]:
        raise FormatError(f"{name} has no meaning in a scheduled program: {reason}")

    operands = f"{ANYWHERE}?..."
    return Opcode(
        name,
        "graph",
        core,
        pipes,
        operands,
        operands,
        f"Refused: {reason}.",
        is_inferred=True,
        lower=refuse,
        is_refused=True,
    )


def _verify_request(_: Chip, it: Instruction) -> None:
    need_type(it.output, ["i32"])
    need(it.output.size == 1, f"the mailbox is one i32, not {it.output.size}")
    need(0 < it.attrs["request"] < 2**31, "the request must be a positive i32")


def _post_request(access: Access, it: Instruction) -> None:
    access.signal(it.output, np.full(it.output.shape, it.attrs["request"]))


# fmt: off
enter(
    *(_allocation(f"{each}_ALLOC", each, "aic") for each in ("L1", "L0A", "L0B", "L0C", "BT")),
    _allocation("FIX_ALLOC", _FIX, "aic"),
    _allocation("L0AMX_ALLOC", "L0AMX", "aic", is_inferred=True),
    _allocation("L0BMX_ALLOC", "L0BMX", "aic", is_inferred=True),
    _allocation("UB_ALLOC", "UB", "aiv"),
    _allocation("REG_ALLOC", "VECTOR_REG", "aiv", is_inferred=True),
    _marker("PHASE1", "sync", "Marks where the loads that open a task begin."),
    _marker("PHASE2", "sync", "Marks where the loads that open a task end."),
    _marker("BIND_TENSOR", "shmem", "Marks a tensor as part of a window, which .window has placed.",
            outputs="GM?", is_inferred=True),
    _marker("HUB", "graph", "Fills a task that is there only for others to come after.",
            core="aiv", pipes="V", inputs="GM?...", outputs="GM?...", verify=_passes_through,
            is_inferred=True),
    _marker("NOP", "graph", "Has no effect.", is_inferred=True),
    _marker("PRINT", "graph", "Prints nothing in a run. `nnkiln debug` shows its operands.",
            inputs=f"{ANYWHERE}?...", is_inferred=True),
    _refused("CALL", "write what it calls as a .task, and order that with after="),
    _refused("BLOCK_CALL", "write the instructions of the kernel in its place"),
    _refused("FUSED_OP", "write the vector instructions that it stands for", "aiv", "V"),
    *(
        Opcode(f"AICPU_CALL_{core.upper()}", "graph", core, "S", "", "GM",
               "Signals the number of a request in a mailbox, for which a task of a control CPU "
               "may wait. It does not wait for an answer.",
               {"request": 1}, is_inferred=True, perform=_post_request, verify=_verify_request,
               cost=costs.scalar())
        for core in ("aic", "aiv")
    ),
)
# fmt: on
