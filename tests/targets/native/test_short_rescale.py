"""`rescale` on microcontrollers, tried at both sides of every step and not only by its proof."""

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, limits
from nnkiln.targets.native.code.llvm_text import print_module
from nnkiln.targets.native.code.machine import assembly
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.firmware.image import device_image
from nnkiln.targets.native.integer_lines import integer_line
from support.native import assert_matches_reference

CORES = ["cortex-m0plus", "cortex-m4", "cortex-m55"]
every_core = pytest.mark.parametrize("cpu", [DEVICES[name].emulated() for name in CORES], ids=CORES)
FLOATS = {"float32_even": FLOAT32, "float64_away": FLOAT64}
every_rounding = pytest.mark.parametrize("rounding", ["double", "single", *FLOATS])


def rescaled(b, x, scales, rounding, dtype, zero):
    if rounding in FLOATS:
        operands = constant(scales, FLOATS[rounding]), constant(np.zeros_like(scales), INT8)
    else:
        fraction, exponent = np.frexp(scales)
        operands = constant(np.floor(fraction * 2**31), INT32), constant(31 - exponent, INT8)
    return b.op("rescale", x, *operands, dtype=dtype, rounding=rounding, output_zp=zero)


def near_steps(scales):
    steps = (np.arange(-257, 257)[:, None, None] + 0.5) / np.maximum(scales, 2.0**-40)
    near = (steps + np.arange(-2, 3)[:, None]).reshape(-1, len(scales))
    ends = np.tile(np.array([*limits(INT32), 0, -1])[:, None], len(scales))
    return np.concatenate([near, ends]).clip(*limits(INT32)).astype(INT32)


def some_zero(rng, dtype):
    low, high = limits(dtype)
    return int(rng.choice([low, low, rng.integers(low, high), high]))


@every_core
@every_rounding
def test_bounded_inputs_at_both_sides_of_every_step(cpu, rounding):
    rng, b = np.random.default_rng(list(f"{cpu.name} {rounding}".encode())), Builder()
    arrays, results, lines = [], [], []
    for turn, exponents in enumerate(
        [(-9, -8), (-10, -7), (-18, -2), (-4, 3), (-30, -12), (-7, -6)]
    ):
        dtype, reach = (INT8, UINT8)[turn % 2], 2 ** int(rng.integers(12, 24))
        scales = 2.0 ** rng.uniform(*exponents, 4)
        scales[0] = rng.choice([scales[0], 0, 2.0 ** exponents[1], 1 / 96])
        arrays.append(near_steps(scales))
        x = b.op("clamp", b.input(INT32, arrays[-1].shape), low=-reach, high=reach)
        zero = some_zero(rng, dtype) if turn % 3 else limits(dtype)[0]
        results.append(rescaled(b, x, scales, rounding, dtype, zero))
        lines.append(integer_line(b.producer(results[-1]), np.array(-reach), np.array(reach)))
    assert any(lines)
    assert_matches_reference(b.graph(*results), cpu, arrays)


@every_core
@every_rounding
def test_any_input_in_the_forms_that_need_no_proof(cpu, rounding):
    rng, b = np.random.default_rng(list(f"{rounding} {cpu.name}".encode())), Builder()
    # Small denominators make ties, and products that only their own rounding makes ties.
    fractions = 1 / np.array([4, 6, 10, 14, 98, 3 << 18, 7 << 20, 1 << 24])
    random = np.append(2.0 ** rng.uniform(-30, -1, 7), 0)
    cases = [
        (fractions, INT8),
        (random, UINT8),
        (random, INT16),
        (2.0 ** rng.uniform(-2, 20, 4), INT16),
    ]
    arrays = [near_steps(scales) for scales, _ in cases]
    results = [
        rescaled(b, b.input(INT32, x.shape), scales, rounding, dtype, zero)
        for x, (scales, dtype) in zip(arrays, cases, strict=True)
        for zero in [3 if dtype == INT8 else some_zero(rng, dtype) * (dtype != INT16)]
    ]
    assert_matches_reference(b.graph(*results), cpu, arrays)


@every_core
@pytest.mark.parametrize("rounding", FLOATS)
def test_products_that_lie_within_a_last_place_of_a_tie(cpu, rounding):
    rng, b = np.random.default_rng(list(rounding.encode())), Builder()
    x = (2.0 ** rng.uniform(0, 31, 2048)).astype(INT32)
    ties = (2.0 ** rng.uniform(-1, 14, x.shape)).astype(INT32) + 0.5
    nearest = (ties / x).astype(FLOATS[rounding])
    scales = nearest + np.spacing(nearest) * rng.integers(-1, 2, x.shape)
    y = rescaled(b, b.input(INT32, (2, len(x))), scales, rounding, INT16, 0)
    assert_matches_reference(b.graph(y), cpu, [np.stack([x, -x])])


def layer(rng, rounding, zero, scales):
    b, channels = Builder(), len(scales)
    weights = rng.integers(-127, 128, (channels, 1, 1, 8), INT8)
    weights[0] = 0
    bias = constant(rng.integers(-3000, 3000, channels), INT32)
    sums = b.op("conv2d", b.input(INT8, (1, 32, 32, 8)), constant(weights), bias, input_zp=5)
    return b.graph(rescaled(b, sums, scales, rounding, INT8, zero))


@every_core
@every_rounding
def test_a_convolution_with_dead_tiny_and_huge_channels(cpu, rounding):
    rng = np.random.default_rng(list(f"{rounding}{cpu.name}".encode()))
    scales = np.append([0.3, 1e-9, 3e-5, 1.7], 2.0 ** rng.uniform(-9, -6, 4))
    x = rng.integers(-128, 128, (1, 32, 32, 8), INT8)
    assert_matches_reference(layer(rng, rounding, some_zero(rng, INT8), scales), cpu, [x])


@every_rounding
@pytest.mark.parametrize(
    ("name", "product"), [("cortex-m4", "smmla"), ("rv32imac", "mulh"), ("cortex-m0plus", "muls")]
)
def test_a_layer_takes_a_high_product_and_calls_no_library(name, product, rounding):
    rng, cpu = np.random.default_rng(1), DEVICES[name]
    graph = layer(rng, rounding, -128, 2.0 ** rng.uniform(-9, -6, 8))
    text = assembly(print_module(device_image(graph, cpu).functions), cpu.machine)
    assert product in text
    for routine in ("lmul", "fmul", "dmul", "mulsf3", "muldf3", "vmul", "vcvt"):
        assert routine not in text
