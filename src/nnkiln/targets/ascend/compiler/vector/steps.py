"""The step of a chain. Importing it enters all the rules and steps of the vector cores."""

from __future__ import annotations

import functools

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Node, Value
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.context import Context, step
from nnkiln.targets.ascend.compiler.kernel import Overflow
from nnkiln.targets.ascend.compiler.vector import indexing, rules  # noqa: F401 - for the tables
from nnkiln.targets.ascend.compiler.vector.demands import Span
from nnkiln.targets.ascend.compiler.vector.emitter import emit_task
from nnkiln.targets.ascend.compiler.vector.lowering import lower
from nnkiln.targets.ascend.compiler.vector.tiling import shares, tilings
from nnkiln.targets.ascend.tiles import Tile


@step("chain")
def chain(context: Context, node: Node) -> None:
    lowered = lower(node.attrs["body"], node.attrs["ranges"], context.view)
    target = context.reshaped(context.result(node.output), lowered.shape)

    @functools.cache
    def source(value: Value) -> Tile:
        return lowered.sources.get(value) or context.view(value)

    for tiling in tilings(context.chip, lowered.graph, lowered.shape):
        boxes = [tuple(map(Span, *each)) for each in views.boxes(lowered.shape, tiling.box)]
        kernels = (
            emit_task(context.chip, lowered.graph, share, source, target)
            for share in shares(context.chip, boxes)
        )
        try:
            return context.plan.stage("vector", kernels, context.comment)
        except Overflow:
            continue
    ops = ", ".join(dict.fromkeys(each.op for each in node.attrs["body"].nodes))
    raise UnsupportedError(f"the smallest tile of {ops} does not fit in UB")
