"""Convolution, pooling, matrix products and the GRU. The machine is NCHW, and the core NHWC."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import FLOATS, broadcast, check_elements
from nnkiln.core.control import for_loop
from nnkiln.core.idioms import boxed, gathered, sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT64, Shape, TensorType
from nnkiln.layers.common.rows import filled, row, with_row
from nnkiln.layers.movement.basics import broadcast_to, flipped, joined, padded
from nnkiln.targets.stackvm.tensors.elementwise import clamped
from nnkiln.targets.stackvm.tensors.reductions import REDUCERS
from nnkiln.targets.stackvm.tensors.table import (
    Number,
    Operation,
    defines,
    expect_rank,
    integer,
    real,
)

CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)


def _image(op: Operation, src: Number, pushed: Sequence[Number]) -> tuple[Value, dict[str, Any]]:
    """The input as NHWC and cropped by any negative padding, and the window's placement."""
    x = op.source(src)
    check_elements("the input", x.dtype, FLOATS)
    expect_rank(x, 4)
    half = len(pushed) // 2
    pad = [integer(n, "a padding") for n in (*pushed[:2], *pushed[half : half + 2])]
    top, bottom, left, right = (max(-n, 0) for n in pad)
    images, channels, height, width = x.shape
    size = images, height - top - bottom, width - left - right, channels
    placement = {
        "pad": tuple(max(n, 0) for n in pad),
        "stride": (op["stride_h"], op["stride_w"]),
        "dilation": (op["dilation_h"], op["dilation_w"]),
    }
    return boxed(op.b, op.b.transpose(x, CHANNELS_LAST), (0, top, left, 0), size), placement


