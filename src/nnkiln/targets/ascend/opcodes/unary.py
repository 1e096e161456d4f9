"""Functions of one tile. They are computed precisely, where the device approximates."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.opcodes import vector_rules as rules
from nnkiln.targets.ascend.opcodes.table import enter
from nnkiln.targets.ascend.opcodes.vector_rules import FLOATS, PRODUCTS, Types, precise, row
from nnkiln.targets.ascend.program import Instruction

_erf, _erfc = (np.vectorize(function, [np.float64]) for function in (math.erf, math.erfc))
_SIGNED = Types("f16 f32 i8 i16 i32")

# The function, its types, the kind of its cost, its scratch tiles and its meaning.
# fmt: off
_FUNCTIONS: dict[str, tuple[rules.Function, Types, str, int, str]] = {
    "NEG": (np.negative, PRODUCTS, "scalar", 0, "Negates a."),
    "ABS": (np.abs, Types("f16 f32", "i8 i16 i32"), "abs", 0, "The magnitude of a."),
    "RELU": (lambda a: np.maximum(a, 0), Types("f16 f32 i32"), "relu", 0,
             "Zero in place of what is negative."),
    "SIGN": (np.sign, _SIGNED, "software", 1, "The sign of a, as -1, 0 or 1."),
    "BITWISENOT": (np.invert, Types("bool i8 u8 i16 u16 i32 u32"), "bitwise", 0,
                   "Flips every bit."),
    "CEIL": (np.ceil, FLOATS, "cast", 0, "Rounds up to a whole number."),
    "FLOOR": (np.floor, FLOATS, "cast", 0, "Rounds down to a whole number."),
    "TRUNC": (np.trunc, FLOATS, "cast", 0, "Drops the fraction."),
    "RECIPROCAL": (np.reciprocal, FLOATS, "div", 0, "Divides 1 by a."),
    "SQRT": (np.sqrt, FLOATS, "sqrt", 0, "The square root."),
    "RSQRT": (precise(lambda a: np.reciprocal(np.sqrt(a))), FLOATS, "rsqrt", 0,
              "Divides 1 by the square root."),
    "EXP": (precise(np.exp), FLOATS, "exp", 0, "Raises e to a."),
    "EXP2": (precise(np.exp2), FLOATS, "software", 2, "Raises 2 to a."),
    "LN": (precise(np.log), FLOATS, "ln", 0, "The natural logarithm."),
}
_SOFTWARE: dict[str, tuple[rules.Function, str]] = {
    "EXPM1": (np.expm1, "Raises e to a, and takes 1 away."),
    "LOG1P": (np.log1p, "The natural logarithm of one more than a."),
    "ERF": (_erf, "The error function."),
    "ERFC": (_erfc, "The complementary error function."),
    "SIN": (np.sin, "The sine."),
    "COS": (np.cos, "The cosine."),
    "TAN": (np.tan, "The tangent."),
    "ASIN": (np.arcsin, "The inverse sine."),
    "ACOS": (np.arccos, "The inverse cosine."),
    "ATAN": (np.arctan, "The inverse tangent."),
    "SINH": (np.sinh, "The hyperbolic sine."),
    "COSH": (np.cosh, "The hyperbolic cosine."),
    "TANH": (np.tanh, "The hyperbolic tangent."),
    "ASINH": (np.arcsinh, "The inverse hyperbolic sine."),
    "ACOSH": (np.arccosh, "The inverse hyperbolic cosine."),
    "ATANH": (np.arctanh, "The inverse hyperbolic tangent."),
}
_PREDICATES: dict[str, tuple[rules.Function, Types, str]] = {
    "ISFINITE": (np.isfinite, Types("f16 bf16 f32 i8 u8 i16 u16 i32 u32 i64 u64"),
                 "Whether a is neither infinite nor NaN."),
    "SIGNBIT": (np.signbit, _SIGNED, "Whether a is negative, or a zero or NaN marked as such."),
}
# fmt: on
_FUNCTIONS |= {
    name: (precise(function), FLOATS, "software", 1, meaning)
    for name, (function, meaning) in _SOFTWARE.items()
}
_MOST_DECIMALS = 38  # a higher power of ten is not a float32


def _round(it: Instruction, a: Array) -> Array:
    power = np.float32(10.0 ** it.attrs["decimals"])
    return np.asarray(np.rint(a.astype(np.float32) * power) / power)


enter(
    *(
        row(
            name,
            "unary",
            meaning,
            rules.applying(function),
            costs.vector(kind),
            (rules.keeps(types), rules.need_one_shape),
            scratch=scratch,
        )
        for name, (function, types, kind, scratch, meaning) in _FUNCTIONS.items()
    ),
    *(
        row(
            name,
            "unary",
            meaning,
            rules.applying(function),
            costs.vector("bitwise", "compare", "select", "cast"),
            (rules.converts(types, Types("bool")), rules.need_one_shape),
            scratch=1,
        )
        for name, (function, types, meaning) in _PREDICATES.items()
    ),
    row(
        "ROUND",
        "unary",
        "Rounds to `decimals` places in float32 arithmetic, a half going to the even side.",
        _round,
        costs.vector("scalar", "cast", "div"),
        (
            rules.keeps(FLOATS),
            rules.need_one_shape,
            lambda _, it: rules.need_integer(
                it.attrs["decimals"], "decimals", -_MOST_DECIMALS, _MOST_DECIMALS
            ),
        ),
        scratch=1,
        attrs={"decimals": 0},
    ),
)
