"""The first of the graphs of `make conformance-graphs`, and proof that the forcing takes hold."""

from dataclasses import replace

import pytest

from nnkiln.ir.types import FLOAT32
from nnkiln.passes.fusion import fuse
from nnkiln.targets.native import build_image
from nnkiln.targets.native.planning import plan_actions
from nnkiln.targets.native.processors import PROCESSORS
from nnkiln.targets.native.schedules.contraction import ContractionSchedule
from nnkiln.targets.native.schedules.nest import NestSchedule
from nnkiln.targets.native.schedules.window import WindowSchedule
from nnkiln.targets.native.schedules.winograd import WinogradSchedule
from support.forcing import every_kernel_shared, random_schedules
from support.graph_trials import Trial
from support.random_layers import RandomLayers

CPU = PROCESSORS["x86-64-v3"]
VARIED = {
    ContractionSchedule: ["pixels", "vectors", "wraps", "block", "shared"],
    WinogradSchedule: ["block", "products"],
    WindowSchedule: ["rows", "columns", "unrolled"],
    NestSchedule: ["lanes"],
}


@pytest.mark.parametrize("number", range(49))
def test_a_random_graph(number):
    trial = Trial.numbered(number)
    print(trial)
    trial.check()


def small_graph():
    random = RandomLayers(0)
    x, b = random.input(FLOAT32, (1, 5, 6, 16)), random.b
    convolved = random.weighted("conv2d", x, (24, 3, 3, 16), 24, {})
    pointwise = random.weighted("conv2d", x, (24, 1, 1, 16), 24, {})
    return b.graph(convolved, pointwise, b.op("max_pool2d", x, kernel=(2, 2)), b.op("abs", x))


def test_forced_schedules_vary():
    graph, schedules = fuse(small_graph()), []
    for seed in range(10):
        with random_schedules(seed), every_kernel_shared():
            schedules += [call.schedule for call in plan_actions(graph, replace(CPU, threads=2))]
    for kind, fields in VARIED.items():
        for field in fields:
            assert len({getattr(x, field) for x in schedules if isinstance(x, kind)}) > 1, field


def test_small_kernels_are_shared_only_by_force():
    graph, cpu = small_graph(), replace(CPU, threads=3)
    assert build_image(graph, cpu).threads == 1
    with every_kernel_shared():
        assert build_image(graph, cpu).threads == 3
