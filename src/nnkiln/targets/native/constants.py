"""Constants as they will lie in a program's memory. They are arranged only when they are needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from nnkiln.core.memo import Content
from nnkiln.ir.types import Array


@dataclass(frozen=True, slots=True)
class Piece:
    """`arrange(source)`, which takes `nbytes`. Equal arrangements must compare equal."""

    source: Array
    nbytes: int
    arrange: Callable[[Array], Array] = np.asarray

    @property
    def key(self) -> Hashable:
        return Content(self.source), self.arrange

    def write(self, memory: Array, offset: int) -> None:
        array = self.arrange(self.source)
        assert array.nbytes == self.nbytes
        np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
