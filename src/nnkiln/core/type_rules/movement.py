"""The type rules of the ops that move elements or pick among them."""

from __future__ import annotations

import math

from nnkiln.core.checks import (
    ANY,
    MOST_COUNT,
    NARROW_OR_FLOAT,
    NUMBERS,
    WIDE,
    Rule,
    check_axis,
    check_choice,
    check_elements,
    check_ints,
    check_rank,
    check_same_dtype,
    listed,
)
from nnkiln.core.ops import (
    RESIZE_MODES,
    SCATTER_COMBINERS,
)
from nnkiln.errors import GraphError
from nnkiln.ir.types import (
    INT32,
    INT64,
    Shape,
    TensorType,
    is_float,
    limits,
)


def _concat(*parts: TensorType, axis: int) -> TensorType:
    if not parts:
        raise GraphError("needs at least one operand")
    check_same_dtype(*parts)
    first = parts[0]
    check_axis(axis, first)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if part.shape != (*before, *part.shape[axis : axis + 1], *after) or len(part.shape) <= axis:
            raise GraphError(f"{listed(first, part)} may differ only in the size of axis {axis}")
    return TensorType(first.dtype, (*before, sum(part.shape[axis] for part in parts), *after))


def _pad(x: TensorType, fill: TensorType, padding: tuple[Shape, ...]) -> TensorType:
    check_same_dtype(x, fill)
    if fill.size != 1:
        raise GraphError(f"fill must have one element, but is {fill}")
    if type(padding) is not tuple or len(padding) != len(x.shape):
        raise GraphError(f"padding must be a tuple with a pair per axis of {x}, not {padding!r}")
    for pair in padding:
        check_ints("the padding of an axis", pair, 2, 0)
    sizes = (size + sum(pair) for size, pair in zip(x.shape, padding, strict=True))
    return TensorType(x.dtype, tuple(sizes))


def _reshape(x: TensorType, shape: Shape) -> TensorType:
    check_ints("shape", shape, None, 0)
    if math.prod(shape) != x.size:
        raise GraphError(f"{x} has {x.size} elements, the shape {shape} has {math.prod(shape)}")
    return TensorType(x.dtype, shape)


def _reverse(x: TensorType, axis: int) -> TensorType:
    check_axis(axis, x)
    return TensorType(x.dtype, x.shape)


def _slice(x: TensorType, start: Shape, size: Shape) -> TensorType:
    check_ints("start", start, len(x.shape), 0)
    check_ints("size", size, len(x.shape), 0)
    if any(first + n > end for first, n, end in zip(start, size, x.shape, strict=True)):
        raise GraphError(f"a slice of size {size} at {start} does not lie within {x}")
    return TensorType(x.dtype, size)


def _tile(x: TensorType, multiples: Shape) -> TensorType:
    check_ints("multiples", multiples, len(x.shape), 0)
    return TensorType(x.dtype, tuple(n * m for n, m in zip(x.shape, multiples, strict=True)))


def _transpose(x: TensorType, perms: Shape) -> TensorType:
    check_ints("perms", perms, len(x.shape), 0, len(x.shape) - 1)
    if len(set(perms)) != len(perms):
        raise GraphError(f"perms must name each axis once, unlike {perms}")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in perms))


def _gather(values: TensorType, indices: TensorType) -> TensorType:
    check_rank("the values", values, 3)
    check_rank("the indices", indices, 2)
    check_elements("the indices", indices.dtype, WIDE)
    if values.shape[0] != indices.shape[0]:
        raise GraphError(f"the operands must be [N,K,C] and [N,W], not {listed(values, indices)}")
    return TensorType(values.dtype, (*indices.shape, values.shape[2]))


def _scatter(
    values: TensorType, indices: TensorType, updates: TensorType, combine: str
) -> TensorType:
    check_choice("combine", combine, SCATTER_COMBINERS)
    check_elements("the values", values.dtype, ANY if combine == "replace" else NUMBERS)
    expected = _gather(values, indices)
    if (updates.dtype, updates.shape) != (expected.dtype, expected.shape):
        raise GraphError(f"the updates must be {expected}, not {updates}")
    return TensorType(values.dtype, values.shape)


def _resize(x: TensorType, mode: str, scale: Shape, offset: Shape, border: Shape) -> TensorType:
    check_rank("the input", x, 4)
    check_choice("mode", mode, RESIZE_MODES)
    check_ints("the input's height and width", x.shape[1:3], 2, 1)
    check_ints("scale", scale, 4, 1)
    check_ints("offset", offset, 2, -MOST_COUNT)
    check_ints("border", border, 2, -MOST_COUNT)
    sizes = []
    for axis, size in enumerate(x.shape[1:3]):
        unit, step = scale[2 * axis : 2 * axis + 2]
        if offset[axis] < -unit or border[axis] >= unit:
            raise GraphError(
                f"offset {offset} and border {border} reach over a pixel outside at scale {scale}"
            )
        sizes.append(((size - 1) * unit - offset[axis] + border[axis]) // step + 1)
    dtype = x.dtype
    if mode == "bilinear" and not is_float(dtype):
        check_elements("the input", dtype, NARROW_OR_FLOAT)
        dtype = INT32 if dtype.itemsize == 1 else INT64
        if (scale[0] * scale[2]) << (8 * x.dtype.itemsize) > limits(dtype)[1]:
            raise GraphError(f"the numerators of scale {scale} may overflow {dtype}")
    return TensorType(dtype, (x.shape[0], *sizes, x.shape[3]))


RULES: dict[str, Rule] = {
    "concat": _concat,
    "pad": _pad,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "tile": _tile,
    "transpose": _transpose,
    "gather": _gather,
    "scatter": _scatter,
    "resize": _resize,
}
