"""Builds core graphs, checking types and folding constants on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

from nnkiln import limits
from nnkiln.core.evaluate import evaluate_node
from nnkiln.core.memo import Content, is_recording, remembered
from nnkiln.core.ops import OPS
from nnkiln.core.type_rules import result_types
from nnkiln.errors import ExecutionError
from nnkiln.ir.graph import Graph, Node, Origin, Value, constant
from nnkiln.ir.types import BOOL, Array, DType, TensorType

Operand: TypeAlias = Value | int | float

# Folding a broadcast or a tile must not turn a small model into a large one.
_MOST_FOLDED_GROWTH = 1 << 16
# Decoding a quantised weight takes several steps, each of up to eight bytes for one.
FOLDED_BYTES_PER_STORED = 64
# Less than this is computed about as soon as it is looked up.
_LEAST_REMEMBERED_ELEMENTS = 1 << 10
# State is not constant, and a loop may never end.
_NEVER_FOLDED = ("variable", "assign", "while")


class Builder:
    """Appends nodes to a graph. They get the `origin` that is current when they are made."""

    def __init__(self, origin: Origin | None = None) -> None:
        self.origin = origin
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._producers: dict[Value, Node] = {}

    def input(self, dtype: DType, shape: Sequence[int], name: str = "") -> Value:
        self._inputs.append(Value(TensorType(dtype, tuple(shape)), name))
        return self._inputs[-1]

    def op(self, op: str, /, *operands: Operand, **attrs: Any) -> Value:
        """The only result of an op. A number takes the type of the tensors beside it."""
        (result,) = self.results(op, *operands, **attrs)
        return result

    def results(self, op: str, /, *operands: Operand, **attrs: Any) -> tuple[Value, ...]:
        inputs = _as_values(operands)
        attrs = {**OPS[op].attrs, **attrs}
        types = result_types(op, [value.type for value in inputs], attrs)
        return self.add(Node(op, inputs, tuple(map(Value, types)), attrs, self.origin))

    def add(self, node: Node) -> tuple[Value, ...]:
        """Take a finished node. Returns its results, which are constants if it was folded."""
        if _should_fold(node):
            # A failure is left for run time, which may never come to this branch.
            with contextlib.suppress(ExecutionError):
                return tuple(map(constant, _folded(node)))
        self._nodes.append(node)
        for output in node.outputs:
            self._producers[output] = node
        return node.outputs

    def producer(self, value: Value) -> Node | None:
        return self._producers.get(value)

    def inline(self, graph: Graph, operands: Sequence[Value]) -> tuple[Value, ...]:
        """Copy a graph's nodes, applied to `operands`, and return its outputs."""
        copies = dict(zip(graph.inputs, operands, strict=True))
        for node in graph.nodes:
            inputs = tuple(copies.get(value, value) for value in node.inputs)
            outputs = tuple(Value(value.type, value.name) for value in node.outputs)
            copy = Node(node.op, inputs, outputs, node.attrs, node.origin or self.origin)
            copies.update(zip(node.outputs, self.add(copy), strict=True))
        return tuple(copies.get(value, value) for value in graph.outputs)

    def graph(self, *outputs: Value, name: str = "main") -> Graph:
        return Graph(tuple(self._inputs), tuple(self._nodes), outputs, name).pruned()

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.op("reshape", x, shape=tuple(shape))

    def transpose(self, x: Value, perms: Sequence[int]) -> Value:
        unmoved = list(perms) == list(range(len(x.shape)))
        return x if unmoved else self.op("transpose", x, perms=tuple(perms))


def _as_values(operands: Sequence[Operand]) -> tuple[Value, ...]:
    values = [x for x in operands if isinstance(x, Value)]
    if len(values) == len(operands):
        return tuple(values)
    dtype = next((x.dtype for x in values if x.dtype != BOOL), BOOL)
    return tuple(x if isinstance(x, Value) else constant(x, dtype) for x in operands)


def spend_on_constant(nbytes: int, stored_bytes: int = 0) -> None:
    """Before a constant is computed. `stored_bytes` of the file have not been credited yet."""
    extra = nbytes - FOLDED_BYTES_PER_STORED * stored_bytes
    limits.spend("folded_bytes", extra, "the bytes of the constants to compute")


def _folded(node: Node) -> tuple[Array, ...]:
    if node.op != "reshape":
        spend_on_constant(sum(value.type.nbytes for value in node.outputs))
    arrays = [value.data for value in node.inputs if value.data is not None]
    is_small = sum(array.size for array in arrays) < _LEAST_REMEMBERED_ELEMENTS
    if is_small or not is_recording() or node.subgraphs():
        return evaluate_node(node, arrays)
    # Their spelling tells 0.0 from -0.0.
    key = (node.op, repr(node.attrs), *map(Content, arrays))
    return remembered(key, lambda: evaluate_node(node, arrays))


def _should_fold(node: Node) -> bool:
    for value in node.inputs:  # Every pass asks this of every node, and `any` takes thrice as long.
        if value.data is None:
            return False
    nested = (inner for graph in node.subgraphs().values() for inner in graph.walk())
    if any(each.op in _NEVER_FOLDED for each in (node, *nested)):
        return False
    read = sum(value.type.size for value in node.inputs)
    written = sum(value.type.size for value in node.outputs)
    return written <= 2 * read + _MOST_FOLDED_GROWTH
