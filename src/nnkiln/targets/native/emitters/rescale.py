"""`rescale` in each of its roundings, by the cheapest form that is equal on every input."""

from __future__ import annotations

import numpy as np

from nnkiln.core.memo import once_for_a_node
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import FLOAT32, INT32, INT64, UINT32, UINT64, Array, is_integer, limits
from nnkiln.targets.native.code.builder import Reg, join
from nnkiln.targets.native.emitters import maths
from nnkiln.targets.native.emitters.integers import Pending
from nnkiln.targets.native.emitters.maths.floats import shifter
from nnkiln.targets.native.emitters.primitives import multiply_add
from nnkiln.targets.native.emitters.scope import Element, Scope
from nnkiln.targets.native.emitters.short_rescale import short_rescale
from nnkiln.targets.native.requantization import FloatScale

_SECOND_ROUNDING = 1 << 30
_LOW_HALF = (1 << 32) - 1


def rescale(scope: Scope, node: Node) -> Element:
    x, multiplier, _ = node.inputs
    _check_scale(scope, node)
    centred = scope.pending(x).plus(-node.attrs["input_zp"])
    reg = centred.settled(scope.cpu, INT32 if centred.fits(INT32) else INT64)
    is_small = scope.cpu.is_microcontroller
    if is_small and (short := short_rescale(scope, node, reg, _sign_matters(node))):
        scaled = short
    elif proved := scope.group.float_scales.get(node):
        scaled = _by_proved_float(scope, reg, proved)
    elif _can_round_by_adding(node):
        scaled = _by_adding_shifter(scope, reg, multiplier, centred.low + centred.offset)
    elif multiplier.dtype.kind == "f":
        scaled = _by_float(scope, node, reg, multiplier)
    elif reg.dtype == INT32 and reg.lanes % 2 == 0 and _has_long_constant_shifts(node):
        scaled = _by_high_halves(scope, node, reg)
    else:
        scaled = _by_any_integer(scope, node, reg)
    return scaled.plus(node.attrs["output_zp"]).clamped(*limits(node.output.dtype))


def _check_scale(scope: Scope, node: Node) -> None:
    _, multiplier, shift = node.inputs
    ranges = [("shift", shift, 0)]
    if is_integer(multiplier.dtype):
        ranges = [("multiplier", multiplier, limits(multiplier.dtype)[1]), ("shift", shift, 62)]
    for name, value, most in ranges:
        if value.data is None or value.data.min() < 0 or value.data.max() > most:
            reg, message = scope.reg(value), f"{node.place}: the {name} must be from 0 to {most}"
            scope.kernel.fail_if((reg < 0) | (reg > most), message)


def _by_proved_float(scope: Scope, x: Reg, scale: FloatScale) -> Pending:
    slope, offset = (scope.kernel.constant(a, scope.site) for a in (scale.slope, scale.offset))
    if scale.negative_offset is not None:
        offset = scope.kernel.constant(scale.negative_offset, scope.site).where(x < 0, offset)
    return Pending.of(multiply_add(scope.cpu, x.to(FLOAT32), slope, offset).to(INT32))


def _can_round_by_adding(node: Node) -> bool:
    scale = node.inputs[1].data
    if node.attrs["rounding"] != "float32_even" or node.output.dtype.itemsize > 2 or scale is None:
        return False
    return bool(np.isfinite(scale).all() and (scale >= 0).all())


def _by_adding_shifter(scope: Scope, x: Reg, scale: Value, least: int) -> Pending:
    """Adding 1.5 * 2**23 rounds a float32 to even, and leaves that integer in the low bits.

    Beyond 2**22 it does not, but the bits of a sum that is not negative still rise with it, so the
    result saturates on the right side.
    """
    assert scale.data is not None
    product, magic = x.to(FLOAT32) * scope.reg(scale), shifter(FLOAT32)
    if least * float(scale.data.max()) <= 2 - magic:
        product = product.at_least(-magic)
    return Pending.of((product + magic).view(INT32) - int(np.float32(magic).view(INT32)))


