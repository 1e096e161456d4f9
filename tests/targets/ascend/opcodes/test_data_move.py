"""Copies and the fixpipe."""

from fractions import Fraction

import numpy as np
import pytest

from nnkiln.errors import FormatError
from nnkiln.targets.ascend.tiles import DTYPES
from support.ascend import covers
from support.ascend_programs import assert_same, perform, placed, sample

# The source and the target, the shape, and what becomes of the values if they do not stay.
COPIES = {
    "UB_COPY_IN": ("GM f32", "UB f32", (2, 3, 5)),
    "UB_COPY_OUT": ("UB i8", "GM i8", (3, 37)),
    "COPY_UB_TO_UB": ("UB f16", "UB f16", (3, 21)),
    "COPY_IN": ("GM f16", "L1 f16 nz", (19, 21)),
    "COPY_OUT": ("L1 f16 nz", "GM f16", (19, 21)),
    "VLD": ("UB f32", "VECTOR_REG f32", (64,)),
    "VST": ("VECTOR_REG f16", "UB f16", (100,)),
    "RESHAPE_COPY_IN": ("GM f32", "UB f32", (6, 5), lambda x: x.reshape(3, 10)),
    "RESHAPE_COPY_OUT": ("UB f32", "GM f32", (6, 5), np.ravel),
    "UB_COPY_L1": ("UB f16 nz", "L1 f16 nz", (19, 21)),
    "UB_COPY_L1_ND": ("UB f16", "L1 f16 nz", (19, 21)),
    "L1_COPY_UB": ("L1 f32 nz", "UB f32", (19, 21)),
    "L1_COPY_IN": ("GM i8", "L1 i8 nz", (19, 41)),
    "L1_RESHAPE_COPY_IN": ("GM f16", "L1 f16 nz", (2, 9, 21), lambda x: x.reshape(18, 21)),
    "L1_COPY_IN_FRACTAL_Z": ("GM f16", "L1 f16 fractal_z", (18, 19, 2, 3)),
    "L1_COPY_IN_DMA": ("GM f16 nz", "L1 f16 nz", (19, 21)),
    "L1_COPY_IN_A_SCALE": ("GM e8m0", "L1 e8m0 scale_a", (19, 3, 2)),
    "L1_COPY_IN_B_SCALE": ("GM e8m0", "L1 e8m0 scale_b", (3, 19, 2)),
    "L1_COPY_OUT": ("L1 bf16 nz", "GM bf16", (19, 21)),
    "L1_COPY_OUT_DMA": ("L1 f16 nc1hwc0", "GM f16 nc1hwc0", (1, 19, 2, 3)),
    "L1_TO_L1": ("L1 f16 nz", "L1 f16 nz", (19, 21)),
    "L1_TO_L0A": ("L1 f16 nz", "L0A f16 zz", (19, 21)),
    "L1_TO_L0B": ("L1 e2m1 nz", "L0B e2m1 zn", (70, 66)),
    "L1_TO_L0_AT": ("L1 f32 nz", "L0A f32 zz", (19, 21), np.transpose),
    "L1_TO_L0_BT": ("L1 i8 nz", "L0B i8 zn", (19, 41), np.transpose),
    "L1_TO_L0A_SCALE": ("L1 e8m0 scale_a", "L0AMX e8m0 scale_a", (19, 3, 2)),
    "L1_TO_L0B_SCALE": ("L1 e8m0 scale_b", "L0BMX e8m0 scale_b", (3, 19, 2)),
    "L1_TO_BT": ("L1 f16", "BT f32", (1, 21), np.float32),
    "L1_TO_FIX": ("L1 u64", "FIX u64", (1, 21)),
    "L1_TO_FIX_QUANT_PRE": ("L1 u64", "FIX_QUANT_PRE u64", (1, 21)),
    "L1_TO_FIX_RELU_PRE": ("L1 f32", "FIX_RELU_PRE f32", (21,)),
    "L1_TO_FIX_RELU_POST": ("L1 f32", "FIX_RELU_POST f32", (21,)),
    "L1_TO_FIX_QUANT_POST": ("L1 u64", "FIX_QUANT_POST u64", (21,)),
    "L1_TO_FIX_ELT_ANTIQ": ("L1 f16", "FIX_ELT_ANTIQ f16", (21,)),
    "L1_TO_FIX_MTE2_ANTIQ": ("L1 f16", "FIX_MTE2_ANTIQ f16", (21,)),
    "L0C_COPY_OUT": ("L0C f32 acc", "GM f16", (19, 21), np.float16),
    "L0C_RESHAPE_COPY_OUT": ("L0C i32 acc", "GM i32", (18, 21), lambda x: x.reshape(2, 9, 21)),
    "L0C_TO_L1": ("L0C f32 acc", "L1 bf16 nz", (19, 21), lambda x: x.astype(DTYPES["bf16"])),
    "L0C_COPY_UB": ("L0C f32 acc", "UB f32", (19, 21)),
}
NEWER = {"VLD", "VST", "UB_COPY_L1", "UB_COPY_L1_ND", "L1_COPY_UB", "L0C_COPY_UB"}
NEWER |= {"L1_TO_L0A_SCALE", "L1_TO_L0B_SCALE"}


