"""A transposed convolution with a constant bias as an ordinary one."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.sizes import ceil_div
from nnkiln.passes.expansions.movement import padded
from nnkiln.passes.rewriting import Rules

RULES = Rules()


@RULES.on("transpose_conv2d")
def phases_as_channels(b: Builder, node: Node) -> Value:
    """Rows and columns of the result that are a whole stride apart see the same taps.

    So each such phase is an ordinary convolution. They are computed as one, and then interleaved.
    """
    x, weights, bias = node.inputs
    filters, *kernel, depth = weights.shape
    strides, taps, cells, starts, pad, filling = [], [], [], [], [], {}
    for axis, size in enumerate(kernel):
        stride, margin = node.attrs["stride"][axis], node.attrs["out_pad"][2 * axis]
        length, inputs = node.output.shape[1 + axis], x.shape[1 + axis]
        stride = stride if inputs > 1 else min(stride, size)
        first, last = -margin // stride, (length - 1 - margin) // stride
        strides.append(stride)
        taps.append(ceil_div(size, stride))
        cells.append(last + 1 - first)
        starts.append(-margin % stride)
        pad += [taps[-1] - 1 - first, last + 1 - inputs]
        filling[1 + axis] = (0, -size % stride)
    weights = padded(b, weights, node.attrs["weight_zp"], filling)
    weights = b.reshape(weights, (filters, taps[0], strides[0], taps[1], strides[1], depth))
    weights = b.op("reverse", b.op("reverse", weights, axis=1), axis=3)
    weights = b.transpose(weights, (2, 4, 0, 1, 3, 5))
    weights = b.reshape(weights, (strides[0] * strides[1] * filters, *taps, depth))
    assert bias.data is not None
    bias = constant(np.resize(bias.data, weights.shape[0]))
    zero_points = {name: node.attrs[name] for name in ("input_zp", "weight_zp")}
    y = b.op("conv2d", x, weights, bias, pad=tuple(pad), **zero_points)
    y = b.transpose(b.reshape(y, (x.shape[0], *cells, *strides, filters)), (0, 1, 3, 2, 4, 5))
    y = b.reshape(y, (x.shape[0], cells[0] * strides[0], cells[1] * strides[1], filters))
    return b.op("slice", y, start=(0, *starts, 0), size=node.output.shape)
