"""The immutable graph that holds both operator sets.

Layer ops are spelt in upper case (`CONV_2D`) and core ops in lower case (`conv2d`).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnkiln.ir.types import BOOL, Array, DType, Quantization, Shape, TensorType


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor, known by its identity. A constant holds `data`, and no node produces it."""

    type: TensorType
    name: str = ""
    data: Array | None = field(default=None, repr=False)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "ABSENT" if self is ABSENT else (_unpickled, (self.type, self.name, self.data))


def _unpickled(type: TensorType, name: str, data: Array | None) -> Value:
    if data is not None:
        data.flags.writeable = False
    return Value(type, name, data)


def constant(
    data: ArrayLike,
    dtype: DTypeLike | None = None,
    name: str = "",
    quantization: Quantization | None = None,
) -> Value:
    array = np.asarray(data, dtype).view()
    array.flags.writeable = False
    return Value(TensorType(array.dtype, array.shape, quantization), name, array)


# Stands for an optional operand of a layer op that the file leaves out.
ABSENT = constant([], BOOL, "absent")


@dataclass(frozen=True, slots=True)
class Origin:
    """An operator of the user's file."""

    index: int
    op: str
    subgraph: int = 0

    def __str__(self) -> str:
        place = f"subgraph {self.subgraph}, " if self.subgraph else ""
        return f"{place}node {self.index} ({self.op})"


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Node:
    """An attribute is None, a bool, int, float, str, bytes, dtype or Graph, or a tuple of these."""

    op: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def place(self) -> str:
        """How a message points the user to this node."""
        return str(self.origin or self.op)

    @property
    def has_effect(self) -> bool:
        """A node without results is there for what it does: it checks or assigns something."""
        nested = (node for graph in self.subgraphs().values() for node in graph.nodes)
        return not self.outputs or any(node.has_effect for node in nested)

    def reading(self, inputs: tuple[Value, ...]) -> Node:
        """The same operation and results, on these operands."""
        if inputs == self.inputs:
            return self
        return Node(self.op, inputs, self.outputs, self.attrs, self.origin)

    def subgraphs(self) -> dict[str, Graph]:
        return {name: attr for name, attr in self.attrs.items() if isinstance(attr, Graph)}


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. A subgraph sees only its inputs and constants."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    name: str = "main"

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs().values():
                yield from subgraph.walk()

    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, each of them once and in order."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers.setdefault(value, []).append(node)
        return readers

    def pruned(self) -> Graph:
        """The graph without the nodes that neither an output nor an effect depends on."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs) or node.has_effect:
                needed.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, tuple(reversed(kept)), self.outputs, self.name)


def captured_by(graphs: Iterable[Graph]) -> list[Value]:
    """What the graphs use without defining it, each once and in order."""
    captured: dict[Value, None] = {}
    for graph in graphs:
        defined = {*graph.inputs, *(y for node in graph.nodes for y in node.outputs)}
        used = (*(x for node in graph.nodes for x in node.inputs), *graph.outputs)
        captured.update(dict.fromkeys(x for x in used if x.data is None and x not in defined))
    return list(captured)
