"""Raises convolutions, pools and matrix products."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import FLOAT32, INT8, INT16, UINT8, Quantization, Shape, is_float, limits
from nnkiln.layers.common.windows import span
from nnkiln.layers.raising.movement import padded
from nnkiln.layers.raising.raiser import Raiser, integers, raises, scalar

_PLAIN = {"fused_activation_function": "NONE"}


@raises("conv2d", "float32")
def conv2d(r: Raiser, node: Node, x: Value, weights: Value, bias: Value) -> Value:
    filters, *taps, depth = weights.shape
    bias = _for_each_channel(r, bias, filters)
    is_pointwise = taps == [1, 1] and depth == x.shape[3] and x.shape[:3] == node.output.shape[:3]
    if is_pointwise and x.shape[:2] == (1, 1) and not any(node.attrs["pad"]):
        # The rows of a matrix product, which keep the axes that they came with.
        while (before := r.producers.get(x)) and before.op == "RESHAPE":
            if before.inputs[0].shape[-1:] != (depth,):
                break
            x = before.inputs[0]
        operands = x, r.reshape(weights, (filters, depth)), bias
        options: dict[str, Any] = {"keep_num_dims": len(x.shape) != 2, **_PLAIN}
        y = r.moved("FULLY_CONNECTED", (*x.shape[:-1], filters), *operands, **options)
        return r.reshape(y, node.output.shape)
    x, options = _placed(r, node, x, tuple(taps))
    return r.moved("CONV_2D", node.output.shape, x, weights, bias, **options)


@raises("depthwise_conv2d", "float32")
def depthwise_conv2d(r: Raiser, node: Node, x: Value, weights: Value, bias: Value) -> Value:
    height, width, channels, multiplier = weights.shape
    x, options = _placed(r, node, x, (height, width))
    weights = r.reshape(weights, (1, height, width, channels * multiplier))
    operands = x, weights, _for_each_channel(r, bias, channels * multiplier)
    options["depth_multiplier"] = multiplier
    return r.moved("DEPTHWISE_CONV_2D", node.output.shape, *operands, **options)


@raises("conv3d", "float32")
def conv3d(r: Raiser, node: Node, x: Value, weights: Value, bias: Value) -> Value:
    x, options = _placed(r, node, x, weights.shape[1:4])
    operands = r.transpose(weights, (1, 2, 3, 4, 0)), _for_each_channel(r, bias, weights.shape[0])
    return r.moved("CONV_3D", node.output.shape, x, *operands, **options)


@raises("transpose_conv2d", "float32")
def transpose_conv2d(r: Raiser, node: Node, x: Value, weights: Value, bias: Value) -> Value:
    """All the cells that the filter reaches, which are then cropped or padded."""
    stride, margins = node.attrs["stride"], node.attrs["out_pad"]
    cells = ((x.shape[1 + a] - 1) * stride[a] + weights.shape[1 + a] for a in (0, 1))
    whole = (x.shape[0], *cells, weights.shape[0])
    is_padded = max(margins) > 0
    biases = () if is_padded else (_for_each_channel(r, bias, whole[3]),)
    options: dict[str, Any] = {
        "padding": "VALID",
        "stride_h": stride[0],
        "stride_w": stride[1],
        **_PLAIN,
    }
    tensor = replace(x.type, shape=whole)
    y = r.op("TRANSPOSE_CONV", tensor, integers(whole), weights, x, *biases, **options)
    y = padded(r, y, _amounts(margins))
    return r.map("ADD", y, bias) if is_padded else y


@raises("matmul", "float32")
def matmul(r: Raiser, node: Node, a: Value, b: Value) -> Value:
    return r.moved("BATCH_MATMUL", node.output.shape, a, b, adj_x=False, adj_y=False)


@raises("max_pool2d", "float32", keeps_scale=(0,))
def max_pool2d(r: Raiser, node: Node, x: Value) -> Value:
    lowest = float(np.finfo(x.dtype).min) if is_float(x.dtype) else limits(x.dtype)[0]
    # Engines run PAD faster than PADV2.
    fill = None if _is_rectified(r, x) else scalar(lowest, x)
    x, options = _placed(r, node, x, node.attrs["kernel"], fill)
    return r.moved("MAX_POOL_2D", node.output.shape, x, **options)


@raises("avg_pool2d", "float32")
def avg_pool2d(r: Raiser, node: Node, x: Value) -> Value:
    """Padding that is stored counts towards the average, which a factor then corrects."""
    kernel, stride, pad = (node.attrs[name] for name in ("kernel", "stride", "pad"))
    cells, options = _placed(r, node, x, kernel)
    y = r.moved("AVERAGE_POOL_2D", node.output.shape, cells, **options)
    if cells is x:
        return y
    inside = []
    for axis in (0, 1):
        starts = np.arange(y.shape[1 + axis]) * stride[axis] - pad[2 * axis]
        inside.append(np.minimum(starts + kernel[axis], x.shape[1 + axis]) - np.maximum(starts, 0))
    return r.map("MUL", y, constant(math.prod(kernel) / np.outer(*inside)[..., None], FLOAT32))


def is_integer_product(node: Node) -> bool:
    """No kernel gives the sums of bytes. In float32 they are exact up to 2**24."""
    is_product = "weight_zp" in node.attrs or node.op == "matmul"
    return is_product and all(x.dtype in (INT8, UINT8, INT16) for x in node.inputs[:2])


def as_floats(r: Raiser, node: Node) -> list[Value]:
    """The operands less their zero points. Constant weights stay bytes in the file."""
    names = ("a_zp", "b_zp") if node.op == "matmul" else ("input_zp", "weight_zp")
    floats = []
    for core, name in zip(node.inputs, names, strict=False):
        x = r.scaled(core, Quantization((1.0,), (node.attrs[name],)), core.dtype)
        floats.append(r.map("DEQUANTIZE", x, dtype=FLOAT32))
    return [*floats, *(r.cast(r.plain(bias), FLOAT32) for bias in node.inputs[2:])]


def _is_rectified(r: Raiser, x: Value) -> bool:
    while (before := r.producers.get(x)) and before.op == "TRANSPOSE":
        x = before.inputs[0]
    return before is not None and before.op in ("RELU", "RELU6")


def _for_each_channel(r: Raiser, bias: Value, channels: int) -> Value:
    if bias.shape == (channels,):
        return bias
    if bias.data is not None:
        return constant(np.resize(bias.data, channels), name=bias.name)
    return r.moved("TILE", (channels,), r.reshape(bias, (1,)), integers([channels]))


def _amounts(pad: Shape) -> list[Shape]:
    return [(0, 0), *zip(pad[::2], pad[1::2], strict=True), (0, 0)]


def _placed(
    r: Raiser, node: Node, x: Value, taps: Shape, fill: Value | None = None
) -> tuple[Value, dict[str, Any]]:
    """The input, padded unless the windows lie as SAME or VALID has them, and the options."""
    strides, pad = node.attrs["stride"], node.attrs["pad"]
    dilations = node.attrs.get("dilation", (1, 1))
    options: dict[str, Any] = {"padding": "VALID", **_PLAIN}
    for letter, stride, dilation in zip("dhw"[-len(taps) :], strides, dilations, strict=True):
        options[f"stride_{letter}"] = stride
        options |= {f"dilation_{letter}_factor": dilation} if "dilation" in node.attrs else {}
    if "kernel" in node.attrs:
        options |= {"filter_height": taps[0], "filter_width": taps[1]}
    same = [span("SAME", *a) for a in zip(x.shape[1:-1], taps, strides, dilations, strict=True)]
    windows = list(zip(pad[::2], node.output.shape[1:-1], strict=True))
    if any(pad) and windows == [(axis.before, axis.count) for axis in same]:
        return x, options | {"padding": "SAME"}
    return padded(r, x, _amounts(pad), fill), options
