"""Convolutions and matrix products on cores whose registers hold one word.

NNKILN_TEST_ROUNDS makes the tests longer.
"""

import os
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from nnkiln.core.evaluate import evaluate
from nnkiln.ir.graph import constant
from nnkiln.ir.types import INT8, INT16, INT32, INT64, UINT8
from nnkiln.passes import optimize
from nnkiln.targets.native.code.llvm_text import print_source
from nnkiln.targets.native.code.machine import assembly
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.driver import ENTRY
from nnkiln.targets.native.firmware.image import device_image
from support import boards
from support.forcing import random_schedules
from support.native import assert_matches_reference
from support.random_layers import DTYPES, RandomLayers

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "2"))
M4 = DEVICES["cortex-m4"]
CORES = {name: DEVICES[name] for name in ("cortex-m0plus", "cortex-m4", "rv32imac")}
CORES["short"] = replace(M4, short_code=True)
every_core = pytest.mark.parametrize("name", CORES)
every_type = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def check(random, name, turn, result):
    """Every other turn has a tile and an unrolling drawn at random."""
    graph = random.b.graph(result)
    with random_schedules(turn) if turn % 2 else nullcontext():
        assert_matches_reference(graph, CORES[name].emulated(), random.arrays, optimize(graph))


def sums_of_int16(random, depth, sums):
    x = random.input(INT16, (1, 4, 5, depth))
    kernel, attrs = random.window(x)
    weights = constant(random.values(INT8, (7, *kernel, depth)) // 4)
    bias = constant(random.rng.integers(-20_000, 20_000, 7), sums)
    return random.b.op("conv2d", x, weights, bias, **attrs)


def source_of(image):
    return print_source(image.functions, [ENTRY], {}, M4.alignment, realigns_stack=False)


@every_core
@every_type
@pytest.mark.parametrize("layer", ["convolution", "residual"])
def test_a_layer(name, dtype, layer):
    for turn in range(ROUNDS):
        random = RandomLayers(turn, dtype.num, *name.encode())
        check(random, name, turn, getattr(random, layer)(random.image(dtype)))


@every_core
@every_type
def test_a_matrix_product(name, dtype):
    for turn in range(ROUNDS):
        random = RandomLayers(turn, dtype.num, *name.encode())
        shape = random.pick([1, 1, 3]), random.pick([1, 2, 7]), random.pick([1, 6, 19, 64, 107])
        check(random, name, turn, random.product(random.input(dtype, shape)))


@every_core
@pytest.mark.parametrize("sums", [INT32, INT64], ids=str)
def test_int16_activations(name, sums):
    for turn in range(ROUNDS):
        random = RandomLayers(turn, sums.num, *name.encode())
        check(random, name, turn, sums_of_int16(random, random.between(1, 9), sums))


def test_the_real_instructions_on_every_remainder_of_a_step():
    random, results = RandomLayers(0), []
    for depth in range(4, 8):
        results.append(sums_of_int16(random, depth, INT32))
        for dtype in (INT8, UINT8):
            x = random.input(dtype, (1, 3, 7, depth))
            results.append(random.weighted("conv2d", x, (5, 2, 3, depth), 5, {}))
    graph = random.b.graph(*results)
    expected = evaluate(graph, random.arrays)
    run = boards.run_image(device_image(optimize(graph), M4), M4, random.arrays, expected)
    for ours, theirs in zip(run.outputs, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def pointwise(dtype, cpu):
    random = RandomLayers(1)
    x = random.input(dtype, (1, 1, 12, 256))
    graph = random.b.graph(random.weighted("conv2d", x, (16, 1, 1, 256), 16, {}))
    return device_image(optimize(graph), cpu)


@every_core
@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
def test_weights_stay_bytes(name, dtype):
    assert len(pointwise(dtype, CORES[name]).weights) < 1.2 * 16 * 256


def test_the_inner_loop_keeps_its_sums_in_registers():
    lines = assembly(source_of(pointwise(INT8, M4)), M4.machine).splitlines()
    products = [number for number, line in enumerate(lines) if "smlad" in line]
    inner = [x for x in lines[products[0] : products[-1]] if x.strip()[:1].isalpha()]
    assert not [line for line in inner if "[sp" in line]
    assert len(inner) < 1.2 * 2 * len(products)  # each has two multiply-adds


def test_short_code_is_shorter():
    fast, short = (source_of(pointwise(INT8, cpu)) for cpu in (M4, CORES["short"]))
    assert len(assembly(short, M4.machine)) < 0.6 * len(assembly(fast, M4.machine))


@pytest.mark.parametrize("name", ["cortex-m0plus", "cortex-m4"])
@every_type
def test_layers_that_feed_each_other(name, dtype):
    random = RandomLayers(ROUNDS, dtype.num, *name.encode())
    x = random.input(dtype, (1, 5, 7, random.pick([1, 3, 8, 19])))
    for layer in (random.convolution, random.rearranged, random.residual, random.convolution):
        x = layer(x)
    check(random, name, 0, x)
