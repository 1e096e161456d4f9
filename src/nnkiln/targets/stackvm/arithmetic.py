"""Arithmetic on the entries of the stack: 64-bit integers that wrap, and f32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.targets.stackvm.container import DATATYPES
from nnkiln.targets.stackvm.rows import Number

_BITS = 64


def signed(value: int, bits: int = _BITS) -> int:
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def unsigned(value: int, bits: int = _BITS) -> int:
    return value % (1 << bits)


def operation(
    on_integers: Callable[..., Any],
    on_reals: Callable[..., Any] | None = None,
    seen_as: Callable[[int], int] = int,
) -> Callable[..., Number]:
    """A function of entries that have one tag. A truth value becomes an integer."""

    def compute(*values: Any) -> Number:
        if isinstance(values[0], int):
            return signed(on_integers(*map(seen_as, values)))
        with np.errstate(all="ignore"):
            result = (on_reals or on_integers)(*values)
        return result if isinstance(result, np.float32) else int(result)

    return compute


def quotient(a: int, b: int) -> int:
    if not b:
        raise ExecutionError("division by zero")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def remainder(a: int, b: int) -> int:
    return a - b * quotient(a, b)


def shift_left(a: int, count: int) -> int:
    return a << count % _BITS


def shift_right(a: int, count: int) -> int:
    return a >> count % _BITS


def converted(value: Number, datatype: str) -> Number:
    dtype = DATATYPES[datatype]
    if dtype.kind not in "iu":
        real = np.int64(value).astype(np.float32) if isinstance(value, int) else value
        if datatype == "bf16":
            return (real.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
        return real
    if not np.isfinite(value):
        raise ExecutionError(f"{value} cannot be converted to an integer")
    wrap = signed if dtype.kind == "i" else unsigned
    return signed(wrap(int(value), 8 * dtype.itemsize))