def _by_float(scope: Scope, node: Node, x: Reg, scale: Value) -> Pending:
    product = x.to(scale.dtype) * scope.reg(scale)
    rounding = "away" if node.attrs["rounding"] == "float64_away" else "even"
    wide = INT32 if node.output.dtype.itemsize < 4 else INT64
    return Pending.of(maths.to_integer(scope.cpu, product, wide, rounding))


def _sign_matters(node: Node) -> bool:
    """Double rounding treats negative numbers apart, unless they all saturate anyway."""
    lowest, _ = limits(node.output.dtype)
    return bool(node.attrs["rounding"] == "double" and node.attrs["output_zp"] > lowest)


def _by_any_integer(scope: Scope, node: Node, x: Reg) -> Pending:
    is_long, x = x.dtype == INT64, x.to(INT64)
    multiplier, shift = (scope.reg(value).to(INT64) for value in node.inputs[1:])
    bias = (x.like(1) << shift) >> 1
    if node.attrs["rounding"] == "double":
        nudge = x.like(-_SECOND_ROUNDING).where(x < 0, _SECOND_ROUNDING)
        bias += nudge.where(shift > 31, 0)
    if not is_long:
        return Pending.of((x * multiplier + bias) >> shift)
    # The sum has up to 95 bits. It is upper * 2**32 plus the low half of lower.
    multiplier &= limits(INT32)[1]  # only tells LLVM that it has 32 bits
    lower = ((x & _LOW_HALF) * multiplier + bias).to(UINT64)
    upper = (x >> 32) * multiplier + (lower >> 32).to(INT64)
    if _has_long_constant_shifts(node):
        return Pending.of(upper >> (shift - 32))
    short = shift.at_most(32)
    raised = upper << (x.like(32) - short)
    joined = raised | ((lower & _LOW_HALF) >> short.to(UINT64)).to(INT64)
    fits = (raised >> (x.like(32) - short)).equals(upper)
    return Pending.of((joined >> (shift - short)).where(fits, (upper >> 63) ^ limits(INT64)[1]))


def _has_long_constant_shifts(node: Node) -> bool:
    _, multiplier, shift = node.inputs
    return multiplier.data is not None and shift.data is not None and shift.data.min() >= 32


@once_for_a_node
def _high_half_constants(node: Node, zero: int) -> tuple[Array, Array, Array, int]:
    multiplier, shift = (np.asarray(value.data, INT64) for value in node.inputs[1:])
    if (abs(zero) + 1) << int(shift.max()) >= 1 << 62:
        zero = 0
    bias = (zero << shift) + (1 << (shift - 1))
    if node.attrs["rounding"] == "double":
        bias += _SECOND_ROUNDING
    return multiplier, np.asarray(bias), np.asarray(shift - 32, INT32), zero


def _by_high_halves(scope: Scope, node: Node, x: Reg) -> Pending:
    """With a shift of 32 or more, only the high half of each 64-bit sum matters.

    Even and odd lanes are multiplied apart, which needs no shuffle that crosses a block.
    """
    # Adding the zero point, and the offset that the result is stored with, costs nothing here.
    zero = node.attrs["output_zp"] + scope.group.destination.encoding.offset
    multiplier, bias, remaining, zero = _high_half_constants(node, zero)
    pairs, sums = x.view(INT64), []
    for first, part in enumerate(((pairs << 32) >> 32, pairs >> 32)):
        site = scope.site.every_other(first)
        # The shifts only tell LLVM that 32 bits are enough for the product's operands.
        factor = (scope.kernel.constant(multiplier, site) << 32) >> 32
        total = part * factor + scope.kernel.constant(bias, site)
        if _sign_matters(node):
            total -= part & (2 * _SECOND_ROUNDING)
        sums.append(total.view(UINT32))
    high = join(sums).pick(
        [lane + 1 if lane % 2 == 0 else x.lanes + lane for lane in range(x.lanes)]
    )
    return Pending.of(
        high.view(INT32) >> scope.kernel.constant(remaining, scope.site), offset=-zero
    )
