"""Channels are reordered only where nothing else can tell."""

import pytest

from nnkiln.ir.graph import constant
from nnkiln.ir.types import INT8, INT32
from nnkiln.targets.native.pairing import pair_channels
from nnkiln.targets.native.processors import PROCESSORS
from support.native import assert_matches_reference
from support.random_layers import RandomLayers

AVX2 = PROCESSORS["x86-64-v3"]


@pytest.mark.parametrize("other_use", [None, "output", "operand"])
@pytest.mark.parametrize("channels", [96, 203])
def test_an_inverted_bottleneck(channels, other_use):
    random = RandomLayers(channels)
    b, rng = random.b, random.rng

    def layer(op, x, shape, size):
        weights = constant(rng.normal(0, 45, shape).clip(-127, 127), INT8)
        sums = b.op(op, x, weights, constant(rng.integers(-999, 999, size), INT32))
        return random.rescaled(sums, INT8, rng.uniform(0.001, 0.004, size), "double")

    wide = layer("conv2d", random.input(INT8, (1, 6, 7, 8)), (channels, 1, 1, 8), channels)
    bent = b.op("table", wide, constant(rng.permutation(256) - 128, INT8))
    filtered = layer("depthwise_conv2d", bent, (3, 3, channels, 1), channels)
    outputs = [layer("conv2d", filtered, (16, 1, 1, channels), 16)]
    if other_use:
        outputs.append(wide if other_use == "output" else b.op("maximum", bent, 0))
    graph = b.graph(*outputs)
    assert (pair_channels(graph, AVX2).nodes == graph.nodes) == bool(other_use)
    assert_matches_reference(graph, AVX2.emulated(), random.arrays)
