"""The table of tensor functions, and what the definition of one is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from nnkiln.core.builder import Builder
from nnkiln.core.checks import check_tensor
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import Array, DType, Shape, TensorType
from nnkiln.targets.stackvm.container import DATATYPES
from nnkiln.targets.stackvm.dialects import since
from nnkiln.targets.stackvm.tensors.windows import Window
from nnkiln.targets.strides import row_major_strides

Number: TypeAlias = int | float
Padding: TypeAlias = tuple[int, ...]  # before, after and perhaps interior
_Definition = TypeVar("_Definition", bound=Callable[..., None])
_Entry = TypeVar("_Entry")

# A definition takes an `Operation`, and then the popped values, the first pushed first.
DEFINITIONS: dict[str, Callable[..., None]] = {}


def defines(name: str) -> Callable[[_Definition], _Definition]:
    def register(definition: _Definition) -> _Definition:
        DEFINITIONS[name] = definition
        return definition

    return register


@dataclass(frozen=True, slots=True)
class Setting:
    """What a tensor instruction's meaning depends on, besides its fields and the stack."""

    dialect: str
    shapes: Mapping[int, Shape]  # the registers that have been set
    paddings: Mapping[int, tuple[Padding, ...]]
    most_bytes: int  # in one tensor
    peek: Callable[[Window], Array]  # for the one function whose result's size depends on data


@dataclass(slots=True)
class Operation:
    """One tensor instruction, while its definition notes what it reads, computes and writes."""

    fields: Mapping[str, Any]
    setting: Setting
    b: Builder = field(default_factory=Builder)
    reads: list[Window] = field(default_factory=list)
    writes: list[tuple[Window, Value]] = field(default_factory=list)
    has_peeked: bool = False

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def dtype(self, name: str = "datatype") -> DType:
        return DATATYPES[self[name]]

    def shape(self, register: str | int) -> Shape:
        """A shape register, given by its number or by the field that holds the number."""
        number = self[register] if isinstance(register, str) else register
        return _register(self.setting.shapes, number, "shape")

    def paddings(self, name: str, count: int) -> list[Padding]:
        """So many triples of before, after and interior."""
        entries = _register(self.setting.paddings, self[name], "padding")
        if len(entries) != count:
            raise GraphError(f"{name} must have {count} paddings, not {len(entries)}")
        return [(*entry, 0)[:3] for entry in entries]

    def allow(self, dtype: DType, shape: Sequence[int]) -> None:
        """To be called before anything of that size is made."""
        tensor = TensorType(dtype, tuple(shape))
        check_tensor(tensor)
        if math.prod(max(n, 1) for n in shape) * dtype.itemsize > self.setting.most_bytes:
            raise GraphError(
                f"{tensor} is over the memory limit of {self.setting.most_bytes:,} bytes"
            )

    def window(
        self, address: Number, dtype: DType, shape: str | Shape, strides: str | int | None = None
    ) -> Window:
        """Without strides, or where the dialect has no such field, it is dense."""
        shape = self.shape(shape) if isinstance(shape, str) else shape
        self.allow(dtype, shape)
        is_given = strides in self.fields or isinstance(strides, int)
        steps = (
            self.shape(strides) if strides is not None and is_given else row_major_strides(shape)
        )
        if math.prod(shape) <= 1:
            steps = row_major_strides(shape)
        if len(steps) != len(shape):
            raise GraphError(f"the shape {list(shape)} cannot have the strides {list(steps)}")
        return Window(integer(address, "an address"), dtype, shape, steps)

    def read(
        self, address: Number, dtype: DType, shape: str | Shape, strides: str | int | None = None
    ) -> Value:
        self.reads.append(self.window(address, dtype, shape, strides))
        return self.b.input(dtype, self.reads[-1].shape)

    def source(self, address: Number, dtype: DType | None = None, suffix: str = "") -> Value:
        """An operand whose fields have the usual names."""
        dtype = self.dtype() if dtype is None else dtype
        return self.read(address, dtype, f"rshape_src{suffix}", f"rstride_src{suffix}")

    def peek(self, window: Window) -> Array:
        self.has_peeked = True
        return self.setting.peek(window)

    def write(self, address: Number, y: Value, strides: str | None = "rstride_dest") -> None:
        window = self.window(address, y.dtype, y.shape, strides)
        if window.overlaps_itself():
            raise GraphError(
                f"a destination of shape {list(y.shape)} with the strides {list(window.strides)} "
                "overlaps itself"
            )
        self.writes.append((window, y))

    def declared(self, y: Value, name: str = "rshape_dest") -> Value:
        """The result in the shape that the instruction states, if its dialect states one."""
        shape = self.shape(name) if name in self.fields else y.shape
        if [n for n in shape if n != 1] != [n for n in y.shape if n != 1]:
            raise GraphError(f"the result has the shape {list(y.shape)}, not {list(shape)}")
        return self.b.reshape(y, shape)

    def is_before(self, dialect: str) -> bool:
        return not since(self.setting.dialect, dialect)


def _register(registers: Mapping[int, _Entry], number: int, kind: str) -> _Entry:
    if number not in registers:
        raise GraphError(f"{kind} register {number} has not been set")
    return registers[number]


def integer(value: Number, role: str) -> int:
    if isinstance(value, float):
        raise GraphError(f"{role} must be an integer, not the real {value!r}")
    return value


def real(value: Number, role: str) -> float:
    """The real runtime would take an integer's bits, so only 0 means what it says."""
    if value and not isinstance(value, float):
        raise GraphError(f"{role} must be a real, not the integer {value}")
    return float(value)


def expect_rank(x: Value, rank: int, role: str = "input") -> Shape:
    if len(x.shape) != rank:
        raise GraphError(f"the {role} must have {rank} axes, but is {x.type}")
    return x.shape
