import itertools

import numpy as np

from nnkiln.passes.arena import Lifetime, plan_arena


def test_buffers_that_are_alive_together_never_overlap():
    rng = np.random.default_rng(0)
    for _ in range(50):
        starts = rng.integers(20, size=30).tolist()
        lifetimes = [
            Lifetime(int(rng.integers(1, 999)), i, i + int(rng.integers(6))) for i in starts
        ]
        offsets, size = plan_arena(lifetimes, 16)
        placed = list(zip(offsets, lifetimes, strict=True))
        assert all(at % 16 == 0 and at + life.nbytes <= size for at, life in placed)
        for (i, a), (j, b) in itertools.combinations(placed, 2):
            if a.first <= b.last and b.first <= a.last:
                assert i + a.nbytes <= j or j + b.nbytes <= i


def test_a_chain_needs_only_its_largest_pair():
    sizes = [160, 640, 320, 320, 16]
    assert plan_arena([Lifetime(n, i, i + 1) for i, n in enumerate(sizes)], 16)[1] == 960


def test_a_crowd_of_buffers_is_placed_without_overlap_or_much_waste():
    rng = np.random.default_rng(0)
    sizes, firsts, lengths = (rng.integers(0, most, 3000) for most in (40, 3000, 1000))
    sizes, lasts = 8 * sizes, firsts + lengths
    lifetimes = [Lifetime(*each) for each in np.stack([sizes, firsts, lasts], 1).tolist()]
    offsets, total = plan_arena(lifetimes, 8)
    starts = np.array(offsets)
    ends = starts + sizes
    together = (firsts[:, None] <= lasts) & (firsts <= lasts[:, None])
    share_bytes = np.maximum.outer(starts, starts) < np.minimum.outer(ends, ends)
    assert np.array_equal(together & share_bytes, np.diag(sizes > 0))
    most_alive = max(sizes[(firsts <= step) & (step <= lasts)].sum() for step in firsts)
    assert ends.max() == total <= 1.25 * most_alive
