"""Windows, copies and loop nests on cores whose registers hold one word."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from nnkiln.passes import optimize
from nnkiln.targets.native.code.llvm_text import print_module
from nnkiln.targets.native.code.machine import assembly
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.firmware.image import device_image
from nnkiln.targets.native.schedules.copying import schedule_copy
from nnkiln.targets.native.schedules.nest import schedule_nest, without_overlap
from nnkiln.targets.native.views import Buffer, Encoding, Space
from support.native import assert_matches_reference
from support.random_layers import DTYPES, RandomLayers

CORES = {name: DEVICES[name] for name in ("cortex-m0plus", "cortex-m4", "rv32imac")}
CORES["short"] = replace(CORES["cortex-m4"], short_code=True)
every_core = pytest.mark.parametrize("name", CORES)


def small_images(name, dtype, count):
    for turn in range(count):
        random = RandomLayers(turn, dtype.num, *name.encode())
        sides = random.pick([1, 3, 6]), random.pick([1, 3, 5, 7, 13])
        channels = random.pick([1, 3, 4, 8, 13, 20])
        yield random, random.input(dtype, (random.pick([1, 1, 2]), *sides, channels))


def check(random, name, y):
    graph = random.b.graph(y)
    assert_matches_reference(graph, CORES[name].emulated(), random.arrays, optimize(graph))


def instructions(random, name, y):
    cpu = CORES[name]
    kernels = device_image(random.b.graph(y), cpu).functions[:-1]
    return re.findall(r"^\t([a-z]\w*)", assembly(print_module(kernels), cpu.machine), re.MULTILINE)


@every_core
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layer", ["depthwise", "pool", "rearranged"])
def test_a_layer(name, dtype, layer):
    for random, x in small_images(name + layer, dtype, 3):
        check(random, name, getattr(random, layer)(x))


@pytest.mark.parametrize("kernel", [(3, 3), (2, 3), (4, 1), (5, 5), (10, 4), (2, 11), (7, 7)])
@pytest.mark.parametrize(
    ("dtype", "sums"), [(INT8, INT32), (UINT8, INT32), (INT16, INT64)], ids=str
)
def test_the_sums_of_one_row(kernel, dtype, sums):
    """With no rescale to hide an error in the low bits."""
    random = RandomLayers(*kernel, dtype.num)
    stride, width = random.pick([1, 2]), random.pick([3, 5, 7, 11])
    x = random.input(dtype, (1, kernel[0], kernel[1] + (width - 1) * stride, 5))
    weights = constant(random.values(UINT8 if dtype == UINT8 else INT8, (*kernel, 5, 1)))
    bias = constant(random.rng.integers(-20_000, 20_000, 5), sums)
    zeros = {"input_zp": 3, "weight_zp": 250} if dtype == UINT8 else {}
    y = random.b.op("depthwise_conv2d", x, weights, bias, stride=(1, stride), **zeros)
    check(random, "cortex-m4", y)


@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
@pytest.mark.parametrize("kernel", [(2, 2), (3, 3), (4, 5)])
def test_the_maximum_of_four_bytes_at_once(dtype, kernel):
    random = RandomLayers(*kernel, dtype.num)
    x = random.input(dtype, (1, 6, 9, 8))
    y = random.b.op("max_pool2d", x, kernel=kernel, stride=(2, 1), pad=(1, 0, 0, 1))
    check(random, "cortex-m4", y)
    assert "uqsub8" in instructions(random, "cortex-m4", y)


def test_neighbouring_results_share_their_input_and_pair_their_taps():
    random = RandomLayers(0)
    x, weights = random.input(INT8, (1, 3, 7, 16)), constant(random.values(INT8, (3, 3, 16, 1)))
    y = random.b.op("depthwise_conv2d", x, weights, constant([0], INT32))
    code = instructions(random, "cortex-m4", y)
    assert [code.count(name) for name in ("ldrsb", "pkhbt", "smlad")] == [3 * 7, 7, 3 * 5]
    assert len(instructions(random, "short", y)) < 0.7 * len(code)


@every_core
@pytest.mark.parametrize("dtype", [INT8, INT16, FLOAT32], ids=str)
def test_copies_and_fills_of_any_length_and_alignment(name, dtype):
    random = RandomLayers(dtype.num, *name.encode())
    x, outputs = random.input(dtype, (1, 2, 2, 76)), []
    for start, length in ((0, 76), (4, 32), (4, 12), (2, 70), (1, 75), (3, 7), (0, 33)):
        part = random.b.op("slice", x, start=(0, 0, 0, start), size=(1, 2, 2, length))
        padding = (0, 0), (1, 0), (0, 1), (start, length)
        outputs.append(random.b.op("pad", part, -3, padding=padding))
    graph = random.b.graph(*outputs)
    assert_matches_reference(graph, CORES[name].emulated(), random.arrays)


def test_a_copy_claims_only_the_alignment_that_it_has_in_every_row():
    """This machine would not notice, so the addresses are listed."""
    rng, units = np.random.default_rng(0), set()
    for _ in range(300):
        size, views = (1, rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([2, 3, 4, 8])), []
        for _ in range(2):
            shape = 1, 3, rng.choice([2, 3, 4]), rng.choice([8, 9, 10, 12, 16])
            shape, drift = tuple(map(int, shape)), int(shape[2] * shape[3])
            whole = Buffer(Space.ARENA, Encoding(INT8), shape, drift=drift).whole(INT8)
            start = 0, 0, 0, int(rng.integers(shape[3] - size[3] + 1)) & rng.choice([-1, -4, -4])
            views.append(whole.sliced(start, tuple(map(int, size))))
        schedule = schedule_copy(CORES["cortex-m0plus"], *views)
        unit, turns = schedule.moves.unit, [range(count) for _, count in schedule.loops]
        units.add(unit)
        assert schedule.run_bytes % unit == 0
        for view, row, counters in product(views, range(2), product(*turns)):
            steps = [view.strides[axis] for axis, _ in schedule.loops]
            moved = row * np.prod(view.buffer.shape[2:]) + np.dot(counters, steps)
            assert (view.offset + moved) % unit == 0
    assert units == {1, 2, 4}


@pytest.mark.parametrize(("size", "lanes"), [(48, 16), (40, 8), (20, 4), (18, 16)])
def test_a_nest_gives_up_some_lanes_to_avoid_an_overlap(size, lanes):
    assert without_overlap(schedule_nest((size,), [(1,)], 16)).lanes == lanes
