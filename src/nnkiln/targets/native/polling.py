"""Lets Python stop a loop, for a signal or a timeout.

A turn takes its cost from some fuel. When that is gone the clock is read, and only when the time
has come is the GIL taken. So a short loop pays one subtraction a turn, and waits for no thread.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from enum import IntEnum
from functools import cache

from nnkiln.ir.types import INT32, DType
from nnkiln.targets.native.code.builder import INDEX, POINTER, WORD, Function, Reg
from nnkiln.targets.native.code.llvm_text import Printed, print_function
from nnkiln.targets.native.planning import Action, Branch, Call, Loop
from nnkiln.targets.native.runtime.watch import FIRST_WAIT, Watch
from nnkiln.targets.native.views import View

FUEL = 1 << 24  # about the bytes that are touched between two readings of the clock
_LEAST_COST = 1 << 10


class Timer(IntEnum):
    """Words in the caller's arena."""

    DUE = 0  # when Python is next asked, in nanoseconds; 0 before the first reading
    SECONDS = 1
    NANOSECONDS = 2


def cost_of(actions: Iterable[Action]) -> int:
    """Of one turn. A loop within it pays for its own turns."""
    cost = _LEAST_COST
    for action in actions:
        if isinstance(action, Call):
            views = (x for x in action.arguments if isinstance(x, View))
            cost += _LEAST_COST + action.constant_bytes + sum(x.buffer.nbytes for x in views)
        elif isinstance(action, Branch):
            cost += max(cost_of(action.then), cost_of(action.otherwise))
        elif isinstance(action, Loop):
            cost += cost_of(action.test)
    return min(cost, FUEL)


@cache
def poll_function() -> Printed:
    """`poll(watch, timer)` returns 1 if Python has raised an exception, which stays set."""
    f = Function(INT32)
    watch, timer = f.parameter(POINTER), f.parameter(POINTER)

    def call(field: Watch, *arguments: Reg, result: DType = POINTER) -> Reg:
        return f.call(f.load(watch, field * WORD, POINTER), result, *arguments)

    clock = f.literal(time.CLOCK_MONOTONIC, INT32)
    call(Watch.clock_gettime, clock, f.address(timer, Timer.SECONDS * WORD), result=INT32)
    due, seconds, nanoseconds = (f.load(timer, field * WORD, INDEX) for field in Timer)
    now = seconds * 1_000_000_000 + nanoseconds
    with f.when(due.equals(0)):
        f.store(timer, Timer.DUE * WORD, now + FIRST_WAIT)
    with f.when((due > 0) & (now >= due)):
        held = call(Watch.PyGILState_Ensure, result=INT32)
        wait = call(Watch.PyObject_CallNoArgs, f.load(watch, Watch.LOOK * WORD, POINTER))
        with f.when(wait.equals(f.literal(0, POINTER))):
            call(Watch.PyGILState_Release, held)
            f.return_(1)
        f.store(timer, Timer.DUE * WORD, now + call(Watch.PyLong_AsSsize_t, wait, result=INDEX))
        call(Watch.Py_DecRef, wait)
        call(Watch.PyGILState_Release, held)
    f.return_(0)
    return print_function(f, "poll_python")
