"""Weights that a file stores sparse, packed or in blocks. Each becomes a plain dense constant.

A reader makes a virtual node for such a tensor, whose first operand is the stored bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnkiln.core.builder import spend_on_constant
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import FLOAT16, FLOAT32, INT8, INT64, UINT8, Array, DType, Shape
from nnkiln.layers.table import Layer, Operand, core_dtype, for_each, layer_op

PACKED_BITS = {"int2": 2, "int4": 4, "uint4": 4}


class _GgmlLayout(NamedTuple):
    """A block is some float16 numbers, the first of them a scale, and then 32 integers."""

    floats: int
    bits: int
    zero_point: int = 0
    adds_second_float: bool = False


_GGML_BLOCK = 32
_GGML_LAYOUTS = {
    "GGML_Q4_0": _GgmlLayout(floats=1, bits=4, zero_point=8),
    "GGML_Q4_1": _GgmlLayout(floats=2, bits=4, adds_second_float=True),
    "GGML_Q8_0": _GgmlLayout(floats=1, bits=8),
    "GGML_Q8_1": _GgmlLayout(floats=2, bits=8),  # the second float is the block's sum
}


@layer_op("PACKED_CONSTANT", "bytes", ["uint8 -> int2|int4|uint4"], note="Weights under 8 bits.")
def packed_constant(layer: Layer, stored: Operand) -> Value:
    shape = layer.options["shape"]
    values = _elements(stored.constant(), layer.output.dtype, math.prod(shape))
    return constant(values.reshape(shape))


@layer_op(
    "GGML_CONSTANT",
    "bytes",
    ["uint8 -> float32"],
    note="Circle's GGML weights. They are expanded exactly, and products with them are in float32.",
    layout=tuple(_GGML_LAYOUTS),
)
def ggml_constant(layer: Layer, stored: Operand) -> Value:
    return constant(ggml_values(stored.constant(), layer.options["layout"], layer.options["shape"]))


@layer_op(
    "BLOCKWISE_CONSTANT",
    "bytes scales zero_points?",
    ["uint8 float16|float32 int8|uint8|int32|int64 -> float32"],
    note="Weights with a scale for each block of the last axis. They are expanded exactly. "
    "As in LiteRT, FULLY_CONNECTED rounds its input to 8 bits to meet them.",
)
def blockwise_constant(
    layer: Layer, stored: Operand, scales: Operand, zero_points: Operand | None
) -> Value:
    shape, dtype, size = (layer.options[key] for key in ("shape", "stored_type", "block_size"))
    if layer.options["block_shape"]:
        raise UnsupportedError("with blocks along several axes")
    if core_dtype(dtype) not in (INT8, UINT8):
        raise UnsupportedError(f"with weights of the type {dtype.name}")
    _check_blocks(shape, size)
    blocks = _elements(stored.constant(), dtype, math.prod(shape)).reshape(-1, size)
    offsets = _one_per_block(zero_points, len(blocks)) if zero_points else 0
    with np.errstate(all="ignore"):
        values = (blocks.astype(FLOAT32) - offsets) * _one_per_block(scales, len(blocks))
    return constant(values.reshape(shape))


@layer_op(
    "SPARSE_CONSTANT",
    "bytes levels?...",
    ["uint8 int32|uint16|uint8... -> float32|float16|int8|uint8|int16|int32|int4"],
    note="Sparse weights, in any traversal order and with any blocks. They are made dense.",
)
def sparse_constant(layer: Layer, stored: Operand, *vectors: Operand | None) -> Value:
    shape, order, block_map, dense_sizes = (
        layer.options[key] for key in ("shape", "traversal_order", "block_map", "dense_sizes")
    )
    size = math.prod(shape)
    spend_on_constant(size * layer.output.dtype.itemsize)  # A few bytes can describe any size.
    sizes = _level_sizes(shape, order, block_map, dense_sizes)
    positions = _stored_positions(sizes, dense_sizes, [x.constant() for x in vectors if x])
    values = _elements(stored.constant(), layer.output.dtype, len(positions))
    dense = np.zeros(size, values.dtype)
    dense[positions] = values
    # Each axis is followed by the axis within its blocks, so that a reshape merges the two.
    owners = [*range(len(shape)), *block_map]
    axes = sorted(range(len(order)), key=lambda level: (owners[order[level]], order[level]))
    return constant(np.ascontiguousarray(dense.reshape(sizes).transpose(axes)).reshape(shape))


@layer_op("DENSIFY", "input", for_each("T -> T", "float32 float16 int8"))
def densify(_: Layer, x: Operand) -> Value:
    return x.value


def ggml_values(stored: Array, layout_name: str, shape: Shape) -> Array:
    layout = _GGML_LAYOUTS[layout_name]
    _check_blocks(shape, _GGML_BLOCK)
    header = layout.floats * FLOAT16.itemsize
    width = header + _GGML_BLOCK * layout.bits // 8
    blocks = _first_bytes(stored, math.prod(shape) // _GGML_BLOCK * width).reshape(-1, width)
    floats, body = blocks[:, :header].copy().view(FLOAT16).astype(FLOAT32), blocks[:, header:]
    integers = body.view(INT8) if layout.bits == 8 else np.hstack([body & 15, body >> 4])
    values: Array = integers.astype(FLOAT32)
    values -= layout.zero_point
    with np.errstate(all="ignore"):
        values *= floats[:, :1]
        if layout.adds_second_float:
            values += floats[:, 1:]
    return values.reshape(shape)


def stored_bytes(data: Array) -> Array:
    """How a dense constant is stored. Narrow integers fill each byte from its lowest bit."""
    bits = PACKED_BITS.get(data.dtype.name)
    if bits is None:
        return np.ascontiguousarray(data).reshape(-1).view(UINT8)
    fields = data.astype(INT8).reshape(-1).view(UINT8) & (2**bits - 1)
    fields = np.pad(fields, (0, -fields.size % (8 // bits))).reshape(-1, 8 // bits)
    packed: Array = np.bitwise_or.reduce(fields << np.arange(0, 8, bits, dtype=UINT8), axis=1)
    return packed


def _elements(stored: Array, dtype: DType, count: int) -> Array:
    held, bits = core_dtype(dtype), PACKED_BITS.get(dtype.name)
    if bits is None:
        return _first_bytes(stored, count * dtype.itemsize).view(held)
    packed = _first_bytes(stored, ceil_div(count * bits, 8))
    # Each field goes to the top of a byte, so that the shift back extends its sign.
    topmost = np.stack([packed << shift for shift in range(8 - bits, -1, -bits)], axis=1)
    values: Array = topmost.view(held).reshape(-1)[:count] >> (8 - bits)
    return values


def _first_bytes(stored: Array, count: int) -> Array:
    if stored.size < count:
        raise GraphError(f"the weights take {count:,} bytes, but their buffer has {stored.size:,}")
    return stored[:count]


def _check_blocks(shape: Shape, size: int) -> None:
    if size < 1 or not shape or shape[-1] % size:
        raise GraphError(f"the last axis of the weights {list(shape)} is not blocks of {size}")


def _one_per_block(operand: Operand, blocks: int) -> Array:
    if operand.value.type.size != blocks:
        raise GraphError(f"there are {operand.value.type.size} {operand.role} for {blocks} blocks")
    return operand.constant().astype(FLOAT32).reshape(blocks, 1)


def _level_sizes(
    shape: Shape, order: Shape, block_map: Shape, dense_sizes: Sequence[int | None]
) -> list[int]:
    """The length of each level. The axes are numbered first, and then the axes within blocks."""
    rank, levels = len(shape), len(shape) + len(block_map)
    if sorted(order) != list(range(levels)) or len(dense_sizes) != levels:
        raise GraphError(
            f"sparse weights with {levels} levels have the traversal order {list(order)} "
            f"and {len(dense_sizes)} descriptions"
        )
    if len(set(block_map) & set(range(rank))) != len(block_map):
        raise GraphError(f"sparse weights {list(shape)} have the block map {list(block_map)}")
    sizes = list(shape)
    for block_axis, axis in enumerate(block_map, start=rank):
        block = dense_sizes[order.index(block_axis)]
        if block is None or block < 1 or shape[axis] % block:
            raise GraphError(f"axis {axis} of sparse weights {list(shape)} has blocks of {block}")
        sizes[axis] //= block
        sizes.append(block)
    return [sizes[axis] for axis in order]


def _stored_positions(
    sizes: Sequence[int], dense_sizes: Sequence[int | None], vectors: Sequence[Array]
) -> Array:
    """Where each stored value goes, in a flat tensor whose axes are the levels."""
    positions: Array = np.zeros(1 if all(sizes) else 0, INT64)
    remaining = (vector.astype(INT64) for vector in vectors)
    for level, (size, dense_size) in enumerate(zip(sizes, dense_sizes, strict=True)):
        if not len(positions):
            break
        if dense_size == size:
            positions = np.add.outer(positions * size, np.arange(size)).reshape(-1)
            continue
        if dense_size is not None:
            raise GraphError(f"level {level} of sparse weights has size {dense_size}, not {size}")
        segments, indices = next(remaining), next(remaining)
        counts = np.diff(segments)
        if (
            len(counts) != len(positions)
            or (segments[0], segments[-1]) != (0, len(indices))
            or not np.all((counts >= 0) & (counts <= size))
            or not np.all((indices >= 0) & (indices < size))
        ):
            raise GraphError(f"level {level} of sparse weights has impossible segments or indices")
        positions = np.repeat(positions * size, counts) + indices
    return positions
