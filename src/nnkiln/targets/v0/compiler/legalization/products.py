"""Convolutions as copies and matrix products, and other windows as elementwise work."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.core.semantics.reduction import extremes_of_nothing
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import FLOAT64, INT32, INT64, is_float, limits
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.v0.compiler.legalization.idioms import centred, flat, reach, zeros
from nnkiln.targets.v0.compiler.legalization.loops import repeated, row, with_row
from nnkiln.targets.v0.compiler.legalization.windows import bordered, patches, tap

RULES = Rules()

_EXACT_IN_FLOAT64 = 2**53


@RULES.on("conv2d", "conv3d")
def product_with_patches(b: Builder, node: Node) -> Value:
    """Each group is one product of a batch."""
    x, weights, bias = node.inputs
    filters, *kernel, depth = weights.shape
    groups, taps = x.shape[-1] // depth, math.prod(kernel)
    pixels = node.output.type.size // filters
    rows = b.transpose(b.reshape(patches(b, node), (pixels, taps, groups, depth)), (2, 0, 1, 3))
    rows = b.reshape(rows, (groups, pixels, taps * depth))
    columns = b.transpose(b.reshape(weights, (groups, filters // groups, taps * depth)), (0, 2, 1))
    zero_points = {"a_zp": node.attrs["input_zp"], "b_zp": node.attrs["weight_zp"]}
    sums = b.op("matmul", rows, columns, dtype=bias.dtype, **zero_points)
    return _biased(b, b.reshape(b.transpose(sums, (1, 0, 2)), node.output.shape), bias)


@RULES.on("depthwise_conv2d")
def sum_over_taps(b: Builder, node: Node) -> Value:
    x, weights, bias = node.inputs
    height, width, channels, multiplier = weights.shape
    pixels = math.prod(node.output.shape[:3])
    x = bordered(b, node, centred(b, x, bias.dtype, node.attrs["input_zp"]), 0)
    weights = centred(b, weights, bias.dtype, node.attrs["weight_zp"])
    weights = b.reshape(weights, (height * width, channels, multiplier))
    bands = functools.lru_cache(1)(functools.partial(tap, b, node, x, 1))

    def term(down: int, across: int) -> Value:
        cells = b.reshape(tap(b, node, bands(down), 2, across), (pixels, channels, 1))
        return b.op("mul", cells, sliced(b, weights, 0, down * width + across, 1))

    terms = itertools.starmap(term, np.ndindex(height, width))
    sums = functools.reduce(functools.partial(b.op, "add"), terms)
    return _biased(b, b.reshape(sums, node.output.shape), bias)


def _biased(b: Builder, sums: Value, bias: Value) -> Value:
    return b.op("add", sums, bias) if bias.data is None or bias.data.any() else sums


@RULES.on("max_pool2d")
def maximum_over_taps(b: Builder, node: Node) -> Value:
    (x,), nan_mode = node.inputs, node.attrs["nan_mode"]
    x = bordered(b, node, x, extremes_of_nothing(x.dtype, nan_mode)[0])
    for axis, size in enumerate(node.attrs["kernel"], 1):
        peak = tap(b, node, x, axis, 0)
        for position in range(1, size):
            peak = b.op("maximum", peak, tap(b, node, x, axis, position), nan_mode=nan_mode)
        x = peak
    return x


@RULES.on("matmul")
def product_in_one_type(b: Builder, node: Node) -> Value | None:
    """`matmul_i` sums in 32 bits, and must not overflow. Larger sums are exact in float64."""
    (left, right), dtype = node.inputs, node.output.dtype
    if is_float(dtype):
        wide = (b.cast(x, dtype) for x in node.inputs)
        return None if left.dtype == dtype else b.op("matmul", *wide, dtype=dtype)
    zero_points, depth = (node.attrs["a_zp"], node.attrs["b_zp"]), left.shape[2]
    greatest = depth * math.prod(map(reach, node.inputs, zero_points))
    if greatest <= limits(INT32)[1]:
        if dtype == INT32:
            return None
        return b.cast(b.op("matmul", left, right, **{**node.attrs, "dtype": INT32}), dtype)
    if greatest <= _EXACT_IN_FLOAT64:
        factors = map(centred, (b, b), node.inputs, (FLOAT64, FLOAT64), zero_points)
        sums = b.op("matmul", *factors, dtype=FLOAT64)
        return b.cast(b.op("cast", sums, dtype=INT64, rounding="truncate"), dtype)
    halves = (
        b.op("matmul", sliced(b, left, 2, *span), sliced(b, right, 1, *span), **node.attrs)
        for span in ((0, depth // 2), (depth // 2, depth - depth // 2))
    )
    return b.op("add", *halves)


@RULES.on("matmul")
def one_product_at_a_time(b: Builder, node: Node) -> Value | None:
    count = node.output.shape[0]
    if count == 1:
        return None

    def turn(b: Builder, number: Value, results: Value, *factors: Value) -> list[Value]:
        matrices = (
            b.reshape(row(b, x, number, x.type.size // count), (1, *whole.shape[1:]))
            for x, whole in zip(factors, node.inputs, strict=True)
        )
        return [with_row(b, results, number, b.op("matmul", *matrices, **node.attrs))]

    blank = zeros(node.output.dtype, (node.output.type.size,))
    (results,) = repeated(b, count, turn, blank, *(flat(b, x) for x in node.inputs))
    return b.reshape(results, node.output.shape)
