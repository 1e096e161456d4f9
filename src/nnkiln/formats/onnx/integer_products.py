"""Convolutions and matrix products of quantised tensors, summed in integers.

Where every scale is constant they are layer ops, which a .tflite file can hold as they are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import broadcast
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx import windows
from nnkiln.formats.onnx.affine import BYTES, Affine, check_stored, quantize, stored
from nnkiln.formats.onnx.translation import Quantized, Translation
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    DType,
    Quantization,
    Shape,
    TensorType,
    is_integer,
    limits,
)
from nnkiln.layers.common.windows import Span, image_of_rows, span
from nnkiln.layers.products.matrices import broadcast_product

# A float bias joins the sums only if rounding it moves the result by less than this many steps.
_MOST_BIAS_ERROR = 1 / 64


@dataclass(frozen=True, slots=True)
class Factor:
    """A filter's scales and zero points lie along the last axis of the result."""

    value: Value
    of: Affine

    def __post_init__(self) -> None:
        check_stored(self.value.dtype)

    def reshaped(self, b: Builder, *shape: int) -> Factor:
        return replace(self, value=b.reshape(self.value, shape))

    def transposed(self, b: Builder, *perms: int) -> Factor:
        return replace(self, value=b.transpose(self.value, perms))

    @property
    def zero_point(self) -> int | None:
        """If there is only one, and it is constant."""
        distinct = np.unique([] if self.of.zero.data is None else self.of.zero.data)
        return int(distinct[0]) if len(distinct) == 1 else None


@dataclass(frozen=True, slots=True)
class Product:
    """An integer bias is in the unit of the sums. Without `to` the result is float32."""

    x: Factor
    weights: Factor
    bias: Value | None = None
    to: Affine | None = None

    @property
    def sum_type(self) -> DType:
        return INT32 if {self.x.value.dtype, self.weights.value.dtype} <= set(BYTES) else INT64


def finish(t: Translation, sums: Value, product: Product) -> Value:
    b, to, bias = t.builder, product.to, product.bias
    unit = t.op("mul", *(b.cast(each.of.scale, FLOAT32) for each in (product.x, product.weights)))
    if bias and is_integer(bias.dtype):
        sums, bias = t.op("add", sums, b.cast(bias, sums.dtype)), None
    if bias or not to:
        real = t.op("mul", b.cast(sums, FLOAT32), unit)
        real = t.op("add", real, b.cast(bias, FLOAT32)) if bias else real
        return quantize(t, real, to) if to else real
    ratio = t.op("divide", unit, b.cast(to.scale, FLOAT32))
    if to.zero.data is None or to.zero.shape:
        return stored(t, t.op("mul", b.cast(sums, FLOAT32), ratio), to.zero, *limits(to.dtype))
    result = {"dtype": to.dtype, "output_zp": to.zero.data.item(), "rounding": "float32_even"}
    return t.op("rescale", sums, ratio, constant(0, INT8), **result)


def with_integer_bias(product: Product) -> Product:
    """Quantisers store a bias in the unit of the sums, so dividing by that unit gives it back."""
    bias, to = product.bias, product.to
    if not bias or not to or is_integer(bias.dtype):
        return product
    given = (bias, product.x.of.scale, product.weights.of.scale, to.scale)
    known = [x.data.astype(FLOAT64) for x in given if x.data is not None]
    if len(known) < len(given) or known[1].ndim or known[2].ndim > 1:
        return product
    real, first, second, step = known
    with np.errstate(all="ignore"):
        whole = np.rint(real / (first * second))
        is_close = np.abs(whole * first * second - real) <= _MOST_BIAS_ERROR * step
    fits = (is_close & (np.abs(whole) < 2**30)).all()
    return replace(product, bias=constant(whole, INT32)) if fits else product


@dataclass(frozen=True, slots=True)
class LayerForm:
    """What a layer op has to be told of a product."""

    x: Quantization
    weights: Quantization
    bias: Quantized
    result: dict[str, Any]

    def operands(self, x: Value, weights: Value, axis: int = 0) -> tuple[Quantized, ...]:
        along = replace(self.weights, axis=axis if self.weights.per_channel else 0)
        return Quantized(x, self.x), Quantized(weights, along), self.bias


