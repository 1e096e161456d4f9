"""Convolutions, pools and resizes: sizes that divide exactly, no groups, and TOSA's types."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import gathered
from nnkiln.formats.tosa.legalization.legalizer import BlockedError, Legalizer, Rules
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    Array,
    DType,
    Shape,
    is_float,
)

# RESIZE's own limits, and that of level 8K on the ratio.
_LARGEST_SIDE = 16383
_LARGEST_NUMERATOR = 2048
_LARGEST_STEP = 16
_LARGEST_RATIO = 256


def part(b: Builder, x: Value, axis: int, first: int, count: int) -> Value:
    start = tuple(first * (each == axis) for each in range(len(x.shape)))
    return b.op("slice", x, start=start, size=(*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _sums_in(dtype: DType) -> DType:
    return FLOAT16 if dtype.itemsize == 1 else dtype


def _in_float32(b: Legalizer, node: Node, **attrs: Any) -> Value:
    inputs = (b.cast(x, FLOAT32) for x in node.inputs)
    return b.cast(b.op(node.op, *inputs, **{**node.attrs, **attrs}), node.output.dtype)


def _matmul(b: Legalizer, node: Node) -> Value | None:
    factor, dtype = node.inputs[0].dtype, node.output.dtype
    if not is_float(dtype):
        return _byte_by_byte(b, node) if _has_wide_factor(node) else None
    is_legal = dtype == FLOAT32 and factor.itemsize > 1
    is_legal |= dtype == FLOAT16 and _sums_in(factor) == FLOAT16
    return None if is_legal else _in_float32(b, node, dtype=FLOAT32)


def _convolution(b: Legalizer, node: Node) -> Value | None:
    x, weights, bias = node.inputs
    if is_float(x.dtype) and bias.dtype != _sums_in(x.dtype):
        return _in_float32(b, node)
    if not bias.shape:
        return b.op(node.op, x, weights, b.reshape(bias, (1,)), **node.attrs)
    if _has_wide_factor(node):
        return _byte_by_byte(b, node)
    if node.op == "conv2d" and weights.shape[3] != x.shape[3]:
        return _ungrouped(b, node)
    if node.op == "transpose_conv2d":
        return None
    kernel = weights.shape[:2] if node.op == "depthwise_conv2d" else weights.shape[1:-1]
    return _trimmed(b, node, kernel, node.attrs["dilation"])


def _byte_by_byte(b: Legalizer, node: Node) -> Value:
    """An int32 sum with an int16 factor, as one for its high bytes and one for its low ones."""
    at = [x.dtype for x in node.inputs].index(INT16)
    name = (("a_zp", "b_zp") if node.op == "matmul" else ("input_zp", "weight_zp"))[at]
    factor, zero = node.inputs[at], node.attrs[name]
    low, high = (
        list(node.inputs),
        [*node.inputs[:2], *(constant([0], INT32) for _ in node.inputs[2:])],
    )
    low[at] = b.op("bitwise_xor", b.cast(factor, INT8), -128)
    high[at] = b.cast(b.op("arithmetic_right_shift", factor, 8), INT8)
    of_low = b.op(node.op, *low, **{**node.attrs, name: (zero & 255) - 128})
    of_high = b.op(node.op, *high, **{**node.attrs, name: zero >> 8})
    return b.op("add", of_low, b.op("logical_left_shift", of_high, 8))


def _has_wide_factor(node: Node) -> bool:
    return node.output.dtype == INT32 and any(x.dtype == INT16 for x in node.inputs)


def _ungrouped(b: Legalizer, node: Node) -> Value:
    x, weights, bias = node.inputs
    filters, height, width, depth = weights.shape
    groups = x.shape[3] // depth
    each = filters // groups
    if depth == 1:
        by_tap = b.reshape(b.transpose(weights, (1, 2, 0, 3)), (height, width, groups, each))
        return b.op("depthwise_conv2d", x, by_tap, bias, **node.attrs)
    if bias.dtype == INT64:
        # CONCAT does not take int48, so one convolution has zeros outside the groups.
        blocks = []
        for group in range(groups):
            padding = ((0, 0),) * 3 + ((group * depth, (groups - 1 - group) * depth),)
            block = part(b, weights, 0, group * each, each)
            blocks.append(b.op("pad", block, node.attrs["weight_zp"], padding=padding))
        return b.op("conv2d", x, b.op("concat", *blocks, axis=0), bias, **node.attrs)
    sums = []
    for group in range(groups):
        own_bias = bias if bias.shape == (1,) else part(b, bias, 0, group * each, each)
        factors = part(b, x, 3, group * depth, depth), part(b, weights, 0, group * each, each)
        sums.append(b.op("conv2d", *factors, own_bias, **node.attrs))
    return b.op("concat", *sums, axis=3)


def _pool(b: Legalizer, node: Node) -> Value | None:
    return _trimmed(b, node, node.attrs["kernel"], (1, 1))


def _trimmed(b: Legalizer, node: Node, kernel: Shape, dilation: Shape) -> Value | None:
    """Drops what lies past the last window: first the padding, and then the input itself."""
    x, pad = node.inputs[0], list(node.attrs["pad"])
    for axis, stride in enumerate(node.attrs["stride"]):
        size, span = x.shape[axis + 1], (kernel[axis] - 1) * dilation[axis] + 1
        covered = (node.output.shape[axis + 1] - 1) * stride + span - pad[2 * axis]
        pad[2 * axis + 1] = max(covered - size, 0)
        if covered < size:
            x = part(b, x, axis + 1, 0, max(covered, 0))
    if x is node.inputs[0] and tuple(pad) == node.attrs["pad"]:
        return None
    if not x.type.size:
        raise BlockedError("with windows that see nothing but padding")
    return b.op(node.op, x, *node.inputs[1:], **{**node.attrs, "pad": tuple(pad)})


def _resize(b: Legalizer, node: Node) -> Value | None:
    (x,), attrs = node.inputs, dict(node.attrs)
    is_legal = is_float(x.dtype) or x.dtype in (INT8, INT16)
    borders = []
    for axis, offset in enumerate(attrs["offset"]):
        unit, step = attrs["scale"][2 * axis : 2 * axis + 2]
        size, count = x.shape[axis + 1], node.output.shape[axis + 1]
        borders.append((count - 1) * step + offset - (size - 1) * unit)
        is_legal &= max(size, count) <= _LARGEST_SIDE and unit <= _LARGEST_NUMERATOR
        is_legal &= max(step, offset, -borders[-1] - 1) < _LARGEST_STEP * unit
        is_legal &= unit <= _LARGEST_RATIO * step
    if not is_legal:
        return _gathered(b, node)
    return b.legal("resize", x, **attrs | {"border": tuple(borders)})


def _gathered(b: Legalizer, node: Node) -> Value:
    """A resize beyond the limits, one axis after the other."""
    (x,), attrs = node.inputs, node.attrs
    if node.output.dtype == INT64:
        raise BlockedError("with int16 at a scale beyond RESIZE's limits")
    for axis, offset in enumerate(attrs["offset"], 1):
        unit, step = attrs["scale"][2 * axis - 2 : 2 * axis]
        cell, rest = np.divmod(np.arange(node.output.shape[axis]) * step + offset, unit)
        before, after = np.maximum(cell, 0), np.minimum(cell + 1, x.shape[axis] - 1)
        if attrs["mode"] == "nearest":
            x = gathered(b, x, axis, constant(np.where(2 * rest >= unit, after, before), INT32))
        else:
            sides = (
                _weighted(b, x, axis, cells, share / unit if is_float(x.dtype) else share)
                for cells, share in ((before, unit - rest), (after, rest))
            )
            x = b.op("add", *sides)
    return x


def _weighted(b: Legalizer, x: Value, axis: int, cells: Array, shares: Array) -> Value:
    x = gathered(b, x, axis, constant(cells, INT32))
    x = x if is_float(x.dtype) else b.int32(x)
    return b.op("mul", x, constant(shares.reshape(-1, *(1,) * (3 - axis)), x.dtype))


RULES: Rules = {
    **dict.fromkeys(("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d"), _convolution),
    "avg_pool2d": _pool,
    "max_pool2d": _pool,
    "matmul": _matmul,
    "resize": _resize,
}
