"""The error of each function of floats, in units in the last place, on every processor record.

The truth is the C library's long double function, rounded; for erf, its double one.
"""

import itertools
import math
import os
import platform
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.ir.types import FLOAT32, FLOAT64
from nnkiln.targets.native.processors import host
from support.native import every_processor, run_guarded

COUNT = 250 * int(os.environ.get("NNKILN_TEST_ROUNDS", "8"))

# The true function, and the greatest error allowed.
UNARY = {
    "exp": (np.exp, 1.5),
    "log": (np.log, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "erf": (np.vectorize(math.erf), 2),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
}
BINARY = {"pow": (np.power, 2), "atan2": (np.arctan2, 2.5), "remainder": (np.fmod, 0)}

every_type = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)


def landmarks(dtype):
    info = np.finfo(dtype)
    ends = [info.smallest_subnormal, info.smallest_normal, info.max, 1 + info.eps, 1 - info.epsneg]
    sizes = [0, 0.5, 1, 1.5, 2, 3, 2.0**info.nmant + 1, 2.0**100, math.inf, math.nan, *ends]
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


def any_bits(rng, dtype):
    return np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype)


@cache
def unary_operands(dtype):
    rng = np.random.default_rng(0)
    spread = [rng.uniform(-reach, reach, COUNT) for reach in (0.5, 2, 7, 110, 760, 3e6)]
    quarter_turns = np.rint(np.exp2(rng.uniform(0, 40, COUNT))) * (math.pi / 2)
    # Of all float64 and all float32, these lie nearest to a multiple of pi / 2.
    hardest = [6381956970095103 * 2.0**797, 16367173 * 2.0**72]
    near_one = 1 + rng.normal(size=COUNT) * np.exp2(rng.uniform(-50, 0, COUNT))
    parts = [*spread, quarter_turns, hardest, near_one, landmarks(dtype), any_bits(rng, dtype)]
    return [np.concatenate(parts, dtype=dtype)]


@cache
def binary_operands(dtype):
    rng = np.random.default_rng(0)
    reach = 1.1 * math.log(np.finfo(dtype).max)
    bases = [rng.uniform(0.5, 2, COUNT), np.abs(any_bits(rng, dtype)), rng.normal(1, 1e-5, COUNT)]
    divisors = rng.normal(size=COUNT).astype(dtype)
    pairs = [
        np.array(list(itertools.product(landmarks(dtype), repeat=2))).T,
        (any_bits(rng, dtype), any_bits(rng, dtype)),
        rng.normal(0, 3, (2, COUNT)),
        (rng.normal(0, 3, COUNT), rng.integers(-30, 30, COUNT)),
        (divisors * rng.integers(0, 1 << 24, COUNT), divisors),
        (any_bits(rng, dtype), rng.integers(1, 999, COUNT) * np.finfo(dtype).smallest_subnormal),
        # Powers from the least float to the greatest.
        *((base, rng.uniform(-reach, reach, COUNT) / np.log(base)) for base in bases),
    ]
    return [np.concatenate(side, dtype=dtype) for side in zip(*pairs, strict=True)]


def errors(got, exact):
    """Infinities count as the power of two after the greatest float."""
    info = np.finfo(got.dtype)
    beyond = np.longdouble(2) ** info.maxexp
    got, exact = (np.clip(x.astype(np.longdouble), -beyond, beyond) for x in (got, exact))
    exponent = np.frexp(np.maximum(np.abs(exact), info.smallest_normal))[1]
    return np.abs(got - exact) / np.ldexp(np.longdouble(1), exponent - 1 - info.nmant)


@every_processor
@every_type
@pytest.mark.parametrize(
    ("functions", "operands"), [(UNARY, unary_operands), (BINARY, binary_operands)], ids=["1", "2"]
)
@np.errstate(all="ignore")
def test_errors_and_special_values(cpu, dtype, functions, operands):
    assert np.finfo(np.longdouble).nmant > 52, f"{platform.machine()} has no long double"
    arrays, b = operands(dtype), Builder()
    inputs = [b.input(dtype, array.shape) for array in arrays]
    results = run_guarded(b.graph(*(b.op(op, *inputs) for op in functions)), cpu, arrays)
    for got, (op, (function, allowed)) in zip(results, functions.items(), strict=True):
        exact = function(*(array.astype(np.longdouble) for array in arrays))
        is_number = ~np.isnan(exact)
        wrong = np.isnan(got) == is_number
        wrong |= is_number & (np.signbit(got) != np.signbit(exact))
        wrong |= np.isinf(exact) & (got != exact)
        error = np.where(wrong, math.inf, np.where(is_number, errors(got, exact), 0))
        worst = error.argmax()
        at = [array[worst] for array in arrays]
        assert error[worst] <= allowed, f"{op}{at} is {exact[worst]}, not {got[worst]}"


@every_processor
@every_type
def test_limits_are_reached_exactly(cpu, dtype):
    x = np.array([-math.inf, -1e30, -800, 0, 800, 1e30, math.inf], dtype)
    b = Builder()
    source = b.input(dtype, x.shape)
    graph = b.graph(*(b.op(op, source) for op in ("sigmoid", "tanh", "erf", "exp")))
    sigmoid, tanh, erf, exp = (y.tolist() for y in run_guarded(graph, cpu, [x]))
    assert sigmoid == [0, 0, 0, 0.5, 1, 1, 1]
    assert tanh == erf == [-1, -1, -1, 0, 1, 1, 1]
    assert exp == [0, 0, 0, 1, math.inf, math.inf, math.inf]


@every_type
@every_processor
def test_small_whole_powers_are_exact(cpu, dtype):
    """A power that is cast to an integer must not fall just short."""
    x, b = np.arange(-12, 13).astype(dtype), Builder()
    source = b.input(dtype, x.shape)
    graph = b.graph(*(b.op("pow", source, n) for n in range(7)), b.op("pow", 2, source))
    *powers, of_two = run_guarded(graph, cpu, [x])
    for n, got in enumerate(powers):
        assert got.tolist() == [int(base) ** n for base in x]
    assert of_two.tolist() == [2.0 ** int(n) for n in x]


@every_type
@np.errstate(all="ignore")
def test_a_square_root_without_the_instruction_is_correctly_rounded(dtype):
    (operands,), b = unary_operands(dtype), Builder()
    # The roots that are hardest to round are those of a square's neighbours.
    squares = operands * np.nextafter(operands, math.inf)
    tiny = np.arange(COUNT, dtype=dtype) * np.finfo(dtype).smallest_subnormal
    x = np.concatenate([operands, squares, operands**2, tiny])
    graph = b.graph(b.op("sqrt", b.input(dtype, x.shape)))
    (got,) = run_guarded(graph, replace(host(), square_roots=()), [x])
    np.testing.assert_array_equal(got, np.sqrt(x))
    assert (np.signbit(got) == np.signbit(x))[x >= 0].all()
