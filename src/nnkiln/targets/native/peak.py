"""Measures the most products that one core can sum in a second."""

from __future__ import annotations

import ctypes
import math
from time import perf_counter

import numpy as np

from nnkiln.ir.types import INT32
from nnkiln.targets.native.code.builder import INDEX, POINTER, Function
from nnkiln.targets.native.code.llvm_text import print_function, print_module
from nnkiln.targets.native.code.machine import object_code
from nnkiln.targets.native.emitters import primitives
from nnkiln.targets.native.processors import Dot, Processor
from nnkiln.targets.native.runtime.loader import load

_SPARE_REGISTERS = 4
# About 0.1 ms: short enough to escape interruption, and long beside the cost of the call.
_STEPS = 50_000


class PeakMeter:
    """Sample it between other measurements, so that both meet the same clock rates."""

    def __init__(self, cpu: Processor, dot: Dot) -> None:
        chains = cpu.registers - _SPARE_REGISTERS - (dot.chain - 1)
        text = print_module([print_function(dots_alone(cpu, dot, chains), "peak")])
        self._code = load([object_code(text, cpu.machine)], "peak")
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
        self._run = prototype(self._code.address)
        self._vectors = np.zeros((chains + dot.chain, cpu.vector_bytes), np.uint8)
        self._operations = 2 * _STEPS * chains * cpu.lanes(dot.sums) * dot.depth * dot.chain
        self._least_seconds = math.inf

    def sample(self) -> None:
        address = self._vectors.ctypes.data
        start = perf_counter()
        self._run(address, _STEPS)
        self._least_seconds = min(self._least_seconds, perf_counter() - start)

    @property
    def operations_per_second(self) -> float:
        """Of the best sample. A product and its addition count as two."""
        return self._operations / self._least_seconds


def dots_alone(cpu: Processor, dot: Dot, chains: int) -> Function:
    """Each sum is its own operand too, so nothing is loaded and no product can leave the loop."""
    f, lanes, size = Function(INT32), cpu.lanes(dot.sums), cpu.vector_bytes
    vectors, steps = f.parameter(POINTER), f.parameter(INDEX)
    places = range(chains * size, (chains + dot.chain) * size, size)
    weights = [f.load(vectors, place, dot.weights, lanes * dot.depth) for place in places]
    sums = [f.variable(f.load(vectors, n * size, dot.sums, lanes)) for n in range(chains)]
    with f.loop(steps.index):
        for variable in sums:
            total = variable.get()
            data = total.view(dot.data).pick(range(lanes * dot.depth))
            variable.set(primitives.chained_dot(cpu, dot, total, [data] * dot.chain, weights))
    for n, variable in enumerate(sums):
        f.store(vectors, n * size, variable.get())
    f.return_(0)
    return f
