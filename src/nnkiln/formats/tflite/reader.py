"""From the bytes of a TFLite or Circle file to a module of layer ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln import limits
from nnkiln.errors import FormatError, GraphError, UnsupportedError
from nnkiln.formats.flatbuffer import Flatbuffer, Table
from nnkiln.formats.tflite import schema
from nnkiln.formats.tflite.archive import read_archive
from nnkiln.formats.tflite.dialects import CIRCLE, TFLITE, Dialect, OperatorCode
from nnkiln.formats.tflite.tensors import TensorReader, pick, read_buffer
from nnkiln.ir.graph import ABSENT, Graph, Node, Origin, Value
from nnkiln.ir.module import Module, Numbering, Signature
from nnkiln.ir.types import Quantization

_CHANNELS_FIRST = 1


def read_module(data: bytes, dialect: Dialect) -> Module:
    return _ModelReader(Flatbuffer(data).root(), dialect).module()


class _ModelReader:
    def __init__(self, model: Table, dialect: Dialect) -> None:
        version = model.integer(schema.Model.VERSION, "<I")
        # Tools that turn TFLite into Circle do not all reset the version.
        if version not in (dialect.version, TFLITE.version):
            raise FormatError(f"the file has schema version {version}, not {dialect.version}")
        self._model = model
        self._dialect = dialect
        self._buffers = [read_buffer(buffer) for buffer in model.tables(schema.Model.BUFFERS)]
        self._codes = _read_codes(model, dialect)
        self._subgraphs = model.tables(schema.Model.SUBGRAPHS)
        operators = sum(each.length(schema.SubGraph.OPERATORS) for each in self._subgraphs)
        limits.check("nodes", operators, "the operators")
        self._graphs: dict[int, Graph] = {}
        self._depths: dict[Graph, int] = {}
        self._expanded_sizes: dict[Graph, int] = {}
        self._numberings: dict[int, Numbering] = {}

    def module(self) -> Module:
        main = self.subgraph(0, callers=())
        signatures = {
            table.text(schema.SignatureDef.KEY): signature
            for table in self._model.tables(schema.Model.SIGNATURE_DEFS)
            if (signature := self._signature(table))
        }
        unused = [index for index in range(len(self._subgraphs)) if index not in self._graphs]
        return Module(
            main,
            signatures,
            dict(map(self._metadata_entry, self._model.tables(schema.Model.METADATA))),
            self._model.text(schema.Model.DESCRIPTION),
            read_archive(self._model.file.data),
            tuple(self.subgraph(index, callers=()) for index in unused),
            numberings=tuple(self._numberings[index] for index in range(len(self._subgraphs))),
        )

    def _metadata_entry(self, entry: Table) -> tuple[str, bytes]:
        content = pick(self._buffers, entry.integer(schema.Metadata.BUFFER, "<I"), "buffer")
        entry.file.charge(content.size)
        return entry.text(schema.Metadata.NAME), content.tobytes()

    def _signature(self, table: Table) -> Signature | None:
        """None if it names other tensors than its subgraph's ends: editing tools leave such."""
        index = table.integer(schema.SignatureDef.SUBGRAPH_INDEX, "<I")
        subgraph = pick(self._subgraphs, index, "subgraph")
        sides = []
        for slot, tensors in (
            (schema.SignatureDef.INPUTS, subgraph.numbers(schema.SubGraph.INPUTS, "<i")),
            (schema.SignatureDef.OUTPUTS, _output_tensors(subgraph)),
        ):
            named = {
                item.text(schema.TensorMap.NAME): item.integer(schema.TensorMap.TENSOR_INDEX, "<I")
                for item in table.tables(slot)
            }
            if not set(named.values()) <= set(tensors):
                return None
            sides.append({name: tensors.index(tensor) for name, tensor in named.items()})
        return Signature(self.subgraph(index, callers=()), *sides)

    def subgraph(self, index: int, callers: tuple[int, ...]) -> Graph:
        if index in callers:
            raise GraphError(f"subgraph {index} calls itself")
        limits.check("nesting", len(callers), "the nesting of subgraphs")
        if index not in self._graphs:
            self._graphs[index] = self._read_subgraph(index, (*callers, index))
            self._measure(self._graphs[index])
        return self._graphs[index]

    def _measure(self, graph: Graph) -> None:
        """A subgraph is read only once, so `callers` shows neither of these for a shared one."""
        callees = [callee for node in graph.nodes for callee in node.subgraphs().values()]
        depth = max((self._depths[callee] + 1 for callee in callees), default=0)
        called = sum(self._expanded_sizes[callee] for callee in callees)
        limits.check("nesting", depth, "the nesting of subgraphs")
        limits.check("nodes", len(graph.nodes) + called, "the operators, with calls expanded")
        self._depths[graph], self._expanded_sizes[graph] = depth, len(graph.nodes) + called

    def _read_subgraph(self, index: int, callers: tuple[int, ...]) -> Graph:
        table = pick(self._subgraphs, index, "subgraph")
        layout = schema.SubGraph.CIRCLE_DATA_FORMAT
        if self._dialect is CIRCLE and table.integer(layout, "<b") == _CHANNELS_FIRST:
            raise UnsupportedError(f"subgraph {index} has the channels-first data format")
        scope = _Scope(TensorReader(table, self._buffers, self._dialect).read_all(), index)
        inputs = tuple(map(scope.declare_input, table.numbers(schema.SubGraph.INPUTS, "<i")))
        for position, operator in enumerate(table.tables(schema.SubGraph.OPERATORS)):
            code = operator.integer(schema.Operator.OPCODE_INDEX, "<I")
            op, custom_code, version = pick(self._codes, code, "operator code")
            origin = Origin(position, op, index)
            operands = tuple(
                ABSENT if tensor == -1 else scope.read(tensor, origin)
                for tensor in operator.numbers(schema.Operator.INPUTS, "<i")
            )
            results = tuple(
                scope.write(tensor, origin)
                for tensor in operator.numbers(schema.Operator.OUTPUTS, "<i")
            )
            if op == "CUSTOM":
                options = _custom_options(operator)
                attrs: dict[str, Any] = {"custom_code": custom_code, "custom_options": options}
            else:
                attrs = self._with_subgraphs(schema.read_options(operator), callers)
            if intermediates := operator.numbers(schema.Operator.INTERMEDIATES, "<i"):
                attrs["intermediates"] = tuple(map(scope.intermediate, intermediates))
            if op == "FULLY_CONNECTED" and not scope.blockwise.isdisjoint(operands[1:2]):
                attrs["blockwise_filter"] = True  # it arrives as float32, but the product is hybrid
            if version != 1:
                attrs["operator_version"] = version
            scope.nodes.append(Node(op, operands, results, attrs, origin))
        outputs = tuple(scope.read(t, None) for t in _output_tensors(table))
        if index == 0 and not outputs:
            raise GraphError("the model has no outputs")
        name = table.text(schema.SubGraph.NAME) or (f"subgraph_{index}" if index else "main")
        graph = Graph(inputs, tuple(scope.nodes), outputs, name)
        ends = table.numbers(schema.SubGraph.INPUTS, "<i"), _output_tensors(table)
        self._numberings[index] = Numbering(graph, scope.latest_values(), *ends)
        return graph

    def _with_subgraphs(self, options: dict[str, Any], callers: tuple[int, ...]) -> dict[str, Any]:
        """An option such as `body_subgraph_index` becomes the graph `body`."""
        attrs = {}
        for name, value in options.items():
            role = name.removesuffix("_subgraph_index")
            attrs[role] = value if role == name else self.subgraph(value, callers)
        return attrs


