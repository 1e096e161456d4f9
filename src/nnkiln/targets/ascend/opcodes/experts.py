"""A mixture of experts over several ranks: dispatch, packing and combine.

A rank has T tokens of H elements, sends each to K experts, and holds E experts itself: expert e is
number e % E of rank e // E. An expert has S slots for the rows of each of the R ranks. A row
travels with its origin, which is the i32 triple (rank, token, k).

The first `shared_ranks` ranks hold a shared expert as their number 0. It takes all the tokens of
the ranks that equal theirs modulo `shared_ranks`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.errors import ExecutionError
from nnkiln.ir.types import Array, Shape
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.casts import round_to_float
from nnkiln.targets.ascend.opcodes.indexing import (
    at,
    checked,
    expect,
    expect_like,
    need_count,
    overwrite_scratch,
    sliced,
)
from nnkiln.targets.ascend.opcodes.requirements import need
from nnkiln.targets.ascend.opcodes.shmem import missing_signal
from nnkiln.targets.ascend.opcodes.table import Access, Cost, Opcode, enter
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile

FLAG_WORDS = 128  # flags lie 512 bytes apart
_FLOATS = ("f16", "bf16", "f32")
_LARGEST = 2**31 - 1


def _row(name: str, meaning: str, outputs: str, inputs: str, **fields: Any) -> Opcode:
    """An operand is like "GM:i32:T,K", with its memory, its type and its shape.

    Within an instruction a letter stands for one size, and `x` for one type. "UB?" is scratch.
    """
    results, arguments = (
        [operand.split(":") for operand in text.split()] for text in (outputs, inputs)
    )

    def verify(_: Chip, it: Instruction) -> None:
        known: dict[str, Any] = {}
        for side, tiles, forms in (
            ("input", it.inputs, arguments),
            ("output", it.outputs, results),
        ):
            for number, (tile, (_memory, *form)) in enumerate(zip(tiles, forms, strict=False), 1):
                if form:
                    _match(tile, f"{side} {number}", form[0], form[1].split(","), known)
        for key in it.attrs:
            need_count(it, key, 0)

    sources, targets = (" ".join(operand[0] for operand in side) for side in (arguments, results))
    return Opcode(name, "moe", "any", "S", sources, targets, meaning, verify=verify, **fields)


def _match(tile: Tile, what: str, kind: str, axes: Sequence[str], known: dict[str, Any]) -> None:
    need(tile.rank is None, f"{what} names a rank, but the instruction chooses the ranks itself")
    need(len(tile.shape) == len(axes), f"{what} must have the axes [{', '.join(axes)}]")
    shape: Shape = tuple(
        int(axis) if axis.isdigit() else known.setdefault(axis, size)
        for axis, size in zip(axes, tile.shape, strict=True)
    )
    if kind == "x":
        expect_like(tile, what, known.setdefault(kind, tile), shape)
    else:
        expect(tile, what, _FLOATS if kind == "float" else (kind,), shape)


def _need_ranks(access: Access, window: Tile) -> None:
    if window.shape[1] != access.ranks:
        raise ExecutionError(f"the window is for {window.shape[1]} ranks, not {access.ranks}")


def _first_rows(tile: Tile, count: int) -> Tile:
    if count > tile.shape[0]:
        raise ExecutionError(f"{count} rows do not fit where there is room for {tile.shape[0]}")
    return sliced(tile, 0, 0, count)


def _store(
    access: Access, places: Sequence[Tile], rows: Array, tokens: Array, ks: Array | int
) -> None:
    """The rows and their origins."""
    origins = np.stack(np.broadcast_arrays(access.rank, tokens, ks), -1)
    for tile, values in zip(places, (rows, origins), strict=True):
        access.write(_first_rows(tile, len(values)), values)


def _slots(access: Access, it: Instruction, rank: int, expert: int) -> list[Tile]:
    """Those that an expert keeps for this rank."""
    _need_ranks(access, it.output)
    return [replace(at(window, expert, access.rank), rank=rank) for window in it.outputs[:2]]


def _chosen_experts(access: Access, choices: Tile, window: Tile) -> Array:
    return checked(access.read(choices), access.ranks * window.shape[0], "expert")


def _send_to_routed(access: Access, it: Instruction) -> None:
    rows, chosen = access.read(it.inputs[0]), _chosen_experts(access, it.inputs[1], it.output)
    for expert in np.unique(chosen).tolist():
        tokens, ks = np.nonzero(chosen == expert)
        slots = _slots(access, it, *divmod(expert, it.output.shape[0]))
        _store(access, slots, rows[tokens], tokens, ks)
    overwrite_scratch(access, it, results=2)


def _store_all(access: Access, it: Instruction, places: Sequence[Tile]) -> None:
    rows = access.read(it.inputs[0])
    _store(access, places, rows, np.arange(len(rows)), it.attrs["k"])
    overwrite_scratch(access, it, results=2)


def _send_to_shared(access: Access, it: Instruction) -> None:
    if not 0 < it.attrs["shared_ranks"] <= access.rank:
        raise ExecutionError(
            "shared_ranks must be positive, and those ranks use COPY_TO_LOCAL_EXPERT instead"
        )
    _store_all(access, it, _slots(access, it, access.rank % it.attrs["shared_ranks"], 0))


def _set_flags(access: Access, it: Instruction) -> None:
    flags, shared_ranks = it.output, it.attrs["shared_ranks"]
    _need_ranks(access, flags)
    chosen, experts = _chosen_experts(access, it.inputs[0], flags), flags.shape[0]
    counts = np.bincount(chosen.ravel(), minlength=access.ranks * experts).reshape(-1, experts)
    if counts[:shared_ranks, 0].any():
        raise ExecutionError("a token is routed to a shared expert, which takes it anyway")
    if 0 < shared_ranks <= access.rank:
        counts[access.rank % shared_ranks, 0] = len(chosen)
    ours = sliced(sliced(flags, 1, access.rank), 2, 0, 2)
    for rank, row in enumerate(counts):
        pairs = np.stack([np.ones_like(row), row], -1)
        access.signal(replace(ours, rank=rank), pairs.reshape(ours.shape))
    overwrite_scratch(access, it)


def _missing_flag(access: Access, it: Instruction) -> str | None:
    _need_ranks(access, it.inputs[0])
    for expert, source in np.argwhere(access.peek(sliced(it.inputs[0], 2, 0))[..., 0] != 1):
        return f"the flag of rank {source} for local expert {expert}"
    return None


def _total_counts(access: Access, it: Instruction) -> None:
    counts = access.observe(sliced(it.inputs[0], 2, 0, 2))[..., 1]
    totals = checked(counts, _LARGEST // counts.size, "count").cumsum()
    access.write(it.output, totals.reshape(counts.shape))
    overwrite_scratch(access, it)


def _counts(access: Access, totals: Tile, most: int) -> Array:
    steps = np.diff(access.read(totals).astype(np.int64).ravel(), prepend=0)
    if (wrong := steps[(steps < 0) | (steps > most)]).size:
        raise ExecutionError(f"a rank has sent {wrong[0]} rows, and it can send 0 to {most}")
    return steps.reshape(totals.shape)


def _pack(access: Access, it: Instruction) -> None:
    window, totals = it.inputs
    parts = [
        access.read(_first_rows(at(window, *sender), int(count)))
        for sender, count in np.ndenumerate(_counts(access, totals, window.shape[2]))
        if count
    ]
    if parts:
        rows = np.concatenate(parts)
        access.write(_first_rows(it.output, len(rows)), rows)
    overwrite_scratch(access, it)


def _count_by_expert(access: Access, it: Instruction) -> None:
    access.write(it.output, _counts(access, it.inputs[0], _LARGEST).sum(axis=1))
    overwrite_scratch(access, it)


def _send_back(access: Access, it: Instruction) -> None:
    (rows, origins, counts), (slots, signals) = it.inputs, it.outputs[:2]
    if count := int(checked(access.read(counts), rows.shape[0] + 1, "count").sum()):
        values, triples = (access.read(_first_rows(tile, count)) for tile in (rows, origins))
        limits = {"rank": access.ranks, "token": slots.shape[0], "k": slots.shape[1]}
        for column, (what, limit) in zip(triples.T, limits.items(), strict=True):
            checked(column, limit, what)
        for row, (rank, token, k) in zip(values, triples.tolist(), strict=True):
            access.write(replace(at(slots, token, k), rank=rank), row)
            access.signal(replace(at(signals, token), rank=rank), np.array(1), "add")
    overwrite_scratch(access, it, results=2)


def _missing_row(access: Access, it: Instruction) -> str | None:
    slots, _, signals = it.inputs
    return missing_signal(access, signals, slots.shape[1])


def _combine(access: Access, it: Instruction) -> None:
    access.observe(it.inputs[2])
    rows, scales = (access.read(tile).astype(np.float32) for tile in it.inputs[:2])
    total = np.zeros(it.output.shape, np.float32)
    for k in range(scales.shape[1]):
        total += scales[:, k, None] * rows[:, k]
    overwrite_scratch(access, it)
    rounded = round_to_float(total.astype(np.float64), it.output.dtype, "round", saturate=False)
    access.write(it.output, rounded)


def _loop_over(position: int) -> Cost:
    """Of the scalar unit, over an input. The simulator adds the bytes that really move."""
    return lambda chip, it: costs.scalar()(chip, Instruction(it.opcode, (it.inputs[position],)))


def _copying(chip: Chip, it: Instruction) -> float:
    return costs.transfer_cycles(chip, "GM", "GM", it.inputs[0].nbytes)


_TOKENS, _CHOICES, _TOTALS = "GM:x:T,H", "GM:i32:T,K", "GM:i32:E,R"
_ROWS, _ORIGINS, _FLAGS = "GM:x:E,R,S,H", "GM:i32:E,R,S,3", f"GM:i32:E,R,{FLAG_WORDS}"
_PACKED = "GM:x:N,H GM:i32:N,3"
_SCRATCH = "UB? UB? UB?"

# fmt: off
enter(
    _row("SEND_TO_ROUTING_EXPERT",
         "Takes tokens [T, H] and their experts [T, K]. Writes each token and its origin to the "
         "windows [E, R, S, H] and [E, R, S, 3] of each expert, in this rank's next free slot.",
         f"{_ROWS} {_ORIGINS} {_SCRATCH}", f"{_TOKENS} {_CHOICES}",
         perform=_send_to_routed, cost=_loop_over(1)),
    _row("SEND_TO_SHARED_EXPERT",
         "As SEND_TO_ROUTING_EXPERT, of all tokens to expert 0 of rank (rank % shared_ranks), "
         "with the given k in their origins.",
         f"{_ROWS} {_ORIGINS} UB?", _TOKENS, attrs={"shared_ranks": REQUIRED, "k": REQUIRED},
         perform=_send_to_shared, cost=_copying),
    _row("COPY_TO_LOCAL_EXPERT",
         "Puts this rank's own tokens, and their origins with the given k, in the first rows of "
         "the packed tiles [N, H] and [N, 3].",
         f"{_PACKED} UB?", _TOKENS, attrs={"k": REQUIRED},
         perform=lambda access, it: _store_all(access, it, it.outputs[:2]), cost=_copying),
    _row("DISPATCH_SET_FLAG",
         "Takes the experts [T, K]. Signals (1, the count of rows sent) in this rank's flag at "
         "every expert, in a window [E, R, 128]. A count of 0 is sent too.",
         f"{_FLAGS} {_SCRATCH}", _CHOICES, attrs={"shared_ranks": 0},
         perform=_set_flags, cost=_loop_over(0)),
    _row("FFN_SCHED",
         "Blocks until all the flags are set, and gives the running totals [E, R] of their counts.",
         f"{_TOTALS} UB?", _FLAGS,
         perform=_total_counts, awaits=_missing_flag, cost=_loop_over(0)),
    _row("FFN_BATCHING",
         "Packs the rows that the totals count, by expert and then by sender, at the head of "
         "[N, H]. Its other rows stay as they are.",
         "GM:x:N,H UB?", f"{_ROWS} {_TOTALS}", perform=_pack, cost=_loop_over(1)),
    _row("FFN_COMBINEINFO",
         "As FFN_BATCHING, of the origins.",
         "GM:i32:N,3 UB?", f"{_ORIGINS} {_TOTALS}", perform=_pack, cost=_loop_over(1)),
    _row("FFN_VALIDCNT",
         "Turns the totals into the count of rows at each expert, [E].",
         "GM:i32:E UB?", _TOTALS, perform=_count_by_expert, cost=_loop_over(0)),
    _row("MOE_DISTRIBUTED_COMBINE_SEND",
         "Takes packed rows, their origins and the counts [E]. Writes each row to its origin's "
         "place in a window [T, K, H], and counts it in a window of signals [T].",
         f"GM:x:T,K,H GM:i32:T {_SCRATCH}", f"{_PACKED} GM|UB:i32:E",
         perform=_send_back, cost=_loop_over(1)),
    _row("MOE_DISTRIBUTED_COMBINE_RECEIVE",
         "Takes rows [T, K, H], f32 scales [T, K] and signals [T]. Blocks until each signal is K, "
         "sums the scaled rows in f32 in the order of k, and rounds ties away from zero.",
         f"GM:float:T,H {_SCRATCH}", "GM:float:T,K,H GM|UB:f32:T,K GM:i32:T",
         perform=_combine, awaits=_missing_row, cost=costs.vector("cast", "mul", "add")),
)
# fmt: on
