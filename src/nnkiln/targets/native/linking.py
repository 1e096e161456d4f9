"""Joins kernel calls into one function, with one block of weights and one arena."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nnkiln.core import memo
from nnkiln.ir.types import BOOL, INT32, Array
from nnkiln.passes.arena import Lifetime, plan_arena
from nnkiln.targets.native.code.builder import POINTER, Function, Reg
from nnkiln.targets.native.code.llvm_text import Printed, print_function, print_module
from nnkiln.targets.native.constants import Piece
from nnkiln.targets.native.emitters.kernel import ALIGNMENT
from nnkiln.targets.native.planning import Action, Branch, Call, Loop
from nnkiln.targets.native.processors import FloatMode
from nnkiln.targets.native.runtime.memory import aligned_bytes
from nnkiln.targets.native.runtime.pool_layout import JOB_WORDS, MOST_ARGUMENTS, Job, Pool
from nnkiln.targets.native.schedules import sharing
from nnkiln.targets.native.views import Buffer, Space, View

ENTRY = "run"
_WORD = POINTER.itemsize
# Smaller constants are copied, and so lie beside those that are used next.
_LEAST_SHARED_BYTES = 4 << 10

# In the arena or the weights: of each buffer, and of the constants of each call.
Offsets: TypeAlias = dict[Buffer | Call, int]


class _Group(NamedTuple):
    pieces: tuple[tuple[int, Piece], ...]  # each with its offset
    nbytes: int


@dataclass(frozen=True, slots=True)
class Image:
    """The last function is `status run(weights, arena, io)`.

    `io` holds pointers to the inputs, the outputs, the `variables` and, if there is work for more
    `threads` than one, the pool.
    A status of n > 0 stands for failures[n - 1]. The `borrowed` weights lie in the memory of
    earlier programs, and the code finds them by their distance from `weights`.
    """

    functions: tuple[Printed, ...]
    weights: Array
    borrowed: Sequence[Array]
    arena_bytes: int
    variables: tuple[str, ...]
    failures: tuple[str, ...]
    threads: int = 1

    @property
    def text(self) -> str:
        return print_module(self.functions)


def link(
    actions: Sequence[Action],
    variables: tuple[str, ...],
    flush_subnormals: FloatMode | None,
    tensors: int = 0,
) -> Image:
    """`tensors` counts the inputs and outputs."""
    offsets, arena_bytes = _plan_arena(actions)
    weights, borrowed = _pack_weights(actions, offsets)
    driver = _Driver(offsets, flush_subnormals)
    if (threads := _threads_worth_using(actions)) > 1:
        driver.enter_pool(tensors + len(variables), arena_bytes)
        arena_bytes += JOB_WORDS * _WORD
    driver.perform(actions)
    driver.leave(0)
    functions = (*driver.kernels.values(), print_function(driver.f, ENTRY))
    failures = tuple(driver.failures)
    return Image(functions, weights, borrowed, arena_bytes, variables, failures, threads)


def _threads_worth_using(actions: Sequence[Action]) -> int:
    calls = [action for action, _ in _in_order(actions) if isinstance(action, Call)]
    work = sum(call.shared_cycles for call in calls)
    return max(call.shares for call in calls) if work > sharing.LEAST_MODEL_CYCLES else 1


class _Driver:
    """Writes the function that calls the kernels."""

    def __init__(self, offsets: Offsets, flush_subnormals: FloatMode | None) -> None:
        self.f = Function(INT32)
        self.kernels: dict[str, Printed] = {}
        self.failures: list[str] = []
        self._offsets, self._mode = offsets, flush_subnormals
        self._weights, self._arena, self._io = (self.f.parameter(POINTER) for _ in range(3))
        self._pool_and_job: tuple[Reg, Reg] | None = None
        if self._mode:
            self._callers_mode = self._mode.get(self.f)
            self._mode.set(self._callers_mode | self._mode.flush)

    def enter_pool(self, position_in_io: int, job_offset: int) -> None:
        pool = self.f.load(self._io, position_in_io * _WORD, POINTER)
        self._pool_and_job = pool, self.f.address(self._arena, job_offset)
        self._ask_pool(Pool.ENTER)

    def perform(self, actions: Sequence[Action]) -> None:
        f = self.f
        for action in actions:
            if isinstance(action, Call):
                self._call(action)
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

    def leave(self, status: Reg | int) -> None:
        if self._pool_and_job:
            self._ask_pool(Pool.LEAVE)
        if self._mode:
            self._mode.set(self._callers_mode)
        self.f.return_(status)

    def _call(self, call: Call) -> None:
        f, name = self.f, call.code.name
        self.kernels[name] = call.code
        arguments = [
            self._pointer(a) if isinstance(a, View) else f.compute(a) for a in call.arguments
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
                f.store(self._pool_and_job[1], field * _WORD, word)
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
        return self.f.call(self.f.load(pool, function * _WORD, POINTER), INT32, pool, job)

    def _pointer(self, view: View) -> Reg:
        f, buffer, offset = self.f, view.buffer, view.offset * view.encoding.dtype.itemsize
        if buffer.space is Space.CALLER:
            return f.address(f.load(self._io, buffer.position * _WORD, POINTER), offset)
        base = self._arena if buffer.space is Space.ARENA else self._weights
        return f.address(base, self._offsets[buffer] + offset)


def _in_order(actions: Sequence[Action]) -> Iterator[tuple[Action, list[Buffer]]]:
    """Each action with the buffers that it names. A loop comes both before and after its parts."""
    for action in actions:
        if isinstance(action, Call):
            yield action, [a.buffer for a in action.arguments if isinstance(a, View)]
        elif isinstance(action, Branch):
            yield action, [action.condition.buffer]
            yield from _in_order([*action.then, *action.otherwise])
        else:
            yield action, [action.condition.buffer]
            yield from _in_order([*action.test, *action.body])
            yield action, []


def _plan_arena(actions: Sequence[Action]) -> tuple[Offsets, int]:
    lifetimes: dict[Buffer, Lifetime] = {}
    loop_starts: dict[Loop, int] = {}
    for step, (action, buffers) in enumerate(_in_order(actions)):
        if isinstance(action, Loop) and (start := loop_starts.setdefault(action, step)) < step:
            # What comes into a loop is needed again at every turn.
            buffers = [b for b, life in lifetimes.items() if life.first <= start <= life.last]
        for buffer in buffers:
            if buffer.space is Space.ARENA:
                first = lifetimes[buffer].first if buffer in lifetimes else step
                lifetimes[buffer] = Lifetime(buffer.nbytes, first, step)
    offsets, size = plan_arena(list(lifetimes.values()), ALIGNMENT)
    # The spare line is for dot products that read a whole word at the end of the last buffer.
    return dict(zip(lifetimes, offsets, strict=True)), size + ALIGNMENT


def _constant_groups(actions: Sequence[Action]) -> dict[Buffer | Call, _Group]:
    """The constants that each call and each stored buffer finds at one address, in order of use."""
    groups: dict[Buffer | Call, _Group] = {}
    for action, buffers in _in_order(actions):
        if isinstance(action, Call):
            groups[action] = _Group(action.constants, action.constant_bytes)
        for buffer in buffers:
            if buffer not in groups and buffer.data is not None:
                size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
                groups[buffer] = _Group(((0, Piece(buffer.data, buffer.data.nbytes)),), size)
    return groups


def _pack_weights(actions: Sequence[Action], offsets: Offsets) -> tuple[Array, list[Array]]:
    """Lay out the constants that no earlier program holds, and enter all places in `offsets`."""
    groups = _constant_groups(actions)
    keys = {
        user: tuple((offset, piece.key) for offset, piece in group.pieces)
        for user, group in groups.items()
        if group.nbytes >= _LEAST_SHARED_BYTES and memo.is_recording()
    }
    borrowed = {user: held for user, key in keys.items() if (held := memo.recall(key)) is not None}
    own = {user: group for user, group in groups.items() if user not in borrowed}
    weights, start = aligned_bytes(sum(group.nbytes for group in own.values())), 0
    for user, group in own.items():
        offsets[user], memory = start, weights[start : start + group.nbytes]
        start += group.nbytes
        for offset, piece in group.pieces:
            piece.write(memory, offset)
        if user in keys:
            memo.remember(keys[user], memory)
    offsets |= {user: held.ctypes.data - weights.ctypes.data for user, held in borrowed.items()}
    return weights, list(borrowed.values())
