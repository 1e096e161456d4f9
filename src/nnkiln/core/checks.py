"""The checks that type rules are made of. Each raises a GraphError with the rule and the values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkiln.core.ops import REQUIRED, Signature
from nnkiln.errors import GraphError
from nnkiln.ir.types import (
    BOOL,
    INT32,
    INT64,
    DType,
    Shape,
    TensorType,
    is_float,
    is_integer,
    limits,
)
from nnkiln.limits import in_force, refuse

Rule: TypeAlias = Callable[..., TensorType | tuple[TensorType, ...]]

# Attributes that count elements fit an int32, so that index arithmetic cannot overflow an int64.
MOST_COUNT = 2**31 - 1
_MOST_BYTES = 2**56
_MOST_AXES = 32  # as many as NumPy can broadcast


class Elements(NamedTuple):
    """A set of element types."""

    description: str
    includes: Callable[[DType], bool]


def _is_number(dtype: DType) -> bool:
    return is_integer(dtype) or (is_float(dtype) and dtype.itemsize <= 8)


def _is_narrow(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize <= 2


ANY = Elements("bool, integer or float", lambda t: t.isnative and (_is_number(t) or t == BOOL))
NUMBERS = Elements("integer or float", _is_number)
INTEGERS = Elements("integer", is_integer)
SIGNED = Elements("signed integer", lambda t: t.kind == "i")
NARROW = Elements("8- or 16-bit integer", _is_narrow)
NARROW_OR_FLOAT = Elements("8- or 16-bit integer or float", lambda t: _is_narrow(t) or is_float(t))
WIDE = Elements("int32 or int64", lambda t: t in (INT32, INT64))
FLOATS = Elements("float", is_float)
BOOLS = Elements("bool", lambda t: t == BOOL)


def check_signature(signature: Signature, operand_count: int, attrs: Mapping[str, Any]) -> None:
    names = signature.operands
    if operand_count != len(names) and not names[-1].endswith("..."):
        raise GraphError(f"takes {len(names)} operands ({', '.join(names)}), not {operand_count}")
    for name in attrs:
        if name not in signature.attrs:
            known = ", ".join(signature.attrs) or "none"
            raise GraphError(f"has no attribute {name!r} (its attributes: {known})")
    for name in signature.attrs:
        if attrs.get(name, REQUIRED) is REQUIRED:
            raise GraphError(f"needs the attribute {name}")


def check_tensor(tensor: TensorType) -> None:
    """What holds for every tensor of a core graph."""
    check_elements("a tensor", tensor.dtype, ANY)
    if len(tensor.shape) > _MOST_AXES:
        raise GraphError(f"a tensor has at most {_MOST_AXES} axes, not {len(tensor.shape)}")
    extent = tensor.dtype.itemsize
    for size in tensor.shape:
        if type(size) is not int or size < 0:
            raise GraphError(f"sizes must be ints and not negative, unlike {tensor.shape!r}")
        extent *= size or 1  # the strides of an empty tensor must not overflow either
    if extent > _MOST_BYTES:
        raise GraphError(f"{tensor} is too large to address")
    if extent > in_force().tensor_bytes and tensor.size:
        if tensor.size > MOST_COUNT:  # No layer may give that, so a higher limit would not help.
            raise GraphError(f"a tensor is {tensor}, which has over {MOST_COUNT:,} elements")
        refuse("tensor_bytes", extent, f"the bytes of a tensor of {tensor}")


def check_elements(what: str, dtype: DType, allowed: Elements) -> None:
    if not allowed.includes(dtype):
        raise GraphError(f"{what} must be {allowed.description}, not {dtype}")


def check_same_dtype(*tensors: TensorType) -> None:
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
        raise GraphError(f"the operands must have one element type, not {listed(*tensors)}")


def check_rank(what: str, tensor: TensorType, rank: int) -> None:
    if len(tensor.shape) != rank:
        raise GraphError(f"{what} must have {rank} axes, but is {tensor}")


def check_int(name: str, value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise GraphError(f"{name} must be an int from {least} to {most}, not {value!r}")


def check_ints(
    name: str, values: Any, count: int | None, least: int, most: int = MOST_COUNT
) -> None:
    if (
        type(values) is not tuple
        or count not in (None, len(values))
        or not all(type(value) is int and least <= value <= most for value in values)
    ):
        ints = "ints" if count is None else f"{count} ints"
        raise GraphError(f"{name} must be a tuple of {ints} from {least} to {most}, not {values!r}")


def check_axis(axis: Any, tensor: TensorType) -> None:
    if type(axis) is not int or not 0 <= axis < len(tensor.shape):
        raise GraphError(f"{tensor} has no axis {axis!r}")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise GraphError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise GraphError(f"{name} must be a {kind.__name__}, not {value!r}")


def check_dtype_attribute(dtype: Any, allowed: Elements) -> None:
    check_instance("dtype", dtype, np.dtype)
    check_elements("dtype", dtype, allowed)


def check_zero_point(name: str, value: Any, dtype: DType) -> None:
    if is_integer(dtype):
        check_int(name, value, *limits(dtype))
    elif type(value) is not int or value != 0:
        raise GraphError(f"{name} must be 0 for {dtype}, not {value!r}")


def broadcast(*tensors: TensorType) -> Shape:
    shape = tensors[0].shape
    for tensor in tensors[1:]:
        if tensor.shape == shape or not tensor.shape:
            continue
        rank = max(len(shape), len(tensor.shape))
        left, right = ((1,) * (rank - len(sizes)) + sizes for sizes in (shape, tensor.shape))
        pairs = list(zip(left, right, strict=True))
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise GraphError(f"the shapes of {listed(*tensors)} do not broadcast")
        shape = tuple(b if a == 1 else a for a, b in pairs)
    return shape


def listed(*tensors: TensorType) -> str:
    return " and ".join(map(str, tensors)) or "nothing"
