"""Lowers the nodes of one graph in turn, and keeps what each of its values has become."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from nnkiln import limits
from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError, LimitError, UnsupportedError
from nnkiln.ir.graph import ABSENT, Graph, Node, Origin, Value, constant
from nnkiln.ir.types import UNKNOWN, Array, TensorType
from nnkiln.layers.table import (
    LAYER_OPS,
    Layer,
    Operand,
    Result,
    Sized,
    ValueNeeded,
    core_dtype,
    table_key,
)

# The engines count elements in an int32, so no valid model has more.
_MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Handle:
    """A variable tensor or a resource variable. Its value is looked up when it is used."""

    name: str


@dataclass(frozen=True, slots=True)
class Items:
    """A sequence of tensors, as values of the same scope. No core loop or branch can carry it."""

    members: tuple[Value, ...] = ()
    is_missing: bool = False  # it stands for an optional that holds nothing


Lowered: TypeAlias = Value | Sized | Handle | Items

# Ops on graphs and variables rather than on tensors. They return their results, or None if they
# have put other nodes in their place.
Structural: TypeAlias = Callable[["Scope", Node], Sequence[Lowered] | None]
STRUCTURAL_OPS: dict[str, Structural] = {}


class NodeError(Exception):
    """An error, and the innermost node that it came from."""

    def __init__(self, error: GraphError | UnsupportedError, node: Node) -> None:
        self.error, self.node = error, node


class NewVariable(Exception):  # noqa: N818 - it is no error
    """A subgraph met a variable for the first time, so the graphs around it must start again."""


@dataclass(slots=True)
class Scope:
    builder: Builder
    rounding: str
    initials: dict[str, Array]  # of the variables; shared by all the scopes
    values: dict[Value, Lowered] = field(default_factory=dict)
    variables: dict[str, Value] = field(default_factory=dict)
    pending: deque[Node] = field(default_factory=deque)
    is_outermost: bool = True
    keeps_layers: bool = False  # each as a composite, for `raising` to turn back

    def has(self, value: Value) -> bool:
        return value.data is not None or value in self.values

    def lookup(self, value: Value) -> Lowered:
        if value not in self.values:
            assert value.data is not None
            if value.dtype.hasobject:
                raise UnsupportedError("with a constant string or handle")
            held = core_dtype(value.dtype)
            data = (
                value.data.view(held)
                if value.dtype.kind == "c"
                else value.data.astype(held, copy=False)
            )
            self.values[value] = Value(TensorType(held, value.shape), value.name, data)
        return self.values[value]

    def tensor(self, value: Value) -> Value:
        lowered = self.lookup(value)
        if isinstance(lowered, Sized):
            raise ValueNeeded(lowered.length, "size")
        if isinstance(lowered, Items):
            raise GraphError(f"{value.name!r} is a sequence or an empty optional, not a tensor")
        if value.dtype.hasobject:
            raise GraphError(f"{value.name!r} is a handle, not a tensor")
        return self.variables[lowered.name] if isinstance(lowered, Handle) else lowered

    def declare(self, name: str, initial: Array) -> None:
        """Make sure that a variable exists. Only its first declaration counts."""
        self.initials.setdefault(name, initial)
        if name not in self.variables:
            if not self.is_outermost:
                raise NewVariable
            first = constant(self.initials[name])
            self.variables[name] = self.builder.op("variable", first, name=name)

    def step(self) -> None:
        """Lower the next node. If its operands' values are needed first, it stays pending."""
        node, before = self.pending.popleft(), dict(self.variables)
        self.builder.origin = node.origin
        limits.spend("nodes", 1, "the nodes, with loops and calls inlined")
        try:
            structural = STRUCTURAL_OPS.get(node.op)
            results = structural(self, node) if structural else self.apply(node)
            if results is not None:
                self._define(node, results)
        except (GraphError, UnsupportedError) as error:
            raise NodeError(error, node) from None
        except LimitError as error:
            error.args = (f"{node.place}: {error}",) if self.is_outermost else error.args
            raise
        except (ValueNeeded, NewVariable):
            self.variables = before
            self.pending.appendleft(node)
            raise

    def call(self, builder: Builder, graph: Graph, operands: Sequence[Lowered]) -> Scope:
        """A scope for a subgraph, which `finish` lowers. It starts with this one's variables."""
        inner = Scope(builder, self.rounding, self.initials, is_outermost=False)
        inner.variables, inner.keeps_layers = dict(self.variables), self.keeps_layers
        inner._define(Node("", (), graph.inputs), operands)
        inner.pending.extend(graph.nodes)
        return inner

    def finish(self, outputs: Iterable[Value]) -> list[Lowered]:
        while self.pending:
            self.step()
        return [self.passed(value) for value in outputs]

    def passed(self, value: Value) -> Lowered:
        """A value as it goes into or out of a subgraph: a tensor, or the handle of a resource."""
        if isinstance(self.lookup(value), Items):
            raise ValueNeeded(value, "length")
        return self.lookup(value) if value.dtype.hasobject else self.tensor(value)

    def splice(
        self, graph: Graph, operands: Sequence[Value], following: Callable[..., Node]
    ) -> None:
        """Put a copy of a graph next in line, and after it the node `following(outputs)`."""
        copies = {x: replace(x) for x in graph.inputs}
        nodes = [identity(operands, copies.values(), self.builder.origin)]
        for node in graph.nodes:
            inputs = tuple(copies.get(x, x) for x in node.inputs)
            copies |= {y: replace(y) for y in node.outputs}
            nodes.append(
                replace(node, inputs=inputs, outputs=tuple(copies[y] for y in node.outputs))
            )
        nodes.append(following(tuple(copies.get(y, y) for y in graph.outputs)))
        self.pending.extendleft(reversed(nodes))

    def apply(self, node: Node) -> Sequence[Lowered]:
        """What a layer op's results become."""
        if self.keeps_layers and (kept := self._kept(node)) is not None:
            return kept
        op = LAYER_OPS[table_key(node)]
        roles = checked_roles(node)
        operands = [None if x is ABSENT else self._operand(role, x) for role, x in roles]
        options = {name: next(iter(choices)) for name, choices in op.choices.items()} | dict(
            node.attrs
        )
        declared = tuple(Result("output", y.dtype, y.type.quantization) for y in node.outputs)
        layer = Layer(self.builder, options, declared, self.rounding, self.variables)
        results = op.lower(layer, *operands)
        return [results] if isinstance(results, Value | Sized) else results

    def _kept(self, node: Node) -> Sequence[Lowered] | None:
        """A composite with the node as its attribute `layer`, unless it folds or is not static."""
        cores = {x: self.tensor(x) for x in node.inputs if x is not ABSENT}
        computed = [x for x in node.inputs if x in cores and cores[x].data is None]
        inner = replace(self, builder=Builder(node.origin), values=dict(cores), keeps_layers=False)
        for x in computed:
            inner.values[x] = inner.builder.input(cores[x].dtype, cores[x].shape)
        lowered = inner.apply(node)
        results = [y for y in lowered if isinstance(y, Value) and y.data is None]
        if not computed or len(results) != len(lowered):
            return None

        def declared(x: Value, core: Value) -> Value:
            tensor = TensorType(x.dtype, core.shape, x.type.quantization)
            return core if tensor == core.type else Value(tensor, core.name, core.data)

        defaults = {name: next(iter(of)) for name, of in LAYER_OPS[table_key(node)].choices.items()}
        inputs = tuple(x if x is ABSENT else declared(x, cores[x]) for x in node.inputs)
        outputs = tuple(map(declared, node.outputs, results))
        layer = Node(node.op, inputs, outputs, defaults | dict(node.attrs), node.origin)
        attrs = {"name": node.op, "body": inner.builder.graph(*results), "layer": layer}
        operands, fresh = tuple(cores[x] for x in computed), tuple(Value(y.type) for y in results)
        return self.builder.add(Node("composite", operands, fresh, attrs, node.origin))

    def _operand(self, role: str, value: Value) -> Operand:
        lowered = self.lookup(value)
        variable = lowered.name if isinstance(lowered, Handle) else None
        quantization = value.type.quantization
        return Operand(role, value.dtype, quantization, self.tensor(value), variable)

    def _define(self, node: Node, results: Sequence[Lowered]) -> None:
        if len(results) != len(node.outputs):
            raise GraphError(f"{len(results)} tensors are given for {len(node.outputs)}")
        for declared, result in zip(node.outputs, results, strict=True):
            if isinstance(result, Items):
                if declared.dtype != UNKNOWN:
                    raise GraphError(f"{declared.name!r} is a tensor, but is given a sequence")
            elif not isinstance(result, Handle):
                tensor = result.value if isinstance(result, Sized) else result
                check_size(tensor.type, "output")
                if declared.dtype != UNKNOWN and tensor.dtype != core_dtype(declared.dtype):
                    raise GraphError(
                        f"{declared.name!r} is {declared.dtype}, but is given {tensor.type}"
                    )
            elif not declared.dtype.hasobject and node.op != "VARIABLE":
                raise GraphError(f"{declared.name!r} is {declared.dtype}, but is given a handle")
            self.values[declared] = result


