"""What to try for a layer, from the kind of error that it makes."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from nnkiln.comparison.report import Difference

# An int8 layer in good health has an error of 1% to 2%.
_NOTICEABLE = 0.03


@dataclass(frozen=True, slots=True)
class Symptoms:
    """The shares are of the layer's own error, squared."""

    name: str  # as `nnkiln quantize` knows the layer
    own: Difference
    is_quantised: bool
    was_quantised: bool  # in A
    bits: int
    share_of_scale: float  # what B's range and step would cost even a perfect layer
    share_of_clipping: float
    range_used: float


def remedy_for_input(layer: Symptoms) -> str | None:
    if not layer.is_quantised or layer.own.non_finite or layer.own.error < _NOTICEABLE:
        return None
    return (
        "its scale does not suit these samples: prepare them as for calibration "
        "(--range, --mean, --std), or quantise with samples like these"
    )


def remedy(layer: Symptoms) -> str | None:
    keep = f"--keep {shlex.quote(layer.name)}"
    finer = keep if layer.bits > 8 else f"{keep} or --scheme int16x8"
    if layer.own.non_finite:
        return "it makes NaN or infinity on one side only: check its weights and its input's range"
    if layer.own.error < _NOTICEABLE:
        return None
    if layer.was_quantised and layer.share_of_scale < 0.25:
        return "both sides are quantised, and its weights, scales or rounding differ"
    if not layer.is_quantised:
        return f"its weights or options differ; if nnkiln quantize made it, use {keep}"
    if layer.share_of_clipping > 0.5:
        return "its range clips: quantise with samples like these and --calibration minmax"
    if layer.share_of_scale < 0.25:
        return f"its weights lose more than its output's scale does: use {keep}"
    if layer.range_used < 0.25:
        return (
            f"these samples use {layer.range_used:.0%} of its range: "
            f"quantise with --calibration percentile or mse, or use {finer}"
        )
    return f"its steps are too coarse: use --calibration mse, {finer}"
