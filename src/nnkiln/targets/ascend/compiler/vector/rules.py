"""Rewrites into the forms that chains and gathers take."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.semantics.reduction import extremes_of_nothing
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import FLOAT32, INT32, UINT32, is_float
from nnkiln.passes.expansions import fourier, indexing, reductions, resizing
from nnkiln.passes.expansions.movement import padded, taken
from nnkiln.targets.ascend.compiler.context import RULES
from nnkiln.targets.ascend.compiler.vector.chains import MOST_REDUCED, least_tile, reduced_axes

_NEUTRALS = {"reduce_sum": 0, "reduce_any": 0, "reduce_product": 1, "reduce_all": 1}
_REDUCTIONS = (*_NEUTRALS, "reduce_max", "reduce_min")


@RULES.on(*_REDUCTIONS, "avg_pool2d", "cumsum", "resize")
def small_floats_round_once(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    if not is_float(x.dtype) or x.dtype.itemsize != 2:
        return None
    return b.cast(b.op(node.op, b.cast(x, FLOAT32), **node.attrs), x.dtype)


@RULES.on(*_REDUCTIONS)
def reduction_of_one(_: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    return x if x.shape == node.output.shape else None


@RULES.on(*_REDUCTIONS)
def long_reduction(b: Builder, node: Node) -> Value | None:
    """What no tile can hold is reduced in pieces, and then the pieces are."""
    (x,), axis = node.inputs, node.attrs["axis"]
    length, needed = x.shape[axis], least_tile(x.shape, reduced_axes([node]))
    if needed <= MOST_REDUCED:
        return None
    longest = MOST_REDUCED * length // needed
    piece = min(range(longest, longest // 4, -1), key=lambda size: -length % size)
    whole = padded(b, x, _neutral(node), {axis: (0, -length % piece)})
    pieces = b.reshape(whole, resized(x.shape, axis, whole.shape[axis] // piece, piece))
    partial = b.op(node.op, pieces, **{**node.attrs, "axis": axis + 1})
    return b.op(
        node.op, b.reshape(partial, resized(x.shape, axis, pieces.shape[axis])), **node.attrs
    )


def _neutral(node: Node) -> float:
    if node.op in _NEUTRALS:
        return _NEUTRALS[node.op]
    extremes = extremes_of_nothing(node.output.dtype, node.attrs["nan_mode"])
    return extremes[node.op == "reduce_min"]


@RULES.on("depthwise_conv2d")
def channel_for_each_filter(b: Builder, node: Node) -> Value | None:
    x, weights, bias = node.inputs
    *kernel, channels, multiplier = weights.shape
    if multiplier == 1:
        return None
    copies = taken(b, x, 3, np.repeat(np.arange(channels), multiplier))
    filters = b.reshape(weights, (*kernel, channels * multiplier, 1))
    return b.op(node.op, copies, filters, bias, **node.attrs)


@RULES.on("argsort")
def only_floats_are_sorted(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    return b.op(node.op, b.cast(x, FLOAT32), **node.attrs) if x.dtype.itemsize <= 2 else None


@RULES.on("argsort")
def sort_by_halves(b: Builder, node: Node) -> Value | None:
    """Sorts keep ties in order, so one by the high half can follow one by the low half."""
    (x,) = node.inputs
    if x.dtype != INT32 or node.attrs["count"] == 1 or not node.output.type.size:
        return None
    length = x.shape[-1]
    rows = b.reshape(x, (x.type.size // length, length))

    def ordered(values: Value, order: Value) -> Value:
        return b.reshape(b.op("gather", b.reshape(values, (*rows.shape, 1)), order), order.shape)

    first = b.op(node.op, b.cast(b.op("bitwise_and", rows, 0xFFFF), FLOAT32), count=length)
    high = b.cast(b.op("arithmetic_right_shift", ordered(rows, first), 16), FLOAT32)
    return b.reshape(ordered(first, b.op(node.op, high, **node.attrs)), node.output.shape)


@RULES.on("add", "sub", "mul", "equal", "select", "logical_left_shift", "logical_right_shift")
@RULES.on("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "clz", "reduce_sum")
def the_same_bits_as_int32(b: Builder, node: Node) -> Value | None:
    if node.inputs[-1].dtype != UINT32:
        return None
    signed = (b.op("bitcast", x, dtype=INT32) if x.dtype == UINT32 else x for x in node.inputs)
    result = b.op(node.op, *signed, **node.attrs)
    return b.op("bitcast", result, dtype=UINT32) if node.output.dtype == UINT32 else result


@RULES.on("cast")
def cast_by_way_of_int32(b: Builder, node: Node) -> Value | None:
    (x,), dtype = node.inputs, node.output.dtype
    if dtype == UINT32 and not is_float(x.dtype):
        return x if x.dtype == dtype else b.op("bitcast", b.cast(x, INT32), dtype=dtype)
    if x.dtype == UINT32 and not is_float(dtype) and dtype.itemsize <= 4:
        return b.cast(b.op("bitcast", x, dtype=INT32), dtype)
    return None


@RULES.on("reverse")
def reverse(b: Builder, node: Node) -> Value:
    """No stride may be negative."""
    (x,), axis = node.inputs, node.attrs["axis"]
    return taken(b, x, axis, np.arange(x.shape[axis])[::-1]) if math.prod(x.shape) else x


RULES.on("argmax", "avg_pool2d")(reductions.RULES)
RULES.on("fft2d", "rfft2d")(fourier.RULES)
RULES.on("resize")(resizing.RULES)
RULES.on("argsort", "cumsum", "dynamic_slice", "dynamic_update_slice")(indexing.RULES)
