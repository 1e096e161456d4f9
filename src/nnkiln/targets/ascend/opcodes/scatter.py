"""Writes by index. Equal indices take effect in order, so the last to assign wins."""

from __future__ import annotations

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.gather import (
    FAMILY,
    element_coordinates,
    verify_element_indices,
)
from nnkiln.targets.ascend.opcodes.indexing import (
    INDEX_TYPES,
    checked,
    expect,
    expect_like,
    merged,
    need_in_place,
    overwrite_scratch,
    strides_of,
    write_slices,
)
from nnkiln.targets.ascend.opcodes.requirements import need
from nnkiln.targets.ascend.opcodes.table import Access, Opcode, enter
from nnkiln.targets.ascend.opcodes.vector_rules import (
    checked_axis,
    need_scalar,
    need_word,
    resized,
    scalar_of,
)
from nnkiln.targets.ascend.program import Instruction

# What the path to GM can add up.
_ATOMIC_TYPES = ("f16", "bf16", "f32", "i8", "i16", "i32")
_COMBINERS = {"add": np.add, "multiply": np.multiply}


def _scalar(it: Instruction) -> Array:
    return scalar_of(it.attrs["scalar"], it.output.dtype)


def _verify_scatter(_: Chip, it: Instruction) -> None:
    table, indices, *source = it.inputs
    verify_element_indices(it)
    need_word(it, "mode", ("assign", *_COMBINERS))
    expect_like(it.output, "the result", table)
    if source:
        expect_like(source[0], "the source", table, indices.shape)
    else:
        need_scalar(it.attrs["scalar"], "scalar", it.output.dtype)


def _scatter(it: Instruction, table: Array, indices: Array, source: Array | None = None) -> Array:
    places = element_coordinates(it, indices)
    values = _scalar(it) if source is None else source
    if it.attrs["mode"] == "assign":
        table[places] = values
    else:
        _COMBINERS[it.attrs["mode"]].at(table, places, values)
    return table


def _verify_index_put(_: Chip, it: Instruction) -> None:
    target, values, *indices = it.inputs
    need_in_place(it, target)
    expect(target, "the target", _ATOMIC_TYPES if it.attrs["accumulate"] else None)
    need(len(indices) <= len(target.shape), "there are more index tiles than axes")
    for each in indices:
        expect(each, "each index tile", INDEX_TYPES, indices[0].shape)
    expect_like(values, "the values", target, (indices[0].size, *target.shape[len(indices) :]))


def _index_put(access: Access, it: Instruction) -> None:
    values, *indices = map(access.read, it.inputs[1:])
    flat, offsets = merged(it.output, indices)
    write_slices(access, flat, 0, offsets, values, "add" if it.attrs["accumulate"] else None)


def _verify_index_add(_: Chip, it: Instruction) -> None:
    target, source, indices = it.inputs
    expect(target, "the target", _ATOMIC_TYPES)
    expect(indices, "the indices", INDEX_TYPES)
    expect_like(it.output, "the result", target)
    shape = resized(target.shape, checked_axis(it), indices.size)
    expect_like(source, "the source", target, shape)
    need_scalar(it.attrs["scalar"], "scalar", it.output.dtype)
    if target.memory == "GM":
        need_in_place(it, target)


def _index_add_in_ub(it: Instruction, target: Array, source: Array, indices: Array) -> Array:
    axis = checked_axis(it)
    places = (*[slice(None)] * axis, checked(indices, target.shape[axis]).ravel())
    np.add.at(target, places, source * _scalar(it))  # type: ignore[arg-type]
    return target


def _index_add(access: Access, it: Instruction) -> None:
    source, indices = map(access.read, it.inputs[1:])
    overwrite_scratch(access, it)
    write_slices(access, it.output, checked_axis(it), indices, source * _scalar(it), "add")


