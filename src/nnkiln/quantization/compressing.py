"""The schemes that make only the weights smaller, and so need no samples."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import FLOAT16, FLOAT32, INT8
from nnkiln.layers.rewrites.editing import NodeMaker, map_graphs
from nnkiln.layers.rewrites.versions import with_version
from nnkiln.model import Model
from nnkiln.quantization.planning import grouped_notes
from nnkiln.quantization.rules import RULES
from nnkiln.quantization.scales import quantization_for, range_of
from nnkiln.quantization.weights import nearest_weights, quantized_constant

# With fewer, the scales and the quantising of the input cost more than the weights save.
_LEAST_INT8_WEIGHTS = 1024
# A scalar, such as an epsilon, saves nothing, and float16 may not hold it.
_LEAST_FLOAT16_WEIGHTS = 2


@dataclass(frozen=True, slots=True)
class _Hybrid:
    """A kernel that takes int8 at `weights` beside float data."""

    weights: tuple[int, ...] = (1,)
    per_channel: bool = True
    chooses_quantizer: bool = False  # it has the option asymmetric_quantize_inputs


_GATES = (*range(1, 12), 16)  # The input, recurrent, peephole and projection weights.
HYBRIDS = {
    "CONV_2D": _Hybrid(),
    "DEPTHWISE_CONV_2D": _Hybrid(),
    "TRANSPOSE_CONV": _Hybrid(),
    "FULLY_CONNECTED": _Hybrid(chooses_quantizer=True),
    "BATCH_MATMUL": _Hybrid(per_channel=False, chooses_quantizer=True),
    "EMBEDDING_LOOKUP": _Hybrid(per_channel=False),
    "GATHER": _Hybrid((0,), per_channel=False),  # It gives int8, which is then dequantised.
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _Hybrid(_GATES, per_channel=False, chooses_quantizer=True),
}


class _Compressor(NodeMaker):
    """Each method appends what replaces a node, or says why the node stays as it is."""

    def __init__(self) -> None:
        super().__init__()
        self._replaced: dict[tuple[Value, int | None], Value] = {}

    def to_int8(self, node: Node) -> str | None:
        hybrid = HYBRIDS.get(node.op)
        stored = {
            position: x
            for position, x in _constants(node).items()
            if not hybrid or position in hybrid.weights
        }
        if sum(x.type.size for x in stored.values()) < _LEAST_INT8_WEIGHTS:
            return "" if not (hybrid and stored) else f"they are fewer than {_LEAST_INT8_WEIGHTS}"
        if not hybrid:
            return "it has no hybrid kernel"
        if any(node.inputs[at].data is None for at in hybrid.weights if at < len(node.inputs)):
            return "some of them are computed"
        if node.op == "CONV_2D" and node.inputs[0].shape[-1:] != node.inputs[1].shape[-1:]:
            return "its hybrid kernel has no groups"
        if node.op == "BATCH_MATMUL" and len(node.inputs[0].shape) > 3:
            return "LiteRT's hybrid kernel confuses the scales of several batch axes"
        if node.attrs.get("weights_format", "DEFAULT") != "DEFAULT":
            return "they are shuffled"
        if not all(np.isfinite(np.asarray(x.data)).all() for x in stored.values()):
            return "some of them are not finite"
        product = RULES[node.op].product if hybrid.per_channel else None
        for x in stored.values():
            self._quantize(node, x, product.axis if product else None)
        inputs = tuple(
            self._replaced[x, product.axis if product else None] if position in stored else x
            for position, x in enumerate(node.inputs)
        )
        options = {"asymmetric_quantize_inputs": True} if hybrid.chooses_quantizer else {}
        node = replace(node, inputs=inputs, attrs={**node.attrs, **options})
        if node.op == "GATHER":
            rows = replace(node.output.type, dtype=INT8, quantization=inputs[0].type.quantization)
            node = Node("DEQUANTIZE", self.add(node, [rows]), node.outputs, {}, node.origin)
        self.made.append(with_version(node))
        return None

    def to_float16(self, node: Node) -> str | None:
        stored = [x for x in _constants(node).values() if x.type.size >= _LEAST_FLOAT16_WEIGHTS]
        # These need their constants before the model runs, or give them on as they are.
        if not stored or node.op == "VARIABLE" or node.subgraphs():
            return ""
        if not all(map(_fits_float16, stored)):
            return "they are outside the range of float16"
        for x in stored:
            if (x, None) not in self._replaced:
                half = constant(np.asarray(x.data), FLOAT16, x.name)
                wide = self._replaced[x, None] = Value(x.type, x.name and f"{x.name}_float32")
                self.made.append(
                    with_version(Node("DEQUANTIZE", (half,), (wide,), {}, node.origin))
                )
        self.made.append(node.reading(tuple(self._replaced.get((x, None), x) for x in node.inputs)))
        return None

    def _quantize(self, node: Node, x: Value, axis: int | None) -> None:
        if (x, axis) in self._replaced:
            return
        if axis is None:
            quantization = quantization_for(range_of(np.asarray(x.data)), INT8, symmetric=True)
            self._replaced[x, axis] = quantized_constant(x, INT8, quantization)
        else:
            self._replaced[x, axis] = nearest_weights(node, x, axis, np.array(2.0**-50))


_SCHEMES: dict[str, Callable[[_Compressor, Node], str | None]] = {
    "dynamic": _Compressor.to_int8,
    "float16": _Compressor.to_float16,
}


def compress(layers: Model, scheme: str, kept: Collection[Node]) -> Model:
    """Every subgraph is rewritten, whichever signature it belongs to."""
    kept_results = {node.outputs for node in kept if node.outputs}
    reasons: dict[Node, str] = {}

    def compressed(graph: Graph, is_called: bool) -> Graph:
        compressor = _Compressor()
        for node in graph.nodes:
            if node.outputs in kept_results:
                obstacle: str | None = "it is named in keep"
            else:
                obstacle = _SCHEMES[scheme](compressor, node)
            if obstacle is not None:
                compressor.made.append(node)
            if obstacle:
                reasons[node] = f"keeps float32 weights: {obstacle}"
        return replace(graph, nodes=tuple(compressor.made))

    module = map_graphs(layers.module, compressed)
    return replace(layers, module=module, notes=(*layers.notes, *grouped_notes(reasons)))


def _constants(node: Node) -> dict[int, Value]:
    return {at: x for at, x in enumerate(node.inputs) if x.dtype == FLOAT32 and x.data is not None}


def _fits_float16(x: Value) -> bool:
    """None overflows, and not all of them are subnormal."""
    data = np.asarray(x.data)
    reach = np.abs(data[np.isfinite(data)]).max(initial=0)
    return bool(reach == 0 or np.finfo(FLOAT16).tiny <= reach <= np.finfo(FLOAT16).max)
