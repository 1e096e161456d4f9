"""The steps of gathers, scatters and sorts."""

from __future__ import annotations

from collections.abc import Iterator

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import FLOAT32, INT32, Shape
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.context import Context, step
from nnkiln.targets.ascend.compiler.copies import box_for
from nnkiln.targets.ascend.compiler.kernel import Kernel
from nnkiln.targets.ascend.compiler.vector.tiling import shares
from nnkiln.targets.ascend.tiles import Tile

_ADDED_ATOMICALLY = ("float32", "float16", "bfloat16", "int32", "int16", "int8")
# A row, its sorted values, their indices, and room to spare.
_SORTING_BUFFERS = 4


def _dealt(chip: Chip, shape: Shape, box: Shape) -> dict[Kernel, list[tuple[Shape, Shape]]]:
    return {Kernel(chip, "aiv"): share for share in shares(chip, views.boxes(shape, box))}


def _load(kernel: Kernel, name: str, source: Tile, copies: int = 1) -> Tile:
    staged = kernel.allocate(name, "UB", source.dtype, source.shape, copies=copies)
    return kernel.emit("UB_COPY_IN", staged, source)


@step("gather")
def gather(context: Context, node: Node) -> None:
    values, indices = map(context.view, node.inputs)
    target = context.result(node.output)
    box = box_for(context.chip, target)
    if not _are_alike_in_all_batches(node.inputs[1], indices):
        box = (1, *box[1:])
    kernels = _dealt(context.chip, target.shape, box)
    for kernel, share in kernels.items():
        for (batch, row, column), (batches, rows, columns) in share:
            staged = kernel.allocate("rows", "UB", target.dtype, (batches, rows, columns), copies=2)
            table = values.part((batch, 0, column), (batches, values.shape[1], columns))
            kernel.emit("GATHER", staged, table, indices.part((batch, row), (1, rows)), axis=1)
            kernel.emit("UB_COPY_OUT", target.part((batch, row, column), staged.shape), staged)
    context.plan.stage("gather", kernels, context.comment)


def _are_alike_in_all_batches(indices: Value, view: Tile) -> bool:
    if indices.data is None:
        return not views.strides_of(view)[0]
    return bool((indices.data == indices.data[0]).all())


@step("scatter")
def scatter(context: Context, node: Node) -> None:
    """Updates may meet in a row, so each tile's worth of them is a stage, after the one before."""
    combine, dtype = node.attrs["combine"], node.output.dtype.name
    if combine != "replace" and (combine != "add" or dtype not in _ADDED_ATOMICALLY):
        raise UnsupportedError(f"no core can scatter {dtype} by {combine}")
    values, indices, updates = map(context.view, node.inputs)
    target = context.result(node.output)
    context.copy(values, target)
    if not updates.size:
        return
    batches, count, width = updates.shape
    _, most_rows, most_columns = box_for(context.chip, updates)

    def kernels(row: int, rows: int) -> Iterator[Kernel]:
        for kernel, share in _dealt(context.chip, (batches, width), (1, most_columns)).items():
            for (batch, column), (_, columns) in share:
                part = _only(target.part((batch, 0, column), (1, target.shape[1], columns)))
                new = _only(updates.part((batch, row, column), (1, rows, columns)))
                where = _load(kernel, "indices", indices.part((batch, row), (1, rows)))
                operands = part, _load(kernel, "updates", new), where
                kernel.emit("INDEX_PUT", part, *operands, accumulate=combine == "add")
            yield kernel

    for span in views.spans(count, most_rows):
        context.plan.stage("scatter", kernels(*span), context.comment)


def _only(batch: Tile) -> Tile:
    return batch.viewed(batch.shape[1:], [axis.outer for axis in batch.axes[1:]])


@step("argsort")
def argsort(context: Context, node: Node) -> None:
    (x,), chip = node.inputs, context.chip
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"the vector unit cannot do argsort of {x.dtype.name}")
    length, count = x.shape[-1], node.attrs["count"]
    if length > (longest := chip.capacities["UB"] // _SORTING_BUFFERS // x.dtype.itemsize):
        raise UnsupportedError(f"argsort's rows must fit in UB, which takes {longest} elements")
    source = context.reshaped(context.view(x), (x.type.size // length, length))
    target = context.reshaped(context.result(node.output), (source.shape[0], count))
    kernels = _dealt(chip, source.shape, (max(1, box_for(chip, source)[0] // 2), length))
    for kernel, share in kernels.items():
        for corner, (rows, _) in share:
            staged = _load(kernel, "rows", source.part(corner, (rows, length)))
            values = kernel.allocate("values", "UB", FLOAT32, (rows, count))
            places = kernel.allocate("places", "UB", INT32, (rows, count))
            kernel.emit("RADIX_SELECT", (values, places), staged, descending=True)
            kernel.emit("UB_COPY_OUT", target.part(corner, places.shape), places)
    context.plan.stage("sort", kernels, context.comment)
