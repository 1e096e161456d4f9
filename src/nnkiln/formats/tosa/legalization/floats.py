"""Division, square roots and powers, whose last bits may differ unless they decide an integer."""

from __future__ import annotations

import functools

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import has_no_fraction
from nnkiln.core.ops import OPS, Kind
from nnkiln.core.semantics.numbers import float_to_integer
from nnkiln.formats.tosa.legalization import staircases
from nnkiln.formats.tosa.legalization.tables import looked_up
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import FLOAT32, INT32, INT64, UINT32, Array, is_float, is_integer, limits
from nnkiln.passes.rewriting import Rules

RULES = Rules()
QUANTIZING = Rules()

_INFINITY_BITS = 0x7F800000
_MOST_FACTORS = 4
_LONGEST_CHAIN = 32
# TOSA fixes every bit of what these give.
_EXACT = (
    *("abs", "add", "cast", "ceil", "clamp", "floor", "maximum", "minimum", "mul", "negate", "sub"),
    *("equal", "greater", "greater_equal", "select"),
)


def _widened(b: Builder, x: Value) -> Value:
    """The reciprocal of a narrower float overflows too soon."""
    return b.cast(x, FLOAT32) if x.dtype.itemsize < 4 else x


@RULES.on("divide")
def divide(b: Builder, node: Node) -> Value:
    x, divisor = (_widened(b, each) for each in node.inputs)
    return b.cast(b.op("mul", x, b.op("reciprocal", divisor)), node.output.dtype)


@RULES.on("sqrt")
def square_root(b: Builder, node: Node) -> Value:
    """Unlike x * rsqrt(x), this is right at zero and at infinity."""
    root = b.op("reciprocal", b.op("rsqrt", _widened(b, node.inputs[0])))
    return b.cast(root, node.output.dtype)


@RULES.on("pow")
def power(b: Builder, node: Node) -> Value | None:
    """POW takes no negative base, and a zero one only to a positive power."""
    x, y = node.inputs
    if x.data is not None and (x.data > 0).all():
        return None
    if y.data is not None and y.type.size == 1 and y.data.item() in range(1, _MOST_FACTORS + 1):
        factors = [x] * int(y.data.item())
        return b.reshape(
            functools.reduce(functools.partial(b.op, "mul"), factors), node.output.shape
        )
    is_zero, is_whole = b.op("equal", x, 0), has_no_fraction(b, y)
    size = b.op("pow", b.op("select", is_zero, 1, b.op("abs", x)), y)
    unless_positive = b.op("select", b.op("equal", y, 0), constant(1, x.dtype), np.inf)
    size = b.op("select", is_zero, b.op("select", b.op("greater", y, 0), 0, unless_positive), size)
    is_odd = b.op("logical_xor", is_whole, has_no_fraction(b, b.op("mul", y, 0.5)))
    has_sign = b.op("greater", 0, b.op("select", is_zero, b.op("reciprocal", x), x))
    signed = b.op("select", b.op("logical_and", has_sign, is_odd), b.op("negate", size), size)
    is_real = b.op("logical_or", is_whole, b.op("logical_not", b.op("greater", 0, x)))
    return b.op("select", is_real, signed, np.nan)


@QUANTIZING.on("cast")
def function_of_an_integer(b: Builder, node: Node) -> Value | None:
    """From 8 or 16 bits through floats that are not exact, a table of every result is."""
    if not (is_float(node.inputs[0].dtype) and is_integer(node.output.dtype)):
        return None
    chain = _from_one_integer(b, node)
    if not chain or all(step.op in _EXACT for step in chain.nodes):
        return None
    (x,), tabulator = chain.inputs, Builder()
    least, most = limits(x.dtype)
    results = {x: constant(np.arange(least, most + 1), x.dtype)}
    for step in chain.nodes:
        operands = (results.get(v) or tabulator.reshape(v, ()) for v in step.inputs)
        results[step.output] = tabulator.op(step.op, *operands, **step.attrs)
    entries = results[node.output]
    if entries.data is None:
        return None
    if x.dtype.itemsize == 1:
        return b.reshape(b.op("table", x, entries), node.output.shape)
    return b.reshape(looked_up(b, entries, b.op("sub", b.cast(x, INT32), least)), node.output.shape)


def _from_one_integer(b: Builder, last: Node) -> Graph | None:
    """The elementwise nodes before `last`, if only scalars and one narrow integer go into them."""
    nodes: dict[Node, None] = {}
    sources: set[Value] = set()

    def visit(node: Node | None, depth: int) -> bool:
        if not node or OPS[node.op].kind is not Kind.ELEMENTWISE or depth > _LONGEST_CHAIN:
            return False
        for x in () if node in nodes else node.inputs:
            if x.data is not None:
                if x.type.size != 1:
                    return False
            elif is_integer(x.dtype) and x.dtype.itemsize <= 2:
                sources.add(x)
            elif not visit(b.producer(x), depth + 1):
                return False
        nodes[node] = None
        return True

    is_chain = visit(last, 0) and len(sources) == 1
    return Graph(tuple(sources), tuple(nodes), last.outputs) if is_chain else None


@QUANTIZING.on("cast")
def rounded_quotient(b: Builder, node: Node) -> Value | None:
    """A product by the reciprocal is rounded, and then mended where a quotient rounds otherwise."""
    clamp = b.producer(node.inputs[0])
    division = b.producer(clamp.inputs[0]) if clamp and clamp.op == "clamp" else None
    if not clamp or not division or division.op != "divide" or node.output.dtype != INT32:
        return None
    (x, scale), rounding = division.inputs, node.attrs["rounding"]
    bounds = np.array([clamp.attrs["low"], clamp.attrs["high"]], FLOAT32)
    least, most = float_to_integer(bounds, INT32, rounding).tolist()
    if scale.data is None or x.dtype != FLOAT32 or clamp.attrs["nan_mode"] != "propagate":
        return None
    scales, smallest = scale.data.ravel(), np.finfo(FLOAT32).tiny
    if scales.min() < smallest or (most - least) * len(scales) > staircases.MOST_STEPS:
        return None

    def rounded(steps: Array) -> Array:
        return float_to_integer(np.clip(steps, *bounds), INT32, rounding)

    with np.errstate(all="ignore"):
        ends = (np.full(len(scales), end) for end in (-_INFINITY_BITS, _INFINITY_BITS))
        low, high = ends
        steps = staircases.steps_of(lambda k: rounded(_float(k) / scales), low, high, least, most)
        firsts, lasts = map(_float, staircases.treads(steps, low, high))
        levels = np.arange(least, most + 1)[:, np.newaxis]
        error = np.abs(rounded(np.array([firsts, lasts]) * (1 / scales)) - levels).max()
    if error > 1:
        return None
    product = b.op("mul", x, b.op("reciprocal", scale))
    estimate = b.op("cast", b.op("clamp", product, **clamp.attrs), **node.attrs)
    # The estimate is in this range anyway, but the ranges of floats are not tracked.
    estimate = b.op("clamp", estimate, low=least, high=most)
    if not error:
        return estimate
    return staircases.corrected(b, x, estimate, least, (firsts, lasts), scale.shape)


def _float(rank: Array) -> Array:
    """The float32 that is so many places above or below zero."""
    size = np.abs(rank.astype(INT64)).astype(UINT32).view(FLOAT32)
    return np.asarray(np.where(rank < 0, -size, size))
