"""The frames and memory of one call, and the checked ways in which instructions reach them.

A local is None or a C-contiguous array. Of its type only the size counts, as each instruction
decides how to read the bits. Arrays that share memory are views of one owner.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.ir.types import Array, DType, Shape
from nnkiln.limits import Limits, remedy
from nnkiln.targets.bytecode.encoding import Instruction
from nnkiln.targets.bytecode.faults import check_depth
from nnkiln.targets.machine import Event
from nnkiln.targets.v0.container import FREE, Function, Type
from nnkiln.targets.v0.kernels import Meaning, kernel_for
from nnkiln.targets.v0.operands import ELEMENTS, MOST_RANK

# Takes the `State` and then the operands, in which locals are numbers.
Execute: TypeAlias = Callable[..., Event | None]

_MOST_SIZE = 2**31 - 1
_MOST_EXTENT = 2**48
_BYTES_PER_LOCAL = 8
# By NumPy's letter for signed, unsigned and float, and then by size.
_READINGS = {
    kind: {size: np.dtype(f"{kind}{size}") for size in sizes}
    for kind, sizes in (("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)), ("f", (4, 8)))
}


@dataclass(frozen=True, slots=True, eq=False)
class Routine:
    """A verified function. In its `steps`, a branch target is the index of a step."""

    function: Function
    name: str
    instructions: Sequence[Instruction[Any]]
    steps: Sequence[tuple[Execute, tuple[Any, ...]]]
    layers: Mapping[int, str]  # by offset


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    """What all calls of a module share. `statics` go by routine and step."""

    routines: Sequence[Routine]
    imports: Sequence[Routine]
    hosts: Mapping[str, Callable[..., Any]]
    limits: Limits
    statics: dict[Hashable, Array] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Frame:
    routine: Routine
    locals: list[Array | None]
    results: Sequence[int]  # the caller's locals that receive what is returned
    next: int = 0
    stack: weakref.WeakValueDictionary[int, Array] | None = None  # buffers, by their id


class State:
    def __init__(self, image: Image) -> None:
        self.image = image
        self.frames: list[Frame] = []
        self.locals: list[Array | None] = []  # of the innermost frame
        self.returned: Sequence[Array] = ()  # by the outermost frame
        # Never less than what is in use. Buffers are counted again only when it seems too much.
        self._used = self._count_live()

    def enter(
        self, routine: Routine, arguments: Sequence[Array | None], results: Sequence[int]
    ) -> None:
        check_depth(len(self.frames), self.image.limits)
        count = routine.function.local_count
        self.reserve(count * _BYTES_PER_LOCAL)
        self.locals = [*arguments, *[None] * (count - len(arguments))]
        self.frames.append(Frame(routine, self.locals, results))

    def reserve(self, size: int) -> None:
        """Account for bytes that are about to be allocated. Earlier ones must be in locals."""
        limit = self.image.limits.memory
        if self._used + size > limit:
            self._used = self._count_live()
            if self._used + size > limit:
                raise ExecutionError(
                    f"{size:,} bytes are needed beside the {self._used:,} in use, "
                    f"but the limit on memory is {limit:,}; {remedy('memory')}"
                )
        self._used += size

    def allocate(self, dtype: DType, shape: Shape) -> Array:
        check_shape(shape)
        self.reserve(math.prod(shape) * dtype.itemsize)
        return np.zeros(shape, dtype)

    def read(self, local: int) -> Array:
        array = self.locals[local]
        if array is None:
            raise ExecutionError(f"%{local} is empty")
        return array

    def typed(self, local: int, kind: str) -> Array:
        """As signed ("i") or unsigned ("u") integers, or as floats ("f")."""
        array = self.read(local)
        dtype = _READINGS[kind].get(array.itemsize)
        if dtype is None:
            raise ExecutionError(
                f"%{local} has {array.itemsize}-byte elements, but floats must have 4 or 8 bytes"
            )
        return array if array.dtype is dtype else array.view(dtype)

    def writable(self, local: int) -> Array:
        array = self.read(local)
        if not array.flags.writeable:
            raise ExecutionError(f"%{local} is a dense constant, which cannot be written")
        return array

    def integers(self, local: int, most: int = MOST_RANK) -> Shape:
        """Indices, sizes or axes."""
        array = self.typed(local, "i")
        if array.itemsize < 4 or array.size > most:
            raise ExecutionError(
                f"%{local} must hold at most {most} i32 or i64 numbers, but has {described(array)}"
            )
        return tuple(array.ravel().tolist())

    def integer(self, local: int) -> int:
        numbers = self.integers(local, 1)
        if not numbers:
            raise ExecutionError(f"%{local} must hold a number, but has no elements")
        return numbers[0]

    def is_true(self, local: int) -> bool:
        return self.locals[local] is not None and bool(np.count_nonzero(self.typed(local, "i")))

    def compute(
        self, dst: int, meaning: Meaning, arrays: Sequence[Array], *settings: Hashable
    ) -> None:
        """Write the result of a core graph into the buffer of `dst`."""
        target = self.writable(dst)
        kernel = kernel_for(meaning, settings, *[(array.dtype, array.shape) for array in arrays])
        dtype, shape = kernel.result.dtype, kernel.result.shape
        check_room(dst, target, math.prod(shape), dtype.itemsize)
        if target.size:
            self.reserve(kernel.scratch)
            target.view(dtype).reshape(shape)[...] = kernel.run(arrays)
            self._used -= kernel.scratch

    def _count_live(self) -> int:
        held = [array for frame in self.frames for array in frame.locals if array is not None]
        # Dense constants are part of the file.
        owners = [owner(a) for a in (*held, *self.image.statics.values()) if a.flags.writeable]
        slots = sum(len(frame.locals) for frame in self.frames)
        return sum({id(a): a.nbytes for a in owners}.values()) + slots * _BYTES_PER_LOCAL


def owner(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array


def described(array: Array) -> str:
    return f"{array.itemsize}-byte elements in the shape {list(array.shape)}"


def shape_problem(shape: Shape, may_be_free: bool = False) -> str | None:
    if len(shape) > MOST_RANK:
        return f"a tensor has at most {MOST_RANK} axes, not {len(shape)}"
    extent = 1
    for size in shape:
        extent *= max(size, 1)  # the strides of an empty tensor must not overflow either
        if not (FREE if may_be_free else 0) <= size <= _MOST_SIZE or extent > _MOST_EXTENT:
            return f"no tensor can have the shape {list(shape)}"
    return None


def check_shape(shape: Shape) -> None:
    if problem := shape_problem(shape):
        raise ExecutionError(problem)


def check_room(local: int, target: Array, count: int, width: int) -> None:
    if target.size != count or target.itemsize != width:
        raise ExecutionError(
            f"the result has {count} {width}-byte elements, but %{local} has {described(target)}"
        )


def fits(shape: Shape, declared: Shape) -> bool:
    sizes = zip(shape, declared, strict=True)
    return len(shape) == len(declared) and all(wanted in (FREE, size) for size, wanted in sizes)


def as_declared(array: Array | None, declared: Type, what: str) -> Array:
    """A copy of a value that leaves the machine."""
    dtype = ELEMENTS[declared.element]
    if array is None or array.itemsize != dtype.itemsize or not fits(array.shape, declared.shape):
        found = "is empty" if array is None else f"has {described(array)}"
        raise ExecutionError(f"{what} is declared as {declared}, but {found}")
    return array.view(dtype).copy()
