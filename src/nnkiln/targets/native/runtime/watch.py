"""The words through which a running loop calls Python, to hear of signals and of its timeout."""

from __future__ import annotations

import ctypes
import threading
from enum import IntEnum, auto
from functools import cache

import numpy as np

from nnkiln import limits
from nnkiln.ir.types import Array

STOPPED = -1  # the status of a run that Python has ended with an exception
FIRST_WAIT = 10_000_000  # nanoseconds
# Taking the GIL from a busy thread lasts 5 ms.
_SECONDS_BETWEEN_SIGNALS = 0.1
_LONGEST_WAIT_SECONDS = 3600


class Watch(IntEnum):
    LOOK = 0  # the Python function `_look`. The others are C functions.
    clock_gettime = auto()
    PyGILState_Ensure = auto()
    PyGILState_Release = auto()
    PyObject_CallNoArgs = auto()
    PyLong_AsSsize_t = auto()
    Py_DecRef = auto()


@cache
def watch_words() -> Array:
    functions = (getattr(ctypes.pythonapi, field.name) for field in Watch if field != Watch.LOOK)
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    return np.array([id(_look), *addresses], np.uintp)


def _look() -> int:
    """The nanoseconds until the next look. Entering any Python function runs signal handlers."""
    gets_signals = threading.current_thread() is threading.main_thread()
    longest = _SECONDS_BETWEEN_SIGNALS if gets_signals else _LONGEST_WAIT_SECONDS
    return int(min(limits.check_time(), longest) * 1e9)
