"""Finds the tensor of A that each tensor of B stands for.

Structure pairs the stages: their kinds, sizes, feeders and weights. The values of one sample then
settle which tensors of two stages are the same, and in what layout. Names only break ties.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnkiln.comparison.pairs import Pair, distance, is_quantised, possible_pairs
from nnkiln.comparison.stages import Network, Stage
from nnkiln.ir.graph import Value
from nnkiln.ir.types import Array

# Unrelated tensors after a ReLU are about 0.8 apart, and int8 ones mostly within 0.1 of the float.
_NEAR = 0.3
# Quantising turns some weights to zero, but changes no sign. Unrelated weights agree in half.
_SAME_SIGNS = 0.9
# A match that needs factors loses to one that does not.
_COST_OF_FITTING = 0.05


@dataclass(frozen=True, slots=True, eq=False)
class Probe:
    """A network, and the values of its tensors for one sample."""

    network: Network
    values: Mapping[Value, Array]

    def tensors(self, stage: Stage) -> list[Value]:
        return [x for version in stage.versions for x in version if x in self.values]


def match(a: Probe, b: Probe, inputs: Sequence[Pair], outputs: Sequence[Pair]) -> list[Pair]:
    """The pairs, in the order in which B computes them. Those of the interface are given."""
    partners = {b.network.stage_of[pair.b]: a.network.stage_of[pair.a] for pair in inputs}
    free: dict[tuple[str, int], list[Stage]] = {}
    for stage in a.network.stages:
        if stage.node:
            free.setdefault(stage.kind, []).append(stage)
    # For each stage of B, the nearest stages of A that are known to lead to it, itself included.
    anchors = {stage: {partner} for stage, partner in partners.items()}
    for stage in b.network.stages:
        if stage not in partners:
            anchors[stage] = {each for feeder in stage.feeders for each in anchors[feeder]}
            if partner := _partner(a, b, stage, anchors[stage], free.get(stage.kind, [])):
                free[stage.kind].remove(partner)
                partners[stage], anchors[stage] = partner, {partner}
    found = {
        pair.b: pair
        for stage, partner in partners.items()
        for pair in _pairs_of_stages(a, b, partner, stage)
    }
    found |= {pair.b: pair for pair in (*outputs, *inputs)}
    return [found[y] for y in b.values if y in found]


def _partner(
    a: Probe, b: Probe, stage: Stage, anchors: set[Stage], free: Sequence[Stage]
) -> Stage | None:
    sizes = {b.values[y].size for y in b.tensors(stage)}
    sized = [each for each in free if any(a.values[x].size in sizes for x in a.tensors(each))]
    fed = [each for each in sized if anchors.intersection(each.feeders)]
    fed = [each for each in sized if anchors == set(each.feeders)] or fed
    if len(fed) == 1:
        return fed[0]

    def likeness(other: Stage) -> tuple[bool, float, bool]:
        pairs = _options(a, b, a.tensors(other), b.tensors(stage))
        nearest = min((gap for gap, _ in pairs), default=1.0)
        is_namesake = other.versions[0][0].name == stage.versions[0][0].name
        return _have_same_weights(a, b, other, stage), -nearest, is_namesake

    if fed:
        return max(fed, key=likeness)
    for other in sized:
        has_same_weights, nearness, _ = likeness(other)
        is_blank = not any(b.values[y].any() for y in b.tensors(stage))
        if has_same_weights or (-nearness < _NEAR / 3 and not is_blank):
            return other
    return None


def _have_same_weights(a: Probe, b: Probe, first: Stage, second: Stage) -> bool:
    """By their signs, which no scale changes."""
    x, y = a.network.weights(first.node), b.network.weights(second.node)
    if first.kind[0] != "product" or x is None or y is None or x.size != y.size:
        return False
    signs = np.sign(x).reshape(-1) * np.sign(y).reshape(-1)
    return bool(np.count_nonzero(signs > 0) > _SAME_SIGNS * np.count_nonzero(signs))


def _pairs_of_stages(a: Probe, b: Probe, first: Stage, second: Stage) -> Iterator[Pair]:
    is_mixed = a.network.is_lowered != b.network.is_lowered
    if first.steps == second.steps and not is_mixed:
        for xs, ys in zip(first.versions, second.versions, strict=True):
            yield from _pairs_of_versions(a, b, xs, ys)
        return
    gaps = {
        (i, j): min((gap for gap, _ in _options(a, b, xs, ys)), default=np.inf)
        for (i, xs), (j, ys) in itertools.product(
            enumerate(first.versions), enumerate(second.versions)
        )
    }
    taken: dict[int, int] = {}
    # A clamp that this sample does not reach makes a tie, which the later version must win.
    for (i, j), gap in sorted(gaps.items(), key=lambda item: (item[1], -sum(item[0]))):
        # Two stages of layer ops have a tensor in common, however far apart its values are.
        is_credible = gap < _NEAR or not (taken or is_mixed)
        if is_credible and all((i - k) * (j - m) > 0 for k, m in taken.items()):
            taken[i] = j
            yield from _pairs_of_versions(a, b, first.versions[i], second.versions[j])


def _pairs_of_versions(
    a: Probe, b: Probe, xs: Sequence[Value], ys: Sequence[Value]
) -> Iterator[Pair]:
    are_alike = _makers(a, xs) == _makers(b, ys)
    chosen = []
    for position, y in enumerate(ys):
        likely = sorted(xs, key=lambda x: x.shape != y.shape)
        if options := list(_options(a, b, [xs[position]] if are_alike else likely, [y])):
            least = min(gap for gap, _ in options)
            # Values that an earlier layer has ruined say nothing about the layout.
            is_obvious = are_alike and xs[position].shape == y.shape
            is_plain = least > (_NEAR / 3 * options[0][0] if is_obvious else _NEAR)
            near = (each for each in options if each[0] <= 1.5 * least + 0.02)
            chosen.append(options[0] if is_plain else next(near))
    best = min((gap for gap, _ in chosen), default=0)
    # A tensor that was transposed and then flattened may have no counterpart.
    yield from (pair for gap, pair in chosen if are_alike or gap <= best + _NEAR)


def _is_unrounded(a: Probe, b: Probe, pair: Pair) -> bool:
    """Whether one side is a float on the way to the integers that the other side holds."""
    if b.network.rounds and is_quantised(pair.a.type):
        real = pair.real_b(b.values[pair.b])
        return not np.allclose(real, pair.real_a(pair.stored_a(real)))
    if a.network.rounds and is_quantised(pair.b.type):
        real = pair.real_a(a.values[pair.a])
        return not np.allclose(real, pair.as_b_holds(real))
    return False


def _makers(side: Probe, version: Sequence[Value]) -> list[str]:
    return [side.network.producers[x].op for x in version[1:]]


def _options(
    a: Probe, b: Probe, xs: Sequence[Value], ys: Sequence[Value]
) -> Iterator[tuple[float, Pair]]:
    is_mixed = a.network.is_lowered != b.network.is_lowered
    for x, y in itertools.product(xs, ys):
        if x not in a.values or y not in b.values:
            continue
        values = a.values[x], b.values[y]
        for pair in possible_pairs(x, y, values[0].shape, values[1].shape, holds_steps=is_mixed):
            if is_mixed and _is_unrounded(a, b, pair):
                continue
            gap = distance(pair, *values)
            if gap > _COST_OF_FITTING and not is_mixed:
                gap = min(gap, _COST_OF_FITTING + distance(pair, *values, fitted=True))
            yield gap, pair
