"""Reductions, normalisations and orders along axes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from nnkiln.core.builder import Builder
from nnkiln.core.checks import FLOATS, WIDE, check_elements
from nnkiln.core.idioms import order_reversed, sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import FLOAT32, INT64, Shape, is_float
from nnkiln.layers.common.axes import resolve_axes, resolve_axis
from nnkiln.layers.common.rows import positions, take_along_rows
from nnkiln.layers.movement.basics import flipped, padded_along
from nnkiln.targets.stackvm.tensors.table import Number, Operation, defines, real

# When the last extreme is asked for, a value this close to it counts as equal.
_TIE = 1e-6


@dataclass(frozen=True, slots=True)
class Reducer:
    op: str
    combine: str
    neutral: float

    def begun(self, b: Builder, y: Value, initial: float) -> Value:
        """The result, had the reduction started from `initial`."""
        if initial == self.neutral:
            return y
        start = b.op("cast", constant(initial, FLOAT32), dtype=y.dtype, rounding="truncate")
        return b.op(self.combine, y, start)


REDUCERS = {
    "mean": Reducer("reduce_sum", "add", 0.0),
    "sum": Reducer("reduce_sum", "add", 0.0),
    "min": Reducer("reduce_min", "minimum", math.inf),
    "max": Reducer("reduce_max", "maximum", -math.inf),
}


def _along(b: Builder, op: str, x: Value, axes: Iterable[int]) -> Value:
    for axis in sorted(axes):
        x = b.op(op, x, axis=axis)
    return x


def _write_reduced(op: Operation, dst: Number, y: Value, axes: frozenset[int]) -> None:
    kept = [n for axis, n in enumerate(y.shape) if op["keep_dims"] or axis not in axes]
    op.write(dst, op.b.reshape(y, kept))


@defines("reduce")
def reduce(op: Operation, src: Number, dst: Number, initial: Number) -> None:
    b, x, name = op.b, op.source(src), op["reduce_op"]
    axes, reducer = resolve_axes(op.shape("rshape_axis"), x.shape), REDUCERS[name]
    y = _along(b, reducer.op, x, axes)
    if name in ("mean", "sum") or op.is_before("1.6"):
        y = reducer.begun(b, y, real(initial, "the initial value"))
    if name == "mean":
        count = b.cast(constant(math.prod(x.shape[axis] for axis in axes), INT64), x.dtype)
        y = b.op("divide" if is_float(x.dtype) else "intdiv", y, count)
    _write_reduced(op, dst, y, axes)


@defines("reduce_prod")
def reduce_prod(op: Operation, src: Number, dst: Number) -> None:
    x = op.source(src, None if "datatype" in op.fields else FLOAT32)
    axes = resolve_axes(op.shape("rshape_axes"), x.shape)
    _write_reduced(op, dst, _along(op.b, "reduce_product", x, axes), axes)


@defines("reduce_arg")
def reduce_arg(op: Operation, src: Number, dst: Number) -> None:
    b, x = op.b, op.source(src, op.dtype("datatype_src"))
    check_elements("the result", op.dtype("datatype_dest"), WIDE)
    axes = resolve_axes(op.shape("rshape_axis"), x.shape)
    if len(axes) != 1:
        raise GraphError(f"it takes one axis, not {sorted(axes)}")
    (axis,) = axes
    x = order_reversed(b, x) if op["reduce_arg_op"] == "min" else x
    if op["select_last_idx"]:
        peak = b.op("reduce_max", x, axis=axis)
        ties = b.op("equal", x, peak)
        if is_float(x.dtype):
            ties = b.op("logical_or", ties, b.op("greater", _TIE, b.op("sub", peak, x)))
        from_end = b.op("argmax", flipped(b, b.cast(ties, FLOAT32), [axis]), axis=axis)
        found = b.op("sub", x.shape[axis] - 1, from_end)
    else:
        found = b.op("argmax", x, axis=axis)
    found = b.reshape(b.cast(found, op.dtype("datatype_dest")), resized(x.shape, axis, 1))
    _write_reduced(op, dst, found, axes)


def is_position(b: Builder, indices: Value, shape: Shape, axis: int) -> Value:
    """A mask of this shape: true along `axis` where `indices`, which lack that axis, say."""
    places = b.reshape(positions(b, shape[axis]), resized([1] * len(shape), axis, shape[axis]))
    return b.op("equal", b.reshape(indices, resized(shape, axis, 1)), places)


@defines("hardmax")
def hardmax(op: Operation, src: Number, dst: Number) -> None:
    b, x = op.b, op.source(src)
    axis = resolve_axis(op["axis"], x.shape)
    mask = is_position(b, b.op("argmax", x, axis=axis), x.shape, axis)
    op.write(dst, b.cast(mask, x.dtype), "rstride_src")


@defines("softmax")
def softmax(op: Operation, src: Number, dst: Number) -> None:
    b, x = op.b, op.source(src)
    check_elements("the input", x.dtype, FLOATS)
    axis, beta = resolve_axis(op["axis"], x.shape), op["beta"]
    exponents = b.op("sub", x, b.op("reduce_max" if beta >= 0 else "reduce_min", x, axis=axis))
    powers = b.op("exp", exponents if beta == 1 else b.op("mul", exponents, beta))
    op.write(dst, b.op("divide", powers, b.op("reduce_sum", powers, axis=axis)))


@defines("layer_normalization")
def layer_normalization(
    op: Operation, src: Number, scale: Number, bias: Number, dst: Number
) -> None:
    b, x = op.b, op.read(src, op.dtype(), "input_shape")
    check_elements("the input", x.dtype, FLOATS)
    axis = resolve_axis(op["axis"], x.shape)
    count = math.prod(x.shape[axis:])
    scales, biases = (op.read(address, x.dtype, (count,)) for address in (scale, bias))

    def mean(rows: Value) -> Value:
        return b.op("divide", b.op("reduce_sum", rows, axis=axis), count)

    rows = b.reshape(x, (*x.shape[:axis], count))
    centred = b.op("sub", rows, mean(rows))
    variance = b.op("add", mean(b.op("mul", centred, centred)), op["epsilon"])
    y = b.op("mul", b.op("mul", centred, b.op("rsqrt", variance)), scales)
    op.write(dst, b.reshape(b.op("add", y, biases), x.shape))


@defines("cumsum")
def cumsum(op: Operation, src: Number, dst: Number) -> None:
    b, x = op.b, op.source(src)
    axis = resolve_axis(op["axis"], x.shape)
    turned = [axis] if op["reverse"] else []
    y = b.op("cumsum", flipped(b, x, turned), axis=axis)
    if op["exclusive"]:
        y = sliced(b, padded_along(b, y, axis, before=1), axis, 0, x.shape[axis])
    op.write(dst, flipped(b, y, turned))


@defines("topk")
def topk(op: Operation, src: Number, values: Number, indices: Number) -> None:
    """The results are sorted even where they need not be. Of equal values the first comes first."""
    b, x, count = op.b, op.source(src), op["k"]
    axis, last = resolve_axis(op["axis"], x.shape), len(x.shape) - 1
    swap = [{axis: last, last: axis}.get(each, each) for each in range(len(x.shape))]
    *others, length = (turned := b.transpose(x, swap)).shape
    rows = b.reshape(turned, (math.prod(others), length))
    order = b.op("argsort", rows if op["largest"] else order_reversed(b, rows), count=count)
    results = (values, take_along_rows(b, rows, order)), (indices, b.cast(order, INT64))
    for number, (dst, y) in enumerate(results, 1):
        y = b.transpose(b.reshape(y, (*others, count)), swap)
        op.write(dst, op.declared(y, f"rshape_dest{number}"), f"rstride_dest{number}")
