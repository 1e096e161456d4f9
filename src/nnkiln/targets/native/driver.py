"""Writes the function that calls the kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TypeAlias

import numpy as np

from nnkiln.ir.types import BOOL, INT32, Array
from nnkiln.targets.native.code.builder import POINTER, WORD, ZERO, Function, Index, Reg, Variable
from nnkiln.targets.native.code.llvm_text import Printed, print_function
from nnkiln.targets.native.planning import Action, Branch, Call, Tape
from nnkiln.targets.native.polling import FUEL, Timer, cost_of, poll_function
from nnkiln.targets.native.processors import FloatMode, Processor
from nnkiln.targets.native.runtime.pool_layout import MOST_ARGUMENTS, Job, Pool
from nnkiln.targets.native.runtime.watch import STOPPED
from nnkiln.targets.native.views import Buffer, Space, View

# What has a place in the arena or the weights: a buffer, a call's constants or a tape's table.
Holder: TypeAlias = Buffer | Call | Tape
Offsets: TypeAlias = dict[Holder, int]

ENTRY = "run"
# LLVM's time for one function grows faster than its length.
_MOST_CALLS_IN_A_ROW, _CALLS_IN_A_HELPER = 256, 64


def table_of(tape: Tape) -> Array:
    """For each turn, the number of its call and then its rows, in the narrowest type."""
    width = max(len(each.moving) for each in tape.calls)
    table = np.array([(call, *rows, *[0] * (width - len(rows))) for call, rows in tape.turns])
    return table.astype(np.min_scalar_type(table.max()))


class Driver:
    """Writes `status run(weights, arena, io)`."""

    def __init__(
        self,
        cpu: Processor,
        offsets: Offsets,
        flush_subnormals: FloatMode | None,
        splits: bool = False,
    ) -> None:
        """If it `splits`, a long run of calls becomes several `helpers`."""
        self._cpu, self._splits = cpu, splits
        self.helpers: list[Printed] = []
        self.f = Function(INT32, cpu.index)
        self.kernels: dict[str, Printed] = {}
        self.failures: list[str] = []
        self._offsets, self._mode = offsets, flush_subnormals
        self._weights, self._arena, self._io = (self.f.parameter(POINTER) for _ in range(3))
        self._pool_and_job: tuple[Reg, Reg] | None = None
        self._has_entered_pool = False
        self._polling: tuple[Reg, Reg, Variable] | None = None  # the watch, the timer and the fuel
        if self._mode:
            self._callers_mode = self._mode.get(self.f)
            self._mode.set(self._callers_mode | self._mode.flush)

    def enter_pool(self, position_in_io: int, job_offset: int) -> None:
        pool = self.f.load(self._io, position_in_io * WORD, POINTER)
        self._pool_and_job = pool, self.f.address(self._arena, job_offset)
        self._ask_pool(Pool.ENTER)
        self._has_entered_pool = True

    def poll_in_loops(self, position_in_io: int, timer_offset: int) -> None:
        f = self.f
        watch, timer = (
            f.load(self._io, position_in_io * WORD, POINTER),
            f.address(self._arena, timer_offset),
        )
        f.store(timer, Timer.DUE * WORD, f.compute(0))
        self._polling = watch, timer, f.variable(f.compute(FUEL))
        self.helpers.append(poll_function())

    def perform(self, actions: Sequence[Action]) -> None:
        for are_calls, group in groupby(actions, lambda action: isinstance(action, Call)):
            run = list(group)
            if self._splits and are_calls and len(run) > _MOST_CALLS_IN_A_ROW:
                for start in range(0, len(run), _CALLS_IN_A_HELPER):
                    self._delegate(run[start : start + _CALLS_IN_A_HELPER])
            else:
                self._perform_here(run)

    def _delegate(self, calls: Sequence[Action]) -> None:
        helper = Driver(self._cpu, self._offsets, None)
        helper.kernels, helper.failures = self.kernels, self.failures
        if self._pool_and_job:
            helper._pool_and_job = helper.f.parameter(POINTER), helper.f.parameter(POINTER)
        helper.perform(calls)
        helper.f.return_(0)
        self.helpers.append(print_function(helper.f, f"{ENTRY}_{len(self.helpers)}"))
        arguments = self._weights, self._arena, self._io, *(self._pool_and_job or ())
        status = self.f.call(self.helpers[-1].name, INT32, *arguments)
        with self.f.when(status > 0):
            self.leave(status)

    def _perform_here(self, actions: Sequence[Action]) -> None:
        f = self.f
        for action in actions:
            if isinstance(action, Call):
                self.call(action, {})
            elif isinstance(action, Tape):
                self._play(action)
            elif isinstance(action, Branch):
                holds = f.load(self._pointer(action.condition), 0, BOOL)
                for condition, branch in ((holds, action.then), (~holds, action.otherwise)):
                    with f.when(condition):
                        self.perform(branch)
            else:
                with f.repeat():
                    self.perform(action.test)
                    f.leave_if(~f.load(self._pointer(action.condition), 0, BOOL))
                    self.perform(action.body)
                    self._poll(cost_of((*action.test, *action.body)))

    def leave(self, status: Reg | int) -> None:
        if self._has_entered_pool:
            self._ask_pool(Pool.LEAVE)
        if self._mode:
            self._mode.set(self._callers_mode)
        self.f.return_(status)

    def _poll(self, cost: int) -> None:
        if not self._polling:
            return
        f, (watch, timer, fuel) = self.f, self._polling
        fuel.set(fuel.get() - cost)
        with f.when(fuel.get() <= 0):
            fuel.set(FUEL)
            if self._mode:  # Signal handlers are the caller's code.
                self._mode.set(self._callers_mode)
            with f.when(f.call(poll_function().name, INT32, watch, timer) > 0):
                self.leave(STOPPED)
            if self._mode:
                self._mode.set(self._callers_mode | self._mode.flush)

    def _play(self, tape: Tape) -> None:
        table = table_of(tape)
        with self.f.loop(len(table)) as turn:
            record = self.f.address(self._weights, turn * table[0].nbytes + self._offsets[tape])
            number, *rows = (
                self.f.load(record, column * table.itemsize, table.dtype).to(self.f.index)
                for column in range(table.shape[1])
            )
            self._choose(tape, range(len(tape.calls)), number, rows)

    def _choose(self, tape: Tape, among: range, number: Reg, rows: Sequence[Reg]) -> None:
        if len(among) == 1:
            chosen = tape.calls[among.start]
            steps = zip(chosen.moving, rows, chosen.pitches, strict=False)
            self.call(chosen.call, {position: row.index * pitch for position, row, pitch in steps})
            return
        half = len(among) // 2
        is_early = number < among[half]
        for condition, part in ((is_early, among[:half]), (~is_early, among[half:])):
            with self.f.when(condition):
                self._choose(tape, part, number, rows)

    def call(self, call: Call, moved: Mapping[int, Index]) -> None:
        f, name = self.f, call.code.name
        self.kernels[name] = call.code
        arguments = [
            self._pointer(a, moved.get(position, ZERO)) if isinstance(a, View) else f.compute(a)
            for position, a in enumerate(call.arguments)
        ]
        constants = f.address(self._weights, self._offsets[call])
        if call.shares == 1:
            self._check(call, f.call(name, INT32, constants, *arguments))
        elif self._pool_and_job and len(arguments) <= MOST_ARGUMENTS:
            words = {
                Job.KERNEL: f.address_of(name),
                Job.SHARES: f.compute(call.shares),
                Job.CONSTANTS: constants,
                **dict(enumerate(arguments, Job.ARGUMENTS)),
            }
            for field, word in words.items():
                f.store(self._pool_and_job[1], field * WORD, word)
            self._check(call, self._ask_pool(Pool.SHARE))
        else:
            with f.loop(call.shares) as share:
                self._check(call, f.call(name, INT32, constants, f.compute(share), *arguments))
        self.failures += call.failures

    def _check(self, call: Call, status: Reg) -> None:
        if call.failures:
            with self.f.when(status > 0):
                self.leave(status + len(self.failures))

    def _ask_pool(self, function: Pool) -> Reg:
        assert self._pool_and_job
        pool, job = self._pool_and_job
        return self.f.call(self.f.load(pool, function * WORD, POINTER), INT32, pool, job)

    def _pointer(self, view: View, moved: Index = ZERO) -> Reg:
        f, buffer = self.f, view.buffer
        offset = moved + view.offset * view.encoding.dtype.itemsize
        if buffer.space is Space.CALLER:
            return f.address(f.load(self._io, buffer.position * WORD, POINTER), offset)
        base = self._arena if buffer.space is Space.ARENA else self._weights
        return f.address(base, offset + self._offsets[buffer])
