"""Products, and a convolution that is put together from its loads and its store."""

import numpy as np
import pytest

from nnkiln.errors import FormatError
from support.ascend import covers
from support.ascend_programs import assert_same, convolved, perform, placed, sample

PRODUCTS = ("A_MUL_B", "A_MULACC_B", "A_MUL_BT", "A_MULACC_BT")
CONVOLUTION = ("L1_COPY_IN_CONV", "LOAD3D_CONV", "LOAD2D_CONV", "L0C_COPY_OUT_CONV")


def test_every_opcode_has_a_case():
    covers({"matmul-conv"}, PRODUCTS + CONVOLUTION)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(name, dtype, has_bias):
    wide = "i32" if dtype == "i8" else "f32"
    a, b = sample(dtype, (19, 37)), sample(dtype, (37, 21))
    old, bias = sample(wide, (19, 21)), sample(wide, (1, 21))
    sums = placed(f"L0C {wide} acc", old)
    inputs = [placed(f"L0A {dtype} zz", a), placed(f"L0B {dtype} zn", b.T if "BT" in name else b)]
    expected = (a.astype(old.dtype)[:, :, None] * b.astype(old.dtype)).sum(1, old.dtype)
    if "ACC" in name:
        inputs, expected = [*inputs, sums], expected + old
    if has_bias:
        inputs, expected = [*inputs, placed(f"BT {wide}", bias)], expected + bias
    assert_same(*perform(name, [sums], *inputs), expected)


def test_integer_sums_wrap():
    sums, one = placed("L0C i32 acc", np.int32([[2**31 - 1]])), np.int8([[1]])
    operands = placed("L0A i8 zz", one), placed("L0B i8 zn", one)
    assert perform("A_MULACC_B", [sums], *operands, sums) == [-(2**31)]


@pytest.mark.parametrize(("left", "right"), [("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e2m1", "e2m1")])
def test_mx_scales_cover_32_elements_each(left, right):
    a, b = sample(left, (5, 96)), sample(right, (96, 18))
    a_scales, b_scales = sample("e8m0", (5, 2, 2)), sample("e8m0", (2, 18, 2))
    expected = np.zeros((5, 18))
    for k in range(96):
        pair, half = divmod(k // 32, 2)
        codes = a_scales.view(np.uint8)[:, pair, half], b_scales.view(np.uint8)[pair, :, half]
        scales = 2.0 ** (np.add.outer(*map(np.int32, codes)) - 254)
        expected += np.outer(np.float64(a[:, k]), np.float64(b[k])) * scales
    (found,) = perform(
        "A_MUL_B",
        [placed("L0C f32 acc", (5, 18))],
        placed(f"L0A {left} nz", a),
        placed(f"L0B {right} zn", b),
        placed("L0AMX e8m0 scale_a", a_scales),
        placed("L0BMX e8m0 scale_b", b_scales),
        chip="950",
    )
    assert_same(found, np.float32(expected))


@pytest.mark.parametrize("seed", range(9))
def test_convolution_in_steps(seed):
    random = np.random.default_rng(seed)
    dtype, wide, c0 = [("f16", "f32", 16), ("f32", "f32", 8), ("i8", "i32", 32)][seed % 3]
    taps, strides, dilations = map(tuple, random.integers(1, [[4], [3], [3]], (3, 2)).tolist())
    window = {"strides": strides, "dilations": dilations, "pad_value": seed - 4}
    window["padding"] = tuple(random.integers(0, 3, 4).tolist())
    image, weights = sample(dtype, (1, c0 + 3, 5, 6)), sample(dtype, (18, c0 + 3, *taps))
    expected = convolved(image, weights, **window)

    def loaded(values, layout):
        kind = f"L1 {dtype} {layout}"
        source = placed(f"GM {dtype}", values)
        return placed(kind, *perform("L1_COPY_IN_CONV", [placed(kind, values.shape)], source))

    pixels, depth = expected[0, 0].size, 2 * c0 * taps[0] * taps[1]
    left, right = f"L0A {dtype} zz", f"L0B {dtype} zn"
    features = loaded(image, "nc1hwc0")
    (a,) = perform("LOAD3D_CONV", [placed(left, (pixels, depth))], features, filter=taps, **window)
    (b,) = perform("LOAD2D_CONV", [placed(right, (depth, 18))], loaded(weights, "fractal_z"))
    sums = f"L0C {wide} acc"
    (c,) = perform("A_MUL_B", [placed(sums, (pixels, 18))], placed(left, a), placed(right, b))
    target = placed(f"GM {wide} nc1hwc0", expected.shape)
    assert_same(*perform("L0C_COPY_OUT_CONV", [target], placed(sums, c)), expected.astype(c.dtype))


def test_the_order_of_the_unfolded_columns():
    image, weights = sample("f32", (1, 16, 4, 5)), sample("f32", (20, 16, 2, 3))
    features, filters = placed("L1 f32 nc1hwc0", image), placed("L1 f32 fractal_z", weights)
    target = placed("L0A f32 zz", (7, 50))
    (a,) = perform("LOAD3D_CONV", [target], features, filter=(2, 3), start_m=2, start_k=24)
    (b,) = perform("LOAD2D_CONV", [placed("L0B f32 zn", (50, 4))], filters, start_k=24, start_n=16)
    for k, (block, y, x, lane) in enumerate(list(np.ndindex(2, 2, 3, 8))[24:74]):
        assert_same(a[:, k], image[0, 8 * block + lane, y : y + 3, x : x + 3].ravel()[2:])
        assert_same(b[k], weights[16:, 8 * block + lane, y, x])


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"filter": (0, 1)}, "filter must be 2 integers"),
        ({"filter": (5, 5)}, "outside the 0"),
        ({"start_m": 1}, "outside the 16"),
        ({"filter": (1, 2), "padding": (0, 0, 0, 1), "start_k": 8}, "32-byte block"),
        ({"pad_value": 0.5}, "pad_value must be an i8"),
        ({"pad_value": float("nan")}, "pad_value must be an i8"),
    ],
)
def test_refused_windows(attrs, message):
    operands = [placed("L0A i8 zz", (16, 32))], placed("L1 i8 nc1hwc0", (1, 32, 4, 4))
    with pytest.raises(FormatError, match=message):
        perform("LOAD3D_CONV", *operands, **{"filter": (1, 1), **attrs})


@pytest.mark.parametrize(
    ("chip", "kinds", "message"),
    [
        ("kirin9030", ["L0A f32 nz", "L0B f32 zn"], "must be f16 or i8, not f32"),
        ("910b", ["L0A e4m3 zz", "L0B e4m3 zn"], "not e4m3"),
        ("910b", ["L0A f16 zz", "L0B bf16 zn"], "must be f16, not bf16"),
        ("910b", ["L0A i8 zz", "L0B i8 zn"], "must be i32, not f32"),
        ("910b", ["L0A f16 zz", "L0B f16 zn", "L0C f32 acc"], "in place"),
        ("950", ["L0A e4m3 nz", "L0B e4m3 zn", "L0AMX e8m0"], "or neither"),
    ],
)
def test_refused_products(chip, kinds, message):
    name = "A_MULACC_B" if "L0C" in kinds[-1] else "A_MUL_B"
    inputs = [placed(kind, (16, 16)) for kind in kinds]
    with pytest.raises(FormatError, match=message):
        perform(name, [placed("L0C f32 acc", (16, 16))], *inputs, chip=chip)
