"""The window: depthwise convolution and pooling, where each channel stands alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT16, Array, is_float
from nnkiln.targets.native.code.builder import ZERO, Index, Reg, Variable, join
from nnkiln.targets.native.emitters.elementwise import extremum, finish
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.primitives import BLOCK_BYTES, dot, interleave, packing_order
from nnkiln.targets.native.emitters.scope import Element, Group, decoded
from nnkiln.targets.native.problems import Window
from nnkiln.targets.native.schedules.window import WindowSchedule, tile_count

Tap: TypeAlias = tuple[int, int]  # a row and a column of the window
Origin: TypeAlias = tuple[Index, ...]


@dataclass(frozen=True, slots=True)
class _Phase:
    """Sets of taps, each for one dot product. They repeat, shifted down and to the right."""

    taps: Sequence[Sequence[Tap]]
    down: int = 1
    right: int = 1


@dataclass(frozen=True, slots=True)
class _Strip:
    """The elements of one vector: `count` such strips lie side by side from channel `first`."""

    first: int
    count: int
    lanes: Array  # [lane, axis] in the result, in the order of memory
    width: int  # of the vector, which the lanes may not fill


def emit_window(
    kernel: Kernel, group: Group, anchor: Node, problem: Window, schedule: WindowSchedule
) -> None:
    images, height, width, _ = anchor.output.shape
    if is_float(problem.dot.sums) and problem.weights is not None:
        kernel.allow_flushing()
    span, phases = schedule.columns * schedule.fold, _phases(problem, schedule)
    down, across = schedule.gaps
    counts = [images, tile_count(height, schedule.rows, down), tile_count(width, span, across)]
    # Channels are innermost, so that memory is read in order.
    vectors = anchor.output.type.size * problem.depth / schedule.width
    cycles = vectors * (math.prod(problem.kernel) / problem.depth + 2)
    with kernel.shared_loops(counts, cycles) as (image, band, tile):
        top = _tile_start(kernel, band, schedule.rows, down, height)
        left = _tile_start(kernel, tile, span, across, width)
        for strip in _strips(problem, schedule):
            with kernel.f.loop(strip.count) as number:
                tiles = _Tiles(kernel, problem, schedule, strip, number)
                cells = product(range(schedule.rows), range(0, span, schedule.fold))
                origins = [
                    (image, top + y * down, left + x * across, tiles.channel) for y, x in cells
                ]
                compute = tiles.greatest if problem.weights is None else tiles.sums
                for site, element in compute(anchor, phases, origins):
                    finish(kernel, group, site, anchor, element)


def _tile_start(kernel: Kernel, tile: Index, size: int, gap: int, length: int) -> Index:
    """The last stretch of interleaved tiles overlaps the one before."""
    stretch, turn = kernel.f.divide(tile, gap)
    start, rest = stretch * (size * gap), length % (size * gap)
    return (
        kernel.f.least(start, length - (size - 1) * gap - min(rest, gap)) if rest else start
    ) + turn


def _strips(problem: Window, schedule: WindowSchedule) -> list[_Strip]:
    channels, width = problem.x.shape[3], schedule.width
    full, rest = divmod(channels, width)
    strips = []
    rest = width if rest and schedule.overlaps else rest
    for first, count, size in ((0, full, width), (channels - rest, 1, rest)):
        if count and size:
            used = size * schedule.fold
            lanes = np.stack(np.unravel_index(np.arange(used), (1, 1, schedule.fold, size)), axis=1)
            narrowest = BLOCK_BYTES // problem.x.encoding.dtype.itemsize
            fitted = min(max(1 << (used - 1).bit_length(), narrowest), width)
            strips.append(_Strip(first, count, lanes, fitted))
    return strips


def _phases(problem: Window, schedule: WindowSchedule) -> list[_Phase]:
    """Taps are taken down the columns, so that neighbouring results share interleaved data."""
    (height, width), depth = problem.kernel, problem.depth
    bands, spare = divmod(height, depth)

    def column(top: int, x: int) -> list[Tap]:
        return [(y, x) for y in range(top, min(top + depth, height))]

    if not schedule.unrolled:
        phases = [
            _Phase([column(0, 0)], bands, width),
            _Phase([column(bands * depth, 0)], 1, width),
        ]
        return [phase for phase in phases if phase.down and phase.taps[0]]
    taps = [column(band * depth, x) for band in range(bands) for x in range(width)]
    rest = [tap for x in range(width) for tap in column(bands * depth, x)]
    size = spare if ceil_div(len(rest), depth) == width else depth
    return [_Phase(taps + [rest[start : start + size] for start in range(0, len(rest), size)])]


class _Tiles:
    """Computes tiles of results in the strip with this `number`."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Window,
        schedule: WindowSchedule,
        strip: _Strip,
        number: Index,
    ) -> None:
        self.kernel, self.problem, self.strip, self.number = kernel, problem, strip, number
        self.schedule = schedule
        self.channel = number * strip.width + strip.first
        depth = problem.depth
        self.lanes = strip.width // depth
        self.order = packing_order(self.lanes, depth) if depth > 1 else np.arange(self.lanes)
        if schedule.alternates:
            self.lanes, self.order = strip.width // 2, self.order.reshape(-1, 2).T.reshape(-1)
        # Spare lanes repeat the data of the first ones, and so take their weights too.
        self.held = strip.lanes[self.order % len(strip.lanes)]
        self.input_lanes = strip.lanes * (1, 1, problem.stride[1], 1)

    def greatest(
        self, anchor: Node, phases: Sequence[_Phase], origins: Sequence[Origin]
    ) -> list[tuple[Site, Element]]:
        kernel, nan_mode = self.kernel, anchor.attrs["nan_mode"]
        best = {at: kernel.f.variable(self._data(at, ZERO, ZERO)) for at in origins}
        for phase in phases:
            with kernel.loops([phase.down, phase.right]) as (down, right):
                for ((y, x),), (at, kept) in product(phase.taps, best.items()):
                    kept.set(
                        extremum(kept.get(), self._data(at, down + y, right + x), True, nan_mode)
                    )
        used = range(len(self.strip.lanes))
        return [
            (Site(at, self.strip.lanes), decoded(self.problem.x, kept.get().pick(used)))
            for at, kept in best.items()
        ]

    def sums(
        self, _: Node, phases: Sequence[_Phase], origins: Sequence[Origin]
    ) -> list[tuple[Site, Element]]:
        kernel, strip = self.kernel, self.strip
        bias = kernel.constant(self.problem.bias, Site(origins[0], self.held)).split(self.lanes)
        sums = {at: [kernel.f.variable(part) for part in bias] for at in origins}
        for phase in phases:
            self._accumulate(phase, sums)
        lanes, used = self.held, np.arange(strip.width)
        if len(strip.lanes) < strip.width:
            lanes, used = strip.lanes, np.argsort(self.order)[: len(strip.lanes)]
        return [
            (Site(at, lanes), join([part.get() for part in parts]).pick(used))
            for at, parts in sums.items()
        ]

    def _weights(self, phase: _Phase, repeat: Index) -> list[list[Reg]]:
        """For each set of taps, a vector for each of the vectors of sums."""
        kernel, kind, width = self.kernel, self.problem.dot, self.strip.width
        if (uniform := self.schedule.uniform) is not None:
            return [[kernel.f.literal(uniform, kind.weights, width)]] * len(phase.taps)
        vectors = len(phase.taps) * kind.depth
        first = (self.number * (phase.down * phase.right) + repeat) * vectors
        place = kernel.pack_once(self._packed(phase))
        places = [(first + i) * (width * kind.weights.itemsize) + place for i in range(vectors)]
        loaded = [kernel.f.read(kernel.constants, at, kind.weights, width) for at in places]
        return [loaded[i : i + kind.depth] for i in range(0, vectors, kind.depth)]

    def _accumulate(self, phase: _Phase, sums: Mapping[Origin, Sequence[Variable]]) -> None:
        kernel, kind = self.kernel, self.problem.dot
        with kernel.loops([phase.down, phase.right]) as (down, right):
            weights = self._weights(phase, down * phase.right + right)
            for taps, factors in zip(phase.taps, weights, strict=True):
                filled = [*taps, *[taps[-1]] * (kind.depth - len(taps))]
                for at, parts in sums.items():
                    rows = [self._data(at, down * kind.depth + y, right + x) for y, x in filled]
                    mixed = interleave([row.to(kind.data) for row in rows])
                    vectors = self._parted(mixed), self._parted(factors)
                    for part, data, factor in zip(parts, *vectors, strict=True):
                        part.set(dot(kernel.cpu, kind, part.get(), data, factor))

    def _parted(self, vectors: Sequence[Reg]) -> Sequence[Reg]:
        """One for each vector of sums. A product reads the even or the odd lanes for free."""
        if not self.schedule.alternates:
            return vectors
        (halves,) = (vector.to(INT16) for vector in vectors)
        return [halves.pick(lanes) for lanes in self.order.reshape(2, -1)]

    def _packed(self, phase: _Phase) -> Array:
        """[strip, down, right, set of taps, lane, depth]"""
        weights, depth, strip = self.problem.weights, self.problem.depth, self.strip
        assert weights is not None
        lanes = strip.lanes if self.schedule.alternates else self.held
        chosen = strip.first + strip.width * np.arange(strip.count)[:, None] + lanes[:, 3]
        shape = (strip.count, phase.down, phase.right, len(phase.taps), strip.width, depth)
        packed = np.zeros(shape, self.problem.dot.weights)
        for position, taps in enumerate(phase.taps):
            for step, (y, x) in enumerate(taps):
                cells = weights[y::depth, x:][: phase.down, : phase.right]
                packed[:, :, :, position, :, step] = cells[:, :, chosen].transpose(2, 0, 1, 3)
        return packed

    def _data(self, origin: Origin, down: Index, right: Index) -> Reg:
        (image, row, column, channel), problem = origin, self.problem
        y = row * problem.stride[0] + down * problem.dilation[0]
        x = column * problem.stride[1] + right * problem.dilation[1]
        site = Site((image, y, x, channel), self.input_lanes)
        return self.kernel.load(problem.x, site).splat(self.strip.width)
