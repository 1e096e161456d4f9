"""Composites, and what needs no computing because an operand or the result is empty."""

from __future__ import annotations

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate_node
from nnkiln.core.ops import OPS
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.passes.flattening import inline
from nnkiln.passes.fusion import ANCHORS
from nnkiln.passes.rewriting import Rules

RULES = Rules()

_ANCHOR_OPS = [op for op, signature in OPS.items() if signature.kind in ANCHORS]


RULES.on("composite")(inline)


@RULES.on("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d")
def bias_known_only_at_run_time(b: Builder, node: Node) -> Value | None:
    x, weights, bias = node.inputs
    if bias.data is not None:
        return None
    return b.op("add", b.op(node.op, x, weights, constant([0], bias.dtype), **node.attrs), bias)


@RULES.on(*_ANCHOR_OPS, "argmax", "fft2d", "resize", "rfft2d")
def over_nothing(_: Builder, node: Node) -> tuple[Value, ...] | None:
    """With an empty operand, the result does not depend on the other one."""
    if all(x.type.size for x in (*node.inputs, *node.outputs)):
        return None
    arrays = [np.zeros(x.shape, x.dtype) if x.data is None else x.data for x in node.inputs]
    return tuple(map(constant, evaluate_node(node, arrays)))