def layer_form(product: Product, channels: int) -> LayerForm | None:
    x, weights, bias, to = product.x, product.weights, product.bias, product.to
    if not to or to.dtype not in BYTES or product.sum_type != INT32:
        return None
    of_x, of_weights, of_result = x.of.stated(), weights.of.stated(1), to.stated()
    if not of_x or not of_weights or not of_result:
        return None
    if weights.value.dtype != UINT8 and any(of_weights.zero_points):
        return None
    start = bias.data if bias else np.zeros((), INT32)
    if start is None or start.dtype != INT32 or start.shape[-1:] not in ((), (1,), (channels,)):
        return None
    if math.prod(start.shape[:-1]) != 1 or not (x.value.type.size and weights.value.type.size):
        return None
    with np.errstate(over="ignore", under="ignore"):
        units = np.float32(of_x.scales[0]) * np.array(of_weights.scales, FLOAT32)
    if not (np.isfinite(units) & (units > 0)).all():  # No layer's bias can have such a scale.
        return None
    of_bias = Quantization(tuple(units.tolist()), (0,) * units.size)
    vector = constant(np.broadcast_to(start.reshape(-1), (channels,)).copy())
    result = {"dtype": to.dtype, "quantization": of_result, "rounding": "onnx"}
    return LayerForm(of_x, of_weights, Quantized(vector, of_bias), result)


def check_channels(weights: Factor, channels: int) -> None:
    for each in (weights.of.scale, weights.of.zero):
        if each.shape not in ((), (channels,)):
            raise GraphError(
                f"{channels} channels cannot have {list(each.shape)} scales or zero points"
            )


def centered(b: Builder, x: Value, zero: Value) -> Value:
    if x.dtype not in BYTES:
        raise UnsupportedError(f"with such zero points for {x.dtype.name}")
    return b.op("sub", b.cast(x, INT16), b.cast(zero, INT16))


def convolution(t: Translation, product: Product, axes: Sequence[Span]) -> Value:
    """The input and the result are channels-last. The filter is as in ONNX."""
    b, x, weights = t.builder, product.x, product.weights
    if len(axes) == 1 and len(weights.of.scale.shape) <= 1:
        x = x.reshaped(b, x.value.shape[0], 1, *x.value.shape[1:])
        weights = weights.reshaped(b, *weights.value.shape[:2], 1, axes[0].taps)
        plane = [Span(1, 1, 1, 1, 0, 0), *axes]
        y = convolution(t, replace(product, x=x, weights=weights), plane)
        return b.reshape(y, (y.shape[0], *y.shape[2:]))
    product = with_integer_bias(product)
    if len(axes) == 2 and (form := layer_form(product, weights.value.shape[0])):
        return _convolution_layer(t, form, x, weights.value, axes)
    return finish(t, convolution_sums(b, product, axes), product)


def convolution_sums(b: Builder, product: Product, axes: Sequence[Span]) -> Value:
    x = product.x
    if x.zero_point is None:
        x, axes = replace(x, value=_padded(b, x, axes)), list(map(_without_padding, axes))
    return _filtered(b, replace(product, x=x), functools.partial(windows.convolve, axes=axes))


def _convolution_layer(
    t: Translation, form: LayerForm, x: Factor, weights: Value, axes: Sequence[Span]
) -> Value:
    b, (rows, columns), (filters, depth, _, _) = t.builder, axes, weights.shape
    is_same = all(a == span("SAME", a.size, a.taps, a.stride, a.dilation) for a in axes)
    cells = x.value if is_same else _padded(b, x, axes)
    options: dict[str, Any] = form.result | {
        "padding": "SAME" if is_same else "VALID",
        "stride_h": rows.stride,
        "stride_w": columns.stride,
        "dilation_h_factor": rows.dilation,
        "dilation_w_factor": columns.dilation,
    }
    if depth == 1 < cells.shape[3]:
        operands = form.operands(cells, b.transpose(weights, (1, 2, 3, 0)), axis=3)
        multiplier = filters // cells.shape[3]
        return t.layer("DEPTHWISE_CONV_2D", *operands, depth_multiplier=multiplier, **options)
    return t.layer("CONV_2D", *form.operands(cells, windows.channels_last(b, weights)), **options)


def _padded(b: Builder, x: Factor, axes: Sequence[Span]) -> Value:
    padding = ((0, 0), *((axis.before, axis.after) for axis in axes), (0, 0))
    return b.op("pad", x.value, x.of.zero, padding=padding) if np.any(padding) else x.value


def _without_padding(axis: Span) -> Span:
    return replace(axis, size=axis.padded_size, before=0, after=0)


