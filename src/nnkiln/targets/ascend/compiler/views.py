"""Strided views of GM. Reshaping, slicing, transposing and broadcasting move no data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from nnkiln.ir.types import Shape
from nnkiln.targets.ascend.tiles import Tile
from nnkiln.targets.strides import reshaped_strides


def strides_of(tile: Tile) -> Shape:
    """An axis of size 1 has the stride 0, so that it broadcasts."""
    return tuple(axis.outer if n > 1 else 0 for n, axis in zip(tile.shape, tile.axes, strict=True))


def transposed(tile: Tile, perms: Sequence[int]) -> Tile:
    strides = strides_of(tile)
    return tile.viewed([tile.shape[axis] for axis in perms], [strides[axis] for axis in perms])


def broadcast(tile: Tile, shape: Sequence[int]) -> Tile:
    return tile.viewed(shape, (0,) * (len(shape) - len(tile.shape)) + strides_of(tile))


def narrowed(tile: Tile, axis: int, start: int, size: int) -> Tile:
    starts = [start if i == axis else 0 for i in range(len(tile.shape))]
    return tile.part(starts, (*tile.shape[:axis], size, *tile.shape[axis + 1 :]))


def reshaped(tile: Tile, shape: Sequence[int]) -> Tile | None:
    """None if no strides can walk the elements in that shape."""
    strides = reshaped_strides(tile.shape, strides_of(tile), shape)
    return None if strides is None else tile.viewed(shape, strides)


def merged(*tiles: Tile) -> list[Tile]:
    """Tiles of one shape, under the fewest axes that all of them allow, but at least one."""
    axes: list[tuple[int, Shape]] = []
    for size, *steps in zip(tiles[0].shape, *map(strides_of, tiles), strict=True):
        if axes and axes[-1][1] == tuple(size * step for step in steps):
            axes[-1] = axes[-1][0] * size, tuple(steps)
        elif size != 1:
            axes.append((size, tuple(steps)))
    axes = axes or [(1, (1,) * len(tiles))]
    shape = [size for size, _ in axes]
    return [tile.viewed(shape, [steps[i] for _, steps in axes]) for i, tile in enumerate(tiles)]


def spans(length: int, step: int) -> list[tuple[int, int]]:
    """The start and the size of each piece."""
    return [(start, min(step, length - start)) for start in range(0, length, step)]


def boxes(shape: Sequence[int], box: Sequence[int]) -> Iterator[tuple[Shape, Shape]]:
    """The corner and the shape of each piece, in row-major order."""
    for pieces in itertools.product(*map(spans, shape, box)):
        yield tuple(start for start, _ in pieces), tuple(size for _, size in pieces)
