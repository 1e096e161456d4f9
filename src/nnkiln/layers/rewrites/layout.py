"""Removes transposes by changing the layout of the regions between them.

A region is a connected set of nodes that work in any layout. To change its layout is to transpose
what enters it, and to transpose back what leaves. That is done where the new transposes cancel
more than they add.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import TensorType, is_float
from nnkiln.layers.rewrites.editing import Editor
from nnkiln.layers.rewrites.movement import (
    inverse,
    merge_transposes,
    moves_elements,
    permutation,
    transposed,
    transposed_type,
)

_ELEMENTWISE = """
    ABS ADD ADD_N ATAN2 CAST CEIL COS DEQUANTIZE DIV ELU EQUAL EXP FAKE_QUANT FLOOR FLOOR_DIV
    FLOOR_MOD GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND
    LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW PRELU QUANTIZE RELU RELU6
    RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SELECT_V2 SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH
"""
_REDUCTIONS = "ARG_MAX ARG_MIN MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM"
_ROUNDED_IN_ORDER = ("MEAN", "REDUCE_PROD", "SUM")
_TRANSPOSABLE_TYPES = ("bool", "float32", "int8", "int16", "int32", "int64", "uint8")


@dataclass(frozen=True, slots=True)
class _Roles:
    """What an op's operands mean for the layout, by their positions."""

    tensors: slice
    axes: tuple[int, ...] = ()  # these name axes
    per_axis: tuple[int, ...] = ()  # these have a row for each axis


_ROLES = {
    **dict.fromkeys((*_ELEMENTWISE.split(), "CONCATENATION"), _Roles(slice(None))),
    **dict.fromkeys(_REDUCTIONS.split(), _Roles(slice(1), axes=(1,))),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "TILE"), _Roles(slice(1), per_axis=(1,))),
    "GATHER": _Roles(slice(1)),  # only one that stands for a shuffle
    "SLICE": _Roles(slice(1), per_axis=(1, 2)),
    "SPLIT": _Roles(slice(1, 2), axes=(0,)),
    "SPLIT_V": _Roles(slice(1), axes=(2,)),
}


def cancel_transposes(edit: Editor, exact: bool) -> None:
    """With `exact`, no sum of floats changes its order."""
    while orders := _plan(edit, exact):
        before = edit.graph
        _change_layouts(edit, orders)
        edit.simplify({"TRANSPOSE": [merge_transposes]})
        if _total_cost(edit, edit.graph) >= _total_cost(edit, before):
            edit.graph = before
            return


def sink_transposes(edit: Editor, ops: Collection[str], after: Collection[str]) -> None:
    """Moves `ops` of one computed operand before a transpose, where they then follow `after`."""
    while True:
        consumers, transposes = edit.graph.consumers(), _transposes(edit, edit.graph)
        sources = {y for node in edit.graph.nodes if node.op in after for y in node.outputs}
        orders = {}
        for transpose, order in transposes.items():
            x, readers = transpose.output, consumers.get(transpose.output, [])
            if transpose.inputs[0] not in sources or len(readers) != 1 or x in edit.graph.outputs:
                continue
            (node,) = readers
            is_movable = node.op in ops and edit.is_valid(node) and _is_movable(node, exact=True)
            if is_movable and _entering(node) == [x] and node.output.shape == x.shape:
                orders[node.output] = order
        if not orders:
            return
        _change_layouts(edit, orders)
        edit.simplify({"TRANSPOSE": [merge_transposes]})


def _plan(edit: Editor, exact: bool) -> dict[Value, list[int]]:
    """For each node to move, known by its first result, the order that leads back to its layout."""
    boundary = _Boundaries(edit)
    orders: dict[Value, list[int]] = {}
    claimed: set[Node] = set()
    for region in _regions(
        [n for n in edit.graph.nodes if edit.is_valid(n) and _is_movable(n, exact)]
    ):
        candidates = boundary.transposes(region)
        # Two regions must not both count on cancelling the transpose between them.
        if candidates and claimed.isdisjoint(candidates):
            gains = {
                order: boundary.gain(region, order) for order in map(tuple, candidates.values())
            }
            best = max(gains, key=gains.__getitem__)
            if gains[best] > 0:
                claimed.update(candidates)
                orders.update({node.outputs[0]: list(best) for node in region})
    return orders


def _is_movable(node: Node, exact: bool) -> bool:
    roles = _ROLES.get(node.op)
    if roles is None or (node.op == "GATHER" and "groups" not in node.attrs):
        return False
    if node.op in _ROUNDED_IN_ORDER:
        is_quantized_product = node.op == "REDUCE_PROD" and node.output.type.quantization
        if is_quantized_product or (exact and is_float(node.output.dtype)):
            return False
    rank, tensors = _rank(node), node.inputs[roles.tensors]
    return (
        all(node.inputs[position].data is not None for position in (*roles.axes, *roles.per_axis))
        and all(node.inputs[position].shape[:1] == (rank,) for position in roles.per_axis)
        and all(x.data is not None or len(x.shape) in (0, rank) for x in tensors)
        and all(x.dtype.name in _TRANSPOSABLE_TYPES for x in (*_entering(node), *node.outputs))
    )


def _rank(node: Node) -> int:
    return max(len(x.shape) for x in node.inputs[_ROLES[node.op].tensors])


def _entering(node: Node) -> list[Value]:
    """The computed operands that have the node's layout."""
    return [x for x in node.inputs[_ROLES[node.op].tensors] if x.data is None and x.shape]