def _filtered(b: Builder, product: Product, contract: Callable[..., Value]) -> Value:
    """The sums of `contract`, whose filters lie along the first axis and meet no padding.

    A zero point that is known only at run time is taken off the sums, so the input stays in bytes.
    """
    x, weights, dtype = product.x, product.weights, product.sum_type
    filters, weight_zp = weights.value, weights.zero_point
    count, rank = filters.shape[0], len(filters.shape)
    if weight_zp is None:
        zeros = b.reshape(weights.of.zero, (weights.of.zero.type.size, *[1] * (rank - 1)))
        filters, weight_zp = centered(b, filters, zeros), 0
    start = constant(np.zeros(count, dtype))
    sums = contract(b, x.value, filters, start, input_zp=x.zero_point or 0, weight_zp=weight_zp)
    if x.zero_point is not None:
        return sums
    terms = math.prod(filters.shape[1:])
    rows = b.reshape(filters, (count, terms))
    if rows.data is None:
        totals = b.reshape(b.op("reduce_sum", b.cast(rows, dtype), axis=1), (count,))
    else:
        totals = constant(rows.data.sum(axis=1, dtype=dtype))
    totals = b.op("sub", totals, weight_zp * terms)
    return b.op("sub", sums, b.op("mul", b.cast(x.of.zero, dtype), totals))


def matrix_product(t: Translation, product: Product, scaled: bool = True) -> Value:
    """As NumPy's matmul. Unless it is `scaled`, the result is the sums."""
    b, x, weights = t.builder, product.x, product.weights
    left, right = x.value.shape, weights.value.shape
    if not left or not right or left[-1] != right[-2:][0]:
        raise GraphError(f"{x.value.type} cannot be multiplied by {weights.value.type}")
    if len(left) == 1:
        y = matrix_product(t, replace(product, x=x.reshaped(b, 1, *left)), scaled)
        axis = max(len(right) - 2, 0)
        return b.reshape(y, y.shape[:axis] + y.shape[axis + 1 :])
    if len(right) == 1:
        y = matrix_product(t, replace(product, weights=weights.reshaped(b, *right, 1)), scaled)
        return b.reshape(y, y.shape[:-1])
    _check_spread(x.of, (*left[:-1], 1))
    _check_spread(weights.of, (*right[:-2], 1, right[-1]))
    if product.bias:
        broadcast(product.bias.type, weights.of.scale.type)
    product = with_integer_bias(product)
    has_one_matrix = len(right) == 2 and weights.value.data is not None
    if has_one_matrix and not x.of.zero.shape and not x.of.scale.shape and weights.value.type.size:
        return _dense(t, product, scaled)
    of_x, of_weights = x.of.stated(), weights.of.stated()
    to = product.to.stated() if product.to and product.to.dtype in BYTES else None
    if product.to and to and of_x and of_weights and not product.bias and product.sum_type == INT32:
        operands = Quantized(x.value, of_x), Quantized(weights.value, of_weights)
        dtype = product.to.dtype
        return t.layer("BATCH_MATMUL", *operands, dtype=dtype, quantization=to, rounding="onnx")
    values = [
        each.value if each.zero_point is not None else centered(b, each.value, each.of.zero)
        for each in (x, weights)
    ]
    zero_points = {"a_zp": x.zero_point or 0, "b_zp": weights.zero_point or 0}
    sums = broadcast_product(b, values[0], values[1], product.sum_type, **zero_points)
    return finish(t, sums, product) if scaled else sums


def _check_spread(of: Affine, shape: Shape) -> None:
    """Scales and zero points cannot vary along the axis that is summed."""
    if broadcast(TensorType(of.dtype, shape), of.scale.type, of.zero.type) != shape:
        raise GraphError(f"{of.scale.type} and {of.zero.type} must broadcast to {list(shape)}")


def _dense(t: Translation, product: Product, scaled: bool) -> Value:
    """A convolution of one cell, so that the weights are packed."""
    b, x, (depth, columns) = t.builder, product.x, product.weights.value.shape
    of = product.weights.of
    flat = Affine(
        *(
            b.reshape(v, v.shape[-1:]) if v.type.size in v.shape[-1:] else v
            for v in (of.scale, of.zero)
        )
    )
    weights = Factor(b.transpose(product.weights.value, (1, 0)), flat)
    check_channels(weights, columns)
    product, shape = replace(product, weights=weights), (*x.value.shape[:-1], columns)
    if form := layer_form(product, columns):
        operands = form.operands(x.value, weights.value)
        return t.layer("FULLY_CONNECTED", *operands, keep_num_dims=len(shape) > 2, **form.result)
    rows = x.reshaped(b, *image_of_rows(math.prod(shape[:-1]), depth))
    cells = replace(product, x=rows, weights=weights.reshaped(b, columns, 1, 1, depth))
    sums = _filtered(b, cells, _pointwise)
    if product.bias and math.prod(product.bias.shape[:-1]) > 1:
        sums = b.reshape(sums, shape)
    return b.reshape(finish(t, sums, product) if scaled else sums, shape)


def _pointwise(b: Builder, x: Value, filters: Value, start: Value, **zero_points: int) -> Value:
    return b.op("conv2d", x, filters, start, **zero_points)
