"""Lets the specialisations of one model share what they would otherwise each compute and hold.

Constants are folded by every builder, however deep in a lowering or a pass, so the memo is not
passed along: it is in force for the length of `Memo.recording`. Outside that, nothing is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.types import Array

_Result = TypeVar("_Result")
_SAMPLES = 61


class Content:
    """An array as a key. It equals any with the same bits, and its own memory is never read whole.

    The array must not change.
    """

    __slots__ = ("_array", "_hash")

    def __init__(self, array: Array) -> None:
        samples = array.flat[:: array.size // _SAMPLES | 1]
        self._array, self._hash = array, hash((array.shape, samples.tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Content):
            return NotImplemented
        a, b = self._array, other._array
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if a.size <= _SAMPLES or a.itemsize > 8:
            return a.tobytes() == b.tobytes()
        is_same_memory = a.strides == b.strides and a.ctypes.data == b.ctypes.data
        return is_same_memory or np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


@dataclass(frozen=True, eq=False)
class Entry:
    value: Any


class Memo:
    """An entry lasts for as long as someone holds a recording that made or used it."""

    def __init__(self) -> None:
        self._entries: WeakValueDictionary[Hashable, Entry] = WeakValueDictionary()

    @contextmanager
    def recording(self) -> Iterator[set[Entry]]:
        used: set[Entry] = set()
        token = _IN_FORCE.set((self._entries, used))
        try:
            yield used
        finally:
            _IN_FORCE.reset(token)


_IN_FORCE: ContextVar[tuple[WeakValueDictionary[Hashable, Entry], set[Entry]] | None] = ContextVar(
    "memo", default=None
)


def once_for_a_node(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """A cache that ends with the node, whose constants may be views of a whole model file."""
    results: WeakKeyDictionary[Node, dict[Hashable, _Result]] = WeakKeyDictionary()

    @wraps(function)
    def cached(node: Node, *others: Hashable) -> _Result:
        known = results.setdefault(node, {})
        if others not in known:
            known[others] = function(node, *others)
        return known[others]

    return cached


def is_recording() -> bool:
    return _IN_FORCE.get() is not None


def recall(key: Hashable) -> Any:
    """None if it is not known."""
    if not (memo := _IN_FORCE.get()):
        return None
    entries, used = memo
    if entry := entries.get(key):
        used.add(entry)
    return entry and entry.value


def remember(key: Hashable, value: object) -> None:
    if memo := _IN_FORCE.get():
        entries, used = memo
        used.add(entries.setdefault(key, Entry(value)))


def remembered(key: Hashable, compute: Callable[[], _Result]) -> _Result:
    result: _Result | None = recall(key)
    if result is None:
        result = compute()
        remember(key, result)
    return result