def _regions(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Nodes are connected by the tensors that they share, except by what a reduction shrank."""
    links = {
        node: [*_entering(node), *(y for y in node.outputs if len(y.shape) == _rank(node))]
        for node in nodes
    }
    touching: dict[Value, list[Node]] = {}
    for node, values in links.items():
        for value in values:
            touching.setdefault(value, []).append(node)
    seen: set[Node] = set()
    for start in nodes:
        region, waiting = [], [start]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                region.append(node)
                waiting += (other for value in links[node] for other in touching.pop(value, ()))
        if region:
            yield region


class _Boundaries:
    """What lies around the regions of a graph."""

    def __init__(self, edit: Editor) -> None:
        self._outputs = set(edit.graph.outputs)
        self._consumers = edit.graph.consumers()
        self._orders = _transposes(edit, edit.graph)
        self._transposing = {node.output: node for node in self._orders}

    def transposes(self, region: Sequence[Node]) -> dict[Node, list[int]]:
        """Those that touch a region, each with the order that would cancel it."""
        entering = (self._transposing.get(x) for node in region for x in _entering(node))
        leaving = (
            each for node in region for y in node.outputs for each in self._consumers.get(y, ())
        )
        found = {node: self._orders[node] for node in entering if node}
        found |= {node: inverse(self._orders[node]) for node in leaving if node in self._orders}
        return {node: order for node, order in found.items() if len(order) == _rank(region[0])}

    def gain(self, region: Sequence[Node], order: Sequence[int]) -> int:
        """By how many elements fewer are transposed if the region changes its layout."""
        members, results = set(region), {y: node for node in region for y in node.outputs}
        gain = 0
        for x in {x for node in region for x in _entering(node) if x not in results}:
            source, combined = x, inverse(order)
            if before := self._transposing.get(x):
                source, combined = before.inputs[0], [self._orders[before][a] for a in combined]
                if x not in self._outputs and members.issuperset(self._consumers[x]):
                    gain += _cost(source.type, self._orders[before])
            is_there = any(self._orders.get(each) == combined for each in self._consumers[x])
            gain -= 0 if is_there and not before else _cost(source.type, combined)
        for y, node in results.items():
            back = _result_order(node, order)
            moved = transposed_type(y.type, inverse(back))
            readers = [each for each in self._consumers.get(y, ()) if each not in members]
            for after in (self._orders[each] for each in readers if each in self._orders):
                gain += _cost(y.type, after) - _cost(moved, [back[axis] for axis in after])
            if y in self._outputs or any(each not in self._orders for each in readers):
                gain -= _cost(moved, back)
        return gain


def _transposes(edit: Editor, graph: Graph) -> dict[Node, list[int]]:
    orders = {node: permutation(node) for node in graph.nodes if edit.is_valid(node)}
    return {node: order for node, order in orders.items() if order is not None}


def _cost(tensor: TensorType, order: Sequence[int]) -> int:
    """The elements that a transpose moves. One that is a mere reshape still costs a node."""
    if list(order) == sorted(order):
        return 0
    return max(tensor.size, 2) if moves_elements(tensor, order) else 1


def _total_cost(edit: Editor, graph: Graph) -> int:
    return sum(
        _cost(node.inputs[0].type, order) for node, order in _transposes(edit, graph).items()
    )


def _change_layouts(edit: Editor, orders: dict[Value, list[int]]) -> None:
    moved: dict[tuple[Value, tuple[int, ...]], Value] = {}

    def move(edit: Editor, node: Node) -> list[Value] | None:
        """f(x) = transpose(g(transpose back(x))), where g is f with its axes renamed."""
        if (order := orders.get(node.outputs[0])) is None:
            return None
        roles, operands, attrs = _ROLES[node.op], list(node.inputs), dict(node.attrs)
        for position in range(len(operands))[roles.tensors]:
            x = operands[position]
            if (x, tuple(order)) not in moved:
                moved[x, tuple(order)] = _moved_operand(edit, x, order)
            operands[position] = moved[x, tuple(order)]
        for position in (*roles.axes, *roles.per_axis):
            data = np.asarray(operands[position].data)
            renamed = np.take(order, data) if position in roles.axes else data[inverse(order)]
            operands[position] = constant(renamed, data.dtype)
        if node.op in ("CONCATENATION", "GATHER"):
            attrs["axis"] = order[attrs.get("axis", 0)]
        back = _result_order(node, order)
        tensors = [transposed_type(y.type, inverse(back)) for y in node.outputs]
        results = edit.add(replace(node, inputs=tuple(operands), attrs=attrs), tensors)
        if back != sorted(back):
            moved.update(
                {(y, tuple(back)): new for y, new in zip(node.outputs, results, strict=True)}
            )
        return [transposed(edit, result, back) for result in results]

    def share(_: Editor, node: Node) -> Value | None:
        """Of equal transposes of one tensor, the first serves all."""
        if (order := permutation(node)) is None:
            return None
        first = moved.setdefault((node.inputs[0], tuple(inverse(order))), node.output)
        return None if first is node.output else first

    edit.sweep({**dict.fromkeys(_ROLES, (move,)), "TRANSPOSE": (share,)})


def _moved_operand(edit: Editor, x: Value, order: Sequence[int]) -> Value:
    if not x.shape:
        return x
    if x.data is not None and (missing := len(order) - len(x.shape)):
        quantization = x.type.quantization
        if quantization and quantization.per_channel:
            quantization = replace(quantization, axis=quantization.axis + missing)
        x = constant(x.data.reshape((1,) * missing + x.shape), None, x.name, quantization)
    return transposed(edit, x, inverse(order))


def _result_order(node: Node, order: Sequence[int]) -> list[int]:
    """The order that leads back to a moved node's results, which may lack the reduced axes."""
    if len(node.outputs[0].shape) == len(order):
        return list(order)
    reduced = np.asarray(node.inputs[1].data).ravel() % len(order)
    kept = [new for old, new in enumerate(order) if old not in reduced]
    return [sorted(kept).index(axis) for axis in kept]
