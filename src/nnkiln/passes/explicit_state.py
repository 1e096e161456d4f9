"""Turns variables into inputs and outputs, for targets that keep nothing between calls."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.types import Array


def make_state_explicit(graph: Graph) -> tuple[Graph, dict[str, Array]]:
    """Also returns the first values of the variables, in the order in which they are appended."""
    b = Builder()
    current = {x: b.input(x.dtype, x.shape, x.name) for x in graph.inputs}
    initials: dict[str, Array] = {}
    before: dict[str, Value] = {}
    after: dict[str, Value] = {}
    for node in graph.nodes:
        inputs = tuple(current.get(x, x) for x in node.inputs)
        if node.op not in ("variable", "assign"):
            current.update(zip(node.outputs, b.add(replace(node, inputs=inputs)), strict=True))
            continue
        (x,), name = inputs, node.attrs["name"]
        if name not in before:
            before[name] = b.input(x.dtype, x.shape, name)
        if node.op == "variable":
            assert x.data is not None
            initials[name], current[node.output] = x.data, before[name]
        else:
            after[name] = x
    initials = {name: initials.get(name, np.zeros(x.shape, x.dtype)) for name, x in before.items()}
    outputs = [current.get(y, y) for y in graph.outputs]
    return b.graph(*outputs, *(before | after).values(), name=graph.name), initials
