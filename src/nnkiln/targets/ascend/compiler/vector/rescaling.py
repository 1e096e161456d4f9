"""`rescale` in its four roundings, exactly, without 64-bit numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32, Array, is_float, limits
from nnkiln.passes.ranges import lies_within
from nnkiln.targets.ascend.compiler.vector.builder import Arithmetic, integers, recipe
from nnkiln.targets.ascend.compiler.vector.conversions import float_to_integer
from nnkiln.targets.ascend.compiler.vector.limbs import Factor, exact, quotient

_LONGEST_SHIFT = 62
_FLOAT64_BITS = 53
# Beyond these, a scale gives only zeros or only saturated results from 33-bit numbers.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-36, 2.0**33
_MOST_STEPS = 1 << 17  # of all channels together, that a proof may visit


@dataclass(frozen=True, slots=True)
class _Line:
    """For each channel, floor((v * slope + offset - (v < 0) * drop) / 2**shift), v = x - origin."""

    slope: Array
    offset: Array
    drop: Array
    shift: int
    origin: int = 0

    def at(self, x: Array) -> Array:
        x = x - self.origin
        return np.asarray((x * self.slope + self.offset - (x < 0) * self.drop) >> self.shift)

    def first_to_reach(self, level: Array | int) -> Array:
        """Far away for a channel that is flat."""
        lack = (level << self.shift) - self.offset
        lack = lack + (lack <= 0) * self.drop
        first = self.origin - (-lack // np.maximum(self.slope, 1))
        return np.where(self.slope == 0, np.where(lack > 0, 2**40, -(2**40)), first)


@recipe("integer", "rescale")
def rescale(b: Arithmetic, node: Node, x: Value) -> Value:
    multiplier, shift = _scale(node)
    rounding, zero = node.attrs["rounding"], node.attrs["input_zp"]
    least, most = limits(node.output.dtype)
    if rounding == "float32_even":
        return _in_float32(b, node, x)
    if rounding == "float64_away":
        return _as_in_float64(b, node, x, multiplier)
    nudge = exact((shift > 31) & (rounding == "double")) << 30
    common = int(shift.max())
    slope, half = exact(multiplier), exact(1) << exact(shift) >> 1
    slope, offset, drop = (n << common - exact(shift) for n in (slope, half + nudge, 2 * nudge))
    line = _Line(slope, offset + (node.attrs["output_zp"] << common), drop, common, zero)
    return _along(b, x, line, least, most)


def _scale(node: Node) -> tuple[Array, Array]:
    multiplier, shift = (x.data for x in node.inputs[1:])
    if multiplier is None or shift is None:
        raise UnsupportedError("the vector unit needs rescale's multiplier and shift as constants")
    longest = 0 if is_float(multiplier.dtype) else _LONGEST_SHIFT
    if shift.min() < 0 or shift.max() > longest:
        raise UnsupportedError(f"rescale's shift must be from 0 to {longest}")
    if not is_float(multiplier.dtype) and multiplier.min() < 0:
        raise UnsupportedError("rescale's multiplier must not be negative")
    multiplier, shift = np.broadcast_arrays(multiplier, shift)
    return multiplier, shift


def _along(b: Arithmetic, x: Value, line: _Line, least: int, most: int) -> Value:
    """x is first held to where the result saturates, which leaves it few bits to multiply."""
    ends = b.range(x)
    low = np.clip(line.first_to_reach(least + 1) - 1, *ends)
    high = np.clip(line.first_to_reach(most), *ends)
    reach = line.at(low).min(), line.at(high).max()
    if lies_within(reach, limits(INT32)):
        return b.held(b.knowing(_on_line(b, x, line, low, high), reach), least, most)
    # The first result that saturates would wrap, so it is chosen and not computed.
    result = b.held(_on_line(b, x, line, low, high), least, most)
    for end, limit, beyond in ((low, least, -1), (high, most, 1)):
        excess = (line.at(end) - limit) * beyond > 0
        if excess.any():
            edge = integers(end)
            is_out = b.at_least(x, edge) if beyond > 0 else b.at_least(edge, x)
            result = _where(b, is_out, excess, limit, result)
    return result


def _where(b: Arithmetic, condition: Value, channels: Array, number: int, other: Value) -> Value:
    if not channels.all():
        condition = b.op("logical_and", condition, constant(channels))
    return b.op("select", condition, integers(number), other)


def _on_line(b: Arithmetic, x: Value, line: _Line, low: Array, high: Array) -> Value:
    """A channel whose result never changes is left out, lest its range widen all the limbs."""
    varies = line.at(low) != line.at(high)
    slope, drop = line.slope * varies, line.drop * (varies & (low < line.origin))
    offset = np.where(varies, line.offset - line.origin * slope, line.at(low) << line.shift)
    if varies.any():
        x = b.held(x, low * varies, high * varies)
    spare = math.gcd(1 << line.shift, *slope.flat, *drop.flat).bit_length() - 1
    terms: list[tuple[Factor, Factor]] = [(x, slope >> spare), (exact(1), offset >> spare)]
    if drop.any():
        terms.append((_sign_mask(b, x, line.origin), drop >> spare))
    return quotient(b, terms, line.shift - spare)


def _centred(b: Arithmetic, x: Value, zero: int) -> Value | None:
    """None if that needs 33 bits."""
    low, high = b.range(x)
    fits = lies_within((low - zero, high - zero), limits(INT32))
    return b.plus(x, integers(-zero)) if fits else None


def _sign_mask(b: Arithmetic, x: Value, zero: int) -> Value:
    if centred := _centred(b, x, zero):
        return b.right(centred, 31)
    return b.op("select", b.at_least(x, integers(zero)), integers(0), integers(-1))


def _centred_float(b: Arithmetic, x: Value, zero: int) -> Value:
    """In halves if need be. Those are exact, so only their sum is rounded."""
    if centred := _centred(b, x, zero):
        return b.cast(centred, FLOAT32)
    high = b.cast(b.op("sub", b.right(x, 16), zero >> 16), FLOAT32)
    low = b.cast(b.op("sub", b.low_bits(x, 16), zero % 2**16), FLOAT32)
    return b.op("add", b.op("mul", high, 2**16), low)


def _in_float32(b: Arithmetic, node: Node, x: Value) -> Value:
    zero, (least, most) = node.attrs["output_zp"], limits(node.output.dtype)
    if not lies_within((least - zero, most - zero), limits(INT32)):
        raise UnsupportedError("rescale needs 33 bits to add the zero point to an int32")
    product = b.op("mul", _centred_float(b, x, node.attrs["input_zp"]), node.inputs[1])
    whole = b.held(float_to_integer(b, product, "even"), least - zero, most - zero)
    return b.plus(whole, integers(zero))


def _as_in_float64(b: Arithmetic, node: Node, x: Value, scale: Array) -> Value:
    """The product is exact here. In float64 it may round up to a tie, and so to the next result."""
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise UnsupportedError("rescale's float64 scale must be finite and not negative")
    scale = np.atleast_1d(np.where(scale < _LEAST_SCALE, 0, np.minimum(scale, _GREATEST_SCALE)))
    shift = max(_FLOAT64_BITS + 2, _FLOAT64_BITS - int(np.frexp(scale)[1].min()))
    slope = np.vectorize(int, [object])(np.ldexp(scale, shift))
    zero, (least, most) = node.attrs["output_zp"], limits(node.output.dtype)
    half, origin = exact(1 << shift - 1), node.attrs["input_zp"]
    line = _Line(slope, half, exact(1), shift)
    if _rounds_as_if_exact(line, scale, reach := max(most - zero, zero - least)):
        return _along(
            b, x, replace(line, offset=half + (zero << shift), origin=origin), least, most
        )
    if node.output.dtype.itemsize > 2 or scale.max() > 2**14:
        raise UnsupportedError("rescale rounds as float64 does only for results of 8 or 16 bits")
    far = line.first_to_reach(reach) * (slope > 0)
    near = b.held(x, *(np.clip(origin + end, *limits(INT32)) for end in (-far, far)))
    if not (centred := _centred(b, near, origin)):
        raise UnsupportedError("rescale needs 33 bits to take the zero point from an int32")
    rounded = _rounded_twice(b, centred, slope, shift)
    return b.held(b.plus(rounded, integers(zero)), least, most)


def _rounded_twice(b: Arithmetic, x: Value, slope: Array, shift: int) -> Value:
    """A product within half a unit in the last place of a tie becomes that tie, and rounds away.

    The whole part of the product tells the size of that unit. It must have at most 17 bits.
    """
    mask = b.right(x, 31)
    # The magnitude is in two terms, since that of the least int32 is no int32.
    flipped = b.knowing(b.op("bitwise_xor", x, mask), (0, max(map(abs, b.range(x)))))
    terms: list[tuple[Factor, Factor]] = [(flipped, slope), (b.op("sub", 0, mask), slope)]
    whole = b.knowing(quotient(b, terms, shift), (0, 1 << 17))
    exponent = b.right(b.op("bitcast", b.cast(whole, FLOAT32), dtype=INT32), 23)
    # The floats just below 1/2 are a quarter as far apart as those below 3/2.
    count = b.knowing(b.op("maximum", b.op("sub", exponent, 125), 0), (0, 19))
    half_unit = b.op("logical_left_shift", 1, count), exact(1 << shift - _FLOAT64_BITS - 2)
    size = quotient(b, [*terms, half_unit, (exact(1), exact(1 << shift - 1))], shift)
    return b.op("sub", b.op("bitwise_xor", b.knowing(size, (0, 1 << 17)), mask), mask)


def _rounds_as_if_exact(line: _Line, scale: Array, levels: int) -> bool:
    """Rounding can only bring a step forward, so it is enough to look just before each one."""
    if levels * scale.size > _MOST_STEPS:
        return False
    level = exact(np.arange(1, levels + 1)).reshape(-1, *(1,) * scale.ndim)
    before = np.minimum(line.first_to_reach(level) - 1, 2**33).astype(FLOAT64)
    return bool((before * scale < level.astype(FLOAT64) - 0.5).all())
