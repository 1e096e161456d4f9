"""The window on a scalar core: one channel at a time, for a tile of neighbouring results.

The results share their weights and most of their input, so there is less than one load for each
product. Nothing is read but single elements, so any count of channels and any alignment will do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.types import INT16, INT32, UINT8, Array
from nnkiln.targets.native.code.builder import Index, Reg, Variable
from nnkiln.targets.native.emitters.elementwise import extremum, finish
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.primitives import dot_of_halves, halves_of, multiply_add
from nnkiln.targets.native.emitters.scope import Element, Group, decoded
from nnkiln.targets.native.problems import Window
from nnkiln.targets.native.schedules.scalar_window import ScalarWindowSchedule

Cell: TypeAlias = tuple[int, int]  # a row and a column: of the tile, the window or the input
Step: TypeAlias = tuple[Cell, ...]  # the taps that one instruction takes


def emit_scalar_window(
    kernel: Kernel, group: Group, anchor: Node, problem: Window, schedule: ScalarWindowSchedule
) -> None:
    images, height, width, channels = anchor.output.shape
    counts = [images, -(-height // schedule.rows), -(-width // schedule.columns)]
    tile = _Tile(kernel, problem, schedule)
    with kernel.loops(counts) as (image, band, number):
        top = kernel.tile_start(band, schedule.rows, height)
        left = kernel.tile_start(number, schedule.columns, width)
        corner = (image, top * problem.stride[0], left * problem.stride[1])
        with kernel.f.loop(channels) as channel:
            start, _ = Site.along((*corner, channel), 3, [0]).locate(problem.x.strides)
            if problem.weights is None:
                results = tile.greatest(start, anchor.attrs["nan_mode"])
            else:
                results = tile.sums(start, channel)
            for (y, x), element in results.items():
                site = Site.along((image, top + y, left + x, channel), 3, [0])
                finish(kernel, group, site, anchor, element)


def _steps(schedule: ScalarWindowSchedule) -> list[Step]:
    """Pairs lie down the columns, where neighbouring results can share them once packed."""
    (height, width), depth = schedule.block, 2 if schedule.halves else 1
    return [
        tuple((y, x) for y in range(top, min(top + depth, height)))
        for top, x in product(range(0, height, depth), range(width))
    ]


class _Tile:
    def __init__(self, kernel: Kernel, problem: Window, schedule: ScalarWindowSchedule) -> None:
        self.kernel, self.problem, self.schedule = kernel, problem, schedule
        self.cells = list(product(range(schedule.rows), range(schedule.columns)))
        self.steps = _steps(schedule)
        self.repeats = [size // n for size, n in zip(problem.kernel, schedule.block, strict=True)]

    def greatest(self, start: Index, nan_mode: str) -> Mapping[Cell, Element]:
        f = self.kernel.f
        best = {at: f.variable(self._data(start, self._under(at, (0, 0)))) for at in self.cells}
        for moved, _ in self._blocks(start):
            for (source,), uses in self._uses().items():
                for kept in (best[at] for at, _ in uses):
                    kept.set(extremum(kept.get(), self._data(moved, source), True, nan_mode))
        return {at: decoded(self.problem.x, kept.get()) for at, kept in best.items()}

    def sums(self, start: Index, channel: Index) -> Mapping[Cell, Element]:
        kernel, sums = self.kernel, self.problem.dot.sums
        records, block_bytes = self._records()
        record = channel * records.shape[1] + kernel.pack_once(records)
        align = min(sums.itemsize, kernel.cpu.alignment)
        bias = kernel.f.read(kernel.constants, record, sums, align=align)
        totals = {at: kernel.f.variable(bias) for at in self.cells}
        for moved, number in self._blocks(start):
            weights = record + sums.itemsize + number * block_bytes
            for sources, uses in self._uses().items():
                data = [self._data(moved, source).to(sums) for source in sources]
                for at, step in uses:
                    self._add(totals[at], data, self._weights(weights, step))
        return {at: total.get() for at, total in totals.items()}

    def _blocks(self, start: Index) -> Iterator[tuple[Index, Index]]:
        """Loops over the window's blocks. Gives where each one's input starts, and its number."""
        (height, width), problem = self.schedule.block, self.problem
        _, row, column, _ = problem.x.strides
        with self.kernel.loops(self.repeats) as (down, right):
            moved = start + down * (height * problem.dilation[0] * row)
            moved += right * (width * problem.dilation[1] * column)
            yield moved, down * self.repeats[1] + right

    def _under(self, at: Cell, tap: Cell) -> Cell:
        (down, across), (gap_down, gap_across) = self.problem.stride, self.problem.dilation
        return at[0] * down + tap[0] * gap_down, at[1] * across + tap[1] * gap_across

    def _uses(self) -> dict[tuple[Cell, ...], list[tuple[Cell, Step]]]:
        """The input in the order of memory, each piece with all that needs it: it then dies."""
        uses = defaultdict(list)
        for step, at in product(self.steps, self.cells):
            uses[tuple(self._under(at, tap) for tap in step)].append((at, step))
        return dict(sorted(uses.items()))

    def _data(self, start: Index, source: Cell) -> Reg:
        x, dtype = self.problem.x, self.problem.x.encoding.dtype
        place = start + source[0] * x.strides[1] + source[1] * x.strides[2]
        return self.kernel.f.read(self.kernel.pointer(x), place * dtype.itemsize, dtype)

    def _weights(self, first: Index, step: Step) -> Reg:
        kernel, kind = self.kernel, self.problem.dot
        if self.schedule.uniform is not None:
            return kernel.f.literal(self.schedule.uniform, kind.sums)
        position = [tap for each in self.steps for tap in each].index(step[0])
        if not self.schedule.halves:
            place = first + position * kind.weights.itemsize
            return kernel.f.read(kernel.constants, place, kind.weights).to(kind.sums)
        word = kernel.f.read(kernel.constants, first + position // 2 * INT32.itemsize, INT32)
        return word if len(step) == 2 else halves_of(word)[position % 2]

    def _add(self, total: Variable, data: Sequence[Reg], weights: Reg) -> None:
        if len(data) == 1:
            total.set(multiply_add(self.kernel.cpu, data[0], weights, total.get()))
        else:
            assert self.schedule.halves
            pair = (data[0] & 0xFFFF) | (data[1] << 16)
            total.set(dot_of_halves(self.schedule.halves, total.get(), pair, weights))

    def _records(self) -> tuple[Array, int]:
        """For each channel the bytes of its bias and then of each block, and a block's size."""
        problem, (height, width) = self.problem, self.schedule.block
        assert problem.weights is not None
        taps = [tap for step in self.steps for tap in step] if self.schedule.uniform is None else []
        dtype = INT16 if self.schedule.halves else problem.dot.weights
        count = len(taps) + (len(taps) % 2 if self.schedule.halves else 0)
        channels = problem.weights.shape[2]
        blocks = np.zeros((channels, *self.repeats, count), dtype)
        for position, (y, x) in enumerate(taps):
            blocks[..., position] = problem.weights[y::height, x::width].transpose(2, 0, 1)
        bias = np.broadcast_to(problem.bias, channels).astype(problem.dot.sums)
        records = np.hstack([part.reshape(channels, -1).view(UINT8) for part in (bias, blocks)])
        spare = -records.shape[1] % min(bias.itemsize, self.kernel.cpu.alignment)
        return np.pad(records, ((0, 0), (0, spare))), count * dtype.itemsize
