"""Lowers a graph of layer ops to core ops, for one set of input shapes.

Shapes are static in the core. Where one depends on data, lowering stops, and leaves a remainder to
be lowered once the data is known.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nnkiln import limits
from nnkiln.core.builder import FOLDED_BYTES_PER_STORED, Builder
from nnkiln.core.checks import ANY
from nnkiln.errors import GraphError, LimitError, UnsupportedError
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import UNKNOWN, Array, DType, Shape, TensorType
from nnkiln.layers.blockers import Blocker, blockers_of, describe, interface_blockers
from nnkiln.layers.scope import Handle, Items, Lowered, NewVariable, NodeError, Scope, check_size
from nnkiln.layers.table import Sized, ValueNeeded, core_dtype

_LEAST_CREDITED_BYTES = 4 << 10


@dataclass(frozen=True, slots=True)
class Remainder:
    """Layer ops that are yet to be lowered: a whole model, or what follows a stop."""

    graph: Graph
    needed: tuple[int, ...] = ()  # the inputs whose values, and not only shapes, must be known
    known: Mapping[Value, Lowered] = field(default_factory=dict)  # constants and handles
    initials: Mapping[str, Array] = field(default_factory=dict)
    dtypes: tuple[DType, ...] | None = None  # of the inputs, after a stop


@dataclass(frozen=True, slots=True)
class Stage:
    """The core graph up to a stop or the end. Its outputs are the inputs of `rest`, if any.

    They are followed by a length for each of the outputs in `sized`, which is then cut to it.
    """

    graph: Graph
    sized: Mapping[int, int]  # the axis that is cut, by the output's position
    initials: Mapping[str, Array]  # where the variables start
    rest: Remainder | None
    types: Mapping[Value, TensorType] = field(default_factory=dict)  # where the file has none


def lower(graph: Graph, shapes: Sequence[Shape] | None = None, rounding: str = "litert") -> Graph:
    """The first stage of a model. `shapes` has one for each input, by default the stored one."""
    shapes = [value.shape for value in graph.inputs] if shapes is None else shapes
    return lower_stage(Remainder(graph), shapes, (), rounding).graph


def find_blockers(graph: Graph) -> tuple[str, ...]:
    """Everything that a graph needs and nnkiln lacks."""
    try:
        lower(graph)
    except UnsupportedError as error:
        return error.blockers
    except (GraphError, LimitError):
        pass  # A broken rule is no missing feature, and may hold for the stored shapes only.
    return ()


def dynamic_shapes(source: Graph, stage: Stage) -> Iterator[Blocker]:
    """Why the first stage is not the whole model, for a file that holds one static graph."""
    reason = "with a shape that depends on data"
    if stage.rest:
        yield reason, stage.rest.graph.nodes[0].origin
    results = stage.rest.graph.inputs if stage.rest else source.outputs
    origins = {y: node.origin for node in source.nodes for y in node.outputs}
    for node in source.nodes:
        if node.op == "identity":
            origins.update(zip(node.outputs, map(origins.get, node.inputs), strict=True))
    for position in stage.sized:
        yield reason, origins.get(results[position])


def lower_stage(
    source: Remainder,
    shapes: Sequence[Shape],
    needed: Sequence[Array],
    rounding: str,
    keeps_layers: bool = False,
) -> Stage:
    graph, seen = source.graph, set[Graph]()
    found = {node: list(blockers_of(node, seen)) for node in graph.nodes}
    blockers = [*interface_blockers(graph)] if source.dtypes is None else []
    blockers += (each for of in found.values() for each in of)
    scope = Scope(Builder(), rounding, dict(source.initials), dict(source.known))
    scope.keeps_layers = keeps_layers
    dtypes = source.dtypes or [value.dtype for value in graph.inputs]
    for value, dtype, shape in zip(graph.inputs, dtypes, shapes, strict=True):
        check_size(TensorType(dtype, shape), f"input {value.name!r}")
        if ANY.includes(core_dtype(dtype)):  # Any other is a blocker, and its readers are skipped.
            scope.values[value] = scope.builder.input(core_dtype(dtype), shape, value.name)
    for position, array in zip(source.needed, needed, strict=True):
        scope.values[graph.inputs[position]] = constant(array.copy())
    scope.pending.extend(node for node in graph.nodes if not found[node])
    credit = FOLDED_BYTES_PER_STORED * _stored_bytes(source)
    with limits.tallying(folded_bytes=credit), limits.timing(limits.in_force().seconds):
        stop = _lower_pending(scope, blockers)
    _assign_variables(scope)

    if stop is None:
        results, rest = [scope.lookup(value) for value in graph.outputs], None
    else:
        rest = _remainder(scope, graph, stop)
        results = [scope.values[value] for value in rest.graph.inputs]
    results = [scope.variables[x.name] if isinstance(x, Handle) else x for x in results]
    if any(isinstance(x, Items) for x in results):
        blocker = "a sequence as an output"
        raise UnsupportedError("the model needs what nnkiln does not support:", [blocker])
    sized = {i: x for i, x in enumerate(results) if isinstance(x, Sized)}
    outputs = [sized[i].value if i in sized else x for i, x in enumerate(results)]
    tensors = [x for x in outputs if isinstance(x, Value)]
    core = scope.builder.graph(*tensors, *(x.length for x in sized.values()), name=graph.name)
    types = {
        x: y.type for x, y in scope.values.items() if isinstance(y, Value) and x.dtype == UNKNOWN
    }
    return Stage(core, {i: x.axis for i, x in sized.items()}, scope.initials, rest, types)


def _stored_bytes(source: Remainder) -> int:
    """Tensors that share their memory count once, and a broadcast one not at all."""
    used = (x for node in source.graph.walk() for x in node.inputs)
    known = (x for x in source.known.values() if isinstance(x, Value))
    arrays = (x.data for x in (*used, *known) if x.data is not None)
    large = (x for x in arrays if x.nbytes >= _LEAST_CREDITED_BYTES and all(x.strides))
    return sum({x.ctypes.data: x.nbytes for x in large}.values())


def _lower_pending(scope: Scope, blockers: list[Blocker]) -> ValueNeeded | None:
    """A failure does not end the walk, so that one `UnsupportedError` lists every blocker."""
    broken_rules, stop = [], None
    while scope.pending and not stop:
        for name in scope.initials.keys() - scope.variables.keys():
            scope.declare(name, scope.initials[name])
        if not all(map(scope.has, scope.pending[0].inputs)):
            scope.pending.popleft()
            continue
        try:
            scope.step()
        except NewVariable:
            continue
        except ValueNeeded as needed:
            stop = needed
        except NodeError as failure:
            node, error = failure.node, failure.error
            if isinstance(error, UnsupportedError):
                blockers.append(
                    (f"{node.origin.op if node.origin else node.op} {error}", node.origin)
                )
            else:
                broken_rules.append(f"{node.place}: {error}")
    if blockers:
        raise UnsupportedError("the model needs what nnkiln does not support:", describe(blockers))
    if broken_rules:
        raise GraphError(broken_rules[0])
    return stop


def _assign_variables(scope: Scope) -> None:
    for name, value in scope.variables.items():
        initial, producer = scope.initials[name], scope.builder.producer(value)
        if (value.dtype, value.shape) != (initial.dtype, initial.shape):
            before = TensorType(initial.dtype, initial.shape)
            change = f"the variable {name} changing from {before} to {value.type}"
            raise UnsupportedError("the model needs what nnkiln does not support:", [change])
        if not (producer and producer.op == "variable" and producer.attrs["name"] == name):
            scope.builder.results("assign", value, name=name)


def _remainder(scope: Scope, graph: Graph, stop: ValueNeeded) -> Remainder:
    nodes = tuple(scope.pending)
    used = dict.fromkeys((*(x for node in nodes for x in node.inputs), *graph.outputs))
    sequences = (each for each in map(scope.values.get, tuple(used)) if isinstance(each, Items))
    used |= dict.fromkeys(x for each in sequences for x in each.members)
    live = {x: scope.values[x] for x in used if x.data is None and x in scope.values}
    known = {x: lowered for x, lowered in live.items() if _is_known(lowered)}
    inputs = tuple(x for x in live if x not in known)
    needed = _needed(nodes[0], {x: live[x] for x in inputs}, stop)
    positions = tuple(i for i, x in enumerate(inputs) if x in needed)
    held = (live[x] for x in inputs)
    dtypes = tuple(
        x.value.dtype if isinstance(x, Sized) else x.dtype
        for x in held
        if not isinstance(x, Handle | Items)
    )
    rest = Graph(inputs, nodes, graph.outputs, graph.name)
    return Remainder(rest, positions, known, scope.initials, dtypes)


def _is_known(lowered: Lowered) -> bool:
    if isinstance(lowered, Value):
        return lowered.data is not None
    return isinstance(lowered, Handle | Items)


def _needed(node: Node, unknown: Mapping[Value, Lowered], stop: ValueNeeded) -> list[Value]:
    """The operands to specialise on. Knowing the shapes is enough if one of them was `Sized`."""
    operands = [x for x in node.inputs if x in unknown]
    if any(isinstance(unknown[x], Sized) for x in operands):
        return []
    if not operands:
        blocker = (f"{node.op} with its {stop.role} held in a variable", node.origin)
        raise UnsupportedError("the model needs what nnkiln does not support:", describe([blocker]))
    return [x for x in operands if unknown[x] is stop.value] or operands
