"""RESCALE has integer scales along the last axis, zero points for int8 only, and requirements.

Its shift is from 2 to 62. With a 32-bit multiplier the value must have no more bits than the shift,
and with a 16-bit one the result must fit int32 before it saturates.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnkiln.core.semantics import MEANINGS
from nnkiln.core.semantics.numbers import scale_double, scale_single
from nnkiln.formats.tosa.legalization import staircases
from nnkiln.formats.tosa.legalization.legalizer import TOO_WIDE, BlockedError, Legalizer, Rules
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    Array,
    DType,
    TensorType,
    is_float,
    limits,
)
from nnkiln.layers.common.quantized import integer_scale
from nnkiln.passes.expansions.ranks import aligned
from nnkiln.passes.ranges import lies_within, reach_of_sums

# Tried in turn, in units of the last place of the nearest multiplier.
_MULTIPLIER_CHANGES = (0, 1, -1, 2, -2)
_NO_SHIFT = np.zeros((), INT8)


@dataclass(frozen=True, slots=True)
class _Scale:
    """The arrays have one element, or one for each channel. The zero points are not in it."""

    multiplier: Array
    shift: Array
    rounding: str

    def __call__(self, x: Array) -> Array:
        """Before saturation. Python's integers hold any product."""
        scaled = scale_double if self.rounding == "double" else scale_single
        multiplier, shift = self.multiplier.astype(object), self.shift.astype(INT64)
        return np.asarray(scaled(x.astype(object), multiplier, shift))

    def accepts(self, low: Array, high: Array) -> Array:
        """The channels for which RESCALE's requirements hold."""
        if self.multiplier.dtype == INT16:
            least, most = limits(INT32)
            fits = (least + 256 <= self(low)) & (self(high) <= most - 256)
        else:
            fits = (-self.bound <= low) & (high < self.bound)
        return np.asarray(fits & (self.shift >= 2), bool)

    @property
    def bound(self) -> Array:
        return np.asarray(1 << self.shift.astype(INT64) >> 1)


def _rescale(b: Legalizer, node: Node) -> Value | None:
    x, multiplier, shift = node.inputs
    if moved := _along_the_last_axis(b, node):
        return moved
    if multiplier.data is None or shift.data is None:
        return _at_run_time(b, node)
    if is_float(multiplier.dtype):
        return _of_float_scale(b, node, multiplier.data.ravel())
    if multiplier.data.min() < 0 or not lies_within(b.range(shift), (0, 62)):
        raise BlockedError("with a scale that always fails")
    rounding = node.attrs["rounding"] if shift.data.max() > 31 else "single"
    multipliers, shifts = np.broadcast_arrays(multiplier.data.ravel(), shift.data.ravel())
    scale = _Scale(multipliers, shifts, rounding)
    if rounding == "double":
        scale = replace(scale, multiplier=scale.multiplier.astype(INT32))
    low, high = _reach(b, x, len(scale.shift))
    zero = node.attrs["input_zp"]
    reach = low - zero, high - zero
    if x.dtype == INT64 and scale.multiplier.dtype == INT16 and scale.shift.min() >= 2:
        # Nothing else reads int48, so sums that need it cannot be guarded.
        needs_int48 = not lies_within(b.range(x), limits(INT32))
        if needs_int48 or scale.accepts(*reach).all():
            return _with_output_zero(b, node, lambda **out: _emit(b, x, scale, **out))
    if x.dtype == INT64 or (zero and x.dtype != INT8):
        x, zero = _centred(b, x, zero), 0
    return _with_output_zero(b, node, lambda **out: _guarded(b, x, zero, scale, reach, **out))


