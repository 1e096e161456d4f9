"""Functions whose operands say which elements to take. An index out of range is an error."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import boxed, gathered
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import FLOAT32, INT32, INT64, UINT8
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.common.rows import positions, take_along_rows
from nnkiln.layers.movement.basics import check_between
from nnkiln.targets.stackvm.tensors.reductions import is_position
from nnkiln.targets.stackvm.tensors.table import Number, Operation, defines
from nnkiln.targets.strides import row_major_strides


def _wrapped(b: Builder, indices: Value, lengths: int | tuple[int, ...]) -> Value:
    """A negative index counts from the end."""
    from_end = b.op("add", indices, b.cast(constant(lengths, INT64), indices.dtype))
    return b.op("select", b.op("greater", 0, indices), from_end, indices)


@defines("gather")
def gather(op: Operation, src: Number, dst: Number, indices: Number) -> None:
    x, picks = op.source(src), op.read(indices, INT32, "rshape_indices")
    axis = resolve_axis(op["axis"], x.shape)
    op.write(dst, op.declared(gathered(op.b, x, axis, _wrapped(op.b, picks, x.shape[axis]))))


@defines("gather_nd")
def gather_nd(op: Operation, src: Number, dst: Number, indices: Number) -> None:
    b, first = op.b, op["batch_dims"]
    x, picks = op.source(src), op.read(indices, INT32, "rshape_indices")
    end = first + picks.shape[-1] if first < len(picks.shape) else len(x.shape) + 1
    if end > len(x.shape) or picks.shape[:first] != x.shape[:first]:
        raise GraphError(f"{picks.type} cannot index {x.type} with {first} batch axes")
    lengths, batches = x.shape[first:end], math.prod(x.shape[:first])
    places = _wrapped(b, b.cast(picks, INT64), lengths)
    message = f"an index is outside the shape {list(lengths)}"
    check_between(b, places, 0, [n - 1 for n in lengths], message)
    offsets = b.op("mul", places, constant(row_major_strides(lengths), INT64))
    offsets = b.op("reduce_sum", offsets, axis=len(picks.shape) - 1)
    rows = b.reshape(x, (batches, math.prod(lengths), math.prod(x.shape[end:])))
    y = b.op("gather", rows, b.reshape(offsets, (batches, math.prod(picks.shape[first:-1]))))
    op.write(dst, op.declared(b.reshape(y, (*picks.shape[:-1], *x.shape[end:]))))


@defines("gather_elements")
def gather_elements(op: Operation, src: Number, indices: Number, dst: Number) -> None:
    b, x = op.b, op.read(src, FLOAT32, "input_shape_src")
    picks = op.read(indices, INT64, "indices_shape_src")
    axis, last = resolve_axis(op["axis"], x.shape), len(x.shape) - 1
    if len(picks.shape) != len(x.shape):
        raise GraphError(f"{picks.type} must have as many axes as {x.type}")
    x = boxed(b, x, [0] * len(x.shape), resized(picks.shape, axis, x.shape[axis]))
    swap = [{axis: last, last: axis}.get(each, each) for each in range(len(x.shape))]
    x, picks = b.transpose(x, swap), b.transpose(_wrapped(b, picks, x.shape[axis]), swap)
    matrices = (b.reshape(v, (math.prod(v.shape[:-1]), v.shape[-1])) for v in (x, picks))
    op.write(dst, b.transpose(b.reshape(take_along_rows(b, *matrices), picks.shape), swap))


@defines("compress")
def compress(op: Operation, src: Number, condition: Number, dst: Number) -> None:
    """The condition decides how much is written, so its value is needed to plan the step.

    The axis after the last stands for the flattened input.
    """
    b, x, axis = op.b, op.read(src, FLOAT32, "input_shape_src"), float(op["axis"])
    if not axis.is_integer():
        raise GraphError(f"the axis must be a whole number, not {axis}")
    if axis == len(x.shape):
        x, axis = b.reshape(x, (x.type.size,)), 0
    axis = resolve_axis(int(axis), x.shape)
    kept = np.flatnonzero(op.peek(op.window(condition, UINT8, "condition_shape_src")))
    op.write(dst, gathered(b, x, axis, constant(kept[kept < x.shape[axis]], INT64)))


@defines("onehot")
def onehot(
    op: Operation, indices: Number, _depth: Number, on: Number, off: Number, dst: Number
) -> None:
    b, picks, shape = op.b, op.read(indices, INT32, "rshape_indices"), op.shape("rshape_dest")
    op.allow(op.dtype(), shape)
    axis = resolve_axis(op["axis"], shape)
    if op["onehot_mode"] != "normal":
        picks = _wrapped(b, picks, shape[axis])
    values = [op.read(address, op.dtype(), ()) for address in (on, off)]
    op.write(dst, b.op("select", is_position(b, picks, shape, axis), *values))


@defines("trilu")
def trilu(op: Operation, src: Number, dst: Number) -> None:
    b, x = op.b, op.source(src)
    if len(x.shape) < 2:
        raise GraphError(f"the input must have 2 or more axes, but is {x.type}")
    height, width = x.shape[-2:]
    diagonals = b.op("sub", positions(b, width), b.reshape(positions(b, height), (height, 1)))
    edge = min(max(op["k"], -height), width)
    sides = (diagonals, edge) if op["upper"] else (edge, diagonals)
    op.write(dst, b.op("select", b.op("greater_equal", *sides), x, constant(0, x.dtype)))
