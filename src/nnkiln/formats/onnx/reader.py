"""Reads an ONNX file into a graph that says what the file says.

Its ops are spelt `onnx.Conv` and `onnx.com.microsoft.QLinearAdd`, and each has the attribute
`opset`. Constants are folded, and the model's own functions are expanded. A subgraph's uses of the
tensors around it become its last inputs and its node's last operands; `captured` counts them.
Types other than those of the inputs and outputs are found in translation.
"""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnkiln import limits
from nnkiln.errors import FormatError, GraphError, UnsupportedError, within
from nnkiln.formats.onnx import schema
from nnkiln.formats.onnx.expansion import NESTED, WHAT, check_expansion, domain_of, function_key
from nnkiln.formats.onnx.protobuf import Message
from nnkiln.formats.onnx.tensors import (
    check_external_size,
    declared_type,
    sparse_array,
    stored_array,
)
from nnkiln.ir.graph import ABSENT, Graph, Node, Origin, Value, captured_by, constant
from nnkiln.ir.module import Module
from nnkiln.ir.types import FLOAT32, UNKNOWN, Array, TensorType
from nnkiln.layers.scope import identity

PREFIX = "onnx."
OLDEST_OPSET, NEWEST_OPSET = 7, 29
_FIRST_WITH_OPSETS = 3  # of the versions of the file format
UNTYPED = TensorType(UNKNOWN, (), unknown_rank=True)


def read_module(data: bytes, model_path: Path | None = None) -> Module:
    model = Message(memoryview(data), schema.MODEL)
    if not model.has("graph"):
        raise FormatError("the file is damaged or cut short: it holds no graph")
    functions = model.messages("functions", schema.FUNCTION)
    reader = _Reader(model_path, {function_key(each, "name"): each for each in functions})
    implied = {"": 1} if model.integer("ir_version") < _FIRST_WITH_OPSETS else {}
    graph = reader.main_graph(model.message("graph", schema.GRAPH), implied | _opsets(model))
    entries = model.messages("metadata_props", schema.ENTRY)
    metadata = {entry.string("key"): bytes(entry.chunk("value")) for entry in entries}
    provenance = {
        "producer_name": model.string("producer_name"),
        "domain": model.string("domain"),
        "version": model.integer("model_version") if model.has("model_version") else None,
        "graph_description": model.message("graph", schema.GRAPH).string("doc_string"),
    }
    description = model.string("doc_string")
    return Module(graph, metadata=metadata, description=description, provenance=provenance)


def read_function(
    data: bytes, caller: Node, opsets: Mapping[str, int], defaults: Iterable[bytes]
) -> Graph:
    """The body of one of ONNX's own functions, with an input for each operand that is present.

    `defaults` are attributes as a file would store them.
    """
    inputs = [x if x is ABSENT else Value(UNTYPED) for x in caller.inputs]
    place = _Place(opsets, {}, [], origin=caller.origin)
    function = Message(memoryview(data), schema.FUNCTION)
    wanted = [y.name for y in caller.outputs]
    reader, stored = _Reader(None, {}), [Message(memoryview(x), schema.ATTRIBUTE) for x in defaults]
    attrs = {**dict(reader.attributes(stored, place)), **caller.attrs}
    outputs = reader.call(function, inputs, wanted, attrs, place)
    present = tuple(x for x in inputs if x is not ABSENT)
    return Graph(present, tuple(place.nodes), tuple(outputs)).pruned()


@dataclass(frozen=True, slots=True)
class _Place:
    """Where nodes are being read: a graph, or the body of a function."""

    opsets: Mapping[str, int]
    values: MutableMapping[str, Value]
    nodes: list[Node]
    arguments: Mapping[str, Any] | None = None  # the attributes of the call
    origin: Origin | None = None  # the call
    subgraph: int = 0
    depth: int = 0
    weight: int = 1  # how often a node here may be lowered: each subgraph around it doubles that

    def value(self, name: str) -> Value:
        if name and name not in self.values:
            raise GraphError(f"it reads {name!r}, which nothing before it defines")
        return self.values[name] if name else ABSENT

    def nested(self, **changes: Any) -> _Place:
        limits.check("nesting", self.depth + 1, NESTED)
        return replace(self, depth=self.depth + 1, **changes)


