"""Decides where each result is written, and in what layout, by looking at who reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import DType, Shape, is_float
from nnkiln.passes.fusion import anchor_of
from nnkiln.targets.native.problems import Demand, demand
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.views import Border, Buffer, Encoding, Space, View


def choose_homes(graph: Graph, outputs: Sequence[View], cpu: Processor) -> dict[Value, View]:
    """A value that is only reshaped, updated, padded or joined is written where it will end up."""
    consumers = graph.consumers()
    homes = dict(zip(graph.outputs, outputs, strict=True))
    for node in reversed(graph.nodes):
        for value in node.outputs:
            if value not in homes:
                demands = [
                    d for user in consumers.get(value, ()) for d in _demands(user, value, cpu)
                ]
                homes[value] = new_view(value.dtype, value.shape, demands)
        for operand, place in places_within(node, homes[node.outputs[0]]) if node.outputs else ():
            if place and len(consumers[operand]) == 1:
                homes.setdefault(operand, place)
    return homes


def passes_through(node: Node, value: Value) -> bool:
    """Whether the node's result is the value's elements in their order, bar some overwritten."""
    keeps_order = node.op in ("reshape", "dynamic_update_slice", "scatter")
    return keeps_order and node.inputs[0] is value and node.inputs.count(value) == 1


def places_within(node: Node, result: View) -> Iterator[tuple[Value, View | None]]:
    """Where in its result a node puts its operands."""
    if node.inputs and passes_through(node, node.inputs[0]):
        yield node.inputs[0], result.reshaped(node.inputs[0].shape)
    elif node.op == "transpose" and is_float(result.dtype):
        # Only whole rows may move, so that the producer still stores vectors.
        perms, axes = node.attrs["perms"], range(len(result.shape))
        if perms[-1:] == (len(perms) - 1,):
            yield node.inputs[0], result.transposed(tuple(map(perms.index, axes)))
    elif node.op == "pad":
        start = [before for before, _ in node.attrs["padding"]]
        yield node.inputs[0], result.sliced(start, node.inputs[0].shape)
    elif node.op == "concat":
        start, axis = [0] * len(result.shape), node.attrs["axis"]
        for part in node.inputs:
            yield part, result.sliced(start, part.shape)
            start[axis] += part.shape[axis]


def new_view(dtype: DType, shape: Shape, demands: Sequence[Demand] = ()) -> View:
    """Arena memory that meets as many of the demands as agree with the first."""
    encoding = next((wish.encoding for wish in demands if wish.encoding), Encoding(dtype))
    border = Border()
    for wish in demands:
        if wish.encoding in (None, encoding):
            border = border.merged(wish.border) or border
    return Buffer(Space.ARENA, encoding, shape, border).interior(dtype)


def meets(view: View, wish: Demand) -> bool:
    buffer = view.buffer
    return (
        wish.encoding in (None, view.encoding)
        and (view.shape[-1] == 1 or view.strides[-1] == 1)
        and (not wish.border or view == buffer.interior(view.dtype))
        and buffer.border.covers(wish.border)
        and (not wish.reads_past_end or buffer.space is Space.ARENA)
    )


def with_border(view: View, border: Border) -> View:
    """A view that meets a demand, grown to take in the border that was demanded."""
    if not border:
        return view
    top, _, left, _ = (a - b for a, b in zip(view.buffer.border.sizes, border.sizes, strict=True))
    return view.buffer.whole(view.dtype).sliced((0, top, left, 0), border.around(view.shape))


def _demands(node: Node, value: Value, cpu: Processor) -> Iterator[Demand]:
    anchor = anchor_of(node.attrs["body"]) if node.op == "composite" else None
    if anchor and OPS[anchor.op].kind is not Kind.REDUCTION:
        parameter = node.attrs["body"].inputs[node.inputs.index(value)]
        if parameter is anchor.inputs[0]:
            yield demand(cpu, anchor)
