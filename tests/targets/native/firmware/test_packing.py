import numpy as np
import pytest

from nnkiln.targets.native.firmware.packing import bytes_in_use, pack


def random_uses(rng, steps):
    rows, size = rng.integers(1, 6), rng.integers(1, 20)
    first = np.sort(rng.integers(0, steps, rows))
    last = np.minimum(first + rng.integers(0, 8, rows), steps - 1)
    return np.stack([np.arange(rows) * size, np.arange(1, rows + 1) * size, first, last], axis=1)


@pytest.mark.parametrize("number", range(10))
def test_no_byte_has_two_owners_at_once(number):
    rng, steps = np.random.default_rng(number), 30
    uses = {name: random_uses(rng, steps) for name in range(25)}
    offsets, size = pack(uses, 4, enough=1 << 30)
    owners = np.zeros((steps, size), int)
    for name, parts in uses.items():
        assert offsets[name] % 4 == 0
        for start, end, first, last in parts:
            assert offsets[name] + end <= size
            owners[first : last + 1, offsets[name] + start : offsets[name] + end] += 1
    assert owners.max() == 1
    np.testing.assert_array_equal(bytes_in_use(uses, steps), owners.sum(axis=1))


def test_many_buffers_that_are_alive_together_lie_side_by_side():
    uses = {name: np.array([[0, 8, 0, 1]]) for name in range(400)}
    assert pack(uses, 4, enough=3200)[1] == 3200
