"""Plans the kernel of a fused group."""

from __future__ import annotations

from dataclasses import replace

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node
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
from nnkiln.targets.native.planning.placement import (
    new_view,
)
from nnkiln.targets.native.planning.planner import Planner, step, strides_of
from nnkiln.targets.native.planning.repeats import layer_of
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.requantization import FloatScale, float_scale
from nnkiln.targets.native.schedules.across import schedule_across
from nnkiln.targets.native.schedules.contraction import schedule_contraction, with_threads
from nnkiln.targets.native.schedules.scalar_contraction import schedule_scalar
from nnkiln.targets.native.schedules.scalar_window import schedule_scalar_window
from nnkiln.targets.native.schedules.widening_window import schedule_widening_window
from nnkiln.targets.native.schedules.window import schedule_window
from nnkiln.targets.native.schedules.winograd import schedule_winograd
from nnkiln.targets.native.views import View, dense_strides


@step("composite")
def _fused(planner: Planner, node: Node) -> View:
    body, home, cpu = node.attrs["body"], planner.homes[node.output], planner.cpu
    operands = dict(zip(body.inputs, map(planner.view, node.inputs), strict=True))
    body, lines = with_lines(body, anchor_of(body)) if cpu.is_microcontroller else (body, {})
    anchor = anchor_of(body)
    scales = _float_scales(cpu, body, anchor)
    group = Group(body.nodes, operands, body.outputs[0], home, scales, lines)
    if anchor is None or OPS[anchor.op].kind is Kind.REDUCTION:
        planner.loop_nest(group, anchor)
        return home

    def operand(position: int) -> View:
        return operands.get(anchor.inputs[position]) or planner.view(anchor.inputs[position])

    x = planner.demanded(operand(0), anchor)
    if OPS[anchor.op].kind is Kind.WINDOW:
        window = problems.window(cpu, anchor, x)
        by_vectors = schedule_widening_window if cpu.is_microcontroller else schedule_window
        if cpu.is_scalar or not (tiling := by_vectors(cpu, window, home.shape)):
            with planner.kernel(tile := schedule_scalar_window(cpu, window, home.shape)) as kernel:
                emit_scalar_window(kernel, group, anchor, window, tile)
            return home
        with planner.kernel(tiling) as kernel:
            emit_window(kernel, group, anchor, window, tiling)
        return home
    if anchor.op == "matmul":
        right = _by_steps(planner, operand(1), problems.choose_dot(cpu, anchor).depth)
        problem = problems.matrix_product(cpu, anchor, x, right)
    else:
        problem = problems.convolution(cpu, anchor, x)
    if planner.repeat(layer := layer_of(group, (problem.x, problem.weights, problem.bias))):
        return home
    epilogue = replace(group, nodes=tuple(each for each in group.nodes if each is not anchor))
    strides = strides_of(epilogue, len(home.shape))
    if cpu.is_scalar:
        tiles = schedule_scalar(cpu, problem, strides, len(epilogue.nodes))
        with planner.kernel(tiles, layer) as kernel:
            emit_scalar_contraction(kernel, group, anchor, problem, tiles)
        return home
    if problem.dot.across:
        schedule = schedule_across(cpu, problem)
    else:
        schedule = schedule_contraction(cpu, problem, strides)
    faster = schedule_winograd(cpu, anchor, problem, schedule)
    schedule = with_threads(cpu, problem, schedule)
    with planner.kernel(faster or schedule, layer) as kernel:
        if faster:
            emit_winograd(kernel, group, anchor, problem, faster)
        else:
            emit_contraction(kernel, group, anchor, problem, schedule)
    return home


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
