"""Conversions to and from quantised tensors, and the quantised operators that are no products."""

from __future__ import annotations

import functools
from dataclasses import replace

from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.affine import (
    BYTES,
    Affine,
    affine,
    dequantize,
    per_tensor,
    quantize,
    quantize_by_range,
    requantize,
    stored,
)
from nnkiln.formats.onnx.operators.casts import GREATEST_FLOAT8
from nnkiln.formats.onnx.tensors import element_type
from nnkiln.formats.onnx.translation import ONNX_OPS, Quantized, Translation, onnx_op
from nnkiln.formats.onnx.windows import channels_last, spatial_sizes
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import ceil_div, resized
from nnkiln.ir.types import FLOAT32, INT32, UINT8, UNKNOWN, DType, is_float, is_integer
from nnkiln.layers.common.axes import resolve_axes, resolve_axis
from nnkiln.layers.table import core_dtype

_INTEGER_RANGES = {
    "int2": (-2, 1),
    "uint2": (0, 3),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-32768, 32767),
    "uint16": (0, 65535),
}
_NOTE = (
    "Per tensor, axis or block, for integers of 2, 4, 8 and 16 bits, float8e4m3fn and float8e5m2."
)
_INPUT = "input input_scale input_zero_point?"
_OUTPUT = "output_scale output_zero_point?"

_Operand = Value | None


def _laid_over(t: Translation, x: Value, of: Affine) -> Affine:
    """The scales and zero points of an axis or of blocks, so that they broadcast to `x`."""
    b, block = t.builder, t.integer("block_size", 0)
    if of.zero.shape not in ((), of.scale.shape):
        raise GraphError(f"the scale is {of.scale.type}, but the zero point is {of.zero.type}")
    if not of.scale.shape:
        return of
    axis = resolve_axis(t.integer("axis", 1), x.shape)
    size, after = x.shape[axis], x.shape[axis + 1 :]
    wanted = resized(x.shape, axis, ceil_div(size, block)) if block > 0 else (size,)
    if of.scale.shape != wanted:
        raise GraphError(f"{x.type} needs {list(wanted)} scales, but has {list(of.scale.shape)}")

    def laid(v: Value) -> Value:
        if block <= 0:
            return b.reshape(v, (size, *[1] * len(after)))
        count, copies = wanted[axis], min(block, size)
        spaced = b.reshape(v, (*wanted[: axis + 1], 1, *after))
        repeated = b.op(
            "tile", spaced, multiples=resized((1,) * len(spaced.shape), axis + 1, copies)
        )
        return sliced(b, b.reshape(repeated, resized(x.shape, axis, count * copies)), axis, 0, size)

    return Affine(laid(of.scale), laid(of.zero) if of.zero.shape else of.zero)


def _result_type(t: Translation, zero: _Operand) -> DType:
    """As the file declares it, since 4 bits are held in 8."""
    if zero is None:
        return element_type(code) if (code := t.integer("output_dtype", 0)) else UINT8
    declared = t.node.inputs[2].dtype
    return zero.dtype if declared == UNKNOWN else declared


@onnx_op(
    "QuantizeLinear com.microsoft.QuantizeLinear",
    "input scale zero_point?",
    f"{_NOTE} NaN becomes the zero point of an integer type.",
)
def quantize_linear(t: Translation, x: Value, scale: Value, zero: _Operand) -> Value:
    b, dtype = t.builder, _result_type(t, zero)
    if dtype.name not in _INTEGER_RANGES | GREATEST_FLOAT8:
        raise UnsupportedError(f"to {dtype.name}")
    scale = b.cast(scale, FLOAT32) if is_integer(scale.dtype) else scale
    to = _laid_over(t, x, affine(t, scale, zero, core_dtype(dtype)))
    precision = element_type(code) if (code := t.integer("precision", 0)) else scale.dtype
    if not is_float(precision):
        raise GraphError(f"the precision must be a float type, not {precision.name}")
    if precision == FLOAT32 and is_integer(dtype):
        y = quantize(t, b.cast(x, FLOAT32), to)
    else:
        steps = b.cast(t.op("divide", b.cast(x, precision), b.cast(to.scale, precision)), FLOAT32)
        if dtype.name in _INTEGER_RANGES:
            y = stored(t, steps, to.zero, *_INTEGER_RANGES[dtype.name])
        else:
            steps, most = t.op("add", steps, b.cast(to.zero, FLOAT32)), GREATEST_FLOAT8[dtype.name]
            saturates = t.integer("saturate", 1)
            y = b.cast(t.op("clamp", steps, low=-most, high=most) if saturates else steps, dtype)
    if y.shape != x.shape:
        raise GraphError(f"the scale {scale.type} does not suit {x.type}")
    return y


@onnx_op("DequantizeLinear com.microsoft.DequantizeLinear", "input scale zero_point?", _NOTE)
def dequantize_linear(t: Translation, x: Value, scale: Value, zero: _Operand) -> Value:
    dtype = element_type(code) if (code := t.integer("output_dtype", 0)) else scale.dtype
    y = dequantize(t, x, _laid_over(t, x, affine(t, scale, zero, x.dtype)))
    return t.builder.cast(y, dtype)


@onnx_op("DynamicQuantizeLinear", "input", "The scale of a tensor of zeros is 1.")
def dynamic_quantize_linear(t: Translation, x: Value) -> list[Value]:
    y, found = quantize_by_range(t, x)
    return [y, found.scale, found.zero]


