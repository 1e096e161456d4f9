"""Reads and writes every format: those of `formats`, and the programs of the machines."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnkiln import formats, pipeline
from nnkiln.errors import GraphError, InputError, OptionError, UnsupportedError
from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.module import Module
from nnkiln.ir.types import Array
from nnkiln.layers.blockers import describe
from nnkiln.layers.lowering import Remainder, dynamic_shapes, lower_stage
from nnkiln.targets.machine import Machine, Options
from nnkiln.targets.machines import BEGINNINGS, TARGET_OF, machine_for

# These hold one graph of core ops, or code made from one, with fixed shapes and rounding.
LOWERED_FORMATS = (*formats.TOSA_FORMATS, *TARGET_OF)
_ASK_FOR_SHAPES = "give the sizes with --shape, or with `shapes` in Python"


@dataclass(frozen=True, slots=True)
class Code:
    """The program in a machine's file. `obstacle` says why it is not a graph too, if it is not."""

    target: str
    data: bytes = field(repr=False)
    dialect: str | None
    obstacle: str | None
    details: Mapping[str, str]

    @property
    def machine(self) -> Machine:
        return machine_for(self.target)

    def require_graph(self) -> None:
        if self.obstacle:
            raise UnsupportedError("its code cannot be turned into a graph:", [self.obstacle])


@dataclass(frozen=True, slots=True)
class Exported:
    """`state` has the first value of each variable that became an input and an output."""

    chunks: Sequence[bytes | memoryview]
    notes: tuple[str, ...] = ()
    state: Mapping[str, Array] = field(default_factory=dict)


def identify(data: bytes) -> str:
    return formats.identify(data, BEGINNINGS)


def format_of(path: Path) -> str:
    return formats.format_of(path, TARGET_OF)


def read(
    data: bytes, dialect: str | None = None, model_path: Path | None = None
) -> tuple[str, Module, Code | None]:
    format = identify(data)
    check_dialect(dialect, format)
    if format not in TARGET_OF:
        return *formats.read(data, model_path), None
    target = TARGET_OF[format]
    contents = machine_for(target).read(data, Options(dialect))
    return format, contents.module, Code(target, data, dialect, contents.obstacle, contents.details)


def check_dialect(dialect: str | None, format: str) -> None:
    if dialect is not None and not (format in TARGET_OF and machine_for(TARGET_OF[format]).rewrite):
        raise OptionError(f"dialect is {dialect!r}, but .{format} files have no dialects")


def onnx_file(
    module: Module,
    format: str,
    settings: pipeline.Settings,
    options: Options,
    layout: str | None,
    guessed: Collection[str],
) -> Exported:
    """An ONNX model for `settings.shapes`. Nobody has chosen the sizes of the `guessed` inputs."""
    from nnkiln.formats.onnx import converting

    named = zip(module.graph.inputs, settings.shapes, strict=True)
    fixed = {x: f"input '{x.name}' at {list(shape)}" for x, shape in named if x.name in guessed}
    if rankless := [x.name for x in fixed if x.type.unknown_rank]:
        raise InputError(f"input '{rankless[0]}' has no stated rank; {_ASK_FOR_SHAPES}")
    if layout:
        module = converting.with_channels_last(module, settings.shapes)
        settings = replace(settings, shapes=tuple(x.shape for x in module.graph.inputs))
    try:
        module, notes = converting.prepared(module, settings.shapes, format in LOWERED_FORMATS)
        if format in TARGET_OF:
            settings = replace(settings, target=TARGET_OF[format], machine=options)
            exported = _compiled(module.graph, settings)
        else:
            shapes = settings.shapes if format in LOWERED_FORMATS else None
            exported = Exported(formats.to_chunks(module, format, shapes, settings.rounding))
    except GraphError as error:
        if not fixed:
            raise
        tried = ", ".join(fixed.values())
        raise InputError(f"it cannot take {tried}; {_ASK_FOR_SHAPES}. {error}") from None
    guesses = (f"the file fixes {each}; --shape chooses other sizes" for each in fixed.values())
    return replace(exported, notes=(*guesses, *notes, *exported.notes))


def machine_file(graph: Graph, code: Code | None, settings: pipeline.Settings) -> Exported:
    """For `settings.target`. Code that is for that machine already is kept if it can be."""
    if not code or code.target != settings.target:
        if code:
            code.require_graph()
        return _compiled(graph, settings)
    if not code.machine.rewrite:
        code.machine.read(code.data, settings.machine)  # It refuses options that do not fit.
        return Exported([code.data])
    try:
        written = code.machine.rewrite(code.data, Options(code.dialect), settings.machine)
    except UnsupportedError:
        if code.obstacle:
            raise
        exported = _compiled(graph, settings)
        note = "the dialect lacks some of its instructions, so it was lifted and compiled again"
        return replace(exported, notes=(note, *exported.notes))
    return Exported([written.data], written.notes)


def _compiled(graph: Graph, settings: pipeline.Settings) -> Exported:
    stage = lower_stage(Remainder(graph), settings.shapes, (), settings.rounding)
    if blockers := describe(dynamic_shapes(graph, stage)):
        raise UnsupportedError("a file of bytecode has fixed shapes:", blockers)
    core, state = pipeline.for_machine(stage.graph)
    interface = Graph(
        _described(core.inputs, graph.inputs, state),
        (),
        _described(core.outputs, graph.outputs, state),
    )
    written = machine_for(settings.target).write(core, interface, settings.machine)
    notes = (_state_note(name, first) for name, first in state.items())
    return Exported([written.data], (*written.notes, *notes), state)


def _described(
    core: tuple[Value, ...], source: tuple[Value, ...], state: Mapping[str, Array]
) -> tuple[Value, ...]:
    """The core graph's tensors, under the names and with the quantisation of the model's."""
    names = [*(x.name for x in source), *state]
    quantizations = [*(x.type.quantization for x in source), *(None for _ in state)]
    return tuple(
        Value(replace(x.type, quantization=quantization), name)
        for x, name, quantization in zip(core, names, quantizations, strict=True)
    )


def _state_note(name: str, first: Array) -> str:
    values = np.unique(first)
    start = f"at {values[0]}" if len(values) == 1 else "with the values that the source gives it"
    return f"the variable '{name}' is an input and an output; start it {start}, and feed it back"
