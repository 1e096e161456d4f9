"""Det, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.core.control import for_loop
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operand_checks import check_floats
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value
from nnkiln.ir.types import INT32
from nnkiln.layers.common.floats import widened
from nnkiln.layers.common.rows import filled, positions, row


@onnx_op("Det", "input")
def determinant(t: Translation, x: Value) -> Value:
    b = t.builder
    check_floats(x)
    if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
        raise GraphError(f"the input must hold square matrices, but is {x.type}")
    count, size = math.prod(x.shape[:-2]), x.shape[-1]
    rows = b.transpose(b.reshape(widened(b, x), (count, size, size)), (1, 0, 2))
    start = [filled(b, 1, rows.dtype, (count, 1)), filled(b, 1, INT32, (count, size)), rows]
    y, *_ = for_loop(b, size, start, _eliminate)
    return b.cast(b.reshape(y, x.shape[:-2]), x.dtype)


def _eliminate(b: Builder, index: Value, total: Value, unused: Value, rows: Value) -> list[Value]:
    """Clears a row with the column of its largest element, which thereby becomes zero itself.

    No column is moved. The sign flips once for each `unused` one that the pivot would pass.
    """
    size, count, _ = rows.shape
    current, columns = row(b, rows, index), positions(b, size)
    place = b.reshape(b.op("argmax", b.op("abs", current), axis=1), (count, 1))
    is_pivot = b.op("equal", columns, place)
    column = b.op("reduce_sum", b.op("select", is_pivot, rows, 0), axis=2)
    pivot = row(b, column, index)
    factors = b.op("divide", current, b.op("select", b.op("equal", pivot, 0), 1, pivot))
    passed = b.op("reduce_sum", b.op("select", b.op("greater", place, columns), unused, 0), axis=1)
    is_even = b.op("equal", b.op("bitwise_and", passed, 1), 0)
    return [
        b.op("mul", total, b.op("select", is_even, pivot, b.op("negate", pivot))),
        b.op("select", is_pivot, 0, unused),
        b.op("sub", rows, b.op("mul", column, factors)),
    ]
