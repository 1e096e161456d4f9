"""Plans a chain as a tape: one kernel for each stage, and a table of whose turn it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.targets.native.planning.planner import Action, Call, Planner, RowCall, Tape, Turn, step
from nnkiln.targets.native.planning.streaming.chain import Chain, Event, is_one_line
from nnkiln.targets.native.planning.streaming.stages import ROWS, Stage, Tap
from nnkiln.targets.native.views import Buffer, View


@step("stream")
def _stream(planner: Planner, node: Node) -> Sequence[View]:
    homes = [planner.homes[value] for value in node.outputs]
    whole = dict(zip(node.outputs, homes, strict=True)) | {x: planner.view(x) for x in node.inputs}
    chain = Chain(node.attrs["stages"], node.outputs)
    events = chain.events()
    recorder = _Recorder(planner, chain, whole, chain.windows(events))
    for event in events:
        recorder.record(event)
    planner.actions.append(recorder.tape())
    return homes


class _Recorder:
    """A full window moves the rows that are still needed to its top, so kernels see no wrap."""

    def __init__(
        self,
        planner: Planner,
        chain: Chain,
        whole: Mapping[Value, View],
        windows: Mapping[Value, Buffer],
    ) -> None:
        self._planner, self._chain, self._whole, self._windows = planner, chain, whole, windows
        self._tops: dict[Value, int] = {}  # the row of the image at the top of each window
        self._calls: list[RowCall] = []
        self._turns: list[Turn] = []
        # For each job, the numbers of its calls and which of the job's views each of them moves.
        self._jobs: dict[Hashable, list[tuple[int, list[int]]]] = {}

    def tape(self) -> Tape:
        return Tape(self._calls, self._turns)

    def record(self, event: Event) -> None:
        stage, row, oldest = event
        if stage.result in self._windows:
            self._make_room(stage.result, row, oldest)
        if 0 <= row < stage.rows:
            self._compute(stage, row)
        else:
            self._fill(stage.result, row - self._tops[stage.result])

    def _make_room(self, image: Value, row: int, oldest: int) -> None:
        window = self._windows[image]
        if image not in self._tops:
            self._tops[image] = row
            for slot in range(window.shape[ROWS]) if window.border else ():
                self._fill(image, slot)
        if row - self._tops[image] == window.shape[ROWS]:
            line = _bordered_row(window, image)
            for kept in range(oldest, row):
                slots = kept - self._tops[image], kept - oldest
                self._do(("move", image), self._copy, [line, line], slots)
            self._tops[image] = oldest

    def _fill(self, image: Value, slot: int) -> None:
        line = _bordered_row(self._windows[image], image)

        def plan(views: Sequence[View]) -> list[Action]:
            fill = constant(self._chain.layouts[image].buffer.border.fill, image.dtype)
            return self._copy([self._planner.view(fill).broadcast(line.shape), *views])

        self._do(("fill", image), plan, [line], [slot])

    def _compute(self, stage: Stage, row: int) -> None:
        def plan(views: Sequence[View]) -> list[Action]:
            operands = [*views[:-1], *(self._whole[x] for x in stage.fixed)]
            return self._planner.nested(stage.row, operands, views[-1:]).plan()

        taps = [*stage.taps, Tap(stage.result)]
        slots = [tap.start(row) - self._tops.get(tap.image, 0) for tap in taps]
        if stage in self._jobs:
            self._do(stage, plan, (), slots)
            return
        first = len(self._calls)
        self._do(stage, plan, list(map(self._first_rows, taps)), slots)
        if (window := self._windows.get(stage.result)) and is_one_line(window):
            self._calls[first] = replace(self._calls[first], replaces=window)

    def _copy(self, views: Sequence[View]) -> list[Action]:
        planner = self._planner.nested(Graph((), (), ()), (), ())
        planner.copy(*views)
        return planner.actions

    def _first_rows(self, tap: Tap) -> View:
        """Even a view of one row keeps its stride, by which it will be moved."""
        if window := self._windows.get(tap.image):
            view = window.whole(tap.image.dtype)
            spare = window.border.sizes[2] - tap.demand.border.sizes[2]
            view = view.narrowed(2, spare, tap.shape[2])
        else:
            view = self._whole[tap.image]
            view = view.broadcast((1, *view.shape)[-4:])  # an average may have lost an axis
        return replace(view, shape=resized(view.shape, ROWS, tap.height))

    def _do(
        self,
        job: Hashable,
        plan: Callable[[Sequence[View]], list[Action]],
        views: Sequence[View],
        rows: Sequence[int],
    ) -> None:
        """Take a turn with each of the views moved down by its number of `rows`."""
        if job not in self._jobs:
            # Views of one buffer move apart, so each is planned with a stand-in of its own.
            apart = [replace(x, buffer=replace(x.buffer, drift=x.strides[ROWS])) for x in views]
            self._jobs[job] = [self._add(call, apart, views) for call in plan(apart)]
        for number, moved in self._jobs[job]:
            self._turns.append(Turn(number, tuple(rows[view] for view in moved)))

    def _add(
        self, call: Action, apart: Sequence[View], views: Sequence[View]
    ) -> tuple[int, list[int]]:
        assert isinstance(call, Call)
        numbers = {view.buffer: number for number, view in enumerate(apart)}
        arguments, moved = list(call.arguments), {}
        for position, argument in enumerate(arguments):
            if isinstance(argument, View) and argument.buffer in numbers:
                moved[position] = number = numbers[argument.buffer]
                arguments[position] = replace(argument, buffer=views[number].buffer)
        pitches = [
            views[n].strides[ROWS] * views[n].encoding.dtype.itemsize for n in moved.values()
        ]
        call = replace(call, arguments=tuple(arguments))
        self._calls.append(RowCall(call, tuple(moved), tuple(pitches)))
        return len(self._calls) - 1, list(moved.values())


def _bordered_row(window: Buffer, image: Value) -> View:
    length = math.prod(window.border.around(window.shape)[2:])
    return View(window, image.dtype, (1, 1, 1, length), (0, length, 0, 1))
