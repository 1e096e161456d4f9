"""Reductions, scans and pooling, against loops of exact arithmetic."""

import itertools
import math
import operator

import numpy as np
import pytest

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.tiles import DTYPES
from support.ascend import covers, execute, tile
from support.ascend_values import all_pairs, assert_same, each, is_whole, stored


def extreme(choose):
    return lambda a, b: math.nan if math.isnan(a) or math.isnan(b) else choose(a, b)


JOINS = {"SUM": operator.add, "PROD": operator.mul, "MAX": extreme(max), "MIN": extreme(min)}
SEARCHES = {"MAX": max, "MIN": min}
SPREAD = {"ROWEXPMAX": "MAX", "ROWEXPSUM": "SUM", "ROWMAX": "MAX", "ROWSUM": "SUM"}
COMMON = ["f16", "f32", "i16", "i32"]


def sample(dtype):
    """Integers overflow. Floats are small and whole, with ties, or are not finite."""
    random = np.random.default_rng(0)
    if is_whole(dtype):
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 4, 9), dtype)
    a = random.integers(-3, 4, (3, 4, 9)).astype(dtype)
    a[0, 1, 2], a[1, 2, 3], a[2, 2, 3], a[2, 3, 5] = np.nan, np.inf, -np.inf, np.nan
    return a


def along(function, a, axis):
    """Applies a function from a list of numbers to another."""
    lines = np.moveaxis(a, axis, -1)
    results = [function(line.tolist()) for line in lines.reshape(-1, a.shape[axis])]
    return np.moveaxis(np.array(results, object).reshape(*lines.shape[:-1], -1), -1, axis)


def running(key, a, axis):
    return stored(along(lambda xs: list(itertools.accumulate(xs, JOINS[key])), a, axis), a.dtype)


def first_extreme(key, xs):
    gaps = [i for i, x in enumerate(xs) if math.isnan(x)]
    return gaps[0] if gaps else xs.index(SEARCHES[key](xs))


def test_every_opcode_has_a_case():
    folds = (form.format(key) for key in JOINS for form in ("ROW{}_SINGLE", "ROW{}LINE", "PAIR{}"))
    forms = ("ROWARG{}WITHVALUE_SINGLE", "ROWARG{}WITHVALUE_LINE", "PAIRARG{}")
    searches = (form.format(key) for key in SEARCHES for form in forms)
    covers(["reduce-scan"], [*folds, *searches, *SPREAD, "CUM_SUM", "CUM_PROD", "MAX_POOL"])


@pytest.mark.parametrize("key", JOINS)
@pytest.mark.parametrize("type_name", COMMON)
def test_reductions(key, type_name):
    a = sample(DTYPES[type_name])
    for axis in (0, 1, -2, -1):
        name, attrs = (f"ROW{key}_SINGLE", {}) if axis == -1 else (f"ROW{key}LINE", {"axis": axis})
        expected = running(key, a, axis).take([-1], axis)
        [y] = execute(name, tile(a.dtype, expected.shape), a, **attrs)
        assert_same(y, expected, zero_signs=False)
    a, b = all_pairs(a.dtype)
    [y] = execute(f"PAIR{key}", tile(a.dtype, a.shape), a, b)
    assert_same(y, each(JOINS[key], a.dtype, a, b), zero_signs=False)


def test_a_pair_keeps_what_a_smaller_part_does_not_reach():
    a, b = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[10], [20]])
    assert execute("PAIRSUM", tile(a.dtype, a.shape), a, b)[0].tolist() == [[11, 2, 3], [24, 5, 6]]
    with pytest.raises(FormatError, match="b must fit"):
        execute("PAIRSUM", tile(a.dtype, b.shape), b, a)


def test_a_sum_is_rounded_once():
    assert execute("ROWSUMLINE", tile(np.float16, [1, 1]), np.ones((3000, 1), np.float16)) == [3000]


@pytest.mark.parametrize("name", SPREAD)
def test_a_result_across_the_row(name):
    a = sample(np.float32)
    for width in (9,) if "EXP" in name else (1, 9):
        expected = running(SPREAD[name], a, -1)[..., [-1] * width]
        assert_same(*execute(name, tile(a.dtype, expected.shape), a), expected)


@pytest.mark.parametrize("key", SEARCHES)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_searches(key, dtype):
    a = sample(dtype)
    for axis, form, attrs in ((-1, "SINGLE", {}), (-2, "LINE", {}), (0, "LINE", {"axis": 0})):
        expected = stored(along(lambda xs: [first_extreme(key, xs)], a, axis), np.int32)
        outputs = [tile(dtype, expected.shape), tile(np.int32, expected.shape)]
        values, indices = execute(f"ROWARG{key}WITHVALUE_{form}", outputs, a, **attrs)
        assert_same(indices, expected)
        assert_same(values, running(key, a, axis).take([-1], axis))
    a, b = all_pairs(dtype)
    i, j = (np.full(a.shape, index, np.uint32) for index in (5, 6))
    outputs = [tile(dtype, a.shape), tile(i.dtype, a.shape)]
    values, indices = execute(f"PAIRARG{key}", outputs, a, i, b, j)
    assert_same(indices, each(lambda *xs: 5 + first_extreme(key, xs), i.dtype, a, b))
    assert_same(values, each(JOINS[key], dtype, a, b))


@pytest.mark.parametrize(
    ("key", "type_name"), [*(("SUM", name) for name in COMMON), ("PROD", "f16"), ("PROD", "f32")]
)
def test_scans(key, type_name):
    a = sample(DTYPES[type_name])
    for axis in (0, 1, -1):
        [y] = execute(f"CUM_{key}", tile(a.dtype, a.shape), a, axis=axis)
        assert_same(y, running(key, a, axis))


def test_max_pool():
    a = sample(np.float32)
    expected = np.empty((3, 3, 3), a.dtype)
    for n, y, x in np.ndindex(expected.shape):
        expected[n, y, x] = a[n, y : y + 2, 3 * x : 3 * x + 2].max()
    [y] = execute("MAX_POOL", tile(a.dtype, (3, 3, 3)), a, window=(1, 2, 2), strides=(1, 1, 3))
    assert_same(y, expected)


@pytest.mark.parametrize(
    ("name", "attrs", "message"),
    [
        ("ROWSUM_SINGLE", {}, r"the result must have the shape \[2, 1\]"),
        ("ROWSUMLINE", {"axis": 1}, "axis cannot be the last"),
        ("CUM_SUM", {"axis": -3}, "axis must be"),
        ("MAX_POOL", {"window": 2, "strides": (1, 1)}, "must each list 2 sizes"),
        ("MAX_POOL", {"window": (3, 1), "strides": (1, 1)}, "from 1 to 2"),
        ("MAX_POOL", {"window": (1, 1), "strides": (1, 0)}, "a stride must be"),
    ],
)
def test_refusals(name, attrs, message):
    with pytest.raises(FormatError, match=message):
        execute(name, *[tile(np.float32, [2, 8])] * 2, **attrs)
