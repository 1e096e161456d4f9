"""Shields Python's and NumPy's arithmetic from a caller that has changed the floating-point mode.

Scales, multipliers and tables are computed in floats, and outlast the call that computed them.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_Environment = ctypes.c_uint64 * 16  # larger than any system's fenv_t
# C spells the default with a macro, whose value is known here only for Linux.
_FE_DFL_ENV = ctypes.c_void_p(-1)
_MATHS = ctypes.PyDLL("libm.so.6") if sys.platform == "linux" else None


@contextmanager
def default_float_mode() -> Iterator[None]:
    """Rounding to nearest, subnormal numbers and no traps, for this thread."""
    if _MATHS is None:
        yield
        return
    callers = _Environment()
    _MATHS.fegetenv(callers)
    try:
        _MATHS.fesetenv(_FE_DFL_ENV)
        yield
    finally:
        _MATHS.fesetenv(callers)
