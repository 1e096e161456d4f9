"""Code in the making: instructions on any number of slots, which become locals later."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkiln.ir.types import FLOAT32, INT8, INT16, INT32, Array, DType, Shape
from nnkiln.targets.bytecode.encoding import Label
from nnkiln.targets.v0.instructions import INSTRUCTIONS, V0Instruction
from nnkiln.targets.v0.operands import MOST_RANK, Constant, element_of

_MOST_ALLOCATED_RANK = MOST_RANK - 1  # the original's `alloc_heap` is off by one
_FEWEST_WORTH_NARROWING = 64


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """A view of a buffer. Few instructions need its `shape`, which is None where paths differ."""

    shape: Shape | None


def held_shape(shape: Shape) -> Shape:
    return shape if len(shape) <= MOST_RANK else (math.prod(shape),)


class Code:
    """Instructions get the `comment` that is current when they are made."""

    def __init__(self) -> None:
        self.items: list[V0Instruction | Label] = []
        self.regions: list[range] = []  # of the items in each `if` and `while`, inner ones first
        self.comment = ""
        self._constants: dict[Hashable, Slot] = {}
        self._numbers = itertools.count()

    def emit(self, name: str, *operands: Any) -> None:
        self.items.append(INSTRUCTIONS.instruction(name, *operands, comment=self.comment))

    def bound(self, shape: Shape | None, name: str, *operands: Any) -> Slot:
        """The result of an instruction that rebinds its last operand."""
        result = Slot(shape)
        self.emit(name, *operands, result)
        return result

    def computed(self, dtype: DType, shape: Shape, name: str, *operands: Any) -> Slot:
        """The result of an instruction that writes into its last operand.

        That is always a new buffer: a debug build of the original spoils it before it reads.
        """
        result = self.blank(dtype, shape)
        self.emit(name, *operands, result)
        return result

    def labels(self, *roles: str) -> list[str]:
        number = next(self._numbers)
        return [f"{role}_{number}" for role in roles]

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        start = len(self.items)
        yield
        self.regions.append(range(start, len(self.items)))

    @contextlib.contextmanager
    def block(self, label: str) -> Iterator[None]:
        """Code that may be skipped, so that what follows cannot use its constants."""
        self.items.append(Label(label))
        known = dict(self._constants)
        yield
        self._constants = known

    def blank(self, dtype: DType, shape: Shape) -> Slot:
        allocated = shape if len(shape) <= _MOST_ALLOCATED_RANK else (math.prod(shape),)
        buffer = self.bound(allocated, "alloc_heap", 0, element_of(dtype), allocated, ())
        return self.viewed(buffer, shape)

    def viewed(self, slot: Slot, shape: Shape) -> Slot:
        """Not for a scalar's shape, which would take a tensor without elements to give."""
        if slot.shape == shape:
            return slot
        assert 0 < len(shape) <= MOST_RANK, shape
        return self.bound(shape, "reshape", slot, self.integers(shape))

    def converted(self, slot: Slot, source: DType, target: DType, shape: Shape) -> Slot:
        if element_of(source) == element_of(target):
            return slot
        signs = ("u" if dtype.kind in "ub" else "s" for dtype in (source, target))
        operands = element_of(source), slot, element_of(target)
        return self.computed(target, shape, "convert_{}_{}".format(*signs), *operands)

    def integers(self, numbers: Sequence[int]) -> Slot:
        return self.constant(np.array(numbers, INT32))

    def constant(self, data: Array) -> Slot:
        """Equal constants are stored once, and in the narrowest type that holds their bits."""
        if not data.size:
            return self.blank(data.dtype, held_shape(data.shape))
        bits = data.view(f"u{data.itemsize}")
        if data.size > MOST_RANK and (bits == bits.flat[0]).all():
            return self.splat(data[(0,) * data.ndim], held_shape(data.shape))
        stored = _narrowest(data)
        value = Constant.of(stored.reshape(held_shape(data.shape)))
        if value not in self._constants:
            self._constants[value] = self.bound(value.shape, "constant", value)
        if stored is data:
            return self._constants[value]
        return self.converted(self._constants[value], stored.dtype, data.dtype, value.shape)

    def splat(self, element: Array, shape: Shape) -> Slot:
        value = Constant(element_of(element.dtype), shape, element.tobytes(), splat=True)
        return self.bound(shape, "constant", value)


def _narrowest(data: Array) -> Array:
    """Legalisation widens weights to the type of their sums, which must not grow the file."""
    if data.size < _FEWEST_WORTH_NARROWING:
        return data
    for dtype in (INT8, INT16, FLOAT32) if data.dtype.kind == "f" else (INT8, INT16, INT32):
        samples = data.flat[:_FEWEST_WORTH_NARROWING], data
        if dtype.itemsize < data.itemsize and all(_survives(each, dtype) for each in samples):
            return data.astype(dtype)
    return data


def _survives(data: Array, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        return data.astype(dtype).astype(data.dtype).tobytes() == data.tobytes()
