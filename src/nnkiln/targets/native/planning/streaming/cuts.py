"""Chooses where chains begin and end. Its sizes are estimates: only the packed arena is exact."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.passes.fusion import anchor_of
from nnkiln.targets.native.planning.placement import choose_homes
from nnkiln.targets.native.planning.streaming.chain import Chain, is_one_line
from nnkiln.targets.native.planning.streaming.stages import ROWS, links_of
from nnkiln.targets.native.problems import demand
from nnkiln.targets.native.processors import Processor

# Bounds the search. The windows of a longer chain outweigh the tensor that a cut would store.
_MOST_LINKS = 24
# After so many rows of its result, every window of a chain has been full.
_SAMPLED_ROWS = 3
_NEAR = 1.1
_COST_OF_A_TURN = 100  # as bytes that are copied


class _Span(NamedTuple):
    """The links from `start` up to `end`, as a chain or as one whole layer."""

    start: int
    end: int
    peak: int
    cost: int = 0
    streams: bool = False


@dataclass(frozen=True, slots=True)
class Cutting:
    graph: Graph  # with a "stream" node for each chain
    peak: int


def cuttings(fused: Graph, cpu: Processor) -> Iterator[Cutting]:
    """From the fastest, which has no chain, to the smallest.

    Last comes one that is about as small with the longest chains, whose size is most overestimated:
    the windows at the two ends of a chain are not in use together.
    """
    search = _Search(fused, cpu)
    whole = [search.whole(position) for position in range(len(search.links))]

    def cutting(spans: Sequence[_Span]) -> Cutting:
        nodes = tuple(node for span in spans for node in search.nodes(span))
        return Cutting(replace(fused, nodes=nodes), max(span.peak for span in spans))

    peak = max((span.peak for span in whole), default=0)
    yield Cutting(fused, peak)
    spans = sorted((*whole, *search.chains(peak)))
    while best := _cheapest([span for span in spans if span.peak < peak], len(whole)):
        peak = max(span.peak for span in best)
        yield cutting(best)
    near = [span._replace(cost=1) for span in spans if span.peak <= peak * _NEAR]
    if (longest := _cheapest(near, len(whole))) and len(longest) < len(whole):
        yield cutting(longest)


def _cheapest(spans: Sequence[_Span], end: int) -> list[_Span] | None:
    """Spans that lead from 0 to `end`, given in the order of their starts."""
    reached: dict[int, tuple[int, _Span | None]] = {0: (0, None)}
    for span in spans:
        if span.start in reached:
            cost = reached[span.start][0] + span.cost
            if span.end not in reached or cost < reached[span.end][0]:
                reached[span.end] = cost, span
    if end not in reached:
        return None
    path = []
    while last := reached[end][1]:
        path.append(last)
        end = last.start
    return path[::-1]


class _Search:
    def __init__(self, fused: Graph, cpu: Processor) -> None:
        self.links, self._cpu = list(links_of(fused, cpu)), cpu
        end = len(self.links)
        self._born = dict.fromkeys(fused.inputs, -1)
        self._last_read: dict[Value, int] = {}
        for position, link in enumerate(self.links):
            for node in link.nodes:
                self._born |= dict.fromkeys(node.outputs, position)
                self._last_read |= {x: position for x in node.inputs if x.data is None}
        self._last_read |= dict.fromkeys(fused.outputs, end)
        # Stored whole, an image also has the border and the type that its readers want.
        self._padding = {
            x: view.buffer.nbytes - x.type.nbytes
            for x, view in choose_homes(replace(fused, outputs=()), (), cpu).items()
            if view == view.buffer.interior(view.dtype)
        }
        changes = [0] * (end + 2)
        for x, position in self._born.items():
            changes[position + 1] += x.type.nbytes
            changes[self._last_read.get(x, position) + 1] -= x.type.nbytes
        self._alive_before = list(accumulate(changes))

    def whole(self, position: int) -> _Span:
        node, alive = self.links[position].nodes[-1], self._alive_before[position]
        dying = self._dying(position, position + 1)
        made = sum(y.type.nbytes + self._padding.get(y, 0) for y in node.outputs)
        anchor = anchor_of(node.attrs["body"]) if node.op == "composite" else None
        if node.op in ("reshape", "slice", "transpose", "reverse"):
            made = 0
        elif node.op == "composite" and anchor is None:
            is_in_place = any(x.type == node.output.type for x in dying)
            made = 0 if is_in_place else made
        elif anchor and OPS[anchor.op].kind is not Kind.REDUCTION:
            return _Span(position, position + 1, self._with_padded_input(position, anchor, made))
        return _Span(position, position + 1, alive + made)

    def _with_padded_input(self, position: int, anchor: Node, made: int) -> int:
        """What comes from outside has no border, and so is copied first."""
        (node,), alive = self.links[position].nodes, self._alive_before[position]
        x, wish = anchor.inputs[0], demand(self._cpu, anchor)
        dtype = wish.encoding.dtype if wish.encoding else x.dtype
        stored = math.prod(wish.border.around(x.shape)) * dtype.itemsize
        is_input = any(self._born.get(operand) == -1 for operand in node.inputs)
        needs_copy = is_input and (wish.border or (wish.encoding and wish.encoding != (x.dtype, 0)))
        return alive + max(stored - x.type.nbytes + made, stored if needs_copy else 0)

    def chains(self, most_bytes: int) -> Iterator[_Span]:
        for start in range(len(self.links)):
            made: set[Value] = set()
            for end, link in enumerate(self.links[start : start + _MOST_LINKS], start + 1):
                if not link.stages or any(made.intersection(s.fixed) for s in link.stages):
                    break
                made.update(stage.result for stage in link.stages)
                span, windows = self._chain(start, end)
                if windows >= most_bytes:
                    break
                yield span

    def nodes(self, span: _Span) -> Sequence[Node]:
        links = self.links[span.start : span.end]
        if not span.streams:
            return links[0].nodes
        stages = tuple(stage for link in links for stage in link.stages)
        entering, leaving = (
            self._entering(span.start, span.end),
            self._leaving(span.start, span.end),
        )
        return [Node("stream", entering, leaving, {"stages": stages}, links[0].nodes[0].origin)]

    def _chain(self, start: int, end: int) -> tuple[_Span, int]:
        """The results take the place of the rows that have been read, a few rows behind them."""
        dying, leaving = self._dying(start, end), self._leaving(start, end)
        chain = Chain([s for link in self.links[start:end] for s in link.stages], leaving)
        windows = chain.windows(chain.events(_SAMPLED_ROWS))
        lines = [x.nbytes for x in windows.values() if is_one_line(x)]
        held = sum(x.nbytes for x in windows.values()) - sum(sorted(lines)[:-2])
        freed = sum(x.type.nbytes for x in dying)
        made = sum(y.type.nbytes for y in leaving)
        lag = sum(_row_bytes(x) for x in leaving) if freed else 0
        peak = self._alive_before[start] + max(made - freed, 0) + lag + held
        cost = sum(
            stage.rows * _COST_OF_A_TURN
            + stage.result.type.nbytes
            * (windows[stage.result].shape[ROWS] if stage.result in windows else 1)
            for stage in chain.stages
        )
        return _Span(start, end, peak, cost, streams=True), held

    def _nodes_of(self, start: int, end: int) -> Iterator[Node]:
        return (node for link in self.links[start:end] for node in link.nodes)

    def _entering(self, start: int, end: int) -> tuple[Value, ...]:
        read = (x for node in self._nodes_of(start, end) for x in node.inputs)
        return tuple(dict.fromkeys(x for x in read if self._born.get(x, start) < start))

    def _dying(self, start: int, end: int) -> list[Value]:
        return [x for x in self._entering(start, end) if self._last_read[x] < end]

    def _leaving(self, start: int, end: int) -> tuple[Value, ...]:
        made = (y for node in self._nodes_of(start, end) for y in node.outputs)
        return tuple(y for y in made if self._last_read.get(y, end) >= end)


def _row_bytes(image: Value) -> int:
    return image.type.nbytes // image.shape[ROWS]
