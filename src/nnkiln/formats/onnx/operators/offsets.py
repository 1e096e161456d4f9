"""Finds how far apart two integers are, where neither is known before the model runs.

The ends of `x[i : i + 4]` differ by a constant, so the slice has a static shape.
"""

from __future__ import annotations

from collections import Counter
from typing import TypeAlias

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Value

# A tensor, and a position among its elements.
Element: TypeAlias = tuple[Value, int]

_MOST_STEPS = 256  # A value that is used twice is walked twice.


def distance(builder: Builder, start: Element, end: Element) -> int | None:
    """end - start, if that is the same in every run."""
    total, unknown = 0, Counter[Element]()
    pending = [(end, 1), (start, -1)]
    for _ in range(_MOST_STEPS):
        if not pending:
            return None if any(unknown.values()) else total
        (value, position), factor = pending.pop()
        if value.data is not None:
            total += factor * int(value.data.flat[position])
        elif terms := _terms(builder, value, position):
            pending += [(element, factor * weight) for element, weight in terms]
        else:
            unknown[value, position] += factor
    return None


def _terms(builder: Builder, value: Value, position: int) -> list[tuple[Element, int]]:
    """An element as a weighted sum of earlier ones, or nothing if it is not one."""
    node = builder.producer(value)
    if node is None:
        return []
    # With at most one axis, a broadcast operand has one element or all of them.
    operands = [(x, position if x.type.size > 1 else 0) for x in node.inputs]
    if node.op == "reshape":
        return [(operands[0], 1)]
    if len(value.shape) > 1:
        return []
    match node.op, node.inputs:
        case "cast", [x] if x.dtype.kind == "i" and x.dtype.itemsize <= value.dtype.itemsize:
            return [(operands[0], 1)]
        case "add" | "sub", _:
            return [(operands[0], 1), (operands[1], 1 if node.op == "add" else -1)]
        case "mul", _ if not node.attrs["shift"]:
            for (factor, place), other in (operands, operands[::-1]):
                if factor.data is not None:
                    return [(other, int(factor.data.flat[place]))]
        case "slice", [x] if value.shape:
            return [((x, node.attrs["start"][0] + position), 1)]
        case "concat", parts:
            for part in parts:
                if position < part.type.size:
                    return [((part, position), 1)]
                position -= part.type.size
    return []
