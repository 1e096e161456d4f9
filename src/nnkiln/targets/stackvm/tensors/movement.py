"""Functions that move elements without changing them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import boxed, sliced, tiled
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import DType, Shape, is_float
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.movement.basics import broadcast_to, flipped, joined, padded
from nnkiln.layers.movement.slices import Span, take_spans
from nnkiln.targets.stackvm.tensors.table import (
    Number,
    Operation,
    Padding,
    defines,
    integer,
    real,
)


@defines("copy")
def copy(op: Operation, src: Number, dst: Number) -> None:
    op.write(dst, op.read(src, op.dtype(), "rshape", "rstride_src"))


@defines("broadcast")
def broadcast(op: Operation, src: Number, dst: Number) -> None:
    op.write(dst, broadcast_to(op.b, op.source(src), op.shape("rshape_dest")))


@defines("transpose")
def transpose(op: Operation, src: Number, dst: Number) -> None:
    op.write(dst, op.b.transpose(op.source(src), op.shape("rshape_perm")))


@defines("concat")
def concat(op: Operation, *popped: Number) -> None:
    *sources, dst = popped
    shape, lengths = op.shape("rshape_dest"), op.shape("rshape_dims")
    axis = resolve_axis(op["axis"], shape)
    if not lengths or len(lengths) != op["num_src"]:
        raise GraphError(f"{op['num_src']} inputs cannot have the lengths {list(lengths)}")
    parts = [
        op.read(src, op.dtype(), resized(shape, axis, n), integer(strides, "a register"))
        for n, src, strides in zip(lengths, sources[::2], sources[1::2], strict=True)
    ]
    op.write(dst, op.declared(joined(op.b, parts, axis)))


@defines("slice")
def slice_(op: Operation, src: Number, dst: Number) -> None:
    x = op.source(src)
    bounds = [op.shape(name) for name in ("rbegins", "rends", "rstrides")]
    if any(len(each) != len(x.shape) for each in bounds) or 0 in bounds[2]:
        raise GraphError(f"each axis of {x.type} needs a begin, an end and a step other than 0")
    op.write(dst, take_spans(op.b, x, list(map(_span, x.shape, *bounds))))


def _span(length: int, begin: int, end: int, step: int) -> Span:
    """Going forwards the end is unsigned, so a negative one lies beyond the last element."""
    if step > 0:
        end = length if end < 0 else min(end, length)
    count = max(-((begin - max(end, -1)) // step), 0)
    return Span(begin if count else 0, count, step)


def _scalar(value: Number, dtype: DType) -> Value:
    if is_float(dtype):
        return constant(real(value, "the padding's value"), dtype)
    bits = integer(value, "the padding's value") % 2**64
    return constant(np.array(bits, np.uint64).astype(dtype))


@defines("pad")
def pad(op: Operation, src: Number, dst: Number, value: Number) -> None:
    b, x, mode = op.b, op.source(src), op["pad_mode"]
    paddings, fill = op.paddings("rpaddings", len(x.shape)), _scalar(value, x.dtype)
    for axis, (_, _, interior) in enumerate(paddings):
        if interior:
            x = _dilated(b, x, axis, interior, fill)
    margins = [(max(before, 0), max(after, 0)) for before, after, _ in paddings]
    if mode == "constant":
        x = padded(b, x, fill, margins)
    else:
        for axis, margin in enumerate(margins):
            x = _extended(b, x, axis, *margin, mode) if any(margin) else x
    op.write(dst, _cropped(b, x, [[max(-n, 0) for n in padding] for padding in paddings]))


def _dilated(b: Builder, x: Value, axis: int, gap: int, fill: Value) -> Value:
    length = x.shape[axis]
    margins = [(0, gap if each == axis + 1 else 0) for each in range(len(x.shape) + 1)]
    rows = padded(b, b.reshape(x, resized(x.shape, axis, length, 1)), fill, margins)
    y = b.reshape(rows, resized(x.shape, axis, length * (gap + 1)))
    return sliced(b, y, axis, 0, max(y.shape[axis] - gap, 0))


def _extended(b: Builder, x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    length, skipped = x.shape[axis], int(mode == "reflect")
    if not length or (mode != "edge" and max(before, after) + skipped > length):
        raise GraphError(
            f"{mode} padding of {before} and {after} does not fit a length of {length}"
        )
    if mode == "edge":
        ends = [
            tiled(b, sliced(b, x, axis, place, 1), resized([1] * len(x.shape), axis, count))
            for place, count in ((0, before), (length - 1, after))
        ]
    else:
        spans = (skipped, before), (length - skipped - after, after)
        ends = [flipped(b, sliced(b, x, axis, *span), [axis]) for span in spans]
    return joined(b, [ends[0], x, ends[1]], axis)


def _cropped(b: Builder, x: Value, crops: Sequence[Sequence[int]]) -> Value:
    sizes = [n - crop[0] - crop[1] for n, crop in zip(x.shape, crops, strict=True)]
    return boxed(b, x, [crop[0] for crop in crops], sizes)


def _blocks(op: Operation, x: Value) -> tuple[Shape, int, list[Padding]]:
    """The block's shape, the first spatial axis, and margins for all the axes."""
    block = op.shape("rshape_block")
    first = len(x.shape) - len(block)
    if first < 1 or min(block, default=1) < 1:
        raise GraphError(f"{x.type} cannot have the blocks {list(block)}")
    margins = op.paddings("rpad_crops", len(block))
    if any(n < 0 for margin in margins for n in margin):
        raise GraphError(f"the margins cannot be negative, unlike {margins}")
    return block, first, [(0, 0)] * first + margins


@defines("batch_to_space")
def batch_to_space(op: Operation, src: Number, dst: Number) -> None:
    b, x = op.b, op.source(src)
    block, first, crops = _blocks(op, x)
    images, rest = divmod(x.shape[0], math.prod(block))
    if rest:
        raise GraphError(f"a batch of {x.shape[0]} does not divide into blocks of {list(block)}")
    count = len(block)
    pairs = (axis for index in range(count) for axis in (count + first + index, index))
    y = b.reshape(x, (*block, images, *x.shape[1:]))
    y = b.transpose(y, (*range(count, count + first), *pairs))
    lengths = (n * factor for n, factor in zip(x.shape[first:], block, strict=True))
    op.write(dst, _cropped(b, b.reshape(y, (images, *x.shape[1:first], *lengths)), crops))


@defines("space_to_batch")
def space_to_batch(op: Operation, src: Number, dst: Number) -> None:
    b, x = op.b, op.source(src)
    block, first, paddings = _blocks(op, x)
    x = padded(b, x, constant(0, x.dtype), [(each[0], each[1]) for each in paddings])
    splits = [(n // factor, factor) for n, factor in zip(x.shape[first:], block, strict=True)]
    if tuple(map(math.prod, splits)) != x.shape[first:]:
        raise GraphError(f"the padded input {x.type} does not divide into blocks of {list(block)}")
    y = b.reshape(x, (*x.shape[:first], *(n for split in splits for n in split)))
    end = len(y.shape)
    y = b.transpose(y, (*range(first + 1, end, 2), *range(first), *range(first, end, 2)))
    shape = x.shape[0] * math.prod(block), *y.shape[len(block) + 1 :]
    op.write(dst, b.reshape(y, shape), strides=None)
