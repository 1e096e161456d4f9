"""The type rules of the core ops that TOSA's 66 lack."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.core.checks import (
    BOOLS,
    INTEGERS,
    MOST_COUNT,
    NUMBERS,
    Rule,
    check_axis,
    check_dtype_attribute,
    check_elements,
    check_instance,
    check_int,
    check_ints,
    check_same_dtype,
    listed,
)
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import BOOL, INT32, DType, Shape, TensorType


def _plain(tensor: TensorType) -> TensorType:
    return TensorType(tensor.dtype, tensor.shape)


def _bitcast(x: TensorType, dtype: DType) -> TensorType:
    check_elements("the input", x.dtype, NUMBERS)
    check_dtype_attribute(dtype, NUMBERS)
    if dtype.itemsize != x.dtype.itemsize:
        raise GraphError(f"{x.dtype} and {dtype} differ in width")
    return TensorType(dtype, x.shape)


def _cumsum(x: TensorType, axis: int) -> TensorType:
    check_elements("the input", x.dtype, NUMBERS)
    check_axis(axis, x)
    return _plain(x)


def _argsort(x: TensorType, count: int) -> TensorType:
    check_elements("the input", x.dtype, NUMBERS)
    check_axis(0, x)
    check_int("the length of the last axis", x.shape[-1], 0, MOST_COUNT)
    check_int("count", count, 0, x.shape[-1])
    return TensorType(INT32, (*x.shape[:-1], count))


def _dynamic_slice(x: TensorType, start: TensorType, size: Shape) -> TensorType:
    check_elements("the start", start.dtype, INTEGERS)
    check_ints("size", size, len(x.shape), 0)
    if start.shape != (len(x.shape),):
        raise GraphError(f"the start must have an entry for each axis of {x}, but is {start}")
    if any(part > whole for part, whole in zip(size, x.shape, strict=True)):
        raise GraphError(f"the size {size} exceeds {x}")
    return TensorType(x.dtype, size)


def _dynamic_update_slice(x: TensorType, update: TensorType, start: TensorType) -> TensorType:
    check_same_dtype(x, update)
    _dynamic_slice(x, start, update.shape)
    return _plain(x)


def _check(condition: TensorType, message: str) -> tuple[()]:
    check_elements("the condition", condition.dtype, BOOLS)
    check_instance("message", message, str)
    return ()


def _variable(initial: TensorType, name: str) -> TensorType:
    check_instance("name", name, str)
    return _plain(initial)


def _assign(x: TensorType, name: str) -> tuple[()]:
    check_instance("name", name, str)
    return ()


def _applied(role: str, graph: Graph, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
    check_instance(role, graph, Graph)
    if [*map(_plain, operands)] != [_plain(x.type) for x in graph.inputs]:
        taken = listed(*(x.type for x in graph.inputs))
        raise GraphError(f"the {role} takes {taken}, but is given {listed(*operands)}")
    if any(node.op in ("variable", "assign") for node in graph.nodes):
        raise GraphError(f"the {role} uses a variable, which only the outermost graph may")
    return tuple(_plain(y.type) for y in graph.outputs)


def _check_condition(*given: TensorType) -> None:
    if [(x.dtype, x.size) for x in given] != [(BOOL, 1)]:
        raise GraphError(f"the condition must be a single bool, not {listed(*given)}")


def _composite(*operands: TensorType, name: str, body: Graph) -> tuple[TensorType, ...]:
    check_instance("name", name, str)
    return _applied("body", body, operands)


def _if(*operands: TensorType, then: Graph, otherwise: Graph) -> tuple[TensorType, ...]:
    _check_condition(*operands[:1])
    first, second = (_applied("branch", graph, operands[1:]) for graph in (then, otherwise))
    if first != second:
        raise GraphError(f"one branch gives {listed(*first)}, the other {listed(*second)}")
    return first


def _while(*operands: TensorType, condition: Graph, body: Graph) -> tuple[TensorType, ...]:
    _check_condition(*_applied("condition", condition, operands))
    results = _applied("body", body, operands)
    if results != tuple(map(_plain, operands[: len(results)])):
        raise GraphError(f"the body gives {listed(*results)}, but takes {listed(*operands)}")
    return results


RULES: dict[str, Rule] = {
    "argsort": _argsort,
    "assign": _assign,
    "bitcast": _bitcast,
    "check": _check,
    "composite": _composite,
    "cumsum": _cumsum,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "if": _if,
    "variable": _variable,
    "while": _while,
}
