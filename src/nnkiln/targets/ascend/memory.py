"""The bytes of every memory of every core and rank."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.ir.sizes import rounded_up
from nnkiln.ir.types import Array
from nnkiln.targets.ascend.program import Core, Program, Task
from nnkiln.targets.ascend.tiles import Tile, bits, split

# As floats these bytes are NaN, so that a read of what nothing wrote shows in the results.
_UNWRITTEN = 0xFF


class Space(NamedTuple):
    """One range of addresses."""

    rank: int
    core: Core | None  # None for GM
    memory: str


def space_of(tile: Tile, task: Task, program: Program) -> Space:
    """A cube core and a vector core reach each other's memories within their cluster."""
    if tile.memory == "GM":
        return Space(task.rank if tile.rank is None else tile.rank, None, "GM")
    core, cores = task.core, program.chip.cores
    per_cluster = cores["aiv"] // cores["aic"]
    if tile.memory == "UB" and core.kind == "aic":
        core = Core("aiv", core.number * per_cluster + (tile.core or 0))
    elif tile.memory == "L1" and core.kind == "aiv":
        core = Core("aic", core.number // per_cluster)
    return Space(task.rank, core, tile.memory)


class Memories:
    def __init__(self, program: Program) -> None:
        self._sizes = {**program.chip.capacities, "GM": program.gm_bytes}
        self._ranks = program.ranks
        self._bytes: dict[Space, Array] = {}

    def bytes_of(self, space: Space) -> Array:
        if space not in self._bytes:
            if space.memory not in self._sizes or not 0 <= space.rank < self._ranks:
                raise ExecutionError(f"there is no {space.memory} on rank {space.rank}")
            self._bytes[space] = np.full(self._sizes[space.memory], _UNWRITTEN, np.uint8)
        return self._bytes[space]

    def read(self, space: Space, tile: Tile) -> Array:
        data = self._checked(space, tile)
        if bits(tile.dtype) == 4:
            nibbles = _offsets(tile)
            stored = (data[nibbles // 2] >> (nibbles % 2 * 4).astype(np.uint8) & 15).view(
                tile.dtype
            )
        else:
            stored = _view(data, tile).copy()
        valid = (*map(slice, tile.shape), ...)
        return np.asarray(stored.reshape(_whole_blocks(tile))[valid])

    def write(self, space: Space, tile: Tile, values: Array) -> None:
        """`values` has the tile's type and shape. The rest of a last block becomes zero."""
        data, whole = self._checked(space, tile), _whole_blocks(tile)
        if whole != tile.shape:
            padded = np.zeros(whole, f"u{tile.dtype.itemsize}").view(tile.dtype)
            padded[tuple(map(slice, tile.shape))] = values
            values = padded
        if bits(tile.dtype) == 8 * tile.dtype.itemsize:
            view = _view(data, tile)
            view[...] = values.reshape(view.shape)
            return
        nibbles, codes = _offsets(tile).ravel(), values.ravel().view(np.uint8) & 15
        for half, kept in enumerate((0xF0, 0x0F)):
            chosen = nibbles % 2 == half
            places = nibbles[chosen] // 2
            data[places] = data[places] & kept | codes[chosen] << 4 * half

    def _checked(self, space: Space, tile: Tile) -> Array:
        data = self.bytes_of(space)
        if tile.address < 0 or tile.end > data.size or any(axis.outer < 0 for axis in tile.axes):
            raise ExecutionError(
                f"bytes {tile.address} to {tile.end} lie outside the {data.size} of {tile.memory}"
            )
        return data


def _whole_blocks(tile: Tile) -> tuple[int, ...]:
    return tuple(rounded_up(n, axis.block) for n, axis in zip(tile.shape, tile.axes, strict=True))


def _view(data: Array, tile: Tile) -> Array:
    steps = split(tile.shape, tile.axes)
    strides = [stride * tile.dtype.itemsize for _, stride in steps]
    return np.ndarray([count for count, _ in steps], tile.dtype, data, tile.address, strides)


def _offsets(tile: Tile) -> Array:
    """Of each element of a 4-bit tile, in half bytes. The low half comes first."""
    grids = np.ix_(*(np.arange(count) * stride for count, stride in split(tile.shape, tile.axes)))
    return np.asarray(sum(grids, 2 * tile.address))
