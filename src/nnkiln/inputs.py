"""Makes what a caller passes into the arrays that a program takes, or says why it cannot."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from nnkiln.errors import InputError
from nnkiln.ir.types import Array, DType, Shape, TensorType, is_float, limits


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """An input or an output of a model. real = scale * (stored - zero_point).

    Both are None unless the tensor is quantised as a whole. The `free_axes` can have any size, and
    `shape` holds the one that the file suggests. If the shape `is_open`, as in ONNX, the file
    suggests none and `shape` holds 1; such an axis can be empty, and even the rank can be unknown.
    """

    name: str
    shape: Shape
    dtype: DType
    scale: float | None = None
    zero_point: int | None = None
    free_axes: tuple[int, ...] = ()
    is_open: bool = field(default=False, repr=False)
    unknown_rank: bool = field(default=False, repr=False)
    axis_names: tuple[str, ...] = field(default=(), repr=False)  # "" for an axis without one

    def accepts(self, shape: Shape) -> bool:
        if self.unknown_rank:
            return True
        return len(shape) == len(self.shape) and all(
            size == wanted or (axis in self.free_axes and (size > 0 or self.is_open))
            for axis, (size, wanted) in enumerate(zip(shape, self.shape, strict=True))
        )


def real_values(stored: Array, tensor: TensorInfo) -> Array:
    if tensor.scale is None:
        return stored.astype(np.float64) if is_float(stored.dtype) else stored
    return (stored.astype(np.float64) - (tensor.zero_point or 0)) * tensor.scale


def conform(given: object, info: TensorInfo) -> Array:
    """A fresh, aligned and contiguous array of the input's type, with the values of `given`."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as error:
        raise InputError(f"input {info.name!r} cannot be made into an array: {error}") from None
    is_plain_python = isinstance(given, list | tuple | int | float)
    if array.dtype.kind not in "biufcV":
        raise InputError(
            f"input {info.name!r} must be an array of {info.dtype.name}, "
            f"but is a {type(given).__name__} that does not hold numbers"
        )
    if array.dtype.newbyteorder("=") != info.dtype and not (
        is_plain_python and _converts(array, info.dtype)
    ):
        held = f"holds values that {info.dtype.name} cannot"
        raise InputError(
            f"input {info.name!r} must be {info.dtype.name}, "
            f"but {held if is_plain_python else f'is {array.dtype.name}'}; "
            f"{_type_remedy(array.dtype, info)}"
        )
    if not info.accepts(array.shape):
        wanted = TensorType(info.dtype, info.shape, free_axes=info.free_axes)
        raise InputError(
            f"input {info.name!r} must be {wanted}, but has the shape {list(array.shape)}; "
            f"{_shape_remedy(array.shape, info)}"
        )
    copy = np.empty(array.shape, info.dtype)
    with np.errstate(over="ignore"):
        copy[...] = array
    return copy


def _converts(array: Array, dtype: DType) -> bool:
    """Python's numbers have no width: they may round to a float, but must fit an integer."""
    if array.dtype.kind not in "biuf":
        return False
    with np.errstate(invalid="ignore"):
        return is_float(dtype) or np.array_equal(array.astype(dtype), array)


def _type_remedy(given: DType, info: TensorInfo) -> str:
    convert = f"astype(np.{info.dtype.name})"
    if info.scale is None:
        return f"convert it with x.{convert} if that is what you mean"
    low, high = limits(info.dtype)
    quantised = f"it is quantised with scale {info.scale:.9g} and zero point {info.zero_point}"
    formula = (
        f"np.clip(np.round(x / {info.scale:.9g}) + {info.zero_point}, {low}, {high}).{convert}"
    )
    if is_float(given):
        return f"{quantised}, so pass {formula}"
    return f"{quantised}, so pass integers from {low} to {high}, or for real values x, {formula}"


def _shape_remedy(shape: Shape, info: TensorInfo) -> str:
    if 0 in shape and not info.is_open:
        return "pass at least one element"
    if info.accepts((1, *shape)):
        return "add the batch axis with x[None]"
    if len(shape) == 4 and info.accepts((shape[0], *shape[2:], shape[1])):
        return "put the channels last with x.transpose(0, 2, 3, 1)"
    if len(shape) == 4 and info.accepts((shape[0], shape[3], *shape[1:3])):
        return "put the channels first with x.transpose(0, 3, 1, 2)"
    if len(shape) == len(info.shape):
        return f"resize it, or compile with shapes={{{info.name!r}: {shape}}} if the model allows"
    return f"reshape it to {len(info.shape)} axes"
