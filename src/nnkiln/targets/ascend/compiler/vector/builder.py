"""Builds the arithmetic of one chain out of what the vector unit has: float32 and int32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import INT32, DType, TensorType, is_integer, limits
from nnkiln.passes.ranges import Range, lies_within, own_range, result_range

# It gets operands that are float32, int32 or bool, and returns the result as one of those.
# The node keeps the types that the model gave it.
Recipe: TypeAlias = Callable[..., Value]
RECIPES: dict[tuple[str, str], Recipe] = {}  # by op, and by "float", "integer" or "bool"


def recipe(kind: str, *ops: str) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        RECIPES.update({(op, kind): function for op in ops})
        return function

    return register


class Arithmetic(Builder):
    """It knows the range of every integer, which tells it the steps that it can leave out."""

    def __init__(self) -> None:
        super().__init__()
        self._ranges: dict[Value, Range] = {}

    def add(self, node: Node) -> tuple[Value, ...]:
        (result,) = super().add(node)
        if is_integer(result.dtype):
            self.knowing(result, result_range(node, [self.range(x) for x in node.inputs]))
        return (result,)

    def range(self, x: Value) -> Range:
        return self._ranges.get(x) or own_range(x)

    def knowing(self, x: Value, bounds: Range) -> Value:
        low, high = self.range(x)
        self._ranges[x] = max(low, bounds[0]), min(high, bounds[1])
        return x

    def opaque(
        self,
        op: str,
        operands: Sequence[Value],
        dtype: DType,
        shape: Sequence[int],
        **attrs: object,
    ) -> Value:
        """A node that is neither checked nor folded, since no core op has these operands."""
        node = Node(op, tuple(operands), (Value(TensorType(dtype, tuple(shape))),), attrs)
        self._nodes.append(node)
        return node.output

    def plus(self, a: Value, b: Value) -> Value:
        if self.range(b) == (0, 0) and b.data is not None:
            return a
        return b if self.range(a) == (0, 0) and a.data is not None else self.op("add", a, b)

    def left(self, x: Value, count: int) -> Value:
        return self.op("logical_left_shift", x, count) if count else x

    def right(self, x: Value, count: int) -> Value:
        """Rounds down. Any count will do."""
        return self.op("arithmetic_right_shift", x, min(count, 31)) if count else x

    def low_bits(self, x: Value, count: int) -> Value:
        mask = (1 << count) - 1
        return x if lies_within(self.range(x), (0, mask)) else self.op("bitwise_and", x, mask)

    def held(self, x: Value, low: ArrayLike, high: ArrayLike) -> Value:
        least, most = self.range(x)
        if np.max(low) > least:
            x = self.op("maximum", x, integers(low))
        return self.op("minimum", x, integers(high)) if np.min(high) < most else x

    def wrapped(self, x: Value, dtype: DType) -> Value:
        """The int32 that x would be after a cast to `dtype`."""
        spare = 32 - 8 * dtype.itemsize
        if not spare or lies_within(self.range(x), limits(dtype)):
            return x
        return (
            self.low_bits(x, 32 - spare)
            if dtype.kind == "u"
            else self.right(self.left(x, spare), spare)
        )

    def at_least(self, a: Value, b: Value) -> Value:
        """The older chips compare integers only for equality."""
        return self.op("equal", self.op("maximum", a, b), a)


def integers(values: ArrayLike) -> Value:
    """An int32 constant, which wraps, and is one number if all are alike."""
    array = np.asarray((np.asarray(values, object) + 2**31) % 2**32 - 2**31).astype(INT32)
    return constant(array if np.ptp(array.astype(np.int64)) else array.flat[0], INT32)
