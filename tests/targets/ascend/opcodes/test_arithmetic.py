"""The binary, tile-scalar and scalar-pipe opcodes, against Python's arithmetic on edge values."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.opcodes import OPCODES, instruction
from nnkiln.targets.ascend.tiles import DTYPES
from support.ascend import covers, execute, tile
from support.ascend_values import accepted, all_pairs, assert_same, each, edges, is_whole, stored


def divide(a, b):
    if isinstance(a, int):
        return math.trunc(Fraction(a, b)) if b else 0
    return a / b if b else a * math.copysign(math.inf, b)


def remainder(a, b):
    return a % b if b else 0 if isinstance(a, int) else math.nan


def fmod(a, b):
    return math.fmod(a, b) if b and math.isfinite(a) else math.nan


def power(a, b):
    if isinstance(a, float):
        return np.float64(a) ** b
    if b >= 0:
        return pow(a, b, 2**32)
    return a ** (b % 2) if a in (1, -1) else 0


def extreme(choose):
    return lambda a, b: math.nan if math.isnan(a) or math.isnan(b) else choose(a, b)


def in_two_steps(first, second):
    """The first result is rounded to the operands' type."""
    return lambda dtype, a, b: each(second, dtype, each(first, dtype, a, b))


def floor_divide(dtype, a, b):
    if is_whole(dtype):
        return each(lambda a, b: a // b if b else 0, dtype, a, b)
    return in_two_steps(divide, lambda x: math.floor(x) if math.isfinite(x) else x)(dtype, a, b)


def plain(function):
    return lambda dtype, a, b: each(function, dtype, a, b)


FLOATS, BITS = "f16 f32", "i8 u8 i16 u16 i32 u32"
SUMS = f"{FLOATS} bf16 {BITS}"
SHIFT_LEFT = plain(lambda a, b: a << b if 0 <= b < 64 else 0)
SHIFT_RIGHT = plain(lambda a, b: a >> (b if 0 <= b < 64 else 64))
# The opcodes of two tiles, those with a scalar, the types on the 950, and the expected result.
# fmt: off
OPERATIONS = [
    ("ADD ADD_BRC S_ADD", "ADDS S_ADDS", SUMS, plain(operator.add)),
    ("SUB SUB_BRC S_SUB", "SUBS S_SUBS", SUMS, plain(operator.sub)),
    ("MUL MUL_BRC S_MUL", "MULS S_MULS", f"{FLOATS} bf16 i16 u16 i32 u32", plain(operator.mul)),
    ("DIV DIV_BRC S_DIV", "DIVS S_DIVS", f"{FLOATS} i16 u16 i32 u32", plain(divide)),
    ("MAXIMUM MAX_BRC S_MAX", "MAXS S_MAXS", SUMS, plain(extreme(max))),
    ("MINIMUM MIN_BRC S_MIN", "MINS S_MINS", SUMS, plain(extreme(min))),
    ("GCD GCD_BRC", "GCDS", "i8 u8 i16 i32", plain(math.gcd)),
    ("REM", "REMS REMRS", f"{FLOATS} i16 u16 i32 u32", plain(remainder)),
    ("MOD", "MODS", FLOATS, plain(fmod)),
    ("FLOORDIV", "FLOORDIVS", f"{FLOATS} i8 u8 i32", floor_divide),
    ("POW", "POWS", f"{FLOATS} bf16 i8 u8 i16 i32", plain(power)),
    ("BITWISEAND", "BITWISEANDS", BITS, plain(operator.and_)),
    ("BITWISEOR", "BITWISEORS", BITS, plain(operator.or_)),
    ("BITWISEXOR", "BITWISEXORS", BITS, plain(operator.xor)),
    ("BITWISELEFTSHIFT", "BITWISELEFTSHIFTS SBITWISELEFTSHIFT", BITS, SHIFT_LEFT),
    ("BITWISERIGHTSHIFT", "BITWISERIGHTSHIFTS SBITWISERIGHTSHIFT", BITS, SHIFT_RIGHT),
    ("COPYSIGN", "", FLOATS, plain(math.copysign)),
    ("ATAN2", "", FLOATS, plain(math.atan2)),
    ("HYPOT", "", FLOATS, plain(math.hypot)),
    ("EXPANDEXPDIF", "", FLOATS, in_two_steps(operator.sub, lambda x: math.exp(min(x, 700)))),
    ("", "LRELU", FLOATS, plain(lambda a, b: a if a >= 0 else a * b)),
]
# fmt: on
TWO_TILES, WITH_SCALAR = (
    {name: row[2:] for row in OPERATIONS for name in row[form].split()} for form in (0, 1)
)


def dtypes(name, types):
    return [DTYPES[key] for key in ("f32 i16 i32" if name.startswith("S_") else types).split()]


def has_zero_signs(name):
    return not any(word in name for word in ("MAX", "MIN", "FLOORDIV"))


def test_every_opcode_has_a_case():
    covers(("binary", "tile-scalar", "scalar-pipe"), [*TWO_TILES, *WITH_SCALAR, "PRELU", "AXPY"])


@pytest.mark.parametrize("name", TWO_TILES)
def test_two_tiles(name):
    types, expected = TWO_TILES[name]
    for dtype in dtypes(name, types):
        b, a = all_pairs(dtype)
        b = b[:, :1] if name.endswith("_BRC") else b
        [y] = execute(name, tile(dtype, a.shape), a, b, chip="950")
        assert_same(y, expected(dtype, a, b), has_zero_signs(name))


@pytest.mark.parametrize("name", WITH_SCALAR)
def test_a_tile_and_a_scalar(name):
    types, expected = WITH_SCALAR[name]
    orders = [{}, {"reverse": True}] if "reverse" in OPCODES[name].attrs else [{}]
    for dtype in dtypes(name, types):
        a = edges(dtype)
        for scalar, attrs in ((scalar, attrs) for scalar in a[3::4] for attrs in orders):
            number = int(scalar) if is_whole(dtype) else float(scalar)
            [y] = execute(name, tile(dtype, a.shape), a, chip="950", scalar=number, **attrs)
            is_first = attrs or name.startswith(("SBITWISE", "REMRS"))
            operands = (scalar, a) if is_first else (a, scalar)
            assert_same(y, expected(dtype, *operands), has_zero_signs(name))


def test_a_scalar_is_first_rounded_to_the_type():
    a = np.float16([3])
    [y] = execute("MULS", tile(a.dtype, [1]), a, scalar=0.1)
    assert y == np.float16(3 * float(np.float16(0.1))) != np.float16(0.3)


@pytest.mark.parametrize("shapes", [((3, 5), (1, 5)), ((3, 1), (3, 5)), ((2, 1, 5), (3, 1))])
def test_broadcasting(shapes):
    a, b = (np.random.default_rng(0).integers(-99, 99, shape, np.int32) for shape in shapes)
    [y] = execute("SUB", tile(a.dtype, np.broadcast_shapes(*shapes)), a, b)
    assert_same(y, each(operator.sub, a.dtype, a, b))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_prelu(axis):
    a = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    slopes = np.arange(2, 2 + a.shape[axis], dtype=a.dtype)
    expected = [x * slopes[at[axis]] if x < 0 else x for at, x in np.ndenumerate(a)]
    [y] = execute("PRELU", tile(a.dtype, a.shape), a, slopes, axis=axis)
    assert_same(y, stored(expected, a.dtype).reshape(a.shape))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_axpy_updates_in_place(dtype):
    a, b = np.float32([1, -2, 70000]), np.array([0.5, 3, 60000], dtype)
    [y] = execute("AXPY", (tile(a.dtype, a.shape), a), 0, b, scalar=4)
    assert_same(y, np.float32([3, 10, 310000]))


@pytest.mark.parametrize("chip", ["910b", "kirin9030"])
@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("ADD", "f16 f32 i16 i32"),
        ("MUL", "f16 f32 i16 i32"),
        ("MAXIMUM", "f16 f32 i16 i32"),
        ("DIV", FLOATS),
        ("REM", "f32 i32"),
        ("BITWISEAND", BITS),
        ("BITWISERIGHTSHIFT", "i16 u16 i32 u32"),
    ],
)
def test_the_types_of_the_older_chips(chip, name, types):
    found = accepted(lambda dtype: execute(name, *[tile(dtype, [8])] * 3, chip=chip))
    assert found == set(types.split())


