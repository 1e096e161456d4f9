"""Reads and checks the axes and sizes that a file gives."""

from __future__ import annotations

import math
from collections.abc import Iterable

from nnkiln.core.checks import MOST_COUNT
from nnkiln.errors import GraphError
from nnkiln.ir.types import Shape
from nnkiln.layers.table import Operand

MOST_AXES = 32


def resolve_axis(axis: int, shape: Shape) -> int:
    """A negative axis counts from the end."""
    if not -len(shape) <= axis < len(shape):
        raise GraphError(f"there is no axis {axis} in the shape {list(shape)}")
    return axis % len(shape)


def resolve_axes(axes: Iterable[int], shape: Shape) -> frozenset[int]:
    """An axis may be repeated."""
    return frozenset(resolve_axis(axis, shape) for axis in set(axes))


def with_new_axis(shape: Shape, axis: int) -> tuple[Shape, int]:
    """The shape with a 1 inserted, and its place. A negative axis counts from the new end."""
    if not -len(shape) - 1 <= axis <= len(shape):
        raise GraphError(f"the shape {list(shape)} has no place for a new axis {axis}")
    axis %= len(shape) + 1
    return (*shape[:axis], 1, *shape[axis:]), axis


def check_shape(operand: Operand | None, *shape: int) -> None:
    """An absent operand passes."""
    if operand is not None and operand.shape != shape:
        raise GraphError(
            f"the {operand.role} must have the shape {list(shape)}, not {list(operand.shape)}"
        )


def check_least_rank(operand: Operand, rank: int) -> None:
    if len(operand.shape) < rank:
        raise GraphError(
            f"the {operand.role} must have {rank} or more axes, "
            f"but its shape is {list(operand.shape)}"
        )


def check_single(operand: Operand) -> None:
    if math.prod(operand.shape) != 1:
        raise GraphError(
            f"the {operand.role} must have one element, but its shape is {list(operand.shape)}"
        )


def check_one_for_each_axis(operand: Operand) -> int:
    """Returns the length of a vector that describes the axes of some tensor."""
    (length,) = operand.shape_of_rank(1)
    if length > MOST_AXES:
        raise GraphError(f"the {operand.role} has {length} entries; the limit is {MOST_AXES}")
    return length


def read_integer(operand: Operand) -> int:
    check_single(operand)
    return int(operand.constant().item())


def read_sizes(operand: Operand, least: int = 0) -> Shape:
    """The entries of an operand that is a shape, or that counts something along each axis."""
    check_one_for_each_axis(operand)
    sizes = operand.constant().tolist()
    if not all(least <= size <= MOST_COUNT for size in sizes):
        raise GraphError(
            f"the {operand.role} is {sizes}; its entries must be from {least} to {MOST_COUNT:,}"
        )
    return tuple(sizes)


def read_margins(operand: Operand, axes: int) -> list[tuple[int, int]]:
    """How much to add or to remove before and after each of so many axes."""
    check_shape(operand, axes, 2)
    margins = operand.constant()
    if (margins < 0).any():
        raise GraphError(f"the {operand.role} cannot be negative, unlike {margins.tolist()}")
    return [(int(before), int(after)) for before, after in margins]
