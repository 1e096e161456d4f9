"""What can be said against a node without lowering it, and how a list of blockers reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from nnkiln.core.checks import ANY
from nnkiln.ir.graph import ABSENT, Graph, Node, Origin, Value
from nnkiln.ir.types import UNKNOWN
from nnkiln.layers.scope import STRUCTURAL_OPS
from nnkiln.layers.table import LAYER_OPS, LayerOp, Types, core_dtype, table_key

Blocker: TypeAlias = tuple[str, Origin | None]

# Readers make these nodes for stored tensors that are not plain constants.
_VIRTUAL_OPS = {
    "EXTERNAL_CONSTANT": "weights that are stored in another file",
    "CUSTOM_QUANTIZED_CONSTANT": "weights with custom or multi-axis quantisation",
    "OPAQUE_CONSTANT": "constant strings or handles",
}
_MOST_PLACES = 4


def blockers_for_any_shape(graph: Graph) -> tuple[str, ...]:
    seen = set[Graph]()
    of_nodes = (each for node in graph.nodes for each in blockers_of(node, seen))
    return describe((*interface_blockers(graph), *of_nodes))


def interface_blockers(graph: Graph) -> Iterator[Blocker]:
    for value in (*graph.inputs, *graph.outputs):
        if value.dtype == UNKNOWN:
            yield "inputs or outputs whose type the file does not declare", None
        elif not ANY.includes(core_dtype(value.dtype)):
            yield f"inputs or outputs of the type {_type_name(value)}", None


def blockers_of(node: Node, seen: set[Graph]) -> Iterator[Blocker]:
    """Those of a node and of its subgraphs, each visited once however often it is called."""
    for reason in _reasons(node):
        yield reason, node.origin
    for subgraph in node.subgraphs().values():
        if subgraph not in seen:
            seen.add(subgraph)
            for inner in subgraph.nodes:
                yield from blockers_of(inner, seen)


def describe(blockers: Iterable[Blocker]) -> tuple[str, ...]:
    """One line for each reason, with the nodes that it applies to."""
    places: dict[str, dict[str, None]] = {}
    for reason, origin in blockers:
        of_reason = places.setdefault(reason, {})
        if origin:
            subgraph = f" of subgraph {origin.subgraph}" if origin.subgraph else ""
            of_reason[f"{origin.index}{subgraph}"] = None
    return tuple(reason + _listed(list(nodes)) for reason, nodes in places.items())


def _listed(places: list[str]) -> str:
    if not places:
        return ""
    noun = "node" if len(places) == 1 else "nodes"
    more = f" and {len(places) - _MOST_PLACES} more" if len(places) > _MOST_PLACES else ""
    return f": {noun} {', '.join(places[:_MOST_PLACES])}{more}"


def _reasons(node: Node) -> Iterator[str]:
    if node.op in STRUCTURAL_OPS:
        return
    if node.op in _VIRTUAL_OPS and node.op not in LAYER_OPS:
        yield _VIRTUAL_OPS[node.op]
    elif table_key(node) in LAYER_OPS:
        yield from _unsupported_uses(node, LAYER_OPS[table_key(node)])
    elif node.op == "CUSTOM":
        yield f"custom operator {node.attrs['custom_code']!r}"
    else:
        yield f"operator {node.op}"


def _unsupported_uses(node: Node, op: LayerOp) -> Iterator[str]:
    given = Types(tuple(map(_type_name, node.inputs)), tuple(map(_type_name, node.outputs)))
    if not any(_agree(given, types) for types in op.types):
        yield f"{node.op} with the types {given}"
    for name, choices in op.choices.items():
        if name in node.attrs and node.attrs[name] not in choices:
            yield f"{node.op} with {name} {node.attrs[name]}"


def _type_name(value: Value) -> str:
    if value is ABSENT:
        return "none"
    return "string or handle" if value.dtype.hasobject else value.dtype.name


def _agree(given: Types, supported: Types) -> bool:
    """A wrong number of operands is not a blocker but an error, so it is left to the lowering."""
    operands = zip(given.operands, _repeated(supported.operands), strict=False)
    results = zip(given.results, _repeated(supported.results), strict=False)
    return all(
        name == "none" or name in wanted.split("|") for name, wanted in (*operands, *results)
    )


def _repeated(names: Sequence[str]) -> Iterator[str]:
    for name in names:
        yield from itertools.repeat(name.removesuffix("...")) if name.endswith("...") else [name]
