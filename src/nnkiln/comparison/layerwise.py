"""Measures each layer's accumulated error, and its own.

For its own, both graphs are severed at every matched tensor, so that each layer has inputs of its
own. Both sides are given A's values as B can hold them. A layer that reads a coarse or clipped
tensor is thus not blamed for it, and the layer that wrote that tensor is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnkiln import probing
from nnkiln.comparison.channel_factors import with_channel_factors
from nnkiln.comparison.differences import Tally, severity
from nnkiln.comparison.interface import Link
from nnkiln.comparison.matching import Probe, match
from nnkiln.comparison.pairs import Pair, is_quantised
from nnkiln.comparison.remedies import Symptoms, remedy, remedy_for_input
from nnkiln.comparison.report import Layer
from nnkiln.comparison.running import Runner
from nnkiln.comparison.stages import network_of
from nnkiln.compiled import as_tuple
from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import Array, limits

# TFLite's specification gives their results the scale of their input.
_KEEP_SCALE = {
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "PAD"),
    *("PADV2", "SLICE", "STRIDED_SLICE", "GATHER", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("SPACE_TO_DEPTH", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
}


class _Opened:
    """A side that shows all its tensors."""

    def __init__(self, runner: Runner, sample: Sequence[Array]) -> None:
        self.runner = runner
        self.model = probing.as_layers(runner.model, runner.shapes)
        self.network = network_of(self.model.graph)
        self._shown = [x for x in self.network.measurable() if x in self.network.producers]
        if not self._shown:
            raise UnsupportedError(f"{self.model.name} has no layer with real values")
        self.run = runner.showing(self.model, self._shown)
        values = self.values(sample)
        self.run.reset()
        known = zip(self._shown, self.run.output_shapes, strict=True)
        varying = {x for x, shape in known if shape is None}
        self.probe = Probe(self.network, {x: y for x, y in values.items() if x not in varying})

    def values(self, sample: Sequence[Array]) -> dict[Value, Array]:
        tensors = (*self.model.graph.inputs, *self._shown)
        return dict(zip(tensors, (*sample, *as_tuple(self.run(*sample))), strict=True))


@dataclass(slots=True)
class _Figures:
    accumulated: Tally = field(default_factory=Tally)
    own: Tally = field(default_factory=Tally)
    held: Tally = field(default_factory=Tally)  # the cost of merely storing A's values in B
    clipping: float = 0.0  # the part of that cost, squared, that clipped values have
    clipped: int = 0
    least: float = np.inf  # this and `greatest` are among B's integers
    greatest: float = -np.inf

    def add_stored(self, pair: Pair, real: Array, held: Array) -> None:
        self.held.add(real, held)
        if is_quantised(pair.b_coding) and real.size:
            steps, (low, high) = np.nan_to_num(pair.steps(real)), limits(pair.b_coding.dtype)
            # A probability of 1 lies one step above its range, and is not worth a warning.
            outside = (steps < low - 1) | (steps > high + 1)
            self.clipped += int(np.count_nonzero(outside))
            self.clipping += float(np.square((real - held)[outside]).sum())
            self.least = min(self.least, float(steps.min()))
            self.greatest = max(self.greatest, float(steps.max()))


class Layerwise:
    def __init__(
        self,
        runners: tuple[Runner, Runner],
        samples: tuple[Sequence[Array], Sequence[Array]],
        inputs: Sequence[Link],
        outputs: Sequence[Link],
    ) -> None:
        a, b = self._a, self._b = _Opened(runners[0], samples[0]), _Opened(runners[1], samples[1])
        first, second = a.model.graph, b.model.graph
        starts = [replace(x.pair, a=first.inputs[x.a], b=second.inputs[x.b]) for x in inputs]
        ends = [replace(x.pair, a=first.outputs[x.a], b=second.outputs[x.b]) for x in outputs]
        ends = [x for x in ends if x.a in a.probe.values and x.b in b.probe.values]
        pairs = with_channel_factors(a.network, b.network, match(a.probe, b.probe, starts, ends))
        self._pairs = {pair.b: pair for pair in pairs}
        self._figures = {pair: _Figures() for pair in pairs}
        # B may hold one tensor of A several times, as before and after QUANTIZE.
        self._copies: dict[Value, list[Pair]] = {}
        for pair in pairs:
            self._copies.setdefault(pair.a, []).append(pair)
        self._computed = [
            each[0]
            for each in self._copies.values()
            if each[0].a in a.network.producers and each[0].b in b.network.producers
        ]
        if not self._computed:
            raise UnsupportedError("no layer of one model has a counterpart in the other")
        self._severed_a = a.runner.severed(
            a.model, {x.a: x.a_coding.shape for x in pairs}, [x.a for x in self._computed]
        )
        self._severed_b = b.runner.severed(
            b.model, {x.b: x.b_coding.shape for x in pairs}, [x.b for x in self._computed]
        )
        self._setters = {
            pair: setter for pair in self._computed if (setter := self._scale_setter(pair))
        }

    def reset(self) -> None:
        for each in (self._a, self._b, self._severed_a, self._severed_b):
            each.run.reset()

    def add(self, sample_a: Sequence[Array], sample_b: Sequence[Array]) -> None:
        xs, ys = self._a.values(sample_a), self._b.values(sample_b)
        given_a, given_b = dict[Value, Array](), dict[Value, Array]()
        for x, copies in self._copies.items():
            stored = xs[x]
            for pair in copies:
                figures, real = self._figures[pair], pair.real_a(stored)
                figures.accumulated.add(pair.real_a(xs[x]), pair.real_b(ys[pair.b]))
                held = pair.as_b_holds(real)
                figures.add_stored(pair, real, held)
                stored = pair.stored_a(held)
            given_a[x] = stored
            given_b |= {pair.b: pair.stored_b(pair.real_a(stored)) for pair in copies}
        expected, got = self._severed_a(given_a), self._severed_b(given_b)
        for pair in self._computed:
            real = pair.real_a(expected[pair.a])
            real = pair.as_b_holds(real) if pair in self._setters else real
            self._figures[pair].own.add(real, pair.real_b(got[pair.b]))

    def layers(self) -> tuple[Layer, ...]:
        network = self._b.network
        indices = {y: index for index, y in enumerate(network.stage_of)}
        layers = {}
        for y, index in indices.items():
            node, seen = network.producers.get(y), self._b.probe.values.get(y)
            layers[y] = Layer(
                index,
                node.op if node else "INPUT",
                y.name,
                y.shape if seen is None else seen.shape,
                y.dtype.name,
                tuple(indices[x] for x in network.operands(node)) if node else (),
                node.origin.index if node and node.origin else None,
            )
        for pair, symptoms in self._symptoms().items():
            figures = self._figures[pair]
            clipped = figures.clipped / max(figures.held.count, 1)
            layers[pair.b] = replace(
                layers[pair.b],
                counterpart=pair.a.name,
                accumulated=figures.accumulated.difference(),
                own=symptoms.own,
                clipped=clipped if symptoms.is_quantised else None,
                rescaled=pair.factors is not None,
                remedy=(remedy if pair.b in network.producers else remedy_for_input)(symptoms),
            )
        return tuple(layers.values())

    def _symptoms(self) -> dict[Pair, Symptoms]:
        computed = set(self._computed)
        found = {
            pair: self._symptoms_of(pair, figures.own if pair in computed else figures.held)
            for pair, figures in self._figures.items()
        }
        for pair, setter in self._setters.items():
            imposed = self._symptoms_of(pair, self._figures[pair].held)
            if severity(imposed.own) > severity(found[setter].own):
                found[setter] = replace(imposed, name=found[setter].name)
        return found

    def _symptoms_of(self, pair: Pair, own: Tally) -> Symptoms:
        figures, bits = self._figures[pair], 8 * pair.b_coding.dtype.itemsize
        noise = own.noise or 1.0
        node = self._a.network.stage_of[pair.a].node or self._a.network.producers.get(pair.a)
        return Symptoms(
            name=str(node.origin.index) if node and node.origin else pair.a.name,
            # Against A's true result: what a ruined input leaves of it may be next to nothing.
            own=own.difference(figures.accumulated.signal),
            is_quantised=is_quantised(pair.b_coding),
            was_quantised=is_quantised(pair.a_coding),
            bits=bits,
            share_of_scale=min(figures.held.noise / noise, 1.0) ** 2,
            share_of_clipping=figures.clipping / noise / noise,
            range_used=(figures.greatest - figures.least + 1) / 2**bits,
        )

    def _scale_setter(self, pair: Pair) -> Pair | None:
        """The earlier layer whose scale this one has to keep, and which answers for its cost."""
        y, scales = pair.b, pair.b.type.quantization
        while scales and (node := self._b.network.producers.get(y)) and node.op in _KEEP_SCALE:
            if node.inputs[0].type.quantization != scales:
                break
            y = node.inputs[0]
        return None if y is pair.b else self._pairs.get(y)
