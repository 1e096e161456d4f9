"""`rescale` for cores of 32 bits that may have no floats, built on the high half of a product."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.types import FLOAT32, INT32, INT64, UINT8, UINT32, UINT64, Array, is_integer, limits
from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.emitters.integers import Pending, high_product
from nnkiln.targets.native.emitters.scope import Scope
from nnkiln.targets.native.integer_lines import IntegerLine, real_scale

_LOW_HALF = (1 << 32) - 1
# A result of 16 bits saturates at this scale, unless the input is 0. At its inverse, squared, every
# 32-bit input gives 0.
_SATURATING_SCALE = 2.0**17


def short_rescale(scope: Scope, node: Node, x: Reg, sign_matters: bool) -> Pending | None:
    """The result less its zero point, or None if only the general forms will do."""
    if line := scope.group.integer_lines.get(node):
        return _by_line(scope, x, line).plus(-node.attrs["output_zp"])
    if x.dtype != INT32 or (scale := real_scale(node)) is None:
        return None
    if (scale == 1).all() and node.output.dtype.itemsize <= 2:
        return Pending.of(x)
    if not is_integer(node.inputs[1].dtype):
        return _by_mantissa(scope, node, x) if node.output.dtype.itemsize <= 2 else None
    constants = _doubled_constants(node)
    return _by_doubled_product(scope, node, x, *constants, sign_matters) if constants else None


def _pair(scope: Scope, first: Array, second: Array) -> tuple[Reg, Reg]:
    """Side by side, a scalar core reaches both from one pointer, and may load them at once."""
    kernel, site = scope.kernel, scope.site
    if not scope.cpu.is_scalar:
        return kernel.constant(first, site), kernel.constant(second, site)
    both = kernel.constant(np.stack([first, second], axis=-1).view(INT64)[..., 0], site)
    return both.to(INT32), (both >> 32).to(INT32)


def _by_line(scope: Scope, x: Reg, line: IntegerLine) -> Pending:
    if line.lead.any():
        x += scope.kernel.constant(line.lead, scope.site)
    slope, offset = _pair(scope, line.slope, line.offset)
    total = high_product(scope.cpu, x << line.left if line.left else x, slope) + offset
    return Pending.of(total >> scope.kernel.constant(line.shift, scope.site))


@lru_cache(maxsize=4)
def _doubled_constants(node: Node) -> tuple[Array, Array] | None:
    """2 * multiplier - 2**32, and the shift less 32, if they fit. A shift of 31 makes any x 0."""
    multiplier, shift = np.broadcast_arrays(*(np.asarray(x.data, INT64) for x in node.inputs[1:]))
    if not ((multiplier == 0) | ((multiplier >= 1 << 30) & (shift >= 32))).all():
        return None
    doubled = 2 * np.maximum(multiplier, 1 << 30) - (1 << 32)
    remaining = np.where(multiplier == 0, 31, shift - 32).astype(INT32)
    is_uniform = remaining.min() == remaining.max()
    return np.asarray(doubled, INT32), np.asarray(remaining.min() if is_uniform else remaining)


def _by_doubled_product(
    scope: Scope, node: Node, x: Reg, doubled: Array, remaining: Array, sign_matters: bool
) -> Pending:
    """Exact for every x: the product shifted by 31, by all but one of the rest, and by that one."""
    factor, count = _pair(scope, doubled, np.broadcast_to(remaining, doubled.shape))
    if remaining.size == 1:
        factor, count = (scope.kernel.constant(a, scope.site) for a in (doubled, remaining))
    product = high_product(scope.cpu, x, factor, node.attrs["rounding"] == "double") + x
    if sign_matters:
        product += x >> 31
    has_room = remaining.min() > 0 and node.output.dtype.itemsize <= 2
    zero = node.attrs["output_zp"] if has_room else 0
    return Pending.of(((product >> count) + (2 * zero + 1)) >> 1, offset=-zero)


@lru_cache(maxsize=4)
def _mantissas(node: Node) -> tuple[Array, Array]:
    """The scale as a mantissa of 53 bits, and the shift that follows the upper 21 of them."""
    scale = real_scale(node)
    assert scale is not None
    fraction, exponent = np.frexp(scale.clip(_SATURATING_SCALE**-2, _SATURATING_SCALE))
    return np.asarray(np.ldexp(fraction, 53), UINT64), np.asarray(21 - exponent, UINT8)


def _by_mantissa(scope: Scope, node: Node, x: Reg) -> Pending:
    """A float product in integers. Its own rounding shows only where it makes a tie.

    That is within half of its last place, so this slack is added, or for a tie that goes down taken
    away, before the exact product is rounded.
    """
    mantissa, shift = (scope.kernel.constant(a, scope.site).to(UINT64) for a in _mantissas(node))
    size, sign = ((x ^ (x >> 31)) - (x >> 31)).to(UINT32), x >> 31
    is_single = node.inputs[1].dtype == FLOAT32
    if is_single:
        size = _rounded_to_float32(size)
    # The product is upper * 2**32 + lower.
    lower = size.to(UINT64) * (mantissa & _LOW_HALF)
    upper, lower = size.to(UINT64) * (mantissa >> 32) + (lower >> 32), lower & _LOW_HALF
    leading_bit = upper.like(-(1 << 63)) >> (upper | 1).unary("clz")
    slack = (leading_bit << 8 if is_single else leading_bit >> 21).to(INT64)
    if node.attrs["rounding"] == "float32_even":
        slack = (~slack).where(((upper >> shift) & 1).equals(0), slack)
    moved = upper.to(INT64) + ((lower.to(INT64) + slack) >> 32)
    rounded = ((moved >> (shift.to(INT64) - 1)) + 1) >> 1
    return Pending.of((rounded.at_most(limits(INT32)[1] >> 1).to(INT32) ^ sign) - sign)


def _rounded_to_float32(size: Reg) -> Reg:
    """To 24 bits, with ties to even."""
    dropped = size.like(8) - (size | 1 << 23).unary("clz")
    mask = (size.like(1) << dropped) - 1
    return (size + (mask >> 1) + ((size >> dropped) & mask & 1)) & ~mask
