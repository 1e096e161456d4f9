"""A format's name and a number make one case, always the same."""

import functools

import numpy as np

import nnkiln
from fuzz import damage, exercising, formats, guards
from nnkiln import limits

_BYTE_LEVEL_SHARE = 0.25
# Small, so that a model which is merely large or endless is not taken for a hang.
LIMITS = nnkiln.Limits(
    tensor_bytes=1 << 20,
    arena_bytes=16 << 20,
    weight_bytes=16 << 20,
    folded_bytes=4 << 20,
    turns=50,
    seconds=0.5,
)


@functools.cache
def seeds_of(name):
    return formats.named(name).seeds()


def file_of(name, number):
    rng = np.random.default_rng([number, *name.encode()])
    data, mutations = damage.pick(rng, seeds_of(name)), formats.named(name).mutations
    if not mutations or rng.random() < _BYTE_LEVEL_SHARE:
        mutations = damage.MUTATIONS
    for _ in range(damage.pick(rng, [1, 1, 1, 2, 2, 4])):
        data = damage.pick(rng, mutations)(data, rng)
    return data


def run(name, number):
    """Whether the model executed."""
    data, exercise = file_of(name, number), getattr(formats.named(name), "exercise", None)
    guards.at_start = number % 4 == 3
    try:
        with limits.applied(LIMITS):
            return bool((exercise or exercising.exercise)(data, np.random.default_rng(number)))
    except nnkiln.Error:
        return False
