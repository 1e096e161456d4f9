"""Where the values of one graph are while its instructions are chosen."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnkiln.ir.graph import Value
from nnkiln.ir.types import Shape
from nnkiln.passes.expansions.ranks import aligned
from nnkiln.targets.v0.compiler.code import Code, Slot, held_shape


class Frame:
    """No buffer changes once it is made, except those of the values in `writable`."""

    def __init__(self, code: Code, writable: Sequence[Value] = ()) -> None:
        self.code, self.writable = code, writable
        self.slots: dict[Value, Slot] = {}

    def slot(self, x: Value) -> Slot:
        """With any shape."""
        return self.slots[x] if x.data is None else self.code.constant(x.data)

    def shaped(self, x: Value, shape: Shape | None = None) -> Slot:
        """With its own shape, or another of its size."""
        shape = x.shape if shape is None else shape
        if x.data is not None:
            return self.code.constant(x.data.reshape(shape))
        return self.code.viewed(self.slots[x], shape)

    def spread(self, x: Value, shape: Shape) -> Slot:
        """Broadcast, which no instruction does by itself."""
        code, held = self.code, held_shape(shape)
        if x.type.size == math.prod(shape):
            return self.slot(x)
        if x.type.size > 1:
            source = self.shaped(x, aligned(x.shape, len(shape)))
            return code.computed(x.dtype, shape, "tile", source, code.integers(shape))
        if x.data is not None:
            return code.splat(x.data, held)
        return code.computed(x.dtype, held, "broadcast", self.slot(x), code.integers(held))
