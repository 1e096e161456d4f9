"""Plans a model for a device: its kernels, its weights and its one arena."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph, Origin
from nnkiln.ir.types import Array, limits
from nnkiln.targets.native.code.languages import print_in
from nnkiln.targets.native.code.llvm_text import Printed
from nnkiln.targets.native.driver import ENTRY, Driver, Offsets
from nnkiln.targets.native.firmware.lifetimes import timeline
from nnkiln.targets.native.firmware.packing import bytes_in_use, pack
from nnkiln.targets.native.forms import flushing_mode, fused_form, legal_form
from nnkiln.targets.native.linking import in_order, pack_weights
from nnkiln.targets.native.planning import Action, Call, first_values, interface_of, plan_actions
from nnkiln.targets.native.planning.streaming.cuts import cuttings
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.views import Buffer, Space, View

# Only a plan that is written out has an exact size, so those near the goal are all tried.
_MOST_OVERESTIMATE = 1.15
_SMALLEST_TRIED = 3
_TOLERATED_GAPS = 1.01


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


@dataclass(frozen=True, slots=True)
class _Plan:
    actions: Sequence[Action]
    interface: Sequence[View]
    offsets: Offsets
    arena_bytes: int
    usage: tuple[Usage, ...]


def device_image(graph: Graph, cpu: Processor, most_bytes: int | None = None) -> DeviceImage:
    """The fastest plan whose arena has `most_bytes`, or if there is none, the smallest."""
    legal = legal_form(graph, cpu)
    plan = _chosen_plan(fused_form(legal, cpu), cpu, most_bytes)
    weights, _ = pack_weights(plan.actions, cpu, plan.offsets)
    for part, nbytes in (("arena", plan.arena_bytes), ("weights", weights.nbytes)):
        if nbytes > (reach := limits(cpu.index)[1]):
            raise UnsupportedError(
                f"the {part} would take {nbytes:,} bytes, and code for {cpu.name} reaches {reach:,}"
            )
    driver = Driver(cpu, plan.offsets, flushing_mode(legal, cpu))
    driver.perform(plan.actions)
    driver.leave(0)
    places = [plan.offsets[view.buffer] for view in plan.interface]
    inputs, outputs = len(graph.inputs), len(graph.outputs)
    variables = zip(places[inputs + outputs :], first_values(legal).values(), strict=True)
    return DeviceImage(
        (*driver.kernels.values(), print_in(cpu.language, driver.f, ENTRY)),
        weights,
        plan.arena_bytes,
        tuple(places[:inputs]),
        tuple(places[inputs : inputs + outputs]),
        {place: first for place, first in variables if first.size},  # the empty have no own place
        tuple(driver.failures),
        plan.usage,
    )


def _chosen_plan(fused: Graph, cpu: Processor, most_bytes: int | None) -> _Plan:
    if most_bytes is None:
        return _plan(fused, cpu)
    options = list(cuttings(fused, cpu))
    smallest = options[-_SMALLEST_TRIED:]
    plans = []
    for option in options:
        if option.peak <= most_bytes * _MOST_OVERESTIMATE or option in smallest:
            plans.append(_plan(option.graph, cpu))
            if plans[-1].arena_bytes <= most_bytes:
                break
    return min(plans, key=lambda plan: plan.arena_bytes)


def _assigning_early(actions: Sequence[Action], variables: Collection[Buffer]) -> list[Action]:
    """A new value replaces the old as soon as it can, so that not all state is held twice.

    It waits for every call that may fail, as a failed run must leave the variables alone.
    """
    ordered: list[tuple[int, int, Action]] = []
    last_named: dict[Buffer, int] = {}
    last_fallible = -1
    for position, action in enumerate(actions):
        parts = list(in_order([action]))
        named = {buffer for _, buffers in parts for buffer in buffers}
        if any(isinstance(part, Call) and part.failures for part, _ in parts):
            last_fallible = position
        after = position
        if isinstance(action, Call) and action.node is None and not named.isdisjoint(variables):
            after = max(last_fallible, *(last_named.get(buffer, -1) for buffer in named))
        ordered.append((after, position, action))
        last_named |= dict.fromkeys(named, after)
    return [action for *_, action in sorted(ordered, key=lambda entry: entry[:2])]


def _plan(fused: Graph, cpu: Processor) -> _Plan:
    interface = interface_of(fused, Space.ARENA)
    buffers = [view.buffer for view in interface]
    inputs, outputs = len(fused.inputs), len(fused.outputs)
    variables = buffers[inputs + outputs :]
    actions = _assigning_early(plan_actions(fused, cpu, interface=interface), variables)
    times = timeline(actions, [*buffers[:inputs], *variables], buffers[inputs:])
    in_use = bytes_in_use(times.uses, len(times.layers))
    enough = int(in_use.max() * _TOLERATED_GAPS) + 2 * cpu.alignment
    places, size = pack(times.uses, cpu.alignment, enough)
    for result, operand in times.overwritten.items():
        places[result] = places[operand]
    by_step = zip(times.layers, in_use.tolist(), strict=True)
    usage = tuple(
        Usage(layers, max(nbytes for _, nbytes in steps))
        for layers, steps in groupby(by_step, key=lambda step: step[0])
    )
    # A dot product may read the rest of its last step.
    spare = max(dot.depth * dot.chain * dot.data.itemsize for dot in cpu.dots)
    return _Plan(actions, interface, dict(places.items()), cpu.aligned(size + spare), usage)
