"""Sums, products and extremes of tensors, which broadcast."""

from __future__ import annotations

import functools
import math

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import INT16, INT32
from nnkiln.layers.common.fixed_point import shift_away
from nnkiln.layers.common.floats import complex_of, imaginary_part, in_float32, real_part
from nnkiln.layers.common.quantized import (
    centered,
    check_symmetric,
    float32_ratio,
    is_quantized,
    requantize,
    rescale,
    rounds_as_onnx,
    scale_exponent,
)
from nnkiln.layers.elementwise.activations import FUSED_ACTIVATIONS, activate, activate_plain
from nnkiln.layers.table import Layer, Operand, for_each, layer_op

BINARY = "first_input second_input"
_NUMBERS = "float32 float16 int8 uint8 int16 int32 int64"
_INFINITY = "Infinity stays; LiteRT's reference kernel turns it into the largest finite float."
# The terms of a sum are first multiplied by this, so that rescaling them loses little.
_HEADROOM_BY_WIDTH = {1: 2.0**20, 2: 2.0**15}


def _apply(builder: Builder, op: str, *operands: Value) -> Value:
    return in_float32(builder, functools.partial(builder.op, op), *operands)


def _sum(op: str, layer: Layer, a: Operand, b: Operand) -> Value:
    builder, output = layer.builder, layer.output
    if not is_quantized(output):
        return activate_plain(layer, _apply(builder, op, a.value, b.value))
    check_symmetric(a, b, output)
    if rounds_as_onnx(layer):
        return activate(layer, _sum_rounded_once(op, layer, a, b))
    if shifts := _aligning_shifts(layer, a, b):
        wide = centered(builder, a), centered(builder, b)
        terms, scale = list(map(functools.partial(shift_away, builder), wide, shifts)), 1.0
    else:
        terms, step = _on_one_scale(builder, a, b, _HEADROOM_BY_WIDTH[a.dtype.itemsize])
        scale = step / output.scale
    return activate(layer, requantize(builder, builder.op(op, *terms), scale, output))


for _op in ("add", "sub"):
    layer_op(
        _op.upper(),
        BINARY,
        for_each("T T -> T", _NUMBERS),
        note=_INFINITY,
        fused_activation_function=FUSED_ACTIVATIONS,
    )(functools.partial(_sum, _op))


def _sum_rounded_once(op: str, layer: Layer, a: Operand, b: Operand) -> Value:
    """Of bytes. Each is multiplied by its scale in 22 bits, so that the sum fits an int32."""
    builder, output = layer.builder, layer.output
    unit = 2.0 ** (math.frexp(max(a.scale, b.scale) / output.scale)[1] - 22)
    terms = (
        builder.op("mul", centered(builder, x), round(x.scale / output.scale / unit))
        for x in (a, b)
    )
    scale = min(unit, 2.0**31)
    return requantize(builder, builder.op(op, *terms), scale, output, rounding="float32_even")


def _aligning_shifts(layer: Layer, a: Operand, b: Operand) -> tuple[int, int] | None:
    """LiteRT only shifts int16 terms, if asked to and if that brings them to the output's scale."""
    if a.dtype != INT16 or layer.rounding != "litert" or not layer.options.get("pot_scale_int16"):
        return None
    first, second, output = map(scale_exponent, (a, b, layer.output))
    if first is None or second is None or output != max(first, second):
        return None
    return output - first, output - second


def _on_one_scale(
    builder: Builder, a: Operand, b: Operand, headroom: float
) -> tuple[list[Value], float]:
    """Both operands as int32 multiples of one real number, and that number."""
    common_scale = 2 * max(a.scale, b.scale)

    def term(x: Operand) -> Value:
        wide = rescale(builder, x.value, headroom, INT32, input_zp=x.zero_point)
        return rescale(builder, wide, x.scale / common_scale, INT32)

    return [term(a), term(b)], common_scale / headroom


@layer_op("ADD_N", "inputs...", for_each("T... -> T", "float32 int32"))
def add_n(layer: Layer, *terms: Operand) -> Value:
    if len({term.shape for term in terms}) != 1:
        shapes = [list(term.shape) for term in terms]
        raise GraphError(f"the inputs must have one shape, but have {shapes}")
    return functools.reduce(functools.partial(layer.builder.op, "add"), (x.value for x in terms))