class _Reader:
    def __init__(
        self, model_path: Path | None, functions: Mapping[tuple[str, ...], Message]
    ) -> None:
        self._model_path, self._functions = model_path, functions
        self._subgraphs, self._nodes = itertools.count(1), 0

    def main_graph(self, graph: Message, opsets: Mapping[str, int]) -> Graph:
        check_expansion(graph, self._functions)
        place = _Place(opsets, {}, [])
        body = self._graph(graph, place)
        declared = graph.messages("output", schema.VALUE_INFO)
        outputs = tuple(Value(declared_type(each), each.string("name")) for each in declared)
        nodes = (*body.nodes, identity(body.outputs, outputs, None))
        return replace(body, nodes=nodes, outputs=outputs).pruned()

    def call(
        self,
        function: Message,
        inputs: Sequence[Value],
        wanted: Sequence[str],
        attrs: Mapping[str, Any],
        place: _Place,
    ) -> list[Value]:
        """`wanted` names the results. A body need not define one that has no name."""
        names = function.strings("input")
        if len(inputs) > len(names):
            raise GraphError(f"it has {len(inputs)} operands, but takes {len(names)}")
        defaults = dict(
            self.attributes(function.messages("attribute_proto", schema.ATTRIBUTE), place)
        )
        inner = place.nested(
            opsets={**place.opsets, **_opsets(function)},
            values=dict(itertools.zip_longest(names, inputs, fillvalue=ABSENT)),
            arguments={**defaults, **attrs},
        )
        self._add_nodes(function.messages("node", schema.NODE), inner)
        results = zip(wanted, function.strings("output"), strict=False)
        return [inner.value(result) if name else ABSENT for name, result in results]

    def _graph(self, graph: Message, place: _Place) -> Graph:
        stored: dict[str, Array] = {}
        for name, array in self._initializers(graph):
            # Some exporters repeat a weight. Engines differ on which of two counts.
            if name in stored and _spelt(stored[name]) != _spelt(array):
                raise GraphError(f"two different initializers are named {name!r}")
            stored[name] = array
        # Old files list their weights among the inputs too.
        declared = graph.messages("input", schema.VALUE_INFO)
        inputs = tuple(
            Value(UNTYPED if place.depth else declared_type(each), each.string("name"))
            for each in declared
            if place.depth or each.string("name") not in stored
        )
        place.values.update({name: constant(array, name=name) for name, array in stored.items()})
        place.values.update({x.name: x for x in inputs})
        self._add_nodes(graph.messages("node", schema.NODE), place)
        with within("the graph's output"):
            names = (each.string("name") for each in graph.messages("output", schema.VALUE_INFO))
            outputs = tuple(map(place.value, names))
        return Graph(inputs, tuple(place.nodes), outputs, graph.string("name") or "main")

    def _initializers(self, graph: Message) -> Iterator[tuple[str, Array]]:
        tensors = graph.messages("initializer", schema.TENSOR)
        check_external_size(tensors)
        for tensor in tensors:
            yield tensor.string("name"), stored_array(tensor, self._model_path)
        for sparse in graph.messages("sparse_initializer", schema.SPARSE_TENSOR):
            name = sparse.message("values", schema.TENSOR).string("name")
            yield name, sparse_array(sparse, self._model_path)

    def _add_nodes(self, nodes: Sequence[Message], place: _Place) -> None:
        for index, node in enumerate(nodes):
            self._count(place.weight)
            origin = place.origin or Origin(index, node.string("op_type"), place.subgraph)
            with within(str(Origin(index, node.string("op_type"), place.subgraph))):
                names, results = node.strings("output"), self._node(node, place, origin)
                if any(names[len(results) :]):
                    raise GraphError(f"it has {len(names)} results, but gives {len(results)}")
            place.values.update(zip(names, results, strict=False))

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        limits.check("nodes", self._nodes, WHAT)

    def _node(self, node: Message, place: _Place, origin: Origin) -> Sequence[Value]:
        inputs, names = list(map(place.value, node.strings("input"))), node.strings("output")
        attrs = dict(self.attributes(node.messages("attribute", schema.ATTRIBUTE), place))
        domain, op, _ = key = function_key(node, "op_type")
        if key in self._functions:
            function = self._functions[key]
            return self.call(function, inputs, names, attrs, replace(place, origin=origin))
        if (domain, op) == ("", "Constant"):
            return [constant(_constant_array(attrs), name="".join(names[:1]))]
        if domain not in place.opsets:
            raise GraphError(f"the model does not import the domain {domain or 'ai.onnx'!r}")
        subgraphs, captured = _closed({k: x for k, x in attrs.items() if isinstance(x, Graph)})
        if "opset" in attrs:  # as QLinearSoftmax has
            attrs["stated_opset"] = attrs["opset"]
        attrs.pop("captured", None)  # The file has no say in it.
        attrs |= subgraphs | {"opset": place.opsets[domain]}
        attrs |= {"captured": len(captured)} if subgraphs else {}
        outputs = tuple(Value(UNTYPED, name) for name in names)
        spelt = PREFIX + ".".join(filter(None, (domain, op)))
        place.nodes.append(Node(spelt, (*inputs, *captured), outputs, attrs, origin))
        return outputs

    def attributes(self, attributes: Sequence[Message], place: _Place) -> Iterator[tuple[str, Any]]:
        names = [attribute.string("name") for attribute in attributes]
        if len(set(names)) < len(names):
            raise GraphError(f"it has the attribute {Counter(names).most_common()[0][0]!r} twice")
        for name, attribute in zip(names, attributes, strict=True):
            if not attribute.string("ref_attr_name"):
                yield name, self._attribute(attribute, place)
            elif place.arguments is None:
                raise GraphError(f"its attribute {name!r} refers to a function's, but is in none")
            elif attribute.string("ref_attr_name") in place.arguments:
                value = place.arguments[attribute.string("ref_attr_name")]
                if isinstance(value, Graph):
                    self._count(2 * place.weight * sum(1 for _ in value.walk()))
                yield name, value

    def _attribute(self, attribute: Message, place: _Place) -> Any:
        """A tensor becomes its type, its shape and its bytes. Old files do not give the kind."""
        present = next(filter(attribute.has, schema.ATTRIBUTE_FIELDS.values()), None)
        match kind := schema.ATTRIBUTE_FIELDS.get(attribute.integer("type"), present):
            case "i":
                return attribute.integer(kind)
            case "f":
                return [0.0, *attribute.floats(kind, FLOAT32).tolist()][-1]
            case "s":
                return attribute.string(kind)
            case "ints":
                return tuple(attribute.integers(kind).tolist())
            case "floats":
                return tuple(attribute.floats(kind, FLOAT32).tolist())
            case "strings":
                return tuple(attribute.strings(kind))
            case "t":
                return _spelt(
                    stored_array(attribute.message(kind, schema.TENSOR), self._model_path)
                )
            case "sparse_tensor":
                return _spelt(
                    sparse_array(attribute.message(kind, schema.SPARSE_TENSOR), self._model_path)
                )
            case "g":
                inner = place.nested(
                    values=ChainMap({}, place.values),
                    nodes=[],
                    subgraph=next(self._subgraphs),
                    weight=2 * place.weight,
                )
                return self._graph(attribute.message(kind, schema.GRAPH), inner).pruned()
        return None


