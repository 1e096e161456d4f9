"""Runs a function in a forked child, which may limit or harm itself, or on other threads."""

import os
import resource
import signal
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_MOST_SECONDS = 120


def in_child(action):
    """The status that it returns, 0 for None, 99 if it raises, or minus the signal that ends it."""
    return status_of(forked(action))


def forked(action):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        if child := os.fork():
            return child
    status = 99
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MOST_SECONDS)
        status = action() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def limit_files(most_bytes, handler=signal.SIG_IGN):
    """A write past that fails as on a full disk, after a signal for the handler."""
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))


@contextmanager
def meanwhile(*actions):
    """Each is done again and again by a thread of its own, and has been done once already."""
    is_over, begun = threading.Event(), threading.Barrier(len(actions) + 1)

    def repeat(action):
        try:
            action()
        finally:
            begun.wait()
        while not is_over.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as threads:
        running = [threads.submit(repeat, action) for action in actions]
        try:
            begun.wait()
            yield
        finally:
            is_over.set()
    for each in running:
        each.result()
