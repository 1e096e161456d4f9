"""Memory for weights and arenas."""

from __future__ import annotations

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.ir.sizes import CACHE_LINE, ceil_div
from nnkiln.ir.types import Array

_HUGE_PAGE = 2 << 20


def aligned_bytes(size: int) -> Array:
    """Zeroed memory that starts on a cache line, or if it is large, on a huge page.

    NumPy asks for huge pages from 4 MiB on, and those spare a model most of its TLB misses.
    """
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 8 else CACHE_LINE
    try:
        block = np.zeros((ceil_div(size, alignment) + 1) * alignment, np.uint8)
    except (MemoryError, ValueError):
        raise ExecutionError(f"cannot allocate the {size:,} bytes that the model needs") from None
    start = -block.ctypes.data % alignment
    return block[start : start + size]
