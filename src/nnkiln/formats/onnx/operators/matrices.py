"""Products of matrices."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.core.checks import NUMBERS, check_elements, check_rank, check_same_dtype
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operand_checks import check_broadcasts_to
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32, INT64, is_float
from nnkiln.layers.common.floats import widened
from nnkiln.layers.products.matrices import broadcast_product
from nnkiln.layers.scope import check_size


@onnx_op("MatMul", "a b")
def matmul(t: Translation, a: Value, b: Value) -> Value:
    """A vector is a row on the left and a column on the right, and the result drops that axis."""
    builder = t.builder
    check_same_dtype(a.type, b.type)
    if not a.shape or not b.shape:
        raise GraphError(f"a scalar is no matrix, and the operands are {a.type} and {b.type}")
    rows = a if len(a.shape) > 1 else builder.reshape(a, (1, *a.shape))
    columns = b if len(b.shape) > 1 else builder.reshape(b, (*b.shape, 1))
    y = product(t, widened(builder, rows), widened(builder, columns))
    shape = (*y.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))
    return builder.cast(builder.reshape(y, shape), a.dtype)


@onnx_op("Gemm", "a b c?")
def gemm(t: Translation, a: Value, b: Value, c: Value | None) -> Value:
    builder, dtype = t.builder, a.dtype
    check_same_dtype(*(x.type for x in (a, b, c) if x))
    if t.opset < 29 or not a.shape:
        check_rank("a", a.type, 2)
    check_rank("b", b.type, 2)
    a, b = (
        swapped(builder, x) if t.integer(flag, 0) and len(x.shape) > 1 else x
        for x, flag in ((widened(builder, a), "transA"), (widened(builder, b), "transB"))
    )
    shape = (*a.shape[:-1], b.shape[1])
    if c:
        check_broadcasts_to("c", c, shape)
    rows = a if len(a.shape) > 1 else builder.reshape(a, (1, *a.shape))
    y = _scaled_product(t, rows, b, c and widened(builder, c))
    return builder.cast(builder.reshape(y, shape), dtype)


def _scaled_product(t: Translation, a: Value, b: Value, c: Value | None) -> Value:
    builder, dtype = t.builder, a.dtype
    alpha, beta = t.real("alpha", 1.0), t.real("beta", 1.0)
    c = c if beta else None
    if alpha == 1 and (beta == 1 or not c):
        return product(t, a, b, c)
    # The factors are floats, whatever the operands are.
    real = dtype if is_float(dtype) else FLOAT64
    y = t.op("mul", builder.cast(product(t, a, b), real), alpha)
    if c:
        y = t.op("add", y, t.op("mul", builder.cast(c, real), beta))
    return y if is_float(dtype) else t.op("cast", y, dtype=dtype, rounding="truncate")


def swapped(builder: Builder, x: Value) -> Value:
    """Each matrix transposed."""
    *leading, rows, columns = range(len(x.shape))
    return builder.transpose(x, (*leading, columns, rows))


def product(t: Translation, a: Value, b: Value, addend: Value | None = None) -> Value:
    """[..., rows, depth] times [..., depth, columns], plus `addend`. Leading axes broadcast."""
    builder, (depth, columns) = t.builder, b.shape[-2:]
    check_elements("the operands", a.dtype, NUMBERS)
    if a.shape[-1] != depth:
        raise GraphError(
            f"rows of {a.shape[-1]} values cannot meet columns of {depth}: {a.type} and {b.type}"
        )
    if not is_float(a.dtype):
        y = _integer_product(builder, a, b)
    elif a.dtype != FLOAT32 or not a.type.size or not b.type.size:
        y = broadcast_product(builder, a, b, a.dtype)
    elif b.data is None or math.prod(b.shape[:-2]) != 1:
        y = t.layer("BATCH_MATMUL", a, b)
    else:
        weights, bias = builder.transpose(builder.reshape(b, (depth, columns)), (1, 0)), None
        if addend and addend.data is not None and addend.shape in ((columns,), (1, columns)):
            bias, addend = builder.reshape(addend, (columns,)), None
        y = t.layer("FULLY_CONNECTED", a, weights, bias, keep_num_dims=True)
        y = builder.reshape(y, (*[1] * (len(b.shape) - len(y.shape)), *y.shape))
    return t.op("add", y, addend) if addend else y


def _integer_product(builder: Builder, a: Value, b: Value) -> Value:
    """The core's matmul takes only narrow integers. Sums wrap, so any wider type serves."""
    sums = INT64 if a.dtype.itemsize > 4 else INT32
    rows = builder.reshape(builder.cast(a, sums), (*a.shape, 1))
    columns = builder.reshape(builder.cast(b, sums), (*b.shape[:-2], 1, *b.shape[-2:]))
    terms = builder.op("mul", rows, columns)
    check_size(terms.type, "tensor of products")
    y = builder.op("reduce_sum", terms, axis=len(terms.shape) - 2)
    return builder.cast(builder.reshape(y, (*y.shape[:-2], y.shape[-1])), a.dtype)
