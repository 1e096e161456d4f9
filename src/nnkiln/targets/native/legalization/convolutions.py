"""Every convolution as a conv2d or depthwise_conv2d with constant weights, or else as a matmul."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import INT32, INT64, Array, is_float, limits
from nnkiln.passes.expansions.volumes import depth_as_channels, windows
from nnkiln.passes.ranges import CHANNEL_SUMS
from nnkiln.passes.rewriting import Rules

RULES = Rules()

# Sums over fewer channels than this would spend their time in being widened and added up.
_FEWEST_CHANNELS_OF_A_PART = 8


RULES.on("conv3d")(depth_as_channels)


@RULES.on("depthwise_conv2d")
def channels_as_groups(b: Builder, node: Node) -> Value | None:
    """On one channel this is an ordinary convolution. Computed weights have no other way."""
    x, weights, bias = node.inputs
    height, width, channels, multiplier = weights.shape
    if weights.data is not None and (channels > 1 or multiplier == 1):
        return None
    weights = b.reshape(weights, (height, width, channels * multiplier, 1))
    return b.op("conv2d", x, b.transpose(weights, (2, 0, 1, 3)), bias, **node.attrs)


@RULES.on("depthwise_conv2d")
def channel_multiplier(b: Builder, node: Node) -> Value | None:
    """Each channel is repeated."""
    x, weights, bias = node.inputs
    height, width, channels, multiplier = weights.shape
    if multiplier == 1:
        return None
    repeated = b.op("tile", b.reshape(x, (*x.shape, 1)), multiples=(1, 1, 1, 1, multiplier))
    x = b.reshape(repeated, (*x.shape[:3], channels * multiplier))
    weights = b.reshape(weights, (height, width, channels * multiplier, 1))
    return b.op(node.op, x, weights, bias, **node.attrs)


@RULES.on("conv2d")
def weights_known_only_at_run_time(b: Builder, node: Node) -> Value | None:
    """Each window is copied out as a row of a matrix, and each group is one of a batch."""
    x, weights, bias = node.inputs
    if weights.data is not None:
        return None
    filters, height, width, depth = weights.shape
    groups, pixels, terms = x.shape[3] // depth, node.output.shape[:3], height * width * depth
    rows = windows(b, node, windows(b, node, x, 2), 1)
    rows = b.reshape(rows, (*pixels[:2], height, pixels[2], width, groups, depth))
    rows = b.transpose(rows, (5, 0, 1, 3, 2, 4, 6))
    rows = b.reshape(rows, (groups, node.output.type.size // filters, terms))
    columns = b.transpose(b.reshape(weights, (groups, filters // groups, terms)), (0, 2, 1))
    zero_points = {"a_zp": node.attrs["input_zp"], "b_zp": node.attrs["weight_zp"]}
    y = b.op("matmul", rows, columns, dtype=bias.dtype, **zero_points)
    return _biased(b, b.reshape(b.transpose(y, (1, 0, 2)), node.output.shape), bias)


@RULES.on("conv2d", "depthwise_conv2d")
def sums_that_fit_32_bits(b: Builder, node: Node) -> Value | None:
    """Only those have dot products. A sum that may not fit is split in two, by input channel."""
    x, weights, bias = node.inputs
    if bias.dtype != INT64 or weights.data is None:
        return None
    sizes = np.abs(weights.data.astype(INT32) - node.attrs["weight_zp"])
    reach = max(abs(end - node.attrs["input_zp"]) for end in limits(x.dtype))
    most_weight = limits(INT32)[1] // reach
    if sizes.sum(CHANNEL_SUMS[node.op], dtype=INT64).max() <= most_weight:
        sums = b.op(node.op, x, weights, constant([0], INT32), **node.attrs)
        return _biased(b, b.cast(sums, INT64), bias)
    channels, half = x.shape[3], x.shape[3] // 4 * 2  # even, for dot products of pairs
    if node.op != "conv2d" or weights.shape[3] != channels or half < _FEWEST_CHANNELS_OF_A_PART:
        return None
    if sizes.sum((1, 2), dtype=INT64).mean() * _FEWEST_CHANNELS_OF_A_PART > most_weight:
        return None
    parts = [
        b.op(node.op, *(sliced(b, each, 3, *span) for each in (x, weights)), start, **node.attrs)
        for span, start in (((0, half), bias), ((half, channels - half), constant([0], INT64)))
    ]
    return b.op("add", *parts)


@RULES.on("conv2d")
def channels_that_are_the_same_everywhere(b: Builder, node: Node) -> Value | None:
    """Where one pixel is spread out and joined to an image, its share is computed only once."""
    x, weights, bias = node.inputs
    joined = b.producer(x)
    if not joined or joined.op != "concat" or joined.attrs["axis"] != 3 or weights.data is None:
        return None
    if weights.shape[1:] != (1, 1, x.shape[3]) or any(node.attrs["pad"]) or not is_float(x.dtype):
        return None
    pixels = [_spread_pixel(b, part) for part in joined.inputs]
    if all(pixels) or not any(pixels):
        return None
    is_spread = np.repeat(list(map(bool, pixels)), [part.shape[3] for part in joined.inputs])
    varying = [part for part, pixel in zip(joined.inputs, pixels, strict=True) if not pixel]

    def share(parts: Sequence[Value], channels: Array, start: Value) -> Value:
        assert weights.data is not None
        whole = b.op("concat", *parts, axis=3) if len(parts) > 1 else parts[0]
        return b.op("conv2d", whole, constant(weights.data[..., channels]), start, **node.attrs)

    once = share([pixel for pixel in pixels if pixel], is_spread, bias)
    return b.op("add", share(varying, ~is_spread, constant([0], bias.dtype)), once)


@RULES.on("clamp")
def clamp_before_interleaving(b: Builder, node: Node) -> Value | None:
    """A convolution can clamp its own sums, though its channels then become pixels."""
    moves, source = [], b.producer(node.inputs[0])
    while source and source.op in ("reshape", "transpose", "slice"):
        moves.append(source)
        source = b.producer(source.inputs[0])
    if not source or source.op != "conv2d" or all(move.op != "transpose" for move in moves):
        return None
    y = b.op("clamp", source.output, **node.attrs)
    for move in reversed(moves):
        y = b.op(move.op, y, **move.attrs)
    return y


def _spread_pixel(b: Builder, x: Value) -> Value | None:
    tile = b.producer(x)
    if tile and tile.op == "tile" and tile.inputs[0].shape == (x.shape[0], 1, 1, x.shape[3]):
        return tile.inputs[0]
    return None


def _biased(b: Builder, sums: Value, bias: Value) -> Value:
    return b.op("add", sums, bias) if np.any(bias.data) else sums
