"""The curves of `int16_activations` as core ops on int32, for memories too small for its tables."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import INT16, INT32, UINT8, UINT16, limits
from nnkiln.layers.common import int16_activations as curves
from nnkiln.layers.common.int16_activations import SIGMOIDS, q0

_HIGH = limits(INT16)[1]
_LAST_ENTRY = len(SIGMOIDS) - 1
# With a multiplier of more than 15 bits, any larger argument saturates too, and might overflow.
_SATURATING = 1 << 12


def _interpolated_sigmoid(b: Builder, a: Value, multiplier: int, shift: int) -> Value:
    v = _scaled(b, a, multiplier, shift)
    upper = _rounded(b, _interpolated(b, v, 9, beyond=32767 << 10), 10)
    return b.op("select", b.op("greater", 0, v), b.op("sub", 1 << 15, upper), upper)


def _interpolated_tanh(b: Builder, a: Value, multiplier: int, shift: int) -> Value:
    v = _scaled(b, a, multiplier, shift)
    size = b.op("sub", _rounded(b, _interpolated(b, v, 8, beyond=65535 << 8), 8), 1 << 15)
    return _with_sign(b, size, v)


def _fixed_point_sigmoid(b: Builder, a: Value) -> Value:
    upper = _raised(b, _reciprocal(b, _exp_of_minus(b, b.op("abs", a), 3)), 1)
    either = b.op("select", b.op("greater", 0, a), b.op("sub", _HIGH, upper), upper)
    return b.op("select", b.op("equal", a, 0), 1 << 14, either)


def _fixed_point_tanh(b: Builder, a: Value, integer_bits: int) -> Value:
    twice = _reciprocal(b, _exp_of_minus(b, b.op("abs", a), integer_bits + 1))
    signed = _with_sign(b, _raised(b, b.op("sub", twice, 1 << 13), 2), a)
    return b.op("select", b.op("equal", a, 0), 0, signed)


# By the name of the curve. Each takes a builder, the argument and the curve's parameters.
ARITHMETIC: dict[str, Callable[..., Value]] = {
    curves.interpolated_sigmoid.__name__: _interpolated_sigmoid,
    curves.interpolated_tanh.__name__: _interpolated_tanh,
    curves.sigmoid_fixed_point.__name__: _fixed_point_sigmoid,
    curves.tanh_fixed_point.__name__: _fixed_point_tanh,
}


def _scaled(b: Builder, a: Value, multiplier: int, shift: int) -> Value:
    if multiplier > _HIGH:
        a = b.op("clamp", a, low=-_SATURATING, high=_SATURATING)
    return _rounded(b, b.op("mul", a, multiplier), shift)


def _interpolated(b: Builder, v: Value, fraction_bits: int, beyond: int) -> Value:
    size = b.op("abs", v)
    entry = b.op("clamp", b.op("arithmetic_right_shift", size, fraction_bits), low=0, high=255)
    slopes = np.diff(SIGMOIDS, append=SIGMOIDS[-1])
    left, slope = (
        b.cast(b.op("table", b.cast(entry, UINT8), constant(entries, UINT16)), INT32)
        for entries in (SIGMOIDS, slopes)
    )
    rise = b.op("mul", slope, b.op("bitwise_and", size, (1 << fraction_bits) - 1))
    between = b.op("add", b.op("logical_left_shift", left, fraction_bits), rise)
    return b.op("select", b.op("equal", entry, _LAST_ENTRY), beyond, between)


def _exp_of_minus(b: Builder, size: Value, integer_bits: int) -> Value:
    """For a size above 0, which is some quarters and a remainder in (0, 1/4]."""
    quarter_bits = 13 - integer_bits
    quarters = b.op("arithmetic_right_shift", b.op("sub", size, 1), quarter_bits)
    remainder = b.op("sub", size, b.op("logical_left_shift", quarters, quarter_bits))
    t = b.op("sub", q0(1 / 8), b.op("logical_left_shift", remainder, integer_bits))
    square = _product(b, t, t)
    higher = b.op("add", _rounded(b, _product(b, square, square), 2), _product(b, square, t))
    curved = b.op("add", _product(b, higher, q0(1 / 3)), square)
    series, centre = b.op("add", t, _rounded(b, curved, 1)), q0(math.exp(-1 / 8))
    result = b.op("minimum", b.op("add", _product(b, series, centre), centre), _HIGH)
    for bit in range(min(integer_bits, 5) + 2):
        is_absent = b.op("equal", b.op("bitwise_and", quarters, 1 << bit), 0)
        lowered = _product(b, result, q0(math.exp(-(2.0**bit) / 4)))
        result = b.op("select", is_absent, result, lowered)
    if integer_bits > 5:
        return b.op("select", b.op("greater", quarters, 4 * 32 - 1), 0, result)
    return result


def _reciprocal(b: Builder, a: Value) -> Value:
    """2 / (1 + a) in Q2, for a in Q0."""
    half = b.op("arithmetic_right_shift", b.op("add", a, 1 << 15), 1)
    estimate = b.op("add", _product(b, half, q0(-8 / 17)), q0(12 / 17))
    for _ in range(3):
        error = b.op("sub", 1 << 13, _product(b, half, estimate))
        estimate = b.op("add", estimate, b.op("mul", _product(b, estimate, error), 4))
    return estimate


def _product(b: Builder, x: Value, y: Value | int) -> Value:
    return _rounded(b, b.op("mul", x, y), 15)


def _rounded(b: Builder, x: Value, count: int) -> Value:
    """Shifted right, with ties up."""
    return b.op("arithmetic_right_shift", b.op("add", x, 1 << count >> 1), count)


def _raised(b: Builder, x: Value, count: int) -> Value:
    return b.op("minimum", b.op("logical_left_shift", x, count), _HIGH)


def _with_sign(b: Builder, size: Value, like: Value) -> Value:
    return b.op("select", b.op("greater", 0, like), b.op("sub", 0, size), size)
