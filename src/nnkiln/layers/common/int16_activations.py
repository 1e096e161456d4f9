"""The engines' two forms of sigmoid and tanh for int16, whose results are in Q0.15.

They are NumPy functions of int64 arrays, which `table_of` and `look_up` make core ops of.
A number in Qk has k integer bits and 15 - k fraction bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import INT16, INT32, INT64, Array, limits
from nnkiln.layers.common.fixed_point import shift_right

_LOW, _HIGH = limits(INT16)

# The engines' table of 65536 * sigmoid(i / 24) is one above the nearest integer at these entries.
_RAISED_ENTRIES = (
    *(4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40),
    *(41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255),
)
SIGMOIDS = np.array(
    [round(65536 / (1 + math.exp(-i / 24))) + (i in _RAISED_ENTRIES) for i in range(256)], INT64
)


def table_of(curve: Callable[..., Array], *parameters: int) -> Value:
    """The results for all int16 arguments. Its name leads to the curve in `int16_arithmetic`."""
    results = curve(np.arange(_LOW, _HIGH + 1, dtype=INT64), *parameters)
    name = " ".join((curve.__name__, *map(str, parameters)))
    return constant(results.reshape(1, -1, 1), INT16, name)


def look_up(builder: Builder, x: Value, table: Value) -> Value:
    """`x` is an integer within the range of int16."""
    entries = builder.op("sub", builder.cast(x, INT32), _LOW)
    found = builder.op("gather", table, builder.reshape(entries, (1, x.type.size)))
    return builder.reshape(found, x.shape)


def interpolated_sigmoid(a: Array, multiplier: int, shift: int) -> Array:
    """The multiplier and the shift must make of `a` three times a number in Q3."""
    v = (a * multiplier + (1 << shift >> 1)) >> shift
    half = _interpolated(v, 9, beyond=32767 << 10)
    return np.where(v >= 0, half + 512, 2**25 - half + 511) >> 10


def interpolated_tanh(a: Array, multiplier: int, shift: int) -> Array:
    """Likewise and from the same table, since tanh(x) = 2 sigmoid(2x) - 1."""
    v = (a * multiplier + (1 << shift >> 1)) >> shift
    half = _interpolated(v, 8, beyond=65535 << 8)
    return np.asarray(np.where(v >= 0, half - 2**23 + 128, 2**23 - half + 127) >> 8)


def sigmoid_fixed_point(a: Array, integer_bits: int = 3) -> Array:
    """gemmlowp's 16-bit sigmoid: an exponential, and then a division by Newton's method."""
    positive = _shift_left(_reciprocal(_exp_of_negative(-np.abs(a), integer_bits)), 1)
    return np.asarray(np.select([a > 0, a < 0], [positive, _HIGH - positive], 2**14))


def tanh_fixed_point(a: Array, integer_bits: int = 3) -> Array:
    """gemmlowp's 16-bit tanh, as 2 / (1 + exp(-2a)) - 1."""
    twice = _reciprocal(_exp_of_negative(-np.abs(a), integer_bits + 1))
    return np.asarray(np.sign(a) * _shift_left(twice - 2**13, 2))


def _interpolated(v: Array, fraction_bits: int, beyond: int) -> Array:
    entry, fraction = np.divmod(np.abs(v), 1 << fraction_bits)
    left, right = (SIGMOIDS[np.minimum(entry + offset, 255)] for offset in (0, 1))
    return np.where(entry < 255, (left << fraction_bits) + fraction * (right - left), beyond)


def _exp_of_negative(a: Array, integer_bits: int) -> Array:
    """A Taylor series around -1/8 for what lies within 1/4, and a factor for each higher bit."""
    fraction_bits = 15 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    remainder = a % quarter - quarter
    t = _shift_left(remainder, integer_bits) + q0(1 / 8)
    square = _multiply(t, t)
    higher = shift_right(_multiply(square, square), 2) + _multiply(square, t)
    series = t + shift_right(_multiply(higher, q0(1 / 3)) + square, 1)
    centre = q0(math.exp(-1 / 8))
    result = np.minimum(centre + _multiply(centre, series), _HIGH)
    for power in range(-2, min(integer_bits, 5)):
        present = ((remainder - a) >> (fraction_bits + power)) & 1
        result = np.where(present, _multiply(result, q0(math.exp(-(2.0**power)))), result)
    return np.select([a == 0, a < -(32 << fraction_bits)], [_HIGH, 0], result)


def _reciprocal(a: Array) -> Array:
    """2 / (1 + a) in Q2, for a in Q0."""
    half = (a + 2**15) >> 1
    estimate = q0(12 / 17) + _multiply(half, q0(-8 / 17))
    for _ in range(3):
        error = 2**13 - _multiply(half, estimate)
        estimate = estimate + _shift_left(_multiply(estimate, error), 2)
    return estimate


def _multiply(a: Array | int, b: Array | int) -> Array:
    return np.asarray(np.minimum((np.multiply(a, b) + 2**14) >> 15, _HIGH))


def _shift_left(a: Array, count: int) -> Array:
    return np.asarray(np.clip(a << count, _LOW, _HIGH))


def q0(real: float) -> int:
    return round(real * 2**15)
