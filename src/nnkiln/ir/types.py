"""The type of a tensor: its elements, its shape and what its integers stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
# Of a tensor whose type the file leaves to be found.
UNKNOWN: DType = np.dtype("V0")

# These come from ml_dtypes, which is imported only when a model uses one.
SMALL_FLOAT_NAMES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name in SMALL_FLOAT_NAMES)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation of axes that undoes this one."""
    return tuple(map(order.index, range(len(order))))


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    bits = 8 * dtype.itemsize
    if dtype.kind == "u":
        return 0, 2**bits - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


@dataclass(frozen=True, slots=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair, or one for each index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1


@dataclass(frozen=True, slots=True)
class TensorType:
    """Only the tensors of layer ops are quantised or have free axes.

    `shape` holds the size that the file suggests for each of the `free_axes`.
    """

    dtype: DType
    shape: Shape
    quantization: Quantization | None = None
    free_axes: tuple[int, ...] = ()
    # What a file notes besides, which is kept only so that it can be written again.
    recorded_range: tuple[tuple[float, ...], ...] = field(default=(), compare=False, repr=False)
    unknown_rank: bool = field(default=False, compare=False, repr=False)
    # The file suggests no size for the free axes, or no rank. `shape` holds 1 in their place.
    is_open: bool = field(default=False, compare=False, repr=False)
    axis_names: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        sizes = ("?" if axis in self.free_axes else str(n) for axis, n in enumerate(self.shape))
        return f"{self.dtype.name}[{','.join(sizes)}]"
