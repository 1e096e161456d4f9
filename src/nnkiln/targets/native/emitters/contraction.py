"""The contraction: every convolution and matrix product, as tiles of sums held in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import CACHE_LINE, ceil_div
from nnkiln.ir.types import Array, DType, is_float
from nnkiln.targets.native.code.builder import ZERO, Index, Reg, Variable, join
from nnkiln.targets.native.code.index import weighted_sum
from nnkiln.targets.native.constants import Piece
from nnkiln.targets.native.emitters.elementwise import finish
from nnkiln.targets.native.emitters.excess import each_excess_step, excess_steps
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.primitives import chained_dot, packing_order
from nnkiln.targets.native.emitters.scope import Group
from nnkiln.targets.native.problems import Contraction
from nnkiln.targets.native.schedules.contraction import ContractionSchedule, is_far
from nnkiln.targets.native.views import View

Pixel: TypeAlias = Sequence[Index]  # image, row, column

_PAGE = 4096


@dataclass(frozen=True, slots=True)
class _Panel:
    """A run of output channels that are computed together, and that repeats `count` times."""

    first: int
    count: int
    width: int
    # The channels of the lanes, counted from the panel's first. Each array is finished as one.
    bundles: tuple[Array, ...]

    @property
    def channels(self) -> Array:
        return np.concatenate(self.bundles)


# From a tile's place, a step of the reduction and a vector's number.
_Weights: TypeAlias = Callable[["_Place", Index, int], Reg]


def emit_contraction(
    kernel: Kernel, group: Group, anchor: Node, problem: Contraction, schedule: ContractionSchedule
) -> None:
    f = kernel.f
    if is_float(problem.dot.sums):
        kernel.allow_flushing()
    panels = _panels(problem, schedule, group.destination.encoding.dtype)
    tiles = schedule.tiles(problem)
    kernel.share_out(schedule.shares, schedule.shared_cycles)
    start, own = kernel.own_part(tiles) if schedule.shared == "tiles" else (ZERO, ZERO + tiles)
    blocks, _ = f.divide(own + (schedule.block - 1), schedule.block)
    sets = kernel.own_loop(problem.sets, schedule.shared == "sets")
    with sets as weight_set, f.loop(blocks) as block:
        first_tile = start + block * schedule.block
        in_block = ZERO + schedule.block
        if schedule.block > 1 and (own.terms or tiles % schedule.block):
            in_block = f.least(own - block * schedule.block, schedule.block)
        for panel in panels:
            weights = _weights(kernel, problem, schedule, panel)
            # The first shares get the odd full panels, and the last share the narrower one.
            numbers = kernel.own_loop(panel.count, schedule.shared == "panels", not panel.first)
            with numbers as number, f.loop(in_block) as tile:
                pixels = _pixels(kernel, problem, schedule, first_tile + tile)
                place = _Place(weight_set, panel, number, tile, pixels)
                if not (problem.batched or panel.first) and schedule.block == 1:
                    _prefetch_pixels(kernel, problem, group.destination, place)
                sums = _accumulate(kernel, problem, schedule, place, weights)
                _finish(kernel, group, anchor, problem, place, sums)


@dataclass(frozen=True, slots=True)
class _Place:
    weight_set: Index
    panel: _Panel
    number: Index
    tile: Index  # within its block
    pixels: Sequence[Pixel]

    @property
    def channel(self) -> Index:
        return self.number * self.panel.width + self.panel.first


def _prefetch_pixels(kernel: Kernel, problem: Contraction, result: View, place: _Place) -> None:
    """Tensors in main memory are asked for a page ahead. Each panel does a part of that."""
    images = [(result, result.strides[:3])]
    if problem.runs[0][0] == 1:
        images.append((problem.x, problem.x_strides[1:]))
    for view, strides in images:
        size = view.encoding.dtype.itemsize
        tile_bytes = len(place.pixels) * strides[2] * size
        if is_far(kernel.cpu, view) and 0 < tile_bytes <= _PAGE:
            part = ceil_div(tile_bytes, place.panel.count)
            ahead = weighted_sum(place.pixels[0], strides) * size + place.number * part + _PAGE
            for line in range(0, part, CACHE_LINE):
                kernel.f.prefetch(kernel.pointer(view), ahead + line)


def _panels(problem: Contraction, schedule: ContractionSchedule, stored: DType) -> list[_Panel]:
    """Full panels, then a narrower one. Channels go to the lanes that narrowing puts in order."""
    lanes, width = schedule.lanes, schedule.lanes * schedule.vectors
    most = max(problem.dot.sums.itemsize // stored.itemsize, 1) if schedule.permutes else 1
    full, rest = divmod(problem.channels, width)
    panels = []
    for first, count, size in ((0, full, width), (full * width, 1, rest)):
        bundles, start = [], 0
        while start < size:
            vectors = next((n for n in (4, 2) if n <= most and start + n * lanes <= size), 1)
            order = packing_order(lanes, vectors) if vectors > 1 else np.arange(lanes)
            bundles.append(start + order[: size - start])
            start += vectors * lanes
        if problem.dot.across:  # The scalar sums are finished as one vector.
            bundles = [np.arange(size)]
        if count and size:
            panels.append(_Panel(first, count, size, tuple(bundles)))
    return panels


def _pixels(
    kernel: Kernel, problem: Contraction, schedule: ContractionSchedule, tile: Index
) -> list[Pixel]:
    f, (images, height, width) = kernel.f, problem.pixels
    line_length = schedule.line_length(problem)
    line, along = ZERO, tile
    if line_length < images * height * width:
        line, along = f.divide(tile, ceil_div(line_length, schedule.pixels))
    start = kernel.tile_start(along, schedule.pixels, line_length)
    pixels: list[Pixel] = []
    for step in range(schedule.pixels):
        row, column = line, start + step
        if line_length > width:
            row, column = f.divide(column, width)
        image, row = f.divide(row, height) if images > 1 else (ZERO, row)
        pixels.append((image, row, column))
    return pixels


def _weights(
    kernel: Kernel, problem: Contraction, schedule: ContractionSchedule, panel: _Panel
) -> _Weights:
    kind, lanes, steps = problem.dot, schedule.lanes, problem.steps
    if isinstance(view := problem.weights, View):

        def load_in_place(at: _Place, step: Index, vector: int) -> Reg:
            channel = at.channel + vector * lanes
            count = min(lanes, panel.width - vector * lanes) * kind.depth
            origin = (at.weight_set, step, channel, ZERO)
            offsets = np.stack(
                np.unravel_index(np.arange(count), (1, 1, lanes, kind.depth)), axis=1
            )
            return (
                kernel.load(view, Site(origin, offsets)).to(kind.weights).splat(lanes * kind.depth)
            )

        return load_in_place

    stored, channels = schedule.stored_weights, tuple(_padded(panel, lanes).tolist())
    starts = range(panel.first, panel.first + panel.count * panel.width, panel.width)
    packing = _Packing(problem.transform, stored, starts, channels, problem.run_length, kind.depth)
    vector_size, step_size = lanes * kind.depth, len(channels) * kind.depth
    nbytes = problem.sets * panel.count * steps * step_size * stored.itemsize
    place = kernel.pack(Piece(view, nbytes, packing))
    step_bytes = step_size * stored.itemsize
    # Loads of words reach further from their base than loads of bytes.
    align = math.gcd(vector_size * stored.itemsize, kernel.cpu.alignment) if kind.across else 0

    def load_packed(at: _Place, step: Index, vector: int) -> Reg:
        start = (at.weight_set * panel.count + at.number) * steps * step_bytes + place
        if schedule.prefetches and vector == 0:
            # After the last panel lie the weights of the next layer.
            pace = ceil_div(step_bytes, schedule.block)
            ahead = start + steps * step_bytes + (at.tile * steps + step) * pace
            for line in range(0, pace, CACHE_LINE):
                kernel.f.prefetch(kernel.constants, ahead + line)
        offset = start + step * step_bytes + vector * vector_size * stored.itemsize
        near = _within_reach(kernel, schedule, kernel.constants, offset, align)
        return kernel.f.load(*near, stored, vector_size, align).to(kind.weights)

    return load_packed


def _within_reach(
    kernel: Kernel, schedule: ContractionSchedule, base: Reg, offset: Index, align: int
) -> tuple[Reg, Index]:
    """The same address, from a pointer that is near enough for a load to hold the rest.

    Left to itself, LLVM keeps a pointer for each far load of unrolled steps, and spills them.
    """
    if not schedule.unrolled:
        return base, offset
    f, rest = kernel.f, offset.constant % (schedule.reach * align)

    def pinned(address: Reg) -> Reg:
        return f.once(("pinned", address), lambda: f.pin(address))

    start = pinned(f.address(base, offset - offset.constant))
    far = offset.constant - rest
    return pinned(f.address(start, far)) if far else start, ZERO + rest


def _padded(panel: _Panel, lanes: int) -> Array:
    """The panel's channels in whole vectors. Spare lanes repeat one, and are never stored."""
    return np.pad(panel.channels, (0, -panel.width % lanes), mode="edge")


