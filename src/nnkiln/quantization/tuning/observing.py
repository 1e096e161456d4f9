"""Runs the float model over the samples, and notes how far each tensor reaches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nnkiln.compiled import as_tuple
from nnkiln.datasets import Sample, Samples
from nnkiln.datasets.progress import with_progress
from nnkiln.errors import ExecutionError, InputError
from nnkiln.executable import compile
from nnkiln.inputs import TensorInfo
from nnkiln.ir.graph import Value
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import Array
from nnkiln.model import Model
from nnkiln.probing import showing

_MOST_HELD, _MOST_HELD_BYTES = 100, 2**27
_MOST_NOTES = 3


class Runner:
    """A model on the native target.

    Each sample finds the variable tensors fresh. A model with resource variables is a streaming
    one, and carries its state on.
    """

    def __init__(self, model: Model, inputs: Sequence[TensorInfo]) -> None:
        shapes = {own.name: x.shape for own, x in zip(model.inputs, inputs, strict=True)}
        self._run = compile(model, shapes=shapes)
        self._streams = any(node.op == "VAR_HANDLE" for node in model.graph.walk())

    def __call__(self, sample: Sample) -> tuple[Array, ...]:
        if not self._streams:
            self._run.reset()
        try:
            results = self._run(*sample.arrays)
        except (ExecutionError, InputError) as error:
            raise type(error)(f"{sample.name}: {error}") from None
        return as_tuple(results)


class Probe:
    """Gives these tensors of a model, and its outputs, for a sample."""

    def __init__(
        self, model: Model, tensors: Sequence[Value], inputs: Sequence[TensorInfo]
    ) -> None:
        self.tensors = tensors
        self._shown = list(dict.fromkeys((*tensors, *model.graph.outputs)))
        self._run = Runner(showing(model, self._shown), inputs)

    def __call__(self, sample: Sample) -> dict[Value, Array]:
        return dict(zip(self._shown, self._run(sample), strict=True))


@dataclass(frozen=True, slots=True)
class Survey:
    count: int
    extents: dict[Value, Array]  # the least and the greatest value of each channel, and 0
    peaks: dict[Value, float]  # the least that the greatest value of a row was
    held: list[Sample]  # a bounded number, drawn evenly from all
    notes: tuple[str, ...]
    progress: bool

    def passing(self, description: str, stride: int = 1) -> Iterable[Sample]:
        held = self.held[::stride]
        return with_progress(held, description, len(held)) if self.progress else held


def survey(probe: Probe, samples: Samples, logits: Sequence[Value]) -> Survey:
    """Peaks are taken of the `logits`. A NaN is an error, but an infinity may be a mask."""
    extents: dict[Value, Array] = {}
    peaks = dict.fromkeys(set(logits).intersection(probe.tensors), math.inf)
    held, infinite = list[Sample](), dict[Value, str]()
    rng, count = np.random.default_rng(0), 0
    for count, sample in enumerate(samples.passing("calibrating"), 1):
        _require_finite(sample, samples.inputs)
        arrays = probe(sample)
        extents = extents or {x: _no_extents(arrays[x]) for x in probe.tensors}
        for x, (lows, highs) in extents.items():
            _extend(lows, highs, arrays[x])
            if not np.isfinite(extents[x]).all():
                if np.isnan(extents[x]).any():
                    raise InputError(f"{sample.name} makes the tensor '{x.name}' NaN")
                infinite.setdefault(x, sample.name)
        for x, peak in peaks.items():
            peaks[x] = float(arrays[x].max(-1, initial=-np.inf).min(initial=peak))
        size = sum(array.nbytes for array in sample.arrays)
        if len(held) < _MOST_HELD and len(held) * size < _MOST_HELD_BYTES:
            held.append(sample)
        elif (place := rng.integers(count)) < len(held):
            held[place] = sample
    notes = [f"{name} makes the tensor '{x.name}' infinite" for x, name in infinite.items()]
    return Survey(count, extents, peaks, held, tuple(notes[:_MOST_NOTES]), samples.progress)


def thinned(array: Array, most: int, turn: int) -> tuple[Array, int]:
    """At most so many values, at the stride that is returned too. Turns start at other places."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    stride = max(ceil_div(array.size, most), 1)
    while array.size and math.gcd(stride, array.size) > 1:  # Or some channels are never visited.
        stride += 1
    return array.ravel()[turn % stride :: stride].astype(np.float64), stride


def _require_finite(sample: Sample, inputs: Sequence[TensorInfo]) -> None:
    for array, tensor in zip(sample.arrays, inputs, strict=True):
        if not np.isfinite(array).all():
            raise InputError(f"{sample.name} holds a NaN or an infinity for input '{tensor.name}'")


def _no_extents(array: Array) -> Array:
    """The channels are those of a result, since a file may declare any shape."""
    return np.zeros((2, array.shape[-1] if array.ndim and array.size else 1), np.float32)


def _extend(lows: Array, highs: Array, array: Array) -> None:
    has_channels = array.size and array.shape[-1:] == lows.shape
    for bounds, extreme in ((lows, np.minimum), (highs, np.maximum)):
        found = array if has_channels else extreme.reduce(array, None, initial=0)
        while found.ndim > 1:  # NumPy is far quicker over long rows than over a few channels.
            found = extreme.reduce(found) if len(found) > 1 else found[0]
        extreme(bounds, found, out=bounds)
