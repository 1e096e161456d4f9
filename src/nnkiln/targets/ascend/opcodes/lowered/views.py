"""Views, joins and moves. Each is nothing if its output has been given its input's very bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from nnkiln.targets.ascend.opcodes.lowered.routes import (
    along,
    bounded,
    box,
    carved,
    moved,
    need_apart,
    scratch_in,
)
from nnkiln.targets.ascend.opcodes.lowered.row import lowered
from nnkiln.targets.ascend.opcodes.requirements import (
    ATOMICS,
    is_same_place,
    need,
    need_layout,
    need_same_size,
)
from nnkiln.targets.ascend.opcodes.table import enter, instruction
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile, bits

_SOURCES = "GM|UB|L1|L0C|VECTOR_REG"
_TARGETS = "GM|UB|L1|L0A|L0B|L0AMX|L0BMX|BT|FIX_QUANT_PRE|FIX_RELU_PRE|VECTOR_REG"
_RESHAPING_COPIES = {
    ("GM", "UB"): "RESHAPE_COPY_IN",
    ("UB", "GM"): "RESHAPE_COPY_OUT",
    ("GM", "L1"): "L1_RESHAPE_COPY_IN",
    ("L0C", "GM"): "L0C_RESHAPE_COPY_OUT",
}


def _move(it: Instruction) -> list[Instruction]:
    return moved(it.inputs[0], it.output, it.outputs[1:])


def _pipes_of_move(it: Instruction) -> str:
    parts = _move(it)
    return f"{parts[0].pipes[0]}>{parts[-1].pipes[1]}" if parts else "S"


def _offset(it: Instruction) -> Sequence[int]:
    return it.attrs["offset"] or (0,) * len(it.output.shape)


def _view(it: Instruction) -> list[Instruction]:
    source = box(it.inputs[0], _offset(it), it.output.shape, is_written=False)
    return moved(source, it.output, it.outputs[1:])


def _assemble(it: Instruction) -> list[Instruction]:
    source, *earlier = it.inputs
    for tile in earlier:
        need(is_same_place(tile, it.output), "both versions of the target must have the same bytes")
    return moved(source, box(it.output, _offset(it), source.shape), it.outputs[1:])


def _view_type(it: Instruction) -> list[Instruction]:
    source, dtype = it.inputs[0], it.output.dtype
    need_layout(source, "nd")
    need(source.shape, "a tile without axes has no row to read under another type")
    *strides, step = (axis.outer for axis in source.axes)
    need(step == 1 or source.shape[-1] == 1, "the elements of a row must be adjacent")
    lengths = [count * bits(source.dtype) for count in (*strides, source.shape[-1])]
    need(not any(n % bits(dtype) for n in lengths), "its rows do not hold whole new elements")
    *strides, columns = (n // bits(dtype) for n in lengths)
    retyped = replace(source, dtype=dtype).viewed((*source.shape[:-1], columns), (*strides, 1))
    return moved(retyped, it.output, it.outputs[1:])


def _merged(tile: Tile) -> Tile:
    """The same elements in the same order, on as few axes as keep a last stride of 1."""
    shape, strides = [1], [1]
    for size, axis in reversed(list(zip(tile.shape, tile.axes, strict=True))):
        if axis.outer == shape[0] * strides[0]:
            shape[0] *= size
        elif size > 1:
            shape, strides = [size, *shape], [axis.outer, *strides]
    return tile.viewed(shape, strides)


def _dense_as(tile: Tile, shape: Sequence[int]) -> Tile:
    return tile.viewed(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _reshape(it: Instruction) -> list[Instruction]:
    (source,), (target, *scratch) = it.inputs, it.outputs
    need_same_size(it)
    if name := _RESHAPING_COPIES.get((source.memory, target.memory)):
        return [instruction(name, target, source)]
    if source.shape == target.shape:
        return _move(it)
    for tile in (source, target):
        need_layout(tile, "nd")
    source, target = _merged(source), _merged(target)
    if source.shape == target.shape:
        return moved(source, target, scratch)
    if source.memory == "UB":
        (stage,) = carved(scratch_in("GM", scratch), source)
        return [*moved(source, stage), instruction("RESHAPE_COPY_IN", target, stage)]
    if len(source.shape) == 1:
        return moved(_dense_as(source, target.shape), target, scratch)
    need(len(target.shape) == 1, "the source or the target must be free of gaps")
    return moved(source, _dense_as(target, source.shape), scratch)


def _atomic_update(it: Instruction) -> list[Instruction]:
    kind = it.attrs["atomic"]
    need(kind in ATOMICS[1:], f"atomic must be one of {', '.join(ATOMICS[1:])}, not {kind!r}")
    return moved(it.inputs[0], it.output, it.outputs[1:], kind)


def _sum_of_parts(it: Instruction) -> list[Instruction]:
    """A part that the output already holds must be the one that it starts from."""
    first, *rest = sorted(it.inputs, key=lambda tile: not is_same_place(tile, it.output))
    terms = ((first, "none"), *((tile, "add") for tile in rest))
    return bounded(
        part for tile, atomic in terms for part in moved(tile, it.output, it.outputs[1:], atomic)
    )


def _joined(it: Instruction, target: Tile, axis: int) -> list[Instruction]:
    rank = len(target.shape)
    need(-rank <= axis < rank, f"there is no axis {axis} among {rank}")
    need(all(len(tile.shape) == rank for tile in it.inputs), f"each part must have {rank} axes")
    total = sum(tile.shape[axis] for tile in it.inputs)
    need(total == target.shape[axis], f"the parts fill {total} of {target.shape[axis]} places")
    start, parts = 0, []
    for tile in it.inputs:
        parts += moved(tile, along(target, axis, start, tile.shape[axis]))
        start += tile.shape[axis]
    need_apart([target], [part.inputs[0] for part in parts])
    return parts


def _concat(it: Instruction) -> list[Instruction]:
    if not it.outputs[1:]:
        return _joined(it, it.output, it.attrs["axis"])
    (stage,) = carved(scratch_in("GM", it.outputs[1:]), it.output)
    return [*_joined(it, stage, it.attrs["axis"]), *moved(stage, it.output)]


_ANY_MOVE = f"{_TARGETS} UB? <- {_SOURCES}"
_AT = {"offset": ()}

# fmt: off
enter(
    lowered("CONVERT", "graph", "any", _pipes_of_move, _ANY_MOVE,
            "The copy between the two memories, on that copy's pipe. From GM to GM it goes in "
            "parts through the scratch tile.", _move, is_inferred=True),
    lowered("DUPLICATE", "graph", "any", _pipes_of_move, "GM UB? <- GM|UB|L1|L0C",
            "CONVERT into GM.", _move, is_inferred=True),
    lowered("REGISTER_COPY", "graph", "aiv", "V", "UB <- UB", "CONVERT within UB.", _move),
    lowered("FAKE_TRANS", "layout", "any", "MTE3", "GM UB? <- GM|UB",
            "CONVERT into or out of a layout of convolutions.", _move, is_inferred=True),
    lowered("VIEW", "graph", "any", "S", _ANY_MOVE,
            "CONVERT of the box at `offset` that has the output's shape.", _view, attrs=_AT),
    lowered("VIEW_TYPE", "graph", "any", "S", "GM|UB|L1 UB? <- GM|UB|L1",
            "CONVERT of the bytes of each row, taken as the output's type.", _view_type,
            is_inferred=True),
    lowered("RESHAPE", "graph", "any", "V", "GM|UB|L1 GM|UB? <- GM|UB|L1|L0C",
            "CONVERT of the elements in order. Padded rows of UB change their length by way of "
            "scratch in GM.", _reshape),
    lowered("ASSEMBLE", "graph", "any", "S", "GM|UB|L1 UB? <- GM|UB|L1|L0C",
            "CONVERT into the box of the output at `offset`.", _assemble, attrs=_AT),
    lowered("ASSEMBLE_SSA", "graph", "any", "MTE3", "GM <- UB GM",
            "ASSEMBLE that names its output as an input too.", _assemble, attrs=_AT,
            is_inferred=True),
    lowered("ATOMIC_RMW", "graph", "any", "MTE3", "GM UB <- GM",
            "Loads the input into the scratch tile, and stores it atomically.", _atomic_update,
            attrs={"atomic": "add"}),
    lowered("REDUCE_ACC", "graph", "aiv", "MTE2>MTE3", "GM UB <- GM...",
            "The sum of the inputs: one is copied, and the others are added atomically.",
            _sum_of_parts),
    lowered("CONCAT", "layout", "aiv", "V", "UB GM? <- UB...",
            "Copies the inputs side by side. If one would not start on 32 bytes, give scratch in "
            "GM, where they are then joined.", _concat, attrs={"axis": 0}, is_inferred=True),
    lowered("CUBE_CONCAT_C", "matmul-conv", "aic", "MTE1>FIX", "L1|GM <- L1...",
            "Copies feature maps side by side, in whole blocks of channels.",
            lambda it: _joined(it, it.output, 1), is_inferred=True),
)
# fmt: on
