"""When each part of each buffer is in use. Within a tape, that is known row by row."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnkiln.ir.graph import Origin
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT64, Array
from nnkiln.targets.native.planning import Action, Branch, Call, Loop, Tape
from nnkiln.targets.native.views import Buffer, Space, View

_NEVER = -1
# Packing compares each use of a buffer with each of another's.
_MOST_PARTS = 512


@dataclass(slots=True)
class Timeline:
    """A step is a call. Step 0 comes before all of them, and the last step after all."""

    # For each buffer, rows of (first byte, end byte, first step, last step).
    uses: dict[Buffer, Array] = field(default_factory=dict)
    overwritten: dict[Buffer, Buffer] = field(default_factory=dict)  # by a result, in place
    layers: list[tuple[Origin, ...]] = field(default_factory=list)  # at work in each step


def timeline(
    actions: Sequence[Action], given: Collection[Buffer], kept: Collection[Buffer]
) -> Timeline:
    """What is `given` holds data at the start, and what is `kept` must hold it at the end."""
    walk = _Walk(actions)
    walk.step((), given)
    walk.perform(actions)
    walk.step((), kept)
    result = Timeline(layers=walk.layers)
    result.uses = {buffer: parts.uses() for buffer, parts in walk.parts.items()}
    for step, source, destination in walk.in_place:
        is_free = walk.parts[source].last.max() == step == walk.parts[destination].earliest()
        if is_free and destination not in result.overwritten:
            result.overwritten[destination] = source
    for destination, source in reversed(result.overwritten.items()):
        result.uses[source] = np.concatenate([result.uses[source], result.uses.pop(destination)])
    return result


class _Parts:
    """The first and last use of each stretch of `size` bytes."""

    def __init__(self, nbytes: int, size: int) -> None:
        self.nbytes, self.size = nbytes, size
        self.first, self.last = np.full((2, ceil_div(nbytes, size)), _NEVER, INT64)
        self._earlier: list[Array] = []

    def touch(self, step: int, start: int, end: int) -> None:
        span = slice(start // self.size, ceil_div(end, self.size))
        self.first[span] = np.where(self.first[span] == _NEVER, step, self.first[span])
        self.last[span] = step

    def forget(self) -> None:
        """What it holds is not needed again. To keep it all the same costs only memory."""
        if len(uses := self.uses()) < _MOST_PARTS:
            self._earlier = [uses]
            self.first[:] = self.last[:] = _NEVER

    def earliest(self) -> int:
        return int(self.first[self.first != _NEVER].min(initial=np.iinfo(INT64).max))

    def uses(self) -> Array:
        starts = np.arange(len(self.first)) * self.size
        ends = np.minimum(starts + self.size, self.nbytes)
        current = np.stack([starts, ends, self.first, self.last], axis=1)[self.first != _NEVER]
        return np.concatenate([*self._earlier, current])


class _Walk:
    def __init__(self, actions: Sequence[Action]) -> None:
        self.parts: dict[Buffer, _Parts] = {}
        self.layers: list[tuple[Origin, ...]] = []
        self.in_place: list[tuple[int, Buffer, Buffer]] = []
        self._pitches = {
            view.buffer: abs(pitch)
            for tape in actions
            if isinstance(tape, Tape)
            for each in tape.calls
            for position, pitch in zip(each.moving, each.pitches, strict=True)
            if isinstance(view := each.call.arguments[position], View)
        }

    def step(self, layers: tuple[Origin, ...], buffers: Collection[Buffer]) -> None:
        self.layers.append(layers)
        for buffer in buffers:
            self._touch(buffer, 0, buffer.nbytes)

    def perform(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Call):
                self.step(_layers([action]), [x.buffer for x in _views(action).values()])
                step = len(self.layers) - 1
                self.in_place += [(step, *pair) for pair in action.in_place]
            elif isinstance(action, Tape):
                self._play(action)
            elif isinstance(action, Branch):
                self.step((), [action.condition.buffer])
                self.perform([*action.then, *action.otherwise])
            else:
                self._repeat(action)

    def _repeat(self, loop: Loop) -> None:
        """What comes into a loop is needed again at every turn."""
        before = list(self.parts)
        self.step((), [loop.condition.buffer])
        start = len(self.layers) - 1
        self.perform(loop.test)
        self.step((), [loop.condition.buffer])
        self.perform(loop.body)
        self.step((), [x for x in before if self.parts[x].last.max(initial=_NEVER) >= start])

    def _play(self, tape: Tape) -> None:
        layers = _layers([each.call for each in tape.calls])
        extents = [
            {position: (x.buffer, *_extent(x)) for position, x in _views(each.call).items()}
            for each in tape.calls
        ]
        for number, rows in tape.turns:
            each = tape.calls[number]
            self.step(layers, ())
            if each.replaces in self.parts:
                self.parts[each.replaces].forget()
            moves = {
                p: row * pitch
                for p, row, pitch in zip(each.moving, rows, each.pitches, strict=True)
            }
            for position, (buffer, start, end) in extents[number].items():
                self._touch(buffer, start + moves.get(position, 0), end + moves.get(position, 0))

    def _touch(self, buffer: Buffer, start: int, end: int) -> None:
        if buffer.space is not Space.ARENA:
            return
        assert 0 <= start <= end <= buffer.nbytes
        if buffer not in self.parts:
            row = self._pitches.get(buffer) or buffer.nbytes or 1
            rows_in_a_part = buffer.nbytes // (row * _MOST_PARTS) + 1
            self.parts[buffer] = _Parts(buffer.nbytes, row * rows_in_a_part)
        self.parts[buffer].touch(len(self.layers) - 1, start, end)


def _layers(calls: Sequence[Call]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(call.origin for call in calls if call.origin))


def _views(call: Call) -> dict[int, View]:
    return {position: x for position, x in enumerate(call.arguments) if isinstance(x, View)}


def _extent(view: View) -> tuple[int, int]:
    """The first byte of its buffer that a view covers, and the end of the last."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    least, most = (view.offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return least * view.encoding.dtype.itemsize, (most + 1) * view.encoding.dtype.itemsize
