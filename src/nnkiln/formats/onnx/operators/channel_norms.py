"""Normalisations of images by channel."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.formats.onnx.windows import channels_first, channels_last, in_floats, spatial_sizes
from nnkiln.ir.graph import Value
from nnkiln.ir.types import FLOAT32
from nnkiln.passes.expansions.movement import padded


@onnx_op("BatchNormalization", "input scale bias mean variance", "Training mode from opset 14 on.")
def batch_normalization(t: Translation, x: Value, *parameters: Value) -> list[Value]:
    b, cells = t.builder, in_floats(t.builder, x)
    if not x.shape:
        raise GraphError("the input must have an axis")
    shape = (x.shape[1:2] if t.integer("spatial", 1) else x.shape[1:]) or (1,)
    if wrong := [each for each in parameters if each.shape != shape]:
        raise GraphError(f"a parameter must have the shape {list(shape)}, but is {wrong[0].type}")
    aligned = (*shape, *[1] * (len(x.shape) - 1 - len(shape)))
    scale, bias, mean, variance = (b.reshape(b.cast(p, cells.dtype), aligned) for p in parameters)
    running = []
    if t.integer("training_mode", 0):
        momentum, before = t.real("momentum", 0.9), (mean, variance)
        mean = _mean_of_channels(b, cells)
        deviation = t.op("sub", cells, mean)
        variance = _mean_of_channels(b, t.op("mul", deviation, deviation))
        for old, new in zip(before, (mean, variance), strict=True):
            mixed = t.op("add", t.op("mul", old, momentum), t.op("mul", new, 1 - momentum))
            running.append(b.cast(b.reshape(mixed, shape), parameters[2].dtype))
    elif t.opset < 14 and t.wants(1):
        raise UnsupportedError("in training mode before opset 14")
    factor = t.op("divide", scale, t.op("sqrt", t.op("add", variance, t.real("epsilon", 1e-5))))
    y = t.op("add", t.op("mul", cells, factor), t.op("sub", bias, t.op("mul", mean, factor)))
    return [b.cast(y, x.dtype), *running]


def _mean_of_channels(b: Builder, x: Value) -> Value:
    axes = [axis for axis in range(len(x.shape)) if axis != 1]
    count = math.prod(x.shape[axis] for axis in axes)
    for axis in axes:
        x = b.op("reduce_sum", x, axis=axis)
    return b.op("divide", x, count)


@onnx_op("LRN", "input", since=1)
def local_response_normalization(t: Translation, x: Value) -> Value:
    b, size, last = t.builder, t.integer("size"), 1 + len(spatial_sizes(x))
    if size < 1:
        raise GraphError(f"size is {size}; it must be at least 1")
    alpha, beta, bias = t.real("alpha", 1e-4) / size, t.real("beta", 0.75), t.real("bias", 1.0)
    cells, channels = channels_last(b, in_floats(b, x)), x.shape[1]
    reach = min((size - 1) // 2, channels), min(size // 2, channels)
    if size % 2 and len(x.shape) == 4 and cells.dtype == FLOAT32:
        y = t.layer(
            "LOCAL_RESPONSE_NORMALIZATION",
            cells,
            radius=reach[0],
            bias=bias,
            alpha=alpha,
            beta=beta,
        )
    else:
        squares = padded(b, t.op("mul", cells, cells), 0, {last: reach})
        total = sliced(b, squares, last, 0, channels)
        for start in range(1, sum(reach) + 1):
            total = t.op("add", total, sliced(b, squares, last, start, channels))
        y = t.op("mul", cells, t.op("pow", t.op("add", t.op("mul", total, alpha), bias), -beta))
    return b.cast(channels_first(b, y), x.dtype)
