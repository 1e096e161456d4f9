"""Decides in which type each layer computes, and which tensors must be measured for that."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import FLOAT32, DType
from nnkiln.layers.elementwise.activations import FUSED_CLAMPS
from nnkiln.quantization.rules import RULES, UNFIT, activations, floats

Range: TypeAlias = tuple[float, float]

# Masks stand for infinity by numbers like -1e9. Beside them all else would round to 0.
_HUGE = 2.0**29
_UNBOUNDED = "its values are infinite or huge"
_MOST_PLACES = 8


@dataclass(frozen=True, slots=True)
class Plan:
    graph: Graph
    dtype: DType  # of the activations, where nothing else is asked for
    integer_io: bool
    kept: Mapping[Node, DType]
    unbounded: Collection[Value] = ()  # tensors that no scale can hold
    precisions: Mapping[Node, DType] = field(default_factory=dict)  # of nodes that touch floats
    reasons: Mapping[Node, str] = field(default_factory=dict)  # why one has not `dtype`

    @property
    def integer_nodes(self) -> list[Node]:
        return [node for node, dtype in self.precisions.items() if dtype != FLOAT32]

    @property
    def integer_interface(self) -> list[Value]:
        """The float inputs and outputs that become integers."""
        # A custom operator may give counts and classes as floats.
        custom = {y for node in self.graph.nodes if node.op == "CUSTOM" for y in node.outputs}
        return [
            x
            for x in floats((*self.graph.inputs, *self.graph.outputs) if self.integer_io else ())
            if x.data is None and x not in custom and x not in self.unbounded
        ]

    @property
    def tensors(self) -> list[Value]:
        """Those whose ranges the rewrite needs."""
        touched = (x for n in self.integer_nodes for x in (*activations(n), *floats(n.outputs)))
        padded = _padded_for_pools(self.graph)
        return [x for x in dict.fromkeys((*self.integer_interface, *touched)) if x not in padded]

    @property
    def notes(self) -> tuple[str, ...]:
        interface = self.integer_interface
        left = floats((*self.graph.inputs, *self.graph.outputs) if self.integer_io else ())
        return (
            *grouped_notes(self.reasons),
            *(f"'{x.name}' stays float: no scale suits it" for x in left if x not in interface),
        )

    def given(self, ranges: Mapping[Value, Range]) -> Plan:
        """The plan that leaves in float what touches an infinite or huge value."""
        unbounded = {x for x, ends in ranges.items() if not all(abs(end) < _HUGE for end in ends)}
        return _decided(replace(self, unbounded=unbounded)) if unbounded else self


def plan_for(graph: Graph, dtype: DType, kept: Mapping[Node, DType], integer_io: bool) -> Plan:
    return _decided(Plan(graph, dtype, integer_io, kept))


def grouped_notes(reasons: Mapping[Node, str]) -> list[str]:
    """One line for each operator and reason."""
    groups: dict[tuple[str, str], dict[str, None]] = {}
    for node, reason in reasons.items():
        op = node.attrs["custom_code"] if node.op == "CUSTOM" else node.op
        groups.setdefault((op, reason), {})[_number(node)] = None
    return [f"{op} {_listed(list(places))} {reason}" for (op, reason), places in groups.items()]


def _number(node: Node) -> str:
    if not (origin := node.origin):
        return "?"
    return f"{origin.subgraph}:{origin.index}" if origin.subgraph else str(origin.index)


def _listed(places: list[str]) -> str:
    more = f" and {len(places) - _MOST_PLACES} more" if len(places) > _MOST_PLACES else ""
    return f"(node{'s' * (len(places) > 1)} {', '.join(places[:_MOST_PLACES])}{more})"


def _decided(plan: Plan) -> Plan:
    precisions, reasons = dict[Node, DType](), dict[Node, str]()
    variables = {node.output for node in plan.graph.nodes if node.op == "VARIABLE"}
    padded = _padded_for_pools(plan.graph)
    for node in plan.graph.nodes:
        if not floats((*node.inputs, *node.outputs)):
            continue
        wanted = plan.kept.get(node, plan.dtype)
        if wanted == FLOAT32:
            obstacle: str | None = "it is named in keep"
        elif not variables.isdisjoint(node.inputs) and node.op in RULES:
            obstacle = "it reads a variable tensor"
        elif any(
            precisions.get(padded[x]) == FLOAT32 if x in padded else x in plan.unbounded
            for x in (*node.inputs, *node.outputs)
        ):
            obstacle = _UNBOUNDED
        else:
            obstacle = _obstacle(node, wanted)
        precisions[node] = FLOAT32 if obstacle else wanted
        if obstacle and node.op != "VARIABLE":
            reasons[node] = f"stays float: {obstacle}"
        elif not obstacle and wanted != plan.dtype:
            reasons[node] = f"has {wanted.name} activations: it is named in keep"
    for node, dtype in _islands(plan, precisions).items():
        precisions[node] = dtype
        if dtype == FLOAT32:
            reasons[node] = "stays float: it only moves data between float layers"
    return replace(plan, precisions=precisions, reasons=reasons)


def _obstacle(node: Node, dtype: DType) -> str | None:
    if node.subgraphs():
        return "the subgraphs that it calls are not quantised"
    if node.op in UNFIT:
        return UNFIT[node.op]
    rule = RULES.get(node.op)
    if not rule or dtype not in rule.dtypes:
        return f"it has no {dtype.name} kernel"
    if rule.product and {node.inputs[rule.product.input].dtype, node.output.dtype} != {FLOAT32}:
        return "its input and its result are not both float32"
    if (activation := node.attrs.get("fused_activation_function", "NONE")) not in FUSED_CLAMPS:
        return f"integer kernels lack the fused {activation}"
    if node.attrs.get("weights_format", "DEFAULT") != "DEFAULT":
        return "its weights are shuffled"
    if product := rule.product:
        stored = (node.inputs[product.weights], product.bias_of(node))
        if any(x and (x.data is None or x.dtype != FLOAT32) for x in stored):
            return "its weights or its bias are not float constants"
    if rule.constant_dtype not in (None, dtype) and node.inputs[1].data is None:
        return f"its second operand is computed, and must be {rule.constant_dtype}"
    # A constant that shares the result's scale saturates, and the result shows if that matters.
    if rule.shares_scale and activations(node):
        return None
    constants = (x.data for x in floats(node.inputs) if x.data is not None)
    return None if all(np.all(np.abs(data) < _HUGE) for data in constants) else _UNBOUNDED


def _islands(plan: Plan, precisions: Mapping[Node, DType]) -> dict[Node, DType]:
    """What only moves data between layers of one higher precision takes that precision."""
    made = {y: dtype for node, dtype in precisions.items() for y in node.outputs}
    made.update(dict.fromkeys(plan.graph.inputs, plan.dtype if plan.integer_io else FLOAT32))
    raised: dict[Node, DType] = {}
    for node, dtype in precisions.items():
        if dtype == plan.dtype and node not in plan.kept and RULES[node.op].shares_scale:
            first, *others = {made[x] for x in activations(node)} or {dtype}
            if not others and first != dtype and first in (FLOAT32, *RULES[node.op].dtypes):
                raised[node] = first
                made.update(dict.fromkeys(node.outputs, first))
    readers = plan.graph.consumers()
    for node in reversed(list(raised)):
        later = (reader for y in floats(node.outputs) for reader in readers.get(y, ()))
        if any(raised.get(reader, precisions[reader]) != raised[node] for reader in later):
            del raised[node]
    return raised


def _padded_for_pools(graph: Graph) -> dict[Value, Node]:
    """A maximum's input is padded with the least float, which may saturate to the least integer."""
    readers = graph.consumers()
    return {
        node.output: node
        for node in graph.nodes
        if node.op == "PADV2"
        and node.output not in graph.outputs
        and all(x.data is not None and np.all(x.data < -_HUGE) for x in node.inputs[2:])
        and all(reader.op == "MAX_POOL_2D" for reader in readers.get(node.output, ()))
    }
