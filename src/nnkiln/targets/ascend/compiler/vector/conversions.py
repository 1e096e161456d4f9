"""Casts, tables, and the way into and out of the three types that chains compute in."""

from __future__ import annotations

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import BOOL, FLOAT32, INT16, INT32, INT64, DType, is_float, limits
from nnkiln.targets.ascend.compiler.vector.builder import Arithmetic, integers, recipe
from nnkiln.targets.ascend.tiles import DTYPES

KINDS = {
    BOOL: "bool",
    **{DTYPES[name]: "integer" for name in ("i8", "u8", "i16", "u16", "i32")},
    **{DTYPES[name]: "float" for name in ("f16", "bf16", "f32")},
}
_UINT16, _BFLOAT16 = DTYPES["u16"], DTYPES["bf16"]


def kind_of_type(op: str, dtype: DType) -> str | None:
    """Indices often come and go as int64, which has casts and nothing else."""
    return "integer" if op == "cast" and dtype == INT64 else KINDS.get(dtype)


def _wide(dtype: DType) -> DType:
    return FLOAT32 if is_float(dtype) else INT32


def widened(b: Arithmetic, x: Value) -> Value:
    if x.dtype == _UINT16:
        return b.low_bits(b.cast(b.op("bitcast", x, dtype=INT16), INT32), 16)
    return x if x.dtype in (BOOL, INT64) else b.cast(x, _wide(x.dtype))


def narrowed(b: Arithmetic, x: Value, dtype: DType) -> Value:
    """An integer must already lie in the type's range."""
    maker = b.producer(x)
    was_widened = x.dtype == _wide(dtype) and dtype.itemsize < x.dtype.itemsize
    if maker and maker.op == "cast" and maker.inputs[0].dtype == dtype and was_widened:
        return maker.inputs[0]
    if dtype == _UINT16:
        return b.op("bitcast", b.cast(b.wrapped(x, INT16), INT16), dtype=dtype)
    return b.cast(x, dtype)


def rounded(b: Arithmetic, x: Value, dtype: DType) -> Value:
    """Still wide, but with the value that it would have in that type."""
    if KINDS.get(dtype) == "integer":
        return b.wrapped(x, dtype)
    return widened(b, narrowed(b, x, dtype))


def float_to_integer(b: Arithmetic, x: Value, rounding: str) -> Value:
    return b.op("cast", x, dtype=INT32, rounding=rounding)


@recipe("float", "cast")
def from_float(b: Arithmetic, node: Node, x: Value) -> Value:
    dtype = node.output.dtype
    if dtype == BOOL:
        return b.op("logical_not", b.op("equal", x, 0))
    if is_float(dtype):
        return x
    if dtype == INT64:
        return b.op("cast", x, **node.attrs)
    return b.held(float_to_integer(b, x, node.attrs["rounding"]), *limits(dtype))


@recipe("integer", "cast")
def from_integer(b: Arithmetic, node: Node, x: Value) -> Value:
    dtype = node.output.dtype
    if dtype == BOOL:
        return b.op("logical_not", b.op("equal", b.cast(x, FLOAT32) if x.dtype == INT64 else x, 0))
    if x.dtype == INT64 and dtype == _BFLOAT16:
        raise UnsupportedError("the vector unit cannot cast int64 to bfloat16")
    if dtype == _BFLOAT16 and max(map(abs, b.range(x))) > 1 << 24:
        # So as not to round twice, the low bits of a large number become one that is sticky.
        sticky = b.op("minimum", b.low_bits(x, 8), 1)
        coarse = b.op("add", b.left(b.right(x, 8), 8), b.left(sticky, 7))
        is_small = b.op("greater", 2.0**24, b.op("abs", b.cast(x, FLOAT32)))
        x = b.op("select", is_small, x, coarse)
    return x if dtype == INT64 else b.cast(x, _wide(dtype))


@recipe("bool", "cast")
def from_bool(b: Arithmetic, node: Node, x: Value) -> Value:
    dtype = node.output.dtype
    return x if dtype == BOOL else as_number(b, x, _wide(dtype))


def as_number(b: Arithmetic, x: Value, dtype: DType) -> Value:
    return b.op("select", x, constant(1, dtype), constant(0, dtype))


@recipe("float", "bitcast")
@recipe("integer", "bitcast")
def bitcast(b: Arithmetic, node: Node, x: Value) -> Value:
    return widened(b, b.op("bitcast", narrowed(b, x, node.inputs[0].dtype), **node.attrs))


@recipe("integer", "table")
def table(b: Arithmetic, node: Node, x: Value, entries: Value) -> Value:
    def entry(index: Value) -> Value:
        found = b.opaque("lookup", (index, entries), entries.dtype, index.shape)
        return b.knowing(found, b.range(entries))

    position = b.plus(x, integers(-np.iinfo(node.inputs[0].dtype).min))
    if node.inputs[0].dtype != INT16:
        return entry(position)
    index = b.right(position, 7)
    left, right = entry(index), entry(b.op("add", index, 1))
    rise = b.op("mul", b.op("sub", right, left), b.low_bits(position, 7))
    return b.op("add", b.left(left, 7), rise)
