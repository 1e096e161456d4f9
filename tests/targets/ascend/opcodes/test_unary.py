"""The unary opcodes, against Python's mathematics on edge values."""

import math

import numpy as np
import pytest

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.tiles import DTYPES
from support.ascend import covers, execute, tile
from support.ascend_values import assert_same, each, edges, stored

INF = math.inf


def total(function, poles=(), is_odd=False):
    """Gives IEEE 754's results where Python raises an error."""

    def apply(x):
        try:
            return poles[x] if x in poles else function(x)
        except ValueError:
            return math.nan
        except OverflowError:
            return math.copysign(INF, x) if is_odd else INF

    return apply


def rounding(function):
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


def reciprocal(x):
    return 1 / x if x else math.copysign(INF, x)


PLAIN = "SQRT EXP EXP2 EXPM1 ERF ERFC SIN COS TAN ASIN ACOS ATAN COSH TANH ASINH ACOSH"
FUNCTIONS = {
    **{name: total(getattr(math, name.lower())) for name in PLAIN.split()},
    **{name: rounding(getattr(math, name.lower())) for name in ("CEIL", "FLOOR", "TRUNC")},
    "SINH": total(math.sinh, is_odd=True),
    "ATANH": total(math.atanh, {1: INF, -1: -INF}),
    "LN": total(math.log, {0: -INF}),
    "LOG1P": total(math.log1p, {-1: -INF}),
    "RECIPROCAL": reciprocal,
    "RSQRT": total(lambda x: reciprocal(math.sqrt(x))),
    "ROUND": rounding(round),
    "NEG": lambda x: -x,
    "ABS": abs,
    "RELU": lambda x: 0 if x <= 0 else x,
    "SIGN": lambda x: x if math.isnan(x) else (x > 0) - (x < 0),
    "BITWISENOT": lambda x: -1 - x,
    "ISFINITE": math.isfinite,
    "SIGNBIT": lambda x: math.copysign(1, x) < 0,
}
TYPES = {
    "NEG": "f16 bf16 f32 i16 u16 i32 u32",
    "RELU": "f16 f32 i32",
    "BITWISENOT": "i8 u8 i16 u16 i32 u32",
    "ISFINITE": "f16 bf16 f32 i8 u64",
    **dict.fromkeys(("ABS", "SIGN", "SIGNBIT"), "f16 f32 i8 i16 i32"),
}


def test_every_opcode_has_a_case():
    covers(["unary"], FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(name):
    for key in TYPES.get(name, "f16 f32").split():
        dtype = DTYPES[key]
        a = edges(dtype)
        if key in ("f16", "f32"):
            a = np.concatenate([a, stored(np.random.default_rng(0).normal(0, 2, 100), dtype)])
        result = np.dtype(bool) if name in ("ISFINITE", "SIGNBIT") else dtype
        [y] = execute(name, tile(result, a.shape), a, chip="950")
        assert_same(y, each(FUNCTIONS[name], result, a), zero_signs=name != "RELU")


def test_the_bits_of_a_bool_are_its_truth():
    [y] = execute("BITWISENOT", tile(bool, [2]), np.array([False, True]))
    assert y.view(np.uint8).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("decimals", "expected"), [(2, [0.12, -0.38, 25, 1234.57]), (-1, [0, -0.0, 20, 1230])]
)
def test_round_to_decimals(decimals, expected):
    a = np.float32([0.125, -0.375, 25, 1234.567])
    [y] = execute("ROUND", tile(a.dtype, a.shape), a, decimals=decimals)
    assert_same(y, np.float32(expected))


@pytest.mark.parametrize(
    ("name", "key", "attrs", "message"),
    [
        ("ABS", "i32", {}, "on the 910b, the operands must be f16 or f32, not i32"),
        ("EXP", "bf16", {}, "not bf16"),
        ("ISFINITE", "f32", {}, "the result must be bool"),
        ("ROUND", "f32", {"decimals": 400}, "decimals must be"),
    ],
)
def test_refusals(name, key, attrs, message):
    with pytest.raises(FormatError, match=message):
        execute(name, *[tile(DTYPES[key], [8])] * 2, **attrs)
