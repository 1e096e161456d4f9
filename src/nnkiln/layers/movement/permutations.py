"""Ops that put a tensor's elements in another order."""

from __future__ import annotations

import itertools
import math

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import boxed
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import Shape, inverse_order
from nnkiln.layers.common.axes import (
    check_least_rank,
    check_shape,
    read_margins,
    read_sizes,
    resolve_axes,
    resolve_axis,
)
from nnkiln.layers.movement.basics import (
    check_between,
    flipped,
    for_every_type,
    padded,
    positions,
    stored_zero,
)
from nnkiln.layers.table import Layer, Operand, layer_op

_SWAP_THE_MIDDLE_AXES = (0, 1, 3, 2, 4, 5)
_BATCH_TYPES = for_every_type("T int32|int64 int32|int64 -> T")


@layer_op("TRANSPOSE", "input permutation", for_every_type("T int32|int64 -> T"))
def transpose(layer: Layer, x: Operand, permutation: Operand) -> Value:
    check_shape(permutation, len(x.shape))
    given = permutation.constant().tolist()
    order = [resolve_axis(axis, x.shape) for axis in given]
    if len(set(order)) < len(order):
        raise GraphError(f"the permutation {given} repeats an axis")
    return layer.builder.transpose(x.value, order)


@layer_op("REVERSE_V2", "input axes", for_every_type("T int32|int64 -> T"))
def reverse(layer: Layer, x: Operand, axes: Operand) -> Value:
    (count,) = axes.shape_of_rank(1)
    chosen = resolve_axes(axes.constant().tolist(), x.shape)
    if len(chosen) < count:
        raise GraphError(f"an axis of the shape {list(x.shape)} is named twice")
    return flipped(layer.builder, x.value, chosen)


@layer_op(
    "REVERSE_SEQUENCE",
    "input lengths",
    for_every_type("T int32|int64 -> T"),
    note="A negative length is an error; LiteRT takes it as 0.",
)
def reverse_sequence(layer: Layer, x: Operand, lengths: Operand) -> Value:
    builder = layer.builder
    leading = [resolve_axis(layer.options.get(n, 0), x.shape) for n in ("batch_dim", "seq_dim")]
    if leading[0] == leading[1]:
        raise GraphError(f"batch_dim and seq_dim are both {leading[0]}")
    order = [*leading, *(axis for axis in range(len(x.shape)) if axis not in leading)]
    moved = builder.transpose(x.value, order)
    batch, steps, *others = moved.shape
    check_shape(lengths, batch)
    rows = builder.reshape(moved, [batch, steps, math.prod(others)])

    ends = builder.reshape(lengths.value, [batch, 1])
    check_between(builder, ends, 0, steps, f"the lengths must be from 0 to {steps}")
    step = positions(builder, steps, ends.dtype)
    mirrored = builder.op("sub", ends, builder.op("add", step, 1))
    sources = builder.op("select", builder.op("greater", ends, step), mirrored, step)
    y = builder.reshape(builder.op("gather", rows, sources), moved.shape)
    return builder.transpose(y, inverse_order(order))


@layer_op("DEPTH_TO_SPACE", "input", for_every_type("T -> T"))
def depth_to_space(layer: Layer, x: Operand) -> Value:
    batch, height, width, channels = x.shape_of_rank(4)
    (block,) = layer.positive("block_size")
    depth = _divided(channels, block * block, "channels")
    split = (batch, height, width, block, block, depth)
    shape = (batch, height * block, width * block, depth)
    return _regrouped(layer.builder, x.value, split, _SWAP_THE_MIDDLE_AXES, shape)


@layer_op("SPACE_TO_DEPTH", "input", for_every_type("T -> T"))
def space_to_depth(layer: Layer, x: Operand) -> Value:
    batch, height, width, channels = x.shape_of_rank(4)
    (block,) = layer.positive("block_size")
    rows, columns = _divided(height, block, "rows"), _divided(width, block, "columns")
    split = (batch, rows, block, columns, block, channels)
    shape = (batch, rows, columns, block * block * channels)
    return _regrouped(layer.builder, x.value, split, _SWAP_THE_MIDDLE_AXES, shape)


@layer_op(
    "SPACE_TO_BATCH_ND",
    "input block_shape paddings",
    _BATCH_TYPES,
    note="Pads with the zero point under either rounding, although TFLite Micro pads with 0.",
)
def space_to_batch(layer: Layer, x: Operand, block_shape: Operand, paddings: Operand) -> Value:
    block, margins, others = _blocks(x, block_shape, paddings)
    y = padded(layer.builder, x.value, stored_zero(layer.output), margins)
    spatial = zip(y.shape[1:], block, strict=False)
    counts = [_divided(size, side, "padded cells of an axis") for size, side in spatial]
    split = (x.shape[0], *itertools.chain(*zip(counts, block, strict=True)), math.prod(others))
    shape = (math.prod(block) * x.shape[0], *counts, *others)
    return _regrouped(layer.builder, y, split, _blocks_first(len(block)), shape)


@layer_op("BATCH_TO_SPACE_ND", "input block_shape crops", _BATCH_TYPES)
def batch_to_space(layer: Layer, x: Operand, block_shape: Operand, crops: Operand) -> Value:
    block, margins, others = _blocks(x, block_shape, crops)
    batch = _divided(x.shape[0], math.prod(block), "batch items")
    counts = x.shape[1 : 1 + len(block)]
    split = (*block, batch, *counts, math.prod(others))
    shape = (batch, *(count * side for count, side in zip(counts, block, strict=True)), *others)
    kept = [size - sum(margin) for size, margin in zip(shape, margins, strict=True)]
    if min(kept) < 0:
        raise GraphError(f"the crops {crops.constant().tolist()} exceed the shape {list(shape)}")
    y = _regrouped(layer.builder, x.value, split, inverse_order(_blocks_first(len(block))), shape)
    return boxed(layer.builder, y, [before for before, _ in margins], kept)


def _blocks(
    x: Operand, block_shape: Operand, margins: Operand
) -> tuple[Shape, list[tuple[int, int]], Shape]:
    """The block, a margin for every axis of x, and the sizes of the axes after the block's."""
    block = read_sizes(block_shape, least=1)
    check_least_rank(x, 1 + len(block))
    others = x.shape[1 + len(block) :]
    return block, [(0, 0), *read_margins(margins, len(block)), *[(0, 0)] * len(others)], others


def _blocks_first(axes: int) -> Shape:
    """The order that turns [batch, count, side, count, side, ..., rest] into sides first."""
    sides, counts = range(2, 2 * axes + 1, 2), range(1, 2 * axes, 2)
    return (*sides, 0, *counts, 2 * axes + 1)


def _divided(count: int, group: int, things: str) -> int:
    if count % group:
        raise GraphError(f"{count} {things} do not make whole blocks of {group}")
    return count // group


def _regrouped(builder: Builder, x: Value, split: Shape, order: Shape, shape: Shape) -> Value:
    return builder.reshape(builder.transpose(builder.reshape(x, split), order), shape)
