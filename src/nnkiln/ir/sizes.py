"""Arithmetic on sizes and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from nnkiln.ir.types import Shape

_Entry = TypeVar("_Entry")

CACHE_LINE = 64  # bytes, and the widest vector


def ceil_div(count: int, step: int) -> int:
    """The quotient, rounded up. Unlike one of floats, it is exact at any size."""
    return -(-count // step)


def rounded_up(count: int, step: int) -> int:
    """The least multiple of `step` that is at least `count`."""
    return ceil_div(count, step) * step


def resized(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """The shape with any number of sizes in the place of one axis, which is not negative."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def permuted(entries: Sequence[_Entry], order: Sequence[int]) -> tuple[_Entry, ...]:
    return tuple(entries[axis] for axis in order)
