"""Sums of products that need more than 32 bits, by long multiplication in int32.

Factors are cut into limbs of one width. The products of limbs are added column by column, from
the lowest, and each column hands its carry to the next. The width is the one that takes the fewest
instructions, of those at which the factors' ranges show that no column overflows.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Value
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import Array
from nnkiln.passes.ranges import Range
from nnkiln.targets.ascend.compiler.vector.builder import Arithmetic, integers

# An int32, or constants of any size as an array of Python's integers.
Factor: TypeAlias = Value | Array

_WIDTHS = range(31, 7, -1)


def exact(values: object) -> Array:
    return np.atleast_1d(np.asarray(values)).astype(object)


def quotient(b: Arithmetic, terms: Sequence[tuple[Factor, Factor]], shift: int) -> Value:
    """The low 32 bits of floor(sum of the products / 2**shift).

    Only the first factor of a term may be left whole, so it should be the narrower.
    """
    ranges = [(_range(b, x), _range(b, y)) for x, y in terms]
    _, width, is_cut = min(
        (cost, width, is_cut)
        for is_cut in (False, True)
        for width in _WIDTHS
        if (cost := _cost(ranges, shift, width, is_cut)) is not None
    )
    columns: dict[int, list[Value]] = defaultdict(list)
    for x, y in terms:
        firsts = _limbs(b, x, width) if is_cut or not isinstance(x, Value) else {0: x}
        for (i, first), (j, second) in itertools.product(
            firsts.items(), _limbs(b, y, width).items()
        ):
            columns[(i + j) * width].append(_product(b, first, second))
    total, position = integers(0), 0
    for place in sorted(columns):
        column = functools.reduce(b.plus, sorted(columns[place], key=lambda x: x.data is None))
        total, position = b.right(total, min(place, shift) - position), min(place, shift)
        if place - position < 32:
            total = b.plus(total, b.left(column, place - position))
    return b.right(total, shift - position)


def _product(b: Arithmetic, x: Value, y: Value) -> Value:
    for one, other in ((x, y), (y, x)):
        if one.data is not None and b.range(one) == (1, 1):
            return other
    return b.op("mul", x, y)


def _range(b: Arithmetic, x: Factor) -> Range:
    return b.range(x) if isinstance(x, Value) else (x.min(), x.max())


def _count(bounds: Range, width: int) -> int:
    return max(1, ceil_div(max(~bounds[0], bounds[1], 0).bit_length(), width))


def _limbs(b: Arithmetic, x: Factor, width: int) -> dict[int, Value]:
    """The last has the sign. Those that are zero are left out."""
    last = _count(_range(b, x), width) - 1
    if isinstance(x, Value):
        lows = {i: b.low_bits(b.right(x, i * width), width) for i in range(last)}
        return {**lows, last: b.right(x, last * width)}
    parts = [*((x >> i * width) % (1 << width) for i in range(last)), x >> last * width]
    return {i: integers(part) for i, part in enumerate(parts) if part.any()}


def _magnitudes(bounds: Range, width: int) -> list[int]:
    last = _count(bounds, width) - 1
    return [(1 << width) - 1] * last + [max(abs(end >> last * width) for end in bounds)]


def _cost(
    ranges: Sequence[tuple[Range, Range]], shift: int, width: int, is_cut: bool
) -> int | None:
    """None if a column below the shift may overflow. Those above it are free to wrap."""
    bounds: dict[int, int] = defaultdict(int)
    cost = 0
    for x, y in ranges:
        firsts = _magnitudes(x, width) if is_cut else [max(map(abs, x))]
        seconds = _magnitudes(y, width)
        cost += 2 * (len(firsts) - 1) + 2 * len(firsts) * len(seconds)
        for (i, first), (j, second) in itertools.product(enumerate(firsts), enumerate(seconds)):
            bounds[i + j] += first * second
    carry = 0
    for column in range(ceil_div(shift, width)):
        if (total := bounds[column] + carry) >= 2**31:
            return None
        carry = (total >> width) + 1
    return cost