class _Scope:
    """Turns a subgraph's tensors, which are places in memory, into values that are set once."""

    def __init__(self, tensors: Sequence[Value | Node], subgraph: int) -> None:
        self.nodes: list[Node] = []
        stored = (tensor for tensor in tensors if isinstance(tensor, Node))
        self.blockwise = {node.output for node in stored if node.op == "BLOCKWISE_CONSTANT"}
        self._tensors = tensors
        self._subgraph = subgraph
        self._values: dict[int, Value] = {}
        self._variables: set[int] = set()

    def declare_input(self, index: int) -> Value:
        tensor = self._tensor(index)
        if index in self._values:
            raise GraphError(f"tensor {tensor.name!r} is listed twice as an input")
        self._values[index] = Value(tensor.type, tensor.name)
        return self._values[index]

    def write(self, index: int, writer: Origin) -> Value:
        tensor = self._tensor(index)
        if tensor.data is not None:
            raise GraphError(f"{writer}: its result {tensor.name!r} is a constant")
        if index in self._variables:
            raise UnsupportedError(f"{writer}: its result {tensor.name!r} is a variable tensor")
        self._values[index] = Value(tensor.type, tensor.name)
        return self._values[index]

    def read(self, index: int, reader: Origin | None) -> Value:
        if index in self._values:
            return self._values[index]
        tensor = self._tensor(index)
        if isinstance(node := self._tensors[index], Node):
            if node.op == "VARIABLE":
                self._variables.add(index)
                node = replace(node, attrs={"name": f"{tensor.name}@{self._subgraph}.{index}"})
            self.nodes.append(replace(node, origin=reader))
        elif tensor.data is None:
            # A constant without elements has an empty buffer, as a computed tensor has.
            if tensor.type.size:
                place = f"{reader}: the operand" if reader else "the output"
                raise GraphError(f"{place} {tensor.name!r} has no data, and nothing computes it")
            tensor = Value(tensor.type, tensor.name, np.empty(tensor.shape, tensor.dtype))
        self._values[index] = tensor
        return tensor

    def latest_values(self) -> tuple[Value, ...]:
        return tuple(self._values.get(i) or self._tensor(i) for i in range(len(self._tensors)))

    def intermediate(self, index: int) -> tuple[Any, ...]:
        """A tensor that is there only to give the scale of a step within an operator."""
        tensor = self._tensor(index)
        quantization = tensor.type.quantization or Quantization((), ())
        scales, zero_points = quantization.scales, quantization.zero_points
        return tensor.name, tensor.dtype, tensor.shape, scales, zero_points

    def _tensor(self, index: int) -> Value:
        tensor = pick(self._tensors, index, "tensor")
        return tensor.output if isinstance(tensor, Node) else tensor


