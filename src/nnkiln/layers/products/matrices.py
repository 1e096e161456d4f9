"""Products of matrices. The fully connected layer is a convolution of one cell."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import broadcast
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType, TensorType
from nnkiln.layers.common.quantized import requantize, rounds_as_onnx
from nnkiln.layers.common.windows import image_of_rows
from nnkiln.layers.elementwise.activations import FUSED_ACTIVATIONS, FUSED_CLAMPS, activate
from nnkiln.layers.products import basics as products
from nnkiln.layers.products import hybrid
from nnkiln.layers.table import Layer, Operand, layer_op

_SHUFFLED_INT8 = "SHUFFLED4x16INT8"
# The rows and columns of the blocks in which each format stores its weights.
_BLOCKS = {_SHUFFLED_INT8: (4, 16), "SHUFFLED16x1FLOAT32": (16, 1)}


@layer_op(
    "FULLY_CONNECTED",
    "input filter bias?",
    [
        *products.TYPES,
        "float32 int2 float32 -> float32",
        "int8 int2 int32 -> int8",
        "int16 int2 int32|int64 -> int16",
        "uint8 uint8 int32 -> int16",
        "uint8 uint8 int32 -> int16 uint8",
    ],
    note=f"{products.NOTE} As in LiteRT, only the hybrid form takes a fused TANH or SIGN_BIT. "
    f"The second result of {_SHUFFLED_INT8} is LiteRT's scratch space, and its order may differ.",
    fused_activation_function=FUSED_ACTIVATIONS,
    weights_format=("DEFAULT", *_BLOCKS),
)
def fully_connected(
    layer: Layer, x: Operand, weights: Operand, bias: Operand | None
) -> list[Value]:
    builder = layer.builder
    outputs, depth = weights.shape_of_rank(2)
    keep_axes = layer.options.get("keep_num_dims", False)
    if not depth or math.prod(x.shape) % depth or (keep_axes and x.shape[-1:] != (depth,)):
        raise GraphError(
            f"the filter expects rows of {depth} values, but the input's shape is {list(x.shape)}"
        )
    count = math.prod(x.shape) // depth
    shape = (*x.shape[:-1], outputs) if keep_axes else (count, outputs)
    rows = replace(x, value=builder.reshape(x.value, image_of_rows(count, depth)))
    if layer.options["weights_format"] in _BLOCKS:
        weights = _unshuffled(builder, weights, layer.options["weights_format"])
    if layer.options["weights_format"] == _SHUFFLED_INT8:
        y = _shuffled_product(replace(layer, results=layer.results[:1]), rows, weights, bias)
        return [builder.reshape(y, shape), builder.op("bitwise_xor", x.value, 0x80)]
    if len(layer.results) != 1:
        raise GraphError(f"only the format {_SHUFFLED_INT8} has a second result")
    if layer.options.get("blockwise_filter") and x.dtype == FLOAT32:
        rounded = hybrid.quantize(builder, rows.value, asymmetric=True)
        steps = builder.cast(hybrid.centered(builder, rounded), FLOAT32)
        rows = replace(rows, value=builder.op("mul", steps, rounded.scale))
    product = _hybrid_product if products.is_hybrid(x, weights) else _plain_product
    return [builder.reshape(product(layer, rows, weights, bias), shape)]


def _plain_product(layer: Layer, x: Operand, weights: Operand, bias: Operand | None) -> Value:
    if (activation := layer.options["fused_activation_function"]) not in FUSED_CLAMPS:
        raise UnsupportedError(f"with fused_activation_function {activation}")
    if x.is_integer and weights.checked_quantization().per_channel:
        products.require_symmetric(x, weights)
    y = products.sums(layer, functools.partial(_pointwise, layer.builder), x, weights, bias)
    if not x.is_integer:
        return activate(layer, y)
    scale = products.output_scale(layer, x, weights)
    if layer.rounding == "micro" or weights.dtype == INT16 or rounds_as_onnx(layer):
        y = products.narrow(layer, y, scale)
    else:
        y = requantize(layer.builder, y, scale, layer.output, rounding="float64_away")
    return activate(layer, y)


def _hybrid_product(layer: Layer, x: Operand, weights: Operand, bias: Operand | None) -> Value:
    builder = layer.builder
    rows = hybrid.quantize(builder, x.value, layer.options.get("asymmetric_quantize_inputs", False))
    y = products.add_bias(layer, hybrid.product(builder, rows, weights), bias)
    match layer.options["fused_activation_function"]:
        case "TANH":
            return builder.op("tanh", y)
        case "SIGN_BIT":
            negative = builder.op("greater", 0, builder.op("bitcast", y, dtype=INT32))
            return builder.cast(negative, FLOAT32)
    return activate(layer, y)


def _shuffled_product(layer: Layer, x: Operand, weights: Operand, bias: Operand | None) -> Value:
    """The format stores signed weights, and takes the input's zero point to be 128."""
    builder = layer.builder
    if (x.dtype, layer.output.dtype) != (UINT8, INT16):
        raise GraphError(f"the format {_SHUFFLED_INT8} takes uint8 and gives int16")
    start = products.bias_vector(layer, bias, weights.shape[0], INT32)
    signed = builder.op("bitcast", weights.value, dtype=INT8)
    total = _pointwise(builder, x.value, signed, start, input_zp=128)
    return activate(layer, products.narrow(layer, total, products.output_scale(layer, x, weights)))