def test_every_opcode_has_a_case():
    covers({"data-move"}, [*COPIES, "L1_LOOP_ENHANCE", "L0C_COPY_UB_DUAL_DST"])


def copy(name, chip):
    source, target, shape, *change = COPIES[name]
    values = sample(source.split()[1], shape)
    expected = change[0](values) if change else values
    (found,) = perform(name, [placed(target, expected.shape)], placed(source, values), chip=chip)
    return found, expected


@pytest.mark.parametrize("name", COPIES)
def test_copy(name):
    assert_same(*copy(name, "950" if name in NEWER else "910b"))


@pytest.mark.parametrize("name", sorted(NEWER))
def test_the_older_chip_lacks_the_path(name):
    with pytest.raises(FormatError, match="910b has no"):
        copy(name, "910b")


def test_a_load_repeats_and_skips_by_its_strides():
    stored = sample("f32", (40,))
    source = placed("GM f32", stored, view=((3, 2, 5), (0, 1, 7)))
    (found,) = perform("UB_COPY_IN", [placed("UB f32", (3, 2, 5))], source)
    assert_same(found, np.float32([[stored[0:35:7], stored[1:36:7]]] * 3))


@pytest.mark.parametrize(
    ("atomic", "combine"), [("add", np.add), ("max", np.maximum), ("min", np.minimum)]
)
@pytest.mark.parametrize(
    ("name", "source"),
    [("UB_COPY_OUT", "UB f32"), ("L0C_COPY_OUT", "L0C f32 acc"), ("COPY_OUT", "UB f32")],
)
def test_atomic_store(name, source, atomic, combine):
    old, new = sample("f32", (2, 5, 19))
    (found,) = perform(name, [placed("GM f32", old)], placed(source, new), atomic=atomic)
    assert_same(found, combine(old, new))


