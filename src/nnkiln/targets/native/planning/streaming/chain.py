"""The order in which stages take turns, and the windows that hold the rows between them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnkiln.ir.graph import Value
from nnkiln.ir.sizes import resized
from nnkiln.targets.native.planning.placement import meets, new_view
from nnkiln.targets.native.planning.streaming.stages import ROWS, Stage, Tap, copying
from nnkiln.targets.native.views import Buffer, View


class Event(NamedTuple):
    """A row is written: by its stage, or as padding if it lies above or below the image."""

    stage: Stage
    row: int
    oldest: int  # the first row of the same image that is still to be read, at most `row`


class Chain:
    """Stages in an order in which they can run. What is not `leaving` lives in a window.

    An image that is stored whole has no border, so a stage that needs one reads a copy.
    """

    def __init__(self, stages: Sequence[Stage], leaving: Collection[Value]) -> None:
        self.stages: list[Stage] = []
        # Of each image in a window: how it would be stored, if all of it were.
        self.layouts: dict[Value, View] = {}
        taps = _taps_by_image(stages)
        for stage in stages:
            if stage.result not in leaving:
                self._lay_out(stage.result, taps[stage.result])
            served = tuple(map(self._served, stage.taps))
            self.stages.append(stage if served == stage.taps else replace(stage, taps=served))
        self._makers = {stage.result: stage for stage in self.stages}
        self._readers: dict[Value, list[tuple[Stage, Tap]]] = {x: [] for x in self._makers}
        for stage in self.stages:
            for tap in stage.taps:
                self._readers.setdefault(tap.image, []).append((stage, tap))

    def events(self, most_rows: int | None = None) -> list[Event]:
        """Each row is made when it is first needed. `most_rows` stops each result early."""
        following = {stage: -self._top(stage.result) for stage in self.stages}
        events: list[Event] = []

        def make(stage: Stage, end: int) -> None:
            while (row := following[stage]) < end:
                for tap in stage.taps if 0 <= row < stage.rows else ():
                    if maker := self._makers.get(tap.image):
                        make(maker, tap.start(row) + tap.height)
                starts = [
                    tap.start(max(following[reader], 0))
                    for reader, tap in self._readers[stage.result]
                    if following[reader] < reader.rows
                ]
                events.append(Event(stage, row, min([row, *starts])))
                following[stage] = row + 1

        for stage, end in sorted(self._goals(most_rows), key=lambda goal: goal[1] / goal[0].rows):
            make(stage, end)
        return events

    def windows(self, events: Sequence[Event]) -> dict[Value, Buffer]:
        """Each has the fewest rows that serve, with the border at their sides."""
        heights = dict.fromkeys(self.layouts, 1)
        for stage, row, oldest in events:
            if stage.result in heights:
                heights[stage.result] = max(heights[stage.result], row - oldest + 1)
        return {x: _window(self.layouts[x].buffer, height) for x, height in heights.items()}

    def _goals(self, most_rows: int | None) -> Iterator[tuple[Stage, int]]:
        """A running sum is a goal too, or else it would fall behind the others."""
        for stage in self.stages:
            is_sum = any(tap.image is stage.result for tap in stage.taps)
            is_cut_short = most_rows and stage.rows == 1
            if (stage.result not in self.layouts or is_sum) and not is_cut_short:
                ends = range(1, stage.rows + 1)[:most_rows]
                yield from ((stage, end) for end in ends)

    def _top(self, image: Value) -> int:
        return self.layouts[image].buffer.border.sizes[0] if image in self.layouts else 0

    def _lay_out(self, image: Value, taps: Sequence[Tap]) -> None:
        self.layouts[image] = new_view(image.dtype, image.shape, [tap.demand for tap in taps])

    def _served(self, tap: Tap) -> Tap:
        image = tap.image
        if meets(self.layouts.get(image) or new_view(image.dtype, image.shape), tap.demand):
            return tap
        self.stages.append(copy := copying(image))
        self._lay_out(copy.result, [tap])
        return replace(tap, image=copy.result)


def is_one_line(window: Buffer) -> bool:
    """Such a window keeps nothing from one row to the next, so others can use its memory."""
    return window.shape[ROWS] == 1 and not window.border


def _taps_by_image(stages: Sequence[Stage]) -> dict[Value, list[Tap]]:
    taps: dict[Value, list[Tap]] = {stage.result: [] for stage in stages}
    for stage in stages:
        for tap in stage.taps:
            taps.setdefault(tap.image, []).append(tap)
    return taps


def _window(whole: Buffer, height: int) -> Buffer:
    border = replace(whole.border, sizes=(0, 0, *whole.border.sizes[2:]))
    return replace(whole, shape=resized(whole.shape, ROWS, height), border=border)
