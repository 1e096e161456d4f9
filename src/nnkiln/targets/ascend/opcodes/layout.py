"""Transposes, broadcasts and changes of layout on the vector cores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.copies import move
from nnkiln.targets.ascend.opcodes.requirements import integers, need, need_rank, need_shape
from nnkiln.targets.ascend.opcodes.table import Opcode, enter
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import per_block

_row = functools.partial(move, family="layout")


def _given_order(it: Instruction) -> tuple[int, ...]:
    rank = len(it.inputs[0].shape)
    order = integers(it, "perm", rank, 0, rank - 1)
    need(len(set(order)) == rank, f"perm must name each axis once, not {list(order)}")
    return order


def _swapped(it: Instruction) -> tuple[int, ...]:
    rank = len(it.inputs[0].shape)
    need(rank >= 2, "a transpose needs two axes")
    first, second = integers(it, "axes", 2, -rank, rank - 1) if it.attrs else (-2, -1)
    order = list(range(rank))
    order[first], order[second] = order[second], order[first]
    return tuple(order)


def _reordering(
    name: str, route: str, meaning: str, order: Callable[[Instruction], tuple[int, ...]], **row: Any
) -> Opcode:
    def rule(it: Instruction) -> None:
        need_shape(it.output, [it.inputs[0].shape[axis] for axis in order(it)])

    def cost(chip: Chip, it: Instruction) -> float:
        """What is moved at once is the last axes that stay in their places."""
        source, axes = it.inputs[0], order(it)
        moved = max((i + 1 for i, axis in enumerate(axes) if axis != i), default=0)
        runs = math.prod(it.output.shape[:moved])
        return costs.transfer_cycles(chip, source.memory, it.output.memory, source.nbytes, runs)

    def arrange(it: Instruction, values: Array) -> Array:
        return values.transpose(order(it))

    fields: dict[str, Any] = {"cost": cost} | row
    return _row(name, route, meaning, rule=rule, arrange=arrange, **fields)


def _can_expand(it: Instruction) -> None:
    source, target = it.inputs[0].shape, it.output.shape
    need_rank(it.output, len(source))
    fits = all(size in (1, full) for size, full in zip(source, target, strict=True))
    need(fits, f"the shape {list(source)} does not expand to {list(target)}")


def _expand(it: Instruction, values: Array) -> Array:
    return np.broadcast_to(values, it.output.shape)


def _block_for_each(it: Instruction) -> None:
    source, rows = it.inputs[0], it.output.shape[:-1]
    need_shape(it.output, (*rows, per_block(source.dtype)))
    need(math.prod(rows) == source.size, f"{source.size} values cannot fill {math.prod(rows)} rows")


def _fill_blocks(it: Instruction, values: Array) -> Array:
    return _expand(it, values.reshape(*it.output.shape[:-1], 1))


def _value_for_each(it: Instruction) -> None:
    shape = it.inputs[0].shape
    need(shape and shape[-1], "the source has no rows, or empty ones")
    rows = math.prod(shape[:-1])
    need(it.output.size == rows, f"{rows} rows cannot fill {it.output.size} elements")


def _first_of_rows(it: Instruction, values: Array) -> Array:
    return values[..., 0].reshape(it.output.shape)


_IN_UB, _LOAD, _STORE = "UB nd > UB nd", "GM nd > UB nd", "UB nd > GM nd"
_COPY: dict[str, Any] = {"pipes": "V", "cost": costs.vector("copy")}
_SWAP: dict[str, Any] = {"core": "any", "attrs": {"axes": (-2, -1)}}
_PERMUTE: dict[str, Any] = {"pipes": "S>MTE2", "attrs": {"perm": REQUIRED}}
REPACKINGS = {
    "NCHW2NC1HWC0": ("nd", "nc1hwc0"),
    "NCHW2Fractal_Z": ("nd", "fractal_z"),
    "NC1HWC02NCHW": ("nc1hwc0", "nd"),
    "NCDHW2NDC1HWC0": ("nd", "ndc1hwc0"),
    "NCDHW2FRACTAL_Z_3D": ("nd", "fractal_z_3d"),
    "NDC1HWC02NCDHW": ("ndc1hwc0", "nd"),
}

# fmt: off
enter(
    _reordering("TRANSPOSE_MOVEIN", _LOAD, "Loads a tile with two of its axes exchanged.",
                _swapped, **_SWAP),
    _reordering("TRANSPOSE_MOVEOUT", _STORE, "Stores a tile with two of its axes exchanged.",
                _swapped, **_SWAP),
    _reordering("TRANSPOSE_VNCHWCONV", _IN_UB, "Exchanges the last two axes.", _swapped,
                core="any", pipes="V", scratch=True, cost=costs.vector("transpose")),
    _reordering("PERMUTE", _LOAD, "Loads a tile whose axis i is axis perm[i] of the source.",
                _given_order, **_PERMUTE),
    _reordering("PERMUTE_ELEMENT", _LOAD, "PERMUTE, one element at a time.",
                _given_order, cost=costs.scalar(), **_PERMUTE),
    _row("EXPAND", _IN_UB, "Copies along the axes of size 1 until the output is full.",
         rule=_can_expand, arrange=_expand, **_COPY),
    _row("BRCB", _IN_UB, "Makes a row of 32 bytes out of copies of each value.",
         rule=_block_for_each, arrange=_fill_blocks, **_COPY),
    _row("COMPACT", _IN_UB, "Keeps the first value of each row.",
         rule=_value_for_each, arrange=_first_of_rows, pipes="V", cost=costs.vector("transpose")),
    _row("UB_COPY_ND2NZ", "UB nd > UB nz", "Cuts rows into fractals.", is_inferred=True, **_COPY),
    *(
        _row(name, f"UB {source} > GM {target}",
             f"Stores a tile of the layout {source} in the layout {target}.",
             core="any", scratch=True, is_inferred=True)
        for name, (source, target) in REPACKINGS.items()
    ),
)
# fmt: on
