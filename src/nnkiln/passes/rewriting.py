"""Rebuilds a graph node by node, letting rules replace nodes on the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value

# A rule returns what replaces the node's results, or None to keep the node. The node's operands
# are already rewritten, and the builder knows their producers.
Rule: TypeAlias = Callable[[Builder, Node], Value | tuple[Value, ...] | None]


class Rules:
    """Rules by op, tried in the order in which they were registered."""

    def __init__(self) -> None:
        self._by_op: dict[str, list[Rule]] = {}

    def on(self, *ops: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for op in ops:
                self._by_op.setdefault(op, []).append(rule)
            return rule

        return register

    def __call__(self, builder: Builder, node: Node) -> Value | tuple[Value, ...] | None:
        for rule in self._by_op.get(node.op, ()):
            if (result := rule(builder, node)) is not None:
                return result
        return None

    @classmethod
    def joined(cls, *families: Rules) -> Rules:
        """The rules that the families have now, with those of each before those of the next."""
        rules = cls()
        for family in families:
            for op, of_op in family._by_op.items():
                rules._by_op.setdefault(op, []).extend(of_op)
        return rules


def rewrite(graph: Graph, rule: Rule, *, repeat: bool = True) -> Graph:
    """Subgraphs are rewritten too. With `repeat`, so is what a rule makes: it must be simpler."""
    builder = _Rewriter(rule, repeat)
    current = {value: builder.input(value.dtype, value.shape, value.name) for value in graph.inputs}
    for node in graph.nodes:
        if subgraphs := node.subgraphs():
            inner = {name: rewrite(sub, rule, repeat=repeat) for name, sub in subgraphs.items()}
            node = replace(node, attrs={**node.attrs, **inner})
        builder.origin = node.origin
        results = builder.add(node.reading(_mapped(node.inputs, current)))
        if results is not node.outputs:
            assert [y.type for y in results] == [y.type for y in node.outputs], node
            current.update(zip(node.outputs, results, strict=True))
    return builder.graph(*_mapped(graph.outputs, current), name=graph.name)


def _mapped(values: Sequence[Value], current: Mapping[Value, Value]) -> tuple[Value, ...]:
    return tuple(map(current.get, values, values))


class _Rewriter(Builder):
    def __init__(self, rule: Rule, repeat: bool) -> None:
        super().__init__()
        self._rule, self._repeat, self._applies = rule, repeat, True

    def add(self, node: Node) -> tuple[Value, ...]:
        if not self._applies:
            return super().add(node)
        self._applies = self._repeat
        results = self._rule(self, node)
        self._applies = True
        if results is None:
            return super().add(node)
        return (results,) if isinstance(results, Value) else results
