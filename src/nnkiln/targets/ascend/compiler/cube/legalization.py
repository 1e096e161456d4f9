"""Rewrites convolutions and products into those of types that the chip's cube multiplies.

What is left has no zero points, but for the input's in a convolution with constant weights.
"""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType, is_float
from nnkiln.passes.expansions.movement import padded
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.compiler.cube.schedules import Problem, fits

_ZERO_POINTS = {"conv2d": ("input_zp", "weight_zp"), "matmul": ("a_zp", "b_zp")}
# A factor is scaled to this peak for float16. One below the least is scaled as if it were that.
_SCALED_PEAK, _LEAST_PEAK = 2.0**14, 2.0**-100


def rules_for(chip: Chip) -> Rules:
    rules = Rules()
    rules.on("conv2d", "matmul")(_signed_bytes)
    rules.on("conv2d", "matmul")(lambda b, node: _floats_of_the_cube(b, node, chip))
    rules.on("conv2d")(_without_weight_zero_point)
    rules.on("conv2d")(_without_input_zero_point)
    rules.on("conv2d")(lambda b, node: _window_in_halves(b, node, chip))
    rules.on("conv2d")(_without_windows_of_padding_alone)
    rules.on("matmul")(_without_zero_points)
    return rules


def forces_float16(graph: Graph, chip: Chip) -> bool:
    products = (
        node for node in graph.walk() if OPS[node.op].kind is Kind.CONTRACTION or "fft" in node.op
    )
    return any(_is_too_wide(node.inputs[0].dtype, chip) for node in products)


def with_relus_absorbed(graph: Graph) -> Graph:
    """A product whose only reader is a ReLU gets the attribute `relu`, for the fixpipe."""
    consumers = graph.consumers()
    nodes: dict[Node, Node | None] = {}
    for node in graph.nodes:
        nodes.setdefault(node, node)
        if node.op in _ZERO_POINTS and node.output not in graph.outputs:
            readers = consumers.get(node.output, ())
            if len(readers) == 1 and _is_relu(readers[0]):
                attrs = {**node.attrs, "relu": True}
                nodes[node] = replace(node, outputs=readers[0].outputs, attrs=attrs)
                nodes[readers[0]] = None
    return replace(graph, nodes=tuple(filter(None, nodes.values())))


def _is_relu(node: Node) -> bool:
    relu = {"low": 0, "high": math.inf, "nan_mode": "propagate"}
    return node.op == "clamp" and node.attrs == relu


def _again(b: Builder, node: Node, *factors: Value, **attrs: Any) -> Value:
    """The same product of other factors."""
    return b.op(node.op, *factors, *node.inputs[2:], **{**node.attrs, **attrs})


def _unbiased(b: Builder, node: Node, x: Value, y: Value, dtype: DType, **attrs: Any) -> Value:
    if node.op == "matmul":
        return b.op("matmul", x, y, **{**node.attrs, **attrs, "dtype": dtype})
    return b.op("conv2d", x, y, constant([0], dtype), **{**node.attrs, **attrs})


def _signed_bytes(b: Builder, node: Node) -> Value | None:
    """An unsigned factor and its zero point both lose 128."""
    factors, attrs = list(node.inputs[:2]), {}
    for i, name in enumerate(_ZERO_POINTS[node.op]):
        if factors[i].dtype == UINT8:
            factors[i] = _less(b, factors[i], 128)
            attrs[name] = node.attrs[name] - 128
    return _again(b, node, *factors, **attrs) if attrs else None


def _less(b: Builder, x: Value, amount: int) -> Value:
    return b.cast(b.op("sub", b.cast(x, INT32), amount), INT8)


