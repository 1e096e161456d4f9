"""Replaces DequantizeLinear -> operator -> QuantizeLinear groups by their integer forms.

It works on the graph as read, where only constants have types. So it takes only scales and zero
points that are constant, and leaves every other group to run as the file spells it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnkiln.formats.onnx.reader import PREFIX, UNTYPED
from nnkiln.formats.onnx.schema import ELEMENT_TYPES
from nnkiln.ir.graph import ABSENT, Graph, Node, Value, constant
from nnkiln.ir.types import FLOAT32, Array, limits
from nnkiln.layers.table import core_dtype

_BYTES = ("int8", "uint8")
_RESULT_TYPES = (*_BYTES, "int16", "uint16")
_OPERAND_TYPES = (*_RESULT_TYPES, "int4", "uint4")
_LONGEST_PATH = 16

# They choose among the elements of their first operand, so quantising before or after is the same.
_MOVEMENTS = {
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "DepthToSpace", "SpaceToDepth", "MaxPool", "Resize"),
}
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
# Each has the integer form com.microsoft.QLinear<name>, for this many operands.
_QLINEAR = {"Add": 2, "Mul": 2, "AveragePool": 1, "GlobalAveragePool": 1, "ReduceMean": 1}


@dataclass(frozen=True, slots=True)
class _Scaling:
    """`axis` is None if there is one scale."""

    scale: Array
    zero: Array
    axis: int | None

    @property
    def operands(self) -> tuple[Value, Value]:
        return constant(self.scale), constant(self.zero)

    @property
    def is_of_plain_bytes(self) -> bool:
        return self.axis is None and self.zero.dtype.name in _BYTES

    def step_of(self, number: float) -> int:
        with np.errstate(over="ignore"):
            steps = np.rint(np.float32(number) / self.scale.item()) + self.zero.item()
        return int(np.clip(steps, *limits(self.zero.dtype)))


@dataclass(frozen=True, slots=True)
class _Integers:
    value: Value
    scaling: _Scaling
    rank: int | None  # known for weights

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.value, *self.scaling.operands


def fuse_quantized_groups(graph: Graph) -> Graph:
    if not any(_name(node) == "DequantizeLinear" for node in graph.walk()):
        return graph
    fuser = _Fuser(graph)
    for node in graph.nodes:
        inner = {name: fuse_quantized_groups(each) for name, each in node.subgraphs().items()}
        fuser.visit(replace(node, attrs={**node.attrs, **inner}))
    return replace(graph, nodes=tuple(fuser.nodes)).pruned()


class _Fuser:
    """Adds the integer forms beside the nodes that they replace, which pruning then removes."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._producers: dict[Value, Node] = {}
        self._integers: dict[Value, _Integers] = {}  # what each dequantised tensor comes from
        readers = (node for node in graph.nodes if _name(node) != "Shape")
        self._uses = Counter((*(x for node in readers for x in node.inputs), *graph.outputs))

    def visit(self, node: Node) -> None:
        if node.inputs and node.outputs:
            if _name(node) == "DequantizeLinear":
                self._note_dequantized(node)
            elif _is_movement(node):
                self._move_integers(node)
            elif _name(node) in _PRODUCTS:
                node = self._integer_product(node) or node
            elif _name(node) == "QuantizeLinear":
                node = self._integer_result(node) or node
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))

    def _add(
        self, beside: Node, op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]
    ) -> Value:
        result = Value(UNTYPED, beside.outputs[0].name)
        self.nodes.append(Node(PREFIX + op, tuple(inputs), (result,), attrs, beside.origin))
        return result

    def _note_dequantized(self, node: Node) -> None:
        x, source = node.inputs[0], self._producers.get(node.inputs[0])
        type_name, weights = x.dtype.name, x
        if source and _name(source) == "QuantizeLinear" and source.inputs:
            type_name, weights = _quantized_type(source), source.inputs[0]
        scaling = _scaling(node, type_name)
        gives_float32 = node.attrs.get("output_dtype", 0) in (0, 1)
        if scaling and gives_float32 and len(node.outputs) == 1:
            rank = None if weights.data is None else len(weights.shape)
            if scaling.axis is None or _has_a_scale_for_each(weights, scaling):
                self._integers[node.output] = _Integers(x, scaling, rank)

    def _move_integers(self, node: Node) -> None:
        source = self._integers.get(node.inputs[0])
        if not source or (_name(node) == "MaxPool" and not source.scaling.is_of_plain_bytes):
            return
        scaling, rank = source.scaling, None
        if scaling.axis is not None:
            # Exporters transpose the weights of a linear layer after they dequantise them.
            rank = source.rank
            if (_name(node), rank, node.attrs.get("perm", (1, 0))) != ("Transpose", 2, (1, 0)):
                return
            scaling = replace(scaling, axis=1 - scaling.axis % 2)
        moved = tuple(Value(UNTYPED, y.name) for y in node.outputs)
        self.nodes.append(replace(node, inputs=(source.value, *node.inputs[1:]), outputs=moved))
        for real, integers in zip(node.outputs, moved, strict=True):
            self._integers[real] = _Integers(integers, scaling, rank)

    def _integer_product(self, node: Node) -> Node | None:
        """With a float result, until a QuantizeLinear is found to follow."""
        x, weights = (self._integers.get(each) for each in (*node.inputs, ABSENT)[:2])
        most = 2 if _name(node) == "MatMul" else 3
        if not x or not weights or x.scaling.axis is not None or len(node.inputs) > most:
            return None
        # Where zero points are subtracted first, 16 bits must hold the difference.
        for zeros in (x.scaling.zero, weights.scaling.zero):
            if zeros.itemsize > 1 and (_name(node) == "ConvTranspose" or np.ptp(zeros)):
                return None
        if (axis := weights.scaling.axis) is not None:
            assert weights.rank
            rows = 0 if node.attrs.get("transB") else 1
            wanted = {"Conv": 0, "ConvTranspose": 1, "Gemm": rows}.get(
                _name(node), weights.rank - 1
            )
            if weights.rank < 2 or axis % weights.rank != wanted:
                return None
        inputs = (*x.operands, *weights.operands, (*node.inputs, ABSENT)[2])
        return replace(node, op=f"{PREFIX}nnkiln.Quantized{_name(node)}", inputs=inputs)

    def _integer_result(self, node: Node) -> Node | None:
        to = _scaling(node, _quantized_type(node))
        if not to or to.axis is not None or _quantized_type(node) not in _RESULT_TYPES:
            return None
        divides_in_float32 = node.attrs.get("precision", 0) in (0, 1)
        result = divides_in_float32 and self._quantized(node.inputs[0], to, node, _LONGEST_PATH)
        return Node("identity", (result,), node.outputs, origin=node.origin) if result else None

    def _quantized(self, x: Value, to: _Scaling, last: Node, steps: int) -> Value | None:
        """What QuantizeLinear makes of `x`, if that can be had without computing `x`."""
        source = self._integers.get(x)
        if source and source.scaling.axis is None:
            return self._add(
                last, "nnkiln.Requantize", (*source.operands, *to.operands), {"opset": 1}
            )
        node = self._producers.get(x)
        if not node or not node.inputs or len(node.outputs) > 1 or self._uses[x] > 1 or not steps:
            return None
        name = _name(node)
        if name.startswith("nnkiln.Quantized"):
            return self._add(node, name, (*node.inputs, *to.operands), node.attrs)
        if name in _QLINEAR:
            return self._qlinear(node, to)
        if name == "Concat":
            parts = [self._quantized(each, to, last, steps - 1) for each in node.inputs]
            found = [part for part in parts if part]
            return self._add(node, name, found, node.attrs) if found == parts else None
        bounds = _bounds(node)
        moves = _is_movement(node) and to.is_of_plain_bytes
        inner = self._quantized(node.inputs[0], to, last, steps - 1) if bounds or moves else None
        if not inner:
            return None
        if not bounds:
            return self._add(node, name, (inner, *node.inputs[1:]), node.attrs)
        ends = tuple(map(to.step_of, bounds))
        if ends == limits(to.zero.dtype):
            return inner
        limited = (inner, *(constant(end, to.zero.dtype) for end in ends))
        return self._add(node, "Clip", limited, {"opset": 13})

    def _qlinear(self, node: Node, to: _Scaling) -> Value | None:
        name, attrs = _name(node), dict(node.attrs)
        count, inputs = _QLINEAR[name], list[Value]()
        if name == "ReduceMean" and len(node.inputs) == 2 and node.inputs[1] is not ABSENT:
            axes = node.inputs[1].data
            if axes is None or axes.ndim != 1:
                return None
            attrs["axes"] = tuple(axes.tolist())
        elif len(node.inputs) != count:
            return None
        for x in node.inputs[:count]:
            source = self._integers.get(x)
            if not source or not source.scaling.is_of_plain_bytes:
                return None
            inputs += source.operands
        if not to.is_of_plain_bytes or attrs.get("noop_with_empty_axes"):
            return None
        return self._add(node, f"com.microsoft.QLinear{name}", (*inputs, *to.operands), attrs)


