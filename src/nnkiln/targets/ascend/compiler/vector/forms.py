"""The opcodes for each op of a lowered chain."""

from __future__ import annotations

from typing import NamedTuple

from nnkiln.ir.types import FLOAT16, FLOAT32, DType
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.casts import cast_targets


class Forms(NamedTuple):
    kind: str  # of its cost
    tiles: str
    scalar_second: str | None = None
    scalar_first: str | None = None  # SUBS and the like are given `reverse`
    broadcasts: bool = False


# fmt: off
FORMS = {
    "add": Forms("add", "ADD", "ADDS", "ADDS", broadcasts=True),
    "sub": Forms("add", "SUB", "SUBS", "SUBS", broadcasts=True),
    "mul": Forms("mul", "MUL", "MULS", "MULS", broadcasts=True),
    "divide": Forms("div", "DIV", "DIVS", "DIVS", broadcasts=True),
    "maximum": Forms("add", "MAXIMUM", "MAXS", "MAXS", broadcasts=True),
    "minimum": Forms("add", "MINIMUM", "MINS", "MINS", broadcasts=True),
    "pow": Forms("software", "POW", "POWS", "POWS"),
    "remainder": Forms("software", "MOD", "MODS", "MODS"),
    "floor_divide": Forms("software", "FLOORDIV", "FLOORDIVS"),
    "atan2": Forms("software", "ATAN2"),
    "bitwise_and": Forms("bitwise", "BITWISEAND", "BITWISEANDS", "BITWISEANDS"),
    "bitwise_or": Forms("bitwise", "BITWISEOR", "BITWISEORS", "BITWISEORS"),
    "bitwise_xor": Forms("bitwise", "BITWISEXOR", "BITWISEXORS", "BITWISEXORS"),
    "logical_left_shift":
        Forms("bitwise", "BITWISELEFTSHIFT", "BITWISELEFTSHIFTS", "SBITWISELEFTSHIFT"),
    "arithmetic_right_shift":
        Forms("bitwise", "BITWISERIGHTSHIFT", "BITWISERIGHTSHIFTS", "SBITWISERIGHTSHIFT"),
    "logical_and": Forms("compare", "LOGICALAND"),
    "logical_not": Forms("compare", "LOGICALNOT"),
    "abs": Forms("abs", "ABS"),
    "negate": Forms("scalar", "NEG"),
    "ceil": Forms("cast", "CEIL"),
    "floor": Forms("cast", "FLOOR"),
    "exp": Forms("exp", "EXP"),
    "log": Forms("ln", "LN"),
    "sqrt": Forms("sqrt", "SQRT"),
    "rsqrt": Forms("rsqrt", "RSQRT"),
    "reciprocal": Forms("div", "RECIPROCAL"),
    **{op: Forms("software", op.upper()) for op in ("cos", "erf", "sin", "tanh")},
}
# fmt: on
# Each with the relation that holds when the operands change places.
RELATIONS = {"equal": ("eq", "eq"), "greater": ("gt", "lt"), "greater_equal": ("ge", "le")}
FOLDS = {"reduce_sum": "SUM", "reduce_product": "PROD", "reduce_max": "MAX", "reduce_min": "MIN"}
ROUNDINGS = {"even": "rint", "away": "round", "truncate": "trunc"}

# float16 comes late, since it holds bytes exactly and nothing wider.
_DETOURS: tuple[tuple[DType, ...], ...] = ((), (FLOAT32,), (FLOAT16,), (FLOAT32, FLOAT16))


def cast_path(chip: Chip, source: DType, target: DType) -> tuple[DType, ...]:
    """The type after each CAST."""
    return next(
        (*detour, target)
        for detour in _DETOURS
        if all(
            after in cast_targets(chip, before)
            for before, after in zip((source, *detour), (*detour, target), strict=True)
        )
    )
