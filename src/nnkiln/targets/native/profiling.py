"""Times each kernel call inside a real inference, so that it meets the caches as it does in use.

A profiled program is the usual one with a small kernel between the others, which reads the clock.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.ir.sizes import CACHE_LINE
from nnkiln.ir.types import INT32, INT64, Array
from nnkiln.targets.native.code.builder import POINTER, WORD, Function
from nnkiln.targets.native.code.llvm_text import Printed, print_function
from nnkiln.targets.native.constants import Piece
from nnkiln.targets.native.planning import Action, Branch, Call, Loop, Observer

MOST_EVENTS = 1 << 17

# The words of the log: a `timespec`, the previous reading, a count, and then the events.
_SECONDS, _NANOSECONDS, _PREVIOUS, _EVENT_COUNT, _EVENTS = range(5)
# The constants of a stamp: the clock's function, the log, the stamp's totals and its number.
_CLOCK, _LOG, _TOTALS, _NUMBER = range(4)
# Before the first call: one stamp starts the clock, and the rest time a stamp itself.
_OPENING_STAMPS = 3


class Profiler:
    """Instruments one program, which only one thread may call. It must outlive those calls."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._log = np.zeros(_EVENTS + 2 * MOST_EVENTS, INT64)
        self._totals = np.zeros((0, 2), INT64)  # nanoseconds and executions, for each stamp
        self._code = _stamp_code()

    def instrument(self, actions: Sequence[Action], on_kernel: Observer) -> list[Action]:
        on_kernel(self._code)
        self._totals = np.zeros((_OPENING_STAMPS + _count_calls(actions), 2), INT64)
        return [*map(self._stamp, range(_OPENING_STAMPS)), *self._stamped(actions)]

    def clear(self) -> None:
        self._totals[...] = self._log[_EVENT_COUNT] = 0

    def totals(self) -> tuple[Array, Array, int]:
        """Each call's nanoseconds and executions since `clear`, and the nanoseconds of a stamp.

        The time of each execution includes that of a stamp.
        """
        nanoseconds, executions = self._totals[_OPENING_STAMPS:].T.copy()
        return nanoseconds, executions, int(self._totals[_OPENING_STAMPS - 1, 0])

    def events(self) -> list[tuple[int, int, int]]:
        """The position in `calls`, the start and the end of each execution, up to a limit."""
        count = min(int(self._log[_EVENT_COUNT]), MOST_EVENTS)
        stamps, ends = self._log[_EVENTS:].reshape(-1, 2)[:count].T.tolist()
        spans = zip(stamps[1:], ends, ends[1:], strict=False)
        return [
            (n - _OPENING_STAMPS, start, end) for n, start, end in spans if n >= _OPENING_STAMPS
        ]

    def _stamped(self, actions: Sequence[Action]) -> list[Action]:
        stamped: list[Action] = []
        for it in actions:
            if isinstance(it, Branch):
                then, otherwise = self._stamped(it.then), self._stamped(it.otherwise)
                stamped.append(replace(it, then=then, otherwise=otherwise))
            elif isinstance(it, Loop):
                test, body = self._stamped(it.test), self._stamped(it.body)
                stamped.append(replace(it, test=test, body=body))
            else:
                assert isinstance(it, Call)
                stamped += [it, self._stamp(_OPENING_STAMPS + len(self.calls))]
                self.calls.append(it)
        return stamped

    def _stamp(self, number: int) -> Call:
        clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
        addresses = (clock, self._log.ctypes.data, self._totals[number].ctypes.data)
        words = np.array([*addresses, number], np.uint64)
        return Call(self._code, (), ((0, Piece(words, words.nbytes)),), CACHE_LINE, (), None, None)


def _count_calls(actions: Sequence[Action]) -> int:
    count = 0
    for action in actions:
        if isinstance(action, Branch):
            count += _count_calls([*action.then, *action.otherwise])
        elif isinstance(action, Loop):
            count += _count_calls([*action.test, *action.body])
        else:
            count += 1
    return count


def _stamp_code() -> Printed:
    """Books the time since the previous stamp."""
    f = Function(INT32)
    constants = f.parameter(POINTER)
    clock, log, totals = (f.load(constants, n * WORD, POINTER) for n in (_CLOCK, _LOG, _TOTALS))
    f.call(clock, INT32, f.literal(time.CLOCK_MONOTONIC, INT32), log)
    seconds, nanoseconds, previous, count = (
        f.load(log, n * WORD, INT64) for n in (_SECONDS, _NANOSECONDS, _PREVIOUS, _EVENT_COUNT)
    )
    now = seconds * 10**9 + nanoseconds
    f.store(log, _PREVIOUS * WORD, now)
    f.store(totals, 0, f.load(totals, 0, INT64) + (now - previous))
    f.store(totals, WORD, f.load(totals, WORD, INT64) + 1)
    with f.when(count < MOST_EVENTS):
        event = (count.index * 2 + _EVENTS) * WORD
        f.store(log, event, f.load(constants, _NUMBER * WORD, INT64))
        f.store(log, event + WORD, now)
        f.store(log, _EVENT_COUNT * WORD, count + 1)
    f.return_(0)
    return print_function(f)
