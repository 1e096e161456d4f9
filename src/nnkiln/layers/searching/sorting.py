"""Ops that search a tensor: for its greatest, its distinct and its non-zero elements."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import BOOL, INT8, INT16, INT32, INT64, is_float, limits
from nnkiln.layers.common.rows import filled, positions, put, take, take_along_rows
from nnkiln.layers.table import Layer, Operand, Sized, for_each, layer_op

_ORDERED_TYPES = "float32 int8 uint8 int16 int32 int64"


@layer_op(
    "TOPK_V2",
    "input k",
    for_each("T int32|int16 -> T int32|int16", _ORDERED_TYPES),
    note="Of equal elements the earlier comes first, and NaN comes last.",
)
def top_k(layer: Layer, x: Operand, k: Operand) -> tuple[Value, Value]:
    b, index_type = layer.builder, layer.results[1].dtype
    if not x.shape:
        raise GraphError("the input must have at least one axis")
    if math.prod(k.shape) != 1:
        raise GraphError(f"k must be one number, but its shape is {list(k.shape)}")
    *outer, length = x.shape
    count = max(int(k.constant().item()), 0)
    if count > length:
        raise GraphError(f"k is {count}, but the input's last axis has only {length} elements")
    if count and length > limits(index_type)[1]:
        raise GraphError(f"{index_type} indices cannot count the {length} elements of a row")
    rows = b.reshape(x.value, (math.prod(outer), length))
    order = b.op("argsort", with_nan_lowest(b, rows), count=count)
    values, indices = take_along_rows(b, rows, order), b.cast(order, index_type)
    return b.reshape(values, (*outer, count)), b.reshape(indices, (*outer, count))


@layer_op(
    "UNIQUE",
    "input",
    for_each("T -> T int32|int64", _ORDERED_TYPES),
    note="Every NaN counts as a value of its own.",
)
def unique(layer: Layer, x: Operand) -> tuple[Value | Sized, Value]:
    b, index_type = layer.builder, layer.results[1].dtype
    (size,) = x.shape_of_rank(1)
    if size <= 1:
        return x.value, filled(b, 0, index_type, x.shape)
    firsts = _first_occurrences(b, x.value)
    distinct_so_far = _running_count(b, b.op("equal", firsts, positions(b, size)))
    indices = b.op("sub", take(b, distinct_so_far, firsts), 1)
    values = put(b, filled(b, 0, x.value.dtype, x.shape), indices, take(b, x.value, firsts))
    return Sized(values, _last(b, distinct_so_far)), b.cast(indices, index_type)


@layer_op("WHERE", "condition", ["bool|float32|int8|uint8|int32|uint32|int64 -> int64"])
def where(layer: Layer, condition: Operand) -> Value | Sized:
    b, shape = layer.builder, condition.shape
    if not shape:
        raise GraphError("the condition must have at least one axis")
    size = math.prod(shape)
    if not size:
        return filled(b, 0, INT64, (0, len(shape)))
    chosen = b.reshape(condition.value, (size,))
    if chosen.dtype != BOOL:
        chosen = b.op("logical_not", b.op("equal", chosen, 0))
    chosen_so_far = _running_count(b, chosen)
    # The positions that are not chosen all land in a spare first slot.
    slots = b.op("select", chosen, chosen_so_far, 0)
    packed = put(b, filled(b, 0, INT32, (size + 1,)), slots, positions(b, size))
    coordinates = _coordinates(b, b.reshape(sliced(b, packed, 0, 1, size), (size, 1)), shape)
    return Sized(b.cast(coordinates, INT64), _last(b, chosen_so_far))


def with_nan_lowest(b: Builder, x: Value) -> Value:
    """Keys that are ordered like `x`. A float's bits are its sign and then its magnitude."""
    if not is_float(x.dtype):
        return x
    integer = {1: INT8, 2: INT16, 4: INT32, 8: INT64}[x.dtype.itemsize]
    bits, lowest = b.op("bitcast", x, dtype=integer), limits(integer)[0]
    signed = b.op("select", b.op("greater", 0, bits), b.op("sub", lowest, bits), bits)
    return b.op("select", b.op("equal", x, x), signed, lowest)


def _first_occurrences(b: Builder, x: Value) -> Value:
    """For each element, the position of the first that equals it. Sorting puts those in a run."""
    (size,) = x.shape
    order = b.op("argsort", x, count=size)
    ordered = take(b, x, order)
    repeats = b.op("equal", sliced(b, ordered, 0, 1, size - 1), sliced(b, ordered, 0, 0, size - 1))
    runs = b.op("pad", _running_count(b, b.op("logical_not", repeats)), 0, padding=((1, 0),))
    first_of_run = put(b, filled(b, size, INT32, x.shape), runs, order, combine="minimum")
    return put(b, filled(b, 0, INT32, x.shape), order, take(b, first_of_run, runs))


def _coordinates(b: Builder, flat: Value, shape: tuple[int, ...]) -> Value:
    inner_first = []
    for size in reversed(shape[1:]):
        outer = b.op("intdiv", flat, size)
        inner_first.append(b.op("sub", flat, b.op("mul", outer, size)))
        flat = outer
    return b.op("concat", flat, *reversed(inner_first), axis=1)


def _running_count(b: Builder, flags: Value) -> Value:
    return b.op("cumsum", b.cast(flags, INT32), axis=0)


def _last(b: Builder, vector: Value) -> Value:
    return b.reshape(sliced(b, vector, 0, vector.shape[0] - 1, 1), ())
