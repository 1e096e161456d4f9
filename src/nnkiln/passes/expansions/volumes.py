"""A convolution in three dimensions as one in two."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Node, Value
from nnkiln.passes.expansions.movement import padded, taken
from nnkiln.passes.rewriting import Rules

RULES = Rules()


@RULES.on("conv3d")
def depth_as_channels(b: Builder, node: Node) -> Value:
    """The planes under each window are laid side by side in the channels of one image."""
    x, weights, bias = node.inputs
    images, planes, *plane = node.output.shape
    filters, depth, height, width, channels = weights.shape
    stacked = b.transpose(windows(b, node, x, 1), (0, 1, 3, 4, 2, 5))
    stacked = b.reshape(stacked, (images * planes, *x.shape[2:4], depth * channels))
    weights = b.transpose(weights, (0, 2, 3, 1, 4))
    weights = b.reshape(weights, (filters, height, width, depth * channels))
    window = {name: node.attrs[name][1:] for name in ("stride", "dilation")}
    zero_points = {name: node.attrs[name] for name in ("input_zp", "weight_zp")}
    y = b.op("conv2d", stacked, weights, bias, pad=node.attrs["pad"][2:], **window, **zero_points)
    return b.reshape(y, (images, planes, *plane))


def windows(b: Builder, node: Node, x: Value, axis: int) -> Value:
    """One spatial axis becomes two: the convolution's windows along it, and their taps."""
    stride, dilation = (node.attrs[name][axis - 1] for name in ("stride", "dilation"))
    corners = np.arange(node.output.shape[axis])[:, np.newaxis] * stride
    x = padded(b, x, node.attrs["input_zp"], {axis: node.attrs["pad"][2 * axis - 2 : 2 * axis]})
    return taken(b, x, axis, corners + np.arange(node.inputs[1].shape[axis]) * dilation)
