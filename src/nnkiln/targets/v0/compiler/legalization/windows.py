"""What sliding windows see, as copies of boxes."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.sizes import resized
from nnkiln.passes.expansions.movement import padded

MOST_TAPS = 1 << 14


def has_too_many_taps(node: Node) -> bool:
    """Each tap takes instructions of its own. Some ops treat one axis after another."""
    match node.op:
        case "conv2d" | "conv3d":
            count = sum(node.inputs[1].shape[1:-1])
        case "depthwise_conv2d":
            count = math.prod(node.inputs[1].shape[:2])
        case "max_pool2d":
            count = sum(node.attrs["kernel"])
        case "avg_pool2d":
            kernel = node.attrs["kernel"]
            is_one_sum = kernel == node.inputs[0].shape[1:3] and not any(node.attrs["pad"])
            count = 1 if is_one_sum else math.prod(kernel)
        case _:
            count = 0
    return count > MOST_TAPS


def bordered(b: Builder, node: Node, x: Value, fill: float) -> Value:
    """With the node's padding, and more to make each axis a whole number of strides."""
    amounts = {}
    for axis, stride in enumerate(node.attrs["stride"], 1):
        before, after = node.attrs["pad"][2 * axis - 2 : 2 * axis]
        excess = -(before + x.shape[axis] + after) % stride if node.output.shape[axis] > 1 else 0
        amounts[axis] = (before, after + excess)
    return padded(b, x, fill, amounts)


def tap(b: Builder, node: Node, x: Value, axis: int, position: int) -> Value:
    """The cells of a `bordered` tensor that the windows have at this position along an axis."""
    first = position * node.attrs.get("dilation", (1, 1))[axis - 1]
    stride, count = node.attrs["stride"][axis - 1], node.output.shape[axis]
    if stride == 1 or count == 1:
        return sliced(b, x, axis, first, count)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    phases = b.reshape(x, (outer, x.shape[axis] // stride, stride, inner))
    cells = b.op(
        "slice", phases, start=(0, *divmod(first, stride), 0), size=(outer, count, 1, inner)
    )
    return b.reshape(cells, resized(x.shape, axis, count))


def patches(b: Builder, node: Node) -> Value:
    """Each window of a convolution as the row of a matrix, in the order of its weights."""
    x, weights, _ = node.inputs
    x, last = bordered(b, node, x, node.attrs["input_zp"]), len(x.shape) - 1
    for axis in range(last - 1, 0, -1):
        taps = [tap(b, node, x, axis, position) for position in range(weights.shape[axis])]
        x = b.op("concat", *taps, axis=last)
    return b.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
