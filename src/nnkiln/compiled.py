"""What an executable asks for and gets, whether the compiler answers or the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array, Shape
from nnkiln.limits import Limits
from nnkiln.targets.program import Binary

Shapes: TypeAlias = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Request:
    """The options of `compile`, not yet checked. Every one is part of the cache's key."""

    target: str
    threads: int | None
    cpu: str | None
    default_cpu: str | None
    rounding: str
    shapes: Shapes | None
    signature: str | None
    chip: str | None
    strict: bool
    imports: Mapping[str, Callable[..., Any]] | None
    limits: Limits


class Interface(NamedTuple):
    inputs: tuple[TensorInfo, ...]  # with the shapes to begin with
    output_names: tuple[str, ...]
    is_settled: bool  # whether the file or the caller means those shapes


class Standalone(NamedTuple):
    """All that another process needs to run a model on one set of shapes."""

    binary: Binary
    initials: Mapping[str, Array]


class Ready(NamedTuple):
    """A model for one set of shapes. `call` keeps the contract of `Program.call`."""

    call: Callable[..., Any]
    arena_bytes: int | None
    output_shapes: tuple[Shape | None, ...]
    standalone: Standalone | None = None


def as_tuple(returned: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    """A call returns its only output bare."""
    return returned if isinstance(returned, tuple) else (returned,)
