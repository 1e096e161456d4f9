"""Casts and quantisation, against exact fractions and a search among each float type's codes."""

import bisect
import functools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.tiles import DTYPES, bits
from support.ascend import covers, execute, tile
from support.ascend_values import accepted, assert_same, each, edges, is_whole, stored

OLDER = {
    "f32": "f32 f16 bf16 i16 i32 i64",
    "f16": "f32 i4 i8 u8 i16 i32",
    "bf16": "f32 i32",
    "i16": "f16 f32",
    "i32": "f16 f32 i16 i64",
    "i64": "f32 i32",
    **dict.fromkeys(("i4", "i8", "u8"), "f16"),
}
NEWER = {
    "f32": "f32 f16 bf16 e4m3 e5m2 i16 i32 i64",
    "f16": "f32 i8 u8 i16 i32",
    "bf16": "f32 f16 e2m1 i32",
    "i8": "f16 i16 i32",
    "u8": "f16 u16",
    "i16": "f16 f32 u8 i32 u32",
    "i32": "f32 u8 i16 u16 i64",
    "u32": "u8 i16 u16",
    "i64": "f32 i32",
    "e4m3": "f32",
    "e5m2": "f32",
    "e2m1": "bf16",
}
CHIP_OF_PAIR = {
    (source, target): chip
    for chip, table in (("950", NEWER), ("910b", OLDER))
    for source, targets in table.items()
    for target in targets.split()
}
E8M0 = DTYPES["e8m0"]


def goes_outwards(rounding, is_negative, size, inner, outer, is_inner_odd):
    """For a magnitude that lies strictly between two neighbours."""
    twice, middle = 2 * size, inner + outer
    return {
        "rint": twice > middle or (twice == middle and is_inner_odd),
        "round": twice >= middle,
        "floor": is_negative,
        "ceil": not is_negative,
        "trunc": False,
        "odd": not is_inner_odd,
    }[rounding]


def whole_number(x, rounding):
    size = Fraction(abs(x))
    inner = math.floor(size)
    inner += size != inner and goes_outwards(rounding, x < 0, size, inner, inner + 1, inner % 2)
    return -inner if x < 0 else inner


def to_integer(x, dtype, rounding, saturate):
    limits = ml_dtypes.iinfo(dtype)
    if math.isnan(x) or (math.isinf(x) and not saturate):
        return 0
    x = x if math.isinf(x) else whole_number(x, rounding)
    return min(max(x, int(limits.min)), int(limits.max)) if saturate else x


def decoded(code, dtype):
    """The magnitude with these bits, were there no infinities or NaN."""
    limits = finfo(dtype)
    exponent, mantissa = divmod(code, 1 << limits.nmant)
    mantissa += bool(exponent) << limits.nmant
    return math.ldexp(mantissa, max(exponent, 1) - 1 + limits.minexp - limits.nmant)


finfo = functools.cache(ml_dtypes.finfo)


@functools.cache
def inner_code(size, dtype):
    codes = range(1 << bits(dtype) - 1)
    return bisect.bisect_right(codes, size, key=lambda code: decoded(code, dtype)) - 1


def to_float(x, dtype, rounding, saturate):
    largest = float(finfo(dtype).max)
    saturate = saturate or dtype == DTYPES["e2m1"]
    if math.isnan(x):
        return 0.0 if dtype == DTYPES["e2m1"] else x
    code = inner_code(abs(x), dtype)
    size, outer = decoded(code, dtype), decoded(code + 1, dtype)
    if abs(x) != size and goes_outwards(rounding, x < 0, abs(x), size, outer, code % 2):
        size = outer
    if size > largest or math.isinf(x):
        stays = rounding in ("trunc", "odd", "ceil" if x < 0 else "floor") and math.isfinite(x)
        size = largest if saturate or stays else math.inf
    return math.copysign(size, x)


def to_whole_float(x, dtype, rounding, saturate):
    return math.copysign(whole_number(x, rounding), x) if math.isfinite(x) else x


def hard_values(source, target):
    """The source's edges, the target's limits and ties, and the source's values next to those."""
    if bits(source) <= 8:
        return np.arange(1 << bits(source), dtype=np.uint8)[:: 3 if bits(source) == 8 else 1].view(
            source
        )
    if is_whole(target) or source == target:
        top = 2 ** bits(target)
        sizes = [0.5, 1.5, 2.5, top / 2 - 0.5, top / 2, top - 0.5, top, 3 * top / 2 + top / 8]
    else:
        top = inner_code(float(finfo(target).max), target)
        codes = (0, 1, 1 << finfo(target).nmant, top - 1, top)
        wide = (inner_code(2**power, target) + odd for power in (1, 12, 25, 60) for odd in (0, 1))
        sizes = [
            (decoded(code, target) + decoded(code + 1, target)) / 2 for code in (*codes, *wide)
        ]
    signed = [
        sign * (int(size) if is_whole(source) else size) for size in sizes for sign in (1, -1)
    ]
    codes = stored(signed, source).view(f"u{source.itemsize}")
    return np.concatenate(
        [edges(source), *(near.view(source) for near in (codes - 1, codes, codes + 1))]
    )


def test_every_opcode_has_a_case():
    covers(["cast-quant"], ["CAST", "QUANTIZE_SYM", "QUANTIZE_ASYM", "DEQUANTIZE", "QUANT_MX"])


@pytest.mark.parametrize(("chip", "table"), [("910b", OLDER), ("950", NEWER)])
def test_the_casts_of_each_chip(chip, table):
    for name, source in DTYPES.items():
        a = tile(source, [8])
        found = accepted(lambda target, a=a: execute("CAST", tile(target, [8]), a, chip=chip))
        assert found == set(table.get(name, "").split()), name


