"""Cross-layer equalisation: narrow channels are widened to use more of their tensor's integers.

The filters that write a channel are multiplied by a gain and those that read it are divided by it.
No channel grows past its tensor's range, so a RELU6 clips none of the values that were seen.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import Array
from nnkiln.quantization.tuning import filters

# A channel has fewer values than its tensor, and so other inputs pass its extremes more often.
# It is left this much room, and more the fewer the samples were.
_HEADROOM, _HEADROOM_OF_ONE = 1.0, 6.0
_MOST_GAIN = 32.0

# Operators through which a positive gain for each channel passes, and how many operands carry it.
_PASSING = {
    **dict.fromkeys(("ADD", "SUB"), 2),
    **dict.fromkeys(("RELU", "RELU6", "PRELU", "LEAKY_RELU", "PAD", "RESHAPE", "SQUEEZE"), 1),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D", "MEAN"), 1),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), 1),
}
_PASSING_ACTIVATIONS = ("NONE", "RELU", "RELU6")


def channel_gains(
    graph: Graph, extents: Mapping[Value, Array], layers: Collection[Node], samples: int
) -> dict[Value, Array]:
    """A gain for each channel of the tensors that lie between these layers, and no others.

    `extents` has each channel's least and greatest value, as two rows.
    """
    gains: dict[Value, Array] = {}
    headroom = _HEADROOM + _HEADROOM_OF_ONE / samples**0.5
    consumers = graph.consumers()
    for group in _groups(graph, layers):
        if not all(tensor in extents for tensor in group):
            continue
        room = np.min([_room(extents[tensor]) for tensor in group], axis=0)
        room = np.where(np.isinf(room), 1, room / headroom).clip(1, _MOST_GAIN)
        readers = (node for tensor in group for node in consumers.get(tensor, ()))
        mixing = [node for node in readers if node in layers and not filters.is_depthwise(node)]
        gain = _balanced(room, mixing) if mixing else room
        if (gain > 1).any():
            gains.update(dict.fromkeys(group, gain.astype(np.float32)))
    return gains


def equalized(graph: Graph, gains: Mapping[Value, Array]) -> Graph:
    def scaled(node: Node) -> Node:
        if not filters.is_filter(node) or not (node.inputs[0] in gains or node.output in gains):
            return node
        weights, bias = filters.matrices(node), filters.biases(node)
        if (gain := gains.get(node.inputs[0])) is not None:
            by_group = gain.reshape(len(weights), 1, -1)
            weights = weights / np.tile(by_group, weights.shape[2] // by_group.shape[2])
        if (gain := gains.get(node.output)) is not None:
            gain = gain.reshape(bias.shape)
            weights, bias = weights * gain[..., None], bias * gain
        return filters.with_parameters(node, weights, bias)

    return replace(graph, nodes=tuple(map(scaled, graph.nodes)))


def _groups(graph: Graph, layers: Collection[Node]) -> list[list[Value]]:
    """Sets of tensors that can share gains, which only `layers` write from outside and read."""
    group_of: dict[Value, list[Value]] = {}
    fixed = {*graph.inputs, *graph.outputs}
    for node in graph.nodes:
        if node.attrs.get("fused_activation_function", "NONE") not in _PASSING_ACTIVATIONS:
            fixed.update(node.outputs)
        if node in layers:
            group_of[node.output] = [node.output]
        elif carried := _carried(node):
            parts = {id(part): part for part in (group_of.get(x, [x]) for x in carried)}
            merged = [*(tensor for part in parts.values() for tensor in part), node.output]
            group_of.update(dict.fromkeys(merged, merged))
            fixed.update(node.inputs[len(carried) :])
        else:
            fixed.update((*node.inputs, *node.outputs))
    groups = {id(group): group for group in group_of.values()}
    return [group for group in groups.values() if fixed.isdisjoint(group)]


def _carried(node: Node) -> tuple[Value, ...]:
    """The operands whose gains become the result's, if the node lets them through."""
    operands = node.inputs[: _PASSING.get(node.op, 0)]
    if any(x.data is not None or x.shape[-1:] != node.output.shape[-1:] for x in operands):
        return ()
    if operands and len(node.output.shape) - 1 in node.output.type.free_axes:
        return ()
    if node.op == "MEAN":
        axes, rank = node.inputs[1].data, len(operands[0].shape)
        if axes is None or not rank or (axes % rank == rank - 1).any():
            return ()
    return operands


def _room(extents: Array) -> Array:
    """By how much each channel can grow within the tensor's range."""
    reach = np.maximum(extents * [[-1], [1]], 0)
    widest = reach.max(axis=1, keepdims=True)
    room: Array = np.divide(widest, reach, out=np.full(reach.shape, np.inf), where=reach > 0)
    return np.asarray(room.min(axis=0))


def _balanced(room: Array, readers: list[Node]) -> Array:
    """Where filters mix channels, a gain costs their weights precision. Each side gives half."""
    shares = []
    for node in readers:
        weights = np.abs(filters.matrices(node)[0])
        weights = weights / np.maximum(weights.max(axis=1, keepdims=True), 1e-30)
        shares.append(weights.reshape(-1, len(room)).max(axis=0))
    share = np.maximum(np.max(shares, axis=0), 1e-6)
    return np.asarray((np.sqrt(room * share) / np.sqrt(share / room).max()).clip(1, room))
