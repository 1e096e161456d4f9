"""The list of kernel calls that a graph becomes, and the state in which it is drawn up."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from nnkiln.ir.graph import Graph, Node, Origin, Value
from nnkiln.ir.types import FLOAT32, Shape, is_integer
from nnkiln.targets.native import problems
from nnkiln.targets.native.code.languages import print_in
from nnkiln.targets.native.code.llvm_text import Printed
from nnkiln.targets.native.constants import Piece
from nnkiln.targets.native.emitters.border import emit_border
from nnkiln.targets.native.emitters.copying import emit_copy
from nnkiln.targets.native.emitters.kernel import Kernel
from nnkiln.targets.native.emitters.nest import emit_elementwise, emit_reduction
from nnkiln.targets.native.emitters.scope import Group
from nnkiln.targets.native.emitters.tables import is_shuffled
from nnkiln.targets.native.planning.placement import (
    choose_homes,
    meets,
    new_view,
    with_border,
)
from nnkiln.targets.native.planning.repeats import Layer, layer_of
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.schedules.copying import schedule_copy
from nnkiln.targets.native.schedules.nest import (
    NestSchedule,
    schedule_nest,
    with_short_loop_in_lanes,
    without_overlap,
)
from nnkiln.targets.native.views import Buffer, Encoding, Space, View, at_rank, dense_strides


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    code: Printed
    arguments: tuple[View | int, ...]
    constants: tuple[tuple[int, Piece], ...]  # each with its offset
    constant_bytes: int
    failures: tuple[str, ...]
    origin: Origin | None
    schedule: object
    node: Node | None = None  # of the fused graph; none for the copies that end a graph
    shares: int = 1  # how often it is called, each time by any thread
    shared_cycles: float = 0
    # Pairs of an operand and a result that may be the same memory.
    in_place: tuple[tuple[Buffer, Buffer], ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Branch:
    condition: View
    then: Sequence[Action]
    otherwise: Sequence[Action]


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """Runs `test`, and then, for as long as that leaves the condition true, `body` and `test`."""

    test: Sequence[Action]
    condition: View
    body: Sequence[Action]


class Turn(NamedTuple):
    call: int  # among those of the tape
    rows: tuple[int, ...]  # for each of the call's `moving` arguments


@dataclass(frozen=True, slots=True, eq=False)
class RowCall:
    """A call for one row of an image. Some of its views move down by so many rows each turn."""

    call: Call
    moving: tuple[int, ...]  # positions among the arguments
    pitches: tuple[int, ...]  # the bytes from one row of each to the next
    replaces: Buffer | None = None  # whose contents it does not need, and makes anew


@dataclass(frozen=True, slots=True, eq=False)
class Tape:
    """Calls that take turns, in an order that is kept as a table."""

    calls: Sequence[RowCall]
    turns: Sequence[Turn]


Action: TypeAlias = Call | Branch | Loop | Tape
# Plans a node, and returns where its results are.
Step: TypeAlias = Callable[["Planner", Node], View | Sequence[View]]
STEPS: dict[str, Step] = {}
# Sees each kernel as soon as it is written.
Observer: TypeAlias = Callable[[Printed], None]


def step(*ops: str) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS.update(dict.fromkeys(ops, function))
        return function

    return register


class Planner:
    """Plans one graph, whose inputs are at `inputs` and whose outputs must end up at `outputs`."""

    def __init__(
        self,
        graph: Graph,
        cpu: Processor,
        inputs: Sequence[View],
        outputs: Sequence[View],
        on_kernel: Observer,
    ) -> None:
        self.cpu = cpu
        self.actions: list[Action] = []
        self.homes = choose_homes(graph, outputs, cpu)
        self.variables: dict[str, View] = {}
        self.assignments: dict[str, View] = {}
        self._graph, self._outputs, self._on_kernel = graph, outputs, on_kernel
        self._origin: Origin | None = None
        self._node: Node | None = None
        self._views = dict(zip(graph.inputs, inputs, strict=True))
        self._bordered: set[Buffer] = set()
        self._converted: dict[tuple[View, problems.Demand], View] = {}
        self._written: dict[Hashable, tuple[Layer, Call]] = {}

    def plan(self) -> list[Action]:
        for node in self._graph.nodes:
            self._origin, self._node = node.origin, node
            results = STEPS[node.op](self, node)
            views = [results] if isinstance(results, View) else results
            self._views.update(zip(node.outputs, views, strict=True))
        self._node = None
        for value, output in zip(self._graph.outputs, self._outputs, strict=True):
            self.copy(self.view(value), output)
        self.copy_together([(x, self.variables[name]) for name, x in self.assignments.items()])
        return self.actions

    def nested(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> Planner:
        return Planner(graph, self.cpu, inputs, outputs, self._on_kernel)

    def view(self, value: Value) -> View:
        if value not in self._views:
            buffer = Buffer(Space.WEIGHTS, Encoding(value.dtype), value.shape, data=value.data)
            self._views[value] = buffer.whole(value.dtype)
        return self._views[value]

    @contextmanager
    def kernel(self, schedule: object = None, layer: Layer | None = None) -> Iterator[Kernel]:
        """If it is for a `layer`, others like that can `repeat` it."""
        kernel = Kernel(self.cpu, layer.arrays if layer else ())
        yield kernel
        kernel.f.return_(0)
        call = Call(
            print_in(self.cpu.language, kernel.f),
            tuple(kernel.arguments),
            tuple(kernel.packed),
            kernel.packed_bytes,
            tuple(kernel.failures),
            self._origin,
            schedule,
            self._node,
            kernel.shares,
            kernel.shared_cycles,
        )
        self.actions.append(call)
        self._on_kernel(call.code)
        # A failure's message names the node.
        if layer and layer.covers(call.arguments) and not call.failures:
            self._written[layer.form] = layer, call

    def repeat(self, layer: Layer | None) -> bool:
        """Call the kernel of an earlier layer like this one, if there is one."""
        if not layer or layer.form not in self._written:
            return False
        earlier, call = self._written[layer.form]
        arguments = earlier.arguments_for(layer, call.arguments)
        constants = earlier.constants_for(layer, call.constants)
        call = replace(call, arguments=arguments, constants=constants)
        self.actions.append(replace(call, origin=self._origin, node=self._node))
        return True

    def copy(self, source: View, destination: View) -> View:
        if source != destination and 0 not in destination.shape:
            if schedule := schedule_copy(self.cpu, source, destination):
                with self.kernel(schedule) as kernel:
                    emit_copy(kernel, source, destination, schedule)
            else:
                self.loop_nest(Group.copying(source, destination), None)
        return destination

    def copy_together(self, moves: Sequence[tuple[View, View]]) -> None:
        """As if all the sources were read before any destination is written."""
        moves = [(source, destination) for source, destination in moves if source != destination]
        written = {destination.buffer for _, destination in moves}
        saved = [
            self.copy(source, new_view(source.dtype, source.shape))
            if source.buffer in written
            else source
            for source, _ in moves
        ]
        for source, (_, destination) in zip(saved, moves, strict=True):
            self.copy(source, destination)

    def loop_nest(self, group: Group, reduction: Node | None) -> None:
        if not self.repeat(layer := layer_of(group)):
            schedule = nest_schedule(self.cpu, group, reduction)
            with self.kernel(schedule, layer) as kernel:
                if reduction:
                    emit_reduction(kernel, group, reduction, schedule)
                else:
                    emit_elementwise(kernel, group, schedule)
        call = self.actions[-1]
        assert isinstance(call, Call) and isinstance(call.schedule, NestSchedule)
        pairs = () if reduction or call.schedule.overlaps else _in_place(group)
        self.actions[-1] = replace(call, in_place=pairs)

    def demanded(self, view: View, anchor: Node) -> View:
        """The anchor's first operand in the layout that it needs, padding included."""
        wish = problems.demand(self.cpu, anchor)
        if not meets(view, wish):
            if (view, wish) not in self._converted:
                self._converted[view, wish] = self.copy(
                    view, new_view(view.dtype, view.shape, [wish])
                )
            view = self._converted[view, wish]
        if wish.border and view.buffer not in self._bordered:
            self._bordered.add(view.buffer)
            with self.kernel() as kernel:
                emit_border(kernel, view.buffer, view.dtype)
        return with_border(view, wish.border)


