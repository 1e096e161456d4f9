"""Reductions over a set of axes, positions of extremes and running sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.control import for_loop
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8
from nnkiln.layers.common.axes import read_integer, resolve_axes, resolve_axis
from nnkiln.layers.common.quantized import (
    centered,
    float32_ratio,
    integer_scale,
    quantize_bound,
    requantize,
    rounds_as_onnx,
)
from nnkiln.layers.movement.basics import (
    broadcast_to,
    check_quantized_alike,
    flipped,
    joined,
    padded_along,
)
from nnkiln.layers.table import Layer, Operand, for_each, layer_op

_NUMBERS = "float32 int8 uint8 int16 int32 int64"
_OF_NOTHING = "As in LiteRT, a quantised result of no elements is stored as 0."

# Takes the axes and the number of elements along them. It gives the elements of the result, in any
# shape, or a scalar that stands for each of them.
_Reducer: TypeAlias = Callable[[Layer, Operand, Collection[int], int], Value]


def _reduction(name: str, dtypes: str, note: str = "") -> Callable[[_Reducer], _Reducer]:
    def register(reducer: _Reducer) -> _Reducer:
        types = for_each("T int32|int64 -> T", dtypes)
        layer_op(name, "input axes", types, note)(partial(_lower_reduction, reducer))
        return reducer

    return register


def _lower_reduction(reducer: _Reducer, layer: Layer, x: Operand, axes: Operand) -> Value:
    # LiteRT reduces a scalar along any axis.
    reduced = resolve_axes(axes.constant().ravel().tolist() if x.shape else (), x.shape)
    if layer.options.get("keep_dims", False):
        shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    else:
        shape = [size for axis, size in enumerate(x.shape) if axis not in reduced]
    if 0 in shape:
        return layer.builder.reshape(x.value, shape)
    y = reducer(layer, x, reduced, math.prod(x.shape[axis] for axis in reduced))
    return layer.builder.reshape(y, shape) if y.shape else broadcast_to(layer.builder, y, shape)


@_reduction("SUM", f"{_NUMBERS} bool", _OF_NOTHING)
def _sum(layer: Layer, x: Operand, axes: Collection[int], count: int) -> Value:
    if x.dtype == BOOL:
        return _any(layer, x, axes, count)
    if not count:
        return constant(0, x.dtype)
    if _is_narrow(x):
        return _quantized_sum(layer, x, axes, count, divisor=1)
    return reduce_over(layer.builder, "reduce_sum", x.value, axes)


@_reduction("MEAN", _NUMBERS, _OF_NOTHING)
def _mean(layer: Layer, x: Operand, axes: Collection[int], count: int) -> Value:
    builder = layer.builder
    if not count:
        return constant(0 if x.is_integer else math.nan, x.dtype)
    if _is_narrow(x) and rounds_as_onnx(layer):
        total = reduce_over(builder, "reduce_sum", centered(builder, x), axes)
        ratio = float32_ratio(x.scale, 1, layer.output.scale * count)
        return requantize(builder, total, ratio, layer.output, rounding="float32_even")
    if _is_narrow(x):
        return _quantized_sum(layer, x, axes, count, divisor=count)
    if x.is_integer:
        total = reduce_over(builder, "reduce_sum", builder.cast(x.value, INT64), axes)
        return builder.cast(builder.op("intdiv", total, count), x.dtype)
    return builder.op("divide", reduce_over(builder, "reduce_sum", x.value, axes), count)


@_reduction(
    "REDUCE_PROD",
    f"{_NUMBERS} bool",
    "A quantised partial product saturates at the limits of int32; in LiteRT it wraps.",
)
def _product(layer: Layer, x: Operand, axes: Collection[int], count: int) -> Value:
    if x.dtype == BOOL:
        return _all(layer, x, axes, count)
    is_quantized = _is_narrow(x) and x.quantization is not None
    if not count:
        return constant(quantize_bound(1, layer.output) if is_quantized else 1, x.dtype)
    if is_quantized:
        return _quantized_product(layer, x, axes, count)
    return reduce_over(layer.builder, "reduce_product", x.value, axes)


@_reduction("REDUCE_ANY", "bool")
def _any(layer: Layer, x: Operand, axes: Collection[int], count: int) -> Value:
    return reduce_over(layer.builder, "reduce_any", x.value, axes)


@_reduction("REDUCE_ALL", "bool")
def _all(layer: Layer, x: Operand, axes: Collection[int], count: int) -> Value:
    return reduce_over(layer.builder, "reduce_all", x.value, axes)


def _extreme(greatest: bool, layer: Layer, x: Operand, axes: Collection[int], count: int) -> Value:
    if x.dtype == BOOL:
        return (_any if greatest else _all)(layer, x, axes, count)
    if _is_narrow(x):
        check_quantized_alike(x, layer.output)
    op = "reduce_max" if greatest else "reduce_min"
    y = reduce_over(layer.builder, op, x.value, axes, nan_mode="ignore")
    if x.dtype != FLOAT32 or (count and len(axes) == len(x.shape)):
        return y
    most = float(np.finfo(FLOAT32).max)
    bound, start = ("maximum", -most) if greatest else ("minimum", most)
    return layer.builder.op(bound, y, start, nan_mode="ignore")


def _position_of_extreme(greatest: bool, layer: Layer, x: Operand, axis: Operand) -> Value:
    builder = layer.builder
    along = resolve_axis(read_integer(axis), x.shape)
    if not x.shape[along]:
        raise GraphError(f"axis {along} of the shape {list(x.shape)} is empty")
    keys = builder.cast(x.value, UINT8) if x.dtype == BOOL else x.value
    if not greatest:
        keys = builder.op("negate" if x.dtype == FLOAT32 else "bitwise_not", keys)
    position = builder.op("argmax", keys, axis=along, nan_mode="ignore")
    return builder.cast(position, layer.output.dtype)


for _name, _greatest in {"MAX": True, "MIN": False}.items():
    _reduction(
        f"REDUCE_{_name}",
        f"{_NUMBERS} bool",
        note="As in LiteRT, the search starts from the furthest finite float unless it covers all "
        "axes. NaN is ignored; LiteRT keeps one that is the first element of a search of all axes.",
    )(partial(_extreme, _greatest))
    layer_op(
        f"ARG_{_name}", "input axis", for_each("T int32|int64 -> int32|int64", f"{_NUMBERS} bool")
    )(partial(_position_of_extreme, _greatest))


@layer_op("CUMSUM", "input axis", for_each("T int32|int64 -> T", "float32 int32 int64"))
def cumsum(layer: Layer, x: Operand, axis: Operand) -> Value:
    builder = layer.builder
    along = resolve_axis(read_integer(axis), x.shape)
    backwards = [along] if layer.options.get("reverse") else []
    y = builder.op("cumsum", flipped(builder, x.value, backwards), axis=along)
    if layer.options.get("exclusive"):
        y = sliced(builder, padded_along(builder, y, along, before=1), along, 0, x.shape[along])
    return flipped(builder, y, backwards)


def _is_narrow(x: Operand) -> bool:
    return x.dtype in (INT8, UINT8, INT16)


def _quantized_sum(
    layer: Layer, x: Operand, axes: Collection[int], count: int, divisor: int
) -> Value:
    builder, output = layer.builder, layer.output
    wide = INT32 if count << 8 * x.dtype.itemsize <= 2**31 else INT64
    total = reduce_over(builder, "reduce_sum", builder.cast(x.value, wide), axes)
    # The engines divide the integer multiplier, rounding down.
    multiplier, shift = map(int, integer_scale(x.scale / output.scale))
    extra_bits = min(divisor.bit_length() - 1, 62 - shift)
    return builder.op(
        "rescale",
        total,
        constant((multiplier << extra_bits) // divisor, INT32),
        constant(shift + extra_bits, INT8),
        dtype=output.dtype,
        rounding="double",
        input_zp=count * x.zero_point,
        output_zp=output.zero_point,
    )


def _quantized_product(layer: Layer, x: Operand, axes: Collection[int], count: int) -> Value:
    """Each factor brings an equal share of the scale, and the product is rounded after each."""
    builder, output = layer.builder, layer.output
    multiplier, shift = map(int, integer_scale(x.scale / output.scale ** (1 / count)))
    if shift <= 16:
        raise GraphError(f"the scales {x.scale:g} and {output.scale:g} are too far apart")
    scale = constant(min((multiplier + 2**15) >> 16, 2**15 - 1), INT16), constant(shift - 16, INT8)

    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    width = math.prod(x.shape[axis] for axis in kept)
    factors = builder.transpose(centered(builder, x), [*sorted(axes), *kept])
    factors = builder.reshape(factors, [count, width])

    def multiply(inner: Builder, turn: Value, product: Value) -> list[Value]:
        row = inner.reshape(inner.op("add", turn, 1), [1])
        corner = joined(inner, [row, constant([0], INT32)], 0)
        factor = inner.op("dynamic_slice", factors, corner, size=(1, width))
        exact = inner.op("mul", inner.cast(product, INT64), inner.cast(factor, INT64))
        return [inner.op("rescale", exact, *scale, dtype=INT32, rounding="single")]

    (product,) = for_loop(builder, count - 1, [sliced(builder, factors, 0, 0, 1)], multiply)
    target = {"dtype": output.dtype, "output_zp": output.zero_point}
    return builder.op("rescale", product, *scale, rounding="single", **target)


def reduce_over(builder: Builder, op: str, x: Value, axes: Collection[int], **attrs: Any) -> Value:
    """One core reduction for each run of adjacent axes. The caller gives the result its shape."""
    runs = [
        (is_reduced, math.prod(x.shape[axis] for axis in run))
        for is_reduced, run in itertools.groupby(range(len(x.shape)), axes.__contains__)
    ]
    y = builder.reshape(x, [size for _, size in runs])
    for axis, (is_reduced, size) in enumerate(runs):
        if is_reduced and size != 1:
            y = builder.op(op, y, axis=axis, **attrs)
    return y
