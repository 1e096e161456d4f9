"""Finds the factors that cross-layer equalisation has put on the channels of B's tensors.

They are taken from the weights of the layer that writes a tensor. They are harmless only if the
layer that reads it divides by them again, so a layer whose weights are simply wrong is not excused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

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
# Rounding and a quantiser's corrections move weights and biases by less than this share.
_NOISE = 0.1
# Factors that are closer together than this are left to count as error.
_LEAST_SPREAD = 1.03
_NONE = np.ones(1)


@dataclass(frozen=True, slots=True)
class _Filters:
    """The real weights of one product in both models, with the output channel first."""

    a: Array
    b: Array
    biases: tuple[Array, Array]
    is_depthwise: bool

    def rows(self, before: Array) -> tuple[Array, Array]:
        """A's are divided by the factors on the input, as B's should be."""
        count = len(self.a)
        if self.is_depthwise:
            divided = self.a / np.repeat(before, count // before.size)[:, None]
        else:
            divided = self.a / np.resize(before, self.a.shape[-1])
        return divided.reshape(count, -1), self.b.reshape(count, -1)

    def takes(self, before: Array) -> bool:
        return not self.a.shape[0 if self.is_depthwise else -1] % before.size

    def factors(self, before: Array) -> Array:
        """On the result. Where a filter was rounded to nothing, the bias tells."""
        by_weights, by_biases = self._estimates(before)
        return np.where(by_weights > 0, by_weights, np.where(by_biases > 0, by_biases, 1.0))

    def level(self, before: Array) -> float:
        """What `before` must be multiplied by, for the weights to grow as the biases have."""
        by_weights, by_biases = self._estimates(before)
        both = (by_weights > 0) & (by_biases > 0)
        level = float(np.median(by_biases[both] / by_weights[both])) if both.any() else 1.0
        return level if abs(level - 1) > _NOISE else 1.0

    def misfit(self, before: Array) -> float:
        """How far B's filters are from being multiples of A's."""
        x, y = map(np.column_stack, zip(self.rows(before), self.biases, strict=True))
        return float(_misfits(x, y).mean())

    def _estimates(self, before: Array) -> tuple[Array, Array]:
        """Of each channel's factor, from its weights and from its bias; 0 where they give none."""
        x, y = self.rows(before)
        is_multiple = y.any(axis=1) & (_misfits(x, y) < _NOISE)
        first, second = self.biases
        by_biases = np.divide(second, first, out=np.zeros(len(x)), where=first != 0)
        return np.where(is_multiple, least_squares(x, y, axis=1), 0), by_biases


def with_channel_factors(a: Network, b: Network, pairs: Sequence[Pair]) -> list[Pair]:
    by_tensor = {pair.b: pair for pair in pairs}
    groups, products = _groups(b), [node for node in b.layers if node.op in _PRODUCTS]
    factors: dict[Value, Array] = {}
    for writer in products:
        if writer.output in factors or not (group := groups.get(writer.output)):
            continue
        before = factors.get(writer.inputs[0], _NONE)
        writing = _filters(a, b, by_tensor, writer)
        if not (writing and writing.takes(before)):
            continue
        found = writing.factors(before)
        if found.max() < _LEAST_SPREAD * found.min():
            continue
        readers = (_filters(a, b, by_tensor, n) for n in products if n.inputs[0] in group)
        if reading := next((each for each in readers if each and each.takes(found)), None):
            found = found * reading.level(found)
            if reading.misfit(found) <= reading.misfit(_NONE) + 1e-6:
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


def _filters(a: Network, b: Network, pairs: Mapping[Value, Pair], node: Node) -> _Filters | None:
    stage = b.stage_of[node.output]
    pair = next((pairs[y] for version in stage.versions for y in version if y in pairs), None)
    other = a.stage_of[pair.a].node if pair else None
    x, y = a.weights(other), b.weights(node)
    if not other or other.op != node.op or x is None or y is None or x.shape != y.shape:
        return None
    if is_depthwise := node.op == "DEPTHWISE_CONV_2D":
        x, y = (each.reshape(-1, each.shape[-1]).T for each in (x, y))
    first, second = a.weights(other, 2), b.weights(node, 2)
    if first is None or second is None or not first.shape == second.shape == (len(x),):
        first = second = np.zeros(len(x))
    if not all(np.isfinite(each).all() for each in (x, y, first, second)):
        return None
    return _Filters(x, y, (first, second), is_depthwise)


def _misfits(x: Array, y: Array) -> Array:
    """For each row, the share of `y` that no multiple of `x` gives."""
    rest = np.linalg.norm(y - least_squares(x, y, axis=1)[:, None] * x, axis=1)
    return np.asarray(rest / np.maximum(np.linalg.norm(y, axis=1), np.finfo(np.float64).tiny))