def _ends(t: Translation, x: Value, *scaling: _Operand) -> tuple[Affine, Affine]:
    """Of an input and a result. Without a zero point, the result has the input's type."""
    scale, zero = scaling[2:]
    to = per_tensor(t, scale, zero, zero.dtype if zero else x.dtype)
    return per_tensor(t, scaling[0], scaling[1], x.dtype), to


@onnx_op("nnkiln.Requantize", f"{_INPUT} {_OUTPUT}", "A DequantizeLinear and a QuantizeLinear.")
def requantize_linear(t: Translation, x: Value, *scaling: _Operand) -> Value:
    return requantize(t, x, *_ends(t, x, *scaling))


def _binary(op: str, t: Translation, a: Value, *rest: _Operand) -> Value:
    b = rest[2]
    assert b is not None
    (of_a, to), of_b = _ends(t, a, *rest[:2], *rest[5:]), per_tensor(t, rest[3], rest[4], b.dtype)
    first, second, result = of_a.stated(), of_b.stated(), to.stated()
    if first and second and result and {a.dtype, b.dtype, to.dtype} <= set(BYTES):
        operands = Quantized(a, first), Quantized(b, second)
        return t.layer(op.upper(), *operands, dtype=to.dtype, quantization=result, rounding="onnx")
    return quantize(t, t.op(op, dequantize(t, a, of_a), dequantize(t, b, of_b)), to)


for _op in ("add", "mul"):
    onnx_op(
        f"com.microsoft.QLinear{_op.title()}",
        f"a a_scale a_zero_point? b b_scale b_zero_point? {_OUTPUT}",
    )(functools.partial(_binary, _op))


@onnx_op("com.microsoft.QLinearSigmoid com.microsoft.QLinearLeakyRelu", f"{_INPUT} {_OUTPUT}")
@onnx_op("com.microsoft.QLinearSoftmax", f"{_INPUT} {_OUTPUT}")
def qlinear_function(t: Translation, x: Value, *scaling: _Operand) -> Value:
    """The float operator between two conversions. The passes make a table of an elementwise one."""
    name, (of, to) = t.node.op.partition("QLinear")[2], _ends(t, x, *scaling)
    attrs = {"axis": -1, **t.node.attrs, "opset": t.integer("stated_opset", 13)}
    inner = replace(t, node=replace(t.node, op=f"onnx.{name}", attrs=attrs))
    return quantize(t, ONNX_OPS[name].translate(inner, dequantize(t, x, of)), to)


def _mean(t: Translation, x: Value, of: Affine, to: Affine, axes: list[int], keep: bool) -> Value:
    listed, source, result = constant(axes, INT32), of.stated(), to.stated()
    if source and result and x.dtype in BYTES and to.dtype in BYTES and x.type.size:
        options = {"keep_dims": keep, "rounding": "onnx"}
        operand = Quantized(x, source)
        return t.layer("MEAN", operand, listed, dtype=to.dtype, quantization=result, **options)
    return quantize(t, t.layer("MEAN", dequantize(t, x, of), listed, keep_dims=keep), to)


@onnx_op("com.microsoft.QLinearGlobalAveragePool", f"{_INPUT} {_OUTPUT}")
def qlinear_global_average_pool(t: Translation, x: Value, *scaling: _Operand) -> Value:
    b, rank, is_last = t.builder, len(spatial_sizes(x)), t.integer("channels_last", 0)
    cells = x if is_last else channels_last(b, x)
    y = _mean(t, cells, *_ends(t, x, *scaling), list(range(1, rank + 1)), keep=True)
    return y if is_last else b.reshape(y, (*x.shape[:2], *[1] * rank))


@onnx_op("com.microsoft.QLinearReduceMean", f"{_INPUT} {_OUTPUT}")
def qlinear_reduce_mean(t: Translation, x: Value, *scaling: _Operand) -> Value:
    axes = sorted(resolve_axes(t.integers("axes", ()) or range(len(x.shape)), x.shape))
    keep = bool(t.integer("keepdims", 1))
    if axes and axes == list(range(2, len(x.shape))):
        pooled = qlinear_global_average_pool(t, x, *scaling)
        return pooled if keep else t.builder.reshape(pooled, x.shape[:2])
    return _mean(t, x, *_ends(t, x, *scaling), axes, keep)


@onnx_op("com.microsoft.QLinearConcat", "output_scale output_zero_point inputs...")
def qlinear_concat(t: Translation, scale: Value, zero: Value, *triples: Value) -> Value:
    if len(triples) % 3:
        raise GraphError("each input must be followed by its scale and its zero point")
    parts = [
        requantize_linear(t, *triples[at : at + 3], scale, zero) for at in range(0, len(triples), 3)
    ]
    return t.op("concat", *parts, axis=resolve_axis(t.integer("axis"), parts[0].shape))


@onnx_op(
    "com.microsoft.QLinearWhere",
    f"condition x x_scale x_zero_point y y_scale y_zero_point {_OUTPUT}",
)
def qlinear_where(t: Translation, condition: Value, *rest: Value) -> Value:
    choices = (requantize_linear(t, *rest[at : at + 3], *rest[6:]) for at in (0, 3))
    return t.op("select", condition, *choices)
