"""A graph builder that rewrites each node until the machine has an instruction for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from nnkiln.core.builder import Builder, Operand
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import BOOL, FLOAT32, DType, TensorType, is_float, limits
from nnkiln.passes.ranges import Range, lies_within, own_range, result_range
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.stackvm.compiler.abilities import Abilities

# A float32 holds every integer in this range.
WHOLE: Range = (-(1 << 24), 1 << 24)

Results: TypeAlias = Value | tuple[Value, ...] | None
Rule: TypeAlias = Callable[[Any, Node], Results]


def on(rules: Rules, *ops: str) -> Callable[[Rule], Rule]:
    """Registers a rule whose builder is a `Legalizer`."""
    return rules.on(*ops)


class Legalizer(Builder):
    """An integer result may be held in float32 too. Pruning removes the form that nothing reads.

    What no rule rewrites is kept, and is refused when instructions are selected.
    """

    def __init__(self, abilities: Abilities, rules: Sequence[Rule], inexact: set[Value]) -> None:
        super().__init__()
        self.abilities = abilities
        # Values that depend on quantised arithmetic, which float32 only approximates.
        self.inexact = inexact
        self.held: dict[Value, Value] = {}
        self._rules = rules
        self._ranges: dict[Value, Range] = {}
        self._keeps = False

    def legalized(self, graph: Graph) -> Graph:
        inputs = [self.input(value.dtype, value.shape, value.name) for value in graph.inputs]
        return self.graph(*self.inline(graph, inputs), name=graph.name)

    def add(self, node: Node) -> tuple[Value, ...]:
        if self._keeps:
            return super().add(node)
        if (folded := Builder().add(node)) is not node.outputs:
            return folded
        self.origin = node.origin
        for name, graph in node.subgraphs().items():
            inner = Legalizer(self.abilities, self._rules, self.inexact)
            node = replace(node, attrs={**node.attrs, name: inner.legalized(graph)})
        found = next((r for rule in self._rules if (r := rule(self, node)) is not None), None)
        found = super().add(node) if found is None else found
        results = (found,) if isinstance(found, Value) else found
        if len(results) == 1 and not is_float(results[0].dtype):
            self.bound(results[0], result_range(node, [*map(self.range, node.inputs)]))
        if not self.inexact.isdisjoint(node.inputs):
            self.inexact.update(results)
        return results

    def keep(self, op: str, /, *operands: Operand, **attrs: Any) -> Value:
        """An op that stands for its instruction, with whatever that does at the edges."""
        self._keeps = True
        result = self.op(op, *operands, **attrs)
        self._keeps = False
        return result

    def machine_op(self, op: str, result: TensorType, *operands: Value, **attrs: Any) -> Value:
        """An op that only the selection of instructions knows."""
        node = Node(op, operands, (Value(result),), attrs, self.origin)
        self._nodes.append(node)
        return node.output

    def range(self, x: Value) -> Range:
        return self._ranges.get(x) or own_range(x)

    def bound(self, x: Value, known: Range) -> None:
        low, high = self.range(x)
        self._ranges[x] = max(low, known[0]), min(high, known[1])

    def is_whole(self, x: Value) -> bool:
        """Whether float32 holds it exactly."""
        return lies_within(self.range(x), WHOLE)

    def as_float(self, x: Value) -> Value:
        if x.dtype == FLOAT32:
            return x
        return self.held.get(x) or self.keep("cast", x, dtype=FLOAT32)

    def from_float(self, x: Value, dtype: DType, known: Range | None = None) -> Value:
        """The elements of x are whole, and within the type but for rounding."""
        safe = x
        if dtype != BOOL and not lies_within(known or limits(dtype), WHOLE):
            low, high = float_limits(dtype)
            safe = self.keep("clamp", x, low=low, high=high)
        result = self.keep("cast", safe, dtype=dtype, rounding="truncate")
        self.held[result] = x
        if known:
            self.bound(result, known)
        return result


def float_limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest float32 that an integer type holds."""
    least, most = limits(dtype)
    return least, most if most < WHOLE[1] else float(np.nextafter(np.float32(most), np.float32(0)))
