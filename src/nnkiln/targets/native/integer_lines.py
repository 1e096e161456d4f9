"""Replaces `rescale` to a byte, in any rounding, by one high product that is proved equal.

The result is a rising staircase of at most 255 steps, and so is (x * slope + offset) >> count. The
two are equal if they agree on both sides of each step, which leaves an interval for the offset.

That offset has 64 bits, but costs no long addition. Its high half is added to the high product. Its
low half comes from adding a `lead` to x, since the multiples of the slope come near every number
modulo 2**32. A convolution's bias holds the lead for free.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.core.semantics.conversion import MEANINGS
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.sizes import ceil_div, rounded_up
from nnkiln.ir.types import FLOAT64, INT32, INT64, Array, TensorType, is_integer, limits
from nnkiln.passes.ranges import Range, lies_within, own_range, reach_of_sums, result_range

_WORD = 1 << 32
_MOST_SLOPE = limits(INT32)[1]
# A byte with so many bits of fraction leaves room in 32 bits for a high product.
_LONGEST_SHIFT = 21
_ROUND_SHIFT = np.int32(~3)
# Rounding to float32 moves the steps as much as this change of the slope does.
_FARTHEST_SLOPE = 256
# An interval of offsets that is narrower may need a lead that overflows.
_ROOMY = 64
_UNBOUNDED = 1 << 62


@dataclass(frozen=True, slots=True)
class IntegerLine:
    """(high half of ((x + lead) << left) * slope, + offset) >> shift, with the zero point added."""

    lead: Array
    left: int
    slope: Array
    offset: Array
    shift: Array  # one for all channels if that can be proved


@dataclass(frozen=True, slots=True)
class _Steps:
    """Row by row, for x from `low` to `high`: the least x that reaches each level."""

    levels: Array
    starts: Array  # high + 1 if none does
    low: Array
    high: Array

    def of(self, rows: Array) -> _Steps:
        return _Steps(self.levels, self.starts[rows], self.low[rows], self.high[rows])

    def offsets(self, slope: Array, count: Array) -> tuple[Array, Array, Array]:
        """The least offset and the greatest, and whether a steeper slope would part them more."""
        excess = (self.levels << count[:, None]) - self.starts * slope[:, None]
        enough = np.where(self.starts <= self.high[:, None], excess, -_UNBOUNDED)
        too_much = np.where(self.starts > self.low[:, None], excess + slope[:, None], _UNBOUNDED)
        rows, lower, upper = np.arange(len(slope)), enough.argmax(axis=1), too_much.argmin(axis=1)
        steeper = self.starts[rows, lower] >= self.starts[rows, upper]
        return enough[rows, lower], too_much[rows, upper] - 1, steeper


def with_lines(body: Graph, anchor: Node | None) -> tuple[Graph, dict[Node, IntegerLine]]:
    """The lines of a fused group, and the group with the lead in its bias if that can hold it."""
    ranges: dict[Value, Range] = {}
    lines = {}
    for node in body.nodes:
        operands = [ranges.get(x) or own_range(x) for x in node.inputs]
        ranges[node.output] = result_range(node, operands)
        if node.op != "rescale":
            continue
        x = node.inputs[0]
        sums = reach_of_sums(anchor) if anchor and x is anchor.output else None
        if not (line := integer_line(node, *map(np.asarray, sums or operands[0]))):
            continue
        readers = [each for each in (*body.outputs, *_operands(body)) if each is x]
        is_by_channel = line.lead.size == np.atleast_1d(line.lead).shape[-1]
        if anchor and sums and len(readers) == 1 and is_by_channel and x.dtype == INT32:
            body = _with_bias_raised(body, anchor, line.lead.reshape(-1))
            line = replace(line, lead=np.zeros((), INT32))
        lines[node] = line
    return body, lines


def _operands(body: Graph) -> list[Value]:
    return [x for node in body.nodes for x in node.inputs]


def _with_bias_raised(body: Graph, anchor: Node, amounts: Array) -> Graph:
    x, weights, bias = anchor.inputs
    assert bias.data is not None
    raised = anchor.reading((x, weights, constant(bias.data + amounts)))
    return replace(body, nodes=tuple(raised if node is anchor else node for node in body.nodes))


def real_scale(node: Node) -> Array | None:
    """What a `rescale` multiplies by, if that is constant, valid and not negative."""
    _, multiplier, shift = node.inputs
    if multiplier.data is None or shift.data is None or not node.output.type.size:
        return None
    if not lies_within(own_range(shift), (0, 62 if is_integer(multiplier.dtype) else 0)):
        return None
    scale = np.asarray(np.ldexp(multiplier.data.astype(FLOAT64), -shift.data.astype(INT32)))
    # Loops are merged for the strides of these two, which a scale larger than both would not obey.
    is_larger = scale.size > max(multiplier.data.size, shift.data.size)
    return None if is_larger or not (np.isfinite(scale) & (scale >= 0)).all() else scale


def integer_line(node: Node, low: Array, high: Array) -> IntegerLine | None:
    """`low` and `high` bound the input, of each channel or of all."""
    scale = real_scale(node)
    if scale is None or node.output.dtype.itemsize > 1 or node.inputs[0].dtype.itemsize > 4:
        return None
    low, high = (end.astype(INT64) - node.attrs["input_zp"] for end in (low, high))
    if scale.size == 1 or scale.shape[-1] != scale.size:
        low, high = low.min(), high.max()
    if not lies_within((low.min(), high.max()), limits(INT32)):
        return None
    shape = scale.shape
    scale, low, high = (np.broadcast_to(a, shape).reshape(-1) for a in (scale, low, high))
    steps = _find_steps(node, shape, scale, low, high)
    # A channel with no step within its reach is level, whatever its scale.
    moves = ((steps.starts > low[:, None]) & (steps.starts <= high[:, None])).any(axis=1)
    scale = np.where(moves, scale, 0)
    longest = np.where(moves, -1 - np.frexp(scale)[1], _LONGEST_SHIFT)
    left = max(-int(longest.min()), 0)
    if not lies_within((int(low.min()) << left, int(high.max()) << left), limits(INT32)):
        return None
    own = np.minimum(longest + left, _LONGEST_SHIFT).astype(INT32)
    # A single shift is part of the code, so a round one lets more layers share their kernel.
    shared = dict.fromkeys((own.min() & _ROUND_SHIFT, own.min()))
    for shift in (*shared, own.reshape(shape))[: len(shared) + (own.min() < own.max())]:
        count = np.broadcast_to(shift, shape).reshape(-1).astype(INT64) + 32 - left
        if (found := _fit(steps, scale, count, left)) is not None:
            lead, slope, offset = (column.reshape(shape) for column in found.T)
            return IntegerLine(lead, left, slope, offset, np.asarray(shift))
    return None


def _find_steps(
    node: Node, shape: tuple[int, ...], scale: Array, low: Array, high: Array
) -> _Steps:
    """By bisection with the op's own meaning, from a narrow bracket wherever that holds."""
    least, most = limits(node.output.dtype)
    levels, attrs = np.arange(least + 1, most + 1), {**node.attrs, "input_zp": 0}
    operands = [np.broadcast_to(np.asarray(x.data), shape).reshape(-1, 1) for x in node.inputs[1:]]
    result = TensorType(node.output.dtype, (len(scale), len(levels)))
    first, last = low[:, None], high[:, None]

    def reaches(x: Array) -> Array:
        held = x.clip(first, last).astype(INT32)
        inside = MEANINGS["rescale"](result, held, *operands, **attrs) >= levels
        return np.asarray((inside | (x > last)) & (x >= first))

    ideal = (levels - 0.5 - node.attrs["output_zp"]) / np.maximum(scale, 2.0**-64)[:, None]
    guess = ideal.clip(first, last).astype(INT64)
    below = np.where(reaches(guess - 2), first - 1, guess - 2)
    above = np.where(reaches(guess + 2), guess + 2, last + 1)
    return _Steps(levels, _least_that(reaches, below, above), low, high)


