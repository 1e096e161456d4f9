"""The machine code of the thread pool.

A caller offers each worker a share of a kernel, does the first share, and then takes back any that
has not been begun. So a worker that is asleep, late or missing costs nothing but its help.
"""

from __future__ import annotations

import time

from nnkiln.ir.types import INT32
from nnkiln.targets.native.code.builder import INDEX, POINTER, WORD, Function, Index, Reg
from nnkiln.targets.native.code.llvm_text import print_function, print_module
from nnkiln.targets.native.code.machine import object_code
from nnkiln.targets.native.processors import FloatMode, host
from nnkiln.targets.native.runtime.loader import Loaded, load_all, support_code
from nnkiln.targets.native.runtime.pool_layout import (
    MOST_ARGUMENTS,
    SLOT_WORDS,
    Job,
    Pool,
    Slot,
    State,
)

# All times are in nanoseconds.
_SPIN_TIME = 300_000  # after an inference, before a worker sleeps
_LOOKS_BETWEEN_YIELDS = 256
# A thread that waits this much longer than it should has lost its core, or its partner has.
_STALL = 500_000
# A worker may wake on its caller's core, and the system needs this long to part the two.
_SETTLING_TIME = 20_000_000
# After a stall the pool rests, and twice as long each time that another follows soon.
_SHORTEST_REST, _LONGEST_REST, _SOON = 500_000, 500_000_000, 60_000_000


def pool_code() -> dict[str, Loaded]:
    writers = {"enter": _enter, "share": _share, "leave": _leave, "work": _work}

    def compile_it() -> bytes:
        text = print_module([print_function(write(), name) for name, write in writers.items()])
        return object_code(text, host().machine)

    return load_all([support_code("pool", compile_it)], writers, {})


class _Words:
    def __init__(self, base: Reg) -> None:
        self.f, self.base = base.function, base

    def at(self, field: int) -> Reg:
        return self.f.address(self.base, field * WORD)

    def number(self, field: int) -> Reg:
        return self.f.load_shared(self.at(field), INDEX)

    def pointer(self, field: int) -> Reg:
        return self.f.load_shared(self.at(field), POINTER)

    def set(self, field: int, value: Reg | int) -> None:
        stored = value if isinstance(value, Reg) else self.f.compute(value)
        self.f.store_shared(self.at(field), stored)

    def changes(self, field: int, old: int, new: int) -> Reg:
        return self.f.swap_if(self.at(field), self.f.compute(old), self.f.compute(new))

    def call(self, field: int, *arguments: Reg) -> Reg:
        return self.f.call(self.pointer(field), INT32, *arguments)


def _of_pool_and_job() -> tuple[Function, _Words, _Words]:
    f = Function(INT32)
    return f, _Words(f.parameter(POINTER)), _Words(f.parameter(POINTER))


def _enter() -> Function:
    f, pool, job = _of_pool_and_job()
    job.set(Job.HAS_POOL, 0)
    with f.when(_now(pool, job.at(Job.TIME)) >= pool.number(Pool.RESTS_UNTIL)):
        job.set(Job.HAS_POOL, pool.changes(Pool.IS_TAKEN, 0, 1).to(INDEX))
        job.set(Job.FLOAT_MODE, _float_mode().get(f).to(INDEX))
    f.return_(0)
    return f


def _leave() -> Function:
    f, pool, job = _of_pool_and_job()
    with f.when(job.number(Job.HAS_POOL) > 0):
        pool.set(Pool.IS_TAKEN, 0)
    f.return_(0)
    return f


