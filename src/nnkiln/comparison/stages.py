"""A graph as stages: an operator that does real work, and the small steps that follow it.

Converters fuse, split and insert the small steps freely, but keep the stages.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from nnkiln.comparison.pairs import decoded, is_quantised
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import Array, is_float

# These leave the real values as they are.
COPIES = {
    *("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE"),
    *("identity", "reshape", "transpose"),
}
# These are small steps if their operands are constant or come from one stage.
_ADJUSTMENTS = {
    *("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ADD", "SUB", "MUL", "DIV"),
    *("MINIMUM", "MAXIMUM", "PAD", "PADV2", "CAST"),
    *("add", "sub", "mul", "minimum", "maximum", "clamp", "rescale", "cast", "pad"),
    *("round", "floor", "ceil"),
}
_KINDS = {
    "product": (
        *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
        *("conv2d", "depthwise_conv2d", "transpose_conv2d", "matmul"),
    ),
    "average": ("AVERAGE_POOL_2D", "MEAN", "avg_pool2d"),
    "max_pool2d": ("MAX_POOL_2D",),
    "concat": ("CONCATENATION",),
    "sigmoid": ("LOGISTIC",),
    "slice": ("STRIDED_SLICE",),
    "resize": ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
_KIND_OF = {op: kind for kind, ops in _KINDS.items() for op in ops}


@dataclass(slots=True, eq=False)
class Stage:
    """The tensors of one of the `versions` are copies of each other."""

    kind: tuple[str, int]  # with the position among the operator's results
    node: Node | None
    feeders: list[Stage]
    versions: list[list[Value]]
    steps: list[str] = field(default_factory=list)  # what makes each version after the first


@dataclass(frozen=True, slots=True, eq=False)
class Network:
    graph: Graph
    layers: list[Node]  # the nodes whose results change from call to call
    producers: Mapping[Value, Node]
    stages: list[Stage]
    stage_of: Mapping[Value, Stage]
    is_lowered: bool  # to core ops
    rounds: bool  # its floats may stand for integers

    def operands(self, node: Node) -> list[Value]:
        return [x for x in dict.fromkeys(node.inputs) if x in self.stage_of]

    def weights(self, node: Node | None, position: int = 1) -> Array | None:
        """The real values of a constant operand."""
        if node is None or position >= len(node.inputs):
            return None
        x = node.inputs[position]
        if x in self.producers and self.producers[x].op == "DEQUANTIZE":
            x = self.producers[x].inputs[0]
        if x.data is None or not x.data.size or x.dtype.hasobject:
            return None
        return decoded(x.data, x.type)

    def measurable(self) -> list[Value]:
        """Wide integers without a scale are sums, sizes or indices."""
        return [
            x
            for x in self.stage_of
            if is_float(x.dtype)
            or is_quantised(x.type)
            or (x.dtype.kind in "iu" and x.dtype.itemsize <= 2)
        ]


def network_of(graph: Graph) -> Network:
    stages = [Stage(("input", 0), None, [], [[x]]) for x in graph.inputs]
    stage_of = dict(zip(graph.inputs, stages, strict=True))
    version_of = {x: stage.versions[0] for x, stage in stage_of.items()}
    layers = []
    for node in graph.nodes:
        operands = [x for x in node.inputs if x in stage_of]
        if not (operands or node.op in ("READ_VARIABLE", "variable")):
            continue
        layers.append(node)
        for position, y in enumerate(node.outputs):
            if node.op in COPIES and node.inputs[0] in stage_of:
                stage_of[y], version_of[y] = stage_of[node.inputs[0]], version_of[node.inputs[0]]
                version_of[y].append(y)
            elif node.op in _ADJUSTMENTS and len({stage_of[x] for x in operands}) == 1:
                stage_of[y], version_of[y] = stage_of[operands[0]], [y]
                stage_of[y].versions.append(version_of[y])
                stage_of[y].steps.append(node.op)
            else:
                kind = _KIND_OF.get(node.op, node.op.lower()), position
                version_of[y] = [y]
                stage_of[y] = Stage(kind, node, [stage_of[x] for x in operands], [version_of[y]])
                stages.append(stage_of[y])
    producers = {y: node for node in graph.nodes for y in node.outputs}
    is_lowered = any(node.op.islower() for node in layers)
    rounds = any(node.op in ("floor", "round") for node in layers)
    return Network(graph, layers, producers, stages, stage_of, is_lowered, rounds)
