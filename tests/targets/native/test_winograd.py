import numpy as np
import pytest

from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8, INT32, UINT8, is_float
from nnkiln.passes.fusion import fuse
from nnkiln.targets.native.planning import plan_actions
from nnkiln.targets.native.processors import PROCESSORS
from nnkiln.targets.native.schedules.winograd import WinogradSchedule
from support.native import assert_matches_reference, every_processor, here
from support.random_layers import RandomLayers


def uses_winograd(graph, cpu):
    calls = plan_actions(fuse(graph), cpu)
    return any(isinstance(call.schedule, WinogradSchedule) for call in calls)


@every_processor
@pytest.mark.parametrize("dtype", [FLOAT32, INT8, UINT8], ids=str)
def test_odd_sizes_and_extreme_values(cpu, dtype):
    chosen = []
    for turn, shape in enumerate([(1, 11, 13, 67), (2, 9, 8, 96)]):
        random = RandomLayers(turn, *cpu.name.encode())
        channels, attrs = random.pick([48, 75]), {"pad": random.pick([(1, 1, 1, 1), (0, 2, 1, 0)])}
        x = random.input(dtype, shape)
        y = random.weighted("conv2d", x, (channels, 3, 3, shape[3]), channels, attrs)
        chosen.append(uses_winograd(random.b.graph(y), cpu))
        assert_matches_reference(random.b.graph(y), cpu, random.arrays)
    has_byte_products = any(dot.depth == 4 for dot in cpu.dots)
    assert any(chosen) or (has_byte_products and not is_float(dtype))


@pytest.mark.parametrize(("depth", "fits"), [(1800, True), (1900, False)])
def test_sums_that_would_overflow_are_computed_directly(depth, fits):
    cpu, b = here(PROCESSORS["x86-64-v3"]), RandomLayers(0).b
    weights = constant(np.full((64, 3, 3, depth), -128, INT8))
    graph = b.graph(
        b.op("conv2d", b.input(UINT8, (1, 14, 14, depth)), weights, constant([0], INT32))
    )
    assert uses_winograd(graph, cpu) == fits
    assert_matches_reference(graph, cpu, [np.full((1, 14, 14, depth), 255, UINT8)])


@every_processor
def test_small_weights_that_a_product_of_bytes_takes_with_an_excess(cpu):
    random = RandomLayers(0)
    weights = random.rng.integers(120, 136, (16, 3, 3, 32), UINT8)
    weights[5, 1, 2, 7] = 0  # too far from the zero point for a byte
    x, bias = random.input(UINT8, (1, 4, 5, 32)), constant([0], INT32)
    y = random.b.op("conv2d", x, constant(weights), bias, weight_zp=130)
    assert_matches_reference(random.b.graph(y), cpu, random.arrays)
