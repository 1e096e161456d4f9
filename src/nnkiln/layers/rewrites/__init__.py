"""From a module of layer ops to another with the same interface, names, signatures and effects."""

from __future__ import annotations

from functools import partial

from nnkiln.ir.graph import Graph, Node
from nnkiln.ir.module import Module
from nnkiln.ir.types import is_float
from nnkiln.layers.rewrites import fusion, movement, shuffles
from nnkiln.layers.rewrites.circle import decompose
from nnkiln.layers.rewrites.constants import fold_constants
from nnkiln.layers.rewrites.editing import Editor, Rules, map_graphs
from nnkiln.layers.rewrites.inference import infer
from nnkiln.layers.rewrites.layout import cancel_transposes, sink_transposes

__all__ = ["for_tflite", "optimize"]

_FUSING = ("ADD", "SUB", "MUL", "DIV", "RELU", "RELU6", "RELU_N1_TO_1")
_EXACT_RULES: Rules = {
    **dict.fromkeys(movement.RESHAPES, (movement.drop_idle_reshape, movement.merge_reshapes)),
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1"), (fusion.fuse_activation,)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"), (fusion.fold_padding,)),
    "TRANSPOSE": (movement.merge_transposes, movement.transpose_to_reshape),
}
_ALL_RULES: Rules = {
    **_EXACT_RULES,
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV"), (fusion.fold_into_weights,)),
}


def for_tflite(module: Module) -> Module:
    """Replace the operators that only Circle has with TFLite's."""
    return map_graphs(module, decompose)


def optimize(module: Module) -> Module:
    """Fold constants, batch norms, activations and padding; remove reshapes and transposes.

    Axes that the inputs do not declare free are taken to keep their sizes. Quantised results keep
    their bits, so in a model that quantises floats, no float changes its rounding either.
    """
    exact = any(_quantizes(node) for graph in module.graphs() for node in graph.nodes)
    return map_graphs(module, partial(_optimize, exact=exact))


def _optimize(graph: Graph, is_called: bool, exact: bool) -> Graph:
    edit = Editor(infer(graph, is_called, partial(fold_constants, exact=exact)))
    edit.simplify({"TRANSPOSE": [movement.merge_transposes]})
    edit.sweep({"RESHAPE": [shuffles.as_gather]})
    cancel_transposes(edit, exact)
    sink_transposes(edit, _FUSING, fusion.ACTIVATED)
    edit.sweep({"GATHER": [shuffles.as_transpose]})
    edit.simplify(_EXACT_RULES if exact else _ALL_RULES)
    return edit.finish()


def _quantizes(node: Node) -> bool:
    """Whether a node rounds computed floats to integers, as QUANTIZE and the hybrid kernels do."""
    has_integers = any(each.type.quantization for each in (*node.inputs, *node.outputs))
    reads_floats = any(x.data is None and is_float(x.dtype) for x in node.inputs)
    return (reads_floats and has_integers) or node.op in ("FAKE_QUANT", "BLOCKWISE_CONSTANT")
