"""What a wait learns from the signals that it sees."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from nnkiln.targets.ascend.checker.clocks import Clock
from nnkiln.targets.ascend.checker.spans import shared
from nnkiln.targets.ascend.memory import Memories, Space
from nnkiln.targets.ascend.simulator.execution import Touch
from nnkiln.targets.ascend.tiles import Tile


class Signal(NamedTuple):
    step: int
    lane: int
    touch: Touch
    published: Clock


class News(NamedTuple):
    """A signal that is not yet known to have come."""

    signal: Signal
    shows: bool  # its bytes are not what they were before it


class Signals:
    def __init__(self, memories: Memories) -> None:
        self._memories = memories
        self._sent: dict[Space, list[Signal]] = defaultdict(list)

    def add(self, signal: Signal) -> None:
        self._sent[signal.touch.space].append(signal)

    def news(self, space: Space, clock: Clock) -> list[News]:
        """To be asked before a wait ends, since it may clear them."""
        return [
            News(signal, self._shows(signal.touch))
            for signal in self._sent[space]
            if clock[signal.lane] < signal.step
        ]

    def _shows(self, touch: Touch) -> bool:
        assert touch.replaced is not None
        return not np.array_equal(self._memories.read(touch.space, touch.tile), touch.replaced)


def learnt(news: list[News], observed: Tile) -> list[Clock]:
    """Nothing, if the wait would have been as content before one of the signals had come."""
    seen = [each for each in news if shared(observed, each.signal.touch.tile)]
    return [each.signal.published for each in seen] if all(each.shows for each in seen) else []
