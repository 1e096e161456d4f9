"""Transposes and broadcasts, and where each layout puts an element."""

import numpy as np
import pytest

from nnkiln.errors import FormatError
from support.ascend import covers
from support.ascend_programs import assert_same, perform, placed, sample, stored

CASES = {
    "TRANSPOSE_MOVEIN": ("GM", "UB", (3, 4, 5), {"axes": (0, 1)}, "abc->bac"),
    "TRANSPOSE_MOVEOUT": ("UB", "GM", (3, 4, 5), {"axes": (0, -1)}, "abc->cba"),
    "TRANSPOSE_VNCHWCONV": ("UB", "UB", (3, 4, 5), {}, "abc->acb"),
    "PERMUTE": ("GM", "UB", (2, 3, 4, 5), {"perm": (1, 2, 0, 3)}, "abcd->bcad"),
    "PERMUTE_ELEMENT": ("GM", "UB", (3, 4, 5), {"perm": (2, 0, 1)}, "abc->cab"),
    "EXPAND": ("UB", "UB", (1, 4, 1), {}, lambda x: np.tile(x, (3, 1, 11))),
    "BRCB": ("UB", "UB", (11, 1), {}, lambda x: np.hstack([x] * 8)),
    "COMPACT": ("UB", "UB", (11, 3), {}, lambda x: np.array([row[0] for row in x])),
}


def blocks(count, size):
    return -(-count // size)


def nz(shape, c0, m, k):
    return (k // c0) * blocks(shape[0], 16) * 16 * c0 + m * c0 + k % c0


def zz(shape, c0, m, k):
    physical = (blocks(shape[0], 16), blocks(shape[1], c0), 16, c0)
    return np.ravel_multi_index((m // 16, k // c0, m % 16, k % c0), physical)


def right_operand(shape, c0, k, n):
    physical = (blocks(shape[0], c0), blocks(shape[1], 16), 16, c0)
    return np.ravel_multi_index((k // c0, n // 16, n % 16, k % c0), physical)


def accumulator(shape, m, n):
    physical = (blocks(shape[1], 16), blocks(shape[0], 16), 16, 16)
    return np.ravel_multi_index((n // 16, m // 16, m % 16, n % 16), physical)


def features(shape, c0, n, c, *at):
    physical = (shape[0], *shape[2:-2], blocks(shape[1], c0), *shape[-2:], c0)
    return np.ravel_multi_index((n, *at[:-2], c // c0, *at[-2:], c % c0), physical)


def filters(shape, c0, o, i, *at):
    physical = (*shape[2:-2], blocks(shape[1], c0), *shape[-2:], blocks(shape[0], 16), 16, c0)
    return np.ravel_multi_index((*at[:-2], i // c0, *at[-2:], o // 16, o % 16, i % c0), physical)


def row_major(shape, _, *at):
    return np.ravel_multi_index(at, shape)


def padded_rows(shape, c0, row, column):
    return row * blocks(shape[1], c0) * c0 + column


PLACES = {
    "UB_COPY_IN": ("GM {}", "UB {}", (19, 41), padded_rows),
    "UB_COPY_ND2NZ": ("UB {}", "UB {} nz", (19, 41), nz),
    "L1_COPY_IN": ("GM {}", "L1 {} nz", (35, 41), nz),
    "L1_TO_L0A": ("L1 {} nz", "L0A {} zz", (35, 41), zz),
    "L1_TO_L0B": ("L1 {} nz", "L0B {} zn", (41, 35), right_operand),
    "NCHW2NC1HWC0": ("UB {}", "GM {} nc1hwc0", (2, 35, 2, 3), features),
    "NCDHW2NDC1HWC0": ("UB {}", "GM {} ndc1hwc0", (2, 35, 4, 2, 3), features),
    "NCHW2Fractal_Z": ("UB {}", "GM {} fractal_z", (18, 35, 2, 3), filters),
    "NCDHW2FRACTAL_Z_3D": ("UB {}", "GM {} fractal_z_3d", (18, 35, 2, 2, 3), filters),
    "NC1HWC02NCHW": ("UB {} nc1hwc0", "GM {}", (2, 35, 2, 3), row_major),
    "NDC1HWC02NCDHW": ("UB {} ndc1hwc0", "GM {}", (2, 35, 4, 2, 3), row_major),
}


def test_every_opcode_has_a_case():
    copies = {"UB_COPY_IN", "L1_COPY_IN", "L1_TO_L0A", "L1_TO_L0B"}
    covers({"layout"}, {*CASES, *PLACES} - copies)


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    source, target, shape, attrs, change = CASES[name]
    values = sample("f32", shape)
    expected = np.einsum(change, values) if isinstance(change, str) else change(values)
    operands = [placed(f"{target} f32", expected.shape)], placed(f"{source} f32", values)
    assert_same(*perform(name, *operands, **attrs), expected)


@pytest.mark.parametrize(("dtype", "c0"), [("i8", 32), ("f16", 16), ("f32", 8)])
@pytest.mark.parametrize("name", PLACES)
def test_where_the_bytes_go(name, dtype, c0):
    source, target, shape, offset = PLACES[name]
    values = sample(dtype, shape)
    raw = stored(name, [placed(target.format(dtype), shape)], placed(source.format(dtype), values))
    assert_same(raw[offset(shape, c0, *np.indices(shape))], values)


def test_the_newer_chips_keep_the_left_operand_in_nz():
    values = sample("f16", (35, 41))
    operands = [placed("L0A f16 nz", values.shape)], placed("L1 f16 nz", values)
    raw = stored("L1_TO_L0A", *operands, chip="950")
    assert_same(raw[nz(values.shape, 16, *np.indices(values.shape))], values)


def test_the_sums_are_in_fractals_of_16_by_16():
    values = sample("f32", (35, 41))
    operands = placed("L0A f32 zz", values), placed("L0B f32 zn", np.eye(41, dtype=np.float32))
    raw = stored("A_MUL_B", [placed("L0C f32 acc", values.shape)], *operands)
    assert_same(raw[accumulator(values.shape, *np.indices(values.shape))], values)


def test_missing_channels_are_zero():
    ones = np.ones((1, 3, 2, 2), np.float16)
    raw = stored("NCHW2NC1HWC0", [placed("GM f16 nc1hwc0", ones.shape)], placed("UB f16", ones))
    assert raw.tolist() == ([1] * 3 + [0] * 13) * 4


@pytest.mark.parametrize(
    ("name", "shape", "attrs", "message"),
    [
        ("PERMUTE", (3, 2), {"perm": (1, 1)}, "each axis once"),
        ("PERMUTE", (3, 2), {"perm": 1}, "must be 2 integers"),
        ("PERMUTE", (2, 3), {"perm": (1, 0)}, r"shape \[3, 2\]"),
        ("TRANSPOSE_MOVEIN", (3, 2), {"axes": (0, 2)}, "from -2 to 1"),
        ("EXPAND", (4, 3), {}, "does not expand"),
        ("BRCB", (6, 4), {}, r"shape \[6, 8\]"),
        ("COMPACT", (3,), {}, "2 rows cannot fill 3"),
    ],
)
def test_refusal(name, shape, attrs, message):
    with pytest.raises(FormatError, match=message):
        perform(name, [placed("UB f32", shape)], placed(f"{CASES[name][0]} f32", (2, 3)), **attrs)