def _output_tensors(subgraph: Table) -> tuple[int, ...]:
    """Circle marks an output that has been dropped with -1."""
    return tuple(index for index in subgraph.numbers(schema.SubGraph.OUTPUTS, "<i") if index != -1)


def _custom_options(operator: Table) -> bytes:
    offset = operator.integer(schema.Operator.LARGE_CUSTOM_OPTIONS_OFFSET, "<Q")
    if offset <= 1:
        return operator.blob(schema.Operator.CUSTOM_OPTIONS)
    size = operator.integer(schema.Operator.LARGE_CUSTOM_OPTIONS_SIZE, "<Q")
    options = operator.file.view("<B", offset, size)
    operator.file.charge(size)
    return options.tobytes()


def _read_codes(model: Table, dialect: Dialect) -> list[OperatorCode]:
    slots, names = schema.OperatorCode, dialect.operators
    codes = []
    for code in model.tables(schema.Model.OPERATOR_CODES):
        number = dialect.operator_number(
            code.integer(slots.DEPRECATED_BUILTIN_CODE, "<b"),
            code.integer(slots.BUILTIN_CODE, "<i"),
        )
        op = names.get(number, f"BUILTIN_{number}")
        version = code.integer(slots.VERSION, "<i", default=1)
        codes.append(OperatorCode(op, code.text(slots.CUSTOM_CODE), version))
    return codes
