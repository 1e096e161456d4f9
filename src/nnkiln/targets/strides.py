"""The arithmetic of strided views that several targets need."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnkiln.ir.types import Shape


def row_major_strides(shape: Sequence[int], unit: int = 1) -> Shape:
    """`unit` is the stride of the last axis."""
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reshaped_strides(old_shape: Shape, old_strides: Shape, shape: Sequence[int]) -> Shape | None:
    """None if no strides can walk the same elements, in the same order, in that shape."""
    if 0 in shape:
        return (0,) * len(shape)
    axes = [axis for axis in zip(old_shape, old_strides, strict=True) if axis[0] > 1]
    strides, left, step = [], 1, 1  # `left` elements remain, `step` apart
    for size in reversed(shape):
        while left % size:
            outer_size, outer_step = axes.pop()
            if left == 1:
                step = outer_step
            elif outer_step != left * step:
                return None
            left *= outer_size
        strides.append(step)
        left, step = left // size, step * size
    return tuple(reversed(strides))
