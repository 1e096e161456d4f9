"""Compares the outputs of the two models as they are, and counts how often each is right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnkiln.comparison.differences import Tally
from nnkiln.comparison.interface import Link
from nnkiln.comparison.pairs import squeezed
from nnkiln.comparison.report import Output
from nnkiln.errors import InputError
from nnkiln.ir.types import Array

_NO_CLASS = -1


class Outputs:
    def __init__(self, links: Sequence[Link], truth: Sequence[int] | None) -> None:
        self.count = 0
        self._links, self._truth = links, truth
        self._tallies = [Tally() for _ in links]
        self._agreed: Counter[int] = Counter()
        self._right = [0, 0]
        self._scores = None if truth is None else _scores_among(links, truth)

    def add(self, xs: Sequence[Array], ys: Sequence[Array]) -> None:
        for link, tally in zip(self._links, self._tallies, strict=True):
            reals = link.pair.real_a(xs[link.a]), link.pair.real_b(ys[link.b])
            tally.add(*reals)
            classes = [_class_of(real) for real in reals]
            self._agreed[link.b] += classes[0] == classes[1]
            if self._truth is not None and link is self._scores:
                for side, found in enumerate(classes):
                    self._right[side] += found == self._truth[self.count]
        self.count += 1

    def accuracy(self, side: int) -> float | None:
        return None if self._truth is None else self._right[side] / self.count

    def reports(self) -> tuple[Output, ...]:
        return tuple(
            Output(
                link.pair.b.name,
                link.pair.a.name,
                link.pair.b.shape,
                tally.difference(),
                self._agreed[link.b] / self.count if _axes(link) == 1 else None,
            )
            for link, tally in zip(self._links, self._tallies, strict=True)
        )


def _axes(link: Link) -> int:
    return len(squeezed(link.pair.b.shape))


def _scores_among(links: Sequence[Link], truth: Sequence[int]) -> Link:
    """A's first output that has a score for every class."""
    greatest = max(truth)
    for link in sorted(links, key=lambda link: link.a):
        size, is_number = link.pair.b.type.size, link.pair.b.dtype.itemsize >= 4
        is_class = size == 1 and is_number and link.pair.b.dtype.kind in "iu"
        if is_class or (_axes(link) <= 1 and greatest < max(size, 2)):
            return link
    shapes = ", ".join(str(list(link.pair.a.shape)) for link in links)
    raise InputError(
        f"the true classes go up to {greatest}, and no output is a score for each: {shapes}"
    )


def _class_of(scores: Array) -> int:
    """A single score is the probability of class 1, or the class itself if it is whole."""
    scores = np.real(scores).reshape(-1)
    if not scores.size or np.isnan(scores).any():
        return _NO_CLASS
    if scores.size > 1:
        return int(scores.argmax())
    return int(scores[0]) if float(scores[0]).is_integer() else int(scores[0] > 0.5)
