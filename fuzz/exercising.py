"""What is done with a damaged file. An `exercise` returns whether the model ran to its end."""

import contextlib
import math

import numpy as np

import nnkiln
from fuzz.damage import EDGES, pick
from nnkiln.ir.types import is_float

# A model with more input than this is compiled, but not run.
MOST_ELEMENTS = 1 << 20
WILD_FLOATS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, 3e38, -3e38, 2.0**31, -(2.0**63), 0.5]


def refusals():
    """An `nnkiln.Error` is a right answer. It ends the `with` block, but not the case."""
    return contextlib.suppress(nnkiln.Error)


def load(data, **options):
    return nnkiln.load(data, **options)


def compile(model, **options):
    return nnkiln.compile(model, threads=1, **options)


def exercise(data, rng):
    model = load(data)
    model.blockers()
    return run(compile(model), rng)


def run(executable, rng):
    inputs = random_inputs(executable.model, rng)
    if inputs is not None:
        executable(*inputs)
    return inputs is not None


def random_inputs(model, rng):
    """Often small enough to be valid as indices, and often hostile. None if they would be huge."""
    if sum(math.prod(max(n, 1) for n in x.shape) for x in model.inputs) > MOST_ELEMENTS:
        return None
    is_hostile = rng.random() < 0.4
    return [_random_array(rng, x.shape, x.dtype, is_hostile) for x in model.inputs]


def _random_array(rng, shape, dtype, is_hostile):
    with np.errstate(all="ignore"):
        if is_float(dtype):
            tame, wild = rng.normal(size=shape), rng.choice(WILD_FLOATS, shape)
        else:
            low, high = (-128, 128) if dtype.itemsize < 4 else (0, pick(rng, [1, 2, 4]))
            tame, wild = rng.integers(low, high, shape), rng.choice(EDGES, shape)
        share = pick(rng, [0.1, 1]) if is_hostile else 0
        chosen = np.where(rng.random(shape) < share, wild, tame)
        return np.array(chosen % 2 if dtype.kind == "b" else chosen).astype(dtype)
