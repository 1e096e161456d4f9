"""The opcodes that fill tiles, against loops, and Philox against its published answers."""

import numpy as np
import pytest

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.tiles import DTYPES
from support.ascend import covers, execute, tile
from support.ascend_values import assert_same, edges, is_whole, stored

ONES = 2**64 - 1
OF_PI = (0x299F31D0_A4093822, (0x85A308D3_243F6A88, 0x03707344_13198A2E))
# The known answers of D. E. Shaw Research's Random123: rounds, key, counter and four words.
PHILOX = [
    (10, 0, (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    (10, ONES, (ONES, ONES), (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (10, *OF_PI, (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)),
    (7, *OF_PI, (0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A)),
]


def test_every_opcode_has_a_case():
    covers(["fill-generate"], ["VEC_DUP", "PAD", "FILLPAD", "RANGE", "ONEHOT", "TRIUL", "UNIFORM"])


@pytest.mark.parametrize("key", ["bool", "f16", "bf16", "f32", "i8", "u16", "i32", "i64", "u64"])
def test_vec_dup(key):
    dtype = DTYPES[key]
    for value in edges(dtype):
        scalar = int(value) if is_whole(dtype) else float(value)
        [y] = execute("VEC_DUP", tile(dtype, [2, 3]), chip="950", scalar=scalar)
        assert_same(y, np.array([[value] * 3] * 2))


@pytest.mark.parametrize("name", ["PAD", "FILLPAD"])
@pytest.mark.parametrize(("dtype", "scalar"), [(np.float16, -np.inf), (np.int8, -128)])
def test_padding(name, dtype, scalar):
    a = np.arange(12).reshape(2, 2, 3).astype(dtype)
    [y] = execute(name, tile(dtype, [2, 3, 40]), a, scalar=scalar)
    assert_same(y, np.pad(a, [(0, 0), (0, 1), (0, 37)], constant_values=scalar))


@pytest.mark.parametrize(
    ("key", "start", "step"),
    [("f32", 1.5, -0.25), ("f16", 2040, 1), ("i32", 2**31 - 9, 3), ("i16", 5, -30000)],
)
def test_range(key, start, step):
    [y] = execute("RANGE", tile(DTYPES[key], [2, 10]), start=start, step=step)
    assert_same(y.ravel(), stored([start + i * step for i in range(20)], y.dtype))


def test_onehot():
    a = np.int8([[0, 2, -1], [127, -128, 1]])
    expected = [[[int(x == index) for index in range(200)] for x in row] for row in a.tolist()]
    assert_same(*execute("ONEHOT", tile(np.int64, [2, 3, 200]), a), np.int64(expected))


@pytest.mark.parametrize("diagonal", [-9, -1, 0, 2, 9])
@pytest.mark.parametrize(("upper", "expected"), [(True, np.triu), (False, np.tril)])
def test_triangles(diagonal, upper, expected):
    a = np.resize(edges(np.float32), (2, 4, 5))
    [y] = execute("TRIUL", tile(a.dtype, a.shape), a, upper=upper, diagonal=diagonal)
    assert_same(y, expected(a, diagonal))


@pytest.mark.parametrize(("rounds", "key", "counter", "words"), PHILOX)
@pytest.mark.parametrize(
    ("name", "one", "mask"),
    [("f32", 0x3F800000, 0x7FFFFF), ("f16", 0x3C00, 0x3FF), ("bf16", 0x3F80, 0x7F)],
)
def test_uniform(rounds, key, counter, words, name, one, mask):
    dtype = DTYPES[name]
    from_one = np.array([one | word & mask for word in words], f"u{dtype.itemsize}").view(dtype)
    expected = stored(from_one.astype(np.float64) - 1, dtype)
    # Starting some blocks early shows the counter going up, through all of its words for 0.
    for blocks in (0, 3):
        high, low = divmod((counter[0] + (counter[1] << 64) - blocks) % 2**128, 2**64)
        attrs = {"key": key, "counter": (low, high), "rounds": rounds}
        [y] = execute("UNIFORM", tile(dtype, [3, 7]), chip="950", **attrs)
        assert_same(y.ravel()[4 * blocks :][:4], expected)


F32 = tile(np.float32, [8])


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "message"),
    [
        ("UNIFORM", [F32], {}, "the 910b lacks this opcode"),
        ("UNIFORM", [F32], {"chip": "950", "rounds": 8}, "7 or 10"),
        ("UNIFORM", [F32], {"chip": "950", "counter": (1,)}, "counter must list"),
        ("UNIFORM", [F32], {"chip": "950", "key": -1}, "must be an integer from 0"),
        ("VEC_DUP", [tile(bool, [8])], {"scalar": 2}, "from 0 to 1"),
        ("RANGE", [tile(np.int32, [8])], {"step": 0.5}, "step must be an integer"),
        ("PAD", [F32, tile(np.float32, [9])], {}, "cannot become"),
        ("TRIUL", [F32, F32], {}, "needs rows and columns"),
        ("ONEHOT", [tile(np.int32, [8])] * 2, {}, r"must have the shape \[8, 8\]"),
    ],
)
def test_refusals(name, operands, attrs, message):
    with pytest.raises(FormatError, match=message):
        execute(name, *operands, **attrs)
