"""Writes the tasks of a product: GM to L1, L1 to L0, the cube, and out through the fixpipe."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from nnkiln.ir.sizes import rounded_up
from nnkiln.ir.types import Shape
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.cube.schedules import Problem, Schedule
from nnkiln.targets.ascend.compiler.kernel import Kernel
from nnkiln.targets.ascend.tiles import DTYPES, Tile, per_block

_Span: TypeAlias = tuple[int, int]  # a start and a size
# Moves a span of the depth of what is in L1 to L0.
_Feed: TypeAlias = Callable[[int, int], Tile]


class Operands(NamedTuple):
    """Of one of a problem's products, in GM.

    The factors are [M, K] and [K, N], or else [1, C, H, W] and [O, C, H, W].
    """

    left: Tile
    right: Tile
    bias: Tile | None
    result: Tile  # [pixels, filters]


@dataclass(frozen=True, slots=True)
class Extras:
    """What changes the values but not the schedule."""

    corner: Shape = (0, 0)  # the padding above and to the left
    pad_value: float = 0.0
    relu: bool = False


def kernels_for(
    chip: Chip, problem: Problem, schedule: Schedule, products: Sequence[Operands], extras: Extras
) -> Iterator[Kernel]:
    """Each core gets a run of tiles. Neighbours have the same filters, which may stay in L1."""
    patches = views.boxes(problem.plane, schedule.patch)
    filters = views.spans(problem.filters, schedule.filters)
    tiles = list(itertools.product(filters, products, patches))
    cuts = [len(tiles) * core // schedule.cores for core in range(schedule.cores + 1)]
    for first, last in itertools.pairwise(cuts):
        writer = _Writer(Kernel(chip, "aic"), problem, schedule, extras)
        for columns, operands, (corner, patch) in tiles[first:last]:
            writer.tile(operands, corner, patch, columns)
        yield writer.kernel


class _Writer:
    def __init__(self, kernel: Kernel, problem: Problem, schedule: Schedule, extras: Extras):
        self.kernel, self.problem, self.schedule, self.extras = kernel, problem, schedule, extras
        self._resident: dict[str, tuple[Tile, Tile]] = {}  # the last source and copy, by name

    def tile(self, operands: Operands, corner: Shape, patch: Shape, columns: _Span) -> None:
        kernel, problem, schedule = self.kernel, self.problem, self.schedule
        shape = math.prod(patch), columns[1]
        start = corner[0] * problem.plane[1] + corner[1], columns[0]
        dtype = DTYPES["i32" if problem.dtype.kind == "i" else "f32"]
        sums = kernel.allocate("sums", "L0C", dtype, shape, copies=schedule.accumulators)
        opcode, addends = "A_MUL_B", self._bias(operands.bias, columns)
        for channels in views.spans(problem.channels, schedule.channels):
            if len(operands.left.shape) == 2:
                depth, rows = channels[1], (start[0], shape[0])
                left = self._matrix("L0A", operands.left, rows, channels)
                right = self._matrix("L0B", operands.right, channels, columns)
            else:
                depth = rounded_up(channels[1], per_block(problem.dtype)) * problem.taps
                left = self._windows(views.narrowed(operands.left, 1, *channels), corner, patch)
                right = self._filters(views.narrowed(operands.right, 1, *channels), columns)
            for span in views.spans(depth, schedule.depth):
                kernel.emit(opcode, sums, left(*span), right(*span), *addends)
                opcode, addends = "A_MULACC_B", (sums,)
        kernel.emit("L0C_COPY_OUT", operands.result.part(start, shape), sums, relu=self.extras.relu)

    def _brought(
        self, name: str, opcode: str, source: Tile, memory: str, layout: str | None
    ) -> Tile:
        """A copy, unless the last one of that name is of the same tile."""
        if name not in self._resident or self._resident[name][0] != source:
            copy = self.kernel.allocate(name, memory, source.dtype, source.shape, layout, copies=2)
            self._resident[name] = source, self.kernel.emit(opcode, copy, source)
        return self._resident[name][1]

    def _operand(self, memory: str, shape: Shape, opcode: str, source: Tile, **attrs: Any) -> Tile:
        name = "left" if memory == "L0A" else "right"
        target = self.kernel.allocate(name, memory, source.dtype, shape, copies=2)
        return self.kernel.emit(opcode, target, source, **attrs)

    def _bias(self, bias: Tile | None, columns: _Span) -> tuple[Tile, ...]:
        if bias is None:
            return ()
        row = self._brought("bias", "L1_COPY_IN_DMA", views.narrowed(bias, 0, *columns), "L1", "nd")
        return (self._brought("bias_row", "L1_TO_BT", row, "BT", "nd"),)

    def _matrix(self, memory: str, matrix: Tile, rows: _Span, columns: _Span) -> _Feed:
        """One that is stored by columns is loaded as it lies, and turned on the way to L0."""
        part = matrix.part(*zip(rows, columns, strict=True))
        name, depth_axis = ("a", 1) if memory == "L0A" else ("b", 0)
        is_packed = matrix.layout != "nd"
        is_turned = not is_packed and matrix.axes[0].outer == 1 < matrix.axes[1].outer
        source = views.transposed(part, (1, 0)) if is_turned else part
        load, layout = ("L1_COPY_IN_DMA", matrix.layout) if is_packed else ("L1_COPY_IN", "nz")
        stored = self._brought(name, load, source, "L1", layout)
        move = f"L1_TO_L0_{memory[-1]}T" if is_turned else f"L1_TO_{memory}"

        def feed(start: int, depth: int) -> Tile:
            piece = views.narrowed(stored, depth_axis ^ is_turned, start, depth)
            return self._operand(memory, piece.shape[:: -1 if is_turned else 1], move, piece)

        return feed

    def _windows(self, image: Tile, corner: Shape, patch: Shape) -> _Feed:
        """Only what the patch reaches is loaded. The padding is added on the way to L0A."""
        problem, padding = self.problem, []
        for axis, size in enumerate(image.shape[2:]):
            first = corner[axis] * problem.stride[axis] - self.extras.corner[axis]
            last = first + problem.reach(axis, patch[axis])
            image = views.narrowed(image, 2 + axis, max(first, 0), min(last, size) - max(first, 0))
            padding += [max(-first, 0), max(last - size, 0)]
        stored = self._brought("features", "L1_COPY_IN_CONV", image, "L1", "nc1hwc0")
        window = {
            "filter": problem.kernel,
            "strides": _where_used(problem.stride, patch),
            "dilations": _where_used(problem.dilation, problem.kernel),
            "padding": tuple(padding),
            "pad_value": self.extras.pad_value,
        }
        return lambda start, depth: self._operand(
            "L0A", (math.prod(patch), depth), "LOAD3D_CONV", stored, start_k=start, **window
        )

    def _filters(self, filters: Tile, columns: _Span) -> _Feed:
        part = views.narrowed(filters, 0, *columns)
        stored = self._brought("filters", "L1_COPY_IN_FRACTAL_Z", part, "L1", "fractal_z")
        return lambda start, depth: self._operand(
            "L0B", (depth, columns[1]), "LOAD2D_CONV", stored, start_k=start
        )


def _where_used(steps: Shape, counts: Shape) -> Shape:
    """A step that is never taken may be too long for its field."""
    return tuple(step if count > 1 else 1 for step, count in zip(steps, counts, strict=True))
