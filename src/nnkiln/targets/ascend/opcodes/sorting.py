"""Sorting along the last axis.

A record takes 8 bytes of a tile of floats: the value in the first four, and then a u32 index.
Among equal values the smaller index comes first. NaN comes before all numbers in either direction,
so that it never falls behind the padding.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.errors import ExecutionError
from nnkiln.ir.sizes import ceil_div, rounded_up
from nnkiln.ir.types import Array, DType
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.indexing import expect, expect_like, need_count
from nnkiln.targets.ascend.opcodes.requirements import need
from nnkiln.targets.ascend.opcodes.table import Opcode, enter
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile

GROUP = 32  # the records that the vector unit sorts at once
RECORD_BYTES = 8
_FAMILY = "sort-topk"
_VALUES, _INDICES = ("f16", "f32"), ("i32", "u32")


def _record(dtype: DType) -> DType:
    return np.dtype({"names": ["value", "index"], "formats": [dtype, "u4"], "offsets": [0, 4]})


def _packed(values: Array, indices: Array) -> Array:
    records = np.zeros(values.shape, _record(values.dtype))
    records["value"], records["index"] = values, indices
    return records.view(values.dtype)


def _unpacked(data: Array) -> tuple[Array, Array]:
    records = np.ascontiguousarray(data).view(_record(data.dtype))
    return records["value"], records["index"]


def _sorted(values: Array, indices: Array, descending: bool = True) -> tuple[Array, Array]:
    indices = np.broadcast_to(indices, values.shape)
    order = np.lexsort((indices, -values if descending else values, ~np.isnan(values)))
    return np.take_along_axis(values, order, -1), np.take_along_axis(indices, order, -1)


def _expect_values(tile: Tile) -> int:
    expect(tile, "the values", _VALUES)
    need(tile.shape, "a tile without axes cannot be sorted")
    return tile.shape[-1]


def _expect_records(tile: Tile, model: Tile) -> int:
    """With the model's type and rows. Returns how many a row has."""
    count, rest = divmod(_expect_values(tile) * tile.dtype.itemsize, RECORD_BYTES)
    need(not rest, f"a row of records is a multiple of {RECORD_BYTES} bytes")
    expect_like(tile, "a tile of records", model, (*model.shape[:-1], tile.shape[-1]))
    return count


def _records_in(tile: Tile) -> int:
    return tile.shape[-1] * tile.dtype.itemsize // RECORD_BYTES


def _first_index(it: Instruction) -> int:
    if "tile_number" in it.attrs:
        return int(it.attrs["tile_number"]) * it.inputs[0].shape[-1]
    return int(it.attrs.get("start_index", 0))


def _verify_numbering(it: Instruction, count: int) -> None:
    for key in it.attrs.keys() & {"start_index", "tile_number"}:
        need_count(it, key, 0)
    need(_first_index(it) + count <= 2**31, "the indices do not fit 31 bits")


def _verify_groups(_: Chip, it: Instruction) -> None:
    count = rounded_up(_expect_values(it.inputs[0]), GROUP)
    found = _expect_records(it.output, it.inputs[0])
    need(found == count, f"a row of the result must hold {count} records, not {found}")
    _verify_numbering(it, count)


def _sort_groups(it: Instruction, source: Array) -> Array:
    *rows, length = source.shape
    values = np.full((*rows, rounded_up(length, GROUP)), -np.inf, source.dtype)
    values[..., :length] = source if it.attrs.get("descending", True) else -source
    indices = _first_index(it) + np.arange(values.shape[-1]).reshape(-1, GROUP)
    return _packed(*_sorted(values.reshape(*rows, -1, GROUP), indices)).reshape(*rows, -1)


def _verify_merge(_: Chip, it: Instruction) -> None:
    count = sum(_expect_records(tile, it.inputs[0]) for tile in it.inputs)
    kept = _expect_records(it.output, it.inputs[0])
    need(kept <= count, f"{count} records cannot fill a result of {kept}")
    if "run" in it.attrs:
        need_count(it, "run")
    if "first_run" in it.attrs:
        need_count(it, "first_run", 0, count)


