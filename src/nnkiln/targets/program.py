"""What every target makes of a core graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkiln.float_mode import default_float_mode
from nnkiln.ir.types import Array, TensorType


@dataclass(frozen=True, slots=True)
class Binary:
    """A native program as plain data. It holds no address, so another process can run it."""

    objects: tuple[bytes, ...]
    symbol: str
    weights: Array
    arena_bytes: int
    failures: Sequence[str]
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    variables: Sequence[str]
    releases_gil: bool
    threads: int
    polls: bool = False


@dataclass(frozen=True, slots=True)
class Program:
    """A graph that is ready to run, for one set of input shapes.

    `call(*inputs)` returns a fresh array, or a tuple unless there is exactly one output. Unless
    each input is an aligned, C-contiguous `ndarray` of the very type and shape that the graph has,
    it runs nothing and returns `NotImplemented`. So the usual call is checked once, by the target,
    and the caller converts or explains in the other cases.
    """

    call: Callable[..., Any]
    arena_bytes: int | None = None  # where the target plans its memory ahead
    binary: Binary | None = None  # of native code that borrows nothing from another program


def checked(
    run: Callable[[Sequence[Array]], Sequence[Array]], types: Sequence[TensorType]
) -> Program:
    """The program of a target that runs in Python. `run` returns fresh arrays."""

    def call(*inputs: Any) -> Any:
        if len(inputs) != len(types) or not all(map(_fits, inputs, types)):
            return NotImplemented
        with default_float_mode():
            outputs = tuple(run(inputs))
        return outputs[0] if len(outputs) == 1 else outputs

    return Program(call)


def _fits(array: Any, wanted: TensorType) -> bool:
    return (
        type(array) is np.ndarray
        and (array.dtype, array.shape) == (wanted.dtype, wanted.shape)
        and array.flags.c_contiguous
        and array.flags.aligned
    )