@layer_op("SQUARED_DIFFERENCE", BINARY, for_each("T T -> T", "float32 int8 int32"))
def squared_difference(layer: Layer, a: Operand, b: Operand) -> Value:
    builder, output = layer.builder, layer.output
    if not is_quantized(output):
        difference = builder.op("sub", a.value, b.value)
        return builder.op("mul", difference, difference)
    terms, step = _on_one_scale(builder, a, b, 2.0**7)
    difference = builder.op("sub", *terms)
    square = builder.op("mul", difference, difference)
    return requantize(builder, square, step * step / output.scale, output)


@layer_op(
    "MUL",
    BINARY,
    [*for_each("T T -> T", f"{_NUMBERS} uint32 complex64"), "int16 int16 -> int8|uint8"],
    note=f"{_INFINITY} From int16 to 8 bits the scales count as 2^-15 and 2^-7, as in LiteRT.",
    fused_activation_function=FUSED_ACTIVATIONS,
)
def mul(layer: Layer, a: Operand, b: Operand) -> Value:
    builder, output = layer.builder, layer.output
    if output.dtype.kind == "c":
        return _complex_product(layer, a.value, b.value)
    if not is_quantized(output):
        return activate_plain(layer, _apply(builder, "mul", a.value, b.value))
    check_symmetric(a, b, output)
    product = builder.op("mul", centered(builder, a), centered(builder, b))
    if rounds_as_onnx(layer):
        ratio = float32_ratio(a.scale, b.scale, output.scale)
        return activate(layer, requantize(builder, product, ratio, output, rounding="float32_even"))
    scale = a.scale * b.scale / output.scale
    if output.dtype != a.dtype:
        high = builder.op("arithmetic_right_shift", product, 15, round=True)
        product, scale = shift_away(builder, high, 8), 1.0
    return activate(layer, requantize(builder, product, scale, output))


def _complex_product(layer: Layer, z: Value, w: Value) -> Value:
    builder, op = layer.builder, layer.builder.op
    if (activation := layer.options["fused_activation_function"]) != "NONE":
        raise GraphError(f"a complex product cannot have the activation {activation}")
    a, b, c, d = (part(builder, x) for x in (z, w) for part in (real_part, imaginary_part))
    real = op("sub", op("mul", a, c), op("mul", b, d))
    return complex_of(builder, real, op("add", op("mul", a, d), op("mul", b, c)))


def _core_op(op: str, layer: Layer, a: Operand, b: Operand) -> Value:
    return _apply(layer.builder, op, a.value, b.value)


for _op in ("maximum", "minimum"):
    layer_op(
        _op.upper(),
        BINARY,
        for_each("T T -> T", f"{_NUMBERS} bfloat16"),
        note="Stored integers are compared, whatever their scales. A NaN on either side gives NaN.",
    )(functools.partial(_core_op, _op))

layer_op("ATAN2", BINARY, for_each("T T -> T", "float32 float16 bfloat16 float64"))(
    functools.partial(_core_op, "atan2")
)


@layer_op(
    "POW",
    BINARY,
    for_each("T T -> T", "float32 int32"),
    note="A negative integer exponent is an error, and an integer that overflows is unspecified.",
)
def power(layer: Layer, base: Operand, exponent: Operand) -> Value:
    builder, known = layer.builder, exponent.value.data
    is_scalar = exponent.value.type.size == 1 and len(exponent.shape) <= len(base.shape)
    if known is not None and is_scalar and known.item() in (1, 2, 3, 4):
        factors = [base.value] * int(known.item())
        return functools.reduce(functools.partial(builder.op, "mul"), factors)
    if base.is_integer:
        return _integer_power(builder, base.value, exponent.value)
    return builder.op("pow", base.value, exponent.value)


def _integer_power(builder: Builder, base: Value, exponent: Value) -> Value:
    op = builder.op
    valid = op("greater_equal", exponent, 0)
    builder.results("check", valid, message="an integer cannot be raised to a negative power")
    # Only -1, 0 and 1 have higher powers in an int32, and for them the parity decides.
    exponent = op("minimum", exponent, op("add", op("bitwise_and", exponent, 1), 30))
    result = constant(1, INT32)
    for bit in (1, 2, 4, 8, 16):
        is_set = op("equal", op("bitwise_and", exponent, bit), bit)
        result = op("select", is_set, op("mul", result, base), result)
        base = op("mul", base, base)
    return result
