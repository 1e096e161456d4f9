"""Sorts, searches and scatters in the forms that they have before tiling."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from nnkiln.core.ops import REQUIRED
from nnkiln.ir.sizes import rounded_up
from nnkiln.targets.ascend.opcodes.lowered.routes import carved, moved, need_apart, scratch_in
from nnkiln.targets.ascend.opcodes.lowered.row import lowered
from nnkiln.targets.ascend.opcodes.requirements import need, need_layout, need_shape
from nnkiln.targets.ascend.opcodes.sorting import GROUP, RECORD_BYTES
from nnkiln.targets.ascend.opcodes.table import enter, instruction
from nnkiln.targets.ascend.opcodes.vector_rules import checked_axis
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile


def _renamed(name: str) -> Callable[[Instruction], list[Instruction]]:
    return lambda it: [instruction(name, it.outputs, *it.inputs, **it.attrs)]


def _records_for(values: Tile, count: int) -> Tile:
    return replace(
        values, shape=(*values.shape[:-1], count * RECORD_BYTES // values.dtype.itemsize)
    )


def _top_k(it: Instruction) -> list[Instruction]:
    (source,), (values, indices, *scratch) = it.inputs, it.outputs
    algorithm, descending = it.attrs["algorithm"], it.attrs["descending"]
    need(algorithm in ("merge", "radix"), f"algorithm must be merge or radix, not {algorithm!r}")
    if algorithm == "radix":
        return [instruction("RADIX_SELECT", it.outputs, source, descending=descending)]
    need(source.shape and values.shape, "a tile without axes cannot be sorted")
    length, kept = source.shape[-1], values.shape[-1]
    need(kept <= length, f"a row of {length} has no {kept} values to keep")
    need_shape(indices, values.shape)
    sizes = (rounded_up(length, GROUP), kept)
    groups, best = carved(scratch_in("UB", scratch), *(_records_for(source, n) for n in sizes))
    need_apart([values, indices, groups, best], [])
    return [
        instruction("BITSORT", groups, source, descending=descending),
        instruction("MRGSORT", best, groups),
        instruction("EXTRACT", values, best, descending=descending),
        instruction("EXTRACT", indices, best, indices=True),
    ]


def _indices_alone(name: str, it: Instruction, **attrs: object) -> list[Instruction]:
    """`name` gives values too, and those go to the scratch tile."""
    indices, scratch = it.outputs
    (values,) = carved(scratch_in("UB", [scratch]), replace(indices, dtype=it.inputs[0].dtype))
    need_apart([indices, values], [])
    return [instruction(name, (values, indices), *it.inputs, **attrs)]


def _search(extreme: str, it: Instruction) -> list[Instruction]:
    axis = checked_axis(it)
    if axis == len(it.inputs[0].shape) - 1:
        return _indices_alone(f"ROWARG{extreme}WITHVALUE_SINGLE", it)
    return _indices_alone(f"ROWARG{extreme}WITHVALUE_LINE", it, axis=axis)


def _axis_last(tile: Tile, axis: int) -> Tile:
    need_layout(tile, "nd")
    order = [*(other for other in range(len(tile.shape)) if other != axis), axis]
    return tile.viewed([tile.shape[i] for i in order], [tile.axes[i].outer for i in order])


def _sort_in_gm(it: Instruction) -> list[Instruction]:
    axis = checked_axis(it)
    for tile in it.outputs[:2]:
        need_shape(tile, it.inputs[0].shape)
    need_apart(it.outputs[:2], [])
    source, *results = (_axis_last(tile, axis) for tile in (*it.inputs, *it.outputs[:2]))
    loaded, values, indices = carved(scratch_in("UB", it.outputs), source, *results)
    return [
        *moved(source, loaded),
        instruction("SORT", (values, indices), loaded, descending=it.attrs["descending"]),
        *moved(values, results[0]),
        *moved(indices, results[1]),
    ]


def _update_rows(it: Instruction) -> list[Instruction]:
    """SCATTER wants an index for each element, so that of a row is repeated by strides of 0."""
    rows, indices = it.inputs
    need(rows.shape, "a tile without axes has no rows")
    need_layout(indices, "nd")
    need_shape(indices, rows.shape[:1])
    need_shape(rows, (rows.shape[0], *it.output.shape[1:]))
    spread = indices.viewed(rows.shape, (indices.axes[0].outer, *[0] * (len(rows.shape) - 1)))
    return [instruction("SCATTER", it.output, it.output, spread, rows)]


_ORDER = {"descending": True}

# fmt: off
enter(
    lowered("TOPK", "sort-topk", "any", "V", "UB UB UB? <- UB",
            "The first values of each sorted row, as many as the results hold, and their indices. "
            "The algorithm is radix, or merge with scratch for the records.",
            _top_k, attrs={**_ORDER, "algorithm": "merge"}),
    lowered("ARGSORT", "sort-topk", "any", "V", "UB UB <- UB",
            "The indices that SORT gives. The second output is scratch for its values.",
            lambda it: _indices_alone("SORT", it, **it.attrs), attrs=_ORDER),
    lowered("SORT_UB", "sort-topk", "any", "S>V", "GM GM UB <- GM",
            "SORT along any axis of a tile in GM. The scratch tile holds it and both results.",
            _sort_in_gm, attrs={**_ORDER, "axis": -1}),
    *(
        lowered(f"ROWARG{extreme}_SINGLE", "reduce-scan", "aiv", "V", "UB UB <- UB",
                f"The first index of the {word} value along `axis`. The second output is scratch.",
                functools.partial(_search, extreme), attrs={"axis": -1})
        for extreme, word in (("MAX", "largest"), ("MIN", "smallest"))
    ),
    lowered("GATHER_MASK_BUILDIN", "gather-scatter", "aiv", "V", "UB <- UB", "GATHER_MASK.",
            _renamed("GATHER_MASK"), attrs={"pattern": REQUIRED}),
    lowered("SCATTER_SCALAR", "gather-scatter", "any", "S", "UB <- UB UB",
            "A SCATTER_ELEMENT that assigns.", _renamed("SCATTER_ELEMENT"),
            attrs={"axis": 0, "scalar": 0.0}, is_inferred=True),
    lowered("SCATTER_UPDATE", "gather-scatter", "any", "S", "UB <- UB UB",
            "Each row of the first input replaces the row of the output that the second names.",
            _update_rows, is_inferred=True),
)
# fmt: on