@dataclass(frozen=True, slots=True)
class _Packing:
    """Puts weights in the order in which they are read: [set, panel, step, lane, depth]."""

    transform: Callable[[Array], Array]
    stored: DType
    starts: range  # the first channel of each panel
    channels: tuple[int, ...]  # of the lanes, counted from there
    run_length: int
    depth: int

    def __call__(self, weights: Array) -> Array:
        steps = self._by_steps(self.transform(weights))
        if self.channels == tuple(range(self.starts.step)):  # which needs no copy
            chosen = steps[:, self.starts.start : self.starts.stop]
            panels = chosen.reshape(len(steps), len(self.starts), -1, *steps.shape[2:])
        else:
            panels = steps[:, np.add.outer(self.starts, self.channels)]
        return panels.astype(self.stored, copy=False).swapaxes(2, 3)

    def _by_steps(self, weights: Array) -> Array:
        """[set, channel, step, depth]. Each run is filled up to whole steps with zeros."""
        runs = weights.reshape(*weights.shape[:2], -1, self.run_length)
        if spare := -self.run_length % self.depth:
            runs = np.pad(runs, [(0, 0), (0, 0), (0, 0), (0, spare)])
        return runs.reshape(*weights.shape[:2], -1, self.depth)


def _accumulate(
    kernel: Kernel,
    problem: Contraction,
    schedule: ContractionSchedule,
    place: _Place,
    weights: _Weights,
) -> list[list[Variable]]:
    f, kind, lanes = kernel.f, problem.dot, schedule.lanes
    vectors = range(ceil_div(place.panel.width, lanes))
    channels = _padded(place.panel, lanes).reshape(-1, lanes)
    origin = (place.weight_set, place.channel)
    bias = [kernel.constant(problem.bias, Site.along(origin, 1, row)) for row in channels]
    sums = [[f.variable(start) for start in bias] for _ in place.pixels]

    x = problem.x
    base, stored = kernel.pointer(x), x.encoding.dtype
    corners = [weighted_sum((place.weight_set, *p), problem.x_strides) for p in place.pixels]
    run_steps = ceil_div(problem.run_length, kind.depth)
    counts = [count for count, _ in problem.runs]

    def data(corner: Index) -> Reg:
        if kind.across:
            near = _within_reach(kernel, schedule, base, corner * stored.itemsize, 1)
            return f.load(*near, stored, kind.depth).to(kind.data)
        if kind.depth == 1:
            # No vector instruction multiplies bytes into words.
            wide = kind.sums if kind.data.itemsize == 1 else kind.data
            return f.load(base, corner * stored.itemsize, stored).to(wide).splat(lanes)
        word = f.load(base, corner * stored.itemsize, kind.sums, align=stored.itemsize)
        return word.splat(lanes).view(kind.data)

    def add(along: Index, columns: Sequence[Sequence[Reg]]) -> None:
        """Each column has the weights of one vector, for a chain of steps."""
        for row, corner in zip(sums, corners, strict=True):
            pixel = [data(corner + along + link * kind.depth) for link in range(len(columns[0]))]
            for total, column in zip(row, columns, strict=True):
                total.set(chained_dot(kernel.cpu, kind, total.get(), pixel, column))

    # Unrolling the innermost loop was no faster on Zen 3, and is slower to compile.
    for *taps, chain in _turns(kernel, [*counts, run_steps // kind.chain], schedule.unrolled):
        step = chain * kind.chain
        along = weighted_sum(taps, [stride for _, stride in problem.runs]) + step * kind.depth
        number = weighted_sum(taps, (counts[1], 1)) * run_steps + step
        steps = [number + link for link in range(kind.chain)]
        add(along, [[weights(place, n, v) for n in steps] for v in vectors])
    panel = place.panel
    firsts = panel.first + panel.width * np.arange(panel.count)
    starts = np.add.outer(problem.channels * np.arange(problem.sets), firsts).reshape(-1, 1)
    if again := excess_steps(problem, starts + panel.channels, lanes):
        number = place.weight_set * panel.count + place.number
        with each_excess_step(kernel, again, number, lanes) as (along, columns):
            add(along, [[column] for column in columns])
    return sums


def _turns(kernel: Kernel, counts: Sequence[int], unrolled: int) -> Iterator[list[Index]]:
    rolled = len(counts) - unrolled
    with kernel.loops(counts[:rolled]) as outer:
        for inner in np.ndindex(*counts[rolled:]):
            yield [*outer, *(ZERO + turn for turn in inner)]


def _finish(
    kernel: Kernel,
    group: Group,
    anchor: Node,
    problem: Contraction,
    place: _Place,
    sums: Sequence[Sequence[Variable]],
) -> None:
    first, lanes = 0, sums[0][0].slot.lanes
    for bundle in place.panel.bundles:
        last = first + ceil_div(len(bundle), lanes)
        for pixel, row in zip(place.pixels, sums, strict=True):
            total = join([variable.get() for variable in row[first:last]]).pick(range(len(bundle)))
            origin = problem.result_position(place.weight_set, pixel, place.channel)
            finish(kernel, group, Site.along(origin, -1, bundle), anchor, total)
        first = last
