"""Executes a program one step at a time, in any order that its synchronisation allows."""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnkiln.errors import ExecutionError, within
from nnkiln.ir.types import Array
from nnkiln.limits import check_time
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.memory import Memories, Space, space_of
from nnkiln.targets.ascend.ordering import order
from nnkiln.targets.ascend.program import Instruction, Program, Task, place, task_place
from nnkiln.targets.ascend.tiles import Tile

_ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}
_WAITS = ("wait", "cross_wait")
_MOST_HELD_TASKS = 20


class Touch(NamedTuple):
    """One access. `how` is "read", "write", "signal" or "observe"."""

    how: str
    space: Space
    tile: Tile
    atomic: str | None = None
    replaced: Array | None = None  # what a signal's tile held before


class Deadlock(ExecutionError):  # noqa: N818 - the usual word
    """`blocked` says what each step that cannot go on waits for."""

    def __init__(self, blocked: dict[str, str]) -> None:
        self.blocked = blocked
        lines = (f"{where} waits for {what}" for where, what in blocked.items())
        super().__init__("\n  ".join(("deadlock:", *lines)))


class Execution:
    """Without a seed, the step that comes first in the program is always taken first.

    But an instruction that `is_put_off` is taken only when no other can be. With None for the
    inputs, the steps are taken and nothing is computed.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Array] | None,
        seed: int | None = None,
        is_put_off: Callable[[Instruction], bool] | None = None,
    ) -> None:
        self.program, self.ordering, self.memories = program, order(program), Memories(program)
        self._computes = inputs is not None
        if inputs is not None:
            _load(self.memories, program, inputs)
        steps = range(len(self.ordering.steps))
        self._priority = (
            list(steps) if seed is None else random.Random(seed).sample(steps, len(steps))
        )
        for step, (_, _, instruction) in enumerate(self.ordering.steps if is_put_off else ()):
            if instruction and is_put_off and is_put_off(instruction):
                self._priority[step] += len(steps)
        self._missing = [len(before) for before in self.ordering.before]
        for wait in self.ordering.never_signalled():
            self._missing[wait] += 1
        self._after: list[list[int]] = [[] for _ in steps]
        for step, before in enumerate(self.ordering.before):
            for earlier in before:
                self._after[earlier].append(step)
        self._ready = sorted((self._priority[i], i) for i in steps if not self._missing[i])
        self._blocked: dict[int, str] = {}
        self._is_done = [False] * len(steps)
        self._remaining = len(steps)

    def upcoming(self) -> int | None:
        """The step that `advance` will take, or None at the end."""
        while self._ready:
            step = self._ready[0][1]
            task, position, instruction = self.ordering.steps[step]
            if not (instruction and instruction.opcode.awaits):
                return step
            with within(place(task, position)):
                reason = instruction.opcode.awaits(_Access(self, task), instruction)
            if reason is None:
                return step
            self._blocked[heapq.heappop(self._ready)[1]] = reason
        if self._remaining:
            raise Deadlock(self.waiting())
        return None

    def advance(self) -> list[Touch]:
        """Take the upcoming step. Returns what it accessed."""
        _, step = heapq.heappop(self._ready)
        task, position, instruction = self.ordering.steps[step]
        access = _Access(self, task)
        if self._computes and instruction and not instruction.opcode.sync:
            with within(place(task, position)):
                _execute(instruction, access)
        self._is_done[step], self._remaining = True, self._remaining - 1
        freed = []
        for later in self._after[step]:
            self._missing[later] -= 1
            if not self._missing[later]:
                freed.append(later)
        if self._blocked and any(touch.space.memory == "GM" for touch in access.touches):
            freed += self._blocked
            self._blocked.clear()
        for later in freed:
            heapq.heappush(self._ready, (self._priority[later], later))
        return access.touches

    def outputs(self) -> list[Array]:
        spaces = [Space(rank, None, "GM") for rank in range(self.program.ranks)]
        stacks = (
            np.stack([self.memories.read(space, tensor.tile) for space in spaces])
            for tensor in self.program.with_role("output")
        )
        return [stack if len(spaces) > 1 else stack[0, ...] for stack in stacks]

    def waiting(self, describe: Callable[[Task, int], str] = place) -> dict[str, str]:
        """The waits that have been reached. All else that remains is queued behind them."""
        steps, reasons, held_tasks = self.ordering.steps, dict(self._blocked), {}
        for step, (task, position, instruction) in enumerate(steps):
            if self._is_done[step]:
                continue
            before = self.ordering.before[step]
            unfinished = [steps[i] for i in before if not self._is_done[i]]
            if position < 0:
                names = ", ".join(dict.fromkeys(each.task.name for each in unfinished))
                held_tasks[task_place(task)] = f"the end of task {names}"
            elif instruction and instruction.opcode.sync in _WAITS and self._is_done[before[0]]:
                setters = " and ".join(describe(*each[:2]) for each in unfinished)
                reasons[step] = setters or "a flag that nothing sets"
        waits = {describe(*steps[step][:2]): reason for step, reason in sorted(reasons.items())}
        return waits or dict(itertools.islice(held_tasks.items(), _MOST_HELD_TASKS))


def run(program: Program, inputs: Sequence[Array], seed: int | None = None) -> list[Array]:
    """The program must have been verified and lowered."""
    execution = Execution(program, inputs, seed)
    while execution.upcoming() is not None:
        check_time()
        execution.advance()
    return execution.outputs()


def _load(memories: Memories, program: Program, inputs: Sequence[Array]) -> None:
    for rank in range(program.ranks):
        space = Space(rank, None, "GM")
        for tensor in (*program.with_role("constant"), *program.with_role("window")):
            stored = np.frombuffer(tensor.data, np.uint8) if tensor.role == "constant" else 0
            memories.bytes_of(space)[tensor.tile.address : tensor.tile.end] = stored
        for tensor, array in zip(program.with_role("input"), inputs, strict=True):
            memories.write(space, tensor.tile, array[rank, ...] if program.ranks > 1 else array)


def _execute(instruction: Instruction, access: _Access) -> None:
    opcode = instruction.opcode
    with np.errstate(all="ignore"):
        if opcode.perform:
            opcode.perform(access, instruction)
        elif opcode.compute:
            results = opcode.compute(instruction, *map(access.read, instruction.inputs))
            results = results if isinstance(results, tuple) else (results,)
            for tile in instruction.outputs[len(results) :]:
                access.write(tile, np.zeros(tile.shape, tile.dtype))
            for tile, values in zip(instruction.outputs, results, strict=False):
                access.write(tile, values)


@dataclass(slots=True)
class _Access:
    execution: Execution
    task: Task
    touches: list[Touch] = field(default_factory=list)

    @property
    def chip(self) -> Chip:
        return self.execution.program.chip

    @property
    def rank(self) -> int:
        return self.task.rank

    @property
    def ranks(self) -> int:
        return self.execution.program.ranks

    def peek(self, tile: Tile) -> Array:
        return self.execution.memories.read(self._space(tile), tile)

    def read(self, tile: Tile) -> Array:
        self.touches.append(Touch("read", self._space(tile), tile))
        return self.peek(tile)

    def observe(self, tile: Tile) -> Array:
        self.touches.append(Touch("observe", self._space(tile), tile))
        return self.peek(tile)

    def write(self, tile: Tile, values: Array, atomic: str | None = None) -> None:
        self._store("write", tile, values, atomic)

    def signal(self, tile: Tile, values: Array, atomic: str | None = None) -> None:
        self._store("signal", tile, values, atomic)

    def _store(self, how: str, tile: Tile, values: Array, atomic: str | None) -> None:
        values = np.asarray(values).astype(tile.dtype, copy=False)
        if values.shape != tile.shape:
            raise ExecutionError(
                f"the result has the shape {list(values.shape)}, and its tile {list(tile.shape)}"
            )
        if atomic:
            values = np.asarray(_ATOMICS[atomic](self.peek(tile), values))
        replaced = self.peek(tile) if how == "signal" else None
        self.touches.append(Touch(how, self._space(tile), tile, atomic, replaced))
        self.execution.memories.write(self._space(tile), tile, values)

    def _space(self, tile: Tile) -> Space:
        space = space_of(tile, self.task, self.execution.program)
        # The verifier cannot see the ranks that an instruction chooses by its data.
        if space.rank != self.rank and not any(
            window.tile.address <= tile.address and tile.end <= window.tile.end
            for window in self.execution.program.with_role("window")
        ):
            raise ExecutionError(f"byte {tile.address} of rank {space.rank} is in no window")
        return space
