"""Runs device images on this machine between guards, and draws networks whose rows stream."""

import ctypes

import numpy as np

from nnkiln.ir.types import FLOAT32, INT8, UINT8
from nnkiln.targets.native.code.llvm_text import print_module
from nnkiln.targets.native.code.machine import object_code
from nnkiln.targets.native.driver import ENTRY
from nnkiln.targets.native.runtime.loader import load
from support.graph_trials import Trial
from support.native import GUARD, Guarded
from support.random_graphs import IMAGE_LAYERS, RandomGraphs


def run_here(image, cpu, graph, arrays):
    """The arena starts poisoned, and ends at a page that faults."""
    code = load([object_code(print_module(image.functions), cpu.machine)], ENTRY)
    weights, arena = Guarded.holding(image.weights), Guarded(image.arena_bytes)
    for offset, array in (*zip(image.inputs, arrays, strict=True), *image.variables.items()):
        arena.bytes[offset : offset + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
    run = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(code.address)
    assert run(weights.address, arena.address, None) == 0
    assert (arena.guard == GUARD).all(), "wrote before the arena"
    return [
        np.frombuffer(arena.bytes[offset : offset + y.type.nbytes].tobytes(), y.dtype).reshape(
            y.shape
        )
        for offset, y in zip(image.outputs, graph.outputs, strict=True)
    ]


def check_against_reference(graph, arrays, run):
    """`run` takes the optimised graph and returns its results."""

    class Given(Trial):
        def _compiled(self, graph, threads):
            return lambda: run(graph)

    Given(0, graph, arrays, "", False, False, False, 1).check()


def random_network(number):
    """Layers on one tall image, with branches, joins and outputs from the middle."""
    random = RandomGraphs(number, 9)
    shape = (1, random.between(6, 22), random.between(1, 7), random.pick([1, 2, 3, 4, 5, 8]))
    random.tensors.append(random.input(random.pick([INT8, INT8, UINT8, FLOAT32]), shape))
    steps = IMAGE_LAYERS | {
        "combined": 3,
        "joined": 3,
        "gated": 1,
        "reduced": 2,
        "activation": 1,
        "padded": 1,
    }
    for _ in range(random.between(2, 5)):
        random.grown(random.pick([random.tensors[-1]] * 5 + [random.pick(random.tensors)]), steps)
    extra = [random.pick(random.tensors) for _ in range(random.pick([0, 0, 1]))]
    return random.b.graph(random.tensors[-1], *extra), random.arrays
