"""What a page shows. The scripts in `assets/` read these records as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Unit = Literal["text", "count", "bytes", "seconds", "share"]


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    type: str
    constant: bool = False
    about: tuple[str, ...] = ()


@dataclass(slots=True)
class Layer:
    """Tensors, graphs and layers refer to each other by their positions in the `Outline`."""

    id: str  # as `inspect` numbers it
    op: str
    name: str
    inputs: list[int]
    outputs: list[int]
    graph: int = 0
    constant: bool = False  # it only prepares constants
    options: list[tuple[str, str]] = field(default_factory=list)
    calls: list[tuple[str, int]] = field(default_factory=list)  # a role, and the graph that has it
    values: dict[str, float] = field(default_factory=dict)  # by the key of a measure
    notes: list[tuple[str, str]] = field(default_factory=list)
    remedy: str | None = None


@dataclass(frozen=True, slots=True)
class Subgraph:
    name: str
    inputs: list[int]
    outputs: list[int]


@dataclass(frozen=True, slots=True)
class Outline:
    graphs: list[Subgraph]
    layers: list[Layer]
    tensors: list[Tensor]

    def positions(self) -> dict[str, int]:
        """Each layer's, by its id."""
        return {layer.id: position for position, layer in enumerate(self.layers)}


@dataclass(frozen=True, slots=True)
class Measure:
    """A figure for each layer: a column of the table, a chart and a colouring of the graph."""

    key: str
    title: str
    unit: Unit
    caption: str


@dataclass(frozen=True, slots=True)
class Kernel:
    kind: str
    layers: list[int]
    alive: int  # bytes


@dataclass(frozen=True, slots=True)
class Buffer:
    type: str
    offset: int
    bytes: int
    first: int  # kernel
    last: int


@dataclass(frozen=True, slots=True)
class Arena:
    bytes: int
    kernels: list[Kernel]
    buffers: list[Buffer]
    peak: int  # the first kernel with the most bytes alive


class Fact(NamedTuple):
    title: str
    value: float | str | None  # None leaves the fact out
    unit: Unit


class Notice(NamedTuple):
    title: str
    lines: list[str]


@dataclass(frozen=True, slots=True)
class Page:
    title: str
    subtitle: str
    facts: list[Fact]
    notices: list[Notice]
    outline: Outline
    measures: list[Measure]  # the page opens with the first
    arena: Arena | None


def layer_id(subgraph: int, index: int) -> str:
    return f"{subgraph}:{index}" if subgraph else str(index)
