"""The window on a scalar core: one channel at a time, for a tile of neighbouring results.

The results share their weights and most of their input, so there is less than one load for each
product. Sums read single elements, so any count of channels and any alignment will do.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, product
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT16, INT32, UINT8, UINT32, Array, DType
from nnkiln.targets.native.code.builder import ZERO, Index, Reg, Variable
from nnkiln.targets.native.code.index import weighted_sum
from nnkiln.targets.native.emitters.elementwise import extremum, finish
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.primitives import (
    dot_of_halves,
    greater_bytes,
    halves_of,
    multiply_add,
)
from nnkiln.targets.native.emitters.scope import Element, Group, decoded
from nnkiln.targets.native.problems import Window
from nnkiln.targets.native.schedules.scalar_window import ScalarWindowSchedule

Cell: TypeAlias = tuple[int, int]  # a row and a column: of the tile, the window or the input
Step: TypeAlias = tuple[Cell, ...]  # the taps that one instruction takes

_TOP_BITS = 0x80808080


def emit_scalar_window(
    kernel: Kernel, group: Group, anchor: Node, problem: Window, schedule: ScalarWindowSchedule
) -> None:
    images, height, width, channels = anchor.output.shape
    counts = [images, ceil_div(height, schedule.rows), ceil_div(width, schedule.columns)]
    with kernel.loops(counts) as (image, band, number):
        top = kernel.tile_start(band, schedule.rows, height)
        left = kernel.tile_start(number, schedule.columns, width)
        corner = image, top * problem.stride[0], left * problem.stride[1], ZERO
        start = weighted_sum(corner, problem.x.strides) * problem.x.encoding.dtype.itemsize
        x = kernel.f.address(kernel.pointer(problem.x), start)
        tile = _Tile(kernel, problem, schedule, x)
        with kernel.f.loop(channels // schedule.channels) as turn:
            is_pool = problem.weights is None
            results = tile.greatest(anchor.attrs["nan_mode"]) if is_pool else tile.sums()
            for (row, column), element in results.items():
                origin = image, top + row, left + column, turn * schedule.channels
                site = Site.along(origin, 3, range(schedule.channels))
                finish(kernel, group, site, anchor, element)


def _steps(schedule: ScalarWindowSchedule) -> list[Step]:
    """Pairs lie down the columns, where neighbouring results can share them once packed."""
    (height, width), depth = schedule.block, 2 if schedule.halves else 1
    return [
        tuple((y, x) for y in range(top, min(top + depth, height)))
        for top, x in product(range(0, height, depth), range(width))
    ]


def _records(problem: Window, schedule: ScalarWindowSchedule, alignment: int) -> Array:
    """For each channel, the bytes of its bias and then of its weights, block by block."""
    assert problem.weights is not None
    (height, width), channels = schedule.block, problem.weights.shape[2]
    dtype, count = _block_of_weights(problem, schedule)
    blocks = np.zeros((channels, *problem.weights[::height, ::width].shape[:2], count), dtype)
    for position, (y, x) in enumerate(list(chain(*_steps(schedule)))[:count]):
        blocks[..., position] = problem.weights[y::height, x::width].transpose(2, 0, 1)
    bias = np.broadcast_to(problem.bias, channels).astype(problem.dot.sums)
    records = np.hstack([part.reshape(channels, -1).view(UINT8) for part in (bias, blocks)])
    return np.pad(records, ((0, 0), (0, -records.shape[1] % alignment)))


def _block_of_weights(problem: Window, schedule: ScalarWindowSchedule) -> tuple[DType, int]:
    """The type and the count of those that are stored. Halves fill whole words."""
    taps = math.prod(schedule.block) if schedule.uniform is None else 0
    return (INT16, taps + taps % 2) if schedule.halves else (problem.dot.weights, taps)


class _Tile:
    """Each call of `greatest` or `sums` is for the next channels, from those at `x` on.

    Pointers and sums are pinned: LLVM would otherwise keep a pointer for each tap, and put off
    every product until its result is stored, and spill them all.
    """

    def __init__(
        self, kernel: Kernel, problem: Window, schedule: ScalarWindowSchedule, x: Reg
    ) -> None:
        self.kernel, self.f, self.problem, self.schedule = kernel, kernel.f, problem, schedule
        self.cells = list(product(range(schedule.rows), range(schedule.columns)))
        self.steps = _steps(schedule)
        self.stored = problem.x.encoding.dtype
        self.x = self.f.variable(x)
        if problem.weights is not None:
            self.align = min(problem.dot.sums.itemsize, kernel.cpu.alignment)
            self.records = _records(problem, schedule, self.align)
            place = kernel.pack_once(self.records)
            self.record = self.f.variable(self.f.address(kernel.constants, place))

    def greatest(self, nan_mode: str) -> Mapping[Cell, Element]:
        x, in_words = self.x.get(), self.schedule.channels > 1
        # Flipping their top bits puts signed bytes in the order of unsigned ones.
        signs = _TOP_BITS if self.stored.kind == "i" else 0

        def data(start: Index, source: Cell) -> Reg:
            if in_words:
                return self._data(x, start, source, UINT32) ^ signs
            return self._data(x, start, source, self.stored)

        def greater(a: Reg, b: Reg) -> Reg:
            if in_words:
                return greater_bytes(self.kernel.cpu, a, b)
            return extremum(a, b, True, nan_mode)

        best = {at: self.f.variable(data(ZERO, self._under(at, (0, 0)))) for at in self.cells}
        is_unrolled = self.schedule.block == self.problem.kernel
        for start, _ in self._blocks():
            for (source,), uses in self._uses().items():
                for at, step in uses:
                    if not is_unrolled or step != self.steps[0]:
                        best[at].set(greater(best[at].get(), data(start, source)))
        self._advance(self.x, self.stored.itemsize * self.schedule.channels)
        found = {at: kept.get() for at, kept in best.items()}
        if in_words:
            found = {at: (word ^ signs).view(self.stored) for at, word in found.items()}
        return {at: decoded(self.problem.x, stored) for at, stored in found.items()}

    def sums(self) -> Mapping[Cell, Element]:
        x, record, sums = self.x.get(), self.record.get(), self.problem.dot.sums
        dtype, count = _block_of_weights(self.problem, self.schedule)
        bias = self.f.read(record, 0, sums, align=self.align)
        totals = {at: self.f.variable(bias) for at in self.cells}
        for start, number in self._blocks():
            weights = self.f.address(record, number * (count * dtype.itemsize) + sums.itemsize)
            for sources, uses in self._uses().items():
                data = [self._data(x, start, source, self.stored).to(sums) for source in sources]
                for at, step in uses:
                    totals[at].set(
                        self._added(totals[at].get(), data, self._weights(weights, step))
                    )
        self._advance(self.x, self.stored.itemsize)
        self._advance(self.record, self.records.shape[1])
        return {at: total.get() for at, total in totals.items()}

    def _advance(self, pointer: Variable, distance: int) -> None:
        pointer.set(self.f.pin(self.f.address(pointer.get(), distance)))

    def _blocks(self) -> Iterator[tuple[Index, Index]]:
        """Loops over the window's blocks. Gives where each one's input starts, and its number."""
        (height, width), problem = self.schedule.block, self.problem
        _, row, column, _ = problem.x.strides
        repeats = problem.kernel[0] // height, problem.kernel[1] // width
        with self.kernel.loops(repeats) as (down, right):
            start = down * (height * problem.dilation[0] * row)
            start += right * (width * problem.dilation[1] * column)
            yield start, down * repeats[1] + right

    def _under(self, at: Cell, tap: Cell) -> Cell:
        (down, across), (gap_down, gap_across) = self.problem.stride, self.problem.dilation
        return at[0] * down + tap[0] * gap_down, at[1] * across + tap[1] * gap_across

    def _uses(self) -> dict[tuple[Cell, ...], list[tuple[Cell, Step]]]:
        """The input in the order of memory, each piece with all that needs it: it then dies."""
        uses = defaultdict(list)
        for step, at in product(self.steps, self.cells):
            uses[tuple(self._under(at, tap) for tap in step)].append((at, step))
        return dict(sorted(uses.items()))

    def _data(self, x: Reg, start: Index, source: Cell, dtype: DType) -> Reg:
        _, row, column, _ = self.problem.x.strides
        place = (start + source[0] * row + source[1] * column) * self.stored.itemsize
        align = min(self.stored.itemsize, self.kernel.cpu.alignment)
        return self.f.read(x, place, dtype, align=align)

    def _weights(self, block: Reg, step: Step) -> Reg:
        kind = self.problem.dot
        if self.schedule.uniform is not None:
            return self.f.literal(self.schedule.uniform, kind.sums)
        position, size = list(chain(*self.steps)).index(step[0]), kind.weights.itemsize
        if not self.schedule.halves:
            align = min(size, self.align)
            return self.f.read(block, position * size, kind.weights, align=align).to(kind.sums)
        word = self.f.read(block, position // 2 * INT32.itemsize, INT32)
        return word if len(step) == 2 else halves_of(word)[position % 2]

    def _added(self, total: Reg, data: Sequence[Reg], weights: Reg) -> Reg:
        if self.schedule.halves and len(data) == 2:
            pair = (data[0] & 0xFFFF) | (data[1] << 16)
            total = dot_of_halves(self.schedule.halves, total, pair, weights)
        else:
            total = multiply_add(self.kernel.cpu, data[0], weights, total)
        return self.f.pin(total) if total.dtype == INT32 else total
