"""Quantises a graph by one recipe after another, and measures what each needs only once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnkiln.datasets import Sample, Samples
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import Array
from nnkiln.quantization.planning import Plan, Range, plan_for
from nnkiln.quantization.rewriting import Rewritten, rewrite
from nnkiln.quantization.scales import range_of
from nnkiln.quantization.tuning import equalization, filters, readers, refitting
from nnkiln.quantization.tuning.histograms import Histogram
from nnkiln.quantization.tuning.observing import Probe, Survey

_FROM_HISTOGRAM = {"percentile": Histogram.percentile, "mse": Histogram.least_squares}
_FITTING = frozenset(("rounding", "bias"))
_PATCHES = 4096  # of a layer, over all samples


class Recipe(NamedTuple):
    method: str
    steps: frozenset[str] = frozenset()

    @property
    def equalize(self) -> bool:
        return "equalize" in self.steps


class _Fit(NamedTuple):
    weights: Array  # rounded with compensation
    means: Array  # of the patches


class Candidates:
    def __init__(self, plan: Plan, probe: Probe, samples: Samples, survey: Survey) -> None:
        self._probe, self._samples, self._survey = probe, samples, survey
        self._bits = 8 * plan.dtype.itemsize
        self._extremes = {x: range_of(extent) for x, extent in survey.extents.items()}
        self._plan = plan = plan.given(self._extremes)
        extents = {x: survey.extents[x] for x in plan.tensors}
        self._gains = equalization.channel_gains(plan.graph, extents, _layers(plan), survey.count)
        equalized = equalization.equalized(plan.graph, self._gains)
        self._plans = {False: plan, True: _with_nodes(plan, equalized.nodes)}
        self._histograms: dict[bool, dict[Value, Histogram]] = {}
        self._fits: dict[bool, dict[Node, _Fit]] = {}

    def differ(self, one: Recipe, other: Recipe) -> bool:
        """Whether two recipes can give different models."""
        if (one.steps ^ other.steps) & _FITTING:
            return bool(_layers(self._plan))
        if one.equalize != other.equalize:
            return bool(self._gains)
        return self._ranges(one) != self._ranges(other)

    def made_by(self, recipe: Recipe) -> Rewritten:
        plan, ranges = self._plans[recipe.equalize], self._ranges(recipe)
        if recipe.steps & _FITTING:
            if recipe.equalize not in self._fits:
                self._fits[recipe.equalize] = self._fitted(recipe.equalize)
            fits = self._fits[recipe.equalize]
            nodes = (_refitted(n, fits[n], recipe) if n in fits else n for n in plan.graph.nodes)
            plan = _with_nodes(plan, nodes)
        return rewrite(plan, ranges)

    def _ranges(self, recipe: Recipe) -> dict[Value, Range]:
        """No gain changes a tensor's extremes."""
        ranges = dict(self._extremes)
        if choose := _FROM_HISTOGRAM.get(recipe.method):
            if recipe.equalize not in self._histograms:
                self._histograms[recipe.equalize] = self._counted(recipe.equalize)
            for x, histogram in self._histograms[recipe.equalize].items():
                ranges[x] = choose(histogram, self._bits)
        if "readers" in recipe.steps:
            bounded = {x: ranges[x] for x in self._plan.tensors}
            ranges |= readers.narrowed(self._plan.graph, bounded, self._survey.peaks, self._bits)
        return ranges

    def _counted(self, equalize: bool) -> dict[Value, Histogram]:
        histograms = {x: Histogram(*self._extremes[x]) for x in self._plan.tensors}
        for arrays in self._observed(self._samples.passing("counting values"), equalize):
            for x, histogram in histograms.items():
                histogram.add(arrays[x])
        return histograms

    def _fitted(self, equalize: bool) -> dict[Node, _Fit]:
        """From every second held sample, so that the others show what is fitted only by chance."""
        moments = {node: refitting.Moments(node) for node in _layers(self._plans[equalize])}
        rng, most = np.random.default_rng(0), 2 * _PATCHES // (len(self._survey.held) + 1)
        for arrays in self._observed(self._survey.passing("fitting weights", 2), equalize):
            for node, sums in moments.items():
                sums.add(filters.patches(node, arrays[node.inputs[0]], most, rng))
        return {
            node: _Fit(refitting.compensated(filters.matrices(node), sums), sums.means)
            for node, sums in moments.items()
        }

    def _observed(self, samples: Iterable[Sample], equalize: bool) -> Iterator[dict[Value, Array]]:
        for arrays in map(self._probe, samples):
            for x, gain in self._gains.items() if equalize else ():
                arrays[x] *= gain
            yield arrays


def _layers(plan: Plan) -> list[Node]:
    return list(filter(filters.is_filter, plan.integer_nodes))


def _with_nodes(plan: Plan, nodes: Iterable[Node]) -> Plan:
    """The plan for a graph whose nodes have other constants."""
    graph = replace(plan.graph, nodes=tuple(nodes))
    pairs = zip(plan.graph.nodes, graph.nodes, strict=True)
    kept = {new: plan.kept[old] for old, new in pairs if old in plan.kept}
    unbounded = dict.fromkeys(plan.unbounded, (-np.inf, np.inf))
    return plan_for(graph, plan.dtype, kept, plan.integer_io).given(unbounded)


def _refitted(node: Node, fit: _Fit, recipe: Recipe) -> Node:
    """Its weights lie on their grid already, and the rewrite will find the same one."""
    exact, bias = filters.matrices(node), filters.biases(node)
    weights = fit.weights if "rounding" in recipe.steps else refitting.nearest(exact)
    if "bias" in recipe.steps:
        bias = bias + refitting.mean_error(exact, weights, fit.means)
    return filters.with_parameters(node, weights, bias)
