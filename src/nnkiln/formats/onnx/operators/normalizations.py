"""Softmax and the normalisations whose statistics come from the input."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.operand_checks import check_broadcasts_to, check_floats, check_shape
from nnkiln.formats.onnx.tensors import element_type
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.common.floats import widened
from nnkiln.layers.common.rows import positions

_EPSILON = float(np.float32(1e-5))


@onnx_op("Softmax LogSoftmax Hardmax", "input")
def along_rows(t: Translation, x: Value) -> Value:
    """Before opset 13 a row is everything from the axis on."""
    b = t.builder
    check_floats(x)
    axis = resolve_axis(t.integer("axis", -1 if t.opset >= 13 else 1), x.shape)
    if not x.type.size:
        return x
    rows = widened(b, x)
    if t.opset < 13:
        rows = _rows_from(b, rows, axis)
    order = [each for each in range(len(rows.shape)) if each != axis] + [axis]
    rows = b.transpose(rows, order)
    if t.node.op.endswith("Hardmax"):
        best = b.reshape(t.op("argmax", rows, axis=len(order) - 1), (*rows.shape[:-1], 1))
        y = t.op("equal", b.cast(best, INT32), positions(b, rows.shape[-1]))
    elif t.node.op.endswith("LogSoftmax"):
        y = t.layer("LOG_SOFTMAX", rows, precise_near_zero=True)
    else:
        y = t.layer("SOFTMAX", rows, beta=1.0)
    return b.cast(b.reshape(b.transpose(y, np.argsort(order).tolist()), x.shape), x.dtype)


@onnx_op("LayerNormalization", "input scale bias?")
def layer_normalization(t: Translation, x: Value, scale: Value, bias: Value | None) -> list[Value]:
    b = t.builder
    check_floats(x, scale, bias)
    axis, epsilon = resolve_axis(t.integer("axis", -1), x.shape), t.real("epsilon", _EPSILON)
    rows = _rows_from(b, _stashed(t, x), axis)
    y = _affine(b, b.reshape(_standardised(b, rows, epsilon), x.shape), scale, bias)
    if not (t.wants(1) or t.wants(2)):
        return [y]
    mean = _mean(b, rows)
    statistics = mean, _inverse_root_mean_square(b, t.op("sub", rows, mean), epsilon)
    shape = (*x.shape[:axis], *[1] * (len(x.shape) - axis))
    dtype = element_type(t.integer("stash_type", 1))
    return [y, *(b.cast(b.reshape(each, shape), dtype) for each in statistics)]


@onnx_op("RMSNormalization", "input scale")
def rms_normalization(t: Translation, x: Value, scale: Value) -> Value:
    b = t.builder
    check_floats(x)
    check_floats(scale)
    rows = _rows_from(b, _stashed(t, x), resolve_axis(t.integer("axis", -1), x.shape))
    y = t.op("mul", rows, _inverse_root_mean_square(b, rows, t.real("epsilon", _EPSILON)))
    return _affine(b, b.reshape(y, x.shape), scale, None)


@onnx_op("InstanceNormalization", "input scale bias")
def instance_normalization(t: Translation, x: Value, scale: Value, bias: Value) -> Value:
    channels = _channels(x)
    return _by_groups(t, widened(t.builder, x), scale, bias, channels, channels)


@onnx_op("GroupNormalization", "input scale bias")
def group_normalization(t: Translation, x: Value, scale: Value, bias: Value) -> Value:
    """Before opset 21 the scale and the bias are given for each group."""
    channels, groups = _channels(x), t.integer("num_groups")
    if groups < 1 or channels % groups:
        raise GraphError(f"{channels} channels cannot form {groups} groups")
    factors = channels if t.opset >= 21 else groups
    return _by_groups(t, _stashed(t, x), scale, bias, groups, factors)


@onnx_op("LpNormalization", "input", note="Where the norm is 0, so is the result.")
def lp_normalization(t: Translation, x: Value) -> Value:
    check_floats(x)
    axis, p = resolve_axis(t.integer("axis", -1), x.shape), t.integer("p", 2)
    if p not in (1, 2):
        raise UnsupportedError(f"with p {p}")
    values = widened(t.builder, x)
    if p == 1:
        norm = t.op("reduce_sum", t.op("abs", values), axis=axis)
    else:
        norm = t.op("sqrt", t.op("reduce_sum", t.op("mul", values, values), axis=axis))
    divisor = t.op("select", t.op("equal", norm, 0), constant(math.inf, norm.dtype), norm)
    return t.builder.cast(t.op("divide", values, divisor), x.dtype)


def _channels(x: Value) -> int:
    check_floats(x)
    if len(x.shape) < 2:
        raise GraphError(f"the input must have a batch and channels, but is {x.type}")
    return x.shape[1]


def _by_groups(
    t: Translation, x: Value, scale: Value, bias: Value, groups: int, factors: int
) -> Value:
    """Works with the channels last, as the convolutions around it do."""
    b, (batch, channels, *space) = t.builder, x.shape
    check_floats(scale, bias)
    check_shape("scale", scale, factors)
    check_shape("bias", bias, factors)
    if not x.type.size:
        return b.cast(x, scale.dtype)
    size = channels // groups

    def for_each_channel(values: Value, repeats: int) -> Value:
        column = b.reshape(values, (*values.shape, 1))
        if repeats > 1:
            column = t.op("tile", column, multiples=(*[1] * len(values.shape), repeats))
        return b.reshape(column, (*values.shape[:-1], channels))

    def mean(values: Value) -> Value:
        sums = t.op("reduce_sum", values, axis=1)
        if size > 1:
            sums = t.op("reduce_sum", b.reshape(sums, (batch, groups, size)), axis=2)
            sums = for_each_channel(b.reshape(sums, (batch, 1, groups)), size)
        return t.op("divide", sums, size * math.prod(space))

    image = b.transpose(x, (0, *range(2, len(x.shape)), 1))
    cells = b.reshape(image, (batch, math.prod(space), channels))
    deviations = t.op("sub", cells, mean(cells))
    variance = mean(t.op("mul", deviations, deviations))
    y = t.op("mul", deviations, t.op("rsqrt", t.op("add", variance, t.real("epsilon", _EPSILON))))
    y = _affine(b, y, *(for_each_channel(each, channels // factors) for each in (scale, bias)))
    return b.transpose(b.reshape(y, image.shape), (0, len(x.shape) - 1, *range(1, len(space) + 1)))


def _stashed(t: Translation, x: Value) -> Value:
    """In the type of the statistics, or in a wider one."""
    doubles = FLOAT64 in (x.dtype, element_type(t.integer("stash_type", 1)))
    return t.builder.cast(x, FLOAT64 if doubles else FLOAT32)


def _rows_from(b: Builder, x: Value, axis: int) -> Value:
    return b.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))


def _mean(b: Builder, rows: Value) -> Value:
    return b.op("divide", b.op("reduce_sum", rows, axis=len(rows.shape) - 1), rows.shape[-1])


def _inverse_root_mean_square(b: Builder, rows: Value, epsilon: float) -> Value:
    return b.op("rsqrt", b.op("add", _mean(b, b.op("mul", rows, rows)), epsilon))


def _standardised(b: Builder, rows: Value, epsilon: float) -> Value:
    deviations = b.op("sub", rows, _mean(b, rows))
    return b.op("mul", deviations, _inverse_root_mean_square(b, deviations, epsilon))


def _affine(b: Builder, x: Value, scale: Value, bias: Value | None) -> Value:
    """x * scale + bias, in the type of the scale."""
    for op, role, operand in (("mul", "scale", scale), ("add", "bias", bias)):
        if operand:
            check_broadcasts_to(role, operand, x.shape)
            x = b.op(op, x, b.cast(operand, x.dtype))
    return b.cast(x, scale.dtype)