def _along_the_last_axis(b: Legalizer, node: Node) -> Value | None:
    """Makes one last axis of those along which the scale varies."""
    (x, *scale), whole = node.inputs, node.output.shape
    varies = aligned(np.broadcast_shapes(*(each.shape for each in scale)), len(whole))
    if x.shape == whole and math.prod(varies[:-1]) == 1:
        return None
    x = b.int32(x) if x.dtype == INT64 else x
    order = sorted(range(len(whole)), key=lambda axis: varies[axis] > 1)
    channels = math.prod(varies)

    def as_rows(value: Value, shape: tuple[int, ...]) -> Value:
        value = b.reshape(value, aligned(value.shape, len(shape)))
        multiples = tuple(full // own for full, own in zip(shape, value.shape, strict=True))
        if value.data is None:
            value = b.op("tile", value, multiples=multiples)
        else:
            value = constant(np.tile(value.data, multiples))
        moved = b.transpose(value, order)
        return b.reshape(moved, (math.prod(shape) // channels, channels))

    rows = b.op("rescale", as_rows(x, whole), *(as_rows(s, varies) for s in scale), **node.attrs)
    return b.transpose(b.reshape(rows, [whole[axis] for axis in order]), np.argsort(order).tolist())


def _reach(b: Legalizer, x: Value, channels: int) -> tuple[Array, Array]:
    """The least and the greatest x of each channel of the scale."""
    producer = b.producer(x)
    while producer and producer.op == "reshape" and producer.inputs[0].shape[-1:] == x.shape[-1:]:
        producer = b.producer(producer.inputs[0])
    sums = reach_of_sums(producer) if producer and channels > 1 else None
    low, high = (np.full(channels, end, INT64) for end in b.range(x))
    return (low, high) if sums is None else (np.maximum(low, sums[0]), np.minimum(high, sums[1]))


def _centred(b: Legalizer, x: Value, zero_point: int) -> Value:
    low, high = b.range(x)
    if not lies_within((low - zero_point, high - zero_point), limits(INT32)):
        raise BlockedError(TOO_WIDE)
    return b.op("sub", b.int32(x), zero_point) if zero_point else b.int32(x)


def _with_output_zero(b: Legalizer, node: Node, scaled: Callable[..., Value]) -> Value:
    """`scaled` takes a dtype and an output_zp that RESCALE allows."""
    dtype, zero = node.output.dtype, node.attrs["output_zp"]
    if dtype == INT8 or not zero:
        return scaled(dtype=dtype, output_zp=zero)
    least, most = limits(dtype)
    if not lies_within((least - zero, most - zero), limits(INT32)):
        raise BlockedError(TOO_WIDE)
    number = b.op("clamp", scaled(dtype=INT32, output_zp=0), low=least - zero, high=most - zero)
    return b.cast(b.plus(number, zero), dtype)


def _emit(b: Legalizer, x: Value, scale: _Scale, **attrs: Any) -> Value:
    operands = (
        constant(array if x.shape else array.reshape(()))
        for array in (scale.multiplier, scale.shift.astype(INT8))
    )
    return b.legal("rescale", x, *operands, rounding=scale.rounding, **attrs)


def _at_run_time(b: Legalizer, node: Node) -> Value:
    """Whoever supplies the scale answers for the requirements."""
    x, *scale = node.inputs
    if is_float(scale[0].dtype):
        raise BlockedError("with a float scale that is not a constant")
    channels = max(each.type.size for each in scale)
    scale = [b.reshape(each, (each.type.size,)) for each in scale]
    scale = [b.op("tile", each, multiples=(channels // each.type.size,)) for each in scale]
    rows = b.reshape(x, x.shape or (1,))
    return b.reshape(b.legal("rescale", rows, *scale, **node.attrs), x.shape)


def _guarded(
    b: Legalizer,
    x: Value,
    input_zp: int,
    scale: _Scale,
    reach: tuple[Array, Array],
    dtype: DType,
    output_zp: int,
) -> Value:
    """`reach` bounds x - input_zp."""
    if not scale.accepts(*reach).all():
        scale = _with_more_bits(scale)
    if scale.accepts(*reach).all():
        return _emit(b, x, scale, dtype=dtype, input_zp=input_zp, output_zp=output_zp)
    x = _centred(b, x, input_zp)
    least, most = (end - output_zp for end in limits(dtype))
    # Values beyond the requirement usually saturate anyway.
    inner = tuple(np.clip(end, -scale.bound, np.maximum(scale.bound - 1, 0)) for end in reach)
    at_inner, at_reach = (np.clip(scale(np.array(ends)), least, most) for ends in (inner, reach))
    if scale.accepts(*inner).all() and np.array_equal(at_inner, at_reach):
        return _emit(b, _between(b, x, *inner), scale, dtype=dtype, output_zp=output_zp)
    number = _by_multiplying(b, x, scale, reach, (least, most))
    return b.cast(b.plus(number, output_zp), dtype)


def _with_more_bits(scale: _Scale) -> _Scale:
    """The same results, with 32-bit multipliers and the longest shifts."""
    multiplier, shift = scale.multiplier.astype(INT64), scale.shift.astype(INT64)
    # Past 31, double rounding would begin.
    longest = np.maximum(shift, 31) if scale.rounding == "double" else 62
    spare = np.minimum(31 - np.frexp(multiplier)[1], longest - shift)
    longer = np.where(multiplier == 0, 62, shift + spare)
    return _Scale((multiplier << spare).astype(INT32), longer, scale.rounding)


def _per_channel(numbers: Array) -> Value:
    is_uniform = (numbers == numbers[0]).all()
    return constant(numbers[0] if is_uniform else numbers, bool if numbers.dtype == bool else INT32)


def _between(b: Legalizer, x: Value, low: Array, high: Array) -> Value:
    least, most = b.range(x)
    x = b.op("maximum", x, _per_channel(low)) if low.max() > least else x
    return b.op("minimum", x, _per_channel(high)) if high.min() < most else x


def _by_multiplying(
    b: Legalizer, x: Value, scale: _Scale, reach: tuple[Array, Array], ends: tuple[int, int]
) -> Value:
    """MUL takes any value whose result fits, but has one shift for all channels.

    The channels that RESCALE refuses have shifts below 32, and so round once.
    """
    multiplier, shift = scale.multiplier.astype(object), scale.shift.astype(object)
    half, divisor = (1 << shift) >> 1, np.maximum(multiplier, 1)
    refused = ~scale.accepts(*reach)
    first = -((half - (ends[0] << shift)) // divisor)
    last = ((ends[1] + 1 << shift) - half - 1) // divisor
    first, last = (
        np.where(refused, np.clip(end, *limits(INT32)), whole).astype(INT64)
        for end, whole in zip((first, last), limits(INT32), strict=True)
    )
    unsaturated, number = _between(b, x, first, last), None
    if not refused.all():
        others = _Scale(scale.multiplier * ~refused, np.where(refused, 62, shift), scale.rounding)
        number = b.op("clamp", _emit(b, x, others, dtype=INT32), low=ends[0], high=ends[1])
    for count in np.unique(scale.shift[refused]).tolist():
        factor = _per_channel(scale.multiplier * (refused & (scale.shift == count)))
        product = b.op("mul", unsaturated, factor, shift=count)
        number = b.op("add", number, product) if number else product
    assert number is not None
    if (reach[0] < first).any():
        number = b.op("select", b.op("greater", _per_channel(first), x), ends[0], number)
    if (reach[1] > last).any():
        number = b.op("select", b.op("greater", x, _per_channel(last)), ends[1], number)
    return number


def _of_float_scale(b: Legalizer, node: Node, scales: Array) -> Value:
    """A nearby RESCALE where one is equal at every step, and otherwise a corrected one."""
    x, dtype = node.inputs[0], node.output.dtype
    zero, output_zp = node.attrs["input_zp"], node.attrs["output_zp"]
    too_many_steps = len(scales) << 8 * dtype.itemsize > staircases.MOST_STEPS
    if too_many_steps or not np.isfinite(scales).all() or scales.min() < 0:
        return _in_floats(b, node)
    low, high = _reach(b, x, len(scales))
    if not lies_within((low.min(), high.max()), limits(INT32)):
        raise BlockedError(TOO_WIDE)

    def exact(points: Array) -> Array:
        out = TensorType(dtype, points.shape)
        with np.errstate(all="ignore"):
            return np.asarray(MEANINGS["rescale"](out, points, scales, _NO_SHIFT, **node.attrs))

    steps = staircases.steps_of(exact, low, high, *limits(dtype))
    points = np.clip(np.concatenate([steps - 1, steps]), low, high)
    expected = exact(points).astype(INT64)
    nearest, shift = integer_scale(scales)
    multiplier, error = nearest, np.full(len(scales), np.inf)
    for change in _MULTIPLIER_CHANGES:
        tried = np.clip(nearest + change, 0, limits(INT32)[1])
        found = np.clip(scale_single(points - zero, tried, shift) + output_zp, *limits(dtype))
        off = np.abs(found - expected).max(axis=0)
        multiplier, error = np.where(off < error, tried, multiplier), np.minimum(off, error)
    if error.max() > 1:
        return _in_floats(b, node)
    scale = [constant(m.squeeze(), t) for m, t in ((multiplier, INT32), (shift, INT8))]
    estimate = b.op("rescale", x, *scale, **{**node.attrs, "rounding": "single"})
    if not error.any():
        return estimate
    treads, channels = staircases.treads(steps, low, high), scale[0].shape
    number = staircases.corrected(
        b, b.int32(x), b.int32(estimate), limits(dtype)[0], treads, channels
    )
    return b.cast(number, dtype)


def _in_floats(b: Legalizer, node: Node) -> Value:
    """What float32_even means, word for word."""
    x, scales, _ = node.inputs
    if scales.dtype != FLOAT32:
        raise BlockedError(f"with a float64 scale that no RESCALE to {node.output.dtype} can match")
    product = b.op("mul", b.cast(_centred(b, x, node.attrs["input_zp"]), FLOAT32), scales)
    product = b.reshape(product, node.output.shape)

    def rounded(dtype: DType, output_zp: int) -> Value:
        least, most = (end - output_zp for end in limits(dtype))
        number = b.op("clamp", b.cast(product, INT32), low=least, high=most)
        return b.cast(b.plus(number, output_zp), dtype)

    return _with_output_zero(b, node, rounded)


RULES: Rules = {"rescale": _rescale}
