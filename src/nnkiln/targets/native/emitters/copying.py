"""Copies and fills on a scalar core, a word at a time wherever the core allows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nnkiln.ir.types import UINT32, DType
from nnkiln.targets.native.code.builder import ZERO, Function, Index, Reg
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.scope import decoded, encoded
from nnkiln.targets.native.schedules.copying import WORD_BYTES, CopySchedule, Moves
from nnkiln.targets.native.views import View

# Loads that stand together may become one instruction, but each takes a register.
_LOADS_TOGETHER = 2


def emit_copy(kernel: Kernel, source: View, destination: View, schedule: CopySchedule) -> None:
    f, moves, size = kernel.f, schedule.moves, destination.encoding.dtype.itemsize
    length = ZERO + schedule.run_bytes
    if schedule.run_bytes > moves.unit * moves.unrolled:
        length = kernel.number(schedule.run_bytes).index  # so that copies share their code
    with kernel.loops([count for _, count in schedule.loops]) as counters:
        origin = [ZERO] * len(destination.shape)
        for (axis, _), counter in zip(schedule.loops, counters, strict=True):
            origin[axis] = counter
        site = Site.along(origin, 0, [0])

        def start(view: View) -> Reg:
            return f.address(kernel.pointer(view), site.locate(view.strides)[0] * size)

        if schedule.fills:
            element = decoded(source, kernel.load(source, site))
            word = repeated(encoded(kernel.cpu, destination, element))
            fill_run(f, start(destination), length, word, moves)
        else:
            _copy_run(f, start(source), start(destination), length, moves)


def repeated(element: Reg) -> Reg:
    """A word that is full of the element."""
    unsigned = _unsigned(element.dtype.itemsize)
    ones = int(np.ones(WORD_BYTES // unsigned.itemsize, unsigned).view(UINT32)[0])
    return element.view(unsigned).to(UINT32) * ones


def fill_run(f: Function, start: Reg, length: Index, word: Reg, moves: Moves) -> None:
    _move_run(f, start, length, moves, lambda _, dtype: word.to(dtype))


def _copy_run(f: Function, source: Reg, start: Reg, length: Index, moves: Moves) -> None:
    def load(place: Index, dtype: DType) -> Reg:
        return f.load(source, place, dtype, align=min(moves.alignment, dtype.itemsize))

    _move_run(f, start, length, moves, load)


def _move_run(
    f: Function, start: Reg, length: Index, moves: Moves, fetch: Callable[[Index, DType], Reg]
) -> None:
    """By whole turns, then by units, and then by whatever the length is surely a multiple of."""

    def move(place: Index, size: int, count: int) -> None:
        for first in range(0, count, _LOADS_TOGETHER):
            places = [place + i * size for i in range(first, min(first + _LOADS_TOGETHER, count))]
            for at, value in [(at, fetch(at, _unsigned(size))) for at in places]:
                f.store(start, at, value, align=min(moves.alignment, size))

    done = ZERO
    stages = [(moves.unit, moves.unrolled), (moves.unit, 1), (moves.alignment, 1)]
    for size, count in dict.fromkeys(stages):
        turns, _ = f.divide(length - done, size * count)
        if turns.terms:
            with f.loop(turns) as turn:
                move(done + turn * (size * count), size, count)
        else:
            move(done, size, turns.constant * count)
        done += turns * (size * count)


def _unsigned(size: int) -> DType:
    return np.dtype(f"u{size}")
