"""Locks that a fork waits for.

A child has only the thread that forked. What another thread held would stay locked in it, and what
that thread was doing half done. So the forking thread first takes every lock that is made here.
"""

from __future__ import annotations

# A thread that is waited for may need this module's lock and logging's, which a fork takes too.
# Hooks run in the reverse order of their registration, so theirs must come before ours.
import concurrent.futures.thread  # noqa: F401
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

_FIRST_PATIENCE_SECONDS = 0.05
_LOCKS: WeakSet[threading.RLock] = WeakSet()
_GATE = threading.RLock()  # keeps new work from starting while a fork waits
_REGISTRY = threading.RLock()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.working: threading.RLock | None = None
        self.depth = 0
        self.taken: list[threading.RLock] = []


_THREAD = _ThisThread()


def new_lock() -> threading.RLock:
    return adopted(threading.RLock())


def adopted(lock: threading.RLock) -> threading.RLock:
    with _REGISTRY:
        _LOCKS.add(lock)
    return lock


def give_way() -> None:
    """Locks are not fair: a thread that takes one again and again would starve a fork."""
    with _GATE:
        pass


@contextmanager
def delaying_forks() -> Iterator[None]:
    """For work that needs no lock of ours, but imports modules, and so holds their locks."""
    _THREAD.working = _THREAD.working or new_lock()
    if not _THREAD.depth:
        give_way()
    with _THREAD.working:
        _THREAD.depth += 1
        try:
            yield
        finally:
            _THREAD.depth -= 1


def _take_all() -> None:
    """The holder of one lock may need another, so all are let go whenever one cannot be had.

    That one comes first in the next attempt, which finds the order that the threads use.
    """
    busy: list[threading.RLock] = [_GATE]
    patience = _FIRST_PATIENCE_SECONDS
    while missed := _first_missed(busy, patience):
        _release_all()
        if missed in busy:
            time.sleep(_FIRST_PATIENCE_SECONDS / 10)  # for threads that wait at the gate
            patience *= 2
        busy = [*dict.fromkeys([_GATE, missed, *busy])]


def _first_missed(busy: list[threading.RLock], patience: float) -> threading.RLock | None:
    for lock in (*busy, _REGISTRY):
        if not lock.acquire(timeout=patience):
            return lock
        _THREAD.taken.append(lock)
    for lock in list(_LOCKS):
        if not lock.acquire(blocking=False):
            return lock
        _THREAD.taken.append(lock)
    return None


def _release_all() -> None:
    while _THREAD.taken:
        _THREAD.taken.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
