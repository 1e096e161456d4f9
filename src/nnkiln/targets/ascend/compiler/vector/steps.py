"""The steps of the vector cores."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeVar

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Node, Value
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.context import Context, step
from nnkiln.targets.ascend.compiler.copies import box_for
from nnkiln.targets.ascend.compiler.kernel import Kernel, Overflow
from nnkiln.targets.ascend.compiler.vector import rules  # noqa: F401 - it enters its rules
from nnkiln.targets.ascend.compiler.vector.demands import Span
from nnkiln.targets.ascend.compiler.vector.emitter import emit_task
from nnkiln.targets.ascend.compiler.vector.lowering import lower
from nnkiln.targets.ascend.compiler.vector.tiling import tilings
from nnkiln.targets.ascend.tiles import Tile

_T = TypeVar("_T")


def _shares(context: Context, items: Sequence[_T]) -> list[Sequence[_T]]:
    """Neighbours stay on one core."""
    count = min(len(items), context.chip.cores["aiv"])
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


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
            for share in _shares(context, boxes)
        )
        try:
            return context.plan.stage("vector", kernels, context.comment)
        except Overflow:
            continue
    ops = ", ".join(dict.fromkeys(each.op for each in node.attrs["body"].nodes))
    raise UnsupportedError(f"the smallest tile of {ops} does not fit in UB")


@step("gather")
def gather(context: Context, node: Node) -> None:
    values, indices = map(context.view, node.inputs)
    if indices.dtype.name not in ("int32", "uint32", "int64"):
        raise UnsupportedError(f"gather needs indices of 32 or 64 bits, not {indices.dtype.name}")
    target, axis = context.result(node.output), 1
    # Where all batches share their indices, one instruction serves many of them.
    is_shared = _is_one_row(node.inputs[1], indices)
    box = box_for(context.chip, target)
    kernels = []
    for share in _shares(
        context, list(views.boxes(target.shape, box if is_shared else (1, *box[1:])))
    ):
        kernels.append(kernel := Kernel(context.chip, "aiv"))
        for (batch, row, column), (batches, rows, columns) in share:
            staged = kernel.allocate("rows", "UB", target.dtype, (batches, rows, columns), copies=2)
            table = values.part((batch, 0, column), (batches, values.shape[axis], columns))
            kernel.emit("GATHER", staged, table, indices.part((batch, row), (1, rows)), axis=axis)
            kernel.emit("UB_COPY_OUT", target.part((batch, row, column), staged.shape), staged)
    context.plan.stage("gather", kernels, context.comment)


def _is_one_row(indices: Value, view: Tile) -> bool:
    if indices.data is None:
        return not views.strides_of(view)[0]
    return bool((indices.data == indices.data[0]).all())
