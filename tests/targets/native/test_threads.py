import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.errors import ExecutionError
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT32
from nnkiln.targets.native import build_image, compile_graph
from nnkiln.targets.native.code.llvm_text import print_function
from nnkiln.targets.native.processors import runnable
from nnkiln.targets.native.runtime import pool, pool_code
from nnkiln.targets.native.runtime.pool_layout import SLOT_WORDS, Pool, Slot
from support.forking import in_child, meanwhile

RNG = np.random.default_rng(0)


def network(size=22, channels=32):
    """Overlapping tiles of Winograd's, a window, a reduction, and products split both ways."""
    b = Builder()

    def layer(op, x, shape, outputs, **attrs):
        weights = constant(RNG.normal(size=shape) / 8, FLOAT32)
        return b.op(op, x, weights, constant(RNG.normal(size=outputs), FLOAT32), **attrs)

    x, same = b.input(FLOAT32, (1, size, size, channels)), {"pad": (1, 1, 1, 1)}
    x = layer("conv2d", x, (channels, 3, 3, channels), channels, **same)
    x = layer("depthwise_conv2d", x, (3, 3, channels, 1), channels, **same)
    x = layer("conv2d", x, (8 * channels, 1, 1, channels), 8 * channels)
    x = b.op("reduce_max", x, axis=1)
    return b.graph(layer("conv2d", x, (9 * channels + 3, 1, 1, 8 * channels), 9 * channels + 3))


GRAPH = network()
X = RNG.normal(size=GRAPH.inputs[0].shape).astype(FLOAT32)


@pytest.fixture(scope="module")
def alone():
    (expected,), y = evaluate(GRAPH, [X]), compile_graph(GRAPH).call(X)
    np.testing.assert_allclose(y, expected, atol=1e-5 * np.abs(expected).max())
    return y


@pytest.fixture(scope="module")
def shared():
    return compile_graph(GRAPH, threads=2).call


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_every_count_of_threads_gives_the_same_bits(alone, threads):
    call = compile_graph(GRAPH, threads=threads).call
    assert all(call(X).tobytes() == alone.tobytes() for _ in range(50))


def test_only_a_model_with_work_enough_takes_threads():
    cpu = replace(runnable(None), threads=4)
    assert [build_image(graph, cpu).threads for graph in (GRAPH, network(6, 8))] == [4, 1]


def test_callers_that_find_the_pool_taken_do_all_their_shares(alone, shared):
    with ThreadPoolExecutor(4) as callers:
        assert {y.tobytes() for y in callers.map(shared, [X] * 200)} == {alone.tobytes()}


def test_a_failure_in_any_share_is_raised():
    b, count = Builder(), 1 << 20
    graph = b.graph(b.op("intdiv", b.input(INT32, (count,)), b.input(INT32, (count,))))
    call, x = compile_graph(graph, threads=4).call, np.full(count, 6, INT32)
    for place in (0, count // 3, count - 1):
        divisors = np.where(np.arange(count) == place, 0, x // 2)
        with pytest.raises(ExecutionError, match="zero"):
            call(x, divisors)
    assert (call(x, x // 2) == 2).all()


def test_workers_flush_subnormals_only_if_their_caller_does():
    b, count = Builder(), 1 << 20
    graph = b.graph(b.op("mul", b.input(FLOAT32, (count,)), 0.5))
    flushing, keeping = (compile_graph(each, threads=2).call for each in (GRAPH, graph))
    x = np.full(count, 1e-38, FLOAT32)
    for _ in range(10):
        flushing(X)
        assert keeping(x).tobytes() == (x / 2).tobytes()


def test_no_function_of_the_pool_grows_its_stack_in_a_loop():
    for write in (pool_code._work, pool_code._share, pool_code._enter):
        _, after_first_branch = print_function(write()).body.split("br ", 1)
        assert "alloca" not in after_first_branch


def test_idle_workers_fall_asleep(shared):
    shared(X)
    slot = pool._workers().words[2 * SLOT_WORDS :]
    for _ in range(3000):
        if not slot[Slot.IS_ASLEEP]:
            time.sleep(0.01)
    assert slot[Slot.IS_ASLEEP]


def test_a_child_that_is_forked_while_the_pool_works_gets_a_pool_of_its_own(alone, shared):
    def call():
        assert shared(X).tobytes() == alone.tobytes()

    def child():
        assert not pool._workers().words[Pool.IS_TAKEN]
        for _ in range(20):
            call()

    with meanwhile(call):
        assert [in_child(child) for _ in range(4)] == [0] * 4