def _without_weight_zero_point(b: Builder, node: Node) -> Value | None:
    """It goes into the weights if they stay bytes. Otherwise each group's share is subtracted."""
    (x, weights, _), zero = node.inputs, node.attrs["weight_zp"]
    if not zero or weights.dtype != INT8:
        return None
    if (data := weights.data) is not None and zero - 128 <= data.min() <= data.max() <= zero + 127:
        return _again(b, node, x, _less(b, weights, zero), weight_zp=0)
    *pixels, filters = node.output.shape
    groups = x.shape[3] // weights.shape[3]
    zeros = constant(np.full((groups, *weights.shape[1:]), zero, INT8))
    shares = _unbiased(b, node, x, zeros, node.output.dtype, weight_zp=0)
    sums = b.reshape(_again(b, node, x, weights, weight_zp=0), (*pixels, groups, filters // groups))
    return b.reshape(b.op("sub", sums, b.reshape(shares, (*pixels, groups, 1))), node.output.shape)


def _without_input_zero_point(b: Builder, node: Node) -> Value | None:
    """With weights that are not constant, its share is a convolution of one window."""
    (x, weights, _), zero, pad = node.inputs, node.attrs["input_zp"], node.attrs["pad"]
    if not zero or weights.data is not None or node.attrs["weight_zp"]:
        return None
    window = constant(np.full((1, *weights.shape[1:3], x.shape[3]), zero, x.dtype))
    share = b.op("conv2d", window, weights, constant([0], node.output.dtype))
    x = padded(b, x, zero, {1: pad[:2], 2: pad[2:]})
    return b.op("sub", _again(b, node, x, weights, input_zp=0, pad=(0, 0, 0, 0)), share)


def _window_in_halves(b: Builder, node: Node, chip: Chip) -> Value | None:
    """A window that is too large for L1 is cut across its longer side, and the sums are added."""
    (x, weights, bias), attrs = node.inputs, node.attrs
    kernel, pad = weights.shape[1:3], attrs["pad"]
    window = Problem(
        x.dtype, bias.dtype, 1, (1, 1), 1, 1, kernel=kernel, dilation=attrs["dilation"]
    )
    if x.dtype.name not in chip.cube_types or fits(window, chip):
        return None
    side = int(window.reach(1, 1) > window.reach(0, 1))
    axis, taps, gap = 1 + side, kernel[side], attrs["dilation"][side]
    x = padded(b, x, attrs["input_zp"], {1: pad[:2], 2: pad[2:]})
    dtype, halves = FLOAT32 if is_float(bias.dtype) else bias.dtype, []
    for first, count in ((0, taps // 2), (taps // 2, taps - taps // 2)):
        reached = sliced(b, x, axis, first * gap, x.shape[axis] - (taps - count) * gap)
        half = sliced(b, weights, axis, first, count)
        halves.append(_unbiased(b, node, reached, half, dtype, pad=(0, 0, 0, 0)))
    return b.cast(b.op("add", b.op("add", *halves), b.cast(bias, dtype)), bias.dtype)


def _without_windows_of_padding_alone(b: Builder, node: Node) -> Value | None:
    """The cube pads a piece of an image, so each window must touch the image."""
    (x, weights, _), pad = node.inputs, node.attrs["pad"]
    gaps = zip(weights.shape[1:3], node.attrs["dilation"], strict=True)
    reaches = [(taps - 1) * gap + 1 for taps, gap in gaps]
    stored = tuple(max(0, amount + 1 - reaches[side // 2]) for side, amount in enumerate(pad))
    if not any(stored):
        return None
    x = padded(b, x, node.attrs["input_zp"], {1: stored[:2], 2: stored[2:]})
    return _again(b, node, x, weights, pad=tuple(map(operator.sub, pad, stored)))


def _without_zero_points(b: Builder, node: Node) -> Value | None:
    """Each one's share is the product of the other factor with a single row or column."""
    left, right = node.inputs
    batches, _, depth = left.shape
    if zero := node.attrs["b_zp"]:
        column = constant(np.full((batches, depth, 1), zero, right.dtype))
        return b.op("sub", *(_again(b, node, left, y, b_zp=0) for y in (right, column)))
    if zero := node.attrs["a_zp"]:
        row = constant(np.full((batches, 1, depth), zero, left.dtype))
        return b.op("sub", *(_again(b, node, x, right, a_zp=0) for x in (left, row)))
    return None


def _is_too_wide(dtype: DType, chip: Chip) -> bool:
    return dtype.name in ("float32", "bfloat16") and dtype.name not in chip.cube_types


def _floats_of_the_cube(b: Builder, node: Node, chip: Chip) -> Value | None:
    """The cube sums in float32, and the fixpipe narrows that to 16 bits but not to 8."""
    x, y, *bias = node.inputs
    if _is_too_wide(x.dtype, chip):
        sums = _from_halves(b, node)
    elif x.dtype.name in chip.cube_types and is_float(x.dtype) and node.output.dtype.itemsize == 1:
        sums = _unbiased(b, node, x, y, FLOAT32)
    else:
        return None
    return b.cast(b.op("add", sums, b.cast(bias[0], FLOAT32)) if bias else sums, node.output.dtype)


def _from_halves(b: Builder, node: Node) -> Value:
    """(x + dx)(y + dy) without dx dy, where dx and dy are what rounding to float16 leaves over.

    One product of rounded factors would be off by over 1% at the end of a small MobileNet.
    """
    is_matmul = node.op == "matmul"
    left, left_units = _scaled(b, node.inputs[0], (2,) if is_matmul else (1, 2, 3))
    right, right_units = _scaled(b, node.inputs[1], (1,) if is_matmul else (1, 2, 3))
    x, y = b.cast(left, FLOAT16), b.cast(right, FLOAT16)
    sums = _unbiased(b, node, x, y, FLOAT32)
    for pair in ((x, _left_over(b, right, y)), (_left_over(b, left, x), y)):
        sums = b.op("add", sums, _unbiased(b, node, *pair, FLOAT32))
    if right_units:
        sums = b.op("mul", sums, right_units if is_matmul else b.reshape(right_units, y.shape[:1]))
    return b.op("mul", sums, left_units) if left_units else sums


def _left_over(b: Builder, exact: Value, rounded: Value) -> Value:
    return b.cast(b.op("sub", exact, b.cast(rounded, FLOAT32)), FLOAT16)


def _scaled(b: Builder, x: Value, summed: tuple[int, ...]) -> tuple[Value, Value | None]:
    """Each slice along the `summed` axes is brought into float16's range. Also gives its unit."""
    if _is_clamped(b, x):
        return b.cast(x, FLOAT32), None
    x = b.cast(x, FLOAT32)
    kept = tuple(1 if axis in summed else n for axis, n in enumerate(x.shape))
    merged = (*x.shape[: summed[0]], x.type.size // math.prod(kept), *x.shape[summed[-1] + 1 :])
    magnitudes = b.op("abs", b.reshape(x, merged))
    finite = b.op("select", b.op("greater", math.inf, magnitudes), magnitudes, 0)
    peaks = b.op("maximum", b.op("reduce_max", finite, axis=summed[0]), _LEAST_PEAK)
    units = b.reshape(b.op("mul", peaks, 1 / _SCALED_PEAK), kept)
    return b.op("divide", x, units), units


def _is_clamped(b: Builder, x: Value) -> bool:
    while (source := b.producer(x)) and source.op in ("reshape", "transpose", "slice"):
        x = source.inputs[0]
    if not source or source.op != "clamp":
        return False
    return bool(1 <= max(abs(source.attrs["low"]), abs(source.attrs["high"])) <= _SCALED_PEAK)
