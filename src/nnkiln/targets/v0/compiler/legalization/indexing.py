"""Tables, gathers and scatters: as copies, as a matrix product, or as a loop over the indices."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import bitcast, sliced
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import BOOL, FLOAT32, FLOAT64, INT16, INT32, UINT8, Array, limits
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.v0.compiler.legalization.idioms import centred, check_range, flat, zeros
from nnkiln.targets.v0.compiler.legalization.loops import repeated, row, with_row

RULES = Rules()

_MOST_COPIES = 4096  # in straight code
_MOST_ONE_HOT = 1 << 24  # elements
_FRACTION_BITS = 7  # of a position in a table of int16


@RULES.on("table")
def table_as_gather(b: Builder, node: Node) -> Value:
    x, entries = node.inputs
    positions = centred(b, b.reshape(x, (1, x.type.size)), INT32, limits(x.dtype)[0])
    if x.dtype != INT16:
        found = _rows_at(b, b.reshape(entries, (256, 1)), positions)
        return b.reshape(found, x.shape)
    entries = b.reshape(entries, (entries.type.size, 1))
    entry = b.op("logical_right_shift", positions, _FRACTION_BITS)
    left, right = (b.cast(_rows_at(b, entries, at), INT32) for at in (entry, b.op("add", entry, 1)))
    fraction = b.op("bitwise_and", flat(b, positions), 2**_FRACTION_BITS - 1)
    rise = b.op("mul", b.op("sub", right, left), fraction)
    return b.reshape(b.op("add", b.op("mul", left, 2**_FRACTION_BITS), rise), x.shape)


@RULES.on("gather")
def copies_of_known_rows(b: Builder, node: Node) -> Value | None:
    """Neighbouring rows are copied together, and so are all the batches."""
    values, indices = node.inputs
    known = _same_in_each_batch(b, indices) if node.output.type.size else None
    if known is None or known.min() < 0 or known.max() >= values.shape[1]:
        return None
    runs = np.split(known, np.flatnonzero(np.diff(known) != 1) + 1)
    if len(runs) > _MOST_COPIES:
        return None
    return b.op("concat", *(sliced(b, values, 1, int(r[0]), len(r)) for r in runs), axis=1)


def _same_in_each_batch(b: Builder, indices: Value) -> Array | None:
    tile = b.producer(indices)
    if tile and tile.op == "tile" and tile.attrs["multiples"][1] == 1:
        indices = tile.inputs[0]
    known = indices.data
    return known[0] if known is not None and (known == known[0]).all() else None


@RULES.on("gather")
def gather(b: Builder, node: Node) -> Value:
    values = node.inputs[0]
    positions, (batches, rows, length) = _checked_positions(b, node), values.shape
    if not values.type.size or not positions.type.size:
        return zeros(values.dtype, node.output.shape)
    found = _rows_at(b, b.reshape(values, (batches * rows, length)), positions)
    return b.reshape(found, node.output.shape)


@RULES.on("scatter")
def scatter(b: Builder, node: Node) -> Value:
    values, _, updates = node.inputs
    positions, length = flat(b, _checked_positions(b, node)), values.shape[2]
    if not values.type.size or not updates.type.size:
        return values

    def turn(b: Builder, number: Value, x: Value, positions: Value, updates: Value) -> list[Value]:
        at, new = row(b, positions, number, 1), row(b, updates, number, length)
        if node.attrs["combine"] != "replace":
            new = b.cast(b.op(node.attrs["combine"], row(b, x, at, length), new), x.dtype)
        return [with_row(b, x, at, new)]

    operands = flat(b, values), positions, flat(b, updates)
    (updated,) = repeated(b, positions.type.size, turn, *operands)
    return b.reshape(updated, values.shape)


def _checked_positions(b: Builder, node: Node) -> Value:
    """The indices as int32, counted through the rows of all batches."""
    indices, (batches, rows, _) = node.inputs[1], node.inputs[0].shape
    message = f"an index is outside an axis of size {rows}"
    if rows:
        check_range(b, indices, 0, rows - 1, message)
    elif indices.type.size:
        b.results("check", constant(False), message=message)
    firsts = constant(np.arange(batches)[:, np.newaxis] * rows, INT32)
    return b.op("add", b.cast(indices, INT32), firsts) if batches > 1 else b.cast(indices, INT32)


def _rows_at(b: Builder, matrix: Value, positions: Value) -> Value:
    """The result is flat. Each position is that of a row."""
    (rows, length), count = matrix.shape, positions.type.size
    side = math.isqrt(rows - 1) + 1
    # With few positions, a loop does less than a pass over the matrix would.
    if length == 1 and matrix.dtype.itemsize <= 4 and side <= count <= _MOST_ONE_HOT // side:
        return _looked_up(b, flat(b, matrix), b.reshape(positions, (1, count, 1)), side)

    def turn(b: Builder, number: Value, found: Value, x: Value, positions: Value) -> list[Value]:
        return [with_row(b, found, number, row(b, x, row(b, positions, number, 1), length))]

    blank = zeros(matrix.dtype, (count * length,))
    return repeated(b, count, turn, blank, flat(b, matrix), flat(b, positions))[0]


def _looked_up(b: Builder, entries: Value, positions: Value, side: int) -> Value:
    """With the entries laid out as a square, a product picks the row, and a sum the column.

    An entry's bits travel as a whole number, in a float that holds it exactly.
    """
    dtype = entries.dtype
    bits = UINT8 if dtype == BOOL else np.dtype(f"u{dtype.itemsize}")
    convert = b.cast if dtype == BOOL else lambda x, into: bitcast(b, x, into)
    carrier = FLOAT32 if bits.itemsize <= 2 else FLOAT64
    square = b.op("pad", convert(entries, bits), 0, padding=((0, side**2 - entries.type.size),))
    square = b.cast(b.reshape(square, (1, side, side)), carrier)
    down, steps = b.op("intdiv", positions, side), constant(np.arange(side), INT32)
    across = b.op("sub", positions, b.op("mul", down, side))
    rows = b.op("matmul", b.cast(b.op("equal", down, steps), carrier), square, dtype=carrier)
    found = b.op("reduce_sum", b.op("select", b.op("equal", across, steps), rows, 0), axis=2)
    return convert(b.op("cast", flat(b, found), dtype=bits, rounding="truncate"), dtype)
