"""The way from a model's graph to a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nnkiln import layers, passes
from nnkiln.core.evaluate import Variables
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import Array, Shape
from nnkiln.passes.explicit_state import make_state_explicit
from nnkiln.passes.flattening import inline_composites
from nnkiln.targets.machine import Options
from nnkiln.targets.machines import TARGET_OF, machine_for
from nnkiln.targets.program import Program, checked


@dataclass(frozen=True, slots=True)
class Settings:
    shapes: tuple[Shape, ...]  # one for each input, to begin with
    rounding: str
    target: str = "native"
    cpu: str | None = None
    strict: bool = False
    threads: int = 1
    machine: Options = field(default_factory=Options)


# Each stage is named for the graph that it leaves.
_STAGES: dict[str, Callable[[Graph, Settings], Graph]] = {
    "layers": lambda graph, _: graph,
    "core": lambda graph, settings: layers.lower(graph, settings.shapes, settings.rounding),
    "optimized": lambda graph, _: passes.optimize(graph),
}
STAGES = tuple(_STAGES)


def advance(graph: Graph, last_stage: str, settings: Settings) -> Graph:
    """Take a graph of layer ops through the stages, up to and including `last_stage`."""
    for stage in STAGES[: STAGES.index(last_stage) + 1]:
        graph = _STAGES[stage](graph, settings)
    return graph


def _native(core: Graph, settings: Settings, state: Variables) -> Program:
    from nnkiln.targets import native  # LLVM is slow to load.

    graph = passes.optimize(core)
    return native.compile_graph(graph, settings.cpu, state, settings.strict, settings.threads)


def _reference(core: Graph, _: Settings, state: Variables) -> Program:
    """It runs the graph from before the passes, and so checks them."""
    from nnkiln.targets import reference

    return reference.compile_graph(core, state)


def for_machine(core: Graph) -> tuple[Graph, dict[str, Array]]:
    """The graph that a machine's compiler takes, and the first values of its variables."""
    return make_state_explicit(passes.optimize(inline_composites(passes.optimize(core))))


def _machine(core: Graph, settings: Settings, state: Variables) -> Program:
    """It runs the very bytes that a file would hold, and keeps the variables between calls."""
    machine = machine_for(settings.target)
    graph, initials = for_machine(core)
    program = machine.program(machine.write(graph, graph, settings.machine).data, settings.machine)
    variables = [state.setdefault(name, first.copy()) for name, first in initials.items()]

    def run(inputs: Sequence[Array]) -> Sequence[Array]:
        results = program([*inputs, *variables])
        for variable, value in zip(variables, results[len(core.outputs) :], strict=True):
            variable[...] = value
        return results[: len(core.outputs)]

    return checked(run, [x.type for x in core.inputs])


TARGETS: dict[str, Callable[[Graph, Settings, Variables], Program]] = {
    "native": _native,
    "reference": _reference,
    **dict.fromkeys(TARGET_OF.values(), _machine),
}
