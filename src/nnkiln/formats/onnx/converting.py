"""From an ONNX model to layer ops, which a TFLite or Circle file can hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.errors import UnsupportedError
from nnkiln.formats.tflite import schema
from nnkiln.formats.tflite.dialects import TFLITE
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.module import Module, Signature
from nnkiln.ir.types import Shape, TensorType
from nnkiln.layers import ROUNDINGS, rewrites
from nnkiln.layers.blockers import describe
from nnkiln.layers.lowering import Remainder, dynamic_shapes, lower_stage
from nnkiln.layers.raising import raise_graph
from nnkiln.layers.rewrites.movement import inverse, transposed_type
from nnkiln.layers.scope import Scope, structural

CHANNELS_LAST = (0, 2, 3, 1)
_INTEGER_LAYERS = ("QLinear", "nnkiln.Quantized")


def to_layers(module: Module, shapes: Sequence[Shape]) -> tuple[Module, tuple[str, ...]]:
    """The model for inputs of these shapes as optimised layer ops, and notes on what it loses."""
    source = module.graph
    stage = lower_stage(Remainder(source), shapes, (), ROUNDINGS[0], keeps_layers=True)
    if blockers := describe(dynamic_shapes(source, stage)):
        raise UnsupportedError("a converted ONNX model has fixed shapes:", blockers)
    raised = raise_graph(stage.graph, [y.name for y in source.outputs], _stored_options)
    graph = raised.graph
    inputs, outputs = (
        {x.name: position for position, x in enumerate(side)}
        for side in (graph.inputs, graph.outputs)
    )
    is_named = (len(inputs), len(outputs)) == (len(graph.inputs), len(graph.outputs))
    signatures = {"serving_default": Signature(graph, inputs, outputs)} if is_named else {}
    layers = Module(graph, signatures, module.metadata, module.description)
    return rewrites.optimize(layers), raised.notes


def prepared(
    module: Module, shapes: Sequence[Shape], for_core: bool
) -> tuple[Module, tuple[str, ...]]:
    """What to write, and notes. A format of core ops needs layer ops only for their rounding.

    ONNX's own takes a table of thresholds for each channel there, and TFLite's one RESCALE.
    """
    if not for_core:
        return to_layers(module, shapes)
    if not any(word in node.op for node in module.graph.walk() for word in _INTEGER_LAYERS):
        return module, ()
    try:
        return to_layers(module, shapes)
    except UnsupportedError as error:
        return module, (f"ONNX's rounding is kept, which takes more room: {error.blockers[0]}",)


def with_channels_last(module: Module, shapes: Sequence[Shape]) -> Module:
    """The model for these shapes, with the second axis last in each input and output of four."""
    graph = module.graph
    shaped = zip(graph.inputs, shapes, strict=True)
    turned = {x: Value(TensorType(x.dtype, channels_last(shape)), x.name) for x, shape in shaped}
    inputs, outputs = tuple(turned.values()), tuple(map(_turned, graph.outputs))
    back, forth = {"order": tuple(inverse(CHANNELS_LAST))}, {"order": CHANNELS_LAST}
    first = (Node("layout", (new,), (old,), back) for old, new in turned.items())
    last = (
        Node("layout", (old,), (new,), forth)
        for new, old in zip(outputs, graph.outputs, strict=True)
    )
    return replace(module, graph=Graph(inputs, (*first, *graph.nodes, *last), outputs, graph.name))


def channels_last(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in CHANNELS_LAST) if len(shape) == 4 else shape


def _turned(x: Value) -> Value:
    return Value(transposed_type(x.type, CHANNELS_LAST) if len(x.shape) == 4 else x.type, x.name)


@structural("layout")
def _layout(scope: Scope, node: Node) -> list[Value]:
    """A file need not declare the rank of an output."""
    x = scope.tensor(node.inputs[0])
    return [scope.builder.transpose(x, node.attrs["order"]) if len(x.shape) == 4 else x]


def _stored_options(op: str) -> tuple[str, ...] | None:
    return schema.option_names(op) if op in TFLITE.operator_codes else None
