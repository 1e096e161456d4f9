"""SOFTMAX and LOG_SOFTMAX, over the last axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.control import composite
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, Array, DType, limits
from nnkiln.layers.common import fixed_point
from nnkiln.layers.common.floats import in_float32
from nnkiln.layers.common.lookup import correctly_rounded, int16_table, interpolate
from nnkiln.layers.common.quantized import check_quantized_as, integer_scale, rescale
from nnkiln.layers.table import Layer, Operand, for_each, layer_op

# The exponentials of bytes are summed in Q12, where this is 1.
_ONE = 1 << 19
# In Q5. The log-probabilities of a byte end here.
_SIXTEEN = 1 << 30
_NOTE = "A quantised row whose sum makes the engines abort or overflow gets the right result."


@layer_op(
    "SOFTMAX",
    "input",
    [*for_each("T -> T", "float32 float16 int8 uint8 int16"), "int8|uint8 -> int16"],
    note=_NOTE,
)
def softmax(layer: Layer, x: Operand) -> Value:
    beta, output = layer.options.get("beta", 0.0), layer.output
    if not math.isfinite(beta) or (x.is_integer and beta < 0):
        raise GraphError(f"beta cannot be {beta:g}")
    if not x.is_integer:
        return _composite(layer, "softmax", x, _float_softmax, beta)
    if x.dtype == INT16:
        check_quantized_as(output, 32768, 0)
        return _composite(layer, "softmax", x, _int16_softmax, beta * x.scale, layer.rounding)
    # Results always span their type. The engines hold only int8 outputs to that.
    if output.dtype == INT8:
        check_quantized_as(output, 256, -128)
    return _composite(layer, "softmax", x, _byte_softmax, beta * x.scale, output.dtype)


@layer_op("LOG_SOFTMAX", "input", for_each("T -> T"), note=_NOTE)
def log_softmax(layer: Layer, x: Operand) -> Value:
    if layer.options.get("precise_near_zero"):
        return _composite(layer, "log_softmax", x, _precise_log_softmax)
    if not x.is_integer:
        return _composite(layer, "log_softmax", x, _float_log_softmax)
    check_quantized_as(layer.output, 16, limits(x.dtype)[1])
    return _composite(layer, "log_softmax", x, _byte_log_softmax, x.scale)


def _composite(
    layer: Layer, name: str, x: Operand, build: Callable[..., Value], *parameters: object
) -> Value:
    if not x.shape or not x.shape[-1]:
        raise GraphError(f"the input's shape is {list(x.shape)}, so it has no row to normalise")

    def meaning(body: Builder, logits: Value) -> Value:
        function = functools.partial(build, body, *parameters)
        return function(logits) if x.is_integer else in_float32(body, function, logits)

    return composite(layer.builder, name, meaning, x.value)


def _reduce(builder: Builder, op: str, x: Value) -> Value:
    return builder.op(op, x, axis=len(x.shape) - 1)


def _float_softmax(builder: Builder, beta: float, x: Value) -> Value:
    exponent = builder.op("sub", x, _reduce(builder, "reduce_max", x))
    if beta != 1:
        exponent = builder.op("mul", exponent, beta)
    powers = builder.op("exp", exponent)
    return builder.op("divide", powers, _reduce(builder, "reduce_sum", powers))


def _float_log_softmax(builder: Builder, x: Value) -> Value:
    exponent = builder.op("sub", x, _reduce(builder, "reduce_max", x))
    total = _reduce(builder, "reduce_sum", builder.op("exp", exponent))
    return builder.op("sub", exponent, builder.op("log", total))


def _precise_log_softmax(builder: Builder, x: Value) -> Value:
    exponent = builder.op("sub", x, _reduce(builder, "reduce_max", x))
    powers = builder.op("exp", exponent)
    total = _reduce(builder, "reduce_sum", powers)
    return builder.op("sub", exponent, log_of_sum(builder, total, powers, len(x.shape) - 1))


def log_of_sum(builder: Builder, total: Value, terms: Value, axis: int) -> Value:
    """log(total), with the digits of the small terms that a term of 1 has rounded away."""
    op = builder.op
    ones = builder.cast(op("equal", terms, 1), terms.dtype)
    others = op("reduce_sum", op("sub", terms, ones), axis=axis)
    excess = op("add", others, op("sub", op("reduce_sum", ones, axis=axis), 1))
    lost = op("sub", builder.reshape(excess, total.shape), op("sub", total, 1))
    is_near_one = op("equal", op("floor", total), 1)
    return op("add", op("log", total), op("select", is_near_one, op("divide", lost, total), 0))


def _byte_softmax(builder: Builder, scale: float, dtype: DType, x: Value) -> Value:
    op = builder.op
    powers = _powers(builder, op("sub", _reduce(builder, "reduce_max", x), x), scale)
    terms = op("arithmetic_right_shift", powers, 12, round=True)
    mantissa, zeros = _normalized_sums(builder, terms, _ONE)
    reciprocal = fixed_point.half_reciprocal(builder, mantissa)
    # The total is 2 * mantissa * 2**(12 - zeros), and the result has all its bits as fraction.
    bits = 8 * dtype.itemsize
    shift = op("sub", 43 - bits, zeros)
    if x.shape[-1] >= 2 << bits:
        # From this sum on, every probability is at most half a step. The engines abort there.
        reciprocal = op("select", op("greater", shift, 31), 0, reciprocal)
    shares = fixed_point.product(builder, powers, reciprocal)
    steps = op("arithmetic_right_shift", shares, shift, round=True)
    return rescale(builder, steps, 1.0, dtype, output_zp=limits(dtype)[0])


def _byte_log_softmax(builder: Builder, scale: float, x: Value) -> Value:
    op = builder.op
    distance = op("sub", _reduce(builder, "reduce_max", x), x)
    terms = op("arithmetic_right_shift", _powers(builder, distance, scale), 12, round=True)
    total, halvings = _row_sums(builder, terms, _ONE)
    log_total = fixed_point.logarithm(builder, total)
    if halvings:
        log_total = op("add", log_total, op("mul", halvings, round(math.log(2) * 2**26)))
    exponents, within_reach = _exponents(scale, x.dtype)
    sizes = np.where(within_reach, np.minimum(-exponents, _SIXTEEN), _SIXTEEN)
    size = op("table", distance, constant(sizes, INT32))
    size = op("add", size, op("minimum", log_total, _SIXTEEN - 1))
    steps = op("negate", op("arithmetic_right_shift", size, 22, round=True))
    return rescale(builder, steps, 1.0, x.dtype, output_zp=limits(x.dtype)[1])


def _int16_softmax(builder: Builder, scale: float, rounding: str, x: Value) -> Value:
    op = builder.op
    precision = FLOAT32 if rounding == "micro" else FLOAT64
    # The tables span exp on [-10, 0] and 1 / (1 + v) on [0, 1].
    exp = int16_table(correctly_rounded(np.exp), precision, 10 / 65535, 32767, 2 / 65535)
    inverse = int16_table(lambda v: 1 / (1 + v), precision, 1 / 65535, -32768, 2 / 65535)
    greatest = builder.cast(_reduce(builder, "reduce_max", x), INT32)
    difference = op("sub", builder.cast(x, INT32), greatest)
    exponent = rescale(builder, difference, scale / (10 / 65535), INT16, output_zp=32767)
    powers = interpolate(builder, exponent, exp)
    mantissa, zeros = _normalized_sums(builder, powers, 1 << 15)
    fraction = op("arithmetic_right_shift", mantissa, 14, round=True)
    position = rescale(builder, fraction, 1.0, INT16, input_zp=3 << 15)
    shares = op("mul", powers, interpolate(builder, position, inverse))
    shift = op("sub", 31, op("maximum", zeros, 0))
    steps = op("arithmetic_right_shift", shares, shift, round=True)
    return builder.cast(op("clamp", steps, low=0, high=32767), INT16)


def _row_sums(builder: Builder, terms: Value, largest: int) -> tuple[Value, Value | None]:
    """The sums as int32 and, if the rows are long enough to overflow, how often each was halved."""
    if terms.shape[-1] * largest <= limits(INT32)[1]:
        return _reduce(builder, "reduce_sum", terms), None
    total = _reduce(builder, "reduce_sum", builder.cast(terms, INT64))
    halvings = builder.op("maximum", builder.op("sub", 33, builder.op("clz", total)), 0)
    halved = builder.op("arithmetic_right_shift", total, halvings)
    return builder.cast(halved, INT32), builder.cast(halvings, INT32)


def _normalized_sums(builder: Builder, terms: Value, largest: int) -> tuple[Value, Value]:
    """Each sum's mantissa and leading zeros in 32 bits, which are negative if it needs more."""
    total, halvings = _row_sums(builder, terms, largest)
    mantissa, zeros = fixed_point.normalized(builder, total)
    return mantissa, builder.op("sub", zeros, halvings) if halvings else zeros


def _powers(builder: Builder, distance: Value, scale: float) -> Value:
    """exp(-scale * distance) in Q0."""
    exponents, within_reach = _exponents(scale, distance.dtype)
    powers = np.where(within_reach, fixed_point.exp_of_negative(exponents), 0)
    return builder.op("table", distance, constant(powers, INT32))


def _exponents(scale: float, dtype: DType) -> tuple[Array, Array]:
    """-scale * distance in Q5, and where that is defined, for distances that wrap to `dtype`."""
    multiplier, shift = map(int, integer_scale(min(scale * 2**26, 2**31 - 1)))
    left, right = max(31 - shift, 0), max(shift - 31, 0)
    distances = np.roll(np.arange(256, dtype=INT64), -limits(dtype)[0])
    within_reach = distances <= (31 << 26) >> left
    scaled = fixed_point.multiply(np.where(within_reach, -distances, 0) << left, multiplier)
    return fixed_point.shift_right(scaled, right), within_reach
