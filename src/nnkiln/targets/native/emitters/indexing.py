"""Moves elements whose positions are known only at run time. Every index is checked or clamped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT64, UINT64
from nnkiln.targets.native.code.builder import ZERO, Index, Reg
from nnkiln.targets.native.emitters.elementwise import extremum
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.scope import decoded, encoded, plain
from nnkiln.targets.native.views import View

_COMBINERS: dict[str, Callable[[Reg, Reg], Reg]] = {
    "add": Reg.__add__,
    "mul": Reg.__mul__,
    "maximum": partial(extremum, greatest=True, nan_mode="propagate"),
    "minimum": partial(extremum, greatest=False, nan_mode="propagate"),
}


def element_at(kernel: Kernel, view: View, origin: Sequence[Index], lanes: int = 1) -> Reg:
    stored = kernel.load(view, Site.along(origin, -1, range(lanes)))
    return plain(kernel.cpu, decoded(view, stored), view.dtype)


def emit_gather(kernel: Kernel, node: Node, values: View, indices: View, result: View) -> None:
    length = result.shape[2]
    lanes = min(kernel.cpu.lanes(result.encoding.dtype), 1 << (length.bit_length() - 1))
    with (
        _rows(kernel, node, indices, values.shape[1]) as (batch, row, chosen),
        kernel.f.loop(ceil_div(length, lanes)) as chunk,
    ):
        start = kernel.tile_start(chunk, lanes, length)
        _store(
            kernel,
            result,
            (batch, row, start),
            element_at(kernel, values, (batch, chosen, start), lanes),
        )


def emit_scatter(kernel: Kernel, node: Node, indices: View, updates: View, result: View) -> None:
    # Overlapping vectors would combine some elements twice.
    lanes = math.gcd(kernel.cpu.lanes(result.encoding.dtype), result.shape[2])
    with (
        _rows(kernel, node, indices, result.shape[1]) as (batch, row, chosen),
        kernel.f.loop(result.shape[2] // lanes) as chunk,
    ):
        place = batch, chosen, chunk * lanes
        value = element_at(kernel, updates, (batch, row, chunk * lanes), lanes)
        if combine := _COMBINERS.get(node.attrs["combine"]):
            value = combine(element_at(kernel, result, place, lanes), value)
        _store(kernel, result, place, value)


def move_by_start(kernel: Kernel, box: View, whole: View, start: View) -> None:
    """Move a box from the corner of `whole` to `start`, or as near to it as it fits."""
    distance = ZERO
    for axis, (size, part) in enumerate(zip(whole.shape, box.shape, strict=True)):
        if size > part:
            first = element_at(kernel, start, [ZERO + axis])
            first = first.at_least(0).to(UINT64).at_most(size - part)
            distance += first.index * whole.strides[axis]
    kernel.displace(box, distance)


def emit_check(kernel: Kernel, node: Node, condition: View) -> None:
    with kernel.loops(condition.shape) as origin:
        holds = element_at(kernel, condition, origin)
        kernel.fail_if(~holds, f"{node.place}: {node.attrs['message']}")


@contextmanager
def _rows(kernel: Kernel, node: Node, indices: View, count: int) -> Iterator[tuple[Index, ...]]:
    with kernel.loops(indices.shape) as (batch, row):
        index = element_at(kernel, indices, (batch, row)).to(INT64)
        # As an unsigned number, a negative index is too large as well.
        message = f"{node.place}: an index is outside an axis of size {count}"
        kernel.fail_if(index.to(UINT64) >= count, message)
        yield batch, row, index.index


def _store(kernel: Kernel, view: View, origin: Sequence[Index], value: Reg) -> None:
    kernel.store(view, Site.along(origin, -1, range(value.lanes)), encoded(kernel.cpu, view, value))
