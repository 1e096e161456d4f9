"""Opcodes that fill tiles: with constants, ranges, indicators and random numbers."""

from __future__ import annotations

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.opcodes import vector_rules as rules
from nnkiln.targets.ascend.opcodes.table import REQUIRED, enter
from nnkiln.targets.ascend.opcodes.vector_rules import Types, row
from nnkiln.targets.ascend.program import Instruction

_FAMILY = "fill-generate"
_FILLED = Types("bool f16 bf16 f32 i8 u8 i16 u16 i32 u32", "i64 u64")


def _filled(it: Instruction) -> Array:
    return np.full(it.output.shape, rules.scalar_of(it.attrs["scalar"], it.output.dtype))


enter(
    row(
        "VEC_DUP",
        _FAMILY,
        "Sets every element to `scalar`.",
        _filled,
        costs.vector("fill"),
        (rules.keeps(_FILLED), rules.scalars("scalar")),
        inputs=0,
        attrs={"scalar": REQUIRED},
    ),
)
