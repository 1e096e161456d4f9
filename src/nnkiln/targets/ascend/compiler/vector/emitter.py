"""The instructions of one task of a chain: for each tile, its loads, arithmetic and store."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.types import DType, Shape, is_float
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.kernel import Kernel
from nnkiln.targets.ascend.compiler.vector.demands import (
    Box,
    Piece,
    Span,
    Work,
    loads,
    scalar_of,
    taps,
    works,
)
from nnkiln.targets.ascend.compiler.vector.forms import (
    FOLDS,
    FORMS,
    RELATIONS,
    ROUNDINGS,
    cast_path,
)
from nnkiln.targets.ascend.opcodes import OPCODES
from nnkiln.targets.ascend.tiles import Tile


def emit_task(
    chip: Chip, chain: Graph, boxes: Sequence[Box], source: Callable[[Value], Tile], target: Tile
) -> Kernel:
    """`source` gives the place in GM of an input or a constant."""
    task = _Task(chip, chain.outputs[0], source, copies=min(2, len(boxes)))
    for box in boxes:
        task.start_tile(loads(todo := works(chain, box)))
        for work in todo:
            task.tiles[work.result] = _EMITTERS.get(work.node.op, _arithmetic)(task, work)
        result = Piece(chain.outputs[0], box)
        task.kernel.emit("UB_COPY_OUT", target.part(result.corner, result.shape), task.tile(result))
    return task.kernel


class _Task:
    def __init__(
        self, chip: Chip, result: Value, source: Callable[[Value], Tile], copies: int
    ) -> None:
        self.kernel = Kernel(chip, "aiv")
        self.tiles: dict[Piece, Tile] = {}
        self._result, self._source, self._copies = result, source, copies
        self._loaded: dict[Piece, Tile] = {}
        self._loaded_before: dict[Piece, Tile] = {}
        self._names: dict[Hashable, int] = {}

    def start_tile(self, stored: Sequence[Piece]) -> None:
        self.tiles, self._loaded, self._loaded_before = {}, {}, self._loaded
        for piece in stored:
            self.tile(piece)

    def tile(self, piece: Piece) -> Tile:
        """What the tile before has loaded is used again."""
        if piece in self.tiles:
            return self.tiles[piece]
        if piece not in self._loaded:
            self._loaded[piece] = self._loaded_before.get(piece) or self._load(piece)
        return self._loaded[piece]

    def _load(self, piece: Piece) -> Tile:
        value = piece.value
        whole = self._source(value)
        whole = views.broadcast(whole, (1,) * (len(piece.box) - len(whole.shape)) + whole.shape)
        staged = self._allocate("in", value, value.dtype, piece.shape, self._copies)
        return self.kernel.emit("UB_COPY_IN", staged, whole.part(piece.corner, piece.shape))

    def _allocate(self, role: str, key: Hashable, dtype: DType, shape: Shape, copies: int) -> Tile:
        number = self._names.setdefault((role, key), len(self._names))
        return self.kernel.allocate(f"{role}{number}", "UB", dtype, shape, copies=copies)

    def scratch(self, like: Piece, dtype: DType, shape: Shape | None = None) -> Tile:
        """Those of one size take turns at the same addresses."""
        key = like.value.shape, dtype.itemsize
        return self._allocate("t", key, dtype, shape or like.shape, 1)

    def place(self, piece: Piece) -> Tile:
        if piece.value is self._result:
            return self._allocate("out", None, piece.value.dtype, piece.shape, self._copies)
        return self.scratch(piece, piece.value.dtype)

    def emit(self, opcode: str, work: Work, *inputs: Tile, **attrs: Any) -> Tile:
        return self.kernel.emit(opcode, self.place(work.result), *inputs, **attrs)

    def fill(self, target: Tile, piece: Piece) -> Tile:
        if (scalar := scalar_of(piece.value)) is not None:
            return self.kernel.emit("VEC_DUP", target, scalar=scalar)
        return self.kernel.emit("EXPAND", target, self.tile(piece))

    def spread(self, piece: Piece, like: Piece) -> Tile:
        """In that shape. Rows repeat by a stride of 0, but columns must be copied."""
        if piece.shape[-1] < like.shape[-1] or scalar_of(piece.value) is not None:
            row = (*piece.shape[:-1], like.shape[-1])
            tile = self.fill(self.scratch(like, piece.value.dtype, row), piece)
        else:
            tile = self.tile(piece)
        if tile.shape == like.shape:
            return tile
        return tile.viewed(like.shape, (*views.strides_of(tile)[:-1], 1))


def _arithmetic(task: _Task, work: Work) -> Tile:
    forms, operands = FORMS[work.node.op], work.operands
    for side, opcode in ((1, forms.scalar_second), (0, forms.scalar_first)):
        if opcode and (scalar := scalar_of(operands[side].value)) is not None:
            order = {"reverse": side == 0} if "reverse" in OPCODES[opcode].attrs else {}
            return task.emit(opcode, work, task.tile(operands[1 - side]), scalar=scalar, **order)
    if forms.broadcasts:
        return task.emit(forms.tiles, work, *map(task.tile, operands))
    return task.emit(forms.tiles, work, *(task.spread(each, work.result) for each in operands))


def _compare(task: _Task, work: Work) -> Tile:
    relations, operands = RELATIONS[work.node.op], work.operands
    for side, relation in zip((1, 0), relations, strict=True):
        if (scalar := scalar_of(operands[side].value)) is not None:
            tile = task.tile(operands[1 - side])
            return task.emit("CMPS", work, tile, relation=relation, scalar=scalar)
    tiles = (task.spread(each, work.result) for each in operands)
    return task.emit("CMP", work, *tiles, relation=relations[0])


def _select(task: _Task, work: Work) -> Tile:
    condition, *choices = work.operands
    scalars = [scalar_of(choice.value) for choice in choices]
    form = "".join("T" if scalar is None else "S" for scalar in scalars)
    pieces = [condition, *(choice for choice in choices if scalar_of(choice.value) is None)]
    attrs = zip(("scalar", "otherwise"), (s for s in scalars if s is not None), strict=False)
    tiles = (task.spread(each, work.result) for each in pieces)
    return task.emit(f"WHERE_{form}", work, *tiles, **dict(attrs))


def _cast(task: _Task, work: Work) -> Tile:
    tile, dtype = task.tile(work.operands[0]), work.node.output.dtype
    *detour, _ = cast_path(task.kernel.chip, tile.dtype, dtype)
    for between in detour:
        tile = task.kernel.emit("CAST", task.scratch(work.result, between), tile)
    if is_float(dtype) or not is_float(work.node.inputs[0].dtype):
        return task.emit("CAST", work, tile)
    return task.emit(
        "CAST", work, tile, rounding=ROUNDINGS[work.node.attrs["rounding"]], saturate=True
    )


def _reduce(task: _Task, work: Work) -> Tile:
    tile, axis, fold = task.tile(work.operands[0]), work.node.attrs["axis"], FOLDS[work.node.op]
    if axis == len(tile.shape) - 1:
        return task.emit(f"ROW{fold}_SINGLE", work, tile)
    return task.emit(f"ROW{fold}LINE", work, tile, axis=axis)


def _window(task: _Task, work: Work) -> Tile:
    """Each tap joins the windows that it lies within the image for, so nothing is ever padded."""
    x, start, *weights = work.operands
    cells, totals = task.tile(x), task.fill(task.place(work.result), start)
    (images, *_, channels), (image, row, column, _) = totals.shape, (a.outer for a in cells.axes)
    down, across = work.node.attrs["stride"]
    for y, z in itertools.product(taps(work, 1), taps(work, 2)):
        windows = Piece(
            work.result.value, (Span(0, images), y.windows, z.windows, Span(0, channels))
        )
        strides = image, row * down, column * across, 1
        seen = cells.viewed(windows.shape, strides, y.cell * row + z.cell * column)
        for piece in weights:
            weight = task.tile(piece).part((0, y.position, z.position, 0), (1, 1, 1, channels))
            seen = task.kernel.emit("MUL", task.scratch(windows, seen.dtype), seen, weight)
        part = totals.part(windows.corner, windows.shape)
        task.kernel.emit(FORMS[work.node.attrs["fold"]].tiles, part, part, seen)
    return totals


_EMITTERS: dict[str, Callable[[_Task, Work], Tile]] = {
    **dict.fromkeys(RELATIONS, _compare),
    **dict.fromkeys(FOLDS, _reduce),
    "select": _select,
    "cast": _cast,
    "window": _window,
    "bitcast": lambda task, work: replace(
        task.tile(work.operands[0]), dtype=work.node.output.dtype
    ),
    "expand": lambda task, work: task.fill(task.place(work.result), work.operands[0]),
    "lookup": lambda task, work: task.emit(
        "GATHER_FROM_UB", work, *map(task.tile, reversed(work.operands))
    ),
}
