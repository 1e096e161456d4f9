"""Builds loops, branches and composites from Python functions.

Those of loops and branches may use any value from around them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Value, captured_by, constant
from nnkiln.ir.types import INT32

# Takes a builder of its own, and then the values that are carried.
Body: TypeAlias = Callable[..., Sequence[Value]]


def while_loop(
    b: Builder, carried: Sequence[Value], condition: Callable[..., Value], step: Body
) -> tuple[Value, ...]:
    """The carried values once `condition` no longer holds. `step` must keep their types."""
    test = _traced(b, carried, lambda *arguments: [condition(*arguments)], "condition")
    captured, (test, body) = _closed(test, _traced(b, carried, step, "body"))
    return b.results("while", *carried, *captured, condition=test, body=body)


def for_loop(
    b: Builder, count: int | Value, carried: Sequence[Value], step: Body
) -> tuple[Value, ...]:
    """`step` takes an int32 index before the carried values, and runs for each below `count`."""
    if isinstance(count, int) and count <= 1:
        return tuple(step(b, constant(0, INT32), *carried) if count == 1 else carried)

    def counted_step(inner: Builder, index: Value, *values: Value) -> list[Value]:
        return [inner.op("add", index, 1), *step(inner, index, *values)]

    def unfinished(inner: Builder, index: Value, *_: Value) -> Value:
        return inner.op("greater", count, index)

    return while_loop(b, [constant(0, INT32), *carried], unfinished, counted_step)[1:]


def branch(b: Builder, condition: Value, then: Body, otherwise: Body) -> tuple[Value, ...]:
    """Both must give results of the same types."""
    if condition.data is not None:
        return tuple((then if condition.data.item() else otherwise)(b))
    captured, (first, second) = _closed(
        _traced(b, (), then, "then"), _traced(b, (), otherwise, "else")
    )
    return b.results("if", condition, *captured, then=first, otherwise=second)


def composite(b: Builder, name: str, meaning: Callable[..., Value], *operands: Value) -> Value:
    """A named pattern. Unlike the others, `meaning` may use only its operands and constants."""
    body = _traced(b, operands, lambda *arguments: [meaning(*arguments)], name)
    return b.op("composite", *operands, name=name, body=body)


def _traced(outer: Builder, arguments: Sequence[Value], body: Body, name: str) -> Graph:
    inner = Builder(outer.origin)
    return inner.graph(*body(inner, *(inner.input(x.dtype, x.shape) for x in arguments)), name=name)


def _closed(*graphs: Graph) -> tuple[list[Value], list[Graph]]:
    """What the graphs use without defining it, and the graphs with all of that as more inputs."""
    captured = captured_by(graphs)
    closed = []
    for graph in graphs:
        b, open_graph = Builder(), replace(graph, inputs=(*graph.inputs, *captured))
        inputs = [b.input(x.dtype, x.shape) for x in open_graph.inputs]
        closed.append(b.graph(*b.inline(open_graph, inputs), name=graph.name))
    return captured, closed
