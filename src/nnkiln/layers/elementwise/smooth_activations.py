"""The activations that curve: LOGISTIC, TANH, HARD_SWISH, ELU and GELU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.control import composite
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import FLOAT64, INT8, INT16, Array, limits
from nnkiln.layers.common import fixed_point
from nnkiln.layers.common import int16_activations as curves
from nnkiln.layers.common.floats import in_float32
from nnkiln.layers.common.lookup import (
    LIBRARY_NOTE,
    correctly_rounded,
    every_step,
    look_up,
    sample,
)
from nnkiln.layers.common.quantized import (
    check_quantized_as,
    check_symmetric,
    integer_scale,
    scale_exponent,
)
from nnkiln.layers.table import Layer, Operand, for_each, layer_op

_TYPES = for_each("T -> T", "float32 float16 bfloat16 int8 uint8 int16")
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

_exp, _expm1, _tanh = map(correctly_rounded, (np.exp, np.expm1, np.tanh))
_erfc = correctly_rounded(np.vectorize(math.erfc, otypes=[FLOAT64]))


@layer_op("LOGISTIC", "input", _TYPES, note=LIBRARY_NOTE)
def logistic(layer: Layer, x: Operand) -> Value:
    builder = layer.builder
    if not x.is_integer:
        return in_float32(builder, functools.partial(builder.op, "sigmoid"), x.value)
    if x.dtype == INT16:
        return _of_int16(layer, x, curves.interpolated_sigmoid, exact_exponents=(-12,))
    if (x.dtype, layer.rounding) == (INT8, "micro"):
        check_quantized_as(layer.output, 256, -128)
        return look_up(layer, x, fixed_point.shift_right(fixed_point.sigmoid(_in_q4(x)), 23))
    return sample(layer, x, lambda v: 1 / (1 + _exp(-v)))


@layer_op("TANH", "input", _TYPES, note=LIBRARY_NOTE)
def tanh(layer: Layer, x: Operand) -> Value:
    builder = layer.builder
    if not x.is_integer:
        return in_float32(builder, functools.partial(builder.op, "tanh"), x.value)
    if x.dtype == INT16:
        return _of_int16(layer, x, curves.interpolated_tanh, exact_exponents=(-12, -11))
    if (x.dtype, layer.rounding) == (INT8, "micro"):
        check_quantized_as(layer.output, 128, 0)
        return look_up(layer, x, fixed_point.shift_right(fixed_point.tanh(_in_q4(x)), 24))
    return sample(layer, x, _tanh)


def _of_int16(
    layer: Layer, x: Operand, curve: Callable[..., Array], exact_exponents: tuple[int, ...]
) -> Value:
    """The input is scaled by a 15-bit multiplier. A scale near certain powers of two is rounded."""
    check_symmetric(x)
    check_quantized_as(layer.output, 32768, 0)
    exponent = scale_exponent(x)
    scale = 2.0**exponent if exponent is not None and exponent in exact_exponents else x.scale
    # From this multiplier on, one step saturates the result.
    multiplier, shift = min(3 * 4096 * scale, 2.0**18), 0
    while multiplier <= 32767 / 2 and shift < 31:
        multiplier, shift = 2 * multiplier, shift + 1
    return curves.look_up(layer.builder, x.value, curves.table_of(curve, int(multiplier), shift))


def _in_q4(x: Operand) -> Array:
    """Each real value of a byte as Micro has it, and the extremes for those out of its reach."""
    steps = every_step(x)
    multiplier, shift = map(int, integer_scale(x.scale * 2**27))
    left, right = max(31 - shift, 0), max(shift - 31, 0)
    radius = (15 << 27) >> left
    scaled = fixed_point.shift_right(
        fixed_point.multiply(np.clip(steps, -radius, radius) << left, multiplier), right
    )
    return np.select([steps <= -radius, steps >= radius], [1 - 2**31, 2**31 - 1], scaled)


@layer_op("HARD_SWISH", "input", for_each("T -> T"))
def hard_swish(layer: Layer, x: Operand) -> Value:
    if x.is_integer:
        return look_up(layer, x, _hard_swish_steps(layer, x))
    op = layer.builder.op
    gate = op("clamp", op("add", op("mul", x.value, 1 / 6), 0.5), low=0.0, high=1.0)
    return op("mul", x.value, gate)


def _hard_swish_steps(layer: Layer, x: Operand) -> Array:
    """The engines compute in int16, on the input shifted left by 7."""
    number = np.float64 if layer.rounding == "micro" else np.float32
    with np.errstate(all="ignore"):
        fine_scale = number(x.scale) / 128
        to_output, to_gate = fine_scale / number(layer.output.scale), fine_scale / (3 / 32768)
    if not to_output < 1 or not np.isfinite(to_gate):
        raise GraphError(
            f"the input's scale, {x.scale:g}, is too large for the output's, {layer.output.scale:g}"
        )
    fine = every_step(x) << 7

    def saturated(a: Array) -> Array:
        return np.clip(a, *limits(INT16))

    def times(a: Array, scale: float) -> tuple[Array, int]:
        """The product with the scale's mantissa, and the scale's exponent."""
        multiplier, shift = map(int, integer_scale(scale))
        mantissa = min((multiplier + (1 << 15)) >> 16, 32767)
        return saturated((a * mantissa + (1 << 14)) >> 15), 31 - shift

    gate, exponent = times(fine, float(to_gate))
    if exponent > 0:
        gate = saturated(2 * times(saturated(fine << (exponent - 1)), float(to_gate))[0])
    else:
        gate = fixed_point.shift_right(gate, -exponent)
    value, exponent = times(fine, float(to_output))
    gated = ((gate + 32768) >> 1) * value
    return fixed_point.shift_right(np.sign(gated) * (np.abs(gated) >> 15), max(-exponent, 0))


@layer_op("ELU", "input", for_each("T -> T", "float32 int8"), note=LIBRARY_NOTE)
def elu(layer: Layer, x: Operand) -> Value:
    if x.is_integer:
        below = (lambda v: _exp(v) - 1) if layer.rounding == "micro" else _expm1
        return sample(layer, x, lambda v: np.where(v < 0, below(v), v))
    op = layer.builder.op
    return op("select", op("greater", 0, x.value), op("sub", op("exp", x.value), 1), x.value)


@layer_op(
    "GELU", "input", for_each("T -> T", "float32 float16 int8 uint8 int16"), note=LIBRARY_NOTE
)
def gelu(layer: Layer, x: Operand) -> Value:
    approximate = layer.options.get("approximate", False)
    if x.is_integer:
        return sample(layer, x, _approximate_gelu if approximate else _gelu)

    def meaning(body: Builder, values: Value) -> Value:
        return in_float32(body, functools.partial(_float_gelu, body, approximate), values)

    return composite(layer.builder, "gelu_tanh" if approximate else "gelu", meaning, x.value)


def _gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * _erfc(x * -math.sqrt(0.5)))


def _approximate_gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + _tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x))))


def _float_gelu(builder: Builder, approximate: bool, x: Value) -> Value:
    op = builder.op
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2 * u).
        cubic = op("mul", op("mul", x, x), 2 * _GELU_SLOPE * _GELU_CUBIC)
        gate = op("sigmoid", op("mul", x, op("add", cubic, 2 * _GELU_SLOPE)))
    else:
        gate = op("add", op("mul", op("erf", op("mul", x, math.sqrt(0.5))), 0.5), 0.5)
    return op("mul", x, gate)
