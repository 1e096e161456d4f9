"""All that a model file holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from graphlib import TopologicalSorter
from typing import Any

from nnkiln.ir.graph import Graph, Value


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """An entry point. Its names map to positions among the graph's inputs and outputs."""

    graph: Graph
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, slots=True, eq=False)
class Numbering:
    """How the file numbers the tensors of a subgraph. Programs written for LiteRT rely on it."""

    graph: Graph
    tensors: tuple[Value, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Module:
    """`graph` is the main subgraph. Those that it calls are attributes of the calling nodes."""

    graph: Graph
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    description: str = ""
    associated_files: Mapping[str, bytes] = field(default_factory=dict)  # labels, for example
    unused_graphs: tuple[Graph, ...] = ()  # neither a node nor a signature leads to these
    numberings: tuple[Numbering, ...] = ()  # for each subgraph of the file, until one is rewritten
    provenance: Mapping[str, Any] = field(default_factory=dict)  # who made it, by ONNX's fields

    def graphs(self) -> list[Graph]:
        """Every graph once, the main one first."""
        entries = (signature.graph for signature in self.signatures.values())
        return reachable([self.graph, *entries, *self.unused_graphs])

    def __reduce__(self) -> tuple[Any, ...]:
        """Each graph goes before its callers, so that pickle's recursion does not follow calls."""
        callees = {
            graph: [called for node in graph.nodes for called in node.subgraphs().values()]
            for graph in self.graphs()
        }
        members = (getattr(self, member.name) for member in fields(self))
        return _unpickled, (list(TopologicalSorter(callees).static_order()), *members)


def _unpickled(_graphs: list[Graph], *members: Any) -> Module:
    return Module(*members)


def reachable(graphs: Iterable[Graph]) -> list[Graph]:
    """The graphs and then those that they call, each once however often it is called."""
    found: dict[Graph, None] = {}
    pending = list(graphs)
    for graph in pending:
        if graph not in found:
            found[graph] = None
            pending += [called for node in graph.nodes for called in node.subgraphs().values()]
    return list(found)
