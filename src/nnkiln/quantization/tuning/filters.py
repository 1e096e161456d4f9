"""Convolutions and fully connected layers in one form: groups of matrices that multiply patches."""

from __future__ import annotations

import numpy as np

from nnkiln.ir.graph import ABSENT, Node, constant
from nnkiln.ir.types import FLOAT32, Array
from nnkiln.layers.common.windows import span

_DEPTHWISE, _DENSE = "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"


def is_filter(node: Node) -> bool:
    """Whether the node applies constant float weights to the last axis of a computed tensor."""
    if node.op not in ("CONV_2D", _DEPTHWISE, _DENSE):
        return False
    x, weights, *bias = (each for each in node.inputs if each is not ABSENT)
    return (
        x.data is None
        and all(each.data is not None and each.dtype == FLOAT32 for each in (weights, *bias))
        and weights.type.size > 0
        and (is_depthwise(node) or x.shape[-1:] == weights.shape[-1:])
    )


def is_depthwise(node: Node) -> bool:
    return node.op == _DEPTHWISE


def matrices(node: Node) -> Array:
    """The weights as [groups, outputs of a group, taps by channels of a group]."""
    x, weights = node.inputs[:2]
    assert weights.data is not None
    if is_depthwise(node):
        multiplier = weights.shape[-1] // x.shape[-1]
        return weights.data.reshape(-1, x.shape[-1], multiplier).transpose(1, 2, 0)
    return weights.data.reshape(1, weights.shape[0], -1)


def biases(node: Node) -> Array:
    """As [groups, outputs of a group]."""
    shape = matrices(node).shape[:2]
    bias = node.inputs[2] if len(node.inputs) > 2 else ABSENT
    if bias is ABSENT or bias.data is None:
        return np.zeros(shape, FLOAT32)
    return bias.data.reshape(shape)


def with_parameters(node: Node, weights: Array, bias: Array) -> Node:
    """The node with constants of its own, given as `matrices` and `biases` give them."""
    x, old, *old_bias = (each for each in node.inputs if each is not ABSENT)
    stored = weights.transpose(2, 0, 1) if is_depthwise(node) else weights
    bias_name = old_bias[0].name if old_bias else f"{node.output.name}/bias"
    return node.reading(
        (
            x,
            constant(stored.reshape(old.shape), FLOAT32, old.name),
            constant(bias.ravel(), FLOAT32, bias_name),
        )
    )


def patches(node: Node, x: Array, most: int, rng: np.random.Generator) -> Array:
    """What the weights multiply at up to `most` places, as [groups, places, depth]."""
    if node.op == _DENSE:
        rows = x.reshape(-1, x.shape[-1])
        return rows[None, _places(len(rows), most, rng)]
    options, taps = node.attrs, node.inputs[1].shape[1:3]
    spans = [
        span(options["padding"], size, n, options[f"stride_{a}"], options[f"dilation_{a}_factor"])
        for a, size, n in zip("hw", x.shape[1:3], taps, strict=True)
    ]
    grid = (len(x), spans[0].count, spans[1].count)
    image, *corner = np.unravel_index(_places(int(np.prod(grid)), most, rng), grid)
    down, across = (
        at[:, None] * axis.stride - axis.before + np.arange(axis.taps) * axis.dilation
        for at, axis in zip(corner, spans, strict=True)
    )
    down, across = down[:, :, None], across[:, None, :]
    inside_down, inside_across = down.clip(0, x.shape[1] - 1), across.clip(0, x.shape[2] - 1)
    cells: Array = x[image[:, None, None], inside_down, inside_across]
    cells[(down != inside_down) | (across != inside_across)] = 0
    cells = cells.reshape(len(image), taps[0] * taps[1], x.shape[-1])
    if is_depthwise(node):
        return np.ascontiguousarray(cells.transpose(2, 0, 1))
    return cells.reshape(1, len(image), -1)


def _places(count: int, most: int, rng: np.random.Generator) -> Array:
    return np.arange(count) if count <= most else rng.choice(count, most, replace=False)
