"""The sorting opcodes, against Python's own sort and records packed by `struct`."""

import functools
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnkiln.errors import ExecutionError, FormatError
from support.ascend import covers, execute, tile

I32 = np.int32


def numbers(dtype, length):
    """Two rows with many ties, and the infinities."""
    choices = [*range(-6, 7), 0.5, np.inf, -np.inf]
    return np.random.default_rng(length).choice(choices, (2, length)).astype(dtype)


def ranked(rows, descending=True, start=0, run=None):
    """For each row its (value, index) pairs, with each run in order."""
    run, sign = run or len(rows[0]), -1 if descending else 1
    pairs = [[(float(x), i) for i, x in enumerate(row, start)] for row in rows]
    return [sorted(row, key=lambda p: ((p[1] - start) // run, sign * p[0])) for row in pairs]


def records(rows, dtype):
    form = "<fI" if dtype == np.float32 else "<exxI"
    packed = (b"".join(struct.pack(form, *pair) for pair in row) for row in rows)
    return np.stack([np.frombuffer(row, dtype) for row in packed])


def apart(rows, dtype):
    return np.array(rows)[..., 0].astype(dtype), np.array(rows)[..., 1].astype(I32)


def gives(expected, name, *inputs, **attrs):
    results = execute(name, [tile(x.dtype, x.shape) for x in expected], *inputs, **attrs)
    assert [x.tobytes() for x in results] == [x.tobytes() for x in expected]


def bitsort(dtype, descending):
    source = numbers(dtype, 40)
    padded = np.pad(source if descending else -source, [(0, 0), (0, 24)], constant_values=-np.inf)
    expected = records(ranked(padded, start=70000, run=32), dtype)
    gives([expected], "BITSORT", source, descending=descending, start_index=70000)


def topk_sort(dtype, _):
    source = numbers(dtype, 64)
    gives([records(ranked(source, start=192, run=32), dtype)], "TOPK_SORT", source, tile_number=3)


def merge(name, run, length, kept, dtype, _):
    source = numbers(dtype, length)
    runs = ranked(source, run=run)
    inputs, attrs = [runs], {"first_run" if name == "TWOTILEMRGSORT" else "run": run}
    if name == "TILEDMRGSORT":
        inputs, attrs = [[row[i : i + run] for row in runs] for i in range(0, length, run)], {}
    expected = records([row[:kept] for row in ranked(source)], dtype)
    gives([expected], name, *(records(each, dtype) for each in inputs), **attrs)


def extract(name, kept, dtype, descending):
    source = numbers(dtype, 12)
    attrs = {} if name == "TOPK_EXTRACT" else {"descending": descending}
    packed = records(ranked(source if attrs.get("descending", True) else -source), dtype)
    values, indices = apart(ranked(source, **attrs), dtype)
    gives([values[:, :kept]], name, packed, **attrs)
    gives([indices[:, :kept]], name, packed, indices=True, **attrs)


def sort(dtype, descending):
    source = numbers(dtype, 45)
    expected = apart(ranked(source, descending, 100), dtype)
    gives(expected, "SORT", source, descending=descending, start_index=100)


def radix_select(dtype, descending):
    source = numbers(dtype, 45)
    expected = [each[:, :7] for each in apart(ranked(source, descending), dtype)]
    gives(expected, "RADIX_SELECT", source, descending=descending)


def compare_swap(dtype, descending):
    a, b = np.split(numbers(dtype, 80), 2, axis=1)
    i, j = np.split(np.random.default_rng(0).permutation(160).astype(I32).reshape(2, 80), 2, axis=1)
    stays = (a > b if descending else a < b) | (a == b) & (i < j)
    expected = [np.where(stays, *pair) for pair in ((a, b), (i, j), (b, a), (j, i))]
    gives(expected, "COMPARE_SWAP", a, i, b, j, descending=descending)


def bitonic_merge(dtype, descending):
    source = np.random.default_rng(0).permutation(64).astype(dtype).reshape(2, 32)
    indices = np.tile(np.arange(32, dtype=I32), (2, 1))
    expected = apart(ranked(source, descending), dtype)
    gives(expected, "MERGE", source, indices, descending=descending, full_sort=True)
    bitonic = np.hstack([np.sort(source[:, :11]), np.sort(source[:, 11:])[:, ::-1]])
    expected = apart(ranked(bitonic, descending), dtype)
    gives(expected, "MERGE", bitonic, indices, descending=descending)


CASES = {
    "BITSORT": bitsort,
    "TOPK_SORT": topk_sort,
    "MRGSORT": functools.partial(merge, "MRGSORT", 32, 170, 9),
    "TOPK_MERGE": functools.partial(merge, "TOPK_MERGE", 8, 64, 64),
    "TILEDMRGSORT": functools.partial(merge, "TILEDMRGSORT", 10, 37, 20),
    "TWOTILEMRGSORT": functools.partial(merge, "TWOTILEMRGSORT", 20, 33, 33),
    "EXTRACT": functools.partial(extract, "EXTRACT", 5),
    "EXTRACT_SINGLE": functools.partial(extract, "EXTRACT_SINGLE", 12),
    "TOPK_EXTRACT": functools.partial(extract, "TOPK_EXTRACT", 3),
    "SORT": sort,
    "RADIX_SELECT": radix_select,
    "COMPARE_SWAP": compare_swap,
    "MERGE": bitonic_merge,
}


def test_every_opcode_has_a_case():
    covers({"sort-topk"}, CASES)


@pytest.mark.parametrize("descending", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype, descending):
    CASES[name](dtype, descending)


@pytest.mark.parametrize(("descending", "order"), [(True, [2, 3, 0, 1]), (False, [2, 1, 0, 3])])
def test_padding_comes_after_every_value(descending, order):
    source = np.array([1, -np.inf, np.nan, np.inf], np.float32)
    (packed,) = execute("BITSORT", tile(np.float32, [64]), source, descending=descending)
    assert_array_equal(execute("EXTRACT", tile(I32, [4]), packed, indices=True)[0], order)


def test_a_run_out_of_order_is_named():
    packed = records([[(3, 0), (1, 1), (4, 2), (5, 3)]], np.float32)
    with pytest.raises(ExecutionError, match="not sorted: record 3"):
        execute("MRGSORT", tile(np.float32, [1, 8]), packed, run=2)


@pytest.mark.parametrize(
    ("name", "kept", "source", "attrs", "message"),
    [
        ("BITSORT", 64, np.zeros(8, I32), {}, "must be f16 or f32"),
        ("BITSORT", 16, np.zeros(8, "f4"), {}, "must hold 32 records, not 8"),
        ("BITSORT", 64, np.zeros(8, "f4"), {"start_index": 2**31 - 8}, "31 bits"),
        ("MRGSORT", 2, np.zeros(7, "f4"), {}, "multiple of 8 bytes"),
        ("MRGSORT", 16, np.zeros(8, "f4"), {}, "4 records cannot fill"),
        ("MRGSORT", 8, np.zeros(8, "f4"), {"run": 0}, "run must be"),
        ("EXTRACT", 5, np.zeros(8, "f4"), {}, r"shape \[4\]"),
    ],
)
def test_bad_operands_are_refused(name, kept, source, attrs, message):
    with pytest.raises(FormatError, match=message):
        execute(name, tile(np.float32, [kept]), source, **attrs)
