"""Loops that work on a flat tensor one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Value, constant
from nnkiln.ir.types import INT32


def graph_of(operands: Sequence[Value], function: Callable[..., Sequence[Value]]) -> Graph:
    """`function` takes a builder, and values of the operands' types."""
    b = Builder()
    return b.graph(*function(b, *(b.input(x.dtype, x.shape) for x in operands)))


def repeated(
    b: Builder, count: int, turn: Callable[..., Sequence[Value]], *operands: Value
) -> tuple[Value, ...]:
    """`turn` takes a builder, the turn's number and the operands, and renews the first of them."""

    def is_unfinished(b: Builder, number: Value, *_: Value) -> list[Value]:
        return [b.op("greater", count, number)]

    def body(b: Builder, number: Value, *values: Value) -> list[Value]:
        renewed = turn(b, number, *values)
        return [b.op("add", number, 1), *renewed]

    operands = (constant([0], INT32), *operands)
    graphs = {"condition": graph_of(operands, is_unfinished), "body": graph_of(operands, body)}
    return b.results("while", *operands, **graphs)[1:]


def row(b: Builder, x: Value, number: Value, length: int) -> Value:
    return b.op("dynamic_slice", x, _start(b, number, length), size=(length,))


def with_row(b: Builder, x: Value, number: Value, new: Value) -> Value:
    length = new.type.size
    return b.op("dynamic_update_slice", x, b.reshape(new, (length,)), _start(b, number, length))


def _start(b: Builder, number: Value, length: int) -> Value:
    return number if length == 1 else b.op("mul", number, length)