def attribute_array(attribute: Any) -> Array:
    match attribute:
        case (np.dtype() as dtype, tuple() as shape, bytes() as data):
            return (
                np.full(shape, "", object)
                if dtype.hasobject
                else np.frombuffer(data, dtype).reshape(shape)
            )
    raise GraphError("its value is not a tensor")


def _spelt(array: Array) -> tuple[Any, ...]:
    return array.dtype, array.shape, b"" if array.dtype.hasobject else array.tobytes()


def _constant_array(attrs: Mapping[str, Any]) -> Array:
    for name, value in attrs.items():
        if name in ("value", "sparse_value"):
            return attribute_array(value)
        for kind, dtype in (("float", "float32"), ("int", "int64"), ("string", "object")):
            items = value if isinstance(value, tuple) else (value,)
            is_of_kind = kind == "string" or all(type(item).__name__ == kind for item in items)
            if name.removesuffix("s") == f"value_{kind}" and is_of_kind:
                return np.array(value, dtype)
    raise GraphError("it has no value")


def _closed(graphs: Mapping[str, Graph]) -> tuple[dict[str, Graph], list[Value]]:
    """The graphs with all that they take from around them as more inputs, and what that is."""
    captured = captured_by(graphs.values())
    closed = {}
    for name, graph in graphs.items():
        own = {x: Value(UNTYPED, x.name) for x in captured}
        nodes = (replace(n, inputs=tuple(own.get(x, x) for x in n.inputs)) for n in graph.nodes)
        outputs = tuple(own.get(y, y) for y in graph.outputs)
        closed[name] = Graph((*graph.inputs, *own.values()), tuple(nodes), outputs, graph.name)
    return closed, captured


def _opsets(message: Message) -> dict[str, int]:
    imports = message.messages("opset_import", schema.OPSET)
    opsets = {domain_of(each): each.integer("version") for each in imports}
    if opsets.get("", NEWEST_OPSET) > NEWEST_OPSET:
        raise UnsupportedError(
            "the model needs what nnkiln does not support:",
            [f"opset {opsets['']}, which is newer than {NEWEST_OPSET}"],
        )
    return opsets