def _in_place(group: Group) -> tuple[tuple[Buffer, Buffer], ...]:
    """The operands whose every element lies just where the result's would, each with the result."""

    def layout(view: View) -> Hashable:
        sizes = view.encoding.dtype.itemsize, view.buffer.nbytes
        return view.buffer.space, view.shape, view.strides, view.offset, sizes

    result, views = group.destination, set(group.operands.values())
    tables = {node.inputs[1] for node in group.nodes if node.op == "table"}
    elsewhere = {view.buffer for view in views if layout(view) != layout(result)}
    elsewhere |= {group.operands[x].buffer for x in tables if x in group.operands}
    buffers = dict.fromkeys(view.buffer for view in group.operands.values())
    return tuple((x, result.buffer) for x in buffers if x not in (*elsewhere, result.buffer))


def strides_of(group: Group, rank: int) -> list[Shape]:
    """Of the result, and of all that the group reads element by element."""
    read = [x for node in group.nodes for x in node.inputs[: 1 if node.op == "table" else None]]
    strides = [group.destination.strides]
    for x in dict.fromkeys((*read, group.result)):
        if x in group.operands or x.data is not None:
            steps = group.operands[x].strides if x.data is None else dense_strides(x.shape)
            strides.append(at_rank(steps, rank))
    return strides


def nest_schedule(cpu: Processor, group: Group, reduction: Node | None) -> NestSchedule:
    shape = reduction.inputs[0].shape if reduction else group.result.shape
    # Enough lanes to fill a vector with the narrowest type, unless they are looked up one by one.
    stored = [view.encoding.dtype for view in (group.destination, *group.operands.values())]
    lanes = max(cpu.lanes(dtype) for dtype in stored)
    by_lane = any(node.op == "table" and not is_shuffled(cpu, node) for node in group.nodes)
    if len(group.nodes) > 8 or by_lane:
        lanes = cpu.lanes(FLOAT32)
    elif reduction:
        lanes = 4 * cpu.lanes(reduction.output.dtype)  # hides the latency of the sum
    axis = reduction.attrs["axis"] if reduction else None
    strides = strides_of(group, len(shape))
    if cpu.is_scalar:
        return schedule_nest(shape, strides, 1, axis)
    schedule = schedule_nest(shape, strides, lanes, axis)
    if cpu.is_microcontroller and not reduction:
        return without_overlap(schedule)
    is_narrow = not by_lane and all(is_integer(dtype) and dtype.itemsize <= 2 for dtype in stored)
    if reduction or not (is_narrow or all(dtype == FLOAT32 for dtype in stored)):
        return schedule
    return with_short_loop_in_lanes(schedule, strides, lanes)
