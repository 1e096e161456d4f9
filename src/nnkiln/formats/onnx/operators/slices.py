"""Operators that cut boxes out of a tensor, join tensors, or put a border around one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from nnkiln.core.builder import Builder
from nnkiln.core.checks import WIDE, check_elements
from nnkiln.core.idioms import boxed, sliced, tiled
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operators.offsets import distance
from nnkiln.formats.onnx.operators.shapes import distinct_axes, given_list, single
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import ceil_div, resized
from nnkiln.ir.types import INT64
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.movement.basics import flipped, joined, padded
from nnkiln.layers.movement.slices import Span, take_spans


@onnx_op(
    "Slice",
    "data starts? ends? axes? steps?",
    note="Where the end is a run-time start plus a constant, the size is fixed: a slice that would "
    "be cut short by the edge is then an error.",
)
def slice_(
    t: Translation,
    x: Value,
    starts: Value | None,
    ends: Value | None,
    axes: Value | None,
    steps: Value | None,
) -> Value:
    if starts is None or ends is None:
        starts, ends = (constant(t.integers(name), INT64) for name in ("starts", "ends"))
    for bounds in (starts, ends):
        check_elements("the starts and ends", bounds.dtype, WIDE)
    count = starts.type.size
    named = given_list(t, axes, "axes") or range(count)
    strides = given_list(t, steps, "steps") or [1] * count
    if {ends.type.size, len(named), len(strides)} != {count}:
        raise GraphError("the starts, ends, axes and steps must be equally many")
    if 0 in strides:
        raise GraphError(f"the steps {list(strides)} include 0")
    spans = [Span(0, length) for length in x.shape]
    for entry, axis in enumerate(distinct_axes(named, len(x.shape))):
        spans[axis] = _span(t, starts, ends, entry, strides[entry], x.shape[axis])
    return take_spans(t.builder, x, spans)


def _span(t: Translation, starts: Value, ends: Value, entry: int, step: int, length: int) -> Span:
    b, origin = t.builder, (constant(0, INT64), 0)
    start, end = (distance(b, origin, (bounds, entry)) for bounds in (starts, ends))
    if start is None and step > 0:
        size = distance(b, (starts, entry), (ends, entry))
        if size is not None and 0 < size <= length:
            first = b.cast(sliced(b, b.reshape(starts, [starts.type.size]), 0, entry, 1), INT64)
            is_from_the_end = t.op("greater", -size, first)
            first = t.op("select", is_from_the_end, t.op("add", first, length), first)
            return Span(first, ceil_div(size, step), step)
    if start is None or end is None:
        start, end = (
            t.known_integers(starts, "starts")[entry],
            t.known_integers(ends, "ends")[entry],
        )
    # Unlike in Python, a backward slice that starts before the first element takes that element.
    taken = range(length)[max(start, -length) : end : step]
    return Span(taken.start if taken else 0, len(taken), step)


@onnx_op("Concat", "inputs...")
def concat(t: Translation, *parts: Value) -> Value:
    # ONNX Runtime lets the other sizes of an empty part differ.
    kept = [part for part in parts if part.type.size] or parts
    axis = resolve_axis(t.integer("axis"), kept[0].shape)
    return kept[0] if len(kept) == 1 else t.op("concat", *kept, axis=axis)


@onnx_op("Split", "input split?")
def split(t: Translation, x: Value, given: Value | None) -> list[Value]:
    axis, count = resolve_axis(t.integer("axis", 0), x.shape), len(t.node.outputs)
    length = x.shape[axis]
    if not count or t.integer("num_outputs", count) != count:
        raise GraphError(f"it has {count} results, which num_outputs must equal, and be above 0")
    if not (sizes := given_list(t, given, "split")):
        size = ceil_div(length, count)
        sizes = (*[size] * (count - 1), length - size * (count - 1) if t.opset >= 18 else size)
    if len(sizes) != count or min(sizes) < 0 or sum(sizes) != length:
        raise GraphError(
            f"axis {axis} of the shape {list(x.shape)} cannot be cut into {count} parts "
            f"of the sizes {list(sizes)}"
        )
    starts = itertools.accumulate(sizes, initial=0)
    return [sliced(t.builder, x, axis, *cut) for cut in zip(starts, sizes, strict=False)]


@onnx_op(
    "Pad",
    "data pads? constant_value? axes?",
    note="Negative pads crop before the rest is reflected, repeated or wrapped.",
)
def pad(
    t: Translation, x: Value, pads: Value | None, fill: Value | None, axes: Value | None
) -> Value:
    b, mode = t.builder, t.choice("mode", ("constant", *_BORDERS))
    margins = _margins(t, x, pads, axes)
    added = [(max(before, 0), max(after, 0)) for before, after in margins]
    if mode == "constant":
        if fill is None or not fill.type.size:
            fill = b.cast(constant(t.real("value", 0.0)), x.dtype)
        return _cropped(b, padded(b, x, single(t, fill, "constant_value"), added), margins)
    x = _cropped(b, x, margins)
    for axis, (before, after) in enumerate(added):
        if before or after:
            if not x.shape[axis]:
                raise GraphError(f"axis {axis} is empty, so the mode {mode} cannot pad it")
            head, tail = _BORDERS[mode](b, x, axis, before, after)
            x = joined(b, [head, x, tail], axis)
    return x


def _margins(
    t: Translation, x: Value, pads: Value | None, axes: Value | None
) -> list[tuple[int, int]]:
    amounts, rank = given_list(t, pads, "pads") or (), len(x.shape)
    named = range(rank) if axes is None else distinct_axes(t.known_integers(axes, "axes"), rank)
    if len(amounts) != 2 * len(named):
        raise GraphError(f"{len(named)} axes need {2 * len(named)} pads, not {len(amounts)}")
    margins = [(0, 0)] * rank
    for entry, axis in enumerate(named):
        margins[axis] = amounts[entry], amounts[len(named) + entry]
    return margins


def _cropped(b: Builder, x: Value, margins: Sequence[tuple[int, int]]) -> Value:
    starts = [max(-before, 0) for before, _ in margins]
    ends = [size + min(after, 0) for size, (_, after) in zip(x.shape, margins, strict=True)]
    sizes = [end - start for start, end in zip(starts, ends, strict=True)]
    if min(sizes, default=0) < 0:
        raise GraphError(f"the pads {list(margins)} remove more than there is")
    return boxed(b, x, starts, sizes)


def _repeated(b: Builder, x: Value, axis: int, length: int) -> Value:
    """Whole copies of x along an axis, enough for that length."""
    return tiled(b, x, resized([1] * len(x.shape), axis, max(ceil_div(length, x.shape[axis]), 1)))


def _last(b: Builder, x: Value, axis: int, count: int) -> Value:
    x = _repeated(b, x, axis, count)
    return sliced(b, x, axis, x.shape[axis] - count, count)


def _first(b: Builder, x: Value, axis: int, count: int) -> Value:
    return sliced(b, _repeated(b, x, axis, count), axis, 0, count)


def _wrapped(b: Builder, x: Value, axis: int, before: int, after: int) -> tuple[Value, Value]:
    return _last(b, x, axis, before), _first(b, x, axis, after)


def _edges(b: Builder, x: Value, axis: int, before: int, after: int) -> tuple[Value, Value]:
    first, last = _first(b, x, axis, 1), _last(b, x, axis, 1)
    return _first(b, first, axis, before), _first(b, last, axis, after)


def _reflected(b: Builder, x: Value, axis: int, before: int, after: int) -> tuple[Value, Value]:
    if not (inner := x.shape[axis] - 1):
        return _wrapped(b, x, axis, before, after)
    later, earlier = _last(b, x, axis, inner), _first(b, x, axis, inner)
    if max(before, after) > inner:  # The mirror image is mirrored again.
        later, earlier = (
            joined(b, [later, flipped(b, earlier, [axis])], axis),
            joined(b, [flipped(b, later, [axis]), earlier], axis),
        )
    head, tail = _first(b, later, axis, before), _last(b, earlier, axis, after)
    return flipped(b, head, [axis]), flipped(b, tail, [axis])


# What goes before and after x along an axis.
_BORDERS: dict[str, Callable[[Builder, Value, int, int, int], tuple[Value, Value]]] = {
    "reflect": _reflected,
    "edge": _edges,
    "wrap": _wrapped,
}
