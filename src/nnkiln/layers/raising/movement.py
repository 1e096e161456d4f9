"""Raises the ops that move elements. Quantised tensors pass through them with their scales."""

from __future__ import annotations

import numpy as np

from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import INT32, Shape
from nnkiln.layers.raising.raiser import Raiser, integers, raises

_NUMBERS = "float32 int8 uint8 int16 int32 int64"
_MOVED = f"{_NUMBERS} bool"


@raises("reshape", f"{_MOVED} float16 float64 uint16 uint32 uint64", keeps_scale=(0,))
def reshape(r: Raiser, node: Node, x: Value) -> Value:
    return r.reshape(x, node.output.shape)


@raises("transpose", _MOVED, keeps_scale=(0,))
def transpose(r: Raiser, node: Node, x: Value) -> Value:
    return r.transpose(x, node.attrs["perms"])


@raises("concat", _MOVED, keeps_scale=())
def concat(r: Raiser, node: Node, *parts: Value) -> Value:
    filled = [x for x in parts if x.type.size]
    if len(filled) == 1:
        return filled[0]
    return r.moved("CONCATENATION", node.output.shape, *filled, axis=node.attrs["axis"])


@raises("slice", _MOVED, keeps_scale=(0,))
def slice_(r: Raiser, node: Node, x: Value) -> Value:
    return sliced(r, x, node.attrs["start"], node.output.shape)


def sliced(r: Raiser, x: Value, start: Shape, size: Shape) -> Value:
    return x if size == x.shape else r.moved("SLICE", size, x, integers(start), integers(size))


@raises("pad", _NUMBERS, keeps_scale=())
def pad(r: Raiser, node: Node, x: Value, fill: Value) -> Value:
    return padded(r, x, node.attrs["padding"], fill)


def padded(r: Raiser, x: Value, amounts: list[Shape], fill: Value | None = None) -> Value:
    """A negative amount crops. Without a `fill`, the new cells stand for zero."""
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True))
    added = np.maximum(np.reshape(amounts, (-1, 2)), 0)
    if added.any():
        zero = x.type.quantization.zero_points[0] if x.type.quantization else 0
        grown = tuple((x.shape + added.sum(axis=1)).tolist())
        if fill is None or (fill.data is not None and fill.data.item() == zero):
            x = r.moved("PAD", grown, x, integers(added.tolist()))
        else:
            x = r.moved("PADV2", grown, x, integers(added.tolist()), r.reshape(fill, (1,)))
    return sliced(r, x, tuple(max(-before, 0) for before, _ in amounts), shape)


@raises("reverse", _MOVED, keeps_scale=(0,))
def reverse(r: Raiser, node: Node, x: Value) -> Value:
    return r.moved("REVERSE_V2", x.shape, x, integers([node.attrs["axis"]]))


@raises("tile", "float32 int8 uint8 int32 int64 bool", keeps_scale=(0,))
def tile(r: Raiser, node: Node, x: Value) -> Value:
    if x.shape == node.output.shape:
        return x
    return r.moved("TILE", node.output.shape, x, integers(node.attrs["multiples"]))


@raises("gather", _MOVED, keeps_scale=(0,))
def gather(r: Raiser, node: Node, values: Value, indices: Value) -> Value:
    batches, count, depth = node.output.shape
    if batches > 1:
        return r.moved("GATHER", node.output.shape, values, indices, axis=1, batch_dims=1)
    rows, flat = r.reshape(values, values.shape[1:]), r.reshape(indices, (count,))
    return r.reshape(r.moved("GATHER", (count, depth), rows, flat, axis=0), node.output.shape)


@raises("dynamic_update_slice", "float32 int8 int32 int64 bool", keeps_scale=(0, 1))
def update(r: Raiser, _: Node, x: Value, box: Value, start: Value) -> Value:
    return r.moved("DYNAMIC_UPDATE_SLICE", x.shape, x, box, r.cast(start, INT32))
