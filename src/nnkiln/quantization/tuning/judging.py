"""Measures how close a quantised model's outputs come to the float model's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from nnkiln.datasets import Sample
from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array, is_float, limits
from nnkiln.model import Model
from nnkiln.quantization.tuning.observing import Runner, thinned

_MOST_VALUES = 8192  # of one output for one sample
_MOST_DECIBELS = 140  # about what float32 holds


class Judge:
    def __init__(self, inputs: Sequence[TensorInfo], results: Iterable[Sequence[Array]]) -> None:
        """`results` are the float model's outputs for each sample."""
        self._inputs = inputs
        self._expected = [
            [(y.shape, thinned(y, _MOST_VALUES, turn)[0]) for y in outputs]
            for turn, outputs in enumerate(results)
        ]

    def decibels(self, model: Model, samples: Iterable[Sample]) -> float:
        """The mean over the outputs of their ratios of signal to noise, on the same samples."""
        run, inputs, outputs = Runner(model, self._inputs), model.inputs, model.outputs
        signal, noise = powers = np.zeros((2, len(outputs)))
        for turn, sample in enumerate(samples):
            results = run(Sample(sample.name, tuple(map(_stored, sample.arrays, inputs))))
            for at, (shape, exact) in enumerate(self._expected[turn]):
                same_shape = results[at].shape == shape
                got = thinned(results[at], _MOST_VALUES, turn)[0] if same_shape else None
                powers[:, at] += _powers(exact, got, outputs[at])
        if not (heard := signal > 0).any():
            return 0.0
        ratios = np.maximum(noise[heard] / signal[heard], 10 ** (-_MOST_DECIBELS / 10))
        return float(np.mean(-10 * np.log10(ratios)))


def _stored(array: Array, tensor: TensorInfo) -> Array:
    if tensor.scale is None or not is_float(array.dtype):
        return array
    steps = np.rint(array / tensor.scale) + (tensor.zero_point or 0)
    return np.asarray(np.clip(steps, *limits(tensor.dtype)), tensor.dtype)


def _powers(exact: Array, got: Array | None, tensor: TensorInfo) -> tuple[float, float]:
    """Signal and noise. An index is right or wrong, and a result of another size is all wrong."""
    if tensor.scale is None and not (is_float(tensor.dtype) or tensor.dtype.kind == "c"):
        wrong = exact.size if got is None else np.count_nonzero(got != exact)
        return exact.size, max(float(wrong), exact.size / 1000)
    finite = np.isfinite(exact)
    real = 0 * finite if got is None else (got - (tensor.zero_point or 0)) * (tensor.scale or 1)
    real = np.where(np.isfinite(real), real, 0)
    return float(np.sum(exact[finite] ** 2)), float(np.sum((real[finite] - exact[finite]) ** 2))