def _verify_index_outcast(_: Chip, it: Instruction) -> None:
    source, slots, cache = it.inputs
    need_in_place(it, cache)
    expect(slots, "the slots", INDEX_TYPES)
    need_word(it, "cache_mode", ("rows", "paged", "paged_nz"))
    rank = {"rows": 2, "paged": 3, "paged_nz": 4}[it.attrs["cache_mode"]]
    need(len(cache.shape) == rank, f"a cache of this mode has {rank} axes")
    width = cache.shape[-1] * (cache.shape[1] if rank == 4 else 1)
    expect_like(source, "the source", cache, (slots.size, width))


def _index_outcast(access: Access, it: Instruction) -> None:
    (source, slots), cache = map(access.read, it.inputs[:2]), it.output
    if it.attrs["cache_mode"] == "rows":
        write_slices(access, cache, 0, slots, source)
        return
    if it.attrs["cache_mode"] == "paged_nz":
        strides, order = strides_of(cache), (0, 2, 1, 3)
        cache = cache.viewed([cache.shape[i] for i in order], [strides[i] for i in order])
    blocks, block_size, *row = cache.shape
    places = np.divmod(checked(slots, blocks * block_size, "slot"), block_size)
    flat, offsets = merged(cache, places)
    write_slices(access, flat, 0, offsets, source.reshape(slots.size, *row))


def _cost_of_stores(chip: Chip, it: Instruction) -> float:
    values, indices, *_ = (tile for tile in it.inputs if tile.memory == "UB")
    return costs.transfer_cycles(chip, "UB", "GM", values.nbytes, indices.size)


enter(
    Opcode(
        "SCATTER",
        FAMILY,
        "aiv",
        "S",
        "UB UB UB",
        "UB UB?",
        "Copies the table, then assigns, adds or multiplies in each element of the source at the "
        "place from which GATHER_ELEMENT would read. The operands are table, indices and source.",
        {"axis": 0, "mode": "assign"},
        compute=_scatter,
        verify=_verify_scatter,
        cost=costs.scalar(),
    ),
    Opcode(
        "SCATTER_ELEMENT",
        FAMILY,
        "aiv",
        "S",
        "UB UB",
        "UB",
        "As SCATTER, with the scalar for every index.",
        {"axis": 0, "scalar": 0.0, "mode": "assign"},
        compute=_scatter,
        verify=_verify_scatter,
        cost=costs.scalar(),
    ),
    Opcode(
        "INDEX_PUT",
        FAMILY,
        "any",
        "MTE3",
        "GM UB UB UB? UB? UB?",
        "GM",
        "Stores, or adds atomically, each slice of the values where the index tiles say: there is "
        "one for each of the target's first axes.",
        {"accumulate": False},
        perform=_index_put,
        verify=_verify_index_put,
        cost=_cost_of_stores,
    ),
    Opcode(
        "INDEX_ADD_UB",
        FAMILY,
        "aiv",
        "V",
        "UB UB UB",
        "UB UB?",
        "Copies the target, and adds each slice of the source, times the scalar, to the one that "
        "its index names along the axis. The operands are target, source and indices.",
        {"axis": 0, "scalar": 1.0},
        compute=_index_add_in_ub,
        verify=_verify_index_add,
        cost=costs.vector("add"),
    ),
    Opcode(
        "INDEX_ADD",
        FAMILY,
        "any",
        "MTE3",
        "GM UB UB",
        "GM UB?",
        "As INDEX_ADD_UB, in place in GM and with atomic additions.",
        {"axis": 0, "scalar": 1.0},
        perform=_index_add,
        verify=_verify_index_add,
        cost=_cost_of_stores,
    ),
    Opcode(
        "INDEX_OUTCAST",
        FAMILY,
        "any",
        "MTE3",
        "UB UB GM",
        "GM",
        "Stores each row of the source in its slot of a cache. By cache_mode that is rows [slots, "
        "D], paged [blocks, block size, D] or paged_nz [blocks, D / C0, block size, C0].",
        {"cache_mode": "rows"},
        perform=_index_outcast,
        verify=_verify_index_outcast,
        cost=_cost_of_stores,
    ),
)
