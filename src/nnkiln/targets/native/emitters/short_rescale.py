"""`rescale` for cores of 32 bits that may have no floats, built on the high half of a product."""

from __future__ import annotations

import numpy as np

from nnkiln.core.memo import once_for_a_node
from nnkiln.ir.graph import Node
from nnkiln.ir.types import INT32, INT64, Array, is_integer
from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.emitters.float_products import rounded_product
from nnkiln.targets.native.emitters.integers import Pending, high_product
from nnkiln.targets.native.emitters.scope import Scope
from nnkiln.targets.native.integer_lines import IntegerLine, real_scale


def short_rescale(scope: Scope, node: Node, x: Reg, sign_matters: bool) -> Pending | None:
    """The result less its zero point, or None if only the general forms will do."""
    if line := scope.group.integer_lines.get(node):
        return _by_line(scope, x, line).plus(-node.attrs["output_zp"])
    if x.dtype != INT32 or (scale := real_scale(node)) is None:
        return None
    is_short = node.output.dtype.itemsize <= 2
    if is_short and (scale == 1).all():
        return Pending.of(x)
    if not is_integer(node.inputs[1].dtype):
        return Pending.of(rounded_product(scope, node, x)) if is_short else None
    constants = _doubled_constants(node)
    return _by_doubled_product(scope, node, x, *constants, sign_matters) if constants else None


def _pair(scope: Scope, first: Array, second: Array) -> tuple[Reg, Reg]:
    """Side by side, a scalar core reaches both from one pointer, and may load them at once."""
    kernel, site = scope.kernel, scope.site
    if not scope.cpu.is_scalar or first.shape != second.shape:
        return kernel.constant(first, site), kernel.constant(second, site)
    both = kernel.constant(np.stack([first, second], axis=-1).view(INT64)[..., 0], site)
    return both.to(INT32), (both >> 32).to(INT32)


def _by_line(scope: Scope, x: Reg, line: IntegerLine) -> Pending:
    if line.lead.any():
        x += scope.kernel.constant(line.lead, scope.site)
    slope, offset = _pair(scope, line.slope, line.offset)
    total = high_product(scope.cpu, x << line.left if line.left else x, slope) + offset
    return Pending.of(total >> scope.kernel.constant(line.shift, scope.site))


@once_for_a_node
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
    factor, count = _pair(scope, doubled, remaining)
    product = high_product(scope.cpu, x, factor, node.attrs["rounding"] == "double") + x
    if sign_matters:
        product += x >> 31
    has_room = remaining.min() > 0 and node.output.dtype.itemsize <= 2
    zero = node.attrs["output_zp"] if has_room else 0
    return Pending.of(((product >> count) + (2 * zero + 1)) >> 1, offset=-zero)
