"""The activation functions."""

from __future__ import annotations

import functools
import math

import numpy as np

from nnkiln.core.checks import FLOATS, NUMBERS, check_elements, check_same_dtype
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operators.unary import Function, expm1, log1p, of_floats
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, is_integer, limits
from nnkiln.layers.common.floats import in_float32, widened

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_GREATEST_FLOAT32 = float(np.finfo(FLOAT32).max)
# From here on tanh(softplus(x)) is 1, even in float64.
_MISH_IS_LINEAR = 20.0


@onnx_op("Relu", "input")
def relu(t: Translation, x: Value) -> Value:
    zero = 0 if is_integer(x.dtype) else 0.0
    return t.op("clamp", x, low=zero, high=_extent(x)[1])


@onnx_op("Clip", "input minimum? maximum?", "From opset 11 on an absent bound lets infinity pass.")
def clip(t: Translation, x: Value, minimum: Value | None, maximum: Value | None) -> Value:
    """Where the bounds cross, the maximum prevails."""
    check_elements("the input", x.dtype, NUMBERS)
    if t.opset < 11:
        ends = t.real("min", -_GREATEST_FLOAT32), t.real("max", _GREATEST_FLOAT32)
        minimum, maximum = (t.builder.cast(constant(end, FLOAT32), x.dtype) for end in ends)
    steps = [("maximum", _bound(t, x, minimum)), ("minimum", _bound(t, x, maximum))]
    low, high = (
        end if bound is None else math.nan if bound.data is None else bound.data.item()
        for (_, bound), end in zip(steps, _extent(x), strict=True)
    )
    if low <= high:
        return t.op("clamp", x, low=low, high=high)
    for op, bound in steps:
        x = x if bound is None else t.op(op, x, bound)
    return x


def _extent(x: Value) -> tuple[float, float]:
    return limits(x.dtype) if is_integer(x.dtype) else (-math.inf, math.inf)


def _bound(t: Translation, x: Value, bound: Value | None) -> Value | None:
    if bound is None:
        return None
    check_same_dtype(x.type, bound.type)
    if bound.type.size != 1:
        raise GraphError(f"a bound must have one element, but is {bound.type}")
    return t.builder.reshape(bound, ())


@onnx_op("PRelu", "input slope")
def prelu(t: Translation, x: Value, slope: Value) -> Value:
    check_same_dtype(x.type, slope.type)
    check_elements("the input", x.dtype, NUMBERS)
    if not is_integer(x.dtype):
        return in_float32(t.builder, functools.partial(t.layer, "PRELU"), x, slope)
    leak = t.builder.cast(t.op("mul", x, slope), x.dtype)
    if leak.shape != x.shape:
        raise GraphError(f"the slope is {slope.type}, which exceeds the input, {x.type}")
    return t.op("select", t.op("greater", 0, x), leak, x)


@onnx_op("Shrink", "input")
def shrink(t: Translation, x: Value) -> Value:
    check_elements("the input", x.dtype, NUMBERS)
    real = t.builder.cast(x, FLOAT64) if is_integer(x.dtype) else widened(t.builder, x)
    threshold, bias = t.real("lambd", 0.5), t.real("bias", 0.0)
    above = t.op("select", t.op("greater", real, threshold), t.op("sub", real, bias), 0)
    y = t.op("select", t.op("greater", -threshold, real), t.op("add", real, bias), above)
    return t.op("cast", y, dtype=x.dtype, rounding="truncate") if y.dtype != x.dtype else y


@of_floats("LeakyRelu")
def leaky_relu(t: Translation, x: Value) -> Value:
    return t.layer("LEAKY_RELU", x, alpha=t.real("alpha", float(np.float32(0.01))))


@of_floats("ThresholdedRelu")
def thresholded_relu(t: Translation, x: Value) -> Value:
    return t.op("select", t.op("greater", x, t.real("alpha", 1.0)), x, 0)


@of_floats("HardSigmoid")
def hard_sigmoid(t: Translation, x: Value) -> Value:
    sloped = t.op("mul", x, t.real("alpha", float(np.float32(0.2))))
    return t.op("clamp", t.op("add", sloped, t.real("beta", 0.5)), low=0.0, high=1.0)


@of_floats("HardSwish")
def hard_swish(t: Translation, x: Value) -> Value:
    return t.layer("HARD_SWISH", x)


@of_floats("Gelu")
def gelu(t: Translation, x: Value) -> Value:
    return t.layer("GELU", x, approximate=t.choice("approximate", ("none", "tanh")) == "tanh")


@of_floats("Swish")
def swish(t: Translation, x: Value) -> Value:
    return t.op("mul", x, t.op("sigmoid", _scaled(t, x, t.real("alpha", 1.0))))


@onnx_op("GeGLU", "gate input")
def geglu(t: Translation, gate: Value, x: Value) -> Value:
    return _gated(t, gelu, gate, x)


@onnx_op("SwiGLU", "gate input")
def swiglu(t: Translation, gate: Value, x: Value) -> Value:
    return _gated(t, swish, gate, x)


def _gated(t: Translation, activation: Function, gate: Value, x: Value) -> Value:
    check_elements("the gate", gate.dtype, FLOATS)
    if gate.type != x.type:
        raise GraphError(f"the gate is {gate.type}, but the input is {x.type}")
    return in_float32(t.builder, lambda gate, x: t.op("mul", activation(t, gate), x), gate, x)


@of_floats("Elu")
def elu(t: Translation, x: Value) -> Value:
    alpha = t.real("alpha", 1.0)
    if alpha == 1 and x.dtype == FLOAT32:
        return t.layer("ELU", x)
    return _exponential_below_zero(t, x, alpha)


@of_floats("Selu")
def selu(t: Translation, x: Value) -> Value:
    y = _exponential_below_zero(t, x, t.real("alpha", _SELU_ALPHA))
    return _scaled(t, y, t.real("gamma", _SELU_GAMMA))


@of_floats("Celu")
def celu(t: Translation, x: Value) -> Value:
    alpha = t.real("alpha", 1.0)
    curve = _scaled(t, expm1(t, t.op("divide", x, alpha)), alpha)
    return t.op("select", t.op("greater", 0, x), curve, x)


@of_floats("Softplus")
def softplus(t: Translation, x: Value) -> Value:
    small = t.op("exp", t.op("negate", t.op("abs", x)))
    return t.op("add", relu(t, x), log1p(t, small))


@of_floats("Softsign")
def softsign(t: Translation, x: Value) -> Value:
    return t.op("divide", x, t.op("add", t.op("abs", x), 1))


@of_floats("Mish")
def mish(t: Translation, x: Value) -> Value:
    """tanh(log(1 + p)) is n / (n + 2), where n = p * (p + 2)."""
    power = t.op("exp", t.op("minimum", x, _MISH_IS_LINEAR))
    n = t.op("mul", power, t.op("add", power, 2))
    return t.op("mul", x, t.op("divide", n, t.op("add", n, 2)))


def _scaled(t: Translation, x: Value, factor: float) -> Value:
    return x if factor == 1 else t.op("mul", x, factor)


def _exponential_below_zero(t: Translation, x: Value, alpha: float) -> Value:
    return t.op("select", t.op("greater", 0, x), _scaled(t, expm1(t, x), alpha), x)
