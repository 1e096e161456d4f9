"""One walk through a verified program, which finds what any order of its steps could do wrong."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nnkiln.errors import Error
from nnkiln.ir.types import Array
from nnkiln.targets.ascend.checker import flags, races
from nnkiln.targets.ascend.checker.accesses import Accesses
from nnkiln.targets.ascend.checker.clocks import Clock, Clocks
from nnkiln.targets.ascend.checker.history import WRITES, History, Record
from nnkiln.targets.ascend.checker.signals import Signal, Signals, learnt
from nnkiln.targets.ascend.checker.source import Source
from nnkiln.targets.ascend.memory import Space, space_of
from nnkiln.targets.ascend.program import Program, Task, Tensor
from nnkiln.targets.ascend.simulator.execution import Deadlock, Execution, Touch
from nnkiln.targets.ascend.verifier import Tensors
from nnkiln.targets.machine import Finding

MOST_OF_A_KIND = 100


class Analysis:
    def __init__(self, program: Program, inputs: Sequence[Array] | None) -> None:
        self._source = Source(program)
        self._program = program = self._source.lowered
        self._accesses, self._tensors = Accesses(program), Tensors(program)
        needs_values = self._accesses.depend_on_data
        self._assumes_inputs = needs_values and inputs is None and bool(program.with_role("input"))
        values = (_zeros(program) if inputs is None else inputs) if needs_values else None
        # Signals come as late as they can, so that each wait ends at the first value that suits it.
        is_put_off = self._accesses.may_signal if needs_values else None
        self._execution = Execution(program, values, is_put_off=is_put_off)
        self._ordering = self._execution.ordering
        self._clocks = Clocks(self._ordering)
        self._signals = Signals(self._execution.memories)
        self._rules: dict[int, list[flags.Rule]] = defaultdict(list)
        for rule in flags.rules(self._ordering):
            self._rules[rule.later].append(rule)
        self._shared_spaces = _shared_spaces(program)
        self._histories: dict[tuple[Space, Tensor | None], History] = {}
        self._races: dict[tuple[int, int], races.Race] = {}
        self._broken_rules: list[Finding] = []
        self._unwritten: dict[int, Finding] = {}

    def findings(self) -> list[Finding]:
        stoppage = self._walk()
        racing = {step for pair in self._races for step in pair}
        kinds: dict[str, Iterable[Finding]] = {
            "races": (
                races.report(self._races[pair], self._ordering, self._source, self._clocks)
                for pair in sorted(self._races, key=lambda pair: (pair[1], -pair[0]))
            ),
            "blocked instructions": stoppage,
            "unmatched flags": (
                Finding(self._place(step), fault)
                for step, fault in sorted(flags.unmatched(self._ordering))
            ),
            "misused flags": dict.fromkeys(self._broken_rules),
            # A read that races may only have come too soon.
            "reads of unwritten memory": (
                finding for step, finding in sorted(self._unwritten.items()) if step not in racing
            ),
            "unwritten outputs": () if stoppage else self._unwritten_outputs(),
        }
        findings = [finding for kind, found in kinds.items() for finding in _capped(kind, found)]
        if findings and self._assumes_inputs:
            note = "its accesses depend on data, and were followed for inputs of zeros"
            findings.append(Finding("program", note, is_warning=True))
        return findings

    def _walk(self) -> list[Finding]:
        """Returns what kept it from the end."""
        step: int | None = None
        try:
            while (step := self._execution.upcoming()) is not None:
                self._take(step)
        except Deadlock:
            blocked = self._execution.waiting(self._source.place).items()
            return [Finding(where, f"deadlock: it waits for {what}") for where, what in blocked]
        except Error as error:
            return [Finding("program", f"it cannot be followed to the end: {error}")]
        return []

    def _take(self, step: int) -> None:
        task, position, it = self._ordering.steps[step]
        clock = self._clocks.enter(step)
        awaits = it and it.opcode.awaits
        news = self._signals.news(Space(task.rank, None, "GM"), clock) if awaits else []
        touches = self._execution.advance()
        for touch in touches if news else ():
            for published in learnt(news, touch.tile) if touch.how == "observe" else ():
                clock = self._clocks.learn(step, published)
        for rule in self._rules.get(step, ()):
            if not self._clocks.is_over(rule.earlier, clock):
                fault = rule.fault.format(self._place(rule.earlier))
                self._broken_rules.append(Finding(self._place(step), fault, rule.is_warning))
        if it and not it.opcode.sync:
            is_computed = self._accesses.depend_on_data
            self._access(step, touches if is_computed else self._accesses.of(it, task), clock)
        elif position == len(task.instructions):
            self._end(task)

    def _access(self, step: int, touches: list[Touch], clock: Clock) -> None:
        lane = self._clocks.lane(step)
        tracked = [
            (touch, *found)
            for touch in touches
            if touch.tile.size and (found := self._history_of(touch, step))
        ]
        # All are compared before any is noted, since an instruction does not race with itself.
        for touch, history, tensor in tracked:
            if len(self._races) <= MOST_OF_A_KIND:
                for other, common in history.conflicts(touch, clock):
                    first, second = sorted((other, Record(step, touch)), key=lambda r: r.step)
                    race = races.Race(first, second, common, _memory_name(touch, tensor))
                    self._races.setdefault((first.step, second.step), race)
        for touch, history, tensor in tracked:
            is_read = touch.how not in WRITES or touch.atomic
            if is_read and (absent := history.unwritten(touch.tile)):
                where = f"{absent} of {_memory_name(touch, tensor)}"
                message = f"unwritten memory: it reads {where}, which nothing has written before"
                self._unwritten.setdefault(step, Finding(self._place(step), message))
            history.add(Record(step, touch), lane)
            if touch.how == "signal":
                self._signals.add(Signal(step, lane, touch, clock))

    def _history_of(self, touch: Touch, step: int) -> tuple[History, Tensor | None] | None:
        """None for the tensors that nothing may write."""
        space, tile, tensor = touch.space, touch.tile, None
        if space.memory == "GM":
            # An address that comes from data has not been through the verifier.
            is_remote = space.rank != self._ordering.steps[step].task.rank
            try:
                tensor = self._tensors.check_access(tile, touch.how in WRITES, is_remote)
            except Error as error:
                raise Error(f"{self._place(step)}: {error}") from None
            if tensor.role in ("input", "constant"):
                return None
        return self._history(space, tensor), tensor

    def _history(self, space: Space, tensor: Tensor | None) -> History:
        if (space, tensor) not in self._histories:
            self._histories[space, tensor] = (
                History(tensor.tile.address, tensor.tile.end, tensor.role == "window")
                if tensor
                else History(0, self._program.chip.capacities[space.memory])
            )
        return self._histories[space, tensor]

    def _end(self, task: Task) -> None:
        for memory in self._program.chip.capacities:
            space = Space(task.rank, task.core, memory)
            if space not in self._shared_spaces and (history := self._histories.get((space, None))):
                history.forget_accesses()

    def _unwritten_outputs(self) -> Iterator[Finding]:
        for tensor in self._program.with_role("output"):
            for rank in range(self._program.ranks if tensor.tile.size else 0):
                if absent := self._history(Space(rank, None, "GM"), tensor).unwritten(tensor.tile):
                    where = f"{f'rank {rank}, ' if rank else ''}output {tensor.name!r}"
                    yield Finding(where, f"unwritten output: nothing writes {absent} of GM")

    def _place(self, step: int) -> str:
        return self._source.place(*self._ordering.steps[step][:2])


def _zeros(program: Program) -> list[Array]:
    ranks = (program.ranks,) if program.ranks > 1 else ()
    return [np.zeros((*ranks, *x.tile.shape), x.tile.dtype) for x in program.with_role("input")]


def _shared_spaces(program: Program) -> set[Space]:
    """The memories that the other side of a cluster reaches."""
    foreign = {"aic": "UB", "aiv": "L1"}
    return {
        space_of(tile, task, program)
        for task in program.tasks
        for it in task.instructions
        for tile in (*it.inputs, *it.outputs)
        if tile.memory == foreign.get(task.core.kind)
    }


def _memory_name(touch: Touch, tensor: Tensor | None) -> str:
    space, name = touch.space, tensor.name if tensor else touch.tile.buffer
    owner = f"{space.core}'s " if space.core else f"rank {space.rank}'s " if space.rank else ""
    return f"{owner}{space.memory} ({name!r})" if name else f"{owner}{space.memory}"


def _capped(kind: str, findings: Iterable[Finding]) -> list[Finding]:
    some = list(itertools.islice(findings, MOST_OF_A_KIND + 1))
    if len(some) > MOST_OF_A_KIND:
        some[-1] = Finding("program", f"there are more {kind}", some[-1].is_warning)
    return some
