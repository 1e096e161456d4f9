"""Arithmetic of two operands: two tiles or a tile and a scalar, on the vector or the scalar unit.

Integers wrap. Upstream leaves two things open: here an integer divided by zero gives 0, and a shift
by a negative count, or by the width or more, moves every bit out. An i32 remainder is exact
here, though the older chips promise that only for operands within 2**24.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes import vector_rules as rules
from nnkiln.targets.ascend.opcodes.table import Compute, Cost, Opcode, enter
from nnkiln.targets.ascend.opcodes.vector_rules import (
    BITS,
    FLOATS,
    PRODUCTS,
    SUMS,
    Function,
    Rule,
    Types,
    precise,
    row,
)
from nnkiln.targets.ascend.program import Instruction


def _divide(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b if rules.is_whole(a.dtype) else a / b)


def _floor_divide(a: Array, b: Array) -> Array:
    return np.asarray(a // b if rules.is_whole(a.dtype) else np.floor(a / b))


def _power(a: Array, b: Array) -> Array:
    if not rules.is_whole(a.dtype):
        # np.power takes a root for a scalar 0.5, which is wrong for -0.0 and -inf.
        return precise(np.float_power)(a, b)
    # A negative power of an integer is a fraction, unless that integer is 1 or -1.
    is_fraction = (b < 0) & (np.abs(a) != 1)
    return np.where(is_fraction, 0, a ** np.where(b < 0, b & 1, b))


def _leaky(a: Array, slope: Array) -> Array:
    return np.where(a < 0, a * slope, a)


def _shift_cost(chip: Chip, it: Instruction) -> float:
    """The older vector unit shifts all lanes alike, so the scalar unit handles a tile of counts."""
    has_counts = len(it.inputs) > 1 or it.opcode.name in _SCALAR_FIRST
    cost = costs.scalar() if has_counts and not rules.is_newer(chip) else _BITWISE
    return cost(chip, it)


class Operation(NamedTuple):
    function: Function
    types: Types
    cost: Cost
    meaning: str  # of {a} and {b}


_SHIFTED = Types("i16 u16 i32 u32", "i8 u8")
_QUOTIENTS = Types("f16 f32", "i16 u16 i32 u32")
_REMAINDERS = Types("f32 i32", "f16 i16 u16 u32")
_POWERS = Types("f32 i8 u8 i16 i32", "f16 bf16")
_SOFTWARE, _BITWISE = costs.vector("software"), costs.vector("bitwise")
_ADD, _DIVISION = costs.vector("add"), costs.vector("div", "cast", "mul", "add")

# fmt: off
_OPERATIONS = {
    "add": Operation(np.add, SUMS, _ADD, "The sum of {a} and {b}"),
    "sub": Operation(np.subtract, SUMS, _ADD, "Takes {b} from {a}"),
    "mul": Operation(np.multiply, PRODUCTS, costs.vector("mul"), "The product of {a} and {b}"),
    "div": Operation(_divide, _QUOTIENTS, costs.vector("div"),
                     "Divides {a} by {b}, an integer quotient going towards zero"),
    "max": Operation(np.maximum, SUMS, _ADD, "The greater of {a} and {b}"),
    "min": Operation(np.minimum, SUMS, _ADD, "The lesser of {a} and {b}"),
    "floordiv": Operation(_floor_divide, Types("f16 f32 i8 u8 i32"), _DIVISION,
                          "Divides {a} by {b} and rounds down"),
    "rem": Operation(np.remainder, _REMAINDERS, _DIVISION,
                     "What is left of {a} on division by {b}, signed like the divisor"),
    "mod": Operation(np.fmod, FLOATS, _DIVISION,
                     "What is left of {a} on division by {b}, signed like the dividend"),
    "gcd": Operation(np.gcd, Types("i8 u8 i16 i32"), _SOFTWARE,
                     "The largest integer that divides both {a} and {b}"),
    "pow": Operation(_power, _POWERS, _SOFTWARE, "Raises {a} to the power of {b}"),
    "and": Operation(np.bitwise_and, BITS, _BITWISE, "The bits set in both {a} and {b}"),
    "or": Operation(np.bitwise_or, BITS, _BITWISE, "The bits set in {a} or {b}"),
    "xor": Operation(np.bitwise_xor, BITS, costs.vector("bitwise", passes=4),
                     "The bits in which {a} and {b} differ"),
    "shl": Operation(np.left_shift, _SHIFTED, _shift_cost, "Shifts {a} left by {b}"),
    "shr": Operation(np.right_shift, _SHIFTED, _shift_cost,
                     "Shifts {a} right by {b}, keeping the sign of a signed type"),
    "copysign": Operation(np.copysign, FLOATS, costs.vector("bitwise", passes=3),
                          "The magnitude of {a} with the sign of {b}"),
    "atan2": Operation(precise(np.arctan2), FLOATS, _SOFTWARE,
                       "The angle of the point whose y is {a} and whose x is {b}"),
    "hypot": Operation(precise(np.hypot), FLOATS, _SOFTWARE,
                       "The length of the vector of {a} and {b}"),
    "expdif": Operation(lambda a, b: precise(np.exp)(a - b), FLOATS, costs.vector("add", "exp"),
                        "Takes {b} from {a}, and raises e to that"),
    "leaky": Operation(_leaky, FLOATS, costs.vector("scalar"),
                       "Multiplies {a} by {b} where it is negative"),
}

# Each form's opcodes, with their operations.
_BROADCASTING = {"ADD": "add", "SUB": "sub", "MUL": "mul", "DIV": "div", "MAXIMUM": "max",
                 "MINIMUM": "min", "EXPANDEXPDIF": "expdif"}
_OF_EQUAL_SHAPES = {"REM": "rem", "MOD": "mod", "FLOORDIV": "floordiv", "GCD": "gcd", "POW": "pow",
                    "BITWISEAND": "and", "BITWISEOR": "or", "BITWISEXOR": "xor",
                    "BITWISELEFTSHIFT": "shl", "BITWISERIGHTSHIFT": "shr", "COPYSIGN": "copysign",
                    "ATAN2": "atan2", "HYPOT": "hypot"}
_BASIC = ("add", "sub", "mul", "div", "max", "min")
_BY_ROW = {f"{key.upper()}_BRC": key for key in (*_BASIC, "gcd")}
_WITH_SCALAR = {**{f"{key.upper()}S": key for key in (*_BASIC, "rem", "mod", "floordiv", "gcd")},
                "POWS": "pow", "LRELU": "leaky", "BITWISEANDS": "and", "BITWISEORS": "or",
                "BITWISEXORS": "xor", "BITWISELEFTSHIFTS": "shl", "BITWISERIGHTSHIFTS": "shr"}
_SCALAR_FIRST = {"REMRS": "rem", "SBITWISELEFTSHIFT": "shl", "SBITWISERIGHTSHIFT": "shr"}

_REVERSIBLE = {"SUBS", "DIVS", "POWS", "MODS", "S_SUBS", "S_DIVS"}
_WITH_SCRATCH = {*_BY_ROW.keys() - {"GCD_BRC"}, *_SCALAR_FIRST, "REM", "REMS", "FLOORDIV",
                 "FLOORDIVS", "POW", "POWS", "BITWISEXOR", "BITWISEXORS", "BITWISELEFTSHIFT",
                 "BITWISERIGHTSHIFT", "COPYSIGN", "ATAN2", "HYPOT"}
_INFERRED = {"MAX_BRC", "MIN_BRC", "COPYSIGN", *_SCALAR_FIRST}
# fmt: on
_ON_SCALAR_UNIT = Types("f32 i16 i32")


def _with_scalar(function: Function, is_first: bool) -> Compute:
    def compute(it: Instruction, a: Array) -> Array:
        scalar = rules.scalar_of(it.attrs["scalar"], a.dtype)
        return function(scalar, a) if it.attrs.get("reverse", is_first) else function(a, scalar)

    return compute


def _two_tiles(name: str, key: str, shapes: Rule, note: str = "", pipe: str = "V") -> Opcode:
    function, types, cost, meaning = _OPERATIONS[key]
    if pipe == "S":
        types, cost = _ON_SCALAR_UNIT, costs.scalar()
    return row(
        name,
        "binary" if pipe == "V" else "scalar-pipe",
        f"{meaning.format(a='a', b='b')}.{note}",
        rules.applying(function),
        cost,
        (rules.keeps(types), shapes),
        inputs=2,
        scratch=name in _WITH_SCRATCH,
        pipes=pipe,
        is_inferred=name in _INFERRED,
    )


def _tile_and_scalar(name: str, key: str, pipe: str = "V") -> Opcode:
    function, types, cost, meaning = _OPERATIONS[key]
    if pipe == "S":
        types, cost = _ON_SCALAR_UNIT, costs.scalar()
    elif key in ("add", "sub", "mul", "max", "min"):
        cost = costs.vector("scalar")
    is_first, is_reversible = name in _SCALAR_FIRST, name in _REVERSIBLE
    meaning = (
        meaning.format(a="`scalar`", b="a") if is_first else meaning.format(a="a", b="`scalar`")
    )
    return row(
        name,
        "tile-scalar" if pipe == "V" else "scalar-pipe",
        f"{meaning}.{' `reverse` swaps the two.' * is_reversible}",
        _with_scalar(function, is_first),
        cost,
        (rules.keeps(types), rules.need_one_shape, rules.scalars("scalar")),
        scratch=name in _WITH_SCRATCH,
        attrs={"scalar": REQUIRED} | ({"reverse": False} if is_reversible else {}),
        pipes=pipe,
        is_inferred=name in _INFERRED,
    )


def _need_column(chip: Chip, it: Instruction) -> None:
    rules.need_shape(it.inputs[0], "a", it.output.shape)
    rules.need_shape(it.inputs[1], "b", rules.resized(it.output.shape, -1, 1))


def _need_slopes(chip: Chip, it: Instruction) -> None:
    rules.need_shape(it.inputs[0], "a", it.output.shape)
    channels = it.output.shape[rules.checked_axis(it)]
    rules.need_shape(it.inputs[1], "the slopes", (channels,), (1, channels))


def _prelu(it: Instruction, a: Array, slopes: Array) -> Array:
    return _leaky(a, slopes.reshape(rules.resized((1,) * a.ndim, it.attrs["axis"], -1)))


def _need_accumulator(chip: Chip, it: Instruction) -> None:
    rules.need_one_type(it.output, it.inputs[0])
    rules.need_type(chip, it.output, FLOATS)
    narrower = FLOATS if it.output.dtype == np.float32 else Types("f16")
    rules.need_type(chip, it.inputs[1], narrower, "b")


def _axpy(it: Instruction, a: Array, b: Array) -> Array:
    factor = rules.scalar_of(it.attrs["scalar"], b.dtype)
    return np.asarray(a + factor.astype(a.dtype) * b.astype(a.dtype))


enter(
    *(
        _two_tiles(name, key, rules.need_broadcast, " An axis of 1 broadcasts.")
        for name, key in _BROADCASTING.items()
    ),
    *(_two_tiles(name, key, rules.need_one_shape) for name, key in _OF_EQUAL_SHAPES.items()),
    *(_two_tiles(name, key, _need_column, " b is one column.") for name, key in _BY_ROW.items()),
    *(_tile_and_scalar(name, key) for name, key in (_WITH_SCALAR | _SCALAR_FIRST).items()),
    *(_two_tiles(f"S_{key.upper()}", key, rules.need_one_shape, pipe="S") for key in _BASIC),
    *(_tile_and_scalar(f"S_{key.upper()}S", key, pipe="S") for key in _BASIC),
    row(
        "PRELU",
        "binary",
        "Multiplies a by a slope where it is negative. b has a slope for each index of `axis`.",
        _prelu,
        costs.vector("compare", "mul", "select"),
        (rules.keeps(FLOATS), _need_slopes),
        inputs=2,
        scratch=1,
        attrs={"axis": -1},
    ),
    row(
        "AXPY",
        "binary",
        "Adds `scalar` times b to a, whose place the result usually takes. b may be narrower.",
        _axpy,
        costs.vector("mul"),
        (_need_accumulator, rules.need_one_shape, rules.scalars("scalar")),
        inputs=2,
        attrs={"scalar": REQUIRED},
    ),
)
