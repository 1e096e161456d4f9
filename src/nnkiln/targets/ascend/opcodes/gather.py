"""Reads by index. No index may be negative."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.indexing import (
    INDEX_TYPES,
    checked,
    expect,
    expect_like,
    merged,
    need_count,
    overwrite_scratch,
    read_slices,
    sliced,
)
from nnkiln.targets.ascend.opcodes.requirements import need
from nnkiln.targets.ascend.opcodes.table import Access, Opcode, enter
from nnkiln.targets.ascend.opcodes.vector_rules import (
    checked_axis,
    resized,
)
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile

FAMILY = "gather-scatter"
# For each pattern, the first element that is kept and the step to the next.
_PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}


def _verify_gather(_: Chip, it: Instruction) -> None:
    table, indices = it.inputs
    expect(table, "the table")
    expect(indices, "the indices", INDEX_TYPES)
    axis = checked_axis(it)
    is_listed = it.output.shape == resized(table.shape, axis, indices.size)
    sizes = (indices.size,) if is_listed else indices.shape
    expect_like(it.output, "the result", table, resized(table.shape, axis, *sizes))


def _gather(access: Access, it: Instruction) -> None:
    table, indices = it.inputs
    taken = read_slices(access, table, checked_axis(it), access.read(indices))
    access.write(it.output, taken.reshape(it.output.shape))


def verify_element_indices(it: Instruction) -> None:
    table, indices = it.inputs[:2]
    expect(table, "the table")
    expect(indices, "the indices", INDEX_TYPES)
    axis = checked_axis(it)
    sizes = zip(indices.shape, table.shape, strict=False)
    fits = all(i == axis or a <= b for i, (a, b) in enumerate(sizes))
    need(
        len(indices.shape) == len(table.shape) and fits,
        f"indices of the shape {list(indices.shape)} must have the rank of the table's "
        f"{list(table.shape)}, and be no larger off axis {axis}",
    )


def element_coordinates(it: Instruction, indices: Array) -> tuple[Array, ...]:
    """Each index's own, but that along the axis it is the index."""
    table = it.inputs[0]
    axis, own = checked_axis(it), np.indices(indices.shape, sparse=True)
    return (*own[:axis], checked(indices, table.shape[axis]), *own[axis + 1 :])


def _verify_gather_element(_: Chip, it: Instruction) -> None:
    verify_element_indices(it)
    expect_like(it.output, "the result", it.inputs[0], it.inputs[1].shape)


def _gather_element(access: Access, it: Instruction) -> None:
    table, indices = it.inputs
    flat, offsets = merged(table, element_coordinates(it, access.read(indices)))
    values = read_slices(access, flat, 0, offsets)
    overwrite_scratch(access, it)
    access.write(it.output, values)


