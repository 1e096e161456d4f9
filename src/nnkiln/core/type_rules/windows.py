"""The type rules of convolutions, matrix products and pools."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from nnkiln.core.checks import (
    MOST_COUNT,
    NARROW,
    NARROW_OR_FLOAT,
    NUMBERS,
    WIDE,
    Rule,
    check_dtype_attribute,
    check_elements,
    check_ints,
    check_rank,
    check_zero_point,
    listed,
)
from nnkiln.errors import GraphError
from nnkiln.ir.types import (
    DType,
    Shape,
    TensorType,
    is_float,
    is_integer,
    limits,
)


def _check_product(a: DType, b: DType, result: DType) -> None:
    if is_float(a):
        if b != a:
            raise GraphError(f"{a} can only be multiplied by {a}, not by {b}")
        if not is_float(result) or result.itemsize < a.itemsize:
            raise GraphError(f"sums of {a} need a float result at least as wide, not {result}")
    else:
        check_elements("the first factor", a, NARROW_OR_FLOAT)
        check_elements(f"what multiplies {a}", b, NARROW)
        check_elements("a sum of integer products", result, WIDE)


def _check_convolution(
    x: TensorType, weight: TensorType, bias: TensorType, rank: int, input_zp: int, weight_zp: int
) -> None:
    check_rank("the input", x, rank)
    check_rank("the filter", weight, rank)
    _check_product(x.dtype, weight.dtype, bias.dtype)
    check_zero_point("input_zp", input_zp, x.dtype)
    check_zero_point("weight_zp", weight_zp, weight.dtype)


def _check_channels(x: TensorType, expected: int) -> None:
    if x.shape[-1] != expected:
        raise GraphError(
            f"the filter expects {expected} input channels, the input has {x.shape[-1]}"
        )


def _biased(x: TensorType, sizes: Shape, channels: int, bias: TensorType) -> TensorType:
    if bias.shape not in ((), (1,), (channels,)):
        raise GraphError(f"the bias must have 1 or {channels} elements on one axis, but is {bias}")
    return TensorType(bias.dtype, (x.shape[0], *sizes, channels))


def _window_counts(
    x: TensorType, kernel: Shape, pad: Shape, stride: Shape, dilation: Shape
) -> Shape:
    axes = len(x.shape) - 2
    check_ints("the kernel's size", kernel, axes, 1)
    check_ints("pad", pad, 2 * axes, 0)
    check_ints("stride", stride, axes, 1)
    check_ints("dilation", dilation, axes, 1)
    counts = []
    for axis, size in enumerate(x.shape[1:-1]):
        padded = pad[2 * axis] + size + pad[2 * axis + 1]
        span = (kernel[axis] - 1) * dilation[axis] + 1
        if span > padded:
            raise GraphError(
                f"the window spans {span} on axis {axis + 1}, the padded input only {padded}"
            )
        counts.append((padded - span) // stride[axis] + 1)
    return tuple(counts)


def _convolution(
    rank: int,
    read_filter: Callable[[TensorType, Shape], tuple[Shape, int]],
    x: TensorType,
    weight: TensorType,
    bias: TensorType,
    input_zp: int,
    weight_zp: int,
    **window: Any,
) -> TensorType:
    """`read_filter` checks the weight's shape, and gives the kernel and the result's channels."""
    _check_convolution(x, weight, bias, rank, input_zp, weight_zp)
    kernel, channels = read_filter(x, weight.shape)
    return _biased(x, _window_counts(x, kernel, **window), channels, bias)


def _grouped_filter(x: TensorType, weight: Shape) -> tuple[Shape, int]:
    filters, depth, channels = weight[0], weight[3], x.shape[3]
    grouped = 0 < depth < channels and channels % depth == 0 and filters % (channels // depth) == 0
    if not grouped:
        _check_channels(x, depth)
    return weight[1:3], filters


def _volume_filter(x: TensorType, weight: Shape) -> tuple[Shape, int]:
    _check_channels(x, weight[4])
    return weight[1:4], weight[0]


def _depthwise_filter(x: TensorType, weight: Shape) -> tuple[Shape, int]:
    _check_channels(x, weight[2])
    return weight[:2], weight[2] * weight[3]


def _transpose_conv2d(
    x: TensorType,
    weight: TensorType,
    bias: TensorType,
    out_pad: Shape,
    stride: Shape,
    input_zp: int,
    weight_zp: int,
) -> TensorType:
    _check_convolution(x, weight, bias, 4, input_zp, weight_zp)
    _check_channels(x, weight.shape[3])
    kernel = weight.shape[1:3]
    check_ints("the input's height and width", x.shape[1:3], 2, 1)
    check_ints("the kernel's size", kernel, 2, 1)
    check_ints("stride", stride, 2, 1)
    check_ints("out_pad", out_pad, 4, -MOST_COUNT)
    if any(amount <= -kernel[side // 2] for side, amount in enumerate(out_pad)):
        raise GraphError(f"out_pad {out_pad} must crop less than the kernel {kernel}")
    sizes = tuple(
        (x.shape[axis + 1] - 1) * stride[axis] + kernel[axis] + sum(out_pad[2 * axis :][:2])
        for axis in range(2)
    )
    return _biased(x, sizes, weight.shape[0], bias)


def _matmul(a: TensorType, b: TensorType, dtype: DType, a_zp: int, b_zp: int) -> TensorType:
    check_rank("a", a, 3)
    check_rank("b", b, 3)
    check_dtype_attribute(dtype, NUMBERS)
    _check_product(a.dtype, b.dtype, dtype)
    check_zero_point("a_zp", a_zp, a.dtype)
    check_zero_point("b_zp", b_zp, b.dtype)
    if (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise GraphError(f"the operands must be [N,H,C] and [N,C,W], not {listed(a, b)}")
    return TensorType(dtype, (*a.shape[:2], b.shape[2]))


def _pool(x: TensorType, kernel: Shape, pad: Shape, stride: Shape, **_: Any) -> TensorType:
    check_rank("the input", x, 4)
    check_elements("the input", x.dtype, NUMBERS)
    sizes = _window_counts(x, kernel, pad, stride, (1, 1))
    # These two keep every window from being empty.
    check_ints("the input's height and width", x.shape[1:3], 2, 1)
    if any(amount >= kernel[side // 2] for side, amount in enumerate(pad)):
        raise GraphError(f"pad {pad} must be smaller than the kernel {kernel}")
    return TensorType(x.dtype, (x.shape[0], *sizes, x.shape[3]))


def _avg_pool2d(x: TensorType, input_zp: int, output_zp: int, **window: Any) -> TensorType:
    result = _pool(x, **window)
    check_elements("the input", x.dtype, NARROW_OR_FLOAT)
    check_zero_point("input_zp", input_zp, x.dtype)
    check_zero_point("output_zp", output_zp, x.dtype)
    if is_integer(x.dtype):
        cells = math.prod(map(min, window["kernel"], x.shape[1:3]))
        if not all(-(2**31) <= cells * (end - input_zp) < 2**31 for end in limits(x.dtype)):
            raise GraphError(f"the sum of a window of {cells} {x.dtype} values may overflow int32")
    return result


RULES: dict[str, Rule] = {
    "conv2d": partial(_convolution, 4, _grouped_filter),
    "conv3d": partial(_convolution, 5, _volume_filter),
    "depthwise_conv2d": partial(_convolution, 4, _depthwise_filter),
    "transpose_conv2d": _transpose_conv2d,
    "matmul": _matmul,
    "avg_pool2d": _avg_pool2d,
    "max_pool2d": _pool,
}
