"""Operators that read or write what indices pick. An index out of range fails the run."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import NUMBERS, WIDE, check_elements, check_same_dtype
from nnkiln.core.idioms import boxed, tiled
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import BOOL, FLOAT64, INT32, INT64, UINT8, UINT64, Shape, is_float
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.common.rows import filled, take_along_rows
from nnkiln.layers.movement.basics import check_between, positions
from nnkiln.layers.movement.indexing import row_numbers
from nnkiln.layers.movement.slices import Span, take_spans

_REDUCTIONS = {"none": "replace", "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}
_OF_TRUTH_VALUES = {"add": "maximum", "mul": "minimum"}


def as_rows(b: Builder, x: Value, axis: int) -> Value:
    """A matrix with a row for each line of x along the axis."""
    moved = b.transpose(x, (*resized(range(len(x.shape)), axis), axis))
    return b.reshape(moved, (math.prod(moved.shape[:-1]), x.shape[axis]))


def from_rows(b: Builder, rows: Value, shape: Shape, axis: int) -> Value:
    """Undoes `as_rows` of a tensor of that shape. The rows may have another length by now."""
    last = len(shape) - 1
    moved = b.reshape(rows, (*resized(shape, axis), rows.shape[1]))
    return b.transpose(moved, (*range(axis), last, *range(axis, last)))


def _from_the_start(b: Builder, indices: Value, sizes: int | Sequence[int]) -> Value:
    """An index that is too far below 0 stays as it is, for the message that it will cause."""
    check_elements("the indices", indices.dtype, WIDE)
    if indices.data is not None and not (indices.data < 0).any():
        return indices  # Shape arithmetic has many of these, and repeats them for each shape.
    wrapped = b.op("add", indices, constant(sizes, indices.dtype))
    wraps = b.op("logical_and", b.op("greater", 0, indices), b.op("greater_equal", wrapped, 0))
    return b.op("select", wraps, wrapped, indices)


@onnx_op("Gather", "data indices")
def gather(t: Translation, x: Value, indices: Value) -> Value:
    axis = resolve_axis(t.integer("axis", 0), x.shape)
    return gather_along(t, x, _from_the_start(t.builder, indices, x.shape[axis]), axis)


def gather_along(t: Translation, x: Value, indices: Value, axis: int) -> Value:
    b = t.builder
    if span := _evenly_spaced(indices, x.shape[axis]):
        spans = [span if each == axis else Span(0, size) for each, size in enumerate(x.shape)]
        return b.reshape(take_spans(b, x, spans), resized(x.shape, axis, *indices.shape))
    return t.layer("GATHER", x, indices, axis=axis)


def _evenly_spaced(indices: Value, length: int) -> Span | None:
    if indices.data is None or not indices.data.size:
        return None
    flat = indices.data.ravel()
    if flat.min() < 0 or flat.max() >= length:
        return None
    steps = np.diff(flat) if flat.size > 1 else np.ones(1, INT64)
    is_even = steps[0] and (steps == steps[0]).all()
    return Span(int(flat[0]), flat.size, int(steps[0])) if is_even else None


@onnx_op("GatherElements", "data indices")
def gather_elements(t: Translation, x: Value, indices: Value) -> Value:
    b, (axis, reached, rows) = t.builder, _along_lines(t, x, indices)
    return from_rows(b, take_along_rows(b, as_rows(b, reached, axis), rows), indices.shape, axis)


@onnx_op("Scatter ScatterElements", "data indices updates", note="Updates are applied in order.")
def scatter_elements(t: Translation, x: Value, indices: Value, updates: Value) -> Value:
    b, (axis, reached, rows) = t.builder, _along_lines(t, x, indices)
    _check_updates(x, updates, indices.shape)
    old, new = (as_rows(b, each, axis) for each in (reached, updates))
    y = _scattered(t, b.reshape(old, (*old.shape, 1)), rows, new)
    y = from_rows(b, b.reshape(y, old.shape), reached.shape, axis)
    corner = constant([0] * len(x.shape), INT32)
    return y if y.shape == x.shape else t.op("dynamic_update_slice", x, y, corner)


def _along_lines(t: Translation, x: Value, indices: Value) -> tuple[int, Value, Value]:
    """The axis, the part of x that the indices reach, and a row of them for each of its lines."""
    b, axis = t.builder, resolve_axis(t.integer("axis", 0), x.shape)
    box = resized(indices.shape, axis, x.shape[axis])
    if len(indices.shape) != len(x.shape) or any(map(int.__gt__, box, x.shape)):
        raise GraphError(
            f"the indices {indices.type} must have the rank of the data {x.type}, "
            f"and be no larger except along axis {axis}"
        )
    rows = as_rows(b, _from_the_start(b, indices, x.shape[axis]), axis)
    return axis, boxed(b, x, [0] * len(box), box), rows


@onnx_op("GatherND", "data indices")
def gather_nd(t: Translation, x: Value, indices: Value) -> Value:
    shared = t.integer("batch_dims", 0)
    rows, numbers, shape = _by_coordinates(t.builder, x, indices, shared)
    return t.builder.reshape(t.op("gather", rows, numbers), shape)


@onnx_op("ScatterND", "data indices updates", note="Updates are applied in order.")
def scatter_nd(t: Translation, x: Value, indices: Value, updates: Value) -> Value:
    rows, numbers, shape = _by_coordinates(t.builder, x, indices, 0)
    _check_updates(x, updates, shape)
    return t.builder.reshape(_scattered(t, rows, numbers, updates), x.shape)


def _by_coordinates(
    b: Builder, x: Value, indices: Value, shared: int
) -> tuple[Value, Value, Shape]:
    """The operands of a core gather or scatter, and the shape of all that the indices pick."""
    if not 0 <= shared < len(indices.shape) or x.shape[:shared] != indices.shape[:shared]:
        raise GraphError(
            f"the data {x.type} and the indices {indices.type} must begin with {shared} equal "
            "sizes, and the indices have an axis besides"
        )
    if (end := shared + indices.shape[-1]) > len(x.shape):
        raise GraphError(f"an index has {indices.shape[-1]} coordinates, too many for {x.type}")
    batch, indexed, row = math.prod(x.shape[:shared]), x.shape[shared:end], x.shape[end:]
    numbers = row_numbers(b, _from_the_start(b, indices, indexed), indexed)
    return (
        b.reshape(x, (batch, math.prod(indexed), math.prod(row))),
        b.reshape(numbers, (batch, math.prod(indices.shape[shared:-1]))),
        (*indices.shape[:-1], *row),
    )


def _check_updates(x: Value, updates: Value, shape: Shape) -> None:
    check_same_dtype(x.type, updates.type)
    if updates.shape != shape:
        raise GraphError(f"the updates must have the shape {list(shape)}, but are {updates.type}")


def _scattered(t: Translation, rows: Value, numbers: Value, updates: Value) -> Value:
    b, reduction = t.builder, t.choice("reduction", (*_REDUCTIONS, "mean"))
    updates = b.reshape(updates, (*numbers.shape, rows.shape[2]))
    if reduction == "mean":
        return _averaged(b, rows, numbers, updates)
    combine, dtype = _REDUCTIONS[reduction], rows.dtype
    if dtype == BOOL and combine != "replace":
        combine, dtype = _OF_TRUTH_VALUES.get(combine, combine), UINT8
    y = t.op("scatter", b.cast(rows, dtype), numbers, b.cast(updates, dtype), combine=combine)
    return b.cast(y, rows.dtype)


def _averaged(b: Builder, rows: Value, numbers: Value, updates: Value) -> Value:
    """Each row's mean with its updates. That of integers is exact, and rounded down."""
    check_elements("the data", rows.dtype, NUMBERS)
    wide = FLOAT64 if is_float(rows.dtype) else UINT64 if rows.dtype == UINT64 else INT64
    old, new = b.cast(rows, wide), b.cast(updates, wide)

    def summed(old: Value, new: Value) -> Value:
        return b.op("scatter", old, numbers, new, combine="add")

    counts = summed(*(filled(b, 1, wide, (*x.shape[:2], 1)) for x in (rows, updates)))
    if is_float(wide):
        return b.cast(b.op("divide", summed(old, new), counts), rows.dtype)
    # Dividing first keeps the sum from overflowing.
    parts = _divided(b, old, counts), _divided(b, new, b.op("gather", counts, numbers))
    quotients, remainders = map(summed, *parts)
    return b.cast(b.op("add", quotients, b.op("intdiv", remainders, counts)), rows.dtype)


