"""Which box of each value of a chain is needed for one box of its result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import FLOAT32, INT32, Shape
from nnkiln.passes.expansions.ranks import aligned


class Span(NamedTuple):
    start: int
    size: int


Box: TypeAlias = tuple[Span, ...]


class Piece(NamedTuple):
    value: Value
    box: Box

    @property
    def shape(self) -> Shape:
        return tuple(span.size for span in self.box)

    @property
    def corner(self) -> Shape:
        return tuple(span.start for span in self.box)


class Work(NamedTuple):
    node: Node
    result: Piece
    operands: tuple[Piece, ...]


class Tap(NamedTuple):
    """Along one axis: at `position` in the kernel, the `windows` see the cells from `cell` on."""

    position: int
    windows: Span
    cell: int


def works(chain: Graph, box: Box) -> list[Work]:
    """In the order in which they can be done."""
    wanted: dict[Value, dict[Box, None]] = {chain.outputs[0]: {box: None}}
    found = []
    for node in reversed(chain.nodes):
        for each in wanted[node.output]:
            found.append(Work(node, Piece(node.output, each), tuple(_operands(node, each))))
            for value, needed in found[-1].operands:
                wanted.setdefault(value, {})[needed] = None
    return found[::-1]


def scalar_of(value: Value) -> int | float | None:
    """A constant that an instruction can hold."""
    if value.data is None or value.data.size > 1 or value.dtype not in (INT32, FLOAT32):
        return None
    scalar: int | float = value.data.item()
    return scalar


def loads(todo: Sequence[Work]) -> list[Piece]:
    """The largest comes last, so that the flag which announces it covers all the others."""
    made = {work.result for work in todo}
    read = dict.fromkeys(piece for work in todo for piece in work.operands if piece not in made)
    stored = (piece for piece in read if scalar_of(piece.value) is None)
    return sorted(stored, key=lambda piece: math.prod(piece.shape))


def taps(work: Work, axis: int) -> Iterator[Tap]:
    """Counted within the pieces. Padding is left out."""
    windows, cells = work.result.box[axis], work.operands[0].box[axis]
    kernel, stride, dilation, before = _geometry(work.node, axis)
    for position in range(kernel):
        offset = windows.start * stride + position * dilation - before - cells.start
        first, last = max(0, -(offset // stride)), (cells.size - 1 - offset) // stride
        if (count := min(windows.size, last + 1) - first) > 0:
            yield Tap(position, Span(first, count), first * stride + offset)


def _geometry(node: Node, axis: int) -> tuple[int, ...]:
    return tuple(node.attrs[key][axis - 1] for key in ("kernel", "stride", "dilation", "before"))


def _cells(node: Node, axis: int, windows: Span) -> Span:
    """Windows that see nothing but padding get the nearest cell, and do not read it."""
    kernel, stride, dilation, before = _geometry(node, axis)
    first = windows.start * stride - before
    last = first + (windows.size - 1) * stride + (kernel - 1) * dilation
    first, last = (min(max(end, 0), node.inputs[0].shape[axis] - 1) for end in (first, last))
    return Span(first, last + 1 - first)


def _piece(value: Value, box: Box, *whole: int) -> Piece:
    sizes = enumerate(aligned(value.shape, len(box)))
    return Piece(value, tuple(Span(0, n) if n == 1 or i in whole else box[i] for i, n in sizes))


def _operands(node: Node, box: Box) -> list[Piece]:
    first, *others = node.inputs
    if node.op == "lookup":
        return [_piece(first, box), Piece(others[0], (Span(0, *others[0].shape),))]
    if node.op == "window":
        cells = box[0], _cells(node, 1, box[1]), _cells(node, 2, box[2]), box[3]
        return [_piece(first, cells), *(_piece(value, box, 1, 2) for value in others)]
    whole = (node.attrs["axis"],) if "axis" in node.attrs else ()
    return [_piece(value, box, *whole) for value in node.inputs]
