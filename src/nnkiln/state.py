"""What a model keeps from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.ir.types import Array, TensorType
from nnkiln.locks import give_way, new_lock


class State:
    """The variables of a model. Programs hold on to the arrays, so these change only in place."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.lock = new_lock()
        self._initials: dict[str, Array] = {}
        # What a machine's own code keeps, for each entry point.
        self.buffers: dict[str | None, dict[Hashable, Array]] = {}

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy, taken between calls."""
        with self.lock:
            return deepcopy(self.arrays), dict(self._initials), deepcopy(self.buffers)

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        State.__init__(self)
        # Pickle's arrays can be read-only views of a message.
        self.arrays, self._initials, self.buffers = deepcopy(saved)

    def declare(self, name: str, initial: Array) -> None:
        with self.lock:
            first = self._initials.setdefault(name, initial)
            if (first.dtype, first.shape) != (initial.dtype, initial.shape):
                types = (TensorType(array.dtype, array.shape) for array in (first, initial))
                raise UnsupportedError("the variable {} changes from {} to {}".format(name, *types))
            if name not in self.arrays:
                self.arrays[name] = np.array(initial, order="C")

    def reset(self, only: Container[str] | None = None) -> None:
        with self.lock:
            for name, initial in self._initials.items():
                if only is None or name in only:
                    self.arrays[name][...] = initial

    def one_at_a_time(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def call_alone(*inputs: Any) -> Any:
            give_way()
            with self.lock:
                return call(*inputs)

        return call_alone

    @contextmanager
    def restored_on_failure(self) -> Iterator[None]:
        """For a call of several programs, each of which assigns its variables as it ends."""
        give_way()
        with self.lock:
            before = {name: array.copy() for name, array in self.arrays.items()}
            try:
                yield
            except BaseException:
                for name, array in self.arrays.items():
                    array[...] = before.get(name, self._initials[name])
                raise
