"""Copies between views of GM, through the vector cores' UB."""

from __future__ import annotations

import math

from nnkiln.ir.sizes import rounded_up
from nnkiln.ir.types import Shape
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.kernel import Kernel
from nnkiln.targets.ascend.compiler.plan import Plan
from nnkiln.targets.ascend.tiles import Tile, per_block

# Starting a task takes about as long as moving this much.
_LEAST_BYTES = 16 << 10


def copy(plan: Plan, source: Tile, target: Tile, comment: str = "") -> None:
    """The source is broadcast to the target's shape."""
    if not target.size:
        return
    source, target = views.merged(views.broadcast(source, target.shape), target)
    boxes = list(views.boxes(target.shape, box_for(plan.chip, target)))
    kernels = [Kernel(plan.chip, "aiv") for _ in boxes[: plan.chip.cores["aiv"]]]
    for number, (corner, shape) in enumerate(boxes):
        kernel = kernels[number * len(kernels) // len(boxes)]
        staged = kernel.allocate("staged", "UB", target.dtype, shape, copies=2)
        kernel.emit("UB_COPY_IN", staged, source.part(corner, shape))
        kernel.emit("UB_COPY_OUT", target.part(corner, shape), staged)
    plan.stage("copy", kernels, comment)


def box_for(chip: Chip, tile: Tile) -> Shape:
    """A core's share, or as much as half of UB holds."""
    *outer, columns = tile.shape
    row = rounded_up(columns, per_block(tile.dtype))
    most = chip.capacities["UB"] // 2 // tile.dtype.itemsize
    share = max(math.prod(outer) * row // chip.cores["aiv"], _LEAST_BYTES // tile.dtype.itemsize)
    room = min(most, rounded_up(share, per_block(tile.dtype)))
    box, room = [min(columns, room)], room // row
    for size in reversed(outer):
        box.insert(0, max(1, min(size, room)))
        room //= size
    return tuple(box)
