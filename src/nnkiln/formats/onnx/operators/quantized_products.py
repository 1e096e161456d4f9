"""Products of quantised tensors. Those in the domain nnkiln are what `qdq.py` makes of a group."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.errors import GraphError
from nnkiln.formats.onnx import integer_products as products
from nnkiln.formats.onnx import windows
from nnkiln.formats.onnx.affine import Affine, affine, per_tensor, quantize_by_range
from nnkiln.formats.onnx.integer_products import Factor, Product
from nnkiln.formats.onnx.operators import convolutions, pools
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.formats.onnx.windows import channels_first, channels_last
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT8, INT32, is_float

_FACTORS = "input input_scale input_zero_point? filter filter_scale filter_zero_point?"
_QLINEAR = f"{_FACTORS} output_scale output_zero_point"
_GROUP = f"{_FACTORS} bias? output_scale? output_zero_point?"
_EXACT = "The sums are exact on every processor."
_FUSED = "Made of a DequantizeLinear on each factor, and of a QuantizeLinear if one follows."

_Operand = Value | None


def _factor(t: Translation, x: _Operand, scale: _Operand, zero: _Operand) -> Factor:
    assert x is not None
    return Factor(x, affine(t, scale, zero, x.dtype))


def _product(t: Translation, *operands: _Operand) -> Product:
    """Of operands in the order of `_GROUP`."""
    bias, scale, zero = (*operands[6:], None, None, None)[:3]
    if bias and bias.dtype != INT32 and not is_float(bias.dtype):
        raise GraphError(f"the bias must hold int32 or floats, but is {bias.type}")
    x, weights = _factor(t, *operands[:3]), _factor(t, *operands[3:6])
    dtype = zero.dtype if zero else x.value.dtype
    return Product(x, weights, bias, per_tensor(t, scale, zero, dtype) if scale else None)


def _channels_last(t: Translation, product: Product, filters: int) -> Product:
    x, bias = product.x, product.bias
    per_tensor(t, x.of.scale, x.of.zero)
    products.check_channels(product.weights, filters)
    if bias:
        convolutions.bias_vector(t.builder, bias, filters, bias.dtype)
    return replace(product, x=replace(x, value=channels_last(t.builder, x.value)))


def _convolution(t: Translation, product: Product, scaled: bool = True) -> Value:
    x, weights = product.x.value, product.weights.value
    axes = windows.spans(t, x.shape, windows.filter_taps(t, x, weights))
    windows.group_count(t, x.shape[1], weights.shape)
    product = _channels_last(t, product, weights.shape[0])
    if scaled:
        return channels_first(t.builder, products.convolution(t, product, axes))
    return channels_first(t.builder, products.convolution_sums(t.builder, product, axes))


@onnx_op("nnkiln.QuantizedConv", _GROUP, _FUSED)
def quantized_conv(t: Translation, *operands: _Operand) -> Value:
    return _convolution(t, _product(t, *operands))


@onnx_op("QLinearConv", f"{_QLINEAR} bias?", _EXACT)
def qlinear_conv(t: Translation, *operands: _Operand) -> Value:
    return _convolution(t, _product(t, *operands[:6], operands[8], *operands[6:8]))


@onnx_op("ConvInteger", "input filter input_zero_point? filter_zero_point?", _EXACT)
def conv_integer(t: Translation, x: Value, w: Value, x_zero: _Operand, w_zero: _Operand) -> Value:
    return _convolution(t, _product(t, x, None, x_zero, w, None, w_zero), scaled=False)


@onnx_op("nnkiln.QuantizedConvTranspose", _GROUP, _FUSED)
def quantized_conv_transpose(t: Translation, *operands: _Operand) -> Value:
    b, product = t.builder, _product(t, *operands)
    filters, axes = convolutions.transposed_filters(t, product.x.value, product.weights.value)
    groups, of = t.integer("group", 1), product.weights.of
    repeated = (t.op("tile", v, multiples=(groups,)) if v.shape else v for v in (of.scale, of.zero))
    product = replace(product, weights=Factor(filters, Affine(*repeated)))
    product = products.with_integer_bias(_channels_last(t, product, filters.shape[0]))
    x, form = product.x, products.layer_form(product, filters.shape[0])
    suits = all(map(convolutions.suits_layer, axes, x.value.shape[1:-1]))
    if form and suits and groups == 1 and len(axes) <= 2:

        def layer(
            op: str, shape: Value, taps: Value, cells: Value, _: Value, **options: Any
        ) -> Value:
            first, second, bias = form.operands(cells, taps)
            return t.layer(op, shape, second, first, bias, **options | form.result)

        y = convolutions.as_layer(t, x.value, filters, form.bias.value, axes, layer)
        return channels_first(b, y)
    zeros = product.weights.of.zero
    zeros = b.reshape(zeros, (zeros.type.size, *[1] * (len(axes) + 1)))
    factors = products.centered(b, x.value, x.of.zero), products.centered(b, filters, zeros)
    start = convolutions.bias_vector(b, None, filters.shape[0], INT32)
    sums = convolutions.among_zeros(b, *factors, start, axes)
    return channels_first(b, products.finish(t, sums, product))


def _matrices(t: Translation, product: Product, scaled: bool = True) -> Value:
    """A vector of scales or zero points of the first factor has one for each row."""
    x = product.x
    upright = (
        t.builder.reshape(v, (*v.shape, 1)) if len(v.shape) == 1 else v
        for v in (x.of.scale, x.of.zero)
    )
    product = replace(product, x=Factor(x.value, Affine(*upright)))
    return products.matrix_product(t, product, scaled)


@onnx_op("nnkiln.QuantizedMatMul", _GROUP, _FUSED)
def quantized_matmul(t: Translation, *operands: _Operand) -> Value:
    return _matrices(t, _product(t, *operands))


@onnx_op("QLinearMatMul", _QLINEAR, f"Of integers, not of 8-bit floats. {_EXACT}")
def qlinear_matmul(t: Translation, *operands: _Operand) -> Value:
    return _matrices(t, _product(t, *operands[:6], None, *operands[6:]))


@onnx_op("MatMulInteger", "a b a_zero_point? b_zero_point?", _EXACT)
def matmul_integer(t: Translation, a: Value, b: Value, a_zero: _Operand, b_zero: _Operand) -> Value:
    return _matrices(t, _product(t, a, None, a_zero, b, None, b_zero), scaled=False)


@onnx_op(
    "com.microsoft.MatMulIntegerToFloat", "a b a_scale b_scale a_zero_point? b_zero_point? bias?"
)
def matmul_integer_to_float(t: Translation, *operands: _Operand) -> Value:
    product = _product(t, *operands[0:6:2], *operands[1:6:2], operands[6])
    return t.builder.cast(_matrices(t, product), product.x.of.scale.dtype)


@onnx_op("com.microsoft.DynamicQuantizeMatMul", "a b b_scale b_zero_point? bias?")
def dynamic_quantize_matmul(t: Translation, a: Value, *operands: _Operand) -> Value:
    x, of = quantize_by_range(t, a)
    return _matrices(t, _product(t, x, of.scale, of.zero, *operands))


@onnx_op("nnkiln.QuantizedGemm", _GROUP, _FUSED)
@onnx_op("com.microsoft.QGemm", _GROUP)
def quantized_gemm(t: Translation, *operands: _Operand) -> Value:
    b, product = t.builder, _product(t, *operands)
    x, weights, bias = product.x, product.weights, product.bias
    if len(x.value.shape) != 2 or len(weights.value.shape) != 2:
        raise GraphError(f"it multiplies matrices, not {x.value.type} and {weights.value.type}")
    x = x.transposed(b, 1, 0) if t.integer("transA", 0) else x
    weights = weights.transposed(b, 1, 0) if t.integer("transB", 0) else weights
    scale = t.op("mul", weights.of.scale, t.real("alpha", 1.0))
    weights = Factor(weights.value, replace(weights.of, scale=scale))
    if bias and is_float(bias.dtype) and (beta := t.real("beta", 1.0)) != 1:
        bias = t.op("mul", bias, beta)
    shape = (x.value.shape[0], weights.value.shape[1])
    products.check_channels(weights, shape[1])
    sizes = zip(bias.shape[::-1], shape[::-1], strict=False) if bias else ()
    if bias and (len(bias.shape) > 2 or any(size not in (1, whole) for size, whole in sizes)):
        raise GraphError(f"the bias {bias.type} does not broadcast to {list(shape)}")
    return _matrices(t, replace(product, x=x, weights=weights, bias=bias))


@onnx_op(
    "com.microsoft.QLinearAveragePool",
    "input input_scale input_zero_point? output_scale output_zero_point?",
)
def qlinear_average_pool(t: Translation, x: Value, *scaling: _Operand) -> Value:
    """A depthwise convolution with ones, whose scale divides by the number of cells."""
    b, is_last = t.builder, t.integer("channels_last", 0)
    windows.spatial_sizes(x)
    x = channels_first(b, x) if is_last else x
    axes, counts = pools.pool_spans(t, x), pools.divisors(t, x)
    shares = 1 / np.maximum(counts if np.ptp(counts) else counts.max(), 1)
    shape = (x.shape[1], 1, *(axis.taps for axis in axes))
    windows.check_table_size(*shape)
    ones = constant(np.ones(shape, INT8)), constant(shares, FLOAT32), None
    product = _product(t, channels_last(b, x), *scaling[:2], *ones, None, *scaling[2:])
    per_tensor(t, scaling[0], scaling[1])
    y = products.convolution(t, product, axes)
    return y if is_last else channels_first(b, y)
