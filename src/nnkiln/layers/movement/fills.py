"""Ops that make a large tensor out of little: repeats, ranges, one-hot rows and diagonals."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import MOST_COUNT
from nnkiln.core.idioms import tiled
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.layers.common.axes import (
    check_least_rank,
    check_shape,
    check_single,
    read_integer,
    read_sizes,
    with_new_axis,
)
from nnkiln.layers.movement.basics import (
    broadcast_to,
    for_every_type,
    padded_along,
    positions,
    progression,
    scalar,
)
from nnkiln.layers.table import Layer, Operand, for_each, layer_op


@layer_op("FILL", "shape value", for_every_type("int32|int64 T -> T"))
def fill(layer: Layer, shape: Operand, value: Operand) -> Value:
    return broadcast_to(layer.builder, scalar(layer.builder, value), read_sizes(shape))


@layer_op("BROADCAST_TO", "input shape", for_every_type("T int32|int64 -> T"))
def broadcast(layer: Layer, x: Operand, shape: Operand) -> Value:
    return broadcast_to(layer.builder, x.value, read_sizes(shape))


@layer_op("TILE", "input multiples", for_every_type("T int32|int64 -> T"))
def tile(layer: Layer, x: Operand, multiples: Operand) -> Value:
    check_shape(multiples, len(x.shape))
    return tiled(layer.builder, x.value, read_sizes(multiples))


@layer_op("RANGE", "start limit delta", for_each("T T T -> T", "float32 int32 int64"))
def range_(layer: Layer, *operands: Operand) -> Value:
    for operand in operands:
        check_single(operand)
    start, limit, delta = (operand.constant().ravel()[0] for operand in operands)
    described = f"the range from {start} to {limit} in steps of {delta}"
    if not (start <= limit and delta > 0) and not (start >= limit and delta < 0):
        raise GraphError(f"{described} never arrives")
    if layer.output.is_integer:
        count = -((int(start) - int(limit)) // int(delta))
    else:
        with np.errstate(all="ignore"):
            count = np.ceil((limit - start) / delta).item()
    if not count <= MOST_COUNT:
        raise GraphError(f"{described} has over {MOST_COUNT:,} elements")
    return progression(layer.builder, constant(start), constant(delta), int(count))


@layer_op(
    "ONE_HOT",
    "indices depth on_value off_value",
    for_every_type("int32|int64 int32 T T -> T"),
    note="An index outside the depth gives only off values, as the operator defines.",
)
def one_hot(layer: Layer, indices: Operand, depth: Operand, on: Operand, off: Operand) -> Value:
    builder = layer.builder
    if (classes := read_integer(depth)) < 0:
        raise GraphError(f"the depth is {classes}; it must be at least 0")
    shape, axis = with_new_axis(indices.shape, layer.options.get("axis", 0))
    along_axis = [classes] + [1] * (len(indices.shape) - axis)
    labels = builder.reshape(positions(builder, classes, indices.dtype), along_axis)
    is_hot = builder.op("equal", builder.reshape(indices.value, shape), labels)
    return builder.op("select", is_hot, scalar(builder, on), scalar(builder, off))


@layer_op(
    "MATRIX_DIAG",
    "diagonal",
    for_every_type("T -> T"),
    note="As in LiteRT, the other elements are stored as 0 whatever the zero point.",
)
def matrix_diag(layer: Layer, diagonal: Operand) -> Value:
    check_least_rank(diagonal, 1)
    size, zero = diagonal.shape[-1], constant(0, diagonal.value.dtype)
    return _with_diagonal(layer.builder, zero, diagonal.value, size, size)


@layer_op("MATRIX_SET_DIAG", "input diagonal", for_every_type("T T -> T"))
def matrix_set_diag(layer: Layer, x: Operand, diagonal: Operand) -> Value:
    check_least_rank(x, 2)
    *batch, rows, columns = x.shape
    check_shape(diagonal, *batch, min(rows, columns))
    return _with_diagonal(layer.builder, x.value, diagonal.value, rows, columns)


def _with_diagonal(builder: Builder, x: Value, diagonal: Value, rows: int, columns: int) -> Value:
    *batch, length = diagonal.shape
    row_numbers = builder.reshape(positions(builder, rows), [rows, 1])
    on_diagonal = builder.op("equal", row_numbers, positions(builder, columns))
    row = builder.reshape(diagonal, [*batch, 1, length])
    whole_row = padded_along(builder, row, len(batch) + 1, after=columns - length)
    return builder.op("select", on_diagonal, whole_row, x)
