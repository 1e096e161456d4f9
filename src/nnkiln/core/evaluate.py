"""Runs core graphs with NumPy. A result may be an operand, or a view of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nnkiln.core import semantics
from nnkiln.core.semantics.numbers import Meaning, narrow
from nnkiln.errors import ExecutionError, InputError
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import Array, TensorType
from nnkiln.limits import check_time

Variables: TypeAlias = dict[str, Array]


def _while(out: TensorType, *operands: Array, condition: Graph, body: Graph) -> tuple[Array, ...]:
    carried, fixed = operands[: len(body.outputs)], operands[len(body.outputs) :]
    goes_on, turn = Evaluator(condition), Evaluator(body)
    while goes_on((*carried, *fixed))[0].item():
        check_time()
        carried = turn((*carried, *fixed))
    return carried


def _if(out: TensorType, condition: Array, *operands: Array, then: Graph, otherwise: Graph) -> Any:
    return evaluate(then if condition.item() else otherwise, operands)


def _check(out: None, condition: Array, message: str) -> tuple[()]:
    if not condition.all():
        raise ExecutionError(message)
    return ()


# Ops that hold graphs get their meaning here, beside the evaluator that they call. Those of state
# have the meaning of a first call; `evaluate` does the remembering.
MEANINGS: dict[str, Meaning] = {
    "composite": lambda out, *operands, name, body: evaluate(body, operands),
    "if": _if,
    "while": _while,
    "check": _check,
    "variable": lambda out, initial, name: initial,
    "assign": lambda out, x, name: (),
}
MEANINGS |= semantics.MEANINGS


def evaluate_node(node: Node, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """`arrays` has one for each operand, constants included. The node must obey its type rule."""
    with np.errstate(all="ignore"):
        return _results(node, [*map(np.asarray, arrays)])


def _results(node: Node, arrays: Sequence[Array]) -> tuple[Array, ...]:
    out = node.outputs[0].type if node.outputs else None
    try:
        found = MEANINGS[node.op](out, *arrays, **node.attrs)
        if out is not None and not isinstance(found, tuple):
            return (_as_declared(found, out),)
        pairs = zip(found, node.outputs, strict=True)
        return tuple(_as_declared(result, value.type) for result, value in pairs)
    except (ExecutionError, MemoryError) as error:
        reason = str(error) or "out of memory"
        if node.op in ("if", "while"):
            raise ExecutionError(reason) from None
        # The nodes inside a composite share its origin.
        place = f"{node.place}: "
        raise ExecutionError(place + reason.removeprefix(place)) from None


def _as_declared(found: Any, declared: TensorType) -> Array:
    result = np.asarray(found)
    assert result.shape == declared.shape, f"computed {result.shape} for {declared}"
    return result if result.dtype == declared.dtype else narrow(result, declared.dtype)


def evaluate(
    graph: Graph, arrays: Sequence[Array], state: Variables | None = None
) -> tuple[Array, ...]:
    """`state` holds the variables by name. Its arrays are updated in place if all goes well."""
    return Evaluator(graph)(arrays, state)


class Evaluator:
    """`evaluate`, for a graph that runs many times. Threads may share it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        last_use = {value: node for node in graph.nodes for value in (*node.outputs, *node.inputs)}
        for value in graph.outputs:
            last_use.pop(value, None)
        self._freed_after: dict[Node, list[Value]] = {node: [] for node in graph.nodes}
        for value, node in last_use.items():
            self._freed_after[node].append(value)

    def __call__(
        self, arrays: Sequence[Array], state: Variables | None = None
    ) -> tuple[Array, ...]:
        live = _bind(self._graph.inputs, arrays)
        state, assigned = {} if state is None else state, {}
        with np.errstate(all="ignore"):
            for node, freed in self._freed_after.items():
                operands = [live[x] if x.data is None else x.data for x in node.inputs]
                if node.op == "variable":
                    operands = [state.setdefault(node.attrs["name"], operands[0].copy()).copy()]
                elif node.op == "assign":
                    assigned[node.attrs["name"]] = operands[0]
                live.update(zip(node.outputs, _results(node, operands), strict=True))
                for value in freed:
                    live.pop(value, None)
        for name, array in assigned.items():
            state.setdefault(name, array.copy())[...] = array
        return tuple(live[y] if y.data is None else y.data for y in self._graph.outputs)


def _bind(inputs: Sequence[Value], arrays: Sequence[Array]) -> dict[Value, Array]:
    if len(arrays) != len(inputs):
        raise InputError(f"the graph takes {len(inputs)} inputs, not {len(arrays)}")
    bound = dict(zip(inputs, map(np.asarray, arrays), strict=True))
    for index, (value, array) in enumerate(bound.items()):
        if (array.dtype, array.shape) != (value.dtype, value.shape):
            given = TensorType(array.dtype, array.shape)
            raise InputError(f"input {index} must be {value.type}, not {given}")
    return bound
