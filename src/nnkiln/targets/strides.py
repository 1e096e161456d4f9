"""The arithmetic of strided views that several targets need."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.ir.types import Shape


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
