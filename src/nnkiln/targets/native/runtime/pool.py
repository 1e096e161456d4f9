"""The process's worker threads. They run generated code, and never touch Python."""

from __future__ import annotations

import ctypes
import os
import signal
from functools import cache

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.locks import new_lock
from nnkiln.targets.native.runtime.memory import aligned_bytes
from nnkiln.targets.native.runtime.pool_layout import MOST_THREADS, SLOT_WORDS, Pool, Slot

_LOCK = new_lock()
_FROM_C = ("clock_gettime", "sched_yield", "sem_post", "sem_wait")


def pool_for(threads: int) -> int:
    """The address of the pool, once it has workers enough for a caller and so many in all."""
    with _LOCK:
        workers = _workers()
        workers.start(threads)
        return int(workers.words.ctypes.data)


class _Workers:
    def __init__(self) -> None:
        from nnkiln.targets.native.runtime.pool_code import pool_code

        self._c, self._code, self._threads = ctypes.CDLL(None), pool_code(), 1
        self.words = aligned_bytes(8 * SLOT_WORDS * (MOST_THREADS + 1)).view(np.uintp)
        # Workers outlive the interpreter, so what they run and read is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._clear()
        os.register_at_fork(after_in_child=self._start_again)

    def start(self, threads: int) -> None:
        while self._threads < threads:
            slot = self.words[SLOT_WORDS * (self._threads + 1) :]
            slot[Slot.POOL], slot[Slot.SHARE] = self.words.ctypes.data, self._threads
            address, semaphore = (
                ctypes.c_void_p(x.ctypes.data) for x in (slot, slot[Slot.SEMAPHORE :])
            )
            if self._c.sem_init(semaphore, 0, 0):
                raise ExecutionError("this system has no unnamed semaphores; pass threads=1")
            # A new thread inherits the mask, and signals are for Python's threads.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                work = ctypes.c_void_p(self._code["work"].address)
                failed = self._c.pthread_create(
                    ctypes.byref(ctypes.c_size_t()), None, work, address
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if failed:
                return  # Callers do the shares that no worker takes.
            self._threads += 1

    def _clear(self) -> None:
        self.words[:] = 0
        for name in _FROM_C:
            function = ctypes.cast(getattr(self._c, name), ctypes.c_void_p)
            self.words[Pool[name.upper()]] = function.value or 0
        for name in ("enter", "share", "leave"):
            self.words[Pool[name.upper()]] = self._code[name].address

    def _start_again(self) -> None:
        """A forked child has the parent's programs, and none of its threads."""
        threads, self._threads = self._threads, 1
        self._clear()
        self.start(threads)


@cache
def _workers() -> _Workers:
    return _Workers()
