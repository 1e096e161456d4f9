"""Measures the ranges of a float model's tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnkiln.datasets import Samples
from nnkiln.executable import compile
from nnkiln.ir.graph import Value
from nnkiln.model import Model
from nnkiln.probing import showing

METHODS = ("minmax",)


def calibrate(
    model: Model, tensors: Sequence[Value], samples: Samples, method: str, bits: int
) -> dict[Value, tuple[float, float]]:
    """A tensor that holds an infinity or a NaN has one in its range."""
    run = compile(showing(model, tensors))
    lows, highs = np.zeros(len(tensors)), np.zeros(len(tensors))
    for sample in samples.passing("calibrating"):
        results = run(*sample.arrays)
        results = results if isinstance(results, tuple) else (results,)
        lows = np.minimum(lows, [each.min(initial=0) for each in results])
        highs = np.maximum(highs, [each.max(initial=0) for each in results])
    return dict(zip(tensors, zip(lows.tolist(), highs.tolist(), strict=True), strict=True))
