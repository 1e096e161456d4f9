"""Joins kernel calls into one function, with one block of weights and one arena."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnkiln import limits
from nnkiln.core import memo
from nnkiln.ir.sizes import CACHE_LINE
from nnkiln.ir.types import Array
from nnkiln.passes.arena import Lifetime, plan_arena
from nnkiln.targets.native.code.builder import WORD
from nnkiln.targets.native.code.llvm_text import Printed, print_function, print_module
from nnkiln.targets.native.constants import Piece
from nnkiln.targets.native.driver import ENTRY, Driver, Holder, Offsets, table_of
from nnkiln.targets.native.planning import Action, Branch, Call, Loop, Tape
from nnkiln.targets.native.polling import Timer
from nnkiln.targets.native.processors import FloatMode, Processor
from nnkiln.targets.native.runtime.memory import aligned_bytes
from nnkiln.targets.native.runtime.pool_layout import JOB_WORDS
from nnkiln.targets.native.schedules import sharing
from nnkiln.targets.native.views import Buffer, Space, View

# Smaller constants are copied, and so lie beside those that are used next.
_LEAST_SHARED_BYTES = 4 << 10


class _Group(NamedTuple):
    pieces: tuple[tuple[int, Piece], ...]  # each with its offset
    nbytes: int


@dataclass(frozen=True, slots=True)
class Image:
    """The last of the `callers` is `status run(weights, arena, io)`.

    `io` holds pointers to the inputs, the outputs, the `variables` and, if there is work for more
    `threads` than one, the pool. If it `polls`, the words of `runtime/watch.py` come last.
    A status of n > 0 stands for failures[n - 1]. The `borrowed` weights lie in the memory of
    earlier programs, and the code finds them by their distance from `weights`.
    """

    kernels: tuple[Printed, ...]
    callers: tuple[Printed, ...]
    weights: Array
    borrowed: Sequence[Array]
    arena_bytes: int
    variables: tuple[str, ...]
    failures: tuple[str, ...]
    threads: int = 1
    polls: bool = False

    @property
    def functions(self) -> tuple[Printed, ...]:
        return *self.kernels, *self.callers

    @property
    def text(self) -> str:
        return print_module(self.functions)


def link(
    actions: Sequence[Action],
    cpu: Processor,
    variables: tuple[str, ...],
    flush_subnormals: FloatMode | None,
    tensors: int = 0,
    polls: bool = False,
) -> Image:
    """`tensors` counts the inputs and outputs."""
    offsets, arena_bytes = arena_offsets(actions)
    limits.check("arena_bytes", arena_bytes, "the bytes of its arena")
    weights, borrowed = pack_weights(actions, cpu, offsets)
    driver = Driver(cpu, offsets, flush_subnormals, splits=True)
    if (threads := _threads_worth_using(actions)) > 1:
        driver.enter_pool(tensors + len(variables), arena_bytes)
        arena_bytes += JOB_WORDS * WORD
    polls = polls and any(isinstance(action, Loop) for action, _ in in_order(actions))
    if polls:
        driver.poll_in_loops(tensors + len(variables) + (threads > 1), arena_bytes)
        arena_bytes += len(Timer) * WORD
    driver.perform(actions)
    driver.leave(0)
    callers = (*driver.helpers, print_function(driver.f, ENTRY))
    failures = tuple(driver.failures)
    return Image(
        tuple(driver.kernels.values()),
        callers,
        weights,
        borrowed,
        arena_bytes,
        variables,
        failures,
        threads,
        polls,
    )


def _threads_worth_using(actions: Sequence[Action]) -> int:
    calls = [action for action, _ in in_order(actions) if isinstance(action, Call)]
    work = sum(call.shared_cycles for call in calls)
    return max(call.shares for call in calls) if work > sharing.LEAST_MODEL_CYCLES else 1


def in_order(actions: Sequence[Action]) -> Iterator[tuple[Action, list[Buffer]]]:
    """Each action with the buffers that it names. A loop comes both before and after its parts."""
    for action in actions:
        if isinstance(action, Call):
            yield action, [a.buffer for a in action.arguments if isinstance(a, View)]
        elif isinstance(action, Tape):
            yield action, []
            yield from in_order([each.call for each in action.calls])
        elif isinstance(action, Branch):
            yield action, [action.condition.buffer]
            yield from in_order([*action.then, *action.otherwise])
        else:
            yield action, [action.condition.buffer]
            yield from in_order([*action.test, *action.body])
            yield action, []


def arena_lifetimes(actions: Sequence[Action]) -> dict[Buffer, Lifetime]:
    """The steps are those of `in_order`."""
    lifetimes: dict[Buffer, Lifetime] = {}
    loop_starts: dict[Loop, int] = {}
    named: list[list[Buffer]] = []  # by step
    for step, (action, buffers) in enumerate(in_order(actions)):
        named.append(buffers)
        if isinstance(action, Loop) and (start := loop_starts.setdefault(action, step)) < step:
            # What comes into a loop is needed again at every turn.
            inside = (b for each in named[start:] for b in each if b in lifetimes)
            buffers = [b for b in inside if lifetimes[b].first <= start]
        for buffer in buffers:
            if buffer.space is Space.ARENA:
                first = lifetimes[buffer].first if buffer in lifetimes else step
                lifetimes[buffer] = Lifetime(buffer.nbytes, first, step)
    return lifetimes


def arena_offsets(actions: Sequence[Action]) -> tuple[Offsets, int]:
    lifetimes = arena_lifetimes(actions)
    offsets, size = plan_arena(list(lifetimes.values()), CACHE_LINE)
    # The spare line is for dot products that read a whole word at the end of the last buffer.
    return dict(zip(lifetimes, offsets, strict=True)), size + CACHE_LINE


def _group_of(array: Array, cpu: Processor) -> _Group:
    return _Group(((0, Piece(array, array.nbytes)),), cpu.aligned(array.nbytes))


def _constant_groups(actions: Sequence[Action], cpu: Processor) -> dict[Holder, _Group]:
    """The constants that each call and each stored buffer finds at one address, in order of use."""
    groups: dict[Holder, _Group] = {}
    for action, buffers in in_order(actions):
        if isinstance(action, Call):
            groups[action] = _Group(action.constants, action.constant_bytes)
        elif isinstance(action, Tape):
            groups[action] = _group_of(table_of(action), cpu)
        for buffer in buffers:
            if buffer not in groups and buffer.data is not None:
                groups[buffer] = _group_of(buffer.data, cpu)
    return groups


def pack_weights(
    actions: Sequence[Action], cpu: Processor, offsets: Offsets
) -> tuple[Array, list[Array]]:
    """Lay out the constants that no earlier program holds, and enter all places in `offsets`."""
    groups = _constant_groups(actions, cpu)
    keys = {
        user: tuple((offset, piece.key) for offset, piece in group.pieces)
        for user, group in groups.items()
        if group.nbytes >= _LEAST_SHARED_BYTES and memo.is_recording()
    }
    borrowed = {user: held for user, key in keys.items() if (held := memo.recall(key)) is not None}
    own = {user: group for user, group in groups.items() if user not in borrowed}
    limits.check("weight_bytes", sum(x.nbytes for x in groups.values()), "the bytes of its weights")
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
