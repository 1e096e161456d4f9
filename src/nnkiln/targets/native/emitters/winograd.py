"""A 3x3 convolution as a batch of matrix products between two transforms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import is_float
from nnkiln.targets.native import winograd
from nnkiln.targets.native.code.builder import ZERO, Index, Reg
from nnkiln.targets.native.emitters.contraction import emit_contraction
from nnkiln.targets.native.emitters.elementwise import finish
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.primitives import multiply_add
from nnkiln.targets.native.emitters.scope import Group
from nnkiln.targets.native.problems import Contraction
from nnkiln.targets.native.schedules.contraction import is_far
from nnkiln.targets.native.schedules.winograd import WinogradSchedule


def emit_winograd(
    kernel: Kernel, group: Group, anchor: Node, direct: Contraction, schedule: WinogradSchedule
) -> None:
    f, algorithm, block = kernel.f, schedule.algorithm, schedule.block
    problem, products = winograd.products(direct, algorithm, block, schedule.shares)
    kernel.share_out(schedule.shares, schedule.shared_cycles)
    for scratch in (problem.x, products):
        kernel.displace(scratch, kernel.share * (algorithm.planes * scratch.strides[0]))
    counts = winograd.tile_counts(direct, algorithm)
    side, lanes = algorithm.size + 2, kernel.cpu.lanes(direct.dot.data)

    @contextmanager
    def each_vector(first: Index, channels: int) -> Iterator[_Tile]:
        width = min(lanes, channels)
        with f.loop(block) as tile:
            rest, column = f.divide(first + tile, counts[2])
            image, row = f.divide(rest, counts[1]) if counts[0] > 1 else (ZERO, rest)
            top = kernel.tile_start(row, algorithm.size, direct.pixels[1])
            left = kernel.tile_start(column, algorithm.size, direct.pixels[2])
            with f.loop(ceil_div(channels, width)) as vector:
                channel = kernel.tile_start(vector, width, channels)
                yield _Tile(tile, (row, column), (image, top, left), channel, range(width))

    def unless_overlapping(tile: _Tile, cell: tuple[int, int]) -> AbstractContextManager[None]:
        """A last tile rounds floats otherwise than its neighbour, which another thread may have."""
        sides = zip(tile.place, cell, direct.pixels[1:], counts[1:], strict=True)
        tests = [
            f.compute(place) < count - 1
            for place, offset, size, count in sides
            if offset < -size % algorithm.size and is_float(direct.dot.sums)
        ]
        return f.when(reduce(Reg.__and__, tests)) if tests else nullcontext()

    with kernel.own_loop(ceil_div(math.prod(counts), block), is_shared=True) as number:
        first = kernel.tile_start(number, block, math.prod(counts))
        with each_vector(first, direct.x.shape[3]) as tile:
            if is_far(kernel.cpu, direct.x):
                # Two tiles to the right, where the tiles above and before it have not been.
                for down, right in product(range(2, side), repeat=2):
                    site = tile.pixel(down, right + 2 * algorithm.size)
                    ahead = site.locate(direct.x.strides)[0] * direct.x.encoding.dtype.itemsize
                    f.prefetch(kernel.pointer(direct.x), ahead)
            data = (kernel.load(direct.x, tile.pixel(*divmod(i, side))) for i in range(side**2))
            for plane, value in enumerate(_both_ways(kernel, algorithm.data, data, side)):
                kernel.store(problem.x, tile.plane(plane), value)
        unfused = Group((), {}, anchor.output, products)
        emit_contraction(kernel, unfused, anchor, problem, schedule.products)
        with each_vector(first, direct.channels) as tile:
            planes = (kernel.load(products, tile.plane(i)) for i in range(side**2))
            for i, value in enumerate(_both_ways(kernel, algorithm.products, planes, side)):
                site = tile.pixel(*divmod(i, algorithm.size))
                value = value >> algorithm.shift if algorithm.shift else value
                value += kernel.constant(direct.bias, site)
                with unless_overlapping(tile, divmod(i, algorithm.size)):
                    finish(kernel, group, site, anchor, value)


@dataclass(frozen=True, slots=True)
class _Tile:
    """A vector of channels in one tile of a block."""

    number: Index
    place: tuple[Index, Index]  # its row and column among the image's tiles
    corner: Sequence[Index]
    channel: Index
    lanes: range

    def pixel(self, down: int, right: int) -> Site:
        image, top, left = self.corner
        return Site.along((image, top + down, left + right, self.channel), 3, self.lanes)

    def plane(self, plane: int) -> Site:
        return Site.along((ZERO + plane, self.number, self.channel), 2, self.lanes)


def _both_ways(
    kernel: Kernel, transform: winograd.Transform, square: Iterator[Reg], side: int
) -> list[Reg]:
    """Along the rows and then down the columns. A row is loaded only when its turn comes."""
    fma = partial(multiply_add, kernel.cpu)
    rows = [transform([next(square) for _ in range(side)], fma) for _ in range(side)]
    columns = [transform(column, fma) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]
