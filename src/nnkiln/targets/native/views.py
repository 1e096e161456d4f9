"""Where tensors live. Reshaping, slicing, transposing and broadcasting change only a view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from nnkiln.ir.types import Array, DType, Shape
from nnkiln.targets.strides import reshaped_strides


class Space(Enum):
    ARENA = auto()
    WEIGHTS = auto()
    CALLER = auto()  # the inputs, and then the outputs


class Encoding(NamedTuple):
    """Elements are stored as `dtype`, after adding `offset`: the form that a dot product wants."""

    dtype: DType
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Border:
    """Cells stored around an NHWC image, so that no kernel needs code for the edges."""

    sizes: tuple[int, ...] = (0, 0, 0, 0)  # top, bottom, left, right
    fill: float = 0  # before encoding

    def __bool__(self) -> bool:
        return any(self.sizes)

    def covers(self, other: Border) -> bool:
        return not other or self.merged(other) == self

    def merged(self, other: Border) -> Border | None:
        """The border that serves both, if there is one."""
        if self and other and repr(self.fill) != repr(other.fill):  # NaN is a fill too
            return None
        sizes = tuple(map(max, self.sizes, other.sizes))
        return Border(sizes, self.fill if self else other.fill)

    def around(self, shape: Shape) -> Shape:
        if not self:
            return shape
        (images, height, width, channels), (top, bottom, left, right) = shape, self.sizes
        return images, top + height + bottom, left + width + right, channels


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """The memory of one tensor of this `shape`, in row-major order."""

    space: Space
    encoding: Encoding
    shape: Shape
    border: Border = field(default_factory=Border)
    position: int = 0  # among the caller's tensors
    data: Array | None = None  # of weights
    drift: int = 0  # a call may be made again with it moved by multiples of so many elements

    @property
    def nbytes(self) -> int:
        return math.prod(self.border.around(self.shape)) * self.encoding.dtype.itemsize

    def whole(self, dtype: DType) -> View:
        shape = self.border.around(self.shape)
        return View(self, dtype, shape, dense_strides(shape))

    def interior(self, dtype: DType) -> View:
        if not self.border:
            return self.whole(dtype)
        top, _, left, _ = self.border.sizes
        return self.whole(dtype).sliced((0, top, left, 0), self.shape)


@lru_cache(maxsize=256)
def dense_strides(shape: Shape) -> Shape:
    """An axis of size 1 has the stride 0, so that it broadcasts and equal views compare equal."""
    return tuple(
        0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)
    )


def at_rank(strides: Shape, rank: int) -> Shape:
    """The strides of a tensor that is broadcast to a higher rank."""
    return (0,) * (rank - len(strides)) + strides


@dataclass(frozen=True, slots=True)
class View:
    """A tensor of `dtype` within a buffer. Strides and the offset count stored elements."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def encoding(self) -> Encoding:
        return self.buffer.encoding

    def sliced(self, start: Sequence[int], shape: Sequence[int]) -> View:
        offset = self.offset + sum(i * step for i, step in zip(start, self.strides, strict=True))
        strides = tuple(0 if n == 1 else step for n, step in zip(shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=strides, offset=offset)

    def narrowed(self, axis: int, start: int, size: int) -> View:
        starts = [start if i == axis else 0 for i in range(len(self.shape))]
        return self.sliced(starts, (*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def transposed(self, perms: Sequence[int]) -> View:
        shape, strides = (tuple(old[i] for i in perms) for old in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reversed(self, axis: int) -> View:
        strides = tuple(-step if i == axis else step for i, step in enumerate(self.strides))
        offset = self.offset + (self.shape[axis] - 1) * self.strides[axis]
        return replace(self, strides=strides, offset=offset)

    def broadcast(self, shape: Shape) -> View:
        return replace(self, shape=shape, strides=at_rank(self.strides, len(shape)))

    def reshaped(self, shape: Shape) -> View | None:
        """None if no strides can walk the elements in that shape."""
        if (steps := reshaped_strides(self.shape, self.strides, shape)) is None:
            return None
        strides = tuple(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True))
        return replace(self, shape=shape, strides=strides)
