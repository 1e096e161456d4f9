"""Dot products that hold only small weights, on the data that would saturate them."""

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.types import INT8, INT32, UINT8, limits
from nnkiln.targets.native import problems
from nnkiln.targets.native.excess import by_steps, split
from nnkiln.targets.native.processors import PROCESSORS
from support.native import assert_matches_reference, every_processor

DOTS = [dot for cpu in PROCESSORS.values() for dot in cpu.dots if dot.weights == INT8]


@pytest.mark.parametrize("spread", [10, 60, 1000])
def test_the_parts_add_up_and_none_can_saturate(spread):
    weights = np.random.default_rng(spread).normal(0, spread, (2, 9, 3, 21))
    for dot in DOTS:
        steps = by_steps(weights.clip(-255, 255).astype(INT32), 21, dot)
        held, excess = split(steps, dot)
        total, chains = held.astype(INT32), [held.reshape(-1, dot.chain, 2, 2)]
        if excess:
            np.add.at(total, (*np.divmod(excess.channels, 9), excess.steps), excess.weights)
            chains.append(excess.weights.reshape(-1, 1, 2, 2))
        np.testing.assert_array_equal(total, steps)
        for chain in chains if dot.widening else ():
            products = chain.astype(INT32) * 255
            assert products.clip(min=0).sum(axis=(1, 3)).max() < 2**15
            assert products.clip(max=0).sum(axis=(1, 3)).min() >= -(2**15)


def mostly_small(rng, dtype, shape, groups, spread, **attrs):
    zero = 100 if dtype == UINT8 else 0
    weights = rng.normal(zero, spread, shape).clip(*limits(dtype)).astype(dtype)
    for end in limits(dtype):
        weights.reshape(-1, 2)[rng.integers(weights.size // 2, size=3)] = end
    x = rng.choice(limits(dtype), (2, 7, 6, shape[3] * groups)).astype(dtype)
    x[0] = limits(dtype)[1]
    b, bias = Builder(), constant(np.arange(shape[0]), INT32)
    y = b.op("conv2d", b.input(dtype, x.shape), constant(weights), bias, weight_zp=zero, **attrs)
    return b.graph(y), x


@every_processor
def test_convolutions_with_a_few_large_weights(cpu):
    rng, chosen = np.random.default_rng(0), set()
    for dtype, shape, groups, spread, attrs in [
        (INT8, (70, 1, 1, 192), 1, 5, {}),
        (UINT8, (21, 1, 1, 118), 1, 17, {"input_zp": 3}),
        (INT8, (40, 3, 2, 50), 1, 25, {"pad": (1, 1, 1, 0), "stride": (2, 1)}),
        (UINT8, (38, 2, 3, 46), 2, 10, {"dilation": (2, 2)}),
    ]:
        graph, x = mostly_small(rng, dtype, shape, groups, spread, **attrs)
        chosen.add(problems.choose_dot(cpu, graph.nodes[-1]).depth)
        assert_matches_reference(graph, cpu, [x])
    assert chosen == {max(dot.depth for dot in cpu.dots)}
