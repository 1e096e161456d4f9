"""The functions of floats that have no instruction."""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.polynomial import Chebyshev

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import has_no_fraction
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, DType
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.v0.compiler.legalization.idioms import has_sign_bit, is_number, negated_where
from nnkiln.targets.v0.compiler.legalization.loops import graph_of

RULES = Rules()

# Where erf becomes 1 in each type, and a degree that makes the fit as good as rounding allows.
_ERF_FITS = {FLOAT32: (4.0, 16), FLOAT64: (6.0, 48)}


@RULES.on("reciprocal")
def reciprocal(b: Builder, node: Node) -> Value:
    return b.op("divide", 1, node.inputs[0])


@RULES.on("sigmoid")
def sigmoid(b: Builder, node: Node) -> Value:
    return b.op("divide", 1, b.op("add", b.op("exp", b.op("negate", node.inputs[0])), 1))


@RULES.on("sqrt")
def square_root(b: Builder, node: Node) -> Value:
    """The root of a float32 is further from a tie than three roundings in float64 can move it."""
    x = b.cast(node.inputs[0], FLOAT64)
    root = b.op("divide", 1, b.op("rsqrt", x))
    return b.cast(root, FLOAT32) if node.output.dtype == FLOAT32 else _refined(b, x, root)


def _refined(b: Builder, x: Value, root: Value) -> Value:
    """One of Newton's steps, on a square that Dekker's splitting makes exact."""
    # Scaled towards 1, neither the square nor its error leaves the normal numbers.
    scale = b.op("select", b.op("greater", x, 1), constant(2.0**-100), 2.0**100)
    x, near = b.op("mul", b.op("mul", x, scale), scale), b.op("mul", root, scale)
    spread = b.op("mul", near, 2**27 + 1)
    high = b.op("sub", spread, b.op("sub", spread, near))
    low = b.op("sub", near, high)
    for first, second in ((high, high), (b.op("mul", high, 2), low), (low, low)):
        x = b.op("sub", x, b.op("mul", first, second))
    better = b.op("add", near, b.op("divide", x, b.op("mul", near, 2)))
    return b.op("select", is_number(b, better), b.op("divide", better, scale), root)


@RULES.on("pow")
def power(b: Builder, node: Node) -> Value:
    """exp(y * log|x|) in float64, with the signs and the special values of C's pow."""
    base, exponent = node.inputs
    if exponent.data is not None and exponent.type.size == 1 and exponent.data.item() == 2:
        return b.reshape(b.op("mul", base, base), node.output.shape)
    x, y = b.cast(base, FLOAT64), b.cast(exponent, FLOAT64)
    size = b.op("abs", x)
    is_one = b.op("logical_or", b.op("equal", y, 0), b.op("equal", x, 1))
    is_endless = b.op("equal", b.op("abs", y), math.inf)
    is_one = b.op("logical_or", is_one, b.op("logical_and", b.op("equal", size, 1), is_endless))
    result = b.op("select", is_one, 1, b.op("exp", b.op("mul", y, b.op("log", size))))
    is_whole = has_no_fraction(b, y)
    is_odd = b.op(
        "logical_and", is_whole, b.op("logical_not", has_no_fraction(b, b.op("mul", y, 0.5)))
    )
    result = negated_where(b, b.op("logical_and", is_odd, has_sign_bit(b, x)), result)
    is_negative = b.op("logical_and", b.op("greater", 0, x), b.op("greater", x, -math.inf))
    is_complex = b.op("logical_and", is_negative, b.op("logical_not", is_whole))
    return b.cast(b.op("select", is_complex, math.nan, result), node.output.dtype)


@RULES.on("erf")
def error_function(b: Builder, node: Node) -> Value:
    """tanh(x * p(|x|)) in float64, where p is a Chebyshev series, summed by Clenshaw's rule."""
    end, _ = _ERF_FITS[node.output.dtype]
    x = b.cast(node.inputs[0], FLOAT64)
    twice = b.op("sub", b.op("mul", b.op("minimum", b.op("abs", x), end), 4 / end), 2)
    first, *others, last = _erf_series(node.output.dtype)
    total, previous = constant(last, FLOAT64), constant(0, FLOAT64)
    for coefficient in reversed(others):
        step = b.op("sub", b.op("mul", twice, total), previous)
        total, previous = b.op("add", step, coefficient), total
    series = b.op("sub", b.op("mul", b.op("mul", twice, 0.5), total), previous)
    return b.cast(b.op("tanh", b.op("mul", x, b.op("add", series, first))), node.output.dtype)


@functools.cache
def _erf_series(dtype: DType) -> tuple[float, ...]:
    def slope(x: float) -> float:
        """atanh(erf(x)) / x, in a form that stays accurate where erf is nearly 1."""
        return math.log1p(2 * math.erf(x) / math.erfc(x)) / (2 * x)

    end, degree = _ERF_FITS[dtype]
    return tuple(map(float, Chebyshev.interpolate(np.vectorize(slope), degree, (0, end)).coef))


@RULES.on("remainder")
def long_division(b: Builder, node: Node) -> Value:
    """The divisor is doubled while it fits, and then halved. Each subtraction is exact."""
    x, y = node.inputs
    size, divisor = b.op("abs", x), b.op("abs", y)
    is_defined = b.op("logical_and", b.op("greater", math.inf, size), b.op("greater", divisor, 0))
    divisor = b.op("select", is_defined, divisor, math.nan)
    operands = b.op("select", is_defined, size, math.nan), divisor, divisor
    graphs = {"condition": graph_of(operands, _is_too_large), "body": graph_of(operands, _one_bit)}
    rest, _ = b.results("while", *operands, **graphs)
    return negated_where(b, has_sign_bit(b, x), rest)


def _is_too_large(b: Builder, rest: Value, _: Value, divisor: Value) -> list[Value]:
    each = b.reshape(b.op("greater_equal", rest, divisor), (rest.type.size,))
    return [b.op("reduce_any", each, axis=0)]


def _one_bit(b: Builder, rest: Value, multiple: Value, divisor: Value) -> list[Value]:
    doubled, halved = b.op("mul", multiple, 2), b.op("mul", multiple, 0.5)
    grows, fits = b.op("greater_equal", rest, doubled), b.op("greater_equal", rest, multiple)
    rest = b.op("select", b.op("logical_xor", fits, grows), b.op("sub", rest, multiple), rest)
    smaller = b.op("select", b.op("greater", multiple, divisor), halved, multiple)
    return [rest, b.op("select", grows, doubled, smaller)]
