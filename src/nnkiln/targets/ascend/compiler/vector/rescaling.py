"""`rescale` in its four roundings, exactly, without 64-bit numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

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
    """For each channel, floor((x * slope + offset - (x < 0) * drop) / 2**shift)."""

    slope: Array
    offset: Array
    drop: Array
    shift: int

    def at(self, x: Array) -> Array:
        return np.asarray((x * self.slope + self.offset - (x < 0) * self.drop) >> self.shift)

    def first_to_reach(self, level: Array | int) -> Array:
        """Far away for a channel that is flat."""
        lack = (level << self.shift) - self.offset
        lack = lack + (lack <= 0) * self.drop
        first = -(-lack // np.maximum(self.slope, 1))
        return np.where(self.slope == 0, np.where(lack > 0, 2**40, -(2**40)), first)


@recipe("integer", "rescale")
def rescale(b: Arithmetic, node: Node, x: Value) -> Value:
    multiplier, shift = _scale(node)
    rounding, zero = node.attrs["rounding"], node.attrs["input_zp"]
    least, most = limits(node.output.dtype)
    low, high = b.range(x)
    if not lies_within((low - zero, high - zero), limits(INT32)):
        raise UnsupportedError("rescale needs 33 bits to take the zero point from an int32")
    x = b.plus(x, integers(-zero))
    if rounding == "float32_even":
        return _in_float32(b, node, x)
    if rounding == "float64_away":
        return _as_in_float64(b, node, x, multiplier)
    nudge = exact((shift > 31) & (rounding == "double")) << 30
    common = int(shift.max())
    slope, half = exact(multiplier), exact(1) << exact(shift) >> 1
    parts = (part << common - exact(shift) for part in (slope, half + nudge, 2 * nudge))
    slope, offset, drop = parts
    line = _Line(slope, offset + (node.attrs["output_zp"] << common), drop, common)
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
    slope, drop = line.slope * varies, line.drop * (varies & (low < 0))
    offset = np.where(varies, line.offset, line.at(low) << line.shift)
    if varies.any():
        x = b.held(x, low * varies, high * varies)
    spare = math.gcd(1 << line.shift, *slope.flat, *drop.flat).bit_length() - 1
    terms: list[tuple[Factor, Factor]] = [(x, slope >> spare), (exact(1), offset >> spare)]
    if drop.any():
        terms.append((b.right(x, 31), drop >> spare))
    return quotient(b, terms, line.shift - spare)


def _in_float32(b: Arithmetic, node: Node, x: Value) -> Value:
    zero, (least, most) = node.attrs["output_zp"], limits(node.output.dtype)
    if not lies_within((least - zero, most - zero), limits(INT32)):
        raise UnsupportedError("rescale needs 33 bits to add the zero point to an int32")
    product = b.op("mul", b.cast(x, FLOAT32), node.inputs[1])
    whole = b.held(float_to_integer(b, product, "even"), least - zero, most - zero)
    return b.plus(whole, integers(zero))


def _as_in_float64(b: Arithmetic, node: Node, x: Value, scale: Array) -> Value:
    """The product is exact here. In float64 it may round up to a tie, and so to the next result."""
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise UnsupportedError("rescale's float64 scale must be finite and not negative")
    scale = np.atleast_1d(np.where(scale < _LEAST_SCALE, 0, np.minimum(scale, _GREATEST_SCALE)))
    shift = max(_FLOAT64_BITS + 2, _FLOAT64_BITS - int(np.frexp(scale)[1].min()))
    slope = np.frompyfunc(int, 1, 1)(np.ldexp(scale, shift))
    zero, (least, most) = node.attrs["output_zp"], limits(node.output.dtype)
    half = exact(1 << shift - 1)
    if _rounds_as_if_exact(_Line(slope, half, exact(1), shift), scale, most - least):
        return _along(b, x, _Line(slope, half + (zero << shift), exact(1), shift), least, most)
    if node.output.dtype.itemsize > 2 or scale.max() > 2**14:
        raise UnsupportedError("rescale rounds as float64 does only to results of 8 or 16 bits")
    # Half a unit in the last place of the tie is added, which the result below the tie gives.
    far = np.minimum(_Line(slope, 0 * half, exact(0), shift).first_to_reach(1 << 16), 2**31 - 1)
    if b.range(x)[0] == -(2**31) and far.max() == 2**31 - 1 and scale[far == far.max()].any():
        raise UnsupportedError("rescale cannot round as float64 does with so small a scale")
    x = b.held(x, -far, far)
    sign = b.op("add", b.left(b.right(x, 31), 1), 1)
    size = b.knowing(b.op("mul", x, sign), (0, far.max()))
    below = b.knowing(quotient(b, [(size, slope)], shift), (0, 1 << 17))
    exponent = b.right(b.op("bitcast", b.cast(below, FLOAT32), dtype=INT32), 23)
    # Below the first tie, the floats are a quarter as far apart as they are below the second.
    count = b.knowing(b.op("maximum", b.op("sub", exponent, 125), 0), (0, 19))
    unit = b.op("logical_left_shift", 1, count)
    terms: list[tuple[Factor, Factor]] = [(size, slope), (exact(1), half)]
    terms.append((unit, exact(1 << shift - _FLOAT64_BITS - 2)))
    rounded = b.knowing(quotient(b, terms, shift), (0, 1 << 17))
    return b.held(b.plus(b.op("mul", rounded, sign), integers(zero)), least, most)


def _rounds_as_if_exact(line: _Line, scale: Array, levels: int) -> bool:
    """Rounding can only bring a step forward, so it is enough to look just before each one."""
    if levels * scale.size > _MOST_STEPS:
        return False
    level = exact(np.arange(1, levels + 1)).reshape(-1, *(1,) * scale.ndim)
    before = np.minimum(line.first_to_reach(level) - 1, 2**31).astype(FLOAT64)
    return bool((before * scale < level.astype(FLOAT64) - 0.5).all())
