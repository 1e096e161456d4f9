"""Reorders the channels between convolutions, so that neighbouring weights do not add up to much.

A dot product that sums pairs in 16 bits then has little excess to compute again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import FLOAT32, INT8, INT32, Array
from nnkiln.targets.native.problems import choose_dot
from nnkiln.targets.native.processors import Processor

# By op: the position of each constant operand that has channels, and their axis.
_CHANNEL_AXES: dict[str, dict[int, int]] = {
    "clamp": {},
    "conv2d": {1: 0, 2: 0},
    "depthwise_conv2d": {1: 2, 2: 0},
    "max_pool2d": {},
    "rescale": {1: -1, 2: -1},
    "table": {},
}
# Partners are sought within blocks of about so many channels. Fewer offer too little choice.
_BLOCK = 192
_FEWEST_CHANNELS = 64
# Of the soft maximum. Its terms stay within float32.
_SHARPNESS = 0.25


def pair_channels(graph: Graph, cpu: Processor) -> Graph:
    if not any(dot.widening for dot in cpu.dots):
        return graph
    consumers = graph.consumers()
    private = {
        node.output: node
        for node in graph.nodes
        if node.op in _CHANNEL_AXES
        and len(consumers.get(node.output, ())) == 1
        and node.output not in graph.outputs
    }
    operands: dict[Node, list[Value]] = {}
    for node in filter(_is_pointwise_on_bytes, graph.nodes):
        makers = _makers(node.inputs[0], private)
        if not makers or choose_dot(cpu, node).widening:
            continue
        weights = np.asarray(node.inputs[1].data)
        order = _order(weights.reshape(len(weights), -1))
        if not choose_dot(cpu, _reading(node, constant(weights[..., order]))).widening:
            continue
        for each, axes in [(node, {1: 3}), *((maker, _CHANNEL_AXES[maker.op]) for maker in makers)]:
            inputs = operands.setdefault(each, list(each.inputs))
            for position, axis in axes.items():
                if inputs[position].shape and inputs[position].shape[axis] > 1:
                    data = np.asarray(inputs[position].data)
                    inputs[position] = constant(data.take(order, axis))
    nodes = (replace(n, inputs=tuple(operands[n])) if n in operands else n for n in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _reading(node: Node, weights: Value) -> Node:
    return replace(node, inputs=(node.inputs[0], weights, node.inputs[2]))


def _is_pointwise_on_bytes(node: Node) -> bool:
    if node.op != "conv2d" or node.output.dtype != INT32 or node.attrs["weight_zp"]:
        return False
    x, weights, _ = node.inputs
    is_pointwise = weights.shape[1:] == (1, 1, x.shape[3]) and x.shape[3] >= _FEWEST_CHANNELS
    return is_pointwise and x.dtype.itemsize == 1 and weights.dtype == INT8


def _makers(x: Value, private: Mapping[Value, Node]) -> Sequence[Node]:
    """The nodes back to the convolution that decides the order of the channels, if none minds."""
    makers = []
    while (node := private.get(x)) and all(each.data is not None for each in node.inputs[1:]):
        makers.append(node)
        if node.op == "conv2d":
            return makers if node.inputs[1].shape[3] == node.inputs[0].shape[3] else ()
        if node.inputs[0].shape[-1:] != x.shape[-1:]:
            break
        x = node.inputs[0]
    return ()


def _order(weights: Array) -> Array:
    """For the columns of [output, input]."""
    inputs = weights.shape[1]
    pairs = np.arange(inputs - inputs % 2).reshape(-1, 2)
    blocks = [block.reshape(-1) for block in np.array_split(pairs, ceil_div(inputs, _BLOCK))]
    paired = [block[_paired(weights[:, block])] for block in blocks]
    return np.concatenate([*paired, np.arange(pairs.size, inputs)])


def _paired(weights: Array) -> list[int]:
    """The columns that clash most choose their partners first.

    One product gives a soft maximum of |a + b| for all pairs of columns a and b.
    """
    rising = np.exp(weights.astype(FLOAT32) * _SHARPNESS)
    powers = np.concatenate([rising, 1 / rising])
    clashes = powers.T @ powers
    hardest_first = np.argsort(-np.log(clashes).sum(axis=1), kind="stable")
    taken = np.zeros(len(clashes), FLOAT32)
    order: list[int] = []
    for column in hardest_first.tolist():
        if not taken[column]:
            taken[column] = np.inf
            partner = int((clashes[column] + taken).argmin())
            taken[partner] = np.inf
            order += [column, partner]
    return order
