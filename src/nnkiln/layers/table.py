"""The table of layer ops, and what a lowering is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import (
    INT8,
    UINT8,
    UINT64,
    Array,
    DType,
    Quantization,
    Shape,
    is_integer,
    limits,
)

# The engines whose reference kernels a lowering can reproduce.
ROUNDINGS = ("litert", "micro")

_HELD_AS = {"complex64": UINT64, "int2": INT8, "int4": INT8, "uint2": UINT8, "uint4": UINT8}


@dataclass(frozen=True, slots=True)
class Result:
    """What the file declares about a result. Its shape is not among it: that is computed."""

    role: str
    dtype: DType
    quantization: Quantization | None

    def checked_quantization(self) -> Quantization:
        if self.quantization is None:
            raise GraphError(f"the {self.role} is {self.dtype.name}, but has no scale")
        for scale in self.quantization.scales:
            if not 0 < scale < math.inf:
                raise GraphError(
                    f"the {self.role} has the scale {scale:g}; it must be positive and finite"
                )
        low, high = limits(self.dtype)
        for zero_point in set(self.quantization.zero_points):
            if not low <= zero_point <= high:
                raise GraphError(
                    f"the {self.role} has the zero point {zero_point}, "
                    f"which is outside the range of {self.dtype.name}"
                )
        return self.quantization

    @property
    def is_integer(self) -> bool:
        return is_integer(self.dtype)

    @property
    def scale(self) -> float:
        quantization = self.checked_quantization()
        if quantization.per_channel:
            raise UnsupportedError(f"with a scale for each channel of the {self.role}")
        return quantization.scales[0]

    @property
    def zero_point(self) -> int:
        zero_point, *others = set(self.checked_quantization().zero_points)
        if others:
            raise UnsupportedError(f"with a zero point for each channel of the {self.role}")
        return zero_point


@dataclass(frozen=True, slots=True)
class Operand(Result):
    """An operand is declared like a result, and has a value in the core graph."""

    value: Value
    variable: str | None = None  # its name, if the operand is a tensor that lasts between calls

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def shape_of_rank(self, rank: int) -> Shape:
        if len(self.shape) != rank:
            raise GraphError(
                f"the {self.role} must have {rank} axes, but its shape is {list(self.shape)}"
            )
        return self.shape

    def constant(self) -> Array:
        """The data of an operand that decides a shape, or that is needed to lower the op.

        If it is known only at run time, the model is compiled again for each value that it takes.
        """
        if self.value.data is None:
            raise ValueNeeded(self.value, self.role)
        return self.value.data


class ValueNeeded(Exception):  # noqa: N818 - it is no error
    """Lowering cannot go on until this value has been computed."""

    def __init__(self, value: Value, role: str) -> None:
        self.value, self.role = value, role


@dataclass(frozen=True, slots=True)
class Sized:
    """A result of which only the first `length` along `axis` exist. That is an int32 scalar."""

    value: Value
    length: Value
    axis: int = 0


@dataclass(frozen=True, slots=True)
class Layer:
    """A node that is being lowered."""

    builder: Builder
    options: Mapping[str, Any]
    results: tuple[Result, ...]
    rounding: str
    variables: dict[str, Value]  # as they are now

    def assign(self, operand: Operand, value: Value) -> None:
        """Give a variable tensor the value that later nodes and later calls will see."""
        if operand.variable is None:
            raise GraphError(f"the {operand.role} must be a variable tensor")
        self.variables[operand.variable] = self.builder.reshape(value, operand.shape)

    @property
    def output(self) -> Result:
        (only,) = self.results
        return only

    def positive(self, *names: str) -> tuple[int, ...]:
        """The options that must be given, and be at least 1."""
        for name in names:
            if name not in self.options:
                raise GraphError(f"the option {name} is missing")
            if self.options[name] < 1:
                raise GraphError(f"{name} is {self.options[name]}; it must be at least 1")
        return tuple(self.options[name] for name in names)


# Takes the Layer and then each Operand, or None for an absent one. It raises GraphError for a
# broken rule, and UnsupportedError with words that can follow the op's name for a missing feature.
Lowering: TypeAlias = Callable[..., Value | Sized | Sequence[Value | Sized]]
_Lowering = TypeVar("_Lowering", bound=Lowering)


@dataclass(frozen=True, slots=True)
class Types:
    """One combination of element types, by name. The last of a side repeats if it ends in "..."."""

    operands: tuple[str, ...]
    results: tuple[str, ...]

    def __str__(self) -> str:
        return f"{', '.join(self.operands)} -> {', '.join(self.results)}"


@dataclass(frozen=True, slots=True)
class LayerOp:
    """`operands` names them. One that ends in "?" may be absent, and "..." repeats the last.

    `choices` lists the supported values of each option that is an enum, the default first.
    """

    operands: tuple[str, ...]
    types: tuple[Types, ...]
    choices: Mapping[str, Collection[str]]
    lower: Lowering
    note: str = ""  # limits and deviations, for the manual


LAYER_OPS: dict[str, LayerOp] = {}


def layer_op(
    name: str, operands: str, types: Iterable[str], note: str = "", **choices: Collection[str]
) -> Callable[[_Lowering], _Lowering]:
    """Enter a lowering in the table. Each of `types` is like "int8 int32|int64 -> int8"."""

    def register(lower: _Lowering) -> _Lowering:
        combinations = tuple(map(_parse_types, types))
        LAYER_OPS[name] = LayerOp(tuple(operands.split()), combinations, choices, lower, note)
        return lower

    return register


def table_key(node: Node) -> str:
    """A custom operator is entered as "CUSTOM:" and its code."""
    return f"CUSTOM:{node.attrs['custom_code']}" if node.op == "CUSTOM" else node.op


def for_each(pattern: str, dtypes: str = "float32 int8 uint8") -> list[str]:
    """The combinations that arise when each of `dtypes` takes the place of T in `pattern`."""
    return [pattern.replace("T", dtype) for dtype in dtypes.split()]


def core_dtype(dtype: DType) -> DType:
    """The core type that holds a layer's. A complex64 is its 64 bits, the real part lowest."""
    return _HELD_AS.get(dtype.name, dtype)


def _parse_types(text: str) -> Types:
    operands, results = text.split("->")
    return Types(tuple(operands.split()), tuple(results.split()))
