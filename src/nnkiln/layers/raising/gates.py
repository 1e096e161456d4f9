"""Finds GELU and hard swish where a model spells them out as x times a gate of x."""

from __future__ import annotations

import math

from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import FLOAT32
from nnkiln.layers.raising.raiser import Raiser

# Constants are stored as float32, after a division or a root.
_TOLERANCE = 3e-7


def gated_activation(r: Raiser, node: Node) -> Value | None:
    """Constant factors may stand anywhere in the product."""
    if node.output.dtype != FLOAT32:
        return None
    core, outer = _unscaled(r, node.output)
    if not (product := _made_by(r, core, "mul")):
        return None
    first, second = (_unscaled(r, x) for x in product.inputs)
    for (base, factor), (gate, gate_factor) in ((first, second), (second, first)):
        for op, argument, slope, height in _readings(r, gate):
            root, steepness = _unscaled(r, argument)
            if root is base and base.shape == node.output.shape and steepness:
                # With u = stretch * base, the product is a multiple of op(u).
                stretch = steepness / slope
                y = r.map(op, _times(r, r.plain(base), stretch))
                return _times(r, y, outer * factor * gate_factor * height / stretch)
    return None


def _readings(r: Raiser, gate: Value) -> list[tuple[str, Value, float, float]]:
    """Each op, v, slope and height for which u * gate is height * op(u), where v = slope * u."""
    if (before := _offset_by(r, gate, 1)) and (erf := _made_by(r, before, "erf")):
        return [("GELU", erf.inputs[0], math.sqrt(0.5), 2)]
    if (clamp := _made_by(r, gate, "clamp")) and clamp.attrs["low"] == 0:
        high = clamp.attrs["high"]
        if 0 < high < math.inf and (before := _offset_by(r, clamp.inputs[0], high / 2)):
            return [("HARD_SWISH", before, high / 6, high)]
    return []


def _times(r: Raiser, x: Value, factor: float) -> Value:
    return x if math.isclose(factor, 1, rel_tol=_TOLERANCE) else r.map("MUL", x, factor)


def _made_by(r: Raiser, value: Value, *ops: str) -> Node | None:
    node = r.core_producers.get(value)
    return node if node and node.op in ops else None


def _with_number(node: Node | None) -> tuple[Value, float] | None:
    """The tensor and the finite number that a binary op combines. A number is never divided."""
    if node is None:
        return None
    orders = [node.inputs] if node.op == "divide" else [node.inputs, node.inputs[::-1]]
    for x, other in orders:
        is_number = other.data is not None and other.type.size == 1
        if is_number and other.data is not None and x.shape == node.output.shape:
            number = float(other.data.item())
            return (x, number) if number and math.isfinite(number) else None
    return None


def _offset_by(r: Raiser, value: Value, offset: float) -> Value | None:
    found = _with_number(_made_by(r, value, "add"))
    return found[0] if found and found[1] == offset else None


def _unscaled(r: Raiser, value: Value) -> tuple[Value, float]:
    """The value as a tensor times a number. At most two factors are taken out."""
    factor = 1.0
    for _ in range(2):
        node = _made_by(r, value, "mul", "divide")
        if node and (found := _with_number(node)):
            value, number = found
            factor *= number if node.op == "mul" else 1 / number
    return value, factor