def _verify_gather_mask(_: Chip, it: Instruction) -> None:
    (source,) = it.inputs
    expect(source, "the source")
    need_count(it, "pattern", 1, len(_PATTERNS))
    need(source.dtype.itemsize in (2, 4), "the source's elements must have 16 or 32 bits")
    _first, step = _PATTERNS[it.attrs["pattern"]]
    need(source.shape and source.shape[-1] % step == 0, f"rows must be a multiple of {step}")
    expect_like(it.output, "the result", source, (*source.shape[:-1], source.shape[-1] // step))


def _gather_mask(it: Instruction, source: Array) -> Array:
    first, step = _PATTERNS[it.attrs["pattern"]]
    return source[..., first::step]


def _verify_paged(_: Chip, it: Instruction) -> None:
    cache, tokens, *pages = it.inputs
    expect(cache, "the cache")
    expect(tokens, "the tokens", INDEX_TYPES)
    need_count(it, "block_size")
    for table in pages:
        expect(table, "the block table", INDEX_TYPES)
        need(table.shape and math.prod(table.shape[:-1]) == 1, "the block table is one row")
    need(len(cache.shape) == len(it.output.shape) == 2, "the cache and the result have 2 axes")
    (rows, columns), width = it.output.shape, cache.shape[1]
    need(it.output.dtype == cache.dtype, "the result must have the cache's type")
    need(rows == tokens.size, f"{tokens.size} tokens cannot fill {rows} rows")
    need(columns <= width, f"the result has {columns} columns, and the cache only {width}")
    if "start_column" in it.attrs:
        need_count(it, "start_column", 0, width - columns)


def _gather_paged(access: Access, it: Instruction) -> None:
    cache, tokens, *pages = it.inputs
    rows = access.read(tokens).ravel()
    if pages:
        rows = _through_block_table(access, rows, pages[0], it.attrs["block_size"], cache.shape[0])
    columns = sliced(cache, 1, it.attrs.get("start_column", 0), it.output.shape[1])
    access.write(it.output, read_slices(access, columns, 0, rows))


def _through_block_table(access: Access, tokens: Array, table: Tile, size: int, rows: int) -> Array:
    pages, places = np.divmod(checked(tokens, table.size * size, "token"), size)
    blocks = read_slices(access, table, len(table.shape) - 1, pages).ravel()
    return np.asarray(checked(blocks, ceil_div(rows, size), "block") * size + places)


def _cost_of_loads(chip: Chip, it: Instruction) -> float:
    return costs.transfer_cycles(chip, "GM", it.output.memory, it.output.nbytes, it.inputs[1].size)


enter(
    Opcode(
        "GATHER",
        FAMILY,
        "any",
        "S>MTE2",
        "GM GM",
        "UB",
        "Loads the slices of a table that the indices choose along the axis. In the result that "
        "axis gives way to the axes of the indices, or to one that lists them all.",
        {"axis": 0},
        perform=_gather,
        verify=_verify_gather,
        cost=_cost_of_loads,
    ),
    Opcode(
        "GATHER_FROM_UB",
        FAMILY,
        "aiv",
        "V",
        "UB UB",
        "UB",
        "As GATHER, from a table and indices that are already in UB.",
        {"axis": 0},
        is_inferred=True,
        perform=_gather,
        verify=_verify_gather,
        cost=lambda _, it: costs.vector_cycles("gather", it.output.nbytes),
    ),
    Opcode(
        "GATHER_ELEMENT",
        FAMILY,
        "aiv",
        "V",
        "UB UB",
        "UB UB?",
        "One element of the table for each index: the one at the index's own place, but that the "
        "index gives the position along the axis.",
        {"axis": 0},
        perform=_gather_element,
        verify=_verify_gather_element,
        cost=lambda _, it: costs.vector_cycles("gather", it.output.nbytes),
    ),
    Opcode(
        "GATHER_MASK",
        FAMILY,
        "aiv",
        "V",
        "UB",
        "UB",
        "Thins each row. Patterns 1 and 2 keep the first or second of each pair, 3 to 6 one of "
        "each four in turn, and 7 everything.",
        {"pattern": REQUIRED},
        compute=_gather_mask,
        verify=_verify_gather_mask,
        cost=costs.vector("copy"),
    ),
    Opcode(
        "GATHER_IN_UB",
        FAMILY,
        "any",
        "MTE2",
        "GM GM GM",
        "UB",
        "Loads a row of a paged cache for each token. The third operand tells which block of the "
        "cache holds each run of block_size tokens.",
        {"block_size": REQUIRED},
        perform=_gather_paged,
        verify=_verify_paged,
        cost=_cost_of_loads,
    ),
    Opcode(
        "GATHER_IN_L1",
        FAMILY,
        "aic",
        "MTE2",
        "GM GM GM?",
        "L1",
        "As GATHER_IN_UB into L1, from start_column on. With no block table, a token is a row.",
        {"block_size": 1, "start_column": 0},
        perform=_gather_paged,
        verify=_verify_paged,
        cost=_cost_of_loads,
    ),
)
