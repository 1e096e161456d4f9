"""The compiler's two tables, and what a step works with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.copies import copy
from nnkiln.targets.ascend.compiler.plan import Plan
from nnkiln.targets.ascend.tiles import Tile

# A step adds a node's stages to the plan, and gives each result a place with `result` or `define`.
# For what it cannot do, it raises UnsupportedError.
Step: TypeAlias = Callable[["Context", Node], None]

# Rewrites into the forms that have a step.
RULES = Rules()
STEPS: dict[str, Step] = {}


def step(*ops: str) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS.update(dict.fromkeys(ops, function))
        return function

    return register


class Context:
    """Every value is a strided view of GM."""

    def __init__(self, graph: Graph, chip: Chip) -> None:
        self.graph, self.chip, self.plan = graph, chip, Plan(chip)
        self.consumers = graph.consumers()
        self.comment = ""  # the source layer of the node at hand
        self.destinations: dict[Value, Tile] = {}  # dense places that values are wanted in
        self._views: dict[Value, Tile] = {}

    def view(self, value: Value) -> Tile:
        if value not in self._views:
            assert value.data is not None, value
            self._views[value] = self.plan.constant(value.data)
        return self._views[value]

    def define(self, value: Value, view: Tile) -> None:
        assert (view.dtype, view.shape) == (value.dtype, value.shape), (value, view)
        self._views[value] = view

    def result(self, value: Value) -> Tile:
        """A dense place for the value, which the step must fill."""
        self.define(
            value, self.destinations.get(value) or self.plan.tensor(value.dtype, value.shape)
        )
        return self._views[value]

    def copy(self, source: Tile, target: Tile) -> None:
        copy(self.plan, source, target, self.comment)

    def dense(self, view: Tile) -> Tile:
        """In row-major order without gaps. It is copied only if it must be."""
        flat = views.reshaped(view, (view.size,))
        if flat and (view.size <= 1 or flat.strides == (1,)):
            return Tile("GM", view.address, view.dtype, view.shape, buffer=view.buffer)
        target = self.plan.tensor(view.dtype, view.shape)
        self.copy(view, target)
        return target

    def reshaped(self, view: Tile, shape: Sequence[int]) -> Tile:
        """It is copied only if it must be."""
        result = views.reshaped(view, shape) or views.reshaped(self.dense(view), shape)
        assert result
        return result
