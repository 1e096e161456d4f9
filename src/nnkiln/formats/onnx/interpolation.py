"""Reads images at positions that are known only at run time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnkiln.core.builder import Builder
from nnkiln.formats.onnx.windows import channels_last
from nnkiln.ir.graph import Value
from nnkiln.ir.types import INT32, Shape
from nnkiln.passes.expansions.movement import padded

_CUBIC_SLOPE = -0.75


class Tap(NamedTuple):
    """A cell along one axis, as a whole float, and its share of each sample."""

    cell: Value
    weight: Value | None = None


class Image(NamedTuple):
    """`rows` is [batch, cells, channels]. Beyond the `margin` of zeros, its edge is repeated."""

    rows: Value
    sizes: Shape
    margin: int


def as_image(b: Builder, x: Value, margin: int) -> Image:
    """Of a channels-first tensor."""
    batch, channels, *sizes = x.shape
    amounts = dict.fromkeys(range(1, len(sizes) + 1), (margin, margin))
    cells = padded(b, channels_last(b, x), 0, amounts)
    rows = b.reshape(cells, (batch, math.prod(cells.shape[1:-1]), channels))
    return Image(rows, tuple(sizes), margin)


def nearest_taps(b: Builder, at: Value) -> list[Tap]:
    return [Tap(b.cast(b.cast(at, INT32), at.dtype))]


def linear_taps(b: Builder, at: Value) -> list[Tap]:
    first = b.op("floor", at)
    rest = b.op("sub", at, first)
    return [Tap(first, b.op("sub", 1, rest)), Tap(b.op("add", first, 1), rest)]


def cubic_taps(b: Builder, at: Value) -> list[Tap]:
    """Keys's kernel, with the slope that PyTorch uses."""
    a, second = _CUBIC_SLOPE, b.op("floor", at)
    rest, taps = b.op("sub", at, second), []
    for step in (-1, 0, 1, 2):
        distance = b.op("abs", b.op("sub", rest, step))
        leading, *others = (a + 2, -a - 3, 0, 1) if step in (0, 1) else (a, -5 * a, 8 * a, -4 * a)
        weight = b.op("add", b.op("mul", distance, leading), others[0])
        for coefficient in others[1:]:
            weight = b.op("add", b.op("mul", weight, distance), coefficient)
        taps.append(Tap(b.op("add", second, step), weight))
    return taps


def corners(
    b: Builder, image: Image, axes: Sequence[Sequence[Tap]], first_row: Value | None = None
) -> Iterator[Value]:
    """The weighted cells around each sample, in the taps' broadcast shape and with channels added.

    The taps' first axis is the image's batch. With `first_row`, the image is a stack of several.
    """
    margin, (batch, _, channels) = image.margin, image.rows.shape
    stride, offsets = 1, []
    for size, taps in reversed(list(zip(image.sizes, axes, strict=True))):
        cells = (b.cast(tap.cell, INT32) for tap in taps)
        inside = (b.op("clamp", cell, low=-margin, high=size - 1 + margin) for cell in cells)
        offsets.append([b.op("mul", b.op("add", cell, margin), stride) for cell in inside])
        stride *= size + 2 * margin
    places = itertools.product(*reversed(offsets))
    for terms, taps in zip(places, itertools.product(*axes), strict=True):
        index = combined(b, "add", [*terms, first_row] if first_row else terms)
        flat = b.reshape(index, (batch, index.type.size // batch))
        found = b.reshape(b.op("gather", image.rows, flat), (*index.shape, channels))
        if weights := [tap.weight for tap in taps if tap.weight]:
            found = b.op("mul", found, for_channels(b, combined(b, "mul", weights)))
        yield found


def interpolated(
    b: Builder, image: Image, axes: Sequence[Sequence[Tap]], first_row: Value | None = None
) -> Value:
    return combined(b, "add", list(corners(b, image, axes, first_row)))


def combined(b: Builder, op: str, operands: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(b.op, op), operands)


def for_channels(b: Builder, x: Value) -> Value:
    return b.reshape(x, (*x.shape, 1))
