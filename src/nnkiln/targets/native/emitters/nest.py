"""The loop nest: elementwise work, copies, reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import ceil_div
from nnkiln.targets.native.code.builder import ZERO, Index, Reg
from nnkiln.targets.native.emitters.elementwise import extremum, finish, scope_at
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.scope import Group, decoded, encoded, plain
from nnkiln.targets.native.schedules.nest import NestSchedule
from nnkiln.targets.native.views import View

_COMBINE = {
    "reduce_all": Reg.__and__,
    "reduce_any": Reg.__or__,
    "reduce_product": Reg.__mul__,
    "reduce_sum": Reg.__add__,
}


def emit_elementwise(kernel: Kernel, group: Group, schedule: NestSchedule) -> None:
    with _sites(kernel, schedule, len(group.result.shape), len(group.nodes) + 2) as site:
        scope_at(kernel, group, site).store_result()


def emit_reduction(kernel: Kernel, group: Group, anchor: Node, schedule: NestSchedule) -> None:
    (x,), axis = anchor.inputs, anchor.attrs["axis"]
    width = schedule.reduction_lanes
    chunks, rest = divmod(x.shape[axis], width)

    with _sites(kernel, schedule, len(x.shape), (chunks + 4) * (len(group.nodes) + 1)) as site:

        def operand(start: Index, lanes: int) -> Reg:
            origin = _replaced(site.origin, axis, start)
            part = Site.along(origin, axis, range(lanes)) if width > 1 else Site(origin, site.lanes)
            return scope_at(kernel, group, part).reg(x)

        # Starting from the first chunk needs no identity element, which NaN modes would lack.
        running = kernel.f.variable(operand(ZERO, width))
        if chunks > 1:
            with kernel.f.loop(chunks - 1) as chunk:
                running.set(_combine(anchor, running.get(), operand((chunk + 1) * width, width)))
        total = running.get()
        if width > 1:
            total = _across_lanes(anchor, total)
        if rest:
            last = _across_lanes(anchor, operand(ZERO + chunks * width, rest))
            total = _combine(anchor, total, last)
        finish(kernel, group, site, anchor, total)


def emit_running_sum(
    kernel: Kernel, x: View, result: View, axis: int, schedule: NestSchedule
) -> None:
    """The schedule is for one slice across the axis."""
    with _sites(kernel, schedule, len(x.shape), 4 * x.shape[axis]) as site:

        def element(at: Site) -> Reg:
            return plain(kernel.cpu, decoded(x, kernel.load(x, at)), x.dtype)

        total = kernel.f.variable(element(site))
        kernel.store(result, site, encoded(kernel.cpu, result, total.get()))
        with kernel.f.loop(x.shape[axis] - 1) as before:
            at = Site(_replaced(site.origin, axis, before + 1), site.lanes)
            total.set(total.get() + element(at))
            kernel.store(result, at, encoded(kernel.cpu, result, total.get()))


@contextmanager
def _sites(kernel: Kernel, schedule: NestSchedule, rank: int, cycles: int) -> Iterator[Site]:
    """A loop that stands for several merged axes counts along the innermost of them.

    `cycles` is a guess for one site.
    """
    origin = [ZERO] * rank
    *outer, (axis, size) = schedule.loops or [(0, 1)]
    counts = [*(count for _, count in outer), ceil_div(size, schedule.lanes)]
    with kernel.shared_loops(counts, math.prod(counts) * cycles) as (*counters, chunk):
        for (outer_axis, _), counter in zip(outer, counters, strict=True):
            origin[outer_axis] = counter
        if rank:
            origin[axis] = kernel.tile_start(chunk, schedule.lanes, size)
        inner_axis, inner_size = schedule.within
        along, within = np.divmod(np.arange(schedule.lanes * inner_size), inner_size)
        lanes = Site.along(origin, axis, along).lanes + Site.along(origin, inner_axis, within).lanes
        yield Site(tuple(origin), lanes)


def _replaced(origin: Sequence[Index], axis: int, coordinate: Index) -> tuple[Index, ...]:
    return *origin[:axis], coordinate, *origin[axis + 1 :]


def _combine(node: Node, a: Reg, b: Reg) -> Reg:
    if node.op in _COMBINE:
        return _COMBINE[node.op](a, b)
    return extremum(a, b, node.op == "reduce_max", node.attrs["nan_mode"])


def _across_lanes(node: Node, x: Reg) -> Reg:
    if x.lanes == 1:
        return x
    a, b, *odd = x.split(x.lanes // 2)
    total = _across_lanes(node, _combine(node, a, b))
    return _combine(node, total, odd[0]) if odd else total
