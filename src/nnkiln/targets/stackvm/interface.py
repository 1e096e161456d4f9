"""A kmodel as a model, under the names and true types that its notes give."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnkiln.core.builder import Builder
from nnkiln.errors import ExecutionError, FormatError, InputError, OptionError, UnsupportedError
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.module import Module
from nnkiln.ir.types import BOOL, UINT8, Array, DType, Shape, TensorType
from nnkiln.targets.machine import Contents, Options
from nnkiln.targets.stackvm.decoding import Decoded, decode
from nnkiln.targets.stackvm.interpreter import Executable, StackProcess
from nnkiln.targets.stackvm.notes import Notes, has_notes, notes_of
from nnkiln.targets.stackvm.verifier import port_faults


def read(data: bytes, options: Options) -> Contents:
    from nnkiln.targets.stackvm.lifting import lift  # Only a model needs it.

    decoded, notes = _opened(data, options)
    graph, obstacle = Graph(tuple(notes.inputs), (), tuple(notes.outputs)), None
    try:
        lifted = lift(decoded, options.limits)
        graph = _described(lifted, notes) if has_notes(decoded.model) else lifted
    except (UnsupportedError, ExecutionError) as error:
        obstacle = str(error)
    modules = decoded.model.modules
    details = {
        "dialect": decoded.dialect,
        "modules": ", ".join(dict.fromkeys(ascii(module.type)[1:-1] for module in modules)),
        "functions": f"{sum(len(module.functions) for module in modules):,}",
        "code": f"{sum(len(module.section('.text')) for module in modules):,} bytes",
        "constants": f"{sum(len(module.section('.rdata')) for module in modules):,} bytes",
        "scratch": f"{sum(module.pool_size('data') for module in modules):,} bytes",
    }
    return Contents(Module(graph), obstacle, details)


def program(data: bytes, options: Options) -> Callable[[Sequence[Array]], Sequence[Array]]:
    decoded, notes = _opened(data, options)
    executable = Executable(decoded, options, notes.layers)

    def run(inputs: Sequence[Array]) -> Sequence[Array]:
        process = _ModelProcess(executable, inputs, notes)
        while process.calls:
            process.step()
        return process.outputs()

    return run


def start(data: bytes, inputs: Sequence[Array], options: Options) -> StackProcess:
    decoded, notes = _opened(data, options)
    return _ModelProcess(Executable(decoded, options, notes.layers), inputs, notes)


class _ModelProcess(StackProcess):
    """Takes and gives arrays of the true types, and not of the ports'."""

    def __init__(self, executable: Executable, inputs: Sequence[Array], notes: Notes) -> None:
        given = [TensorType(array.dtype, array.shape) for array in inputs]
        wanted = [TensorType(value.dtype, value.shape) for value in notes.inputs]
        if given != wanted:
            listed = (", ".join(map(str, types)) for types in (wanted, given))
            raise InputError("the inputs must be ({}), not ({})".format(*listed))
        pairs = zip(inputs, executable.model.entry.inputs, strict=True)
        super().__init__(executable, [_as(x, port.dtype, port.shape) for x, port in pairs])
        self._results = notes.outputs

    def outputs(self) -> list[Array]:
        pairs = zip(super().outputs(), self._results, strict=True)
        return [_as(y, value.dtype, value.shape) for y, value in pairs]


def _opened(data: bytes, options: Options) -> tuple[Decoded, Notes]:
    if options.entry is not None:
        raise OptionError(f"a kmodel has no signatures, so none is named {options.entry!r}")
    decoded = decode(data, options.dialect)
    for fault in port_faults(decoded.model.entry):
        raise FormatError(fault)
    return decoded, notes_of(decoded.model)


def _as(array: Array, dtype: DType, shape: Shape) -> Array:
    """The same bits, except that a bool is never more than 1."""
    same = array.view(UINT8).astype(BOOL) if dtype == BOOL else array.view(dtype)
    return same.reshape(shape)


def _retyped(b: Builder, x: Value, like: Value) -> Value:
    """`_as`, in a graph."""
    if x.dtype == BOOL:
        x = b.cast(x, UINT8)
    stored = UINT8 if like.dtype == BOOL else like.dtype
    if x.dtype != stored:
        x = b.op("bitcast", x, dtype=stored)
    if like.dtype == BOOL:
        x = b.op("greater", x, constant(0, UINT8))
    return b.reshape(x, like.shape)


def _described(lifted: Graph, notes: Notes) -> Graph:
    b = Builder()
    inputs = [b.input(x.dtype, x.shape) for x in notes.inputs]
    stored = [_retyped(b, x, port) for x, port in zip(inputs, lifted.inputs, strict=True)]
    pairs = zip(b.inline(lifted, stored), notes.outputs, strict=True)
    plain = b.graph(*(_retyped(b, y, like) for y, like in pairs))
    # Names and quantisation stay on the outermost values, where no core op computes with them.
    entering = map(_identity, notes.inputs, plain.inputs)
    leaving = map(_identity, plain.outputs, notes.outputs)
    return Graph((*notes.inputs,), (*entering, *plain.nodes, *leaving), (*notes.outputs,))


def _identity(x: Value, y: Value) -> Node:
    return Node("identity", (x,), (y,))
