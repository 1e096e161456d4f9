"""Runs generated code where any stray access shows, and compares it with the reference."""

import ctypes
import mmap

import numpy as np
import pytest

from nnkiln.core.evaluate import evaluate
from nnkiln.core.text import to_text
from nnkiln.errors import ExecutionError
from nnkiln.ir.types import is_float
from nnkiln.targets.native.code.machine import host_features, object_code
from nnkiln.targets.native.compiling import build_image, variable_arrays
from nnkiln.targets.native.linking import ENTRY
from nnkiln.targets.native.processors import PROCESSORS, runnable
from nnkiln.targets.native.runtime.loader import load
from nnkiln.targets.native.runtime.pool import pool_for

POISON = 0xFF  # a NaN in every float type
GUARD = 0xA5

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def here(processor):
    """With its own instructions if this machine has them, else with their portable definitions."""
    return runnable(processor.name) if processor.needs <= host_features() else processor.emulated()


every_processor = pytest.mark.parametrize(
    "cpu", [here(p) for p in PROCESSORS.values()], ids=list(PROCESSORS)
)


class Guarded:
    """Memory that ends at a page which faults, and has guard bytes before it."""

    def __init__(self, size):
        usable = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
        assert _mprotect(whole.ctypes.data + usable, mmap.PAGESIZE, 0) == 0
        self.guard, self.bytes = whole[: usable - size], whole[usable - size : usable]
        self.guard[:], self.bytes[:] = GUARD, POISON
        self.address = whole.ctypes.data + usable - size

    @classmethod
    def holding(cls, array):
        memory = cls(array.nbytes)
        memory.bytes[:] = np.frombuffer(array.tobytes(), np.uint8)
        return memory


def run_guarded(graph, cpu, arrays):
    return guarded_call(graph, cpu, arrays)()


def guarded_call(graph, cpu, arrays):
    """Compiles once. Each call starts with the arena and the outputs poisoned."""
    image = build_image(graph, cpu)
    code = load([object_code(image.text, cpu.machine)], ENTRY)
    constant = [image.weights, *arrays]
    weights, *inputs = map(Guarded.holding, constant)
    arena, outputs = Guarded(image.arena_bytes), [Guarded(y.type.nbytes) for y in graph.outputs]
    state = [Guarded.holding(array) for array in variable_arrays(graph, image, {})]
    pool = [pool_for(image.threads)] if image.threads > 1 else []
    io = np.array([memory.address for memory in (*inputs, *outputs, *state)] + pool, np.uintp)

    def call():
        for memory in (arena, *outputs):
            memory.bytes[:] = POISON
        run = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(code.address)
        status = run(weights.address, arena.address, io.ctypes.data)
        for memory in (weights, arena, *inputs, *outputs, *state):
            assert (memory.guard == GUARD).all(), "wrote before a buffer"
        for memory, array in zip((weights, *inputs), constant, strict=True):
            assert memory.bytes.tobytes() == array.tobytes(), "wrote to an input or the weights"
        if status:
            raise ExecutionError(image.failures[status - 1])
        return [
            memory.bytes.view(y.dtype).reshape(y.shape).copy()
            for memory, y in zip(outputs, graph.outputs, strict=True)
        ]

    return call


def assert_matches_reference(graph, cpu, arrays, compiled=None):
    """Integers must be equal. `compiled` is what to compile, if not the graph itself."""
    results = run_guarded(compiled or graph, cpu, arrays)
    for got, expected in zip(results, evaluate(graph, arrays), strict=True):
        message = to_text(graph, weights=False)
        if is_float(expected.dtype):
            got, expected = got.astype(np.float64), expected.astype(np.float64)
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, atol=1e-5 * scale, rtol=0, err_msg=message)
        else:
            np.testing.assert_array_equal(got, expected, err_msg=message)
