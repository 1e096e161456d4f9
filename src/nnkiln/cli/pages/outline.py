"""A model's layers and tensors, as its file has them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnkiln.cli.pages.content import Layer, Outline, Subgraph, Tensor, layer_id
from nnkiln.ir.graph import ABSENT, Graph, Node, Origin, Value
from nnkiln.ir.module import reachable
from nnkiln.ir.types import UNKNOWN, Quantization, TensorType

_MOST_VALUES_SHOWN = 8
_LONGEST_OPTION = 200


def outline_of(main: Graph, types: Mapping[Value, TensorType]) -> Outline:
    """`types` are for the tensors whose types the file leaves open."""
    graphs = {graph: number for number, graph in enumerate(reachable([main]))}
    positions: dict[Value, int] = {}
    constants: set[Value] = set()

    # A reader may add a node of its own, to give the outputs their declared types.
    added = (x for graph in graphs for x in graph.nodes if x.op == "identity" and not x.origin)
    originals = {y: x for node in added for x, y in zip(node.inputs, node.outputs, strict=True)}
    declared = {x: y.type for y, x in originals.items() if x.dtype == UNKNOWN}
    types = {**declared, **types}

    def placed(values: Sequence[Value]) -> list[int]:
        present = (originals.get(x, x) for x in values if x is not ABSENT)
        return [positions.setdefault(x, len(positions)) for x in present]

    subgraphs, layers = [], []
    for graph, number in graphs.items():
        constants.update(_computed_constants(graph))
        operators = list(_operators(graph))
        in_file = operators[0][0].subgraph if operators else number
        name = f"{in_file}: {graph.name}" if number else graph.name or "main"
        subgraphs.append(Subgraph(name, placed(graph.inputs), placed(graph.outputs)))
        for origin, nodes, inputs, outputs in operators:
            called = [item for node in nodes for item in node.subgraphs().items()]
            layer = Layer(
                layer_id(origin.subgraph, origin.index),
                origin.op,
                outputs[0].name if outputs else "",
                placed(inputs),
                placed(outputs),
                number,
                constant=bool(outputs) and constants.issuperset(outputs),
                options=_options(nodes[-1]),
                calls=[(role, graphs[body]) for role, body in called],
            )
            layers.append(layer)
    tensors = [_tensor(x, types.get(x, x.type), x in constants) for x in positions]
    return Outline(subgraphs, layers, tensors)


def _computed_constants(graph: Graph) -> set[Value]:
    """Such as the float32 form of float16 weights."""
    constants: set[Value] = set()
    for node in graph.nodes:
        is_fixed = all(x.data is not None or x in constants for x in node.inputs)
        if is_fixed and node.inputs and node.op != "VARIABLE" and not node.subgraphs():
            constants.update(node.outputs)
    return constants


def _operators(graph: Graph) -> Iterator[tuple[Origin, list[Node], list[Value], list[Value]]]:
    """The nodes of each operator of the file, with what goes into them and what comes out."""
    groups: dict[Origin, list[Node]] = {}
    for node in graph.nodes:
        if node.origin:
            groups.setdefault(node.origin, []).append(node)
    readers, results = graph.consumers(), set(graph.outputs)
    for origin, nodes in groups.items():
        made = {y: node for node in nodes for y in node.outputs}
        inputs = [x for node in reversed(nodes) for x in node.inputs if x not in made]
        leaving = [
            y
            for y, node in made.items()
            if node is nodes[-1]
            or y in results
            or any(reader.origin != origin for reader in readers.get(y, ()))
        ]
        yield origin, nodes, inputs, sorted(leaving, key=lambda y: made[y] is not nodes[-1])


def _options(node: Node) -> list[tuple[str, str]]:
    given = {k: x for k, x in node.attrs.items() if x is not None and not isinstance(x, Graph)}
    texts = {name: _option_text(option) for name, option in given.items()}
    return [
        (name, text if len(text) <= _LONGEST_OPTION else f"{text[:_LONGEST_OPTION]}…")
        for name, text in texts.items()
    ]


def _option_text(option: object) -> str:
    if isinstance(option, tuple):
        return f"[{', '.join(map(_option_text, option[:_LONGEST_OPTION]))}]"
    if isinstance(option, bytes):
        return f"{len(option):,} bytes"
    if isinstance(option, Value):
        return str(option.type)
    return f"{option:.6g}" if isinstance(option, float) else str(option)


def _tensor(value: Value, tensor: TensorType, is_computed_constant: bool) -> Tensor:
    about = list(_scales(tensor.quantization)) if tensor.quantization else []
    if value.data is not None and value.data.size <= _MOST_VALUES_SHOWN:
        about.append(f"= {_option_text(tuple(np.ravel(value.data).tolist()))}")
    type_text = "?" if tensor.dtype == UNKNOWN else str(tensor)
    is_constant = is_computed_constant or value.data is not None
    return Tensor(value.name, type_text, is_constant, tuple(about))


def _scales(quantization: Quantization) -> Iterator[str]:
    yield f"scale {_span(quantization.scales)}"
    yield f"zero point {_span(quantization.zero_points)}"
    if quantization.per_channel:
        yield f"{len(quantization.scales):,} channels on axis {quantization.axis}"


def _span(numbers: Sequence[float]) -> str:
    ends = (min(numbers, default=0), max(numbers, default=0))
    return " to ".join(dict.fromkeys(f"{end:.6g}" for end in ends))
