"""Finds the factors that cross-layer equalisation has put on the channels of B's tensors.

A factor is harmless only if the layer that reads the tensor divides by it again. So it is taken
from the reader's weights, and a layer whose own weights are simply too large is not excused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnkiln.comparison.matching import Probe
from nnkiln.comparison.pairs import Pair, least_squares
from nnkiln.comparison.stages import COPIES, Network
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import Array

_PRODUCTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}
# A positive factor on each channel passes through these.
_CARRIERS = {
    *(COPIES - {"TRANSPOSE"}),
    *("RELU", "RELU6", "LEAKY_RELU", "PRELU", "ADD", "SUB", "PAD", "MEAN"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
# A quantiser's corrections move a bias by less than this share.
_NOISE = 0.1
# Factors that are closer together than this are left to count as error.
_LEAST_SPREAD = 1.03


def with_channel_factors(a: Probe, b: Probe, pairs: Sequence[Pair]) -> list[Pair]:
    by_tensor = {pair.b: pair for pair in pairs}
    groups = _groups(b.network)
    factors: dict[Value, Array] = {}
    for reader in reversed(b.network.layers):
        if reader.op not in _PRODUCTS or reader.inputs[0] in factors:
            continue
        group = groups.get(reader.inputs[0], [])
        counterpart = _counterpart(a.network, b.network, by_tensor, reader)
        seen = next((by_tensor[x] for x in group if x in by_tensor), None)
        if not (counterpart and seen and seen.b_coding.shape):
            continue
        after = factors.get(reader.output, np.ones(1))
        channels = seen.b_coding.shape[-1]
        found = _undone_by(a.network, b.network, counterpart, reader, channels, after)
        if found is not None and _explain(found, seen, a.values[seen.a], b.values[seen.b]):
            factors |= dict.fromkeys(group, found)
    return [
        replace(pair, factors=np.resize(factors[pair.b], pair.b_coding.shape[-1:]))
        if pair.b in factors
        else pair
        for pair in pairs
    ]


def _groups(network: Network) -> dict[Value, list[Value]]:
    """The tensors that must share their factors, where nothing but products feeds them."""
    groups = {x: [x] for x in network.stage_of}
    fixed = {*network.graph.inputs, *network.graph.outputs}
    for node in network.layers:
        if node.op in _CARRIERS:
            for x in network.operands(node):
                if groups[x] is not groups[node.output]:
                    joined = groups[node.output]
                    groups[x] += joined
                    groups |= dict.fromkeys(joined, groups[x])
        elif node.op not in _PRODUCTS:
            fixed.update(node.outputs)
    return {x: group for x, group in groups.items() if fixed.isdisjoint(group)}


def _counterpart(a: Network, b: Network, pairs: Mapping[Value, Pair], node: Node) -> Node | None:
    stage = b.stage_of[node.output]
    pair = next((pairs[y] for version in stage.versions for y in version if y in pairs), None)
    found = a.stage_of[pair.a].node if pair else None
    return found if found and found.op == node.op else None


def _undone_by(
    a: Network, b: Network, first: Node, second: Node, channels: int, after: Array
) -> Array | None:
    """The factors on its input that `second` divides by, given those `after` it on its result."""
    x, y = a.weights(first), b.weights(second)
    if x is None or y is None or x.shape != y.shape or x.shape[-1] % channels:
        return None
    is_depthwise = second.op == "DEPTHWISE_CONV_2D"
    if after.size not in (1, x.shape[-1 if is_depthwise else 0]):
        return None
    x = x * (after if is_depthwise else after.reshape(-1, *[1] * (x.ndim - 1)))
    # Rounding errors are on B's side, and do not bias a fit in this direction.
    inverse = least_squares(x.reshape(-1, channels), y.reshape(-1, channels), axis=0)
    if not np.all(np.isfinite(inverse)):
        return None
    found = 1 / np.where(inverse > 0, inverse, 1)
    if found.max() < _LEAST_SPREAD * found.min():
        return None
    # If the reader's bias is as much too large as its weights, that is the reader's fault.
    biases = a.weights(first, 2), b.weights(second, 2)
    if biases[0] is not None and biases[1] is not None and biases[0].shape == biases[1].shape:
        expected = biases[0] * after
        level = float(least_squares(expected, biases[1]))
        is_multiple = np.linalg.norm(biases[1] - level * expected) < _NOISE * np.linalg.norm(
            biases[1]
        )
        if is_multiple and level > 0 and abs(level - 1) > _NOISE:
            found = found * level
    return np.asarray(found)


def _explain(factors: Array, pair: Pair, stored_a: Array, stored_b: Array) -> bool:
    """Whether the tensor's values bear the factors out, but for one that is common to all."""
    x, y = np.nan_to_num(pair.real_a(stored_a)), np.nan_to_num(pair.real_b(stored_b))
    if x.shape[-1:] != factors.shape:
        return False
    plain, scaled = (
        np.linalg.norm(y - least_squares(guess, y) * guess) for guess in (x, x * factors)
    )
    return bool(scaled < plain)
