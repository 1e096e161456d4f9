"""Comparisons, logic and selection, against Python's on edge values."""

import operator

import numpy as np
import pytest

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.tiles import DTYPES
from support.ascend import covers, execute, tile
from support.ascend_values import all_pairs, assert_same, each, edges, stored

BOOL = np.dtype(bool)
LOGIC = {"LOGICALNOT": (1, lambda a: a == 0), "LOGICALAND": (2, lambda a, b: a != 0 and b != 0)}
WHERE = {
    "WHERE_TT": ("a", "b"),
    "WHERE_TS": ("a", "scalar"),
    "WHERE_ST": ("scalar", "b"),
    "WHERE_SS": ("scalar", "otherwise"),
}


def packed(mask):
    def byte(bits):
        return sum(int(bit) << place for place, bit in enumerate(bits))

    return np.uint8([[byte(row[i : i + 8]) for i in range(0, len(row), 8)] for row in mask])


def test_every_opcode_has_a_case():
    covers(["compare-select"], ["CMP", "CMPS", *LOGIC, *WHERE])


@pytest.mark.parametrize("relation", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("key", ["f16", "bf16", "f32", "i8", "i32", "u32"])
def test_comparisons(relation, key):
    a, b = all_pairs(DTYPES[key])
    holds, attrs = getattr(operator, relation), {"chip": "950", "relation": relation}
    for form in (np.asarray, packed):
        expected = form(each(holds, BOOL, a, b))
        assert_same(*execute("CMP", tile(expected.dtype, expected.shape), a, b, **attrs), expected)
        expected = form(each(lambda x: holds(x, 1), BOOL, b))
        [y] = execute("CMPS", tile(expected.dtype, expected.shape), b, scalar=1, **attrs)
        assert_same(y, expected)


@pytest.mark.parametrize("name", LOGIC)
@pytest.mark.parametrize("key", ["bool", "f16", "f32", "i8", "i32"])
def test_logic(name, key):
    count, function = LOGIC[name]
    inputs = all_pairs(DTYPES[key])[:count]
    assert_same(*execute(name, tile(BOOL, inputs[0].shape), *inputs), each(function, BOOL, *inputs))


@pytest.mark.parametrize("name", WHERE)
@pytest.mark.parametrize("key", ["f16", "bf16", "f32", "i32"])
def test_where(name, key):
    dtype, sides = DTYPES[key], WHERE[name]
    a, b = all_pairs(dtype)
    mask = np.random.default_rng(0).random(a.shape) < 0.5
    numbers = {"scalar": 2**31 - 1, "otherwise": -3}
    values = {"a": a, "b": b} | {side: stored([x], dtype) for side, x in numbers.items()}
    expected = each(lambda m, x, y: x if m else y, dtype, mask, *(values[side] for side in sides))
    tiles = [values[side] for side in sides if side not in numbers]
    attrs = {side: numbers[side] for side in sides if side in numbers}
    for form in (mask, packed(mask)):
        assert_same(*execute(name, tile(dtype, a.shape), form, *tiles, **attrs), expected)


def test_the_older_chips_only_test_integers_for_equality():
    a = edges(DTYPES["i32"])
    [y] = execute("CMPS", tile(BOOL, a.shape), a, relation="eq", scalar=2**31 - 1)
    assert a[y].tolist() == [2**31 - 1]
    with pytest.raises(FormatError, match="only with the relation eq"):
        execute("CMP", tile(BOOL, a.shape), a, a, relation="lt")


def test_refusals():
    a = tile(np.float32, [2, 9])
    with pytest.raises(FormatError, match="relation must be one of"):
        execute("CMP", tile(BOOL, a.shape), a, a, relation="near")
    with pytest.raises(FormatError, match=r"the mask must have the shape \[2, 2\]"):
        execute("WHERE_TT", a, tile(np.uint8, a.shape), a, a)
