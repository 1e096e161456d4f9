"""Strided windows, which is how tensor instructions see memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from nnkiln.ir.types import Array, DType, Shape
from nnkiln.targets.strides import row_major_strides


@dataclass(frozen=True, slots=True)
class Window:
    """Elements around `address`. Strides count elements, and may be zero or negative.

    The bytes that it touches lie from `address + low` up to `address + high`.
    """

    address: int
    dtype: DType
    shape: Shape
    strides: Shape
    low: int = field(init=False)
    high: int = field(init=False)

    def __post_init__(self) -> None:
        # A stride that is never taken may be anything, so it is made harmless.
        is_empty = not self.size
        axes = list(zip(self.shape, self.strides, strict=True))
        strides = tuple(0 if is_empty or length == 1 else stride for length, stride in axes)
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, strides, strict=True)]
        low = sum(min(reach, 0) for reach in reaches)
        high = sum(max(reach, 0) for reach in reaches) + (not is_empty)
        object.__setattr__(self, "strides", strides)
        object.__setattr__(self, "low", low * self.dtype.itemsize)
        object.__setattr__(self, "high", high * self.dtype.itemsize)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, row_major_strides(self.shape), strict=True)
        return all(length == 1 or stride == dense for length, stride, dense in axes)

    def overlaps_itself(self) -> bool:
        axes = zip(map(abs, self.strides), self.shape, strict=True)
        reach = 0
        for stride, length in sorted(axis for axis in axes if axis[1] > 1 and self.size):
            if stride <= reach:
                is_crowded = self.high - self.low < self.size * self.dtype.itemsize
                return is_crowded or not stride or self._rows_meet()
            reach += stride * (length - 1)
        return False

    def _rows_meet(self) -> bool:
        """Compares whole rows along the longest axis, as there may be too many elements to list.

        Two rows meet if their starts are a whole number of strides apart, and fewer than a row has.
        """
        *others, (length, stride) = sorted(zip(self.shape, self.strides, strict=True))
        shape, strides = zip(*others, strict=True)
        places, lanes = np.divmod(Window(0, self.dtype, shape, strides).offsets().ravel(), stride)
        order = np.lexsort((places, lanes))
        return bool(np.any((np.diff(lanes[order]) == 0) & (np.diff(places[order]) < length)))

    def offsets(self) -> Array:
        """How many elements each one lies after the first."""
        steps = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        return np.asarray(sum(index * stride for index, stride in steps), np.int64)

    def view(self, buffer: Any, offset: int) -> Array:
        """The elements, given that `address` is at `offset` in a buffer that holds them all."""
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        return np.ndarray(self.shape, self.dtype, buffer, offset, strides)


class Typed(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


def dense_window(address: int, tensor: Typed) -> Window:
    return Window(address, tensor.dtype, tensor.shape, row_major_strides(tensor.shape))
