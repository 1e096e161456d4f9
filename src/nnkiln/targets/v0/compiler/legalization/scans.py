"""Running sums, products and sorting, as loops along their axis."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import bitcast, sliced
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import BOOL, FLOAT64, INT32, INT64, is_float, limits
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.v0.compiler.legalization.idioms import flat, is_number, zeros
from nnkiln.targets.v0.compiler.legalization.loops import repeated, row, with_row

RULES = Rules()


@RULES.on("cumsum")
def running_sum(b: Builder, node: Node) -> Value:
    return _scan(b, node.inputs[0], node.attrs["axis"], "add", 0)


@RULES.on("reduce_product")
def last_running_product(b: Builder, node: Node) -> Value:
    (x,), axis = node.inputs, node.attrs["axis"]
    products = _scan(b, b.cast(x, FLOAT64 if is_float(x.dtype) else INT64), axis, "mul", 1)
    return b.cast(sliced(b, products, axis, x.shape[axis] - 1, 1), x.dtype)


def _scan(b: Builder, x: Value, axis: int, op: str, identity: int) -> Value:
    outer, count, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])

    def turn(b: Builder, number: Value, rows: Value, total: Value) -> list[Value]:
        total = b.op(op, total, row(b, rows, number, outer * inner))
        return [with_row(b, rows, number, total), total]

    rows = flat(b, b.transpose(b.reshape(x, (outer, count, inner)), (1, 0, 2)))
    rows, _ = repeated(b, count, turn, rows, constant(np.full(outer * inner, identity, x.dtype)))
    return b.reshape(b.transpose(b.reshape(rows, (count, outer, inner)), (1, 0, 2)), x.shape)


@RULES.on("argsort")
def selection_sort(b: Builder, node: Node) -> Value:
    """Each turn takes the first of the greatest elements that are left."""
    (x,), count = node.inputs, node.attrs["count"]
    lists, length = math.prod(x.shape[:-1]), x.shape[-1]
    places = constant(np.arange(length), INT32)

    def turn(b: Builder, number: Value, order: Value, taken: Value, keys: Value) -> list[Value]:
        left = b.op("select", taken, limits(keys.dtype)[0], keys)
        is_greatest = b.op("equal", keys, b.op("reduce_max", left, axis=1))
        candidates = b.op("select", taken, length, b.op("select", is_greatest, places, length))
        first = b.op("reduce_min", candidates, axis=1)
        taken = b.op("logical_or", taken, b.op("equal", places, first))
        return [with_row(b, order, number, first), taken]

    keys = b.reshape(_in_order(b, x) if is_float(x.dtype) else x, (lists, length))
    blanks = zeros(INT32, (count * lists,)), zeros(BOOL, keys.shape)
    order, _ = repeated(b, count, turn, *blanks, keys)
    return b.reshape(b.transpose(b.reshape(order, (count, lists)), (1, 0)), node.output.shape)


def _in_order(b: Builder, x: Value) -> Value:
    """Integers in the order of the floats. Both zeros are one, and every NaN is the greatest."""
    size = bitcast(b, b.op("abs", x), np.dtype(f"i{x.dtype.itemsize}"))
    signed = b.op("select", b.op("greater", 0, x), b.op("sub", 0, size), size)
    return b.op("select", is_number(b, x), signed, limits(size.dtype)[1])