def _share() -> Function:
    """Returns the status of the first share that fails."""
    f, pool, job = _of_pool_and_job()
    others, clock = job.number(Job.SHARES).index - 1, job.at(Job.TIME)
    started = _now(pool, clock)
    has_help = (job.number(Job.HAS_POOL) > 0) & (started >= pool.number(Pool.RESTS_UNTIL))
    with f.when(has_help), f.loop(others) as other:
        slot = _slot(pool, other + 1)
        slot.set(Slot.JOB, job.base)
        slot.set(Slot.STATE, State.OFFERED)
        with f.when(slot.number(Slot.IS_ASLEEP) > 0), f.when(slot.changes(Slot.IS_ASLEEP, 1, 0)):
            pool.set(Pool.LAST_WAKING, started)
            pool.call(Pool.SEM_POST, slot.at(Slot.SEMAPHORE))
    status = f.variable(_run(job, f.compute(0)))
    finished = _now(pool, clock)
    with f.loop(others) as other:
        slot, is_mine, result = (
            _slot(pool, other + 1),
            f.variable(~has_help),
            f.variable(status.get()),
        )
        with f.when(has_help):
            is_mine.set(slot.changes(Slot.STATE, State.OFFERED, State.IDLE))
        with f.when(is_mine.get()):
            result.set(_run(job, f.compute(other + 1)))
        with f.when(~is_mine.get()):
            with f.repeat():
                f.leave_if(_comes(slot, State.IDLE))
                pool.call(Pool.SCHED_YIELD)
            result.set(slot.number(Slot.STATUS).to(INT32))
            ended = _now(pool, clock)
            with f.when(ended - finished > finished - started + _STALL):
                _rest(pool, ended)
        status.set(status.get().where(status.get() > 0, result.get()))
    f.return_(status.get())
    return f


def _work() -> Function:
    f = Function(POINTER)
    slot = _Words(f.parameter(POINTER))
    pool, clock, mode = _Words(slot.pointer(Slot.POOL)), slot.at(Slot.TIME), _float_mode()
    last_needed = f.variable(f.compute(0))
    with f.repeat():
        with f.when(_comes(slot, State.OFFERED)):
            with f.when(slot.changes(Slot.STATE, State.OFFERED, State.RUNNING)):
                job = _Words(slot.pointer(Slot.JOB))
                mode.set(job.number(Job.FLOAT_MODE).to(mode.dtype))
                slot.set(Slot.STATUS, _run(job, slot.number(Slot.SHARE)).to(INDEX))
                slot.set(Slot.STATE, State.IDLE)
            last_needed.set(_now(pool, clock))
        with f.when(~_comes(slot, State.OFFERED)):
            before = _now(pool, clock)
            pool.call(Pool.SCHED_YIELD)
            now, is_taken = _now(pool, clock), pool.number(Pool.IS_TAKEN) > 0
            with f.when(is_taken & (now - before > _STALL)):
                _rest(pool, now)
            is_unused = ~is_taken & (now - last_needed.get() > _SPIN_TIME)
            with f.when(is_unused | (now < pool.number(Pool.RESTS_UNTIL))):
                slot.set(Slot.IS_ASLEEP, 1)
                pool.call(Pool.SEM_WAIT, slot.at(Slot.SEMAPHORE))
                last_needed.set(_now(pool, clock))
    return f


def _slot(pool: _Words, share: Index) -> _Words:
    return _Words(pool.f.address(pool.base, (share + 1) * (SLOT_WORDS * WORD)))


def _run(job: _Words, share: Reg) -> Reg:
    """Under C's calling conventions, a kernel ignores the arguments that it lacks."""
    arguments = (job.pointer(Job.ARGUMENTS + i) for i in range(MOST_ARGUMENTS))
    return job.call(Job.KERNEL, job.pointer(Job.CONSTANTS), share, *arguments)


def _comes(slot: _Words, state: State) -> Reg:
    """Whether the slot gets into that state within a few microseconds."""
    f = slot.f
    looks = f.variable(f.compute(0))
    with f.repeat():
        f.leave_if(slot.number(Slot.STATE).equals(state) | (looks.get() >= _LOOKS_BETWEEN_YIELDS))
        f.append("hint", (), host().pause)
        looks.set(looks.get() + 1)
    return slot.number(Slot.STATE).equals(state)


def _now(pool: _Words, scratch: Reg) -> Reg:
    f = pool.f
    pool.call(Pool.CLOCK_GETTIME, f.literal(time.CLOCK_MONOTONIC, INT32), scratch)
    return f.load(scratch, 0, INDEX) * 1_000_000_000 + f.load(scratch, WORD, INDEX)


def _rest(pool: _Words, now: Reg) -> None:
    ended = pool.number(Pool.RESTS_UNTIL)
    with pool.f.when((now >= ended) & (now - pool.number(Pool.LAST_WAKING) > _SETTLING_TIME)):
        doubled = (pool.number(Pool.LAST_REST) * 2).at_most(_LONGEST_REST)
        length = doubled.where(now - ended < _SOON, _SHORTEST_REST)
        pool.set(Pool.LAST_REST, length)
        pool.set(Pool.RESTS_UNTIL, now + length)


def _float_mode() -> FloatMode:
    mode = host().float_mode
    assert mode
    return mode