@defines("conv2d")
def conv2d(
    op: Operation, src: Number, kernel: Number, bias: Number, dst: Number, *paddings: Number
) -> None:
    b, groups = op.b, op["groups"]
    x, placement = _image(op, src, paddings)
    weights = op.read(kernel, x.dtype, "rshape_kernel", "rstride_kernel")
    filters, depth, height, width = expect_rank(weights, 4, "filter")
    biases = op.read(bias, x.dtype, (filters,), "rstride_bias")
    if not groups or depth * groups != x.shape[3] or filters % groups:
        raise GraphError(
            f"{filters} filters of depth {depth} in {groups} groups "
            f"do not fit an input of {x.shape[3]} channels"
        )
    if depth == 1 and groups > 1:
        by_channel = b.reshape(weights, (groups, filters // groups, height, width))
        y = b.op("depthwise_conv2d", x, b.transpose(by_channel, (2, 3, 0, 1)), biases, **placement)
    else:
        y = b.op("conv2d", x, b.transpose(weights, CHANNELS_LAST), biases, **placement)
    op.write(dst, b.transpose(clamped(op, y), CHANNELS_FIRST))


@defines("reduce_window2d")
def reduce_window2d(
    op: Operation, src: Number, initial: Number, dst: Number, *paddings: Number
) -> None:
    b, name, start = op.b, op["reduce_op"], real(initial, "the initial value")
    x, placement = _image(op, src, paddings)
    kernel = op["filter_h"], op["filter_w"]
    is_plain = placement["dilation"] == (1, 1) and all(
        n < kernel[side // 2] for side, n in enumerate(placement["pad"])
    )
    plain = {"kernel": kernel, "pad": placement["pad"], "stride": placement["stride"]}
    reducer = REDUCERS[name]
    if is_plain and name == "mean" and not start:
        y = b.op("avg_pool2d", x, **plain)
    elif is_plain and name == "max":
        y = reducer.begun(b, b.op("max_pool2d", x, **plain), start)
    else:
        y = reducer.begun(b, _pooled(op, x, name, kernel, **placement), start)
        if name == "mean":
            ones = filled(b, 1, x.dtype, (1, *x.shape[1:3], 1))
            y = b.op("divide", y, _pooled(op, ones, name, kernel, **placement))
    op.write(dst, b.transpose(clamped(op, y), CHANNELS_FIRST))


def _pooled(
    op: Operation, x: Value, name: str, kernel: Shape, pad: Shape, stride: Shape, dilation: Shape
) -> Value:
    """Any pool: the cells of each window are gathered and reduced, one axis at a time."""
    b, reducer = op.b, REDUCERS[name]
    if min(*kernel, *stride, *dilation) < 1:
        raise GraphError("the sizes, strides and dilations of a window must be at least 1")
    margins = [(0, 0), (pad[0], pad[1]), (pad[2], pad[3]), (0, 0)]
    x = padded(b, x, constant(reducer.neutral, x.dtype), margins)
    for axis, taps, step, gap in zip((1, 2), kernel, stride, dilation, strict=True):
        span, length = (taps - 1) * gap + 1, x.shape[axis]
        if span > length:
            raise GraphError(f"the window spans {span}, the padded input only {length}")
        count = (length - span) // step + 1
        op.allow(INT64, (count, taps))
        cells = np.add.outer(np.arange(count) * step, np.arange(taps) * gap)
        y = b.op(reducer.op, gathered(b, x, axis, constant(cells, INT64)), axis=axis + 1)
        x = b.reshape(y, (*y.shape[: axis + 1], *y.shape[axis + 2 :]))
    return x


def _product(b: Builder, left: Value, right: Value) -> Value:
    """As NumPy's matmul, for two axes or more."""
    batch = broadcast(*(TensorType(x.dtype, x.shape[:-2]) for x in (left, right)))
    if math.prod(right.shape[:-2]) == 1:
        rows = b.reshape(left, (1, math.prod(left.shape[:-1]), left.shape[-1]))
        factors = [rows, b.reshape(right, (1, *right.shape[-2:]))]
    else:
        spread = (broadcast_to(b, x, (*batch, *x.shape[-2:])) for x in (left, right))
        factors = [b.reshape(x, (math.prod(batch), *x.shape[-2:])) for x in spread]
    y = b.op("matmul", *factors, dtype=left.dtype)
    return b.reshape(y, (*batch, left.shape[-2], right.shape[-1]))


@defines("matmul")
def matmul(op: Operation, first: Number, second: Number, bias: Number, dst: Number) -> None:
    left, right = op.source(first, FLOAT32, "1"), op.source(second, FLOAT32, "2")
    if min(len(left.shape), len(right.shape)) < 2:
        raise GraphError(f"{left.type} and {right.type} must both have 2 or more axes")
    biases = op.read(bias, FLOAT32, right.shape[-1:])
    op.write(dst, op.declared(clamped(op, op.b.op("add", _product(op.b, left, right), biases))))


# Whether each pass over the sequence goes backwards.
_PASSES = {"forward": (False,), "reverse": (True,), "both": (False, True)}


@defines("gru")
def gru(op: Operation, *addresses: Number) -> None:
    b, (src, input_weights, state_weights, bias, initial, dst, last) = op.b, addresses
    x = op.read(src, FLOAT32, "input_shape_src")
    w = op.read(input_weights, FLOAT32, "w_shape_src")
    _, batch, _ = expect_rank(x, 3)
    count, gates, _ = expect_rank(w, 3, "weights")
    passes, size = _PASSES[op["direction"]], gates // 3
    if count != len(passes) or gates % 3:
        raise GraphError(f"the weights must be [{len(passes)}, 3 * hidden, input], not {w.type}")
    r = op.read(state_weights, FLOAT32, (count, gates, size))
    biases = op.read(bias, FLOAT32, (count, 2, gates))
    h = op.read(initial, FLOAT32, (count, batch, size))
    sequences, states = [], []
    for index, goes_back in enumerate(passes):
        own = [
            b.reshape(sliced(b, each, 0, index, 1), each.shape[1:]) for each in (w, r, biases, h)
        ]
        turned = [0] if goes_back else []
        state, sequence = _gru_pass(op, flipped(b, x, turned), *own)
        sequences.append(b.reshape(flipped(b, sequence, turned), (x.shape[0], 1, batch, size)))
        states.append(b.reshape(state, (1, batch, size)))
    op.write(dst, joined(b, sequences, 1))
    op.write(last, joined(b, states, 0))


def _gru_pass(
    op: Operation, x: Value, w: Value, r: Value, biases: Value, initial: Value
) -> tuple[Value, ...]:
    """The last state and all the states. The gates are update, reset and candidate."""
    size = initial.shape[1]
    resets_last = op.fields.get("linear_before_reset", False)

    def dense(b: Builder, x: Value, weights: Value, bias: Value) -> Value:
        return b.op("add", _product(b, x, weights), bias)

    def gates(b: Builder, x: Value) -> list[Value]:
        return [sliced(b, x, 1, gate * size, size) for gate in range(3)]

    input_bias, state_bias = (sliced(op.b, biases, 0, half, 1) for half in (0, 1))
    from_inputs = dense(op.b, x, op.b.transpose(w, (1, 0)), input_bias)
    by_gate = zip(gates(op.b, op.b.transpose(r, (1, 0))), gates(op.b, state_bias), strict=True)
    to_update, to_reset, to_candidate = by_gate

    def step(b: Builder, time: Value, h: Value, states: Value) -> list[Value]:
        update, reset, candidate = gates(b, row(b, from_inputs, time))
        update = b.op("sigmoid", b.op("add", update, dense(b, h, *to_update)))
        reset = b.op("sigmoid", b.op("add", reset, dense(b, h, *to_reset)))
        if resets_last:
            recalled = b.op("mul", reset, dense(b, h, *to_candidate))
        else:
            recalled = dense(b, b.op("mul", reset, h), *to_candidate)
        candidate = b.op("tanh", b.op("add", candidate, recalled))
        h = b.op("add", b.op("mul", b.op("sub", 1, update), candidate), b.op("mul", update, h))
        return [h, with_row(b, states, time, h)]

    states = filled(op.b, 0, FLOAT32, (x.shape[0], *initial.shape))
    return for_loop(op.b, x.shape[0], [initial, states], step)
