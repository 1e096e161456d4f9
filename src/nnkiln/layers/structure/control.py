"""IF, WHILE and composites. They become core control flow if shapes allow, or else are inlined."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nnkiln import limits
from nnkiln.core import control
from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError
from nnkiln.ir.graph import ABSENT, Graph, Node, Value
from nnkiln.ir.types import BOOL, TensorType
from nnkiln.layers.scope import Handle, Lowered, NodeError, Scope, identity, structural
from nnkiln.layers.structure.in_place import with_updates_in_place
from nnkiln.layers.table import ValueNeeded


class _ShapesVary(Exception):  # noqa: N818 - it is no error
    """Two paths through a subgraph disagree on a shape, or on which variable a handle names."""


class BranchError(NodeError):
    """An error in a branch that may never be taken."""

    def __init__(self, failure: NodeError, is_then: bool) -> None:
        super().__init__(failure.error, failure.node)
        self.is_then = is_then


def subgraph(node: Node, role: str, inputs: int) -> Graph:
    graph = node.attrs.get(role)
    if not isinstance(graph, Graph):
        raise GraphError(f"its {role} subgraph is missing")
    if len(graph.inputs) != inputs:
        raise GraphError(f"its {role} subgraph takes {len(graph.inputs)} inputs, not {inputs}")
    if ABSENT in node.inputs:
        raise GraphError("an operand is missing")
    return graph


def _inline(scope: Scope, node: Node, graph: Graph, operands: Sequence[Value]) -> None:
    scope.splice(graph, operands, partial(identity, outputs=node.outputs, origin=node.origin))


def _condition(lowered: Sequence[Lowered]) -> Value:
    match lowered:
        case [Value() as value] if value.dtype == BOOL and value.type.size == 1:
            return value
    raise GraphError("the condition must be a single bool")


def _signature(values: Sequence[Lowered]) -> list[TensorType | Lowered]:
    return [x.type if isinstance(x, Value) else x for x in values]


def _tensors(values: Sequence[Lowered]) -> list[Value]:
    return [x for x in values if isinstance(x, Value)]


@structural("identity")
def pass_on(scope: Scope, node: Node) -> list[Lowered]:
    return [
        scope.passed(x) if isinstance(scope.lookup(x), Handle) else scope.lookup(x)
        for x in node.inputs
    ]


@structural("STABLEHLO_COMPOSITE")
def composite(scope: Scope, node: Node) -> None:
    _inline(scope, node, subgraph(node, "decomposition", len(node.inputs)), node.inputs)


@structural("IF")
def if_(scope: Scope, node: Node) -> list[Lowered] | None:
    then, otherwise = (subgraph(node, role, len(node.inputs) - 1) for role in ("then", "else"))
    condition = _condition([scope.tensor(node.inputs[0])])
    if condition.data is not None:
        _inline(scope, node, then if condition.data.item() else otherwise, node.inputs[1:])
        return None
    operands, seen = [scope.passed(x) for x in node.inputs[1:]], []

    def lower_branch(graph: Graph, b: Builder) -> list[Value]:
        inner = scope.call(b, graph, operands)
        seen.append([*inner.finish(graph.outputs), *inner.variables.values()])
        if _signature(seen[0]) != _signature(seen[-1]):
            raise _ShapesVary
        return _tensors(seen[-1])

    try:
        branches = partial(lower_branch, then), partial(lower_branch, otherwise)
        tensors = iter(control.branch(scope.builder, condition, *branches))
    except (_ShapesVary, ValueNeeded):
        raise ValueNeeded(condition, "condition") from None
    except NodeError as failure:
        raise BranchError(failure, is_then=not seen) from None
    results = [next(tensors) if isinstance(x, Value) else x for x in seen[0][: len(then.outputs)]]
    scope.variables.update(zip(scope.variables, tensors, strict=True))
    return results


@structural("WHILE")
def while_(scope: Scope, node: Node) -> list[Lowered] | None:
    test, body = (subgraph(node, role, len(node.inputs)) for role in ("cond", "body"))
    if len(body.outputs) != len(body.inputs):
        raise GraphError(
            f"its body takes {len(body.inputs)} tensors, but gives {len(body.outputs)}"
        )
    if not node.attrs.get("turn"):
        # An operand whose size depends on data is a reason to stop here, but not to unroll.
        operands = [scope.passed(x) for x in node.inputs]
        try:
            return _loop(scope, operands, test, with_updates_in_place(body))
        except (_ShapesVary, ValueNeeded):
            pass
    turn = replace(node, op="while_turn", attrs={"turn": 0, **node.attrs})
    scope.splice(test, node.inputs, lambda outputs: replace(turn, inputs=(*node.inputs, *outputs)))
    return None


@structural("while_turn")
def while_turn(scope: Scope, node: Node) -> Sequence[Lowered] | None:
    """One turn of a loop whose shapes change. Its condition comes after the loop's operands."""
    body, turn = node.attrs["body"], node.attrs["turn"] + 1
    operands, tested = node.inputs[: len(body.inputs)], node.inputs[len(body.inputs) :]
    condition = _condition([scope.tensor(x) for x in tested])
    if condition.data is None:
        raise ValueNeeded(condition, "condition")
    if not condition.data.item():
        return pass_on(scope, replace(node, inputs=operands))
    limits.check("turns", turn, "the turns of a loop whose shapes change")
    limits.check_time()
    again = replace(node, op="WHILE", attrs={**node.attrs, "turn": turn})
    scope.splice(body, operands, lambda outputs: replace(again, inputs=outputs))
    return None


def _loop(scope: Scope, first: Sequence[Lowered], test: Graph, body: Graph) -> list[Lowered]:
    """Operands that the body hands on untouched are not carried, so that weights stay constant."""
    changing = [
        i
        for i, x in enumerate(first)
        if isinstance(x, Value) and body.inputs[i] is not body.outputs[i]
    ]

    def unpack(carried: Sequence[Value]) -> tuple[list[Lowered], dict[str, Value]]:
        now = dict(zip(changing, carried, strict=False))
        variables = dict(zip(scope.variables, carried[len(changing) :], strict=True))
        return [now.get(i, x) for i, x in enumerate(first)], variables

    def enter(b: Builder, graph: Graph, carried: Sequence[Value]) -> Scope:
        operands, variables = unpack(carried)
        inner = scope.call(b, graph, operands)
        inner.variables = variables
        return inner

    def condition(b: Builder, *carried: Value) -> Value:
        inner = enter(b, test, carried)
        result = _condition(inner.finish(test.outputs))
        if inner.variables != unpack(carried)[1]:
            raise _ShapesVary  # a core condition cannot assign
        return result

    def step(b: Builder, *carried: Value) -> list[Value]:
        inner = enter(b, body, carried)
        results = inner.finish(body.outputs)
        before, after = [*first, *scope.variables.values()], [*results, *inner.variables.values()]
        if _signature(before) != _signature(after):
            raise _ShapesVary
        return [*_tensors([results[i] for i in changing]), *inner.variables.values()]

    carried = [*_tensors([first[i] for i in changing]), *scope.variables.values()]
    results, variables = unpack(control.while_loop(scope.builder, carried, condition, step))
    scope.variables.update(variables)
    return results
