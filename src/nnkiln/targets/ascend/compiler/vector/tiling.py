"""Chooses a chain's tile, and so the number of cores that share it, by the cost model."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from nnkiln.ir.graph import Graph
from nnkiln.ir.sizes import ceil_div, rounded_up
from nnkiln.ir.types import Shape
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import BLOCK, Chip
from nnkiln.targets.ascend.compiler.vector.demands import Piece, Span, Work, loads, works
from nnkiln.targets.ascend.compiler.vector.forms import FOLDS, FORMS

# A program with fewer instructions is preferred to one that is up to this much faster.
_TOLERANCE = 1.25
_KINDS = {op: forms.kind for op, forms in FORMS.items()} | dict.fromkeys(FOLDS, "reduce")
_KINDS |= {"lookup": "gather"}
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Tiling:
    box: Shape
    tiles: int
    cycles: float


def tilings(chip: Chip, chain: Graph, shape: Shape) -> Iterator[Tiling]:
    """The best first, and then ever smaller ones, in case its buffers do not fit after all."""
    whole = {node.attrs["axis"] for node in chain.nodes if node.op in FOLDS}
    boxes, fitting = _boxes(shape, whole), []
    for box in boxes:
        if tiling := _estimate(chip, chain, shape, box):
            fitting.append(tiling)
            if len(fitting) > 2 and tiling.tiles > chip.cores["aiv"]:
                break
    if fitting:
        good_enough = _TOLERANCE * min(tiling.cycles for tiling in fitting)
        yield from itertools.dropwhile(lambda tiling: tiling.cycles > good_enough, fitting)
    yield from filter(None, (_estimate(chip, chain, shape, box) for box in boxes))


def shares(chip: Chip, tiles: Iterable[_T]) -> list[list[_T]]:
    """For each core that gets any. Neighbours stay together."""
    items = list(tiles)
    count = min(len(items), chip.cores["aiv"])
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


def _boxes(shape: Shape, whole: Collection[int]) -> Iterator[Shape]:
    """From the largest to the smallest. The outer axes are cut first, into equal pieces."""
    box = list(shape)
    yield shape
    for axis in (axis for axis in range(len(shape)) if axis not in whole):
        pieces = 1
        while box[axis] > 1:
            pieces += max(1, pieces // 2)
            if (size := ceil_div(shape[axis], pieces)) < box[axis]:
                box[axis] = size
                yield tuple(box)


def _bytes(piece: Piece, itemsize: int | None = None) -> int:
    *rows, columns = piece.shape
    return math.prod(rows) * rounded_up(columns * (itemsize or piece.value.dtype.itemsize), BLOCK)


def _estimate(chip: Chip, chain: Graph, shape: Shape, box: Shape) -> Tiling | None:
    """None if it does not fit. A tile in the middle stands for all."""
    tiles = math.prod(ceil_div(n, size) for n, size in zip(shape, box, strict=True))
    tasks = min(tiles, chip.cores["aiv"])
    turns = ceil_div(tiles, tasks)
    middle = tuple(Span((n - size) // 2, size) for n, size in zip(shape, box, strict=True))
    todo, result = works(chain, middle), Piece(chain.outputs[0], middle)
    loaded = loads(todo)
    staged = min(turns, 2) * sum(map(_bytes, (*loaded, result)))
    if staged + _scratch_bytes(todo) > chip.capacities["UB"]:
        return None
    rates = costs.RATES[chip.name]
    pipes = (
        sum(costs.transfer_cycles(chip, "GM", "UB", _bytes(piece)) for piece in loaded),
        sum(_vector_cycles(work, rates.latencies["V"]) for work in todo),
        costs.transfer_cycles(chip, "UB", "GM", _bytes(result)),
    )
    starting = rates.resolve + rates.dispatch
    moving = tiles * sum(map(_bytes, (*loaded, result))) / rates.l2_rate
    return Tiling(box, tiles, starting + max(moving, sum(pipes) + (turns - 1) * max(pipes)))


def _vector_cycles(work: Work, latency: float) -> float:
    """Nearly every instruction waits for the one before."""
    passes = 1
    if work.node.op == "window":
        passes = math.prod(work.node.attrs["kernel"]) * (len(work.operands) - 1)
    largest = work.operands[0] if work.node.op in FOLDS else work.result
    cycles = costs.vector_cycles(_KINDS.get(work.node.op, "add"), _bytes(largest, 4))
    return passes * (cycles + latency)


def _scratch_bytes(todo: Sequence[Work]) -> int:
    """For each size, the most that are alive at once, and one for what an instruction adds."""
    last_reader = {piece: work for work in todo for piece in work.operands}
    made = {work.result for work in todo}
    alive: Counter[int] = Counter()
    most: Counter[int] = Counter()
    for work in todo[:-1]:
        alive[_bytes(work.result)] += 1
        most |= alive
        alive.subtract(_bytes(x) for x in made & set(work.operands) if last_reader[x] is work)
    extra = max((_bytes(work.result) for work in todo), default=0)
    return extra + sum(size * count for size, count in most.items())