def checked_roles(node: Node) -> list[tuple[str, Value]]:
    """Those of a layer op, which must have the right numbers of operands and results."""
    op = LAYER_OPS[table_key(node)]
    roles = roles_of(node, op.operands)
    counts = {len(types.results) for types in op.types}
    repeats = any(name.endswith("...") for types in op.types for name in types.results)
    if not node.outputs or (len(node.outputs) not in counts and not repeats):
        raise GraphError(f"it has {len(node.outputs)} results, but gives {min(counts)}")
    return roles


def roles_of(node: Node, operands: Sequence[str]) -> list[tuple[str, Value]]:
    """Each operand's role and value. A role with "?" may be absent, and "..." repeats the last."""
    roles = list(operands)
    if roles and roles[-1].endswith("..."):
        roles[-1:] = [roles[-1].removesuffix("...")] * max(len(node.inputs) - len(roles) + 1, 1)
    if len(node.inputs) > len(roles):
        raise GraphError(f"it has {len(node.inputs)} operands, but takes {len(roles)}")
    pairs = list(zip(roles, (*node.inputs, *[ABSENT] * len(roles)), strict=False))
    for role, value in pairs:
        if value is ABSENT and not role.endswith("?"):
            raise GraphError(f"the {role} is missing")
    return [(role.rstrip("?"), value) for role, value in pairs]


