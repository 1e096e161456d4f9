"""Checks the options of `compile`, and compiles a model for the shapes that it meets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nnkiln import pipeline
from nnkiln.compiled import Interface, Ready, Request, Shapes, Standalone
from nnkiln.cores import usable_cores
from nnkiln.errors import (
    OptionError,
    UnsupportedError,
)
from nnkiln.ir.types import Shape
from nnkiln.layers.lowering import Remainder
from nnkiln.limits import Limits
from nnkiln.model import (
    Model,
    check_chip,
    check_choice,
    has_settled_shapes,
    is_count,
    settings_for,
    whole_graph,
)
from nnkiln.specialisation import Specialisations, StoredCode, caller, standalone_binary
from nnkiln.state import State
from nnkiln.targets.machine import Options
from nnkiln.targets.machines import TARGET_OF


class Compilation:
    def __init__(
        self, model: Model, settings: pipeline.Settings, state: State, is_settled: bool = True
    ) -> None:
        self.model, self.name = model, model.name
        inputs = tuple(
            replace(info, shape=shape)
            for info, shape in zip(model.inputs, settings.shapes, strict=True)
        )
        self.interface = Interface(inputs, tuple(y.name for y in model.outputs), is_settled)
        self._settings, self._state = settings, state
        self.limits = settings.machine.limits
        self._specialisations: Specialisations | StoredCode
        if model.code and model.code.target == settings.target:
            entered = replace(settings, machine=replace(settings.machine, entry=model.signature))
            self._specialisations = StoredCode(model.code, model.graph, entered, state)
        else:
            self._specialisations = Specialisations(Remainder(whole_graph(model)), settings, state)
        if not is_settled and (blockers := model.blockers()):
            raise UnsupportedError("the model needs what nnkiln does not support:", blockers)

    @classmethod
    def of(cls, model: Model, request: Request, state: State) -> Compilation:
        target, threads, cpu = request.target, request.threads, request.cpu
        check_choice("target", target, pipeline.TARGETS)
        if threads is not None and not is_count(threads):
            raise OptionError(f"threads must be None or a positive integer, not {threads!r}")
        if cpu is not None and not isinstance(cpu, str):
            raise OptionError(f"cpu must be None or the name of a processor, not {cpu!r}")
        if cpu is not None and target != "native":
            raise OptionError(f"cpu applies only to the target 'native', not to {target!r}")
        check_chip(request.chip, target)
        machine = _machine_options(target, request.imports, request.limits)
        model = model if request.signature is None else model.for_signature(request.signature)
        settings = replace(
            settings_for(model, request.rounding, request.shapes),
            target=target,
            cpu=cpu or request.default_cpu,
            strict=request.strict,
            threads=usable_cores(threads),
            machine=replace(machine, chip=request.chip),
        )
        return cls(model, settings, state, has_settled_shapes(model, request.shapes))

    def for_shapes(self, shapes: tuple[Shape, ...]) -> Ready:
        graph, step = self.model.graph, self._specialisations.for_shapes(shapes)
        stage = step.stage
        output_shapes = tuple(
            None
            if stage.rest or position in stage.sized or stage.graph.outputs[position].type.free_axes
            else stage.graph.outputs[position].shape
            for position in range(len(graph.outputs))
        )
        binary = standalone_binary(graph, step)
        return Ready(
            caller(graph, step, self._state),
            step.program.arena_bytes,
            output_shapes,
            Standalone(binary, stage.initials) if binary else None,
        )

    def for_signature(self, key: str | None, shapes: Shapes | None) -> Compilation:
        model = self.model.for_signature(key)
        settings = replace(
            self._settings, shapes=settings_for(model, self._settings.rounding, shapes).shapes
        )
        return Compilation(model, settings, self._state, has_settled_shapes(model, shapes))

    def reset(self) -> None:
        self._state.reset()
        if isinstance(self._specialisations, StoredCode):
            self._specialisations.reset()

    def custom_codes(self) -> list[str]:
        nodes = self.model.graph.walk()
        return sorted({node.attrs["custom_code"] for node in nodes if node.op == "CUSTOM"})


def _machine_options(
    target: str, imports: Mapping[str, Callable[..., Any]] | None, limits: Limits
) -> Options:
    if imports and target not in TARGET_OF.values():
        raise OptionError(f"imports apply only to bytecode, not to the target {target!r}")
    if imports is not None and not (
        isinstance(imports, Mapping) and all(map(callable, imports.values()))
    ):
        raise OptionError(f"imports must be a dict from names to functions, not {imports!r}")
    return Options(imports=imports or {}, limits=limits)
