"""Ops that read or write a box of a tensor. Where the box lies may be left to run time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import boxed, sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import ceil_div, resized
from nnkiln.ir.types import INT64
from nnkiln.layers.common.axes import check_one_for_each_axis, check_shape
from nnkiln.layers.movement.basics import (
    check_between,
    flipped,
    for_every_type,
    joined,
    padded_along,
)
from nnkiln.layers.table import Layer, Operand, layer_op


@dataclass(frozen=True, slots=True)
class Span:
    """The elements that are taken along one axis."""

    first: int | Value  # an int64 vector of one element, if it is known only at run time
    count: int
    step: int = 1

    @property
    def extent(self) -> int:
        return (self.count - 1) * abs(self.step) + 1 if self.count else 0

    @property
    def behind(self) -> int:
        """How far the lowest element lies before the first."""
        return self.extent - 1 if self.step < 0 and self.count else 0


@dataclass(frozen=True, slots=True)
class _Vector:
    """An operand with an entry for each axis. A PACK may have made only some of them constant."""

    operand: Operand
    entries: Sequence[int | Value]

    def constant(self, index: int) -> int:
        entry = self.entries[index]
        return entry if isinstance(entry, int) else int(self.operand.constant()[index])


@layer_op("SLICE", "input begin size", for_every_type("T int32|int64 int32|int64 -> T"))
def slice_(layer: Layer, x: Operand, begin: Operand, size: Operand) -> Value:
    starts, counts = (_vector(layer.builder, each, len(x.shape)) for each in (begin, size))
    spans = []
    for axis, length in enumerate(x.shape):
        if (count := counts.constant(axis)) == -1:
            spans.append(Span(starts.constant(axis), max(length - starts.constant(axis), 0)))
        elif count < 0:
            raise GraphError(f"the size along axis {axis} is {count}; it must be at least -1")
        else:
            spans.append(Span(starts.entries[axis], count))
    return take_spans(layer.builder, x.value, spans)


@layer_op(
    "STRIDED_SLICE",
    "input begin end strides",
    for_every_type("T int32|int64 int32|int64 int32|int64 -> T"),
    note="With shrink_axis_mask or offset, a position outside the input is an error. LiteRT "
    "moves it to the start, or leaves part of the result unwritten.",
)
def strided_slice(
    layer: Layer, x: Operand, begin: Operand, end: Operand, strides: Operand
) -> Value:
    count = check_one_for_each_axis(begin)
    vectors = [_vector(layer.builder, each, count) for each in (begin, end, strides)]
    spans: list[Span] = []
    shape = []
    for index in _subscripts(layer, count, len(x.shape)):
        if index is not None and _is_set(layer, "new_axis_mask", index):
            shape.append(1)
            continue
        length = x.shape[len(spans)]
        spans.append(Span(0, length) if index is None else _span(layer, index, length, *vectors))
        if index is None or not _is_set(layer, "shrink_axis_mask", index):
            shape.append(spans[-1].count)
    return layer.builder.reshape(take_spans(layer.builder, x.value, spans), shape)


@layer_op(
    "DYNAMIC_UPDATE_SLICE",
    "input update start",
    for_every_type("T T int32|int64 -> T"),
    note="The start is clamped so that the update lies within the input, as the operator defines.",
)
def dynamic_update_slice(layer: Layer, x: Operand, update: Operand, start: Operand) -> Value:
    update.shape_of_rank(len(x.shape))
    check_shape(start, len(x.shape))
    return layer.builder.op("dynamic_update_slice", x.value, update.value, start.value)


def _is_set(layer: Layer, mask: str, index: int) -> bool:
    return bool(layer.options.get(mask, 0) >> index & 1)


def _subscripts(layer: Layer, count: int, rank: int) -> list[int | None]:
    """The indices into begin, end and strides, with None for each axis that they skip."""
    ellipses = [index for index in range(count) if _is_set(layer, "ellipsis_mask", index)]
    if len(ellipses) > 1:
        raise GraphError(f"ellipsis_mask marks {len(ellipses)} entries; the limit is 1")
    place = ellipses[0] if ellipses else count
    before, after = range(place), range(place + 1, count)
    named = sum(not _is_set(layer, "new_axis_mask", index) for index in (*before, *after))
    if named > rank:
        raise GraphError(f"it slices {named} axes, but the input has {rank}")
    return [*before, *[None] * (rank - named), *after]


def _span(
    layer: Layer, index: int, length: int, begin: _Vector, end: _Vector, strides: _Vector
) -> Span:
    if not (step := strides.constant(index)):
        raise GraphError(f"entry {index} of the strides is 0")
    from_edge, to_edge = (_is_set(layer, mask, index) for mask in ("begin_mask", "end_mask"))
    if _is_set(layer, "shrink_axis_mask", index):
        count = 1
    elif layer.options.get("offset") and not to_edge:
        count = max(ceil_div(end.constant(index), step), 0)
    else:
        start = None if from_edge else begin.constant(index)
        taken = range(length)[start : None if to_edge else end.constant(index) : step]
        return Span(taken.start if taken else 0, len(taken), step)
    if not count:
        return Span(0, 0)
    first = (0 if step > 0 else -1) if from_edge else begin.entries[index]
    return Span(_counted_from_the_start(layer.builder, first, length), count, step)


def _counted_from_the_start(builder: Builder, position: int | Value, length: int) -> int | Value:
    if isinstance(position, int):
        return position + length if -length <= position < 0 else position
    is_negative = builder.op("greater", 0, position)
    return builder.op("select", is_negative, builder.op("add", position, length), position)


def _vector(builder: Builder, operand: Operand, length: int) -> _Vector:
    check_shape(operand, length)
    return _Vector(operand, list(_entries(builder, operand.value)))


def _entries(builder: Builder, vector: Value) -> Iterator[int | Value]:
    pending = [vector]
    while pending:
        value = pending.pop()
        node = builder.producer(value)
        if value.data is not None:
            yield from value.data.ravel().tolist()
        elif node and (node.op == "reshape" or (node.op == "concat" and node.attrs["axis"] == 0)):
            pending += [part for part in reversed(node.inputs) if part.type.size]
        else:
            flat = builder.cast(builder.reshape(value, [value.type.size]), INT64)
            yield from (sliced(builder, flat, 0, index, 1) for index in range(value.type.size))


def take_spans(builder: Builder, x: Value, spans: Sequence[Span]) -> Value:
    for axis, (span, length) in enumerate(zip(spans, x.shape, strict=True)):
        _check_within(builder, span, length, f"axis {axis} of the shape {list(x.shape)}")
    lows = [span.first - span.behind if isinstance(span.first, int) else 0 for span in spans]
    if any(isinstance(span.first, Value) for span in spans):
        x, lows = _dynamic_box(builder, x, spans), [0] * len(spans)

    # A stride is a reshape to rows of that length, so a strided axis gets whole rows if it can.
    steps = [abs(span.step) if span.count > 1 else 1 for span in spans]
    sizes = [min(span.count * step, n) for span, step, n in zip(spans, steps, x.shape, strict=True)]
    starts = [min(low, n - size) for low, size, n in zip(lows, sizes, x.shape, strict=True)]
    y = boxed(builder, x, starts, sizes)
    for axis, step in enumerate(steps):
        if step > 1:
            y = _every_nth(builder, y, axis, lows[axis] - starts[axis], spans[axis].count, step)
    return flipped(builder, y, [axis for axis, span in enumerate(spans) if span.step < 0])


def _check_within(builder: Builder, span: Span, length: int, axis: str) -> None:
    least, most = span.behind, length - span.extent + span.behind
    if isinstance(span.first, Value) and least <= most:
        message = f"the slice must begin from {least} to {most} along {axis}"
        check_between(builder, span.first, least, most, message)
    elif isinstance(span.first, Value):
        raise GraphError(f"a slice that spans {span.extent} does not fit in {axis}")
    elif not least <= span.first <= most:
        raise GraphError(f"a slice that spans {span.extent} from {span.first} leaves {axis}")


def _dynamic_box(builder: Builder, x: Value, spans: Sequence[Span]) -> Value:
    firsts = [constant([s.first], INT64) if isinstance(s.first, int) else s.first for s in spans]
    corner = joined(builder, firsts, 0)
    if any(behind := [span.behind for span in spans]):
        corner = builder.op("sub", corner, constant(behind, INT64))
    return builder.op("dynamic_slice", x, corner, size=tuple(span.extent for span in spans))


def _every_nth(builder: Builder, x: Value, axis: int, first: int, count: int, step: int) -> Value:
    whole_rows = padded_along(builder, x, axis, after=count * step - x.shape[axis])
    rows = builder.reshape(whole_rows, resized(x.shape, axis, count, step))
    column = sliced(builder, rows, axis + 1, first, 1)
    return builder.reshape(column, resized(x.shape, axis, count))
