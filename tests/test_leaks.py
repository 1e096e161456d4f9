"""The short form of conformance/endurance.py."""

import gc
import weakref

import numpy as np
import pytest

import nnkiln
from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.types import INT8, INT32
from nnkiln.targets.native import compile_graph
from nnkiln.targets.native.runtime import loader
from support import endurance
from support.endurance import compile_and_drop, growth, mixed_calls, numbered_layer
from support.forking import in_child

pytestmark = pytest.mark.skipif(not endurance.can_measure(), reason="it takes Linux with glibc")


def assert_flat(action, warming, measured, most_bytes):
    """In a child, where the threads of other libraries add nothing."""

    def child():
        grown = growth(action, range(warming), range(measured))
        assert grown.heap_bytes < most_bytes, grown
        assert grown.python_blocks < 1000, grown
        assert grown.mappings <= 2, grown
        assert max(grown.descriptors, grown.threads) <= 0, grown

    assert in_child(child) == 0


def test_calls_hold_on_to_nothing():
    assert_flat(mixed_calls(), 80, 8000, 16_000)


def test_models_that_are_dropped_leave_little():
    period = loader._LIBRARIES_OF_A_LINKER  # over part of one, the linker itself comes and goes
    assert_flat(compile_and_drop, 2 * period, period, 200_000)


def test_starts_from_the_cache_leave_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("NNKILN_CACHE", str(tmp_path))
    monkeypatch.setattr("nnkiln.started.IMPORTED_AT", np.inf)
    data, x, y = numbered_layer(0)

    def start(_):
        assert np.array_equal(nnkiln.compile(data)(x), y)

    assert_flat(start, 20, 96, 200_000)


def test_code_outlives_its_linker():
    data, x, y = numbered_layer(1)
    run = nnkiln.compile(data)
    loader._linker.cache_clear()
    gc.collect()
    assert np.array_equal(run(x), y)


def test_no_cache_of_the_compiler_keeps_the_file_that_constants_are_views_of():
    file, b = np.full(1000, 1 << 30, INT32), Builder()
    operands = b.input(INT32, (4, 16)), constant(file[:16]), constant(np.full(16, 33, INT8))
    graph = b.graph(b.op("rescale", *operands, dtype=INT8, rounding="double"))
    assert (compile_graph(graph).call(np.full((4, 16), 80, INT32)) == 10).all()
    alive = weakref.ref(file)
    del file, b, operands, graph
    gc.collect()
    assert alive() is None
