"""Computes the int16 curves that were lowered to tables of 128 KB, which suit only a desktop."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import INT16, INT32, TensorType, limits
from nnkiln.layers.common.int16_arithmetic import ARITHMETIC
from nnkiln.passes.rewriting import rewrite

_LOW, _HIGH = limits(INT16)
_TABLE = TensorType(INT16, (1, _HIGH - _LOW + 1, 1))
# As `int16_activations.table_of` names a table: the curve, and its parameters.
_NAME = re.compile(r"(\w+)((?: [0-9]{1,6}){0,2})")


def with_curves_computed(graph: Graph) -> Graph:
    is_used = any(node.op == "gather" and node.inputs[0].type == _TABLE for node in graph.walk())
    return rewrite(graph, _compute, repeat=False) if is_used else graph


def _compute(b: Builder, node: Node) -> Value | None:
    curve = _curve_of(node.inputs[0]) if node.op == "gather" else None
    if curve is None:
        return None
    argument = b.op("add", b.cast(node.inputs[1], INT32), _LOW)
    return b.reshape(b.cast(curve(b, argument), INT16), node.output.shape)


def _curve_of(table: Value) -> Callable[[Builder, Value], Value] | None:
    """The name may come from a file, so it is only a hint: every entry is compared."""
    named = _NAME.fullmatch(table.name)
    if table.type != _TABLE or table.data is None or not named or named[1] not in ARITHMETIC:
        return None

    def curve(b: Builder, argument: Value) -> Value:
        return ARITHMETIC[named[1]](b, argument, *map(int, named[2].split()))

    try:
        computed = curve(Builder(), constant(np.arange(_LOW, _HIGH + 1), INT32)).data
    except (TypeError, ValueError, OverflowError):  # parameters that the curve does not take
        return None
    return curve if computed is not None and (computed == table.data.reshape(-1)).all() else None