def _pointwise(builder: Builder, x: Value, matrix: Value, bias: Value, **zero_points: int) -> Value:
    outputs, depth = matrix.shape
    cells = builder.reshape(matrix, (outputs, 1, 1, depth))
    return builder.op("conv2d", x, cells, bias, **zero_points)


def _unshuffled(builder: Builder, weights: Operand, name: str) -> Operand:
    (outputs, depth), (height, width) = weights.shape, _BLOCKS[name]
    if outputs % height or depth % width:
        raise GraphError(
            f"the format {name} stores blocks of {height} by {width} weights, "
            f"but the filter's shape is {list(weights.shape)}"
        )
    blocks = builder.reshape(weights.value, (outputs // height, depth // width, height, width))
    matrix = builder.reshape(builder.transpose(blocks, (0, 2, 1, 3)), weights.shape)
    return replace(weights, value=matrix)


@layer_op(
    "BATCH_MATMUL",
    "first_input second_input",
    [
        "float32 float32|int8 -> float32",
        "int8 int8 -> int8|int32",
        "int16 int8|int16 -> int16",
    ],
    note="As in LiteRT, an int32 result is the product of the stored integers, without zero "
    "points. In the hybrid form each row keeps its own scale, where LiteRT mixes them up if there "
    "are several batch axes.",
)
def batch_matmul(layer: Layer, left: Operand, right: Operand) -> Value:
    builder, options = layer.builder, layer.options
    # Circle has its own names for the two options.
    adjoint_a = options.get("adj_x", options.get("adjoint_lhs", False))
    adjoint_b = options.get("adj_y", options.get("adjoint_rhs", False))
    a, b = _matrices(builder, left, adjoint_a), _matrices(builder, right, adjoint_b)
    if a.shape[-1] != b.shape[-2]:
        raise GraphError(f"rows of {a.shape[-1]} values cannot meet columns of {b.shape[-2]}")
    column_axis = len(b.shape) - (2 if adjoint_b else 1)
    if products.is_hybrid(left, right):
        rows = hybrid.quantize(builder, a, options.get("asymmetric_quantize_inputs", False))
        total = hybrid.less_zero_point(
            builder, rows, broadcast_product(builder, rows.values, b, INT32), b
        )
        return hybrid.to_float(builder, rows, total, hybrid.channel_scales(right, column_axis))
    if layer.output.dtype in (FLOAT32, INT32):
        return broadcast_product(builder, a, b, layer.output.dtype)
    dtype = INT64 if left.dtype == INT16 else INT32
    total = broadcast_product(builder, a, b, dtype, a_zp=left.zero_point, b_zp=right.zero_point)
    return products.narrow(layer, total, products.output_scale(layer, left, right, column_axis))


def _matrices(builder: Builder, x: Operand, adjoint: bool) -> Value:
    rank = len(x.shape)
    if rank < 2:
        raise GraphError(f"the {x.role} needs at least 2 axes, but its shape is {list(x.shape)}")
    return (
        builder.transpose(x.value, (*range(rank - 2), rank - 1, rank - 2)) if adjoint else x.value
    )


def broadcast_product(
    builder: Builder, a: Value, b: Value, dtype: DType, **zero_points: int
) -> Value:
    """[..., rows, depth] times [..., depth, columns]. The leading axes broadcast.

    Nothing is copied: an axis that only one operand has joins that operand's rows or columns.
    """
    batch = broadcast(*(TensorType(x.dtype, x.shape[:-2]) for x in (a, b)))
    rank = len(batch)
    a, b = (builder.reshape(x, (*[1] * (rank + 2 - len(x.shape)), *x.shape)) for x in (a, b))
    both = [axis for axis in range(rank) if a.shape[axis] == b.shape[axis]]
    only_a = [axis for axis in range(rank) if axis not in both and b.shape[axis] == 1]
    only_b = [axis for axis in range(rank) if axis not in both and a.shape[axis] == 1]
    row, column = rank, rank + 1
    product = builder.op(
        "matmul",
        grouped(builder, a, [*both, *only_b], [*only_a, row], [column]),
        grouped(builder, b, [*both, *only_a], [row], [*only_b, column]),
        dtype=dtype,
        **zero_points,
    )
    sizes = (*batch, a.shape[row], b.shape[column])
    order = [*both, *only_a, row, *only_b, column]
    product = builder.reshape(product, [sizes[axis] for axis in order])
    return grouped(builder, product, *([axis] for axis in np.argsort(order).tolist()))


def grouped(builder: Builder, x: Value, *groups: list[int]) -> Value:
    """`x` with one axis for each group of its axes."""
    order = [axis for group in groups for axis in group]
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    long_axes = [axis for axis in order if x.shape[axis] != 1]
    if long_axes != sorted(long_axes):
        x = builder.transpose(x, order)
    return builder.reshape(x, shape)
