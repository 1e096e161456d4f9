"""The generated function through which Python enters a model."""

import ctypes
import gc
import mmap
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnkiln.core.evaluate import evaluate
from nnkiln.core.text import from_text
from nnkiln.errors import ExecutionError
from nnkiln.ir.types import FLOAT32, INT8
from nnkiln.targets.native import compile_graph
from nnkiln.targets.native.code import compiler
from nnkiln.targets.native.runtime.entry import entry_code
from support.forking import in_child
from support.random_layers import RandomLayers

DIVISION = from_text("""graph main(%a: int64[2,3], %b: int64[]) {
    %q = intdiv(%a, %b)  @ 4 DIV
    return %q, %a, %q }""")
A, B = np.arange(6).reshape(2, 3), np.array(2)


def test_outputs_are_fresh_and_apart():
    call = compile_graph(DIVISION).call
    first, second = call(A, B), call(A, np.array(1))
    assert [y.tolist() for y in first] == [(A // 2).tolist(), A.tolist(), (A // 2).tolist()]
    assert all(y.flags.owndata and y.flags.writeable for y in (*first, *second))


def test_what_is_not_exactly_right_is_declined():
    call = compile_graph(DIVISION).call
    unaligned = np.frombuffer(bytes(49), np.int64, offset=1).reshape(2, 3)
    strided = np.zeros((2, 6), np.int64)[:, ::2]
    others = [A.tolist(), A.astype(">i8"), A.astype(np.uint64), A.T, A[None], A[:1], None]
    for wrong in (*others, unaligned, strided, np.ma.array(A)):
        assert call(wrong, B) is NotImplemented
    assert call() is call(A) is call(A, B, B) is NotImplemented
    assert call(A.astype(np.longlong), B)[0].tolist() == (A // 2).tolist()


def test_calls_leak_nothing_even_when_they_fail():
    call, zero = compile_graph(DIVISION).call, np.array(0)

    def calls():
        for _ in range(1000):
            call(A, B), call(A)
            with pytest.raises(ExecutionError, match=r"node 4 \(DIV\): integer division by zero"):
                call(A, zero)
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(A), sys.getrefcount(NotImplemented)

    np.testing.assert_allclose(calls(), calls(), atol=200)


def test_dropping_a_program_frees_it_without_the_collector():
    program = compile_graph(DIVISION)
    program.call(A, B)
    words = weakref.ref(program.call.__self__)
    del program
    assert words() is None


def test_threads_have_arenas_of_their_own():
    random = RandomLayers(1)
    graph = random.b.graph(random.residual(random.residual(random.input(INT8, (1, 40, 40, 32)))))
    call = compile_graph(graph).call
    inputs = [random.values(INT8, (1, 40, 40, 32)) for _ in range(4)]
    expected = [evaluate(graph, [x])[0] for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(call, inputs * 50)), expected * 50)


def test_the_caller_keeps_its_subnormal_numbers():
    random = RandomLayers(0)
    compile_graph(random.b.graph(random.convolution(random.image(FLOAT32)))).call(*random.arrays)
    assert (np.float32(1e-38) / np.float32(64)).tobytes() != bytes(4)


def test_a_program_outlives_the_cached_entry():
    """Of the entries made by threads that compile their first models together, one is cached."""
    entry = weakref.ref(entry_code().library)
    call = compile_graph(DIVISION).call
    entry_code.cache_clear()
    gc.collect()
    assert entry() is not None
    assert call(A, B)[0].tolist() == (A // 2).tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux maps memory")
def test_code_links_where_the_free_addresses_are_gigabytes_apart(monkeypatch):
    monkeypatch.setattr(compiler, "_LEAST_BATCH_CHARACTERS", 1)  # An object for each kernel.
    random = RandomLayers(1)
    graph = random.b.graph(random.residual(random.input(INT8, (1, 60, 60, 32))))
    (expected,) = evaluate(graph, random.arrays)
    c, size, page = ctypes.CDLL(None), ctypes.c_size_t, mmap.PAGESIZE
    c.mmap.restype = size

    def reserve(length):
        return c.mmap(None, size(length), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, size(0))

    def child():
        wall = reserve(100 << 32)
        assert wall != size(-1).value
        while reserve(page) > wall:
            pass
        for hole in range(1, 100):
            c.munmap(size(wall + (hole << 32)), size((1 + hole % 3) * page))
        np.testing.assert_array_equal(
            compile_graph(graph, threads=2).call(*random.arrays), expected
        )

    assert in_child(child) == 0