def test_only_the_950_shifts_each_lane_by_its_own_count_quickly():
    it = instruction("BITWISELEFTSHIFT", *[tile(np.int32, [64, 64])] * 3)
    assert it.opcode.cost(CHIPS["910b"], it) > 50 * it.opcode.cost(CHIPS["950"], it)


F32, I16 = tile(np.float32, [2, 8]), tile(np.int16, [2, 8])


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "message"),
    [
        ("ADD", [F32, F32, I16], {}, "one type, not f32 and i16"),
        ("ADD", [F32, F32, tile(np.float32, [2, 4])], {}, "does not broadcast"),
        ("ADD", [F32, F32, tile(np.float32, [2, 8], layout="nz")], {}, "layout nd"),
        ("HYPOT", [F32, F32, tile(np.float32, [1, 8])], {}, r"must have the shape \[2, 8\]"),
        ("ADD_BRC", [F32, F32, F32], {}, r"b must have the shape \[2, 1\]"),
        ("ADDS", [I16, I16], {"scalar": 32768}, "from -32768 to 32767"),
        ("ADDS", [I16, I16], {"scalar": 0.5}, "must be an integer"),
        ("ADDS", [I16, I16], {"scalar": math.nan}, "must be an integer"),
        ("ADDS", [F32, F32], {"scalar": "half"}, "must be a number"),
        ("ADDS", [F32, F32], {"scalar": 10**400}, "does not fit any field"),
        ("PRELU", [F32, F32, F32], {"axis": 2}, "axis must be"),
        ("AXPY", [*[tile(np.float16, [2, 8])] * 2, F32], {"scalar": 1}, "b must be f16"),
    ],
)
def test_refusals(name, operands, attrs, message):
    with pytest.raises(FormatError, match=message):
        execute(name, *operands, **attrs)
