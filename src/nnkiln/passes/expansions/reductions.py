"""Averages and argmax, by way of sums and extremes."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import INT8, INT32, Array, is_float
from nnkiln.passes.rewriting import Rules

RULES = Rules()


@RULES.on("argmax")
def first_that_equals_the_maximum(b: Builder, node: Node) -> Value:
    (x,), axis = node.inputs, node.attrs["axis"]
    length = x.shape[axis]
    is_greatest = b.op("equal", x, b.op("reduce_max", x, **node.attrs))
    if is_float(x.dtype) and node.attrs["nan_mode"] == "propagate":
        is_greatest = b.op("logical_or", is_greatest, b.op("logical_not", b.op("equal", x, x)))
    positions = constant(np.arange(length).reshape(resized((1,) * len(x.shape), axis, -1)), INT32)
    first = b.op("reduce_min", b.op("select", is_greatest, positions, length), axis=axis)
    if is_float(x.dtype) and node.attrs["nan_mode"] == "ignore":
        first = b.op("select", b.op("equal", first, length), 0, first)
    return b.reshape(first, node.output.shape)


@RULES.on("avg_pool2d")
def average_as_sum(b: Builder, node: Node) -> Value:
    (x,), kernel, pad = node.inputs, node.attrs["kernel"], node.attrs["pad"]
    images, height, width, channels = x.shape
    sums, zero = x.dtype if is_float(x.dtype) else INT32, node.attrs["input_zp"]
    if kernel == (height, width) and not any(pad):
        cells = b.cast(b.reshape(x, (images, 1, height * width, channels)), sums)
        total = b.op("reduce_sum", b.op("sub", cells, zero) if zero else cells, axis=2)
    else:
        ones = constant(np.ones((*kernel, channels, 1), x.dtype if is_float(x.dtype) else INT8))
        window = {"pad": pad, "stride": node.attrs["stride"], "input_zp": zero}
        total = b.op("depthwise_conv2d", x, ones, constant([0], sums), **window)
    counts = _cells_inside(node)
    if is_float(x.dtype):
        return b.op("mul", total, constant(1 / counts, x.dtype))
    bits = np.ceil(np.log2(counts)).astype(counts.dtype)
    multiplier = constant(((1 << 30) + 1 << bits) // counts, INT32)
    options = {"dtype": x.dtype, "rounding": "single", "output_zp": node.attrs["output_zp"]}
    return b.op("rescale", total, multiplier, constant(30 + bits, INT8), **options)


def _cells_inside(node: Node) -> Array:
    """For each window, as [row, column, 1], or as one number if they are all alike."""
    sides = []
    for axis in (0, 1):
        start = np.arange(node.output.shape[1 + axis]) * node.attrs["stride"][axis]
        start -= node.attrs["pad"][2 * axis]
        end = np.minimum(start + node.attrs["kernel"][axis], node.inputs[0].shape[1 + axis])
        sides.append(end - np.maximum(start, 0))
    counts: Array = np.outer(*sides)[..., None]
    return counts if np.ptp(counts) else counts[:1, :1]
