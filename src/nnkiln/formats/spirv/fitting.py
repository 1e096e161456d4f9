"""Restates a TOSA graph within what SPIR-V can say, or lists all that stands in the way."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.formats.spirv.editing import reshape
from nnkiln.formats.spirv.opcodes import ELEMENTS, MOST_WORDS
from nnkiln.formats.tosa.instructions import INSTRUCTIONS, PREFIX
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT8, INT32, INT64, Array, TensorType, limits

# A composite has a word for each part, after those for its opcode, type and id.
_LONGEST_AXIS = MOST_WORDS - 3
_LONGEST_NAME = 4 * (MOST_WORDS - 2) - 1
_MOST_CONCATENATED = 64  # at TOSA's level 8K

_LACKING = {
    "COND_IF": "control flow",
    "WHILE_LOOP": "control flow",
    "VARIABLE": "variables",
    "VARIABLE_READ": "variables",
    "VARIABLE_WRITE": "variables",
}


def fitted(graph: Graph, holds_constants: bool) -> Graph:
    """An equal graph without IDENTITY, int4 or rank 0, whose outputs are results of their own.

    `holds_constants` says that every constant is to be spelt out in instructions.
    """
    graph = _without_identities(graph)
    if blockers := list(dict.fromkeys(_blockers(graph, holds_constants))):
        raise UnsupportedError("a SPIR-V graph cannot hold all of the model:", blockers)
    graph = _with_own_outputs(_retyped(graph))
    return _with_short_constants(graph) if holds_constants else graph


def _name_blockers(graph: Graph) -> Iterator[str]:
    for value in (*graph.inputs, *graph.outputs):
        if "\0" in value.name or len(value.name.encode(errors="replace")) > _LONGEST_NAME:
            yield f"the name {value.name[:40]!r} has a zero byte or over {_LONGEST_NAME:,} bytes"


def _blockers(graph: Graph, holds_constants: bool) -> Iterator[str]:
    if not graph.outputs:
        yield "the model has no output"
    yield from _name_blockers(graph)
    for value in (*graph.inputs, *graph.outputs):
        yield from (f"{value.name!r}: {problem}" for problem in _problems(value, holds_constants))
    for node in graph.walk():
        yield from (f"{node.place}: {problem}" for problem in _node_problems(node, holds_constants))


def _node_problems(node: Node, holds_constants: bool) -> Iterator[str]:
    name = node.op.removeprefix(PREFIX)
    if name == "IDENTITY":
        return
    if name not in INSTRUCTIONS or INSTRUCTIONS[name].number is None:
        yield f"SPIR-V graphs have no {_LACKING.get(name, 'such operator')}"
        return
    row = INSTRUCTIONS[name]
    for (operand, kind), value in zip(row.inputs.items(), node.inputs, strict=False):
        if kind in ("parameter", "shape") and value.data is None:
            yield f"its {operand} is computed at run time, but must be a constant"
        elif kind == "parameter" and holds_constants and _is_long(value):
            yield f"its {operand}, {value.type}, is too long for an instruction; write a .vgf"
        elif kind == "shape" and value.data is not None and not _fits_int32(value.data):
            yield f"its {operand}, {value.data.tolist()}, does not fit 32 bits"
    kinds = row.input_kinds(len(node.inputs)) or ()
    tensors = [value for value, kind in zip(node.inputs, kinds, strict=True) if kind != "shape"]
    for value in (*tensors, *node.outputs):
        yield from _problems(value, holds_constants)


def _problems(value: Value, holds_constants: bool) -> Iterator[str]:
    if value.dtype.name not in (*ELEMENTS, "int4"):
        yield f"SPIR-V graphs have no {value.dtype.name} tensors"
    if not value.type.size:
        yield f"SPIR-V has no empty tensors, such as {value.type}"
    if holds_constants and value.dtype == INT64 and _is_long(value):  # CONCAT takes no int48
        yield f"the constant {value.type} is too long for an instruction; write a .vgf"


def _fits_int32(values: Array) -> bool:
    least, greatest = limits(INT32)
    return bool(np.all((least <= values) & (values <= greatest)))


def _is_long(value: Value) -> bool:
    return value.data is not None and max(value.shape, default=0) > _LONGEST_AXIS


def _without_identities(graph: Graph) -> Graph:
    """One that gives an output stays, for the sake of the output's name."""
    sources: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(sources.get(value, value) for value in node.inputs)
        if node.op == "tosa.IDENTITY":
            sources[node.output] = inputs[0]
        if node.op != "tosa.IDENTITY" or node.output in graph.outputs:
            nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes))


def _retyped(graph: Graph) -> Graph:
    """int4 becomes int8, and rank 0 the shape [1]."""
    made: dict[Value, Value] = {}

    def retyped(value: Value) -> Value:
        if value not in made:
            dtype = INT8 if value.dtype.name == "int4" else value.dtype
            shape = value.shape or (1,)
            data = value.data
            if data is not None:
                data = data.astype(dtype, copy=False).reshape(shape)
            made[value] = Value(TensorType(dtype, shape), value.name, data)
        return made[value]

    nodes = []
    for node in graph.nodes:
        inputs, outputs = tuple(map(retyped, node.inputs)), tuple(map(retyped, node.outputs))
        if node.op == "tosa.RESHAPE":
            nodes.append(reshape(inputs[0], outputs[0], node.origin))
        else:
            nodes.append(replace(node, inputs=inputs, outputs=outputs))
    inputs, outputs = tuple(map(retyped, graph.inputs)), tuple(map(retyped, graph.outputs))
    return Graph(inputs, tuple(nodes), outputs, graph.name)


def _with_own_outputs(graph: Graph) -> Graph:
    """Drivers bind an output's memory to one operator's result, so any other output is copied."""
    sources = {node.output: node.inputs[0] for node in graph.nodes if node.op == "tosa.IDENTITY"}
    nodes = [node for node in graph.nodes if node.op != "tosa.IDENTITY"]
    unbound = {value for node in nodes for value in node.outputs}
    outputs = []
    for output in graph.outputs:
        source = sources.get(output, output)
        if source in unbound or source.dtype == INT64:  # no operator copies int48
            unbound.discard(source)
            outputs.append(source)
        else:
            outputs.append(Value(source.type))
            nodes.append(reshape(source, outputs[-1]))
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))


def _with_short_constants(graph: Graph) -> Graph:
    """A constant with an axis too long for one instruction is concatenated from pieces."""
    nodes: list[Node] = []
    made: dict[Value, Value] = {}

    def shortened(value: Value) -> Value:
        if value.data is None or not _is_long(value):
            return value
        if value not in made:
            axis = int(np.argmax(value.shape))
            count = min(ceil_div(value.shape[axis], _LONGEST_AXIS), _MOST_CONCATENATED)
            pieces = [shortened(constant(part)) for part in np.array_split(value.data, count, axis)]
            made[value] = Value(value.type)
            nodes.append(Node("tosa.CONCAT", tuple(pieces), (made[value],), {"axis": axis}))
        return made[value]

    for node in graph.nodes:
        inputs = tuple(map(shortened, node.inputs))
        nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes))
