"""Checked indices, and accesses that touch only the bytes that the indices choose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.ir.types import Array, Shape
from nnkiln.targets.ascend.opcodes.requirements import need
from nnkiln.targets.ascend.opcodes.table import Access
from nnkiln.targets.ascend.opcodes.vector_rules import (
    need_integer,
    resized,
)
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, Tile, bits

INDEX_TYPES = ("i32", "u32", "i64")


def expect(
    tile: Tile, what: str, types: Sequence[str] | None = None, shape: Sequence[int] | None = None
) -> None:
    """An operand that can be addressed by element, of one of those types and of that shape."""
    name = DTYPE_NAMES[tile.dtype]
    need(bits(tile.dtype) >= 8, f"{what} cannot be {name}, whose elements have no address")
    need(tile.layout == "nd", f"{what} must be row-major, not {tile.layout}")
    need(not types or name in types, f"{what} must be {' or '.join(types or ())}, not {name}")
    need(
        shape is None or tile.shape == tuple(shape),
        f"{what} must have the shape {list(shape or ())}, not {list(tile.shape)}",
    )


def expect_like(tile: Tile, what: str, model: Tile, shape: Sequence[int] | None = None) -> None:
    """Of the model's type, and of its shape unless another is given."""
    expect(tile, what, (DTYPE_NAMES[model.dtype],), model.shape if shape is None else shape)


def need_in_place(it: Instruction, target: Tile) -> None:
    expect(target, "the target")
    expect_like(it.output, "the result", target)
    places = {(tile.address, strides_of(tile), tile.rank) for tile in (target, it.output)}
    need(len(places) == 1, "the target is updated in place, so it must be the output too")


def need_count(it: Instruction, key: str, low: int = 1, high: int = 2**31 - 1) -> None:
    need_integer(it.attrs[key], key, low, high)


def checked(indices: Array, size: int, what: str = "index") -> Array:
    wide = indices.astype(np.int64)
    if (outside := wide[(wide < 0) | (wide >= size)]).size:
        raise ExecutionError(f"the {what} {outside[0]} is out of range: there are {size}")
    return wide


def strides_of(tile: Tile) -> Shape:
    return tuple(axis.outer for axis in tile.axes)


def sliced(tile: Tile, axis: int, start: int, count: int = 1) -> Tile:
    strides = strides_of(tile)
    return tile.viewed(resized(tile.shape, axis, count), strides, start * strides[axis])


def at(tile: Tile, *indices: int) -> Tile:
    """As tile[indices] in NumPy."""
    strides, depth = strides_of(tile), len(indices)
    offset = sum(int(i) * stride for i, stride in zip(indices, strides, strict=False))
    return tile.viewed(tile.shape[depth:], strides[depth:], offset)


def merged(tile: Tile, coordinates: Sequence[Array]) -> tuple[Tile, Array]:
    """Its first axes as a single one, and where on it the coordinates lie. They are checked."""
    strides, depth = strides_of(tile), len(coordinates)
    offsets = sum(
        checked(each, size) * stride
        for each, size, stride in zip(coordinates, tile.shape, strides, strict=False)
    )
    span = int(np.max(offsets, initial=0)) + 1
    return tile.viewed((span, *tile.shape[depth:]), (1, *strides[depth:])), np.asarray(offsets)


def read_slices(access: Access, tile: Tile, axis: int, indices: Array) -> Array:
    """As `np.take`."""
    distinct, places = np.unique(checked(indices, tile.shape[axis]), return_inverse=True)
    parts = [np.empty(resized(tile.shape, axis, 0), tile.dtype)]
    parts += (access.read(part) for _, part in _runs(tile, axis, distinct))
    return np.asarray(np.take(np.concatenate(parts, axis), places.reshape(indices.shape), axis))


def write_slices(
    access: Access, tile: Tile, axis: int, indices: Array, values: Array, atomic: str | None = None
) -> None:
    """In the order of the indices, so that the last of equal ones stays."""
    for chosen, part in _runs(tile, axis, checked(indices, tile.shape[axis]).ravel()):
        access.write(part, values[(*[slice(None)] * axis, chosen)], atomic)


def overwrite_scratch(access: Access, it: Instruction, results: int = 1) -> None:
    """Zeros go to the outputs after the first `results`."""
    for tile in it.outputs[results:]:
        access.write(tile, np.zeros(tile.shape, tile.dtype))


def _runs(tile: Tile, axis: int, indices: Array) -> Iterator[tuple[slice, Tile]]:
    """Indices that rise in equal steps are one access."""
    numbers, strides, start = indices.tolist(), strides_of(tile), 0
    while start < len(numbers):
        end = start + 1
        step = max(numbers[end] - numbers[start], 1) if end < len(numbers) else 1
        while end < len(numbers) and numbers[end] - numbers[end - 1] == step:
            end += 1
        shape = resized(tile.shape, axis, end - start)
        stepped = resized(strides, axis, step * strides[axis])
        yield slice(start, end), tile.viewed(shape, stepped, numbers[start] * strides[axis])
        start = end
