"""Replaces the 64-bit arithmetic of `rescale` by a float multiply-add that is proved equal.

Clamped to 8 bits, the result is a rising staircase of at most 255 steps. So is
trunc(fma(float(x), slope, offset)). The two are equal for every x if they agree on both sides of
each step, and those conditions leave an interval in which to choose the offset.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array, is_integer, limits

# Tried in turn, in units of the last place of the nearest slope.
_SLOPE_CHANGES = (0, 1, -1, 2, -2)
# Above the rounding errors of the float64 arithmetic in which the conditions are stated.
_MARGIN = 2.0**-36
# Proving a channel takes as long as saving its arithmetic some thousands of times.
_FEWEST_USES = 8


@dataclass(frozen=True, slots=True)
class FloatScale:
    """For x < 0 the offset is `negative_offset`, unless all those results saturate."""

    slope: Array
    offset: Array
    negative_offset: Array | None


@dataclass(frozen=True, slots=True)
class _Staircase:
    """Row by row: the result must reach each level at `reached`, but not yet at `not_yet`."""

    levels: Array  # the least real numbers that round to a float32 of at least 1, 2, 3...
    reached: Array  # +inf for no condition
    not_yet: Array  # -inf for no condition

    def offsets(self, rows: Array, slope: Array) -> Array:
        """NaN where no offset will do."""
        levels, slopes = self.levels, slope.astype(FLOAT64)[:, None]
        least = (levels - self.reached[rows] * slopes).max(axis=1, initial=0) + _MARGIN
        most = (levels - self.not_yet[rows] * slopes).min(axis=1, initial=0.99) - _MARGIN
        middle = ((least + most) / 2).astype(FLOAT32)
        return np.where((least < middle) & (middle < most), middle, np.nan)


def float_scale(node: Node, reach: tuple[Array, Array] | None) -> FloatScale | None:
    """`reach` bounds the input of each channel, if more is known of it than its type."""
    (x, multiplier, shift), result = node.inputs, node.output
    if multiplier.data is None or shift.data is None or not is_integer(multiplier.dtype):
        return None
    # Loops are merged for the strides of these two, which a slope larger than both would not obey.
    if np.broadcast(multiplier.data, shift.data).size > max(multiplier.data.size, shift.data.size):
        return None
    low, high = (np.asarray(end) - node.attrs["input_zp"] for end in reach or limits(x.dtype))
    if multiplier.data.size == shift.data.size == 1:
        low, high = low.min(), high.max()
    if result.dtype.itemsize > 1 or x.dtype.itemsize > 4 or not _within_int32(low, high):
        return None
    shape = np.broadcast_shapes(multiplier.shape, shift.shape, low.shape)
    m, s, low, high = (
        np.broadcast_to(array, shape).astype(INT64).reshape(-1)
        for array in (multiplier.data, shift.data, low, high)
    )
    if s.min() < 1 or s.max() > 62 or m.min() < 0:
        return None
    # A slope of 0 would leave the conditions at infinity undefined.
    slope = np.maximum(np.ldexp(m, -s), 2.0**-80).astype(FLOAT32)
    overflows = (np.maximum(-low, high) * slope >= 2**31 - 256).any()
    if overflows or len(m) * _FEWEST_USES > result.type.size:
        return None

    half = (1 << (s - 1)) + (node.attrs["rounding"] == "double") * (s > 31) * (1 << 30)
    (least, most), zero = limits(result.dtype), node.attrs["output_zp"]
    # The negative side is the positive one mirrored, but for the direction of its ties.
    sides = [_staircase(m, s, half, low, high, most - zero)]
    if zero > least:
        sides.append(_staircase(m, s, half - 1, -high, -low, zero - least))
    offsets = np.full((len(sides), len(m)), np.nan, FLOAT32)
    nearest = slope.copy()
    for change in _SLOPE_CHANGES:
        rows = np.flatnonzero(np.isnan(offsets).any(axis=0))
        slope[rows] = (nearest[rows].view(INT32) + change).view(FLOAT32)
        offsets[:, rows] = [side.offsets(rows, slope[rows]) for side in sides]
        if not np.isnan(offsets).any():
            negative = -offsets[1].reshape(shape) if zero > least else None
            return FloatScale(slope.reshape(shape), offsets[0].reshape(shape), negative)
    return None


def _within_int32(low: Array, high: Array) -> bool:
    return bool(limits(INT32)[0] <= low.min() and high.max() <= limits(INT32)[1])


def _staircase(m: Array, s: Array, half: Array, low: Array, high: Array, steps: int) -> _Staircase:
    """Of (x * m + half) >> s, for those x from `low` to `high` that are not negative."""
    m, s, half, low, high = (np.maximum(a, 0)[:, None] for a in (m, s, half, low, high))
    first, last = ((x * m + half) >> s for x in (low, high))
    level = np.arange(1, steps + 1)
    # Levels outside first..last may overflow here, but are overwritten.
    before_step = ((level << s) - (half + 1)) // np.maximum(m, 1)
    reached, not_yet = (before_step + 1).astype(FLOAT32), before_step.astype(FLOAT32)
    for outside, reached_at, not_yet_at in (
        (level <= first, low, -np.inf),
        (level > last, np.inf, high),
    ):
        np.copyto(reached, reached_at, where=outside, casting="unsafe")
        np.copyto(not_yet, not_yet_at, where=outside, casting="unsafe")
    rounded = level.astype(FLOAT32)
    return _Staircase((rounded.astype(FLOAT64) + np.nextafter(rounded, 0)) / 2, reached, not_yet)
