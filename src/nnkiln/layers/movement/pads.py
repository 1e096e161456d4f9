"""Ops that put a border around a tensor."""

from __future__ import annotations

from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.layers.common.axes import read_margins
from nnkiln.layers.movement.basics import (
    check_quantized_alike,
    flipped,
    for_every_type,
    joined,
    padded,
    scalar,
    stored_zero,
)
from nnkiln.layers.table import Layer, Operand, layer_op

_PAD_TYPES = for_every_type("T int32|int64|int16|int8|bool T -> T")
# How many elements at the edge the mirror image leaves out.
_MIRROR_GAPS = {"REFLECT": 1, "SYMMETRIC": 0}


@layer_op("PAD", "input paddings fill?", _PAD_TYPES)
@layer_op("PADV2", "input paddings fill?", _PAD_TYPES)
def pad(layer: Layer, x: Operand, paddings: Operand, fill: Operand | None) -> Value:
    if fill is None:
        element = stored_zero(layer.output)
    else:
        check_quantized_alike(fill, layer.output)
        element = scalar(layer.builder, fill)
    return padded(layer.builder, x.value, element, read_margins(paddings, len(x.shape)))


@layer_op("MIRROR_PAD", "input paddings", for_every_type("T int32|int64 -> T"), mode=_MIRROR_GAPS)
def mirror_pad(layer: Layer, x: Operand, paddings: Operand) -> Value:
    builder, mode, y = layer.builder, layer.options["mode"], x.value
    gap = _MIRROR_GAPS[mode]
    check_quantized_alike(x, layer.output)
    for axis, (before, after) in enumerate(read_margins(paddings, len(x.shape))):
        if not before and not after:
            continue
        size = x.shape[axis]
        if max(before, after) > size - gap:
            raise GraphError(
                f"axis {axis} of the shape {list(x.shape)} is too short to give "
                f"{max(before, after)} elements in the mode {mode}"
            )
        head = flipped(builder, sliced(builder, y, axis, gap, before), [axis])
        tail = flipped(builder, sliced(builder, y, axis, size - gap - after, after), [axis])
        y = joined(builder, [head, y, tail], axis)
    return y