def _name(node: Node) -> str:
    """ONNX Runtime has its own copies of the two conversions, for 4 and 16 bits in old opsets."""
    name = node.op.removeprefix(PREFIX)
    return name.removeprefix("com.microsoft.") if name.endswith("uantizeLinear") else name


def _is_movement(node: Node) -> bool:
    if _name(node) == "Resize":
        fills = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.attrs.get("mode", "nearest") == "nearest" and not fills
    return _name(node) in _MOVEMENTS and (len(node.outputs) == 1 or _name(node) == "Split")


def _quantized_type(node: Node) -> str:
    zero = (*node.inputs, ABSENT, ABSENT, ABSENT)[2]
    stated = ELEMENT_TYPES.get(node.attrs.get("output_dtype", 0), "uint8")
    return stated if zero is ABSENT else zero.dtype.name


def _scaling(node: Node, type_name: str) -> _Scaling | None:
    """Of a QuantizeLinear or DequantizeLinear. `type_name` counts if it has no zero point."""
    _, scale, zero, *more = (*node.inputs, *[ABSENT] * (3 - len(node.inputs)))
    type_name = type_name if zero is ABSENT else zero.dtype.name
    axis = node.attrs.get("axis", 1)
    if more or node.attrs.get("block_size") or type_name not in _OPERAND_TYPES:
        return None
    if scale.data is None or zero.data is None or scale.dtype != FLOAT32 or type(axis) is not int:
        return None
    zeros = np.zeros(scale.shape, type_name) if zero is ABSENT else zero.data
    is_usable = (np.isfinite(scale.data) & (scale.data > 0)).all()
    if not is_usable or scale.data.ndim > 1 or zeros.size != scale.data.size or not zeros.size:
        return None
    zeros = zeros.astype(core_dtype(zeros.dtype)).reshape(scale.shape)
    return _Scaling(scale.data, zeros, None if zeros.size == 1 else axis)


def _has_a_scale_for_each(weights: Value, scaling: _Scaling) -> bool:
    rank, axis = len(weights.shape), scaling.axis or 0
    is_there = weights.data is not None and -rank <= axis < rank
    return is_there and weights.shape[axis] == scaling.scale.size


def _bounds(node: Node) -> tuple[float, float] | None:
    """Of a Relu, or of a Clip whose bounds are constant."""
    if _name(node) != "Clip":
        return (0.0, np.inf) if _name(node) == "Relu" else None
    ends = [node.attrs.get("min", -np.inf), node.attrs.get("max", np.inf)]
    for side, end in enumerate(node.inputs[1:3]):
        if end is not ABSENT:
            ends[side] = end.data.item() if end.data is not None and end.data.size == 1 else None
    low, high = ends
    return (low, high) if type(low) is type(high) is float and low <= high else None
