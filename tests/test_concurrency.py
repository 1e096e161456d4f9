"""Executables among a program's threads and processes."""

import itertools
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import nnkiln
from nnkiln import specialisation
from nnkiln.targets.native.code.compiler import Compiler
from nnkiln.targets.native.code.machine import host_machine
from support.endurance import compile_and_drop, counter_model, lookup_model
from support.forking import in_child, meanwhile

TABLE = np.arange(32, dtype=np.float32).reshape(8, 4)
# Large enough that a call lets go of the GIL.
ONES = np.ones(1 << 16, np.float32)


@pytest.fixture
def interval():
    """A switch interval that does not survive being set to what Python reports."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.0009995)
    yield sys.getswitchinterval()
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("target", ["native", "reference"])
def test_threads_get_their_own_answers_and_errors_as_shapes_change(
    target, interval, monkeypatch, tmp_path
):
    monkeypatch.setenv("NNKILN_CACHE", str(tmp_path))
    monkeypatch.setattr(specialisation, "_MOST_SPECIALISATIONS", 3)
    table = np.arange(8 * 4096, dtype=np.float32).reshape(8, -1)
    run = nnkiln.compile(lookup_model(table), target=target)

    def calls(number):
        rng = np.random.default_rng(number)
        for turn in range(60):
            # The rare sizes drop programs that other threads are running.
            rows = rng.integers(0, 9, 3 + number if turn == 30 else 1 + turn % 2)
            if rows.max() == 8:
                with pytest.raises(nnkiln.ExecutionError):
                    run(rows)
            else:
                assert np.array_equal(run(rows), table[rows])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(calls, range(4)))
    assert sys.getswitchinterval() == interval


def test_threads_take_turns_with_the_variables():
    count = nnkiln.compile(counter_model(ONES.size))
    with ThreadPoolExecutor(4) as threads:
        seen = list(threads.map(lambda _: (y := count(ONES)).min() + y.max(), range(400)))
    assert sorted(seen) == list(range(2, 802, 2))


def test_threads_compile_at_once(interval, monkeypatch, tmp_path):
    monkeypatch.setenv("NNKILN_CACHE", str(tmp_path))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(compile_and_drop, [0, 0, 1, 2, 1, 3, 0, 2]))
    assert sys.getswitchinterval() == interval


def test_the_switch_interval_is_short_until_the_last_compiler_ends(interval):
    first, second = Compiler(host_machine()), Compiler(host_machine())
    first.__enter__()
    with second:
        first.__exit__()
        assert sys.getswitchinterval() < interval
    assert sys.getswitchinterval() == interval


def test_the_switch_interval_is_restored_after_ctrl_c_while_waiting_for_llvm(interval, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", interrupted)
    with pytest.raises(KeyboardInterrupt), Compiler(host_machine()):
        pass
    assert sys.getswitchinterval() == interval


def test_a_switch_interval_that_is_chosen_during_a_compilation_stays(interval):
    with Compiler(host_machine()):
        sys.setswitchinterval(0.125)
    assert sys.getswitchinterval() == pytest.approx(0.125)


def test_a_fork_finds_the_variables_between_two_calls():
    count = nnkiln.compile(counter_model(ONES.size))

    def child():
        first, second = count(ONES), count(ONES)
        assert first.min() == first.max() == second.min() - 1 == second.max() - 1

    with meanwhile(lambda: count(ONES), lambda: count(ONES)):
        assert [in_child(child) for _ in range(5)] == [0] * 5


def test_a_fork_while_threads_compile_leaves_a_child_that_compiles(interval):
    run, numbers = nnkiln.compile(lookup_model(TABLE)), itertools.count(1)

    def new_shape():
        rows = np.arange(next(numbers)) % 8
        assert np.array_equal(run(rows), TABLE[rows])

    def child():
        assert sys.getswitchinterval() == interval
        new_shape()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(compile_and_drop, 0).result()

    with meanwhile(new_shape, lambda: compile_and_drop(next(numbers))):
        assert [in_child(child) for _ in range(3)] == [0] * 3


def test_a_fork_waits_for_the_imports_of_the_first_compilation(tmp_path):
    script = """
import os, signal, sys, threading, time, nnkiln
signal.alarm(120)
def answer():
    return nnkiln.compile(sys.argv[1])([2]).tolist()
threading.Thread(target=answer).start()
while "nnkiln.layers" not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(60)
    print(answer(), flush=True)
    os._exit(0)
os.wait()
"""
    (path := tmp_path / "lookup.onnx").write_bytes(lookup_model(TABLE))
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, path]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (ended.stdout, ended.stderr) == (f"{TABLE[[2]].tolist()}\n", "")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_executable_runs_in_a_pool_of_processes(method):
    run = nnkiln.compile(lookup_model(TABLE))
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        assert np.array_equal(workers.submit(run, [1, 7]).result(120), TABLE[[1, 7]])
        with pytest.raises(nnkiln.ExecutionError, match="outside an axis"):
            workers.submit(run, [1, 8]).result(120)
