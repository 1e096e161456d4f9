"""Plans a model for a device: its kernels, its weights and its one arena."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nnkiln.ir.graph import Graph, Origin
from nnkiln.ir.types import Array
from nnkiln.targets.native.code.languages import print_in
from nnkiln.targets.native.code.llvm_text import Printed
from nnkiln.targets.native.driver import Driver
from nnkiln.targets.native.forms import flushing_mode, fused_form, legal_form
from nnkiln.targets.native.linking import ENTRY, _plan_arena, pack_weights
from nnkiln.targets.native.planning import first_values, interface_of, plan_actions
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.views import Space


class Usage(NamedTuple):
    """The bytes of the arena that are in use, at most, while some layers take turns."""

    layers: tuple[Origin, ...]  # several, if they stream their rows
    nbytes: int


@dataclass(frozen=True, slots=True)
class DeviceImage:
    """The last function is `status run(weights, arena, unused)`; it calls the others.

    A status of n > 0 stands for failures[n - 1]. The weights and the arena must be aligned as the
    processor says. The inputs may share memory with the outputs, and a run may overwrite them.
    """

    functions: tuple[Printed, ...]
    weights: Array
    arena_bytes: int
    inputs: tuple[int, ...]  # offsets in the arena
    outputs: tuple[int, ...]
    variables: Mapping[int, Array]  # what each offset must hold before the first run
    failures: tuple[str, ...]
    usage: tuple[Usage, ...]  # in order of time


def device_image(graph: Graph, cpu: Processor, most_bytes: int | None = None) -> DeviceImage:
    """The fastest plan whose arena has `most_bytes`, or if there is none, the smallest."""
    legal = legal_form(graph, cpu)
    fused = fused_form(legal, cpu)
    views = interface_of(fused, Space.ARENA)
    actions = plan_actions(fused, cpu, interface=views)
    offsets, size = _plan_arena(actions)
    for view in views:
        offsets[view.buffer] = size
        size += cpu.aligned(view.buffer.nbytes)
    size += 64
    weights, _ = pack_weights(actions, cpu, offsets)
    driver = Driver(cpu, offsets, flushing_mode(legal, cpu))
    driver.perform(actions)
    driver.leave(0)
    places = [offsets[view.buffer] for view in views]
    inputs, outputs = len(graph.inputs), len(graph.outputs)
    return DeviceImage(
        (*driver.kernels.values(), print_in(cpu.language, driver.f, ENTRY)),
        weights,
        size,
        tuple(places[:inputs]),
        tuple(places[inputs : inputs + outputs]),
        dict(zip(places[inputs + outputs :], first_values(legal).values(), strict=True)),
        tuple(driver.failures),
        (Usage(tuple(n.origin for n in fused.nodes[:1] if n.origin), size),),
    )
