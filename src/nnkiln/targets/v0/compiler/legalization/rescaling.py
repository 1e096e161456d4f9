"""The four roundings of `rescale`, exactly, in 64-bit integers and in floats."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import INT64, is_float, limits
from nnkiln.passes.ranges import own_range
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.v0.compiler.legalization.idioms import broadcast, centred, check_range, reach

RULES = Rules()

_FLOAT_ROUNDINGS = {"float64_away": "away", "float32_even": "even"}
_LONGEST_SHIFT = 62
_NUDGE = 2**30
_LIMB_BITS = 32
_LOW_LIMB = 2**_LIMB_BITS - 1


@RULES.on("rescale")
def rescale(b: Builder, node: Node) -> Value:
    x, multiplier, shift = node.inputs
    longest = 0 if is_float(multiplier.dtype) else _LONGEST_SHIFT
    check_range(b, shift, 0, longest, f"the shift must be from 0 to {longest}")
    wide = centred(b, x, INT64, node.attrs["input_zp"])
    if is_float(multiplier.dtype):
        product = b.op("mul", b.cast(wide, multiplier.dtype), multiplier)
        rounding = _FLOAT_ROUNDINGS[node.attrs["rounding"]]
        scaled = b.op("cast", product, dtype=INT64, rounding=rounding)
    else:
        scaled = _by_integers(b, node, wide)
    zero, (least, most) = node.attrs["output_zp"], limits(node.output.dtype)
    held = b.op("clamp", scaled, low=least - zero, high=most - zero)
    result = b.cast(b.op("add", held, zero) if zero else held, node.output.dtype)
    return broadcast(b, result, node.output.shape)


def _by_integers(b: Builder, node: Node, x: Value) -> Value:
    """(x * multiplier + offset) >> shift, where the offset does all the rounding."""
    source, multiplier, shift = node.inputs
    most = limits(multiplier.dtype)[1]
    check_range(b, multiplier, 0, most, f"the multiplier must be from 0 to {most}")
    greatest = reach(source, node.attrs["input_zp"]) * own_range(multiplier)[1]
    longest = max(0, own_range(shift)[1])
    multiplier, shift = b.cast(multiplier, INT64), b.cast(shift, INT64)
    offset = b.op("logical_right_shift", b.op("logical_left_shift", 1, shift), 1)
    if node.attrs["rounding"] == "double" and longest > 31:
        nudge = b.op("select", b.op("greater", shift, 31), constant(_NUDGE, INT64), 0)
        ends = b.op("sub", offset, nudge), b.op("add", offset, nudge)
        offset = b.op("select", b.op("greater", 0, x), *ends)
    if greatest + (1 << longest) + _NUDGE > limits(INT64)[1]:
        return _in_two_limbs(b, x, multiplier, offset, shift)
    return b.op("arithmetic_right_shift", b.op("add", b.op("mul", x, multiplier), offset), shift)


def _in_two_limbs(b: Builder, x: Value, multiplier: Value, offset: Value, shift: Value) -> Value:
    """The sum has up to 96 bits. A result that needs more than 64 saturates."""

    def limbs(number: Value) -> tuple[Value, Value]:
        high = b.op("arithmetic_right_shift", number, _LIMB_BITS)
        return high, b.op("bitwise_and", number, _LOW_LIMB)

    high, low = (
        b.op("add", b.op("mul", factor, multiplier), term)
        for factor, term in zip(limbs(x), limbs(offset), strict=True)
    )
    carry, low = limbs(low)
    excess = b.op("sub", shift, _LIMB_BITS)
    high = b.op("arithmetic_right_shift", b.op("add", high, carry), b.op("maximum", excess, 0))
    lack = b.op("maximum", b.op("sub", 0, excess), 0)
    raised = b.op("logical_left_shift", high, lack)
    fits = b.op("equal", b.op("arithmetic_right_shift", raised, lack), high)
    least, most = (constant(end, INT64) for end in limits(INT64))
    saturated = b.op("select", b.op("greater", 0, high), least, most)
    whole = b.op("add", raised, b.op("logical_right_shift", low, shift))
    return b.op("select", fits, whole, saturated)
