"""A float product that is rounded to an integer of at most 16 bits, computed with integers alone.

The float's own rounding shows only where it makes a tie, which is within half of its last place.
So that slack is added to the exact product, or taken away if the tie would go down.
"""

from __future__ import annotations

import numpy as np

from nnkiln.core.memo import once_for_a_node
from nnkiln.ir.graph import Node
from nnkiln.ir.types import FLOAT64, INT32, UINT8, UINT32, UINT64, Array, limits
from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.emitters.integers import high_product
from nnkiln.targets.native.emitters.scope import Scope

_LOW_HALF = (1 << 32) - 1
# Below the first scale every int32 gives 0, and above the second every other than 0 saturates.
_VANISHING, _SATURATING = 2.0**-32, 2.0**17
# With so many bits of fraction, the high half of a product near 1/2 has a leading bit.
_FEWEST_FRACTION_BITS = 2
_EXACT_IN_FLOAT32 = 1 << 24


def rounded_product(scope: Scope, node: Node, x: Reg) -> Reg:
    """Of an int32 and the constant scale of a `rescale`. What would saturate stays that large."""
    sign = x >> 31
    size = ((x ^ sign) - sign).to(UINT32)
    rounded = _in_float64 if node.inputs[1].dtype == FLOAT64 else _in_float32
    return (rounded(scope, node, size) ^ sign) - sign


@once_for_a_node
def _parts(node: Node) -> tuple[Array, Array]:
    """The fraction and the exponent of the scale. One that vanishes has the fraction 0."""
    scale = np.asarray(node.inputs[1].data, FLOAT64)
    fraction, exponent = np.frexp(scale.clip(_VANISHING, _SATURATING))
    return np.asarray(fraction * (scale >= _VANISHING)), np.asarray(exponent)


def _in_float32(scope: Scope, node: Node, size: Reg) -> Reg:
    """Ties go to even."""

    def load(array: Array) -> Reg:
        return scope.kernel.constant(np.asarray(array, UINT32), scope.site)

    fraction, exponent = _parts(node)
    least = np.ldexp(fraction, exponent).min(where=fraction > 0, initial=1)
    if least * _EXACT_IN_FLOAT32 < 1 << 8 * node.output.dtype.itemsize:
        size = _rounded_to_24_bits(size)
    fraction_bits = np.maximum(-1 - exponent, _FEWEST_FRACTION_BITS)
    if (left := fraction_bits + 1 + exponent).any():
        size = size.at_most(size.like(1 << 31) >> load(left)) << load(left)
    # Negated, the size of the least int32 fits a signed factor too.
    negated, factor = size.like(0) - size, load(np.ldexp(-fraction, 31).astype(INT32))
    high = high_product(scope.cpu, negated.to(INT32), factor.to(INT32)).to(UINT32)
    low, count = negated * factor, load(fraction_bits - 1)
    leading_bit = high.like(1 << 31) >> (high | 1).unary("clz")
    if_even = (((high >> count) >> 1) & 1) - 1
    carry = (low + ((leading_bit << 8) ^ if_even) < low).to(UINT32)
    moved = (high + ((leading_bit >> 24) ^ if_even) + carry).to(INT32)
    return ((moved >> count.to(INT32)) + 1) >> 1


def _rounded_to_24_bits(size: Reg) -> Reg:
    """With ties to even."""
    dropped = size.like(8) - (size | _EXACT_IN_FLOAT32 >> 1).unary("clz")
    mask = (size.like(1) << dropped) - 1
    return (size + (mask >> 1) + ((size >> dropped) & mask & 1)) & ~mask


def _in_float64(scope: Scope, node: Node, size: Reg) -> Reg:
    """Ties go up. The product has 85 bits, of which `lower` holds 32 and carries the slack."""
    fraction, exponent = _parts(node)
    mantissa, count = (
        scope.kernel.constant(array, scope.site).to(UINT64)
        for array in (np.asarray(np.ldexp(fraction, 53), UINT64), np.asarray(20 - exponent, UINT8))
    )
    lower = size.to(UINT64) * (mantissa & _LOW_HALF)
    upper = size.to(UINT64) * (mantissa >> 32) + (lower >> 32)
    slack = upper.like(1 << 42) >> (upper | 1).unary("clz")
    moved = upper + (((lower & _LOW_HALF) + slack) >> 32)
    return (((moved >> count) + 1) >> 1).at_most(limits(INT32)[1] >> 1).to(INT32)
