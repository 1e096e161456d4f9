"""Reductions over a set of axes, and the positions of extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from nnkiln.core.checks import NUMBERS, check_elements
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import BOOL, FLOAT64, INT32, INT64, is_float, is_integer
from nnkiln.layers.common.axes import resolve_axes, resolve_axis
from nnkiln.layers.common.floats import widened
from nnkiln.layers.reducing.reductions import reduce_over

Axes: TypeAlias = tuple[int, ...]
# Its result has size 1 along each of the axes.
_Reducer: TypeAlias = Callable[[Translation, Value, Axes], Value]


def _reduction(name: str, in_floats: bool = False) -> Callable[[_Reducer], _Reducer]:
    """`in_floats` has integers computed as float64, and the result truncated."""

    def register(reducer: _Reducer) -> _Reducer:
        onnx_op(name, "input axes?")(functools.partial(_translate, reducer, in_floats))
        return reducer

    return register


def _translate(
    reducer: _Reducer, in_floats: bool, t: Translation, x: Value, listed: Value | None
) -> Value:
    given = t.integers("axes", ()) if listed is None else t.known_integers(listed, "axes")
    every = () if t.integer("noop_with_empty_axes", 0) else range(len(x.shape))
    axes = tuple(sorted(resolve_axes(given or every, x.shape)))
    b, keeps = t.builder, t.integer("keepdims", 1)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keeps or i not in axes]
    y = b.cast(x, FLOAT64) if in_floats and is_integer(x.dtype) else widened(b, x)
    if len(axes) > 1 and axes == tuple(range(2, len(x.shape))):
        # An image is likely to come from a convolution, whose transpose this one cancels.
        y, axes = b.transpose(y, (0, *axes, 1)), tuple(axis - 1 for axis in axes)
    y = reducer(t, y, axes)
    if is_float(y.dtype) and is_integer(x.dtype):
        y = b.op("cast", y, dtype=x.dtype, rounding="truncate")
    return b.reshape(b.cast(y, x.dtype), shape)


def _reduced(op: str, t: Translation, x: Value, axes: Axes) -> Value:
    if len(axes) == 1:
        return t.op(op, x, axis=axes[0])
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return t.builder.reshape(reduce_over(t.builder, op, x, axes), shape)


_sum = _reduction("ReduceSum")(functools.partial(_reduced, "reduce_sum"))
_reduction("ReduceProd")(functools.partial(_reduced, "reduce_product"))


@_reduction("ReduceMax")
def _max(t: Translation, x: Value, axes: Axes) -> Value:
    return _reduced("reduce_any" if x.dtype == BOOL else "reduce_max", t, x, axes)


@_reduction("ReduceMin")
def _min(t: Translation, x: Value, axes: Axes) -> Value:
    return _reduced("reduce_all" if x.dtype == BOOL else "reduce_min", t, x, axes)


@_reduction("ReduceMean")
def _mean(t: Translation, x: Value, axes: Axes) -> Value:
    check_elements("the input", x.dtype, NUMBERS)
    if not axes:
        return x
    if is_float(x.dtype):
        return t.layer("MEAN", x, constant(axes, INT32), keep_dims=True)
    total = _sum(t, x if x.dtype.itemsize == 8 else t.builder.cast(x, INT64), axes)
    return t.op("intdiv", total, max(math.prod(x.shape[axis] for axis in axes), 1))


@_reduction("ReduceL1")
def _l1(t: Translation, x: Value, axes: Axes) -> Value:
    return _sum(t, t.op("abs", x), axes)


@_reduction("ReduceSumSquare")
def _sum_of_squares(t: Translation, x: Value, axes: Axes) -> Value:
    return _sum(t, t.op("mul", x, x), axes)


@_reduction("ReduceL2", in_floats=True)
def _l2(t: Translation, x: Value, axes: Axes) -> Value:
    return t.op("sqrt", _sum_of_squares(t, x, axes))


@_reduction("ReduceLogSum", in_floats=True)
def _log_sum(t: Translation, x: Value, axes: Axes) -> Value:
    return t.op("log", _sum(t, x, axes))


@_reduction("ReduceLogSumExp", in_floats=True)
def _log_sum_exp(t: Translation, x: Value, axes: Axes) -> Value:
    """The greatest element is taken out first, so that nothing overflows, unless it is infinite."""
    check_elements("the input", x.dtype, NUMBERS)
    greatest = _max(t, x, axes)
    offset = t.op("select", t.op("greater", math.inf, t.op("abs", greatest)), greatest, 0)
    return t.op("add", _log_sum(t, t.op("exp", t.op("sub", x, offset)), axes), offset)


def _position_of_extreme(greatest: bool, t: Translation, x: Value) -> Value:
    check_elements("the input", x.dtype, NUMBERS)
    axis, keys = resolve_axis(t.integer("axis", 0), x.shape), widened(t.builder, x)
    if not x.shape[axis]:
        raise GraphError(f"axis {axis} of the shape {list(x.shape)} is empty")
    if not greatest:
        keys = t.op("bitwise_not" if is_integer(x.dtype) else "negate", keys)
    if t.integer("select_last_index", 0):
        from_end = t.op("argmax", t.op("reverse", keys, axis=axis), axis=axis)
        position = t.op("sub", x.shape[axis] - 1, from_end)
    else:
        position = t.op("argmax", keys, axis=axis)
    shape = resized(x.shape, axis, 1) if t.integer("keepdims", 1) else position.shape
    return t.builder.reshape(t.builder.cast(position, INT64), shape)


for _name, _greatest in {"ArgMax": True, "ArgMin": False}.items():
    onnx_op(_name, "input", "NaN counts as the extreme, as in NumPy.")(
        functools.partial(_position_of_extreme, _greatest)
    )
