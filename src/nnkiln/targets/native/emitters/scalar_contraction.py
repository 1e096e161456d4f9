"""The contraction on a core without vectors, where every register and instruction counts.

A tile reaches all its operands from two pointers. Pins keep LLVM to the order written here: left
to itself, it moves loads up and gives each address a register, and then spills the sums.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.types import INT8, INT16, INT32, Array, DType, is_integer
from nnkiln.targets.native.code.builder import ZERO, Index, Reg, Variable
from nnkiln.targets.native.code.index import weighted_sum
from nnkiln.targets.native.constants import Piece
from nnkiln.targets.native.emitters.elementwise import finish
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.primitives import dot_of_halves, multiply_add, spread
from nnkiln.targets.native.emitters.scope import Group
from nnkiln.targets.native.problems import Contraction
from nnkiln.targets.native.processors import Dot, Processor
from nnkiln.targets.native.schedules.scalar_contraction import (
    ScalarSchedule,
    Span,
    Tiling,
    steps_of_run,
)
from nnkiln.targets.native.views import View

_SHORT_REACH = 32  # see `Processor.has_load_offsets`


class _Cursor:
    """Walks over one operand. Its moves become offsets of loads, until a loop needs them made."""

    def __init__(self, start: Reg, dtype: DType, across: int, align: int, offset: int = 0) -> None:
        self.f, self.dtype, self.align = start.function, dtype, align
        self.across = across  # the elements from one pixel or channel to the next
        self.offset = offset  # to add to each element
        self.ahead = 0  # in elements
        self.pointer = self.f.variable(self.f.pin(start))

    def address(self, elements: int = 0) -> Reg:
        return self.f.address(self.pointer.get(), (self.ahead + elements) * self.dtype.itemsize)

    def settle(self) -> None:
        if self.ahead:
            self.pointer.set(self.f.pin(self.address()))
            self.ahead = 0

    def element(self, cpu: Processor, member: int, position: int, dtype: DType) -> Reg:
        distance, is_narrow = member * self.across + position, self.dtype in (INT8, INT16)
        if not cpu.has_load_offsets and not 0 <= self.ahead + distance < _SHORT_REACH:
            self.settle()
        address = self.address(distance)
        if is_narrow and not cpu.has_load_offsets:
            bits = self.f.load(address, 0, np.dtype(f"u{self.dtype.itemsize}"))
            x = self.f.pin(bits.to(INT32)).to(self.dtype).to(dtype)
        else:
            x = self.f.load(address, 0, self.dtype).to(dtype)
        return x + self.offset if self.offset else x

    def halves(self, kind: Dot, member: int) -> Iterator[Reg]:
        """One step as words of two halves, each made only when it is needed."""

        def word(position: int) -> Reg:
            address = self.address(member * self.across + position)
            return self.f.load(address, 0, INT32, align=self.align)

        if self.dtype.itemsize == 1:
            yield from map(partial(spread, kind, word(0), offset=self.offset), range(2))
        else:
            yield from map(word, range(0, kind.depth, 2))


def _order(kind: Dot) -> tuple[int, ...]:
    """Where the weights of a step lie, so that their halves meet the right ones of the data."""
    mixed = kind.unpacking and kind.weights.itemsize < kind.data.itemsize
    return (0, 2, 1, 3) if mixed else tuple(range(kind.depth))


@dataclass(frozen=True, slots=True)
class _Packing:
    """[set, panel, step, channel, depth]. Each run is filled up to whole steps with zeros."""

    starts: tuple[int, ...]  # the first channel of each panel
    width: int
    run_length: int
    order: tuple[int, ...]
    offset: int
    stored: DType

    def __call__(self, weights: Array) -> Array:
        runs = weights.reshape(*weights.shape[:2], -1, self.run_length)
        runs = np.pad(runs, [(0, 0), (0, 0), (0, 0), (0, -self.run_length % len(self.order))])
        steps = runs.reshape(*weights.shape[:2], -1, len(self.order))[..., list(self.order)]
        panels = steps[:, np.add.outer(self.starts, range(self.width))].swapaxes(2, 3)
        return (panels.astype(INT32) - self.offset if self.offset else panels).astype(self.stored)


def emit_scalar_contraction(
    kernel: Kernel, group: Group, anchor: Node, problem: Contraction, schedule: ScalarSchedule
) -> None:
    f, (images, height, width) = kernel.f, problem.pixels
    wraps = schedule.pixels.total > width

    def pixel_at(line: Sequence[Index], along: Index) -> Sequence[Index]:
        if not wraps:
            return *line, along
        row, column = f.divide(along, width)
        return *(f.divide(row, height) if images > 1 else (ZERO, row)), column

    with f.loop(problem.sets) as weight_set:
        for panels in schedule.channels.spans:
            with (
                _each_tile(kernel, schedule.channels, panels) as (panel, channel),
                kernel.loops((1, 1) if wraps else (images, height)) as line,
            ):
                for tiles in schedule.pixels.spans:
                    with _each_tile(kernel, schedule.pixels, tiles) as (_, along):
                        pixels = [pixel_at(line, along + i) for i in range(tiles.size)]
                        place = _Place(weight_set, panels, panel, channel, pixels)
                        sums = _Tile(kernel, problem, schedule, place).reduce()
                        _finish(kernel, group, anchor, problem, place, sums)


@dataclass(frozen=True, slots=True)
class _Place:
    weight_set: Index
    panels: Span
    panel: Index  # among those
    channel: Index
    pixels: Sequence[Sequence[Index]]  # image, row, column


@contextmanager
def _each_tile(kernel: Kernel, tiling: Tiling, span: Span) -> Iterator[tuple[Index, Index]]:
    """Its number, and where it starts."""
    with kernel.f.loop(span.tiles) as number:
        end = tiling.total if tiling.overlaps else span.tiles * span.size
        yield number, kernel.tile_start(number, span.size, end) + span.first


def _data(kernel: Kernel, problem: Contraction, place: _Place) -> _Cursor:
    stored = problem.x.encoding.dtype
    first, *others = (weighted_sum((place.weight_set, *p), problem.x_strides) for p in place.pixels)
    across = (others[0] - first).constant if others else 0
    start = kernel.f.address(kernel.pointer(problem.x), first * stored.itemsize)
    return _Cursor(start, stored, across, stored.itemsize)


def _weights(
    kernel: Kernel, problem: Contraction, schedule: ScalarSchedule, place: _Place
) -> tuple[_Cursor, int]:
    """Also the elements from one step to the next."""
    kind, weights, (first, count, width) = problem.dot, problem.weights, place.panels
    if isinstance(weights, View):
        stored, strides = weights.encoding.dtype, weights.strides
        origin = weighted_sum((place.weight_set, ZERO, place.channel, ZERO), strides)
        start = kernel.f.address(kernel.pointer(weights), origin * stored.itemsize)
        return _Cursor(start, stored, strides[2], stored.itemsize), strides[1]
    stored, offset = kind.weights, problem.weight_offset
    starts = tuple(min(first + n * width, schedule.channels.total - width) for n in range(count))
    packing = _Packing(starts, width, problem.run_length, _order(kind), offset, stored)
    panel_bytes = problem.steps * width * kind.depth * stored.itemsize
    piece = Piece(weights, problem.sets * count * panel_bytes, packing)
    packed = next((at for at, other in kernel.packed if other.arrange == packing), None)
    origin = (place.weight_set * count + place.panel) * panel_bytes
    origin += kernel.pack(piece) if packed is None else packed
    start = kernel.f.address(kernel.constants, origin)
    align = min(kind.depth * stored.itemsize, kernel.cpu.alignment)
    return _Cursor(start, stored, kind.depth, align, offset), width * kind.depth


class _Tile:
    """The sums of some pixels and channels."""

    def __init__(
        self, kernel: Kernel, problem: Contraction, schedule: ScalarSchedule, place: _Place
    ) -> None:
        self.kernel, self.problem, self.schedule = kernel, problem, schedule
        self.data = _data(kernel, problem, place)
        self.weights, self.weight_step = _weights(kernel, problem, schedule, place)
        f, dtype = kernel.f, problem.bias.dtype
        first = (place.weight_set * problem.channels + place.channel) * dtype.itemsize
        start = f.pin(f.address(kernel.constants, first + kernel.pack_once(problem.bias)))
        biases = [f.load(start, n * dtype.itemsize, dtype) for n in range(place.panels.size)]
        self.sums = [[f.variable(bias) for bias in biases] for _ in place.pixels]
        self.pointers = self.data.pointer, self.weights.pointer
        lasting = (*chain(*self.sums), *self.pointers)
        self.registers = dict(zip(lasting, kernel.cpu.tile_registers, strict=False))

    def reduce(self) -> list[list[Variable]]:
        (rows, down), (columns, across) = self.problem.runs
        row_steps = self.problem.steps // rows
        row = partial(self._repeat, self._run, columns, across, row_steps // columns)
        self._repeat(row, rows, down, row_steps)
        return self.sums

    def _run(self) -> None:
        kind, (steps, singles) = self.problem.dot, steps_of_run(self.problem)
        self._repeat(self._step, steps, kind.depth, 1)
        for position in range(singles):
            self._single(steps * kind.depth + position)
        self.weights.ahead += self.weight_step * bool(singles)

    def _repeat(self, part: Callable[[], None], count: int, stride: int, steps: int) -> None:
        """Each part has so many `steps`, and its data lie `stride` past those of the one before.

        A part moves the weights on by itself. The data end up where they began.
        """
        f, data, weights = self.kernel.f, self.data, self.weights
        turns, together, rest = self.schedule.turns(count, steps)

        def parts(count: int) -> None:
            for _ in range(count):
                part()
                data.ahead += stride

        if turns:
            data.settle()
            weights.settle()
            # In place of a counter, which would take a register. Broadcast weights do not move.
            leader, pace = (
                (weights, steps * self.weight_step) if self.weight_step else (data, stride)
            )
            end = leader.address(turns * together * pace)
            with f.repeat():
                parts(together)
                data.settle()
                weights.settle()
                f.leave_if(leader.address().equals(end))
        parts(rest)
        data.ahead -= count * stride

    def _step(self) -> None:
        kind = self.problem.dot
        assert kind.unpacking or kind.depth == 1
        if kind.unpacking:
            data, weights = (partial(x.halves, kind) for x in (self.data, self.weights))
            self._multiply(data, weights, partial(dot_of_halves, kind))
        else:
            self._single(0)
        self.weights.ahead += self.weight_step

    def _single(self, position: int) -> None:
        """One product for each sum. `position` counts from where the data are."""
        cpu, kind = self.kernel.cpu, self.problem.dot
        within_step = _order(kind)[position % kind.depth]
        self._multiply(
            lambda pixel: iter([self.data.element(cpu, pixel, position, kind.sums)]),
            lambda channel: iter([self.weights.element(cpu, channel, within_step, kind.sums)]),
            lambda total, a, b: multiply_add(cpu, a, b, total),
        )

    def _multiply(
        self,
        passing: Callable[[int], Iterator[Reg]],
        held: Callable[[int], Iterator[Reg]],
        add_product: Callable[[Reg, Reg, Reg], Reg],
    ) -> None:
        """Given the operands of each pixel and each channel. The fewer stay in registers."""
        sums: Sequence[Sequence[Variable]] = self.sums
        if len(sums) < len(sums[0]):
            passing, held, sums = held, passing, list(zip(*sums, strict=True))
        # All are loaded before the first pin, so that one instruction can fetch two words.
        loaded = [list(held(member)) for member in range(len(sums[0]))]
        free = iter(self.kernel.cpu.tile_registers[len(self.registers) :])
        columns = [[self._pinned(x, next(free, "")) for x in column] for column in loaded]
        for member, row in enumerate(sums):
            for part, operand in enumerate(passing(member)):
                for total, column in zip(row, columns, strict=True):
                    product = add_product(total.get(), operand, column[part])
                    total.set(self._pinned(product, self.registers.get(total, "")))
            if self.schedule.is_tight:  # LLVM spills what is used least
                for pointer in self.pointers:
                    pointer.set(self.kernel.f.pin(pointer.get(), self.registers.get(pointer, "")))

    def _pinned(self, x: Reg, register: str) -> Reg:
        is_word = is_integer(x.dtype) and x.dtype.itemsize <= self.kernel.cpu.index.itemsize
        return self.kernel.f.pin(x, register) if is_word else x


def _finish(
    kernel: Kernel,
    group: Group,
    anchor: Node,
    problem: Contraction,
    place: _Place,
    sums: Sequence[Sequence[Variable]],
) -> None:
    """A channel at a time, so that only its constants take registers."""
    for channel in range(place.panels.size):
        for pixel, row in zip(place.pixels, sums, strict=True):
            origin = problem.result_position(place.weight_set, pixel, place.channel)
            finish(kernel, group, Site.along(origin, -1, [channel]), anchor, row[channel].get())
