"""Whether a destination overlaps itself, against a list of its elements."""

import itertools
import random

import numpy as np
import pytest

from nnkiln.targets.stackvm.tensors import Window


def overlaps(shape, strides):
    return Window(0, np.dtype(np.float32), shape, strides).overlaps_itself()


def test_a_window_overlaps_itself_if_two_elements_have_one_offset():
    rng = random.Random(0)
    for _ in range(2000):
        shape = tuple(rng.randint(0, 4) for _ in range(rng.randint(0, 4)))
        strides = tuple(rng.randint(-12, 12) for _ in shape)
        indices = itertools.product(*map(range, shape))
        offsets = [sum(i * s for i, s in zip(index, strides, strict=True)) for index in indices]
        assert overlaps(shape, strides) == (len(set(offsets)) < len(offsets)), (shape, strides)


@pytest.mark.parametrize(
    ("strides", "expected"), [((2, 3), False), ((2, 4), True), ((1, 1), True), ((9, 0), True)]
)
def test_a_huge_window_is_not_listed(strides, expected):
    assert overlaps((2**40, 2), strides) == expected
