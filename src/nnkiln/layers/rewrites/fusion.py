"""Rules that fold a node into its neighbour. Each removes one node."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from nnkiln.ir.graph import ABSENT, Node, Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, Array, is_float
from nnkiln.layers.common.windows import span
from nnkiln.layers.rewrites.editing import Editor

_ACTIVATION = "fused_activation_function"
# The position of the bias among the operands, and the filter's axis of output channels.
_PRODUCTS = {
    "CONV_2D": (2, 0),
    "DEPTHWISE_CONV_2D": (2, 3),
    "FULLY_CONNECTED": (2, 0),
    "TRANSPOSE_CONV": (3, 0),
}
ACTIVATED = (*_PRODUCTS, "ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D")


def fuse_activation(edit: Editor, node: Node) -> Value | None:
    """A clamp that does not requantise is the fused activation of the op before it. Exact."""
    (x,) = node.inputs
    before = edit.sole_producer(x, *ACTIVATED)
    if not before or before.attrs.get(_ACTIVATION) != "NONE":
        return None
    if x.type.quantization != node.output.type.quantization:
        return None
    if x.dtype != FLOAT32 and not (x.type.quantization and x.dtype.itemsize <= 2):
        return None
    fused = replace(before, attrs={**before.attrs, _ACTIVATION: node.op})
    return edit.add(fused, [node.output.type])[0]


def fold_into_weights(edit: Editor, node: Node) -> Value | None:
    """(W x + b) * scale + shift = (scale W) x + (b * scale + shift), for each channel.

    Only float32 is folded, and it rounds differently.
    """
    is_first = node.inputs[1].data is not None
    x, other = node.inputs if is_first else reversed(node.inputs)
    product = edit.sole_producer(x, *_PRODUCTS)
    if not product or _is_activated(product) or x.dtype != FLOAT32:
        return None
    bias_position, channel_axis = _PRODUCTS[product.op]
    operands = [*product.inputs, ABSENT][: bias_position + 1]
    weights, bias = operands[1], operands[bias_position]
    channels = weights.shape[channel_axis]
    affine = _as_affine(node.op, other, is_first, len(x.shape), channels)
    if affine is None or bias.data is None or weights.dtype != FLOAT32:
        return None
    scale, shift = affine
    if np.any(scale != 1):
        is_plain = product.attrs.get("weights_format", "DEFAULT") == "DEFAULT"
        if weights.data is None or not is_plain or not edit.is_used_once(weights):
            return None
        along_channels = [-1 if axis == channel_axis else 1 for axis in range(len(weights.shape))]
        operands[1] = _float32(weights.data * scale.reshape(along_channels), weights.name)
    old_bias = np.zeros(channels) if bias is ABSENT else bias.data.ravel()
    operands[bias_position] = _float32(
        old_bias * scale + shift, "" if bias is ABSENT else bias.name
    )
    changed = (operands[1].data, operands[bias_position].data)
    if not all(data is None or np.isfinite(data).all() for data in changed):
        return None
    attrs = {**product.attrs, _ACTIVATION: node.attrs.get(_ACTIVATION, "NONE")}
    if attrs[_ACTIVATION] in ("TANH", "SIGN_BIT"):  # Some ops ignore these, and others refuse them.
        return None
    return edit.add(replace(product, inputs=tuple(operands), attrs=attrs), [node.output.type])[0]


def fold_padding(edit: Editor, node: Node) -> Value | None:
    """A VALID window over neutral padding is a SAME one, if it starts and ends alike. Exact."""
    pad = edit.producer(node.inputs[0], "PAD", "PADV2")
    if not pad or node.attrs.get("padding") != "VALID" or not _is_neutral(pad, node):
        return None
    x, amounts = pad.inputs[:2]
    if amounts.data is None or amounts.shape != (4, 2) or amounts.data[[0, 3]].any():
        return None
    for axis, letter, word in ((1, "h", "height"), (2, "w", "width")):
        size, stride = x.shape[axis], node.attrs[f"stride_{letter}"]
        taps = node.attrs.get(f"filter_{word}") or node.inputs[1].shape[axis]
        if not size or (stride > 1 and axis in x.type.free_axes):
            return None
        same = span("SAME", size, taps, stride, node.attrs.get(f"dilation_{letter}_factor", 1))
        if (same.before, math.ceil(size / stride)) != (
            amounts.data[axis, 0],
            node.output.shape[axis],
        ):
            return None
    folded = replace(node, inputs=(x, *node.inputs[1:]), attrs={**node.attrs, "padding": "SAME"})
    return edit.add(folded, [node.output.type])[0]


def _is_activated(node: Node) -> bool:
    return bool(node.attrs.get(_ACTIVATION, "NONE") != "NONE")


def _as_affine(
    op: str, other: Value, is_first: bool, rank: int, channels: int
) -> tuple[Array, Array] | None:
    """The scale and the shift that `op` applies to each channel of its first or second operand."""
    if other.data is None or len(other.shape) > rank or (op == "DIV" and not is_first):
        return None
    if other.type.size not in (1, channels) or math.prod(other.shape[:-1]) != 1:
        return None
    values = np.broadcast_to(other.data.astype(FLOAT64).ravel(), channels)
    ones, zeros = np.ones(channels), np.zeros(channels)
    if not np.isfinite(values).all() or (op == "DIV" and not values.all()):
        return None
    if op in ("MUL", "DIV"):
        return values if op == "MUL" else 1 / values, zeros
    if op == "SUB":
        return (ones, -values) if is_first else (-ones, values)
    return ones, values


def _float32(data: Array, name: str) -> Value:
    with np.errstate(over="ignore"):
        return constant(data.astype(FLOAT32), name=name)


def _is_neutral(pad: Node, window: Node) -> bool:
    """Whether the padding holds what the window takes to lie outside the image."""
    x, _, fill = (*pad.inputs, ABSENT)[:3]
    if x.type.quantization != pad.output.type.quantization or fill.data is None:
        return False
    if window.op == "MAX_POOL_2D":
        lowest = np.finfo(x.dtype).min if is_float(x.dtype) else np.iinfo(x.dtype).min
        return fill is not ABSENT and bool((fill.data <= lowest).all())
    if x.dtype == FLOAT32 and window.inputs[1].dtype != FLOAT32:
        return False  # A hybrid kernel would quantise the padding with the image.
    zero = x.type.quantization.zero_points[0] if x.type.quantization else 0
    return bool((fill.data == zero).all())
