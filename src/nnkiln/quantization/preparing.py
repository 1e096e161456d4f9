"""Brings a model to the form that is quantised: optimised layer ops with float32 weights."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnkiln.compiled import Shapes
from nnkiln.errors import UnsupportedError, naming, within
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.module import Module
from nnkiln.ir.types import FLOAT32, INT8, INT32, is_integer
from nnkiln.layers import rewrites
from nnkiln.layers.products.transposed import mediapipe_options
from nnkiln.layers.rewrites.editing import Editor, Rules, map_graphs
from nnkiln.layers.rewrites.inference import infer
from nnkiln.layers.scope import checked_roles
from nnkiln.layers.table import LAYER_OPS, table_key
from nnkiln.model import Model
from nnkiln.probing import as_layers
from nnkiln.quantization.rewriting import entry_graph, integer_activation
from nnkiln.quantization.rules import RULES

_FORMATS = ("tflite", "circle", "onnx")


def float_layers(model: Model, shapes: Shapes | None = None) -> Model:
    """Its `notes` say what was assumed on the way."""
    with naming(model.name):
        if model.format not in _FORMATS:
            raise UnsupportedError(
                f"only .tflite, .circle and .onnx models can be quantised, not .{model.format}"
            )
    notes = [
        f"input '{x.name}' is fixed at {list(x.shape)}; --shape chooses other sizes"
        for x in model.inputs
        if x.is_open and x.name not in (shapes or {})
    ]
    layers = as_layers(model, shapes)
    with naming(model.name):
        _check_counts(layers.module)
        module = map_graphs(layers.module, _with_plain_weights)
        if held := integer_activation(entry_graph(replace(layers, module=module))):
            raise UnsupportedError(
                f"it is quantised already, with {held.dtype.name} activations; "
                "start from the float model"
            )
        if any(_is_hybrid(node) for graph in layers.module.graphs() for node in graph.nodes):
            notes.append("some weights were integers already; the float model would do better")
        module = rewrites.optimize(rewrites.for_tflite(module))
    return replace(layers, module=module, notes=tuple(notes))


def _check_counts(module: Module) -> None:
    """The rules go by operands' positions, even in a layer that cannot be lowered."""
    for node in (node for graph in module.graphs() for node in graph.nodes):
        if table_key(node) in LAYER_OPS:
            with within(node.place):
                checked_roles(node)


def _with_plain_weights(graph: Graph, is_called: bool) -> Graph:
    edit = Editor(infer(graph, is_called, _unpacked))
    edit.sweep(_RULES)
    return edit.finish()


def _unpacked(node: Node, lowered: tuple[Value, ...]) -> tuple[Value, ...] | None:
    """Weights that are stored as float16, as integers, sparse or in blocks."""
    is_storage = node.op in ("DEQUANTIZE", "DENSIFY") or node.op.endswith("_CONSTANT")
    if not is_storage or lowered[0].data is None:
        return None
    quantization = node.output.type.quantization if is_integer(lowered[0].dtype) else None
    return (constant(lowered[0].data, name=node.output.name, quantization=quantization),)


def _is_hybrid(node: Node) -> bool:
    has_integers = any(x.type.quantization and is_integer(x.dtype) for x in node.inputs)
    return node.op in _WEIGHTED and has_integers and node.outputs[0].dtype == FLOAT32


def _widen_weights(edit: Editor, node: Node) -> Value | None:
    """A hybrid layer, or one that holds float16 weights itself, becomes a float32 layer."""
    if node.outputs[0].dtype != FLOAT32:
        return None
    inputs = tuple(map(_as_float32, node.inputs))
    if inputs == node.inputs:
        return None
    dropped = ("operator_version", "asymmetric_quantize_inputs")
    attrs = {name: value for name, value in node.attrs.items() if name not in dropped}
    return edit.add(replace(node, inputs=inputs, attrs=attrs), [node.output.type])[0]


def _as_float32(x: Value) -> Value:
    if x.data is None:
        return x
    if x.dtype.name == "float16":
        return constant(x.data, FLOAT32, x.name)
    if not (quantization := x.type.quantization) or x.dtype.name not in ("int8", "uint8"):
        return x
    shape = [-1 if axis == quantization.axis else 1 for axis in range(len(x.shape))]
    scales = np.reshape(quantization.scales, shape if quantization.per_channel else ())
    # Hybrid kernels read uint8 weights as int8, and ignore zero points.
    with np.errstate(over="ignore", invalid="ignore"):  # What is not finite stays float.
        return constant(x.data.view(INT8) * scales, FLOAT32, x.name)


def _product(edit: Editor, node: Node, factor: Value) -> Value | None:
    """MUL has a sound integer kernel, which DIV, NEG and SQUARE lack."""
    if node.output.dtype != FLOAT32:
        return None
    activation = node.attrs.get("fused_activation_function", "NONE")
    return edit.op(
        "MUL", node.output.type, node.inputs[0], factor, fused_activation_function=activation
    )


def _division_as_product(edit: Editor, node: Node) -> Value | None:
    divisor = node.inputs[1]
    if divisor.data is None or not np.all(np.abs(divisor.data) >= np.finfo(FLOAT32).tiny):
        return None
    return _product(edit, node, constant(1 / divisor.data, FLOAT32, divisor.name))


def _as_builtin(edit: Editor, node: Node) -> Value | None:
    """MediaPipe's transposed convolution has only a float kernel."""
    if node.attrs["custom_code"] != "Convolution2DTransposeBias" or node.output.type.free_axes:
        return None
    x, weights, bias = node.inputs
    operands = (constant(node.output.shape, INT32), weights, x, bias)
    return edit.op("TRANSPOSE_CONV", node.output.type, *operands, **mediapipe_options(node.attrs))


_WEIGHTED = (*(op for op, rule in RULES.items() if rule.product), "BATCH_MATMUL")
_RULES: Rules = {
    **dict.fromkeys(_WEIGHTED, (_widen_weights,)),
    "CUSTOM": (_as_builtin,),
    "DIV": (_division_as_product,),
    "NEG": (lambda edit, node: _product(edit, node, constant(-1, FLOAT32)),),
    "SQUARE": (lambda edit, node: _product(edit, node, node.inputs[0]),),
}
