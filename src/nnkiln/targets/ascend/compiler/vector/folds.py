"""Reductions and windows."""

from __future__ import annotations

import math
from collections.abc import Callable

from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import FLOAT32, INT32, limits
from nnkiln.targets.ascend.compiler.vector.builder import Arithmetic, integers, recipe
from nnkiln.targets.ascend.compiler.vector.conversions import as_number


def _extreme(
    b: Arithmetic, node: Node, x: Value, neutral: float, fold: Callable[[Value], Value]
) -> Value:
    """Where NaN is ignored, it is still the result of nothing but NaN."""
    if node.attrs.get("nan_mode") != "ignore":
        return fold(x)
    is_number, nothing = b.op("equal", x, x), constant(neutral, FLOAT32)
    is_empty = b.op("equal", fold(b.op("select", is_number, 0, nothing)), nothing)
    return b.op("select", is_empty, math.nan, fold(b.op("select", is_number, x, nothing)))


@recipe("float", "reduce_sum", "reduce_product", "reduce_max", "reduce_min")
def reduce_floats(b: Arithmetic, node: Node, x: Value) -> Value:
    neutral = math.inf if node.op == "reduce_min" else -math.inf
    return _extreme(b, node, x, neutral, lambda each: b.op(node.op, each, axis=node.attrs["axis"]))


@recipe("bool", "reduce_all", "reduce_any")
def reduce_bools(b: Arithmetic, node: Node, x: Value) -> Value:
    op = "reduce_min" if node.op == "reduce_all" else "reduce_max"
    return b.op("equal", b.op(op, as_number(b, x, FLOAT32), axis=node.attrs["axis"]), 1)


@recipe("integer", "reduce_sum", "reduce_product", "reduce_max", "reduce_min")
def reduce_integers(b: Arithmetic, node: Node, x: Value) -> Value:
    return b.op(node.op, x, axis=node.attrs["axis"])


def _window(b: Arithmetic, node: Node, fold: str, x: Value, start: Value, *weights: Value) -> Value:
    """It folds the taps into `start`. Weights are [1, height, width, channels]."""
    return b.opaque(
        "window",
        (x, start, *weights),
        x.dtype,
        node.output.shape,
        fold=fold,
        kernel=node.attrs.get("kernel") or weights[0].shape[1:3],
        dilation=node.attrs.get("dilation", (1, 1)),
        stride=node.attrs["stride"],
        before=node.attrs["pad"][::2],
    )


@recipe("float", "depthwise_conv2d")
@recipe("integer", "depthwise_conv2d")
def depthwise(b: Arithmetic, node: Node, x: Value, weights: Value, bias: Value) -> Value:
    if x.dtype == INT32:
        x = b.plus(x, integers(-node.attrs["input_zp"]))
        weights = b.plus(weights, integers(-node.attrs["weight_zp"]))
    return _window(b, node, "add", x, bias, weights)


@recipe("float", "max_pool2d")
def pool_floats(b: Arithmetic, node: Node, x: Value) -> Value:
    start = constant(-math.inf, FLOAT32)
    return _extreme(b, node, x, -math.inf, lambda each: _window(b, node, "maximum", each, start))


@recipe("integer", "max_pool2d")
def pool_integers(b: Arithmetic, node: Node, x: Value) -> Value:
    return _window(b, node, "maximum", x, integers(limits(node.output.dtype)[0]))
