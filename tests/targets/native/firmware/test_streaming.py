import os
from dataclasses import replace

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8, INT32
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.firmware import image as images
from nnkiln.targets.native.firmware.image import device_image
from nnkiln.targets.native.forms import legal_form
from nnkiln.targets.native.planning import variables_of
from nnkiln.targets.native.planning.streaming import cuts
from support.native import here
from support.random_control import SHAPE, RandomControl
from support.random_graphs import random_graph
from support.streams import check_against_reference, random_network, run_here

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", 1))
M4 = DEVICES["cortex-m4"].emulated()
CPUS = [M4, DEVICES["cortex-m0plus"].emulated(), here(DEVICES["x86-64-v3"])]


def check(graph, arrays, cpu, most_bytes=0):
    def run(optimized):
        return run_here(device_image(optimized, cpu, most_bytes), cpu, optimized, arrays)

    check_against_reference(graph, arrays, run)


@pytest.mark.parametrize("number", range(18 * ROUNDS))
def test_any_graph_is_right_in_the_least_memory(number):
    check(*random_graph(number), CPUS[number % 3])


@pytest.mark.parametrize("number", range(36 * ROUNDS))
def test_chains_are_right_wherever_they_are_cut(number, monkeypatch):
    rng = np.random.default_rng(number)

    def at_random(fused, cpu):
        search = cuts._Search(fused, cpu)
        chains, nodes, start = list(search.chains(1 << 30)), [], 0
        while start < len(search.links):
            spans = [search.whole(start), *(span for span in chains if span.start == start)]
            span = spans[-1] if rng.random() < 0.6 else spans[rng.integers(len(spans))]
            nodes += search.nodes(span)
            start = span.end
        yield cuts.Cutting(replace(fused, nodes=tuple(nodes)), 0)

    monkeypatch.setattr(images, "cuttings", at_random)
    check(*random_network(number), CPUS[number % 3])


def blurs(count, shape, pooled=False):
    b, rng = Builder(), np.random.default_rng(0)
    y = b.input(INT8, shape)
    for _ in range(count):
        weights = constant(rng.integers(-9, 10, (3, 3, shape[3], 1)), INT8)
        sums = b.op("depthwise_conv2d", y, weights, constant([0], INT32), pad=(1, 1, 1, 1))
        y = b.op(
            "rescale",
            sums,
            constant([1 << 30], INT32),
            constant([34], INT8),
            dtype=INT8,
            rounding="double",
        )
    if pooled:
        y = b.op("avg_pool2d", y, kernel=shape[1:3])
    return b.graph(y), [rng.integers(-128, 128, shape).astype(INT8)]


def test_a_convolution_follows_its_input_through_the_same_memory():
    graph, arrays = blurs(3, (1, 64, 16, 8))
    tensor, row = 64 * 16 * 8, 18 * 8
    assert device_image(graph, M4).arena_bytes > 2 * tensor
    assert device_image(graph, M4, 0).arena_bytes <= tensor + 5 * row
    check(graph, arrays, M4)


@pytest.mark.parametrize("line", [(1, 320, 32), (1, 1, 320, 32)])
def test_a_sum_over_all_pixels_keeps_only_its_sums(line):
    b = Builder()
    x = b.input(FLOAT32, (1, 40, 8, 1))
    wide = b.op("conv2d", x, constant(np.ones((32, 1, 1, 1)), FLOAT32), constant([0], FLOAT32))
    graph = b.graph(b.op("reduce_sum", b.reshape(wide, line), axis=len(line) - 2))
    assert device_image(graph, M4, 0).arena_bytes < x.type.nbytes + 2 * wide.type.nbytes // 40
    check(graph, [np.arange(320, dtype=FLOAT32).reshape(x.shape)], M4)


def test_arithmetic_on_a_vector_is_done_in_place():
    b = Builder()
    x = b.input(FLOAT32, (1000,))
    graph = b.graph(b.op("sub", x, b.op("reduce_max", x, axis=0)))
    assert device_image(graph, M4, 0).arena_bytes < x.type.nbytes + 64
    check(graph, [np.arange(1000, dtype=FLOAT32)], M4)


def test_a_budget_gets_the_plan_that_streams_least():
    graph, arrays = blurs(2, (1, 32, 8, 8), pooled=True)
    least, most = (device_image(graph, M4, limit).arena_bytes for limit in (0, None))
    assert device_image(graph, M4, most).arena_bytes == most
    for limit in range(least, most, (most - least) // 3):
        assert least <= device_image(graph, M4, limit).arena_bytes <= limit
        check(graph, arrays, M4, limit)


def test_each_variable_is_replaced_as_soon_as_it_can_be():
    b, size = Builder(), 500
    y = b.input(FLOAT32, (1,))
    for name in "abcd":
        old = b.op("variable", constant(np.arange(size), FLOAT32), name=name)
        new = b.op("concat", b.op("slice", old, start=(1,), size=(size - 1,)), y, axis=0)
        b.results("assign", new, name=name)
        y = b.op("reduce_max", new, axis=0)
    graph = b.graph(y)
    image = device_image(graph, M4, 0)
    # Each maximum is written into the next new value, so two of those exist at a time.
    assert image.arena_bytes < (4 + 2) * size * FLOAT32.itemsize + 64
    assert run_here(image, M4, graph, [np.float32([600])]) == [600]


def test_an_empty_variable_does_not_hide_the_first_value_of_another():
    b = Builder()
    full = b.op("variable", constant(np.arange(50), INT32), name="full")
    b.results("assign", full, name="full")
    b.results("assign", empty := b.input(INT32, (0,)), name="empty")
    firsts = device_image(b.graph(empty), M4, 0).variables.values()
    assert [first.tolist() for first in firsts] == [list(range(50))]


@pytest.mark.parametrize("is_channels_first", [False, True])
def test_a_very_tall_image_streams_with_a_bounded_number_of_lifetimes(
    is_channels_first, monkeypatch
):
    graph, (x,) = blurs(2, (1, 1100, 1, 8))
    if is_channels_first:
        b, x = Builder(), x.transpose(0, 3, 1, 2).copy()
        graph = b.graph(*b.inline(graph, [b.transpose(b.input(INT8, x.shape), (0, 2, 3, 1))]))
    counts, pack = [], images.pack

    def counting(uses, *rest):
        counts.extend(map(len, uses.values()))
        return pack(uses, *rest)

    monkeypatch.setattr(images, "pack", counting)
    check(graph, [x], M4)
    assert 1 < max(counts) < 1100


@pytest.mark.parametrize("number", range(6 * ROUNDS))
def test_loops_branches_and_variables_keep_what_they_still_need(number):
    random, cpu = RandomControl(number), CPUS[number % 3]
    b, firsts = random.b, random.rng.integers(-128, 128, (2, *SHAPE))
    values = [random.input(INT8, SHAPE)]
    values += [b.op("variable", constant(x, INT8), name=str(n)) for n, x in enumerate(firsts)]
    for _ in range(3):
        values += random.statement(values, depth=2)
    results = [values[-1], random.pick(values)]
    assigned = [random.pick(values) for _ in firsts]
    for n, value in enumerate(assigned):
        b.results("assign", value, name=str(n))
    graph = b.graph(*results)
    order = map(int, variables_of(legal_form(graph, cpu)))
    image, with_state = (
        device_image(graph, cpu, 0),
        b.graph(*results, *(assigned[n] for n in order)),
    )
    image = replace(image, outputs=(*image.outputs, *image.variables))
    expected = evaluate(with_state, random.arrays, {})
    np.testing.assert_array_equal(run_here(image, cpu, with_state, random.arrays), expected)
