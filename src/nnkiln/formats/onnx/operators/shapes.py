"""Operators that report a tensor's shape, or that leave its elements as they are."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import BOOL, INT64
from nnkiln.layers.common.axes import MOST_AXES
from nnkiln.layers.movement.basics import broadcast_to


def given_list(t: Translation, operand: Value | None, name: str) -> tuple[int, ...] | None:
    """Integers that are an operand in later opsets, and an attribute in earlier ones."""
    return t.integers(name, None) if operand is None else t.known_integers(operand, name)


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    """In the order given. A negative axis counts from the end."""
    for axis in axes:
        if not -rank <= axis < rank:
            raise GraphError(f"there is no axis {axis} among {rank} axes")
    resolved = [axis % rank for axis in axes]
    if len(set(resolved)) < len(resolved):
        raise GraphError(f"the axes {list(axes)} name one twice")
    return resolved


def single(t: Translation, x: Value, role: str) -> Value:
    """As a scalar. Exporters often write a vector of one element in its place."""
    if x.type.size != 1:
        raise GraphError(f"the {role} must have one element, but is {x.type}")
    return t.builder.reshape(x, ())


def known_number(t: Translation, x: Value, role: str) -> int | float:
    single(t, x, role)
    number: int | float = t.known(x, role).item()
    return number


@onnx_op("Dropout", "data ratio? training_mode?", note="In training mode the ratio must be 0.")
def dropout(t: Translation, x: Value, ratio: Value | None, training: Value | None) -> list[Value]:
    is_training = training is not None and known_number(t, training, "training_mode")
    if is_training and (ratio is None or known_number(t, ratio, "ratio")):
        raise UnsupportedError("in training mode, which drops elements at random")
    kept = constant(1, BOOL if t.opset >= 10 else x.dtype)
    return [x, broadcast_to(t.builder, kept, x.shape)] if t.wants(1) else [x]


@onnx_op("Shape", "data")
def shape_of(t: Translation, x: Value) -> Value:
    return constant(x.shape[t.integer("start", 0) : t.integer("end", None)], INT64)


@onnx_op("Size", "data")
def size_of(t: Translation, x: Value) -> Value:
    return constant(x.type.size, INT64)


@onnx_op("Reshape", "data shape")
def reshape(t: Translation, x: Value, shape: Value) -> Value:
    wanted = t.known_integers(shape, "shape")
    if len(wanted) > MOST_AXES:
        raise GraphError(f"the new shape has {len(wanted)} axes; the limit is {MOST_AXES}")
    sizes = list(wanted)
    if not t.integer("allowzero", 0):
        if 0 in wanted[len(x.shape) :]:
            raise GraphError(f"a 0 in {sizes} copies a size that the shape {list(x.shape)} lacks")
        sizes = [size or x.shape[axis] for axis, size in enumerate(wanted)]
    if sizes.count(-1) == 1:
        # Beside a 0 any size would do. It is worked out as if there were no empty axes.
        counted = filter(None, x.shape) if 0 in sizes else x.shape
        sizes[sizes.index(-1)] = math.prod(counted) // -math.prod(filter(None, sizes))
    if min(wanted, default=0) < -1 or -1 in sizes or math.prod(sizes) != x.type.size:
        raise GraphError(f"the shape {list(x.shape)} cannot become {list(wanted)}")
    return t.builder.reshape(x, sizes)


@onnx_op("Flatten", "input")
def flatten(t: Translation, x: Value) -> Value:
    if abs(axis := t.integer("axis", 1)) > len(x.shape):
        raise GraphError(f"the shape {list(x.shape)} cannot be flattened at axis {axis}")
    return t.builder.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@onnx_op("Squeeze", "data axes?")
def squeeze(t: Translation, x: Value, axes: Value | None) -> Value:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = distinct_axes(given_list(t, axes, "axes") or ones, len(x.shape))
    if longer := set(dropped).difference(ones):
        raise GraphError(f"axis {min(longer)} of the shape {list(x.shape)} does not have size 1")
    return t.builder.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@onnx_op("Unsqueeze", "data axes?")
def unsqueeze(t: Translation, x: Value, axes: Value | None) -> Value:
    if (given := given_list(t, axes, "axes")) is None:
        raise GraphError("the axes are missing")
    sizes = list(x.shape)
    for axis in sorted(distinct_axes(given, len(x.shape) + len(given))):
        sizes.insert(axis, 1)
    return t.builder.reshape(x, sizes)
