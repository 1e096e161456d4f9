"""Sums up how two streams of arrays differ, in constant memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnkiln.comparison.report import Difference
from nnkiln.ir.types import Array


def widened(array: Array) -> Array:
    return np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)


@dataclass(slots=True)
class Tally:
    """Values that are NaN or infinite are counted, and stay out of the sums."""

    count: int = 0
    unequal: int = 0
    non_finite: int = 0
    largest: float = 0.0
    peak: float = 0.0  # the largest magnitude that was expected
    signal: float = 0.0  # this and `noise` are roots of sums of squares
    noise: float = 0.0

    def add(self, expected: Array, got: Array) -> None:
        """Where the data decide an array's length, what one side lacks counts as not finite."""
        common, surplus = min(expected.size, got.size), abs(expected.size - got.size)
        expected, got = (widened(x).reshape(-1)[:common] for x in (expected, got))
        finite = np.isfinite(expected) & np.isfinite(got)
        if not finite.all():
            same = (expected == got) | (np.isnan(expected) & np.isnan(got))
            surplus += int(np.count_nonzero(~finite & ~same))
            expected, got = expected[finite], got[finite]
        gaps = np.abs(got / 2 - expected / 2)  # Halves cannot overflow.
        self.count += max(common, surplus)
        self.non_finite += surplus
        self.unequal += surplus + int(np.count_nonzero(got != expected))
        self.largest = _finite(max(self.largest, 2 * float(gaps.max(initial=0))))
        self.peak = max(self.peak, float(np.abs(expected).max(initial=0)))
        self.signal = _finite(math.hypot(self.signal, _norm(np.abs(expected))))
        self.noise = _finite(math.hypot(self.noise, 2 * _norm(gaps)))

    def difference(self, signal: float | None = None) -> Difference:
        """The error is relative to `signal`, by default that of what was expected."""
        size = (self.signal if signal is None else signal) or self.noise
        error = _finite(self.noise / size) if self.noise else 0.0
        snr_db = 0.0 - 20 * math.log10(error) if error else None
        differing = min(self.unequal / max(self.count, 1), 1.0)
        return Difference(error, snr_db, self.largest, differing, self.non_finite)


def severity(difference: Difference) -> tuple[bool, float]:
    return difference.non_finite > 0, difference.error


def _norm(magnitudes: Array) -> float:
    largest = float(magnitudes.max(initial=0))
    return largest * math.sqrt(np.square(magnitudes / largest).sum()) if largest else 0.0


def _finite(number: float) -> float:
    return min(number, float(np.finfo(np.float64).max))
