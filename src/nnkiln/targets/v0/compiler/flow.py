"""Walks a legalised graph. `if` and `while` become branches within the one function."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.targets.bytecode.encoding import Label
from nnkiln.targets.v0.compiler.code import Code, Slot, held_shape
from nnkiln.targets.v0.compiler.frame import Frame
from nnkiln.targets.v0.compiler.selection import SELECTORS


def emit_graph(
    code: Code, graph: Graph, operands: Sequence[Slot], writable: Sequence[Value] = ()
) -> Frame:
    frame, outer_comment = Frame(code, writable), code.comment
    frame.slots.update(zip(graph.inputs, operands, strict=True))
    for node in graph.nodes:
        code.comment = str(node.origin or outer_comment)
        if node.op in _BRANCHING:
            frame.slots.update(zip(node.outputs, _BRANCHING[node.op](frame, node), strict=True))
        elif result := SELECTORS[node.op](frame, node):
            frame.slots[node.output] = result
    code.comment = outer_comment
    return frame


def _if(frame: Frame, node: Node) -> Sequence[Slot]:
    code, (condition, *operands) = frame.code, map(frame.slot, node.inputs)
    then, otherwise, end = code.labels("then", "else", "end")
    results = [Slot(_joined_shape(y)) for y in node.outputs]
    with code.region():
        code.emit("cond_br", condition, then, (), otherwise, ())
        for label, graph in ((then, node.attrs["then"]), (otherwise, node.attrs["otherwise"])):
            with code.block(label):
                inner = emit_graph(code, graph, operands)
                _assign(code, [_passed(inner, y) for y in graph.outputs], results)
                if label == then:
                    code.emit("br", end, ())
        code.items.append(Label(end))
    return results


def _while(frame: Frame, node: Node) -> Sequence[Slot]:
    code, condition, body = frame.code, node.attrs["condition"], node.attrs["body"]
    test, turn, end = code.labels("while", "do", "end")
    writable = _updated_in_place(body)
    carried = [
        code.bound(_joined_shape(x), "clone" if inner in writable else "assign", _passed(frame, x))
        for x, inner, _ in zip(node.inputs, body.inputs, body.outputs, strict=False)
    ]
    operands = [*carried, *map(frame.slot, node.inputs[len(carried) :])]
    with code.region():
        with code.block(test):
            goes_on = emit_graph(code, condition, operands).slot(*condition.outputs)
            code.emit("cond_br", goes_on, turn, (), end, ())
        with code.block(turn):
            inner = emit_graph(code, body, operands, writable)
            _assign(code, [_passed(inner, y) for y in body.outputs], carried)
            code.emit("br", test, ())
        code.items.append(Label(end))
    return carried


_BRANCHING = {"if": _if, "while": _while}


def _joined_shape(x: Value) -> tuple[int, ...] | None:
    """What a value has where paths meet. A scalar cannot be given its shape, and needs none."""
    return held_shape(x.shape) or None


def _passed(frame: Frame, x: Value) -> Slot:
    return frame.shaped(x, held_shape(x.shape)) if x.shape else frame.slot(x)


def _assign(code: Code, sources: Sequence[Slot], targets: Sequence[Slot]) -> None:
    """As if all at once: a source that is also a target is set aside first."""
    moves = [(old, new) for old, new in zip(sources, targets, strict=True) if old is not new]
    spared = [code.bound(old.shape, "assign", old) if old in targets else old for old, _ in moves]
    for source, (_, target) in zip(spared, moves, strict=True):
        code.emit("assign", source, target)


def _updated_in_place(body: Graph) -> list[Value]:
    """The carried values that a turn copies from, then updates, and passes on only to itself."""
    readers, found = body.consumers(), []
    for x, y in zip(body.inputs, body.outputs, strict=False):
        if x not in readers or x in body.outputs or y in readers or body.outputs.count(y) > 1:
            continue
        *earlier, last = readers[x]
        is_update = last.op == "dynamic_update_slice" and last.output is y
        only_copied = all(node.op == "dynamic_slice" for node in earlier)
        if is_update and only_copied and x not in last.inputs[1:]:
            found.append(x)
    return found
