"""Det, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.core.control import for_loop
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operand_checks import check_floats
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value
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
    start = [filled(b, 1, rows.dtype, (count, 1)), filled(b, -1, rows.dtype, (count, size)), rows]
    y, *_ = for_loop(b, size, start, _eliminate)
    return b.cast(b.reshape(y, x.shape[:-2]), x.dtype)


def _eliminate(b: Builder, index: Value, total: Value, signs: Value, rows: Value) -> list[Value]:
    """Clears a row with the column of its largest element, which thereby becomes zero itself.

    No column is moved. The pivot takes the `signs` of those before it: -1 until they are used.
    """
    size, count, _ = rows.shape
    current, columns = row(b, rows, index), positions(b, size)
    place = b.reshape(b.op("argmax", b.op("abs", current), axis=1), (count, 1))
    is_pivot = b.op("equal", columns, place)
    column = b.op("reduce_sum", b.op("select", is_pivot, rows, 0), axis=2)
    pivot = row(b, column, index)
    factors = b.op("divide", current, b.op("select", b.op("equal", pivot, 0), 1, pivot))
    passed = b.op("select", b.op("greater", place, columns), signs, 1)
    return [
        b.op("mul", total, b.op("mul", pivot, b.op("reduce_product", passed, axis=1))),
        b.op("select", is_pivot, 1, signs),
        b.op("sub", rows, b.op("mul", column, factors)),
    ]
