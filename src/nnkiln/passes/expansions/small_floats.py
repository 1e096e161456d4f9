"""Floats narrower than float32 are stored and moved as integers, and computed on as float32.

The conversions are integer arithmetic. They meet no subnormal float32 that a processor might flush.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32, DType

_FRACTION_BITS, _BIAS, _INFINITY = 23, 127, 0x7F800000  # of float32


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    overflow: int  # the bits of infinity, or of NaN where there is none

    @property
    def shift(self) -> int:
        return _FRACTION_BITS - self.fraction_bits

    @property
    def exponent_offset(self) -> int:
        """What a float32 has more in its exponent field."""
        return (_BIAS - self.bias) << _FRACTION_BITS

    @property
    def least(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)


_FORMATS = {
    "float16": _Format(10, 15, 0x7C00),
    "bfloat16": _Format(7, 127, 0x7F80),
    "float8_e4m3fn": _Format(3, 7, 0x7F),
    "float8_e5m2": _Format(2, 15, 0x7C),
}
_MOVING_KINDS = (Kind.MOVEMENT, Kind.CONTROL, Kind.EFFECT)
_MOVING_OPS = ("bitcast", "dynamic_slice", "dynamic_update_slice", "gather", "select", "table")


def without_small_floats(graph: Graph) -> Graph:
    everything = (x for node in graph.walk() for x in (*node.inputs, *node.outputs))
    if not any(_is_small(x.dtype) for x in (*graph.inputs, *graph.outputs, *everything)):
        return graph
    b = Builder()
    current = {x: b.input(_storage(x.dtype), x.shape, x.name) for x in graph.inputs}

    def stored(x: Value) -> Value:
        if x not in current and x.data is not None:
            current[x] = constant(x.data.view(_storage(x.dtype))) if _is_small(x.dtype) else x
        return current[x]

    for node in graph.nodes:
        b.origin = node.origin
        translate = _moved if _only_moves(node) else _computed
        results = translate(b, node, [*map(stored, node.inputs)])
        current.update(zip(node.outputs, results, strict=True))
    return b.graph(*map(stored, graph.outputs), name=graph.name)


def _is_small(dtype: DType) -> bool:
    return dtype.itemsize < 4 and dtype.kind in "fV"


def _storage(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}") if _is_small(dtype) else dtype


def _only_moves(node: Node) -> bool:
    replaces = node.attrs.get("combine") == "replace"
    return replaces or node.op in _MOVING_OPS or OPS[node.op].kind in _MOVING_KINDS


def _moved(b: Builder, node: Node, operands: list[Value]) -> tuple[Value, ...]:
    attrs: dict[str, Any] = {name: without_small_floats(g) for name, g in node.subgraphs().items()}
    if node.op == "bitcast":
        attrs["dtype"] = _storage(node.output.dtype)
    return b.results(node.op, *operands, **{**node.attrs, **attrs})


def _computed(b: Builder, node: Node, operands: list[Value]) -> tuple[Value, ...]:
    wide = [_widened(b, bits, x.dtype) for bits, x in zip(operands, node.inputs, strict=True)]
    attrs, dtype = dict(node.attrs), node.outputs[0].dtype
    if _is_small(dtype):
        if node.op == "cast":
            return (_narrowed(b, _roughly_float32(b, wide[0]), dtype),)
        if node.op == "matmul":
            attrs["dtype"] = FLOAT32
        if node.op == "clamp":
            attrs |= {end: _rounded_bound(b, attrs[end], dtype) for end in ("low", "high")}
    results = zip(b.results(node.op, *wide, **attrs), node.outputs, strict=True)
    return tuple(_narrowed(b, result, y.dtype) for result, y in results)


def _rounded_bound(b: Builder, bound: float, dtype: DType) -> float:
    """Left to become a float32 first, it would be rounded twice."""
    rounded = b.cast(constant(bound, FLOAT64), dtype).data
    assert rounded is not None
    return bound if math.isinf(bound) else float(rounded)


def _widened(b: Builder, stored: Value, dtype: DType) -> Value:
    if not _is_small(dtype):
        return stored
    if stored.data is not None:
        return constant(stored.data.view(dtype), FLOAT32)
    form, width, bits = _FORMATS[dtype.name], 8 * dtype.itemsize, b.cast(stored, INT32)
    topmost = b.op("logical_left_shift", bits, 32 - width)
    if form.bias == _BIAS:
        return b.op("bitcast", topmost, dtype=FLOAT32)
    size = b.op("bitwise_and", bits, 2 ** (width - 1) - 1)
    normal = b.op("add", b.op("logical_left_shift", size, form.shift), form.exponent_offset)
    special = b.op("bitwise_or", normal, _INFINITY)
    subnormal = b.op("bitcast", b.op("mul", b.cast(size, FLOAT32), form.least), dtype=INT32)
    result = b.op("select", b.op("greater_equal", size, form.overflow), special, normal)
    result = b.op("select", b.op("greater", 1 << form.fraction_bits, size), subnormal, result)
    sign = b.op("bitwise_and", topmost, -(2**31))
    return b.op("bitcast", b.op("bitwise_or", result, sign), dtype=FLOAT32)


def _narrowed(b: Builder, x: Value, dtype: DType) -> Value:
    """To nearest, with ties to even."""
    if not _is_small(dtype):
        return x
    form, width, bits = _FORMATS[dtype.name], 8 * dtype.itemsize, b.op("bitcast", x, dtype=INT32)
    size = b.op("bitwise_and", bits, 2**31 - 1)
    is_odd = b.op("bitwise_and", b.op("logical_right_shift", size, form.shift), 1)
    under_half = 2 ** (form.shift - 1) - 1
    nudged = b.op("add", b.op("add", size, is_odd), under_half - form.exponent_offset)
    result = b.op("minimum", b.op("logical_right_shift", nudged, form.shift), form.overflow)
    if form.bias != _BIAS:
        # The last place of this float32 is the small type's least number, so adding it rounds.
        anchor = constant(form.least * 2**_FRACTION_BITS, FLOAT32)
        raised = b.op("add", b.op("bitcast", size, dtype=FLOAT32), anchor)
        subnormal = b.op("sub", *(b.op("bitcast", each, dtype=INT32) for each in (raised, anchor)))
        least_normal = form.exponent_offset + (1 << _FRACTION_BITS)
        result = b.op("select", b.op("greater", least_normal, size), subnormal, result)
    quiet_nan = form.overflow | 1 << form.fraction_bits - 1
    result = b.op("select", b.op("greater", size, _INFINITY), quiet_nan, result)
    sign = b.op("bitwise_and", b.op("logical_right_shift", bits, 32 - width), 2 ** (width - 1))
    return b.cast(b.op("bitwise_or", result, sign), _storage(dtype))


def _roughly_float32(b: Builder, x: Value) -> Value:
    """If inexact, the neighbour whose last bit is set, which a second rounding cannot notice."""
    if x.dtype == FLOAT32 or x.dtype.itemsize < 4:
        return b.cast(x, FLOAT32)
    if x.dtype.itemsize == 8 and x.dtype != FLOAT64:
        # The same again, for integers with more bits than a float64.
        low = b.op("bitwise_and", x, 2047)
        sticky = b.op("bitwise_and", b.op("add", low, 2047), 2048)
        is_long = b.op("greater", b.op("abs", b.cast(x, FLOAT64)), 2**52)
        x = b.op("select", is_long, b.op("bitwise_or", b.op("sub", x, low), sticky), x)
    exact = b.cast(x, FLOAT64)
    nearest = b.cast(exact, FLOAT32)
    back = b.cast(nearest, FLOAT64)
    overshot = b.cast(b.op("greater", b.op("abs", back), b.op("abs", exact)), INT32)
    inexact = b.cast(b.op("logical_not", b.op("equal", back, exact)), INT32)
    toward_zero = b.op("sub", b.op("bitcast", nearest, dtype=INT32), overshot)
    return b.op("bitcast", b.op("bitwise_or", toward_zero, inexact), dtype=FLOAT32)
