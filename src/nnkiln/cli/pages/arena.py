"""Which buffers the native target keeps in its arena at each kernel."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Sequence

from nnkiln import api
from nnkiln.cli.kernels import purposes
from nnkiln.cli.pages.content import Arena, Buffer, Kernel, Outline, layer_id
from nnkiln.compiled import Shapes
from nnkiln.targets import native
from nnkiln.targets.native import linking, processors
from nnkiln.targets.native.planning import Action, Call, Observer
from nnkiln.wording import shape_text


def arena_of(
    model: api.Model, outline: Outline, shapes: Shapes | None, cpu: str | None, rounding: str
) -> Arena | None:
    """For one thread. None if the program keeps nothing there."""
    actions: list[Action] = []

    def watch(planned: Sequence[Action], _: Observer) -> list[Action]:
        actions.extend(planned)
        return actions

    graph = api.graph_at(model, "optimized", rounding=rounding, shapes=shapes)
    processor = processors.runnable(cpu or os.environ.get("NNKILN_CPU") or None)
    image = native.build_image(graph, processor, instrument=watch)
    lifetimes, (offsets, _) = linking.arena_lifetimes(actions), linking.arena_offsets(actions)
    # Branches and loops are steps of a lifetime too, but no kernels.
    steps = enumerate(action for action, _ in linking.in_order(actions))
    calls = {step: action for step, action in steps if isinstance(action, Call)}
    call_steps = list(calls)

    buffers, changes = [], [0] * (len(calls) + 1)
    for buffer, life in lifetimes.items():
        first = bisect.bisect_left(call_steps, life.first)
        end = bisect.bisect_right(call_steps, life.last)
        if buffer.nbytes and first < end:
            type_text = buffer.encoding.dtype.name + shape_text(buffer.border.around(buffer.shape))
            buffers.append(Buffer(type_text, offsets[buffer], buffer.nbytes, first, end - 1))
            changes[first] += buffer.nbytes
            changes[end] -= buffer.nbytes
    if not buffers:
        return None
    alive = list(itertools.accumulate(changes[:-1]))
    positions, kernels = outline.positions(), []
    for purpose, nbytes in zip(purposes(list(calls.values())), alive, strict=True):
        ids = (layer_id(origin.subgraph, origin.index) for origin in purpose.layers)
        kernels.append(Kernel(purpose.kind, [positions[x] for x in ids if x in positions], nbytes))
    return Arena(image.arena_bytes, kernels, buffers, alive.index(max(alive)))
