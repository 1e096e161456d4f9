"""Looks inside a model: its layers with settled shapes, and any tensor as an output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.compiled import Shapes
from nnkiln.errors import naming
from nnkiln.ir.graph import Value
from nnkiln.ir.module import Module
from nnkiln.model import Model, settings_for, whole_graph


def as_layers(model: Model, shapes: Shapes | None = None) -> Model:
    """An ONNX model becomes TFLite's operators, for these shapes. Any other stays as it is."""
    if model.format != "onnx":
        return model
    from nnkiln.formats.onnx.converting import to_layers

    settled = settings_for(model, "litert", shapes).shapes
    with naming(model.name):
        module, _ = to_layers(model.module, settled)
    return Model(model.name, "tflite", module)


def showing(model: Model, tensors: Sequence[Value]) -> Model:
    """The model with these tensors of its graph as its outputs."""
    graph = replace(whole_graph(model), outputs=tuple(tensors))
    return Model(model.name, model.format, Module(graph.pruned()))
