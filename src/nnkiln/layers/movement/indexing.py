"""Ops that read or write the rows that indices pick. An index out of range fails the run."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced, tiled
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8, Shape, limits
from nnkiln.layers.common.axes import (
    check_least_rank,
    check_shape,
    read_integer,
    read_sizes,
    resolve_axis,
)
from nnkiln.layers.movement.basics import (
    broadcast_to,
    check_between,
    for_every_type,
    joined,
    scalar,
)
from nnkiln.layers.table import Layer, Operand, Sized, for_each, layer_op

_SEGMENT_TYPES = "float32 int32"
_SEGMENT_COMBINERS = {"SUM": "add", "PROD": "mul", "MAX": "maximum", "MIN": "minimum"}


@layer_op("GATHER", "input indices", for_every_type("T int16|int32|int64 -> T"))
def gather(layer: Layer, x: Operand, indices: Operand) -> Value:
    axis = resolve_axis(layer.options.get("axis", 0), x.shape)
    given = layer.options.get("batch_dims", 0)
    shared = given + len(indices.shape) if given < 0 else given
    if not 0 <= shared <= axis or x.shape[:shared] != indices.shape[:shared]:
        raise GraphError(
            f"batch_dims is {given}, but the shapes {list(x.shape)} and {list(indices.shape)} "
            f"do not begin with that many equal sizes before axis {axis}"
        )
    return _gathered(layer.builder, x.value, indices.value, axis, shared)


@layer_op("GATHER_ND", "input indices", for_every_type("T int16|int32|int64 -> T"))
def gather_nd(layer: Layer, x: Operand, indices: Operand) -> Value:
    builder = layer.builder
    indexed, row = _split_by_depth(x.shape, indices)
    rows = builder.reshape(x.value, [math.prod(indexed), *row])
    return _gathered(builder, rows, row_numbers(builder, indices.value, indexed))


@layer_op(
    "EMBEDDING_LOOKUP",
    "indices table",
    [*for_every_type("int32 T -> T"), "int32 int2|int4|int8|uint8|float32 -> float32|float16"],
    note="A table that is dequantised has no zero point, and its uint8 is read as int8, as in "
    "LiteRT.",
)
def embedding_lookup(layer: Layer, indices: Operand, table: Operand) -> Value:
    builder = layer.builder
    (count,) = indices.shape_of_rank(1)
    check_least_rank(table, 2)
    rows = _gathered(builder, table.value, indices.value)
    if table.dtype == layer.output.dtype:
        return rows
    if table.dtype != FLOAT32:
        scales = _row_scales(table)
        if scales.shape:
            scales = _gathered(builder, scales, indices.value)
            scales = builder.reshape(scales, [count] + [1] * (len(rows.shape) - 1))
        signed = builder.cast(rows, INT8)
        rows = builder.op("mul", builder.cast(signed, FLOAT32), scales)
    return builder.cast(rows, layer.output.dtype)


@layer_op(
    "SCATTER_ND",
    "indices updates shape",
    for_each("int32|int64 T int32|int64 -> T", "float32 int8 uint8 int16 int32 int64 bool"),
    note="As in LiteRT, the stored values are summed from 0 whatever the zero point.",
)
def scatter_nd(layer: Layer, indices: Operand, updates: Operand, shape: Operand) -> Value:
    builder, sizes = layer.builder, read_sizes(shape)
    _, row = _split_by_depth(sizes, indices)
    check_shape(updates, *indices.shape[:-1], *row)
    dtype, combine = (UINT8, "maximum") if updates.dtype == BOOL else (updates.dtype, "add")
    zeros = broadcast_to(builder, constant(0, dtype), sizes)
    y = _scattered(builder, zeros, indices.value, builder.cast(updates.value, dtype), combine)
    return builder.cast(y, updates.dtype)


@layer_op(
    "SPARSE_TO_DENSE",
    "indices shape values default_value",
    for_every_type("int32|int64 int32|int64 T T -> T"),
    note="As in LiteRT, validate_indices is ignored, and of repeated indices the last counts.",
)
def sparse_to_dense(
    layer: Layer, indices: Operand, shape: Operand, values: Operand, default: Operand
) -> Value:
    builder, sizes = layer.builder, read_sizes(shape)
    count = indices.shape[0] if indices.shape else 1
    if len(indices.shape) > 1 or len(sizes) != 1:
        check_shape(indices, count, len(sizes))
    if values.shape:
        check_shape(values, count)
    dense = broadcast_to(builder, scalar(builder, default), sizes)
    coordinates = builder.reshape(indices.value, [count, len(sizes)])
    updates = broadcast_to(builder, values.value, [count])
    return _scattered(builder, dense, coordinates, updates, "replace")


@layer_op(
    "SEGMENT_SUM",
    "input segment_ids",
    for_each("T int32 -> T", _SEGMENT_TYPES),
    note="As in LiteRT, the ids begin at 0 and skip no number.",
)
def segment_sum(layer: Layer, x: Operand, segment_ids: Operand) -> Value | Sized:
    builder, ids = layer.builder, segment_ids.value
    check_least_rank(x, 1)
    count = x.shape[0]
    check_shape(segment_ids, count)
    if not count:
        return x.value
    message = "the segment ids must begin at 0, and rise by 0 or 1"
    check_between(builder, sliced(builder, ids, 0, 0, 1), 0, 0, message)
    earlier = joined(builder, [constant([0], INT32), sliced(builder, ids, 0, 0, count - 1)], 0)
    check_between(builder, builder.op("sub", ids, earlier), 0, 1, message)

    last = builder.reshape(sliced(builder, ids, 0, count - 1, 1), ())
    length = builder.op("add", builder.op("clamp", last, low=0, high=count - 1), 1)
    bound = count if length.data is None else int(length.data)
    zeros = broadcast_to(builder, constant(0, x.dtype), resized(x.shape, 0, bound))
    sums = _scattered(builder, zeros, builder.reshape(ids, [count, 1]), x.value, "add")
    return Sized(sums, length) if length.data is None else sums


def _unsorted_segments(
    combine: str, layer: Layer, x: Operand, segment_ids: Operand, num_segments: Operand
) -> Value:
    builder, rank = layer.builder, len(segment_ids.shape)
    check_shape(segment_ids, *x.shape[:rank])
    if (count := read_integer(num_segments)) < 0:
        raise GraphError(f"num_segments is {count}; it must be at least 0")
    ids = builder.reshape(segment_ids.value, [math.prod(segment_ids.shape), 1])
    message = f"the segment ids must be less than {count}"
    builder.results("check", builder.op("greater", count, ids), message=message)

    most = limits(x.dtype)[1] if x.is_integer else float(np.finfo(FLOAT32).max)
    least = limits(x.dtype)[0] if x.is_integer else -most
    start = constant({"add": 0, "mul": 1, "maximum": least, "minimum": most}[combine], x.dtype)
    updates = x.value
    if combine in ("maximum", "minimum") and not x.is_integer:  # NaN never wins a comparison.
        updates = builder.op("select", builder.op("equal", updates, updates), updates, start)
    # What has a negative id goes to a spare row at the end.
    rows = builder.op("select", builder.op("greater", 0, ids), count, ids)
    initial = broadcast_to(builder, start, [count + 1, *x.shape[rank:]])
    return sliced(builder, _scattered(builder, initial, rows, updates, combine), 0, 0, count)


for _name, _combine in _SEGMENT_COMBINERS.items():
    layer_op(
        f"UNSORTED_SEGMENT_{_name}",
        "input segment_ids num_segments",
        for_each("T int32 int32 -> T", _SEGMENT_TYPES),
        note="What has a negative id is left out, as the operator defines.",
    )(partial(_unsorted_segments, _combine))


def _gathered(builder: Builder, x: Value, indices: Value, axis: int = 0, shared: int = 0) -> Value:
    """The first `shared` axes of x and of the indices go together."""
    shape = resized(x.shape, axis, *indices.shape[shared:])
    batch, between = math.prod(x.shape[:shared]), math.prod(x.shape[shared:axis])
    length, count = x.shape[axis], math.prod(indices.shape[shared:])
    if indices.data is not None and indices.data.size == 1 and 0 <= indices.data.item() < length:
        return builder.reshape(sliced(builder, x, axis, indices.data.item(), 1), shape)
    rows = builder.reshape(x, [batch * between, length, math.prod(x.shape[axis + 1 :])])
    wide = builder.cast(indices, INT32) if indices.dtype == INT16 else indices
    repeated = tiled(builder, builder.reshape(wide, [batch, count]), [1, between])
    picked = builder.op("gather", rows, builder.reshape(repeated, [batch * between, count]))
    return builder.reshape(picked, shape)


def _scattered(builder: Builder, x: Value, indices: Value, updates: Value, combine: str) -> Value:
    """The last axis of `indices` holds coordinates along the first axes of x."""
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    indexed, row = x.shape[:depth], math.prod(x.shape[depth:])
    y = builder.op(
        "scatter",
        builder.reshape(x, [1, math.prod(indexed), row]),
        builder.reshape(row_numbers(builder, indices, indexed), [1, count]),
        builder.reshape(updates, [1, count, row]),
        combine=combine,
    )
    return builder.reshape(y, x.shape)


def _split_by_depth(shape: Shape, indices: Operand) -> tuple[Shape, Shape]:
    """The sizes of the axes that the indices run along, and of the others."""
    check_least_rank(indices, 1)
    if (depth := indices.shape[-1]) > len(shape):
        raise GraphError(f"an index has {depth} coordinates, but the shape is {list(shape)}")
    return shape[:depth], shape[depth:]


def row_numbers(builder: Builder, indices: Value, sizes: Shape) -> Value:
    """Coordinates as positions in row-major order."""
    if len(sizes) != 1:
        # The core checks only the position, in which one coordinate could make up for another.
        indices = builder.cast(indices, INT64)
        message = f"an index is outside the shape {list(sizes)}"
        check_between(builder, indices, 0, [size - 1 for size in sizes], message)
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        offsets = builder.op("mul", indices, constant(strides, INT64))
        indices = builder.op("reduce_sum", offsets, axis=len(offsets.shape) - 1)
    return builder.reshape(indices, indices.shape[:-1])


def _row_scales(table: Operand) -> Value:
    """One float32 for the whole table, or a vector with one for each row."""
    quantization = table.quantization
    if quantization is None:
        raise GraphError(f"the table is {table.dtype.name}, but has no scale")
    if any(quantization.zero_points):
        raise UnsupportedError("of a table whose zero point is not 0, with a float result")
    if not quantization.per_channel:
        return constant(quantization.scales[0], FLOAT32)
    if (quantization.axis, len(quantization.scales)) != (0, table.shape[0]):
        raise GraphError(
            f"the table has {table.shape[0]} rows, but {len(quantization.scales)} scales "
            f"along axis {quantization.axis}"
        )
    return constant(quantization.scales, FLOAT32)
