"""Plans the kernel of a fused group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.passes.fusion import anchor_of
from nnkiln.passes.ranges import reach_of_sums
from nnkiln.targets.native import problems
from nnkiln.targets.native.emitters.contraction import emit_contraction
from nnkiln.targets.native.emitters.scalar_contraction import emit_scalar_contraction
from nnkiln.targets.native.emitters.scalar_window import emit_scalar_window
from nnkiln.targets.native.emitters.scope import Group
from nnkiln.targets.native.emitters.window import emit_window
from nnkiln.targets.native.emitters.winograd import emit_winograd
from nnkiln.targets.native.integer_lines import with_lines
from nnkiln.targets.native.planning.placement import new_view
from nnkiln.targets.native.planning.planner import Planner, step, strides_of
from nnkiln.targets.native.planning.repeats import layer_of
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.requantization import FloatScale, float_scale
from nnkiln.targets.native.schedules.across import schedule_across
from nnkiln.targets.native.schedules.contraction import (
    ContractionSchedule,
    schedule_contraction,
    with_threads,
)
from nnkiln.targets.native.schedules.scalar_contraction import ScalarSchedule, schedule_scalar
from nnkiln.targets.native.schedules.scalar_window import schedule_scalar_window
from nnkiln.targets.native.schedules.widening_window import schedule_widening_window
from nnkiln.targets.native.schedules.window import schedule_window
from nnkiln.targets.native.schedules.winograd import WinogradSchedule, schedule_winograd
from nnkiln.targets.native.views import View, dense_strides


@step("composite")
def _fused(planner: Planner, node: Node) -> View:
    body, home, cpu = node.attrs["body"], planner.homes[node.output], planner.cpu
    operands = dict(zip(body.inputs, map(planner.view, node.inputs), strict=True))
    body, lines = with_lines(body, anchor_of(body)) if cpu.is_microcontroller else (body, {})
    anchor = anchor_of(body)
    scales = _float_scales(cpu, body, anchor)
    group = Group(body.nodes, operands, body.outputs[0], home, scales, lines)
    if anchor is None or (kind := OPS[anchor.op].kind) is Kind.REDUCTION:
        planner.loop_nest(group, anchor)
    else:
        x = planner.demanded(_operand(planner, group, anchor.inputs[0]), anchor)
        _BY_ANCHOR[kind](planner, group, anchor, x)
    return home


def _operand(planner: Planner, group: Group, value: Value) -> View:
    return group.operands.get(value) or planner.view(value)


def _window(planner: Planner, group: Group, anchor: Node, x: View) -> None:
    cpu, shape = planner.cpu, group.destination.shape
    window = problems.window(cpu, anchor, x)
    by_vectors = schedule_widening_window if cpu.is_microcontroller else schedule_window
    if not cpu.is_scalar and (tiling := by_vectors(cpu, window, shape)):
        with planner.kernel(tiling) as kernel:
            emit_window(kernel, group, anchor, window, tiling)
    else:
        with planner.kernel(tile := schedule_scalar_window(cpu, window, shape)) as kernel:
            emit_scalar_window(kernel, group, anchor, window, tile)


def _contraction(planner: Planner, group: Group, anchor: Node, x: View) -> None:
    cpu = planner.cpu
    if anchor.op == "matmul":
        right = _operand(planner, group, anchor.inputs[1])
        right = _by_steps(planner, right, problems.choose_dot(cpu, anchor).depth)
        problem = problems.matrix_product(cpu, anchor, x, right)
    else:
        problem = problems.convolution(cpu, anchor, x)
    if not planner.repeat(layer := layer_of(group, (problem.x, problem.weights, problem.bias))):
        schedule = _contraction_schedule(cpu, group, anchor, problem)
        with planner.kernel(schedule, layer) as kernel:
            _CONTRACTION_EMITTERS[type(schedule)](kernel, group, anchor, problem, schedule)


def _contraction_schedule(
    cpu: Processor, group: Group, anchor: Node, problem: problems.Contraction
) -> ScalarSchedule | WinogradSchedule | ContractionSchedule:
    epilogue = replace(group, nodes=tuple(each for each in group.nodes if each is not anchor))
    strides = strides_of(epilogue, len(group.destination.shape))
    if cpu.is_scalar:
        return schedule_scalar(cpu, problem, strides, len(epilogue.nodes))
    if problem.dot.across:
        direct = schedule_across(cpu, problem)
    else:
        direct = schedule_contraction(cpu, problem, strides)
    return schedule_winograd(cpu, anchor, problem, direct) or with_threads(cpu, problem, direct)


_BY_ANCHOR = {Kind.WINDOW: _window, Kind.CONTRACTION: _contraction}
_CONTRACTION_EMITTERS: dict[type, Callable[..., None]] = {
    ScalarSchedule: emit_scalar_contraction,
    WinogradSchedule: emit_winograd,
    ContractionSchedule: emit_contraction,
}


def _float_scales(cpu: Processor, body: Graph, anchor: Node | None) -> dict[Node, FloatScale]:
    scales = {}
    for node in body.nodes:
        if node.op == "rescale" and cpu.has_fma and not cpu.is_microcontroller:
            follows_anchor = anchor and node.inputs[0] is anchor.output
            reach = reach_of_sums(anchor) if anchor and follows_anchor else None
            if scale := float_scale(node, reach):
                scales[node] = scale
    return scales


def _by_steps(planner: Planner, right: View, depth: int) -> View:
    """[batch, depth, column] as [batch, step, column, depth of a step], the last two dense."""
    batch, rows, columns = right.shape
    split = right.reshaped((batch, rows // depth, depth, columns))
    assert split is not None
    view = split.transposed((0, 1, 3, 2))
    if view.strides[2:] == dense_strides(view.shape)[2:] and not view.encoding.offset:
        return view
    return planner.copy(view, new_view(view.dtype, view.shape))
