"""Drops the channels between integer convolutions that cannot affect a result. It is bit-exact.

Training leaves many such channels. One sweep forwards bounds each channel, and folds those that
are constant into the biases of their readers. One sweep backwards finds which are still read.
Neither gives the other more to find, so together they reach the fixed point.

Tensors that an op joins channel by channel form a bundle, and keep the same channels. One that is
kept only for another tensor's sake, or to round the count up, may hold anything.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnkiln.core.evaluate import evaluate_node
from nnkiln.core.ops import OPS, Kind
from nnkiln.errors import ExecutionError
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import BOOL, INT64, Array, TensorType, is_float
from nnkiln.passes.ranges import CHANNEL_SUMS, own_range


class _Axes(NamedTuple):
    """Of the weights: those that run over the channels of the result and of the input."""

    result: int
    input: int


_WEIGHT_AXES = {"conv2d": _Axes(0, 3), "depthwise_conv2d": _Axes(2, 2)}
# In their first operand.
_MONOTONIC = ("clamp", "rescale")


def _spares_last_axis(node: Node) -> bool:
    return bool(node.attrs["axis"] != len(node.output.shape) - 1)


# Given as many channels in as out: whether each comes from its namesake alone, and cannot fail.
_IS_CHANNELWISE: dict[str, Callable[[Node], bool]] = {
    **{op: lambda _: True for op in OPS if OPS[op].kind is Kind.ELEMENTWISE},
    **{op: _spares_last_axis for op in OPS if OPS[op].kind is Kind.REDUCTION},
    **dict.fromkeys(("avg_pool2d", "max_pool2d", "reshape"), lambda _: True),
    "depthwise_conv2d": lambda node: _has_integer_weights(node),
    "intdiv": lambda _: False,
    "pad": lambda node: node.inputs[1].data is not None,
    "rescale": lambda node: all(x.data is not None for x in node.inputs[1:]),
    "table": lambda node: node.inputs[1].data is not None,
    "transpose": lambda node: node.attrs["perms"][-1] == len(node.output.shape) - 1,
}


def drop_dead_channels(graph: Graph, multiple: int = 1) -> Graph:
    """What shrinks keeps a `multiple` of channels, and never none. Subgraphs stay as they are."""
    try:
        nodes = _with_constants_folded(graph.nodes)
    except ExecutionError:  # The model must fail when it runs, whichever channel is at fault.
        return graph
    needed = _needed_channels(nodes, graph.outputs)
    kept: dict[Value, Array] = {}
    for bundle in _free_bundles(nodes, graph):
        live = np.zeros(bundle[0].shape[-1], BOOL)
        for value in bundle:
            live |= needed.get(value, False)
        count = int(live.sum())
        spare = -count % multiple if count else multiple
        live[np.flatnonzero(~live)[:spare]] = True
        if not live.all():
            kept.update(dict.fromkeys(bundle, np.flatnonzero(live)))
    if not kept:
        return graph
    narrow = {value: _with_channels(value, len(channels)) for value, channels in kept.items()}
    return replace(graph, nodes=tuple(_narrowed(node, kept, narrow) for node in nodes))


def has_empty_filters(graph: Graph, multiple: int = 1) -> bool:
    """Whether a layer has enough to shrink by. It is quick, and misses channels that saturate."""
    results = {
        node.output for node in graph.nodes if _is_dense(node) and _is_sparse(node, multiple)
    }
    return bool(results) and not all(map(results.isdisjoint, _free_bundles(graph.nodes, graph)))


def _is_sparse(node: Node, multiple: int) -> bool:
    weights, zero = np.asarray(node.inputs[1].data), node.attrs["weight_zp"]
    suspects = weights[weights[:, 0, 0, 0] == zero]
    empty = int((suspects == zero).all(axis=(1, 2, 3)).sum())
    return len(weights) > multiple and empty >= (len(weights) % multiple or multiple)


def _has_integer_weights(node: Node) -> bool:
    _, weights, bias = node.inputs
    return weights.data is not None and bias.data is not None and not is_float(bias.dtype)


def _is_dense(node: Node) -> bool:
    """Whether it is a convolution that can do with any channels, on either side."""
    if node.op != "conv2d" or not _has_integer_weights(node):
        return False
    x, weights, _ = node.inputs
    return weights.shape[3] == x.shape[3] and weights.type.size > 0


def _joined(node: Node) -> list[Value]:
    """The operands that have the channels of the result, if the node keeps channels apart."""
    if node.op not in _IS_CHANNELWISE or not node.output.shape or not node.output.type.size:
        return []
    variables = [x for x in (*node.inputs, node.output) if x.data is None]
    if any(is_float(x.dtype) or not x.type.size for x in variables):
        return []
    joined = [x for x in _paired_operands(node) if x.shape[-1:] == node.output.shape[-1:]]
    return joined if joined and _IS_CHANNELWISE[node.op](node) else []


def _paired_operands(node: Node) -> Sequence[Value]:
    """Those whose elements go with the result's, as a table's entries and weights do not."""
    is_broadcast = OPS[node.op].kind is Kind.ELEMENTWISE and node.op != "table"
    return node.inputs if is_broadcast else node.inputs[:1]


def _is_weighted(node: Node) -> bool:
    return _is_dense(node) or (node.op in _WEIGHT_AXES and bool(_joined(node)))


def _along(vector: Array, axis: int) -> Array:
    """Shaped to meet that axis of the weights."""
    return vector.reshape(-1, *[1] * (3 - axis))


def _with_channels(value: Value, count: int) -> Value:
    return Value(TensorType(value.dtype, (*value.shape[:-1], count)), value.name)


# Forwards. Bounds are two rows: the least and the greatest value of each channel.


def _with_constants_folded(nodes: Sequence[Node]) -> list[Node]:
    known: dict[Value, Array] = {}
    folded = []
    for node in nodes:
        if _is_weighted(node):
            seen = _bounds_with_padding(node, _bounds(node.inputs[0], known))
            known[node.output] = _bounds_of_sums(node, seen)
            folded.append(_without_constant_inputs(node, seen))
            continue
        if _joined(node):
            is_elementwise = OPS[node.op].kind is Kind.ELEMENTWISE
            find = _bounds_of_elements if is_elementwise else _bounds_of_planes
            known[node.output] = find(node, known)
        folded.append(node)
    return folded


def _bounds(value: Value, known: Mapping[Value, Array]) -> Array:
    if value in known:
        return known[value]
    channels = value.shape[-1] if value.shape else 1
    if value.data is None:
        return np.array(own_range(value), value.dtype)[:, None].repeat(channels, axis=1)
    rows = value.data.reshape(-1, channels)
    return np.stack([rows.min(axis=0), rows.max(axis=0)])


def _bounds_with_padding(node: Node, bounds: Array) -> Array:
    """Of what the weights meet, which is less the zero point."""
    low, high = bounds.astype(INT64) - node.attrs["input_zp"]
    is_padded = any(node.attrs["pad"])
    return np.stack([np.minimum(low, 0), np.maximum(high, 0)] if is_padded else [low, high])


def _centred_weights(node: Node) -> Array:
    return np.asarray(np.asarray(node.inputs[1].data, INT64) - node.attrs["weight_zp"])


def _sums(node: Node, products: Array) -> Array:
    return np.asarray(products.sum(CHANNEL_SUMS[node.op])).reshape(-1)


def _biased(node: Node, sums: Array) -> Array:
    return np.asarray(sums + node.inputs[2].data).astype(node.output.dtype)


def _bounds_of_sums(node: Node, seen: Array) -> Array:
    weights = _centred_weights(node)
    ends = [weights * _along(end, _WEIGHT_AXES[node.op].input) for end in seen]
    least, most = _sums(node, np.minimum(*ends)), _sums(node, np.maximum(*ends))
    bounds = _biased(node, np.stack([least, most]))
    never_wraps = (bounds[0] <= bounds[1]) & (bounds[1].astype(INT64) - bounds[0] == most - least)
    return np.where(never_wraps, bounds, _bounds(node.output, {}))


def _without_constant_inputs(node: Node, seen: Array) -> Node:
    low, high = (_along(end, _WEIGHT_AXES[node.op].input) for end in seen)
    is_constant = low == high
    if not is_constant.any():
        return node
    x, weights, _ = node.inputs
    bias = _biased(node, _sums(node, _centred_weights(node) * (low * is_constant)))
    rest = np.where(is_constant, node.attrs["weight_zp"], np.asarray(weights.data))
    return node.reading((x, constant(rest, weights.dtype), constant(bias)))


def _bounds_of_elements(node: Node, known: Mapping[Value, Array]) -> Array:
    operands = [_bounds(x, known) for x in _paired_operands(node)]
    tables = [np.asarray(x.data) for x in node.inputs[len(operands) :]]
    rows = Value(TensorType(node.output.dtype, (2, node.output.shape[-1])))
    (ends,) = evaluate_node(replace(node, outputs=(rows,)), operands + tables)
    holds = np.ones(rows.shape[1], BOOL)
    for low, high in operands[1:] if node.op in _MONOTONIC else operands:
        holds &= low == high
    return np.where(holds, np.sort(ends, axis=0), _bounds(node.output, {}))


def _bounds_of_planes(node: Node, known: Mapping[Value, Array]) -> Array:
    """Runs a pool, a reduction or a movement on the channels that are constant."""
    x, y = node.inputs[0], node.output
    (low, high), bounds = _bounds(x, known), _bounds(y, {})
    channels = np.flatnonzero(low == high)
    if len(channels):
        narrow = {each: _with_channels(each, len(channels)) for each in (x, y)}
        planes = np.broadcast_to(low[channels], narrow[x].shape)
        others = [np.asarray(each.data) for each in node.inputs[1:]]
        (result,) = evaluate_node(_narrowed(node, {y: channels}, narrow), [planes, *others])
        bounds[:, channels] = _bounds(constant(result), {})
    return bounds


# Backwards


def _needed_channels(nodes: Sequence[Node], outputs: Sequence[Value]) -> dict[Value, Array]:
    """A mask for each tensor that is read. A single True stands for all of its channels."""
    every, none = np.ones(1, BOOL), np.zeros(1, BOOL)
    needed = dict.fromkeys(outputs, every)
    for node in reversed(nodes):
        reads = dict.fromkeys(node.inputs, every)
        if _is_weighted(node):
            axes = _WEIGHT_AXES[node.op]
            counts = np.asarray(node.inputs[1].data) != node.attrs["weight_zp"]
            counts &= _along(needed.get(node.output, none), axes.result)
            reads[node.inputs[0]] = counts.any(tuple({0, 1, 2, 3} - {axes.input}))
        else:
            reads.update({x: needed.get(node.output, none) for x in _joined(node)})
        needed.update({x: needed.get(x, none) | mask for x, mask in reads.items()})
    return needed


def _free_bundles(nodes: Sequence[Node], graph: Graph) -> list[list[Value]]:
    """Those that dense convolutions alone lead into and out of."""
    fixed = {*graph.inputs, *graph.outputs}
    neighbours: dict[Value, list[Value]] = {}
    for node in nodes:
        if _is_dense(node):
            neighbours[node.output] = []
        elif joined := [x for x in _joined(node) if x.data is None]:
            neighbours[node.output] = joined
            for x in joined:
                neighbours.setdefault(x, []).append(node.output)
        else:
            fixed.update(node.inputs, node.outputs)
    bundles = []
    while neighbours:
        first, pending = neighbours.popitem()
        bundle = [first]
        while pending:
            if (value := pending.pop()) in neighbours:
                bundle.append(value)
                pending += neighbours.pop(value)
        bundles.append(bundle)
    return [bundle for bundle in bundles if fixed.isdisjoint(bundle)]


def _narrowed(node: Node, kept: Mapping[Value, Array], narrow: Mapping[Value, Value]) -> Node:
    if not any(value in kept for value in (*node.inputs, *node.outputs)):
        return node
    inputs = [narrow.get(x, x) for x in node.inputs]
    channels = kept.get(node.output)
    if node.op in _WEIGHT_AXES:
        axes = _WEIGHT_AXES[node.op]
        for axis, taken in {axes.input: kept.get(node.inputs[0]), axes.result: channels}.items():
            inputs[1] = _taken(inputs[1], taken, axis)
        inputs[2] = _taken(inputs[2], channels, -1)
    else:
        paired = len(_paired_operands(node))
        inputs[:paired] = [_taken(x, channels, -1) for x in inputs[:paired]]
    result = narrow.get(node.output, node.output)
    attrs = {**node.attrs, "shape": result.shape} if node.op == "reshape" else node.attrs
    return Node(node.op, tuple(inputs), (result,), attrs, node.origin)


def _taken(value: Value, channels: Array | None, axis: int) -> Value:
    """Those channels of a constant, unless it is broadcast along them."""
    if channels is None or value.data is None or not value.shape or value.shape[axis] == 1:
        return value
    return constant(value.data.take(channels, axis))
