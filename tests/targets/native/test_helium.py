"""The Cortex-M55's vector kernels: in their portable form, as assembly and under QEMU.

NNKILN_TEST_ROUNDS makes the tests longer.
"""

import os
import re
from dataclasses import replace

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from nnkiln.passes import optimize
from nnkiln.targets.native.code.llvm_text import print_source
from nnkiln.targets.native.code.machine import assembly
from nnkiln.targets.native.driver import ENTRY
from nnkiln.targets.native.firmware.cores import core_named
from nnkiln.targets.native.firmware.image import device_image
from support import boards
from support.native import assert_matches_reference
from support.random_layers import DTYPES, RandomLayers

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "4"))
M55, _ = core_named("cortex-m55")
every_type = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def check(random, turn, result):
    cpu, graph = replace(M55, short_code=turn % 4 == 3), random.b.graph(result)
    assert_matches_reference(graph, cpu.emulated(), random.arrays, optimize(graph))


def assert_same_under_qemu(graph, arrays):
    expected = evaluate(graph, arrays)
    run = boards.run_image(device_image(optimize(graph), M55), M55, arrays, expected)
    for ours, theirs in zip(run.outputs, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@every_type
@pytest.mark.parametrize("layer", ["convolution", "depthwise", "pool", "residual"])
def test_a_layer(dtype, layer):
    for turn in range(ROUNDS):
        random = RandomLayers(turn, dtype.num, *layer.encode())
        check(random, turn, getattr(random, layer)(random.image(dtype)))


@every_type
def test_a_matrix_product(dtype):
    for turn in range(ROUNDS):
        random = RandomLayers(turn, dtype.num)
        shape = random.pick([1, 1, 3]), random.pick([1, 2, 7]), random.pick([1, 6, 19, 64, 200])
        check(random, turn, random.product(random.input(dtype, shape)))


def test_the_real_instructions_on_short_and_ragged_channels():
    random, results = RandomLayers(0), []
    for depth in (1, 3, 4, 7, 8, 19):
        for dtype in (INT8, UINT8):
            x = random.input(dtype, (1, 3, 5, depth))
            results.append(random.weighted("conv2d", x, (6, 2, 1, depth), 6, {}))
            results.append(random.weighted("depthwise_conv2d", x, (2, 3, depth, 1), depth, {}))
    for sums in (INT32, INT64):
        weights = constant(random.values(INT8, (5, 1, 1, 11)))
        x = random.input(INT16, (1, 2, 3, 11))
        results.append(random.b.op("conv2d", x, weights, constant(np.arange(5), sums)))
    assert_same_under_qemu(random.b.graph(*results), random.arrays)


def test_subnormal_numbers_count_outside_sums_of_products():
    b, tiny = Builder(), np.linspace(-3e-39, 3e-39, 16, dtype=FLOAT32)
    raised = b.op("mul", b.input(FLOAT32, tiny.shape), constant([2.0**127], FLOAT32))
    assert_same_under_qemu(b.graph(raised), [tiny])


def layer(op, dtype, weights_shape):
    random, channels = RandomLayers(1), weights_shape[3 if op == "conv2d" else 2]
    x = random.input(dtype, (1, weights_shape[1 if op == "conv2d" else 0], 14, channels))
    weights = constant(random.values(dtype, weights_shape))
    y = random.b.op(op, x, weights, constant(np.arange(32), dtype if dtype == FLOAT32 else INT32))
    y = y if dtype == FLOAT32 else random.rescaled(y, dtype, 0.003, "double")
    return device_image(optimize(random.b.graph(y)), M55)


def innermost_loops(image):
    text = assembly(print_source(image.functions, [ENTRY], {}, M55.alignment, False), M55.machine)
    found = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?\1)\n", text, re.MULTILINE | re.DOTALL)
    return [re.findall(r"^\t[a-z].*", body, re.MULTILINE) for _, body in found]


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "product", "most_instructions_for_each"),
    [
        ("conv2d", INT8, (32, 1, 1, 256), "vmlava.s8", 2.5),
        ("conv2d", INT8, (32, 3, 3, 16), "vmlava.s8", 3.3),
        ("conv2d", INT8, (32, 3, 3, 3), "vmlava.s8", 4.5),
        ("conv2d", FLOAT32, (32, 1, 1, 64), "vfma.f32\tq", 2.5),
        ("depthwise_conv2d", INT8, (3, 3, 32, 1), "vmull", 4.7),
    ],
)
def test_products_use_the_intended_instruction_and_spill_no_vector(
    op, dtype, shape, product, most_instructions_for_each
):
    loops = [loop for loop in innermost_loops(layer(op, dtype, shape)) if product in "".join(loop)]
    assert loops
    for loop in loops:
        assert len(loop) <= most_instructions_for_each * sum(product in line for line in loop), loop
        assert not any(re.match(r"\tv.*\[sp", line) for line in loop), loop


def test_weights_stay_bytes():
    assert len(layer("conv2d", INT8, (32, 1, 1, 256)).weights) < 1.1 * 32 * 256
