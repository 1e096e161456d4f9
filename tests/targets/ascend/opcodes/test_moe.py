"""Each step of dispatch and combine by itself, against lists of who sends what to whom."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnkiln.errors import ExecutionError
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.verifier import verify
from support.ascend import covers
from support.ascend_ranks import Ranks

R, E, T, K, H, N = 3, 2, 4, 2, 5, 20
F32, I32, BF16 = np.float32, np.int32, ml_dtypes.bfloat16
TOKENS = np.arange(R * T * H, dtype=F32).reshape(R, T, H)
# Nobody chooses experts 0 and 3, and some tokens choose one expert twice.
CHOICES = np.random.default_rng(0).choice([1, 2, 4, 5], (R, T, K)).astype(I32)
S = T * K
ORIGINS = list(itertools.product(range(R), range(T), range(K)))


def sent(rank, expert, source):
    return [o for o in ORIGINS if o[0] == source and CHOICES[o] == rank * E + expert]


def delivered(payload, width, dtype):
    """The windows after dispatch, with -1 in the free slots."""
    windows = np.full((R, E, R, S, width), -1, dtype)
    for place in np.ndindex(R, E, R):
        for slot, origin in enumerate(sent(*place)):
            windows[place][slot] = payload(origin)
    return windows


def packed(payload, width, dtype):
    rows = np.full((R, N, width), -1, dtype)
    for rank in range(R):
        arrived = [origin for place in np.ndindex(E, R) for origin in sent(rank, *place)]
        rows[rank, : len(arrived)] = list(map(payload, arrived))
    return rows


ROW, TRIPLE = (lambda origin: TOKENS[origin[:2]], H, F32), (list, 3, I32)
COUNTS = np.array([len(sent(*place)) for place in np.ndindex(R, E, R)], I32).reshape(R, E, R)
TOTALS = COUNTS.reshape(R, -1).cumsum(axis=1, dtype=I32).reshape(R, E, R)


def flags_of(counts):
    flags = np.zeros((R, E, R, 128), I32)
    flags[..., 0], flags[..., 1] = 1, counts
    return flags


def gives(expected, name, *inputs, on=range(R), start=None, **attrs):
    """The outputs start as -1, or as `start`."""
    ranks = Ranks(R)
    outputs = [ranks.holding(x) for x in start or (np.full_like(x, -1) for x in expected)]
    it = instruction(name, outputs, *map(ranks.holding, inputs), **attrs)
    results = ranks.run(lambda rank: [it] * (rank in on), *outputs)
    for result, wanted in zip(results, expected, strict=True):
        assert_array_equal(result, wanted)


def send_to_routed(choices=CHOICES, slots=S):
    expected = [delivered(*each)[..., :slots, :] for each in (ROW, TRIPLE)]
    gives(expected, "SEND_TO_ROUTING_EXPERT", TOKENS, choices)


def send_to_shared():
    rows, origins = np.full((R, E, R, S, H), -1, F32), np.full((R, E, R, S, 3), -1, I32)
    rows[0, 0, 2, :T], origins[0, 0, 2, :T] = TOKENS[2], [(2, t, K) for t in range(T)]
    gives([rows, origins], "SEND_TO_SHARED_EXPERT", TOKENS, on=[2], shared_ranks=2, k=K)


def copy_to_local():
    rows, origins = np.full((R, N, H), -1, F32), np.full((R, N, 3), -1, I32)
    rows[:, :T], origins[:, :T] = TOKENS, [[(r, t, K) for t in range(T)] for r in range(R)]
    gives([rows, origins], "COPY_TO_LOCAL_EXPERT", TOKENS, k=K)


def set_flags():
    start = [np.zeros((R, E, R, 128), I32)]
    gives([flags_of(COUNTS)], "DISPATCH_SET_FLAG", CHOICES, start=start)
    with_shared = COUNTS.copy()
    with_shared[0, 0, 1:] = T
    gives([flags_of(with_shared)], "DISPATCH_SET_FLAG", CHOICES, start=start, shared_ranks=1)


def send_back(origins=None):
    numbered = np.arange(R * T * K * H, dtype=F32).reshape(R, T, K, H)
    rows = packed(numbered.__getitem__, H, F32)
    inputs = rows, packed(*TRIPLE) if origins is None else origins, COUNTS.sum(axis=2, dtype=I32)
    expected = [numbered, np.full((R, T), K - 1, I32)]
    gives(expected, "MOE_DISTRIBUTED_COMBINE_SEND", *inputs)


def combine():
    rng, signals = np.random.default_rng(1), np.full((R, T), 3, I32)
    rows, scales = rng.normal(size=(R, T, 3, H)).astype(BF16), rng.random((R, T, 3), F32)
    rows[0, 0, :, :2], scales[0, 0] = [[256, -256], [1, -1], [0, 0]], 1
    terms = rows.astype(F32) * scales[..., None]
    sums = terms[:, :, 0] + terms[:, :, 1] + terms[:, :, 2]
    rounded = ((sums.view(np.uint32) + 0x8000) >> 16).astype(np.uint16).view(BF16)
    assert rounded[0, 0, :2].tolist() == [258, -258]  # ties to even would give 256
    for expected in (sums, rounded):
        gives([expected], "MOE_DISTRIBUTED_COMBINE_RECEIVE", rows, scales, signals)


def pack(name, payload, totals=TOTALS, room=N):
    gives([packed(*payload)[:, :room]], name, delivered(*payload), totals)


CASES = {
    "SEND_TO_ROUTING_EXPERT": send_to_routed,
    "SEND_TO_SHARED_EXPERT": send_to_shared,
    "COPY_TO_LOCAL_EXPERT": copy_to_local,
    "DISPATCH_SET_FLAG": set_flags,
    "FFN_SCHED": lambda: gives([TOTALS], "FFN_SCHED", flags_of(COUNTS)),
    "FFN_BATCHING": lambda: pack("FFN_BATCHING", ROW),
    "FFN_COMBINEINFO": lambda: pack("FFN_COMBINEINFO", TRIPLE),
    "FFN_VALIDCNT": lambda: gives([COUNTS.sum(axis=2, dtype=I32)], "FFN_VALIDCNT", TOTALS),
    "MOE_DISTRIBUTED_COMBINE_SEND": send_back,
    "MOE_DISTRIBUTED_COMBINE_RECEIVE": combine,
}


def test_every_opcode_has_a_case():
    covers({"moe"}, CASES)


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    CASES[name]()


@pytest.mark.parametrize(
    ("message", "case"),
    [
        ("expert 6 is out of range", lambda: send_to_routed(CHOICES + 1)),
        ("expert -1 is out of range", lambda: send_to_routed(CHOICES - 2)),
        ("there is room for 1", lambda: send_to_routed(slots=1)),
        ("there is room for 2", lambda: pack("FFN_BATCHING", ROW, room=2)),
        ("it can send 0 to 8", lambda: pack("FFN_BATCHING", ROW, TOTALS + 9)),
        ("it can send 0 to 8", lambda: pack("FFN_BATCHING", ROW, -TOTALS)),
        ("count -1 is out of range", lambda: gives([TOTALS], "FFN_SCHED", flags_of(-1))),
        ("rank 3 is out of range", lambda: send_back(np.full((R, N, 3), [3, 0, 0], I32))),
        ("token 4 is out of range", lambda: send_back(np.full((R, N, 3), [0, 4, 0], I32))),
        ("k 2 is out of range", lambda: send_back(np.full((R, N, 3), [0, 0, 2], I32))),
    ],
)
def test_indices_and_counts_are_checked(message, case):
    with pytest.raises(ExecutionError, match=message):
        case()


def test_only_windows_of_other_ranks_are_reached():
    ranks = Ranks(R)
    flags = ranks.holding(flags_of(0), "workspace")
    it = instruction("DISPATCH_SET_FLAG", flags, ranks.holding(CHOICES))
    with pytest.raises(ExecutionError, match="is in no window"):
        ranks.run(lambda _: [it])


def test_operands_must_agree_in_their_sizes():
    ranks = Ranks(1)
    it = instruction("FFN_VALIDCNT", ranks.filled(I32, 3), ranks.filled(I32, 2, 1))
    (finding,) = verify(ranks.program(lambda _: [it]))
    assert finding.message == "output 1 must have the shape [2], not [3]"
