"""Convolutions and matrix products. Integer sums are exact, and float sums are in float64."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnkiln.core.semantics.numbers import Meaning, wide
from nnkiln.core.semantics.windows import taps
from nnkiln.ir.types import FLOAT32, FLOAT64, INT64, Array, DType, Shape, TensorType, is_float

# A product of two 16-bit values, less their zero points, is under 2**32. A float64 holds a sum of
# this many exactly, so BLAS can do the work.
_EXACT_TERMS = 2**21
# Copying out the cells of all windows at once saves NumPy calls, but takes memory.
_MOST_COPIED_CELLS = 2**21


def _product(a: Array, b: Array, dtype: DType) -> Any:
    """a @ b for float64 operands: as float64, or as int64 where `dtype` is an integer type."""
    if is_float(dtype):
        return a @ b
    pieces = (slice(k, k + _EXACT_TERMS) for k in range(0, a.shape[-1] or 1, _EXACT_TERMS))
    return sum((a[..., piece] @ b[..., piece, :]).astype(INT64) for piece in pieces)


def _factor(x: Array, zero_point: int) -> Array:
    factor = x.astype(FLOAT64)
    if zero_point:
        factor -= zero_point
    return factor


def _by_tap(weight: Array, zero_point: int) -> Array:
    """[O, ..., I] as [..., O, I]."""
    return np.moveaxis(_factor(weight, zero_point), 0, -2)


def _biases(out: TensorType, bias: Array) -> Array:
    return np.broadcast_to(wide(bias), out.shape).copy()


def _mix_channels(pixels: Array, filters: Array, dtype: DType) -> Any:
    """[..., groups * I] by [O, I] gives [..., O]. Each group has its share of the filters."""
    *places, channels = pixels.shape
    count, depth = filters.shape
    groups = channels // depth if depth else 1
    rows = pixels.reshape(math.prod(places), groups, depth).transpose(1, 0, 2)
    columns = filters.reshape(groups, count // groups, depth).transpose(0, 2, 1)
    sums = _product(np.ascontiguousarray(rows), np.ascontiguousarray(columns), dtype)
    return sums.transpose(1, 0, 2).reshape(*places, count)


def _suits_one_product(out: TensorType, x: Array, weight: Array, kernel: Shape, pad: Shape) -> bool:
    """Padding can be filled in with zeros only if zero times each weight is zero."""
    if out.dtype != FLOAT32 or x.ndim != 4 or not (x.size and weight.size):
        return False
    padded = (x.shape[1] + pad[0] + pad[1]) * (x.shape[2] + pad[2] + pad[3])
    pixels = max(padded, math.prod((*out.shape[1:3], *kernel)))
    is_small = pixels * x.shape[0] * x.shape[3] <= _MOST_COPIED_CELLS
    return is_small and (not any(pad) or bool(np.isfinite(weight).all()))


def _one_product(
    out: TensorType,
    x: Array,
    filters: Array,
    bias: Array,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
) -> Array:
    """Filters [O, I, H, W] times a column of cells for each window, group by group."""
    images, height, width, channels = x.shape
    count, depth, *kernel = filters.shape
    top, bottom, left, right = pad
    allocate = np.zeros if any(pad) else np.empty
    planes = allocate((channels, images, top + height + bottom, left + width + right), FLOAT64)
    planes[:, :, top : top + height, left : left + width] = x.transpose(3, 0, 1, 2)
    plane, image, row, cell = planes.strides
    steps = (row * dilation[0], cell * dilation[1], image, row * stride[0], cell * stride[1])
    cells = np.ndarray((channels, *kernel, *out.shape[:3]), FLOAT64, planes, 0, (plane, *steps))
    groups, terms = channels // depth, depth * math.prod(kernel)
    rows = filters.astype(FLOAT64, order="C").reshape(groups, -1, terms)
    sums = (rows @ cells.reshape(groups, terms, -1)).reshape(count, -1)
    sums += wide(bias).reshape(-1, 1)
    return np.asarray(sums.reshape(count, *out.shape[:3]).transpose(1, 2, 3, 0))


def _conv(
    out: TensorType,
    x: Array,
    weight: Array,
    bias: Array,
    input_zp: int,
    weight_zp: int,
    **window: Shape,
) -> Array:
    if _suits_one_product(out, x, weight, weight.shape[1:3], window["pad"]):
        return _one_product(out, x, weight.transpose(0, 3, 1, 2), bias, **window)
    x, weight, total = _factor(x, input_zp), _by_tap(weight, weight_zp), _biases(out, bias)
    for tap in taps(x.shape, out.shape, weight.shape[:-2], **window):
        total[tap.windows] += _mix_channels(x[tap.cells], weight[tap.position], out.dtype)
    return total


def _transpose_conv2d(
    out: TensorType,
    x: Array,
    weight: Array,
    bias: Array,
    out_pad: Shape,
    stride: Shape,
    input_zp: int,
    weight_zp: int,
) -> Array:
    """Each input pixel is a window on the result, and adds to the cells that it sees."""
    x, weight, total = _factor(x, input_zp), _by_tap(weight, weight_zp), _biases(out, bias)
    crop = [-amount for amount in out_pad]
    for tap in taps(out.shape, x.shape, weight.shape[:-2], crop, stride, (1, 1)):
        total[tap.cells] += _mix_channels(x[tap.windows], weight[tap.position], out.dtype)
    return total


def _depthwise_conv2d(
    out: TensorType,
    x: Array,
    weight: Array,
    bias: Array,
    input_zp: int,
    weight_zp: int,
    **window: Shape,
) -> Array:
    if _suits_one_product(out, x, weight, weight.shape[:2], window["pad"]):
        filters = weight.transpose(2, 3, 0, 1).reshape(-1, 1, *weight.shape[:2])
        return _one_product(out, x, filters, bias, **window)
    x = np.repeat(wide(x) - input_zp, weight.shape[3], axis=3)
    weight, total = wide(weight) - weight_zp, _biases(out, bias)
    for tap in taps(x.shape, out.shape, weight.shape[:2], **window):
        total[tap.windows] += x[tap.cells] * weight[tap.position].ravel()
    return total


def _matmul(out: TensorType, a: Array, b: Array, dtype: DType, a_zp: int, b_zp: int) -> Any:
    return _product(_factor(a, a_zp), _factor(b, b_zp), dtype)


MEANINGS: dict[str, Meaning] = {
    "conv2d": _conv,
    "conv3d": _conv,
    "depthwise_conv2d": _depthwise_conv2d,
    "transpose_conv2d": _transpose_conv2d,
    "matmul": _matmul,
}