def test_depth_to_space_in_l1():
    values = sample("f16", (1, 12, 2, 5))
    target = placed("L1 f16 nc1hwc0", (1, 3, 4, 10))
    (found,) = perform("L1_LOOP_ENHANCE", [target], placed("L1 f16 nc1hwc0", values))
    for c, y, x in np.ndindex(3, 4, 10):
        assert found[0, c, y, x] == values[0, (y % 2 * 2 + x % 2) * 3 + c, y // 2, x // 2]


@pytest.mark.parametrize("axis", [0, 1])
def test_each_vector_core_gets_its_part(axis):
    sums = sample("f32", (32, 48))
    halves = np.split(np.maximum(sums, 0), 2, axis)
    targets = [placed("UB f32", half.shape, core=core) for core, half in enumerate(halves)]
    source = placed("L0C f32 acc", sums)
    found = perform("L0C_COPY_UB_DUAL_DST", targets, source, chip="950", axis=axis, relu=True)
    assert_same(np.stack(found), np.stack(halves))


def test_a_scale_keeps_ten_bits_of_its_mantissa():
    ones = placed("L0C f32 acc", np.ones((1, 1), np.float32))
    for scale, kept in ((1 + 2**-10, 1 + 2**-10), (1 + 2**-11 + 2**-12, 1), (-1 / 3, -1365 / 4096)):
        assert perform("L0C_COPY_OUT", [placed("GM f32", (1, 1))], ones, scale=scale) == [kept]


@pytest.mark.parametrize(
    ("target", "low", "high"), [("i8", -128, 127), ("u8", 0, 255), ("i4", -8, 7)]
)
def test_scales_for_each_column_round_to_even_and_saturate(target, low, high):
    sums = np.int32(np.arange(-40, 40)[:, None] * [1, 7, 50, 2**24 + 1])
    scales = [Fraction(1, 2), Fraction(1229, 4096), Fraction(-3, 16), Fraction(1, 2**25)]
    # The bits below the ten that count, and the upper half, are all set.
    words = np.float32(scales).view(np.uint32).astype(np.uint64) | np.uint64(0xFFFFFFFF00001FFF)
    operands = placed("L0C i32 acc", sums), placed("FIX_QUANT_PRE u64", words)
    (found,) = perform("COPY_OUT", [placed(f"GM {target}", sums.shape)], *operands)
    for (row, column), total in np.ndenumerate(sums):
        assert int(found[row, column]) == min(max(round(int(total) * scales[column]), low), high)


def test_the_three_kinds_of_relu():
    sums, slopes = sample("f32", (5, 19)), sample("f32", (1, 19))
    operands = [placed("GM f32", sums.shape)], placed("L0C f32 acc", sums)
    for more, attrs, negative in (
        ((), {}, 0),
        ((), {"slope": 0.25}, sums / 4),
        ((placed("FIX_RELU_PRE f32", slopes),), {}, sums * slopes),
    ):
        (found,) = perform("L0C_COPY_OUT", *operands, *more, relu=True, **attrs)
        assert_same(found, np.where(sums > 0, sums, negative))


@pytest.mark.parametrize(
    ("name", "target", "source", "attrs", "message"),
    [
        ("UB_COPY_IN", "UB f16", "GM f32", {}, "must be f32, not f16"),
        ("UB_COPY_OUT", "GM f32", "UB f32", {"atomic": "xor"}, "atomic must be one of"),
        ("UB_COPY_OUT", "GM u64", "UB u64", {"atomic": "add"}, "not u64"),
        ("L1_TO_L0A", "L0A f16 nz", "L1 f16 nz", {}, "layout zz, not nz"),
        ("L1_TO_L0_BT", "L0B f16 zn", "L1 f16 nz", {}, r"shape \[32, 16\]"),
        ("L1_COPY_IN_DMA", "L1 f16 nz", "GM f16", {}, "layout nd, not nz"),
        ("L1_TO_BT", "BT i8", "L1 i8", {}, "must be one row"),
        ("L0C_COPY_OUT", "GM f32", "L0C i32 acc", {}, "not f32"),
        ("L0C_COPY_OUT", "GM i32", "L0C i32 acc", {"scale": 2.0}, "cannot be scaled"),
        ("L0C_COPY_OUT", "GM f32", "L0C f32 acc", {"slope": 0.5}, "needs relu"),
        ("L0C_COPY_OUT", "GM f32", "L0C f32 acc", {"scale": float("nan")}, "finite"),
        ("COPY_OUT", "GM f32", "UB f32", {"relu": True}, "from UB takes no relu"),
    ],
)
def test_refusal(name, target, source, attrs, message):
    with pytest.raises(FormatError, match=message):
        perform(name, [placed(target, (16, 32))], placed(source, (16, 32)), **attrs)