def _run_starts(it: Instruction, count: int) -> Array:
    if "run" in it.attrs:
        return np.arange(0, count, it.attrs["run"])
    if "first_run" in it.attrs:
        return np.array([it.attrs["first_run"]])
    return np.cumsum([_records_in(tile) for tile in it.inputs])


def _merge_runs(it: Instruction, *lists: Array) -> Array:
    """The hardware trusts that each run is in order, and gives nonsense if one is not."""
    values, indices = _unpacked(np.concatenate(lists, -1))
    rising = np.nonzero(values[..., 1:] > values[..., :-1])[-1] + 1
    if (unsorted := np.setdiff1d(rising, _run_starts(it, values.shape[-1]))).size:
        raise ExecutionError(f"a run is not sorted: record {unsorted[0]} exceeds the one before")
    return _packed(*(each[..., : _records_in(it.output)] for each in _sorted(values, indices)))


def _verify_extract(_: Chip, it: Instruction) -> None:
    (records,) = it.inputs
    count = _expect_records(records, records)
    need(it.output.shape, "the result needs an axis")
    kept = count if it.opcode.name == "EXTRACT_SINGLE" else min(it.output.shape[-1], count)
    if it.attrs["indices"]:
        expect(it.output, "the result", _INDICES, (*records.shape[:-1], kept))
    else:
        expect_like(it.output, "the result", records, (*records.shape[:-1], kept))


def _extract(it: Instruction, records: Array) -> Array:
    values, indices = (each[..., : it.output.shape[-1]] for each in _unpacked(records))
    if it.attrs["indices"]:
        return indices
    return values if it.attrs.get("descending", True) else -values


def _verify_sort(_: Chip, it: Instruction) -> None:
    (source,), (values, indices, *_scratch) = it.inputs, it.outputs
    kept = count = _expect_values(source)
    if it.opcode.name == "RADIX_SELECT":
        kept = min(_expect_values(values), count)
    expect_like(values, "the sorted values", source, (*source.shape[:-1], kept))
    expect(indices, "the indices", _INDICES, values.shape)
    _verify_numbering(it, count)


def _sort(it: Instruction, source: Array) -> tuple[Array, ...]:
    indices = _first_index(it) + np.arange(source.shape[-1])
    results = _sorted(source, indices, it.attrs["descending"])
    return tuple(each[..., : it.output.shape[-1]] for each in results)


def _verify_pairs(_: Chip, it: Instruction) -> None:
    values, indices = it.inputs[:2]
    count = _expect_values(values)
    expect(indices, "the indices", _INDICES, values.shape)
    for position, tile in enumerate((*it.inputs, *it.outputs[: len(it.inputs)])):
        expect_like(tile, *(("the indices", indices) if position % 2 else ("the values", values)))
    if not it.attrs.get("full_sort", True):
        need(count.bit_count() == 1, f"a bitonic row's length is a power of 2, unlike {count}")


def _compare_swap(it: Instruction, *operands: Array) -> tuple[Array, ...]:
    pairs = np.stack(operands[::2], -1), np.stack(operands[1::2], -1)
    values, indices = _sorted(*pairs, it.attrs["descending"])
    return values[..., 0], indices[..., 0], values[..., 1], indices[..., 1]


def _bitonic_merge(it: Instruction, values: Array, indices: Array) -> tuple[Array, ...]:
    if it.attrs["full_sort"]:
        return _sorted(values, indices, it.attrs["descending"])
    shape = values.shape
    for stage in range(1, shape[-1].bit_length()):
        halves = [
            each.reshape(-1, 2, shape[-1] >> stage).swapaxes(1, 2) for each in (values, indices)
        ]
        ordered = _sorted(halves[0], halves[1], it.attrs["descending"])
        values, indices = (each.swapaxes(1, 2).reshape(shape) for each in ordered)
    return values, indices


