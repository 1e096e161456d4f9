"""Walks a legal graph, and writes the steps of its nodes and of its control flow."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import FLOAT32, is_float
from nnkiln.targets.stackvm.compiler import loops, tensors
from nnkiln.targets.stackvm.compiler.abilities import BlockedError
from nnkiln.targets.stackvm.compiler.layouts import Tensor
from nnkiln.targets.stackvm.compiler.steps import Step, Writer


def select(w: Writer, graph: Graph, inputs: Sequence[Tensor], blockers: list[str]) -> list[Tensor]:
    """Returns the outputs. A node that cannot be written adds to `blockers`."""
    w.tensors.update(zip(graph.inputs, inputs, strict=True))
    readers = graph.consumers()
    open_clamps: dict[Value, Step] = {}
    for node in graph.nodes:
        w.layer = str(node.origin or "")
        if node.op == "clamp" and (step := open_clamps.get(node.inputs[0])):
            step.operands |= tensors.clamp_fields(node)
            w.tensors[node.output] = w.tensors[node.inputs[0]]
            continue
        written = len(w.items)
        try:
            _select_node(w, node, blockers)
        except BlockedError as error:
            types = ", ".join(dict.fromkeys(x.dtype.name for x in node.inputs))
            blockers.append(f"{node.place}: {node.op} of {types}: {error}")
            for y in node.outputs:
                w.result(y)
            continue
        last = w.items[-1] if len(w.items) > written else None
        if node.op in tensors.COMPUTING and isinstance(last, Step):
            is_private = node.output not in graph.outputs and len(readers.get(node.output, ())) == 1
            if is_private and last.operands.items() >= tensors.NO_CLAMP.items():
                open_clamps[node.output] = last
    return [*map(w.any_order, graph.outputs)]


def _select_node(w: Writer, node: Node, blockers: list[str]) -> None:
    if node.op in _CONTROL:
        _CONTROL[node.op](w, node, blockers)
    elif node.op in tensors.MOVING:
        tensors.MOVING[node.op](w, node)
    elif loops.is_loop(node):
        loops.loop(w, node)
    elif node.op not in tensors.COMPUTING:
        raise BlockedError("the machine has no instructions for it")
    elif all(x.dtype == FLOAT32 for x in node.inputs):
        tensors.COMPUTING[node.op](w, node)
    elif is_float(node.inputs[0].dtype):
        raise BlockedError("the machine computes in float32")
    else:
        raise BlockedError("the machine computes in float32, which cannot hold these integers")


def _check(w: Writer, node: Node, _: list[str]) -> None:
    """nncase lacks `throw`, so this reads at the condition's address times its value: 0 fails."""
    condition = w.any_order(node.inputs[0])
    w.scalar("ldind_u1", condition, condition)
    w.scalar("mul")
    w.layer = f"{w.layer}: {node.attrs['message']}".removeprefix(": ")
    w.scalar("ldind_u1")
    w.scalar("pop")


def _assign(w: Writer, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """All at once: a source that is also a target is first copied aside."""
    overwritten = {y.buffer for y in targets}
    moves = []
    for x, y in zip(sources, targets, strict=True):
        if x == y:
            continue
        if x.buffer in overwritten:
            x, original = w.new(x.dtype, x.shape), x
            w.move(original, x)
        moves.append((x, y))
    for x, y in moves:
        w.move(x, y)


def _if(w: Writer, node: Node, blockers: list[str]) -> None:
    condition, *operands = map(w.any_order, node.inputs)
    results, otherwise, end = [*map(w.result, node.outputs)], w.label(), w.label()
    w.scalar("ldind_u1", condition)
    w.scalar("br_false", target=otherwise.name)
    _assign(w, select(w, node.attrs["then"], operands, blockers), results)
    w.scalar("br", target=end.name)
    w.mark(otherwise)
    _assign(w, select(w, node.attrs["otherwise"], operands, blockers), results)
    w.mark(end)


def _while(w: Writer, node: Node, blockers: list[str]) -> None:
    operands, carried = [*map(w.any_order, node.inputs)], [*map(w.result, node.outputs)]
    _assign(w, operands[: len(carried)], carried)
    operands[: len(carried)] = carried
    start, end = w.label(), w.label()
    w.mark(start)
    w.scalar("ldind_u1", *select(w, node.attrs["condition"], operands, blockers))
    w.scalar("br_false", target=end.name)
    _assign(w, select(w, node.attrs["body"], operands, blockers), carried)
    w.scalar("br", target=start.name)
    w.mark(end)


_CONTROL = {"check": _check, "if": _if, "while": _while}