@pytest.mark.parametrize("pair", CHIP_OF_PAIR, ids="-".join)
def test_cast(pair):
    source, target = (DTYPES[name] for name in pair)
    a = hard_values(source, target)
    roundings = ["none", "rint", "round", "floor", "ceil", "trunc"]
    if pair in (("i32", "f16"), ("bf16", "e2m1")):
        roundings = roundings[:2]
    exact = to_integer if is_whole(target) else to_whole_float if source == target else to_float
    for rounding in roundings + ["odd"] * (pair == ("f32", "f16")):
        meant = rounding.replace("none", "trunc" if is_whole(target) else "rint")
        for saturate in (False, True):
            attrs = {"chip": CHIP_OF_PAIR[pair], "rounding": rounding, "saturate": saturate}
            [y] = execute("CAST", tile(target, a.shape), a, **attrs)
            one = functools.partial(exact, dtype=target, rounding=meant, saturate=saturate)
            assert_same(y, each(one, target, a))


@pytest.mark.parametrize(
    ("source", "target", "rounding", "message"),
    [
        ("f32", "i8", "none", "the 910b casts f32 to f32 or f16 or .*, and not to i8"),
        ("f32", "i32", "odd", "rounding must be one of"),
        ("i32", "f16", "floor", "one of none, rint, not 'floor'"),
    ],
)
def test_cast_refusals(source, target, rounding, message):
    with pytest.raises(FormatError, match=message):
        execute("CAST", tile(DTYPES[target], [8]), tile(DTYPES[source], [8]), rounding=rounding)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("keeps_axis", [False, True])
def test_quantization_by_given_factors(axis, keeps_axis):
    a = np.float32([[1, 3, -5], [127.75, -64.25, 0.25], [np.inf, -np.inf, -0.5]])
    scales, offsets = (np.expand_dims(np.float32(x), axis) for x in ([0.5, 2, 4], [128, 0.5, 3]))
    factors = [x if keeps_axis else x.ravel() for x in (scales, offsets)]

    [q] = execute("QUANTIZE_SYM", tile(np.int8, a.shape), a, factors[0], axis=axis)
    assert_same(q, each(lambda x, s: round(max(-128, min(127, x * s))), np.int8, a, scales))
    [u] = execute("QUANTIZE_ASYM", tile(np.uint8, a.shape), a, *factors, axis=axis)
    expected = each(lambda x, s, z: round(max(0, min(255, x * s + z))), u.dtype, a, scales, offsets)
    assert_same(u, expected)
    for whole in (q, q.astype(np.int16) * 256):
        [y] = execute("DEQUANTIZE", tile(a.dtype, a.shape), whole, *factors, axis=axis)
        assert_same(y, each(lambda x, s, z: (x - z) * s, a.dtype, whole, scales, offsets))


def mx_group(group, name, rounding):
    """The scale's code, and the elements."""
    largest, top_exponent = {"e4m3": (448, 8), "e2m1": (6, 2)}[name]
    if not all(map(math.isfinite, group)):
        return 255, [math.nan if name == "e4m3" else 0.0] * len(group)
    peak, exponents = max(map(abs, group), default=0), range(-127, 128)
    if rounding == "down":
        exponent = max((e for e in exponents if 2.0 ** (e + top_exponent) <= peak), default=-127)
    else:
        exponent = min(e for e in exponents if peak <= largest * 2.0**e)
    return exponent + 127, [to_float(x / 2.0**exponent, DTYPES[name], "rint", True) for x in group]


@pytest.mark.parametrize("rounding", ["down", "up"])
@pytest.mark.parametrize(("source", "name"), [("f32", "e4m3"), ("f16", "e4m3"), ("bf16", "e2m1")])
def test_quant_mx(source, name, rounding):
    limits = finfo(DTYPES[source])
    peaks = [0, 1, 6, 6.5, 448, -450, 511, limits.max, limits.smallest_subnormal, np.inf, np.nan]
    fractions = np.random.default_rng(0).uniform(-1, 1, 70)
    fractions[0] = 1
    a = stored(np.outer(np.float64(peaks), fractions), DTYPES[source])
    rows = a.astype(np.float64).tolist()
    groups = [[mx_group(xs[i : i + 32], name, rounding) for i in range(0, 128, 32)] for xs in rows]
    codes = np.uint8([[code for code, _ in line] for line in groups]).reshape(-1, 2, 2)
    elements = stored([[x for _, xs in line for x in xs] for line in groups], DTYPES[name])

    for axis, x, expected, expected_codes in (
        (-1, a, elements, codes),
        (-1, a, elements, codes.reshape(-1, 4)),
        (-2, a.T, elements.T, codes.transpose(1, 0, 2)),
    ):
        outputs = [tile(DTYPES[name], x.shape), tile(E8M0, expected_codes.shape)]
        q, scales = execute("QUANT_MX", outputs, x, chip="950", axis=axis, rounding=rounding)
        assert_same(scales.view(np.uint8), expected_codes)
        assert_same(q, expected)


@pytest.mark.parametrize(
    ("chip", "name", "pairs", "message"),
    [
        ("910b", "e4m3", 1, "the 910b lacks this opcode"),
        ("950", "e2m1", 1, "must be e4m3, not e2m1"),
        ("950", "e4m3", 2, r"the scales must have the shape \[1, 2\]"),
    ],
)
def test_quant_mx_refusals(chip, name, pairs, message):
    outputs = [tile(DTYPES[name], [64]), tile(E8M0, [pairs, 2])]
    with pytest.raises(FormatError, match=message):
        execute("QUANT_MX", outputs, tile(np.float32, [64]), chip=chip)
