"""Operators that make a large tensor out of little: repeats, ranges, one-hot rows and masks."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.checks import (
    ANY,
    MOST_COUNT,
    NUMBERS,
    WIDE,
    broadcast,
    check_elements,
    check_rank,
    check_same_dtype,
)
from nnkiln.core.idioms import sliced, tiled
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.operators.offsets import distance
from nnkiln.formats.onnx.operators.shapes import known_number, single
from nnkiln.formats.onnx.reader import attribute_array
from nnkiln.formats.onnx.tensors import element_type
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32, INT64, DType, Shape, TensorType, is_integer
from nnkiln.layers.common.axes import MOST_AXES, with_new_axis
from nnkiln.layers.movement.basics import broadcast_to, positions, progression
from nnkiln.layers.table import core_dtype


def _sizes(t: Translation, x: Value, role: str) -> Shape:
    sizes = t.known_integers(x, role)
    if len(sizes) > MOST_AXES:
        raise GraphError(f"the {role} has {len(sizes)} entries; the limit is {MOST_AXES}")
    if not all(0 <= size <= MOST_COUNT for size in sizes):
        raise GraphError(f"the entries of the {role} {list(sizes)} must be 0 to {MOST_COUNT:,}")
    return sizes


def _held(dtype: DType) -> DType:
    if dtype.kind == "c" or not ANY.includes(core_dtype(dtype)):
        raise UnsupportedError(f"with a result of the type {dtype.name}")
    return core_dtype(dtype)


@onnx_op("Expand", "input shape")
def expand(t: Translation, x: Value, shape: Value) -> Value:
    wanted = TensorType(x.dtype, _sizes(t, shape, "shape"))
    return broadcast_to(t.builder, x, broadcast(x.type, wanted))


@onnx_op("Tile", "input repeats")
def tile(t: Translation, x: Value, repeats: Value) -> Value:
    multiples = _sizes(t, repeats, "repeats")
    if len(multiples) != len(x.shape):
        raise GraphError(f"the shape {list(x.shape)} cannot have the repeats {list(multiples)}")
    return tiled(t.builder, x, multiples)


@onnx_op("ConstantOfShape", "shape")
def constant_of_shape(t: Translation, shape: Value) -> Value:
    given = t.node.attrs.get("value")
    element = np.zeros((), FLOAT32) if given is None else attribute_array(given)
    value = single(t, constant(element.astype(_held(element.dtype))), "value")
    return broadcast_to(t.builder, value, _sizes(t, shape, "shape"))


@onnx_op("Range", "start limit delta", note="Element i is start + i * delta, as ONNX defines.")
def range_(t: Translation, start: Value, limit: Value, delta: Value) -> Value:
    b = t.builder
    check_same_dtype(start.type, limit.type, delta.type)
    check_elements("the start", start.dtype, NUMBERS)
    first, _, step = single(t, start, "start"), single(t, limit, "limit"), single(t, delta, "delta")
    count = _range_length(t, start, limit, delta)
    if is_integer(start.dtype):
        return progression(b, first, step, count)
    wide = FLOAT64 if start.dtype == FLOAT64 else FLOAT32
    offsets = t.op("mul", b.cast(positions(b, count), wide), b.cast(step, wide))
    return b.cast(t.op("add", b.cast(first, wide), offsets), start.dtype)


def _range_length(t: Translation, start: Value, limit: Value, delta: Value) -> int:
    if not (step := known_number(t, delta, "delta")):
        raise GraphError("the delta is 0")
    is_exact = is_integer(start.dtype)
    span: float | None = distance(t.builder, (start, 0), (limit, 0)) if is_exact else None
    if span is None:
        span = known_number(t, limit, "limit") - known_number(t, start, "start")
    count = ceil_div(int(span), int(step)) if is_exact else span / step
    if not count <= MOST_COUNT:
        raise GraphError(f"a range over {span} in steps of {step} has too many elements")
    return math.ceil(max(count, 0))


@onnx_op("OneHot", "indices depth values")
def one_hot(t: Translation, indices: Value, depth: Value, values: Value) -> Value:
    b, number = t.builder, known_number(t, depth, "depth")
    if not 0 <= number <= MOST_COUNT:
        raise GraphError(f"the depth is {number}; it must be from 0 to {MOST_COUNT:,}")
    if values.shape != (2,):
        raise GraphError(f"the values must be a pair, off and then on, but are {values.type}")
    if not WIDE.includes(indices.dtype):
        indices = t.op("cast", indices, dtype=INT64, rounding="truncate")
    _, axis = with_new_axis(indices.shape, t.integer("axis", -1))
    from_the_end = t.op("add", indices, int(number))
    indices = t.op("select", t.op("greater", 0, indices), from_the_end, indices)
    off, on = (b.reshape(sliced(b, values, 0, entry, 1), ()) for entry in range(2))
    return t.layer(
        "ONE_HOT", indices, constant(int(number), INT32), on, off, dtype=on.dtype, axis=axis
    )


def _diagonals(t: Translation, rows: int, columns: int, k: Value) -> tuple[Value, Value]:
    """A row of column numbers, and a column with the one at which each row meets diagonal k."""
    b = t.builder
    within = b.cast(t.op("clamp", b.cast(k, INT64), low=-rows, high=columns), INT32)
    return positions(b, columns), t.op("add", b.reshape(positions(b, rows), (rows, 1)), within)


@onnx_op("EyeLike", "input")
def eye_like(t: Translation, x: Value) -> Value:
    check_rank("the input", x.type, 2)
    code = t.integer("dtype", None)
    meeting = _diagonals(t, x.shape[0], x.shape[1], constant(t.integer("k", 0), INT64))
    dtype = x.dtype if code is None else _held(element_type(code))
    return t.builder.cast(t.op("equal", *meeting), dtype)


@onnx_op("Trilu", "input k?")
def triangle(t: Translation, x: Value, k: Value | None) -> Value:
    if len(x.shape) < 2:
        raise GraphError(f"the input must have 2 or more axes, but is {x.type}")
    offset = constant(0, INT64) if k is None else single(t, k, "k")
    columns, diagonal = _diagonals(t, x.shape[-2], x.shape[-1], offset)
    ordered = (columns, diagonal) if t.integer("upper", 1) else (diagonal, columns)
    return t.op("select", t.op("greater_equal", *ordered), x, constant(0, x.dtype))
