"""Finds the convolutions whose rescaling is exactly that of `matmul_i`.

The instruction has no zero points and no bias, so it is given 16-bit elements. Those have room for
a byte less its zero point, for a bias spread over a few more terms, and for a result that has
yet to get its zero point.
"""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT16, INT32, INT64, Array, limits
from nnkiln.passes.expansions.movement import padded
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.v0.compiler.legalization.idioms import centred, reach
from nnkiln.targets.v0.compiler.legalization.loops import graph_of
from nnkiln.targets.v0.compiler.legalization.windows import has_too_many_taps, patches

RULES = Rules()

MANTISSA_BITS = 31
_LONGEST_SHIFT = MANTISSA_BITS + 30
_MOST_BIAS_TERMS = 64


@RULES.on("rescale")
def requantized_product(b: Builder, node: Node) -> Value | None:
    """The filters are the rows of the product, because only rows may differ in their scales."""
    conv = b.producer(node.inputs[0])
    if not conv or not _has_the_form(conv, node) or not _stays_in_range(conv, node):
        return None
    filters = conv.output.shape[-1]
    _, weights, bias = conv.inputs
    weights = b.reshape(weights, (1, filters, weights.type.size // filters))
    terms = _as_terms(np.broadcast_to(_data(bias), filters))
    rows = centred(b, b.transpose(patches(b, conv), (1, 0)), INT16, conv.attrs["input_zp"])
    rows = padded(b, rows, 1, {0: (0, terms.shape[1])})
    operands = (
        centred(b, weights, INT16, conv.attrs["weight_zp"]),
        constant(terms[np.newaxis], INT16),
        b.reshape(rows, (1, *rows.shape)),
        *(constant(np.resize(_data(scale), (filters, 1))) for scale in node.inputs[1:]),
    )
    scaled = b.op("composite", *operands, name="matmul_i", body=graph_of(operands, _meaning))
    scaled = b.reshape(b.transpose(scaled, (0, 2, 1)), node.output.shape)
    zero, (least, most) = node.attrs["output_zp"], limits(node.output.dtype)
    held = b.op("clamp", scaled, low=least - zero, high=most - zero)
    return b.cast(b.op("add", held, zero) if zero else held, node.output.dtype)


def _meaning(b: Builder, weights: Value, bias: Value, rows: Value, *scale: Value) -> list[Value]:
    sums = b.op("matmul", b.op("concat", weights, bias, axis=2), rows, dtype=INT32)
    return [b.op("rescale", sums, *scale, dtype=INT16, rounding="double")]


def _has_the_form(conv: Node, rescale: Node) -> bool:
    if conv.op != "conv2d" or rescale.attrs["rounding"] != "double" or rescale.attrs["input_zp"]:
        return False
    (x, weights, bias), scales = conv.inputs, rescale.inputs[1:]
    return (
        all(each.data is not None for each in (weights, bias, *scales))
        and all(each.dtype.itemsize == 1 for each in (x, weights, rescale.output))
        and all(each.type.size for each in (x, weights))
        and all(each.shape in ((), (1,), weights.shape[:1]) for each in scales)
        and rescale.output.shape == conv.output.shape
        and x.shape[3] == weights.shape[3]
        and scales[0].dtype == INT32
        and not has_too_many_taps(conv)
    )


def _stays_in_range(conv: Node, rescale: Node) -> bool:
    """No partial sum overflows, nor does the left shift that a scale above one begins with."""
    weights, bias, multiplier, shift = (
        _data(x).astype(INT64) for x in (*conv.inputs[1:], *rescale.inputs[1:])
    )
    if multiplier.min() < 0 or shift.min() < 0 or shift.max() > _LONGEST_SHIFT:
        return False
    if np.abs(bias).max() > _MOST_BIAS_TERMS * limits(INT16)[1]:
        return False
    gains = np.abs(weights - conv.attrs["weight_zp"]).sum((1, 2, 3))
    greatest = gains * reach(conv.inputs[0], conv.attrs["input_zp"]) + np.abs(bias)
    return bool((greatest <= limits(INT32)[1] >> np.maximum(MANTISSA_BITS - shift, 0)).all())


def _as_terms(bias: Array) -> Array:
    """A row of nearly equal 16-bit integers that add up to each bias."""
    count = max(1, ceil_div(int(np.abs(bias).max()), limits(INT16)[1]))
    return np.asarray((bias[:, np.newaxis] + np.arange(count)) // count)


def _data(x: Value) -> Array:
    assert x.data is not None
    return x.data
