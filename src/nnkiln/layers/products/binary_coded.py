"""Circle's binary-coded quantisation (BCQ), whose weights are expanded to float32 in advance.

Each row of a matrix is the sum of a few planes, and a plane is a scale times a vector of +1 and -1.
"""

from __future__ import annotations

import math

import numpy as np

from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import FLOAT32, UINT8, Array
from nnkiln.layers.common.windows import image_of_rows
from nnkiln.layers.elementwise.activations import FUSED_CLAMPS, activate
from nnkiln.layers.products import basics as products
from nnkiln.layers.table import Layer, Operand, layer_op

_NOTE = (
    "No public source fixes the bit order, so this one is nnkiln's own and may not be Samsung's: "
    "column j is bit j % 32 of word j // 32, counted from the least significant; a set bit is +1; "
    "and the planes of a row lie together, row after row."
)
_WORD_BITS = 32


@layer_op(
    "BCQ_FULLY_CONNECTED",
    "input scales binary bias? clusters",
    ["float32 float32 int32 float32 int32 -> float32"],
    note=f"The input is [hidden, batch] and the result [rows, batch]. {_NOTE}",
    fused_activation_function=FUSED_CLAMPS,
)
def bcq_fully_connected(
    layer: Layer,
    x: Operand,
    scales: Operand,
    binary: Operand,
    bias: Operand | None,
    clusters: Operand,
) -> Value:
    builder = layer.builder
    matrix = _dense(scales, binary, clusters, *layer.positive("weights_hidden_size"))
    (rows, hidden), (depth, batch) = matrix.shape, x.shape_of_rank(2)
    if depth != hidden:
        raise GraphError(f"the weights expect columns of {hidden} values, not of {depth}")
    y = builder.op(
        "conv2d",
        builder.reshape(builder.transpose(x.value, (1, 0)), image_of_rows(batch, hidden)),
        constant(matrix.reshape(rows, 1, 1, hidden)),
        products.bias_vector(layer, bias, rows, FLOAT32),
    )
    return builder.transpose(builder.reshape(activate(layer, y), (batch, rows)), (1, 0))


@layer_op(
    "BCQ_GATHER",
    "scales binary indices clusters",
    ["float32 int32 int32|int64 int32 -> float32"],
    note=_NOTE,
)
def bcq_gather(
    layer: Layer, scales: Operand, binary: Operand, indices: Operand, clusters: Operand
) -> Value:
    builder, axis = layer.builder, layer.options.get("axis", 0)
    if axis not in (0, 1):
        raise GraphError(f"the axis is {axis}; it must be 0 or 1")
    matrix = _dense(scales, binary, clusters, *layer.positive("input_hidden_size"))
    lines = matrix.T if axis else matrix
    picks = builder.reshape(indices.value, (1, math.prod(indices.shape)))
    picked = builder.op("gather", constant(np.ascontiguousarray(lines[np.newaxis])), picks)
    if axis == 0:
        return builder.reshape(picked, (*indices.shape, matrix.shape[1]))
    return builder.reshape(builder.transpose(picked, (0, 2, 1)), (len(matrix), *indices.shape))


def _dense(scales: Operand, binary: Operand, clusters: Operand, hidden: int) -> Array:
    """The matrix [rows, hidden]. Each cluster is a number of planes and a number of rows."""
    count, words = binary.shape_of_rank(2)
    if words != ceil_div(hidden, _WORD_BITS):
        raise GraphError(f"rows of {hidden} bits cannot be stored in {words} words")
    groups = clusters.constant().tolist() if clusters.shape_of_rank(2)[1] == 2 else []
    if not groups or any(bits < 1 or rows < 1 for bits, rows in groups):
        raise GraphError("the clusters must be pairs of a positive number of bits and of rows")
    wanted = sum(bits * rows for bits, rows in groups)
    if (count, scales.shape) != (wanted, (wanted,)):
        raise GraphError(
            f"the clusters need {wanted} planes, but there are {count}, "
            f"with the scales {scales.value.type}"
        )
    octets = np.ascontiguousarray(binary.constant(), "<i4").view(UINT8)
    factors = scales.constant()[:, np.newaxis]
    planes = np.where(np.unpackbits(octets, 1, hidden, bitorder="little"), factors, -factors)
    planes_by_row = np.repeat(*np.transpose(groups))
    with np.errstate(over="ignore", invalid="ignore"):
        return np.add.reduceat(planes, np.cumsum(planes_by_row) - planes_by_row)