def _cost_of_merging(_: Chip, it: Instruction) -> float:
    """Each pass merges four runs into one."""
    count = sum(map(_records_in, it.inputs))
    runs = ceil_div(count, it.attrs["run"]) if "run" in it.attrs else 2
    passes = max(1, ((runs - 1).bit_length() + 1) // 2)
    return passes * costs.vector_cycles("merge", sum(tile.nbytes for tile in it.inputs))


_ORDER = {"descending": True}
_GROUPING: dict[str, Any] = {
    "compute": _sort_groups,
    "verify": _verify_groups,
    "cost": costs.vector("sort"),
}
_MERGING: dict[str, Any] = {
    "compute": _merge_runs,
    "verify": _verify_merge,
    "cost": _cost_of_merging,
}
_EXTRACTING: dict[str, Any] = {
    "compute": _extract,
    "verify": _verify_extract,
    "cost": costs.vector("copy"),
}
_SORTING: dict[str, Any] = {
    "compute": _sort,
    "verify": _verify_sort,
    "cost": costs.vector("sort", "merge"),
}

# fmt: off
enter(
    Opcode("BITSORT", _FAMILY, "any", "S>V", "UB", "UB UB?",
           "Makes a record of each value, numbered from start_index, and sorts each 32 from the "
           "largest down. Padding sorts last. Unless descending, the records hold negated values.",
           {**_ORDER, "start_index": 0}, **_GROUPING),
    Opcode("TOPK_SORT", _FAMILY, "aiv", "V", "UB", "UB UB?",
           "As a descending BITSORT, numbered as if tile_number rows of this length came before.",
           {"tile_number": 0}, **_GROUPING),
    Opcode("MRGSORT", _FAMILY, "any", "V", "UB", "UB UB?",
           "Merges a row of sorted runs, each of `run` records, and keeps as many of the largest "
           "as the result holds.",
           {"run": GROUP}, **_MERGING),
    Opcode("TOPK_MERGE", _FAMILY, "aiv", "V", "UB", "UB",
           "As MRGSORT, with no scratch.",
           {"run": GROUP}, **_MERGING),
    Opcode("TILEDMRGSORT", _FAMILY, "any", "V", "UB UB UB? UB?", "UB UB?",
           "As MRGSORT, where each operand is one run.",
           **_MERGING),
    Opcode("TWOTILEMRGSORT", _FAMILY, "any", "V", "UB", "UB",
           "As MRGSORT, of a run of first_run records and another that takes the rest of the row.",
           {"first_run": REQUIRED}, **_MERGING),
    Opcode("EXTRACT", _FAMILY, "any", "V", "UB", "UB",
           "The values, or the indices, of as many of the first records as the result holds. "
           "Unless descending, values are negated back.",
           {**_ORDER, "indices": False}, **_EXTRACTING),
    Opcode("EXTRACT_SINGLE", _FAMILY, "any", "V", "UB", "UB",
           "As EXTRACT, of every record.",
           {**_ORDER, "indices": False}, is_inferred=True, **_EXTRACTING),
    Opcode("TOPK_EXTRACT", _FAMILY, "aiv", "V", "UB", "UB",
           "As a descending EXTRACT.",
           {"indices": False}, **_EXTRACTING),
    Opcode("SORT", _FAMILY, "aiv", "V", "UB", "UB UB UB?",
           "Each row in order, and in a second tile where its values were, from start_index.",
           {**_ORDER, "start_index": 0}, **_SORTING),
    Opcode("RADIX_SELECT", _FAMILY, "any", "V", "UB", "UB UB UB?",
           "As SORT, but keeps only as many of the first as the results hold.",
           _ORDER, **_SORTING),
    Opcode("COMPARE_SWAP", _FAMILY, "aiv", "V", "UB UB UB UB", "UB UB UB UB",
           "Takes values and indices twice. At each place, the pair that sorts first goes to the "
           "first two results, and the other to the last two.",
           _ORDER, compute=_compare_swap, verify=_verify_pairs,
           cost=costs.vector("compare", "select", "select", "select", "select")),
    Opcode("MERGE", _FAMILY, "aiv", "V", "UB UB", "UB UB UB?",
           "Passes values and their indices through a bitonic merger, which sorts a row that "
           "rises and then falls, or the reverse. With full_sort it sorts any row.",
           {**_ORDER, "full_sort": False}, compute=_bitonic_merge, verify=_verify_pairs,
           cost=costs.vector("sort", "merge")),
)
# fmt: on