def identity(inputs: Iterable[Value], outputs: Iterable[Value], origin: Origin | None) -> Node:
    return Node("identity", tuple(inputs), tuple(outputs), origin=origin)


def check_size(tensor: TensorType, role: str) -> None:
    most, size = limits.in_force(), tensor.size
    if len(tensor.shape) > most.rank:
        limits.refuse("rank", len(tensor.shape), f"the rank of the {role}")
    if size > _MOST_ELEMENTS:
        raise GraphError(f"the {role} is {tensor}, which has over {_MOST_ELEMENTS:,} elements")
    if not size and math.prod(filter(None, tensor.shape)) > _MOST_ELEMENTS:
        raise GraphError(f"the {role} is {tensor}, whose other sizes are too large to address")
    if size * tensor.dtype.itemsize > most.tensor_bytes:
        limits.refuse("tensor_bytes", tensor.nbytes, f"the bytes of the {role}, {tensor}")


def zeros(tensor: TensorType, fill: int = 0) -> Array:
    check_size(tensor, "variable")
    return np.broadcast_to(np.array(fill).astype(core_dtype(tensor.dtype)), tensor.shape)


def structural(*names: str) -> Callable[[Structural], Structural]:
    def register(lower: Structural) -> Structural:
        STRUCTURAL_OPS.update(dict.fromkeys(names, lower))
        return lower

    return register
