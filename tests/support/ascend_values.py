"""Edge values for the Ascend vector unit, and arithmetic on them one Python number at a time."""

import contextlib
import math

import ml_dtypes
import numpy as np

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, DTYPES


def is_whole(dtype):
    return DTYPE_NAMES[np.dtype(dtype)][0] in "iu"


def stored(numbers, dtype):
    """An array of them, in which integers have wrapped."""
    numbers = np.array(numbers, object)
    if is_whole(dtype):
        limits = ml_dtypes.iinfo(dtype)
        numbers = (numbers - int(limits.min)) % 2**limits.bits + int(limits.min)
        return numbers.astype(np.uint64 if limits.min == 0 else np.int64).astype(dtype)
    with np.errstate(all="ignore"):
        return numbers.astype(np.float64).astype(dtype)


def edges(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if is_whole(dtype):
        limits = ml_dtypes.iinfo(dtype)
        ends = [int(limits.min), int(limits.min) + 1, int(limits.max), limits.bits - 1, limits.bits]
        return stored([0, 1, 2, 3, 12, 90, -1, -2, -7, *ends], dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [
        0.0,
        float(limits.smallest_subnormal),
        0.3,
        0.5,
        1,
        2.5,
        7,
        float(limits.max),
        math.inf,
    ]
    return stored([*sizes, *(-size for size in sizes), math.nan], dtype)


def all_pairs(dtype):
    return np.meshgrid(edges(dtype), edges(dtype), indexing="ij")


def each(function, dtype, *arrays):
    """Applies a function of Python numbers, and stores what it gives."""
    numbers = (np.asarray(a).astype(object if is_whole(a.dtype) else np.float64) for a in arrays)
    with np.errstate(all="ignore"):
        return stored(np.frompyfunc(function, len(arrays), 1)(*numbers), dtype)


def assert_same(actual, expected, zero_signs=True):
    assert actual.dtype == expected.dtype
    if is_whole(actual.dtype):
        np.testing.assert_array_equal(
            actual.astype(np.int64), expected.astype(np.int64), strict=True
        )
        return
    with np.errstate(invalid="ignore"):  # for a signalling NaN
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected, strict=True)
    if zero_signs:
        np.testing.assert_array_equal(
            np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
        )


def accepted(attempt):
    """The names of the types for which `attempt` is not refused."""
    names = set()
    for name, dtype in DTYPES.items():
        with contextlib.suppress(FormatError):
            attempt(dtype)
            names.add(name)
    return names
