"""Ops that join tensors along an axis, or cut one into several."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import FLOAT32, FLOAT64, INT8, UINT8, limits
from nnkiln.layers.common.axes import check_shape, read_integer, resolve_axis, with_new_axis
from nnkiln.layers.movement.basics import are_quantized_alike, for_every_type, joined
from nnkiln.layers.table import Layer, Operand, layer_op

_RESCALING = (
    "An 8-bit input that is not quantised like the output is rescaled in float32, without a fused "
    "multiply-add. LiteRT does that for CONCATENATION of uint8, and refuses the rest."
)


@layer_op(
    "CONCATENATION",
    "inputs...",
    for_every_type("T... -> T"),
    note=_RESCALING,
    fused_activation_function=("NONE",),
)
def concatenation(layer: Layer, *parts: Operand) -> Value:
    values = _quantized_like_the_output(layer, parts)
    if not any(value.shape for value in values):  # Scalars join into a vector.
        values = [layer.builder.reshape(value, [1]) for value in values]
    first = values[0].shape
    axis = resolve_axis(layer.options.get("axis", 0), first)
    for shape in (value.shape for value in values):
        if len(shape) != len(first) or resized(shape, axis) != resized(first, axis):
            raise GraphError(
                f"the shapes {list(first)} and {list(shape)} may differ only along axis {axis}"
            )
    return joined(layer.builder, values, axis)


@layer_op("PACK", "inputs...", for_every_type("T... -> T"), note=_RESCALING)
def pack(layer: Layer, *parts: Operand) -> Value:
    values = _quantized_like_the_output(layer, parts)
    _check_count(layer, "values_count", len(values), "inputs")
    for part in parts:
        check_shape(part, *parts[0].shape)
    shape, axis = with_new_axis(parts[0].shape, layer.options.get("axis", 0))
    return joined(layer.builder, [layer.builder.reshape(value, shape) for value in values], axis)


@layer_op("UNPACK", "input", for_every_type("T -> T..."))
def unpack(layer: Layer, x: Operand) -> list[Value]:
    count = _check_count(layer, "num", len(layer.results), "results")
    axis = resolve_axis(layer.options.get("axis", 0), x.shape)
    parts = _cut(layer, x, axis, [1] * count)
    return [layer.builder.reshape(part, resized(x.shape, axis)) for part in parts]


@layer_op("SPLIT", "axis input", for_every_type("int32 T -> T..."))
def split(layer: Layer, axis: Operand, x: Operand) -> list[Value]:
    layer.positive("num_splits")
    count = _check_count(layer, "num_splits", len(layer.results), "results")
    along = resolve_axis(read_integer(axis), x.shape)
    return _cut(layer, x, along, [x.shape[along] // count] * count)


@layer_op("SPLIT_V", "input sizes axis", for_every_type("T int32|int64 int32 -> T..."))
def split_v(layer: Layer, x: Operand, sizes: Operand, axis: Operand) -> list[Value]:
    check_shape(sizes, _check_count(layer, "num_splits", len(layer.results), "results"))
    along = resolve_axis(read_integer(axis), x.shape)
    lengths = sizes.constant().tolist()
    if lengths.count(-1) == 1 and (rest := x.shape[along] - sum(lengths) - 1) >= 0:
        lengths[lengths.index(-1)] = rest
    return _cut(layer, x, along, lengths)


def _check_count(layer: Layer, option: str, count: int, things: str) -> int:
    if (stated := layer.options.get(option, 0)) != count:
        raise GraphError(f"{option} is {stated}, but it has {count} {things}")
    return count


def _cut(layer: Layer, x: Operand, axis: int, lengths: Sequence[int]) -> list[Value]:
    if min(lengths, default=0) < 0 or sum(lengths) != x.shape[axis]:
        raise GraphError(
            f"axis {axis} of the shape {list(x.shape)} cannot be cut into {list(lengths)}"
        )
    starts = itertools.accumulate(lengths, initial=0)
    return [
        sliced(layer.builder, x.value, axis, *cut) for cut in zip(starts, lengths, strict=False)
    ]


def _quantized_like_the_output(layer: Layer, parts: Sequence[Operand]) -> list[Value]:
    return [
        _rescaled(layer, part)
        if part.dtype in (INT8, UINT8) and not are_quantized_alike(part, layer.output)
        else part.value
        for part in parts
    ]


def _rescaled(layer: Layer, x: Operand) -> Value:
    low, high = limits(x.dtype)
    with np.errstate(all="ignore"):
        ratio = np.float32(x.scale) * (np.float32(1) / np.float32(layer.output.scale))
        steps = np.arange(low, high + 1, dtype=FLOAT32) * ratio + np.float32(-x.zero_point) * ratio
    if not np.isfinite(steps).all():
        raise GraphError(f"the scales {x.scale:g} and {layer.output.scale:g} are too far apart")
    nearest = np.trunc(steps.astype(FLOAT64) + np.copysign(0.5, steps))
    table = np.clip(nearest + layer.output.zero_point, low, high).astype(x.dtype)
    return layer.builder.op("table", x.value, constant(table))