@onnx_op("TensorScatter", "past_cache update write_indices?")
def tensor_scatter(t: Translation, cache: Value, update: Value, starts: Value | None) -> Value:
    b, axis = t.builder, resolve_axis(t.integer("axis", -2), cache.shape)
    if not axis or len(update.shape) != len(cache.shape) or update.shape[axis] > cache.shape[axis]:
        raise GraphError(f"{update.type} cannot be written into {cache.type} along axis {axis}")
    batch, room, count = cache.shape[0], cache.shape[axis], update.shape[axis]
    _check_updates(cache, update, resized(cache.shape, axis, count))
    if starts is None:
        starts = tiled(b, constant([0], INT32), [batch])
    if starts.shape != (batch,) or not WIDE.includes(starts.dtype):
        raise GraphError(f"the write_indices must be {batch} integers, but are {starts.type}")
    if not update.type.size:
        return cache
    is_circular = t.choice("mode", ("linear", "circular")) == "circular"
    if is_circular:
        _, starts = _divided(b, starts, room)
    else:
        message = f"the write_indices must be from 0 to {room - count}"
        check_between(b, starts, 0, room - count, message)
    places = t.op("add", b.reshape(starts, (batch, 1)), positions(b, count, starts.dtype))
    heads, inner = math.prod(cache.shape[1:axis]), math.prod(cache.shape[axis + 1 :])
    places = tiled(b, _divided(b, places, room)[1] if is_circular else places, (1, heads))
    y = t.op(
        "scatter",
        b.reshape(cache, (batch * heads, room, inner)),
        b.reshape(places, (batch * heads, count)),
        b.reshape(update, (batch * heads, count, inner)),
    )
    return b.reshape(y, cache.shape)


def _divided(b: Builder, x: Value, divisor: Value | int) -> tuple[Value, Value]:
    """As Python's divmod, by a positive divisor."""
    quotient = b.op("intdiv", x, divisor)
    is_short = b.op("greater", b.op("mul", quotient, divisor), x)
    quotient = b.op("sub", quotient, b.cast(is_short, x.dtype))
    return quotient, b.op("sub", x, b.op("mul", quotient, divisor))
