"""Checks on the operands of products, normalisations and the operators over sequences."""

from __future__ import annotations

from nnkiln.core.checks import FLOATS, check_elements, check_same_dtype
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import Shape


def check_floats(*operands: Value | None) -> None:
    """Those that are present must have one float type."""
    types = [x.type for x in operands if x]
    check_elements("the operands", types[0].dtype, FLOATS)
    check_same_dtype(*types)


def check_shape(role: str, x: Value | None, *shape: int) -> None:
    """An absent operand passes."""
    if x and x.shape != shape:
        raise GraphError(f"the {role} must have the shape {list(shape)}, not {list(x.shape)}")


def check_broadcasts_to(role: str, x: Value, shape: Shape) -> None:
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(x.shape) > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise GraphError(f"the {role} is {x.type}, which does not broadcast to {list(shape)}")
