"""Transfers and signals between three ranks."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnkiln.errors import ExecutionError
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.simulator.execution import Deadlock
from nnkiln.targets.ascend.verifier import verify
from support.ascend import covers, tile
from support.ascend_ranks import Ranks

VALUES = np.arange(1, 31, dtype=np.float32).reshape(3, 2, 5)
STAGED = tile(np.float32, [2, 5])


def on(rank, place):
    return replace(place, rank=rank % 3)


def clear():
    ranks = Ranks(3)
    window = ranks.holding(VALUES)
    (result,) = ranks.run(lambda r: [instruction("SHMEM_SET", window.part((1, r), (1, 2)))], window)
    expected = VALUES.copy()
    for rank in range(3):
        expected[rank, 1, rank : rank + 2] = 0
    assert_array_equal(result, expected)


def send(name):
    ranks = Ranks(3)
    source = ranks.holding(VALUES, "workspace")
    ring, total = ranks.holding(-VALUES), ranks.holding(100 * VALUES)
    sent = source if name == "SHMEM_PUT" else STAGED

    def code(rank):
        yield instruction("UB_COPY_IN", STAGED, source)
        yield instruction(name, on(rank + 1, ring), sent)
        yield instruction(name, on(1, total), sent, atomic="add")

    passed, added = ranks.run(code, ring, total)
    assert_array_equal(passed, np.roll(VALUES, 1, axis=0))
    assert_array_equal(added, 100 * VALUES + np.multiply.outer([0, 1, 0], VALUES.sum(axis=0)))


def fetch(name):
    ranks = Ranks(3)
    window, target = ranks.holding(VALUES), ranks.holding(-VALUES, "workspace")

    def code(rank):
        yield instruction(name, target if name == "SHMEM_GET" else STAGED, on(rank + 1, window))
        if name == "SHMEM_LOAD":
            yield instruction("UB_COPY_OUT", target, STAGED)

    assert_array_equal(*ranks.run(code, target), np.roll(VALUES, -1, axis=0))


def signal():
    ranks = Ranks(3)
    stored, counter = ranks.filled(np.int32, 2, value=9), ranks.filled(np.int32, 1, value=9)

    def code(rank):
        yield instruction("SHMEM_SIGNAL", on(rank + 1, stored), value=rank)
        yield instruction("SHMEM_SIGNAL", on(0, counter), value=10**rank, atomic="add")

    results = [each.tolist() for each in ranks.run(code, stored, counter)]
    assert results == [[[2, 2], [0, 0], [1, 1]], [[120], [9], [9]]]


def wait():
    """A sum that grows from the last rank to the first is right only if each waits for its turn."""
    ranks = Ranks(3)
    window, turn = ranks.holding(VALUES), ranks.filled(np.int32, 1)

    def code(rank):
        if rank < 2:
            yield instruction("SHMEM_WAIT_UNTIL", [turn] if rank else [], turn, value=7)
        if rank:
            yield instruction("SHMEM_PUT", on(rank - 1, window), window, atomic="add")
            yield instruction("SHMEM_SIGNAL", on(rank - 1, turn), value=7)

    for seed in (None, 0, 1, 2):
        sums, turns = ranks.run(code, window, turn, seed=seed)
        assert_array_equal(sums, VALUES[::-1].cumsum(axis=0)[::-1])
        assert turns.tolist() == [[7], [0], [0]]


CASES = {
    "SHMEM_SET": clear,
    **{name: functools.partial(send, name) for name in ("SHMEM_PUT", "SHMEM_STORE")},
    **{name: functools.partial(fetch, name) for name in ("SHMEM_GET", "SHMEM_LOAD")},
    "SHMEM_SIGNAL": signal,
    "SHMEM_WAIT_UNTIL": wait,
}


def test_every_opcode_has_a_case():
    covers({"shmem"}, CASES)


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    CASES[name]()


def test_a_counter_that_has_passed_the_value_is_a_deadlock():
    ranks = Ranks(1)
    counter = ranks.filled(np.int32, 1)
    code = [
        instruction("SHMEM_SIGNAL", counter, value=3, atomic="add"),
        instruction("SHMEM_WAIT_UNTIL", (), counter, value=2),
    ]
    with pytest.raises(Deadlock, match="to be 2, but it is 3"):
        ranks.run(lambda _: code)


def test_one_end_of_a_transfer_is_the_rank_itself():
    ranks = Ranks(3)
    window = ranks.holding(VALUES)
    with pytest.raises(ExecutionError, match="not on rank 1's"):
        ranks.run(lambda _: [instruction("SHMEM_PUT", on(2, window), on(1, window))])


def test_bad_signals_are_refused():
    ranks = Ranks(2)
    floats, words = ranks.filled(np.float32, 1), ranks.filled(np.int32, 1)
    bad = {
        "must be i32": instruction("SHMEM_SIGNAL", floats),
        "atomic must be": instruction("SHMEM_SIGNAL", words, atomic="max"),
        "value must be": instruction("SHMEM_WAIT_UNTIL", (), words, value=2**31),
        "its own window": instruction("SHMEM_WAIT_UNTIL", (), on(1, words), value=1),
    }
    findings = verify(ranks.program(lambda rank: () if rank else bad.values()))
    for words, finding in zip(bad, findings, strict=True):
        assert words in finding.message