def _least_that(holds: Callable[[Array], Array], below: Array, above: Array) -> Array:
    """For a condition that fails up to some point beyond `below`, and holds by `above`."""
    while (above - below > 1).any():
        middle = (below + above + 1) >> 1
        found = holds(middle)
        below, above = np.where(found, below, middle), np.where(found, middle, above)
    return above


def _fit(steps: _Steps, scale: Array, count: Array, left: int) -> Array | None:
    """The lead, slope and offset of each row, for (x * slope + offset) >> count."""
    slope = np.minimum(np.rint(np.ldexp(scale, count)), _MOST_SLOPE).astype(INT64)
    least, most, _ = steps.offsets(slope, count)
    rows = np.flatnonzero((most < least + _ROOMY) & (slope > 0))
    tight = steps.of(rows)
    # The room for the offset is a concave function of the slope. This finds its top.
    slope[rows] = _least_that(
        lambda tried: ~tight.offsets(tried, count[rows])[2],
        np.maximum(slope[rows] - _FARTHEST_SLOPE, 0),
        np.minimum(slope[rows] + _FARTHEST_SLOPE, _MOST_SLOPE),
    )
    least[rows], most[rows], _ = tight.offsets(slope[rows], count[rows])
    # Only a row that is level at the bottom has no lower bound.
    least = np.where(least > -_UNBOUNDED, least, (steps.levels[0] - 1) << count)
    found = []
    for row in np.stack([slope, least, most, steps.low, steps.high], axis=1).tolist():
        if not (constants := _split_offset(left, *row)):
            return None
        found.append(constants)
    return np.array(found, INT64).astype(INT32)


def _split_offset(
    left: int, slope: int, least: int, most: int, low: int, high: int
) -> tuple[int, int, int] | None:
    """None if there is no offset from `least` to `most`, or something would overflow."""
    unit = _WORD >> left
    start = least % unit
    lead = _least_multiple(slope, unit, start, start + most - least) if least <= most else None
    if lead is None or (high + lead) << left > limits(INT32)[1]:
        return None
    offset = -((lead * slope - least) // unit)
    first, last = ((x + lead) * slope // unit + offset for x in (low, high))
    return (lead, slope, offset) if lies_within((first, last), limits(INT32)) else None


def _least_multiple(step: int, modulus: int, low: int, high: int) -> int | None:
    """The least n for which n * step lies from `low` to `high`, modulo, as Euclid would find it."""
    if low == 0 or high >= modulus:
        return 0
    if not (step := step % modulus):
        return None
    if rounded_up(low, step) > high:
        turns = _least_multiple(modulus, step, -high % step, -low % step)
        if turns is None:
            return None
        low += turns * modulus
    return ceil_div(low, step)
