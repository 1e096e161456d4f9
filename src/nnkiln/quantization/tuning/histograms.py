"""A tensor's values in a fixed number of bins, and the ranges that they suggest."""

from __future__ import annotations

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.quantization.tuning.observing import thinned

_BINS = 2048
_PERCENTILE = 99.99
# Of a larger tensor, each sample adds about this many values, at an even stride.
_MOST_VALUES = 16384
# The shares of each extreme that are tried as a bound.
_SHARES = np.geomspace(1, 1 / 32, 96)


class Histogram:
    """Zeros are not counted, because every range holds zero exactly."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = min(low, 0.0), max(high, 0.0)
        self.counts = np.zeros(_BINS)
        self._width = (self.high - self.low) / _BINS or 1.0
        self._added = 0

    def add(self, array: Array) -> None:
        values, stride = thinned(array, _MOST_VALUES, self._added)
        bins = ((values - self.low) / self._width).clip(0, _BINS - 1).astype(np.intp)
        self.counts += np.bincount(bins, values != 0, _BINS) * stride
        self._added += 1

    def percentile(self, bits: int) -> tuple[float, float]:
        """Without the rarest hundredth of a percent at each end."""
        below = np.cumsum(self.counts)
        if not below[-1]:
            return self.low, self.high
        tail = below[-1] * (1 - _PERCENTILE / 100)
        first, last = np.searchsorted(below, [tail, below[-1] - tail]).tolist()
        return self.low + first * self._width, self.low + (last + 1) * self._width

    def least_squares(self, bits: int) -> tuple[float, float]:
        """The range for which rounding and clipping together lose least."""
        centres = self.low + (np.arange(_BINS) + 0.5) * self._width
        lows, highs = self.low * _SHARES[:, None], self.high * _SHARES[:, None]
        under, over = np.maximum(lows - centres, 0), np.maximum(centres - highs, 0)
        clipping = (under**2 @ self.counts)[:, None] + over**2 @ self.counts
        clipped = ((under > 0) @ self.counts)[:, None] + (over > 0) @ self.counts
        # TFLite's 16-bit tensors are symmetric about zero.
        spans = 2 * np.maximum(highs.T, -lows) if bits == 16 else highs.T - lows
        rounding = (spans / (2**bits - 1)) ** 2 / 12 * (self.counts.sum() - clipped)
        low, high = np.unravel_index(np.argmin(clipping + rounding), clipping.shape)
        return float(lows[low, 0]), float(highs[high, 0])
