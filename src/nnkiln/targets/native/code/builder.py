"""The kernel builder: typed vector arithmetic, memory and structured control flow.

It records instructions and knows no syntax. Python loops unroll; `Function.loop` makes a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.ir.types import BOOL, INT64, Array, DType
from nnkiln.targets.native.code.index import Affine

POINTER: DType = np.dtype(object)
WORD = POINTER.itemsize
INDEX = INT64  # of this process; a function for a device names its own

Index: TypeAlias = Affine["Reg"]
ZERO: Index = Affine()


@dataclass(eq=False, slots=True)
class Reg:
    """A scalar, or a vector of any number of lanes. Integer arithmetic wraps."""

    function: Function
    dtype: DType
    lanes: int
    number: int
    literal: Array | None = None  # the lanes of a constant
    extent: int | None = None  # a loop counter runs from 0 up to this
    picked: tuple[Reg, tuple[int, ...]] | None = None  # the source and lanes of a shuffle

    def like(self, other: Reg | float) -> Reg:
        if not isinstance(other, Reg):
            return self.function.literal(other, self.dtype, self.lanes)
        assert (other.dtype, other.lanes) == (self.dtype, self.lanes), (self, other)
        return other

    def binary(self, op: str, other: Reg | float, dtype: DType | None = None) -> Reg:
        result = self.dtype if dtype is None else dtype
        return self.function.pure(op, result, self.lanes, (self, self.like(other)))

    def unary(self, op: str) -> Reg:
        """One of sqrt, floor, rint and clz. `maths` knows which of them a processor has."""
        return self.function.pure(op, self.dtype, self.lanes, (self,))

    def __add__(self, other: Reg | float) -> Reg:
        return self.binary("add", other)

    def __sub__(self, other: Reg | float) -> Reg:
        return self.binary("sub", other)

    def __mul__(self, other: Reg | float) -> Reg:
        return self.binary("mul", other)

    def __truediv__(self, other: Reg | float) -> Reg:
        """Integers are truncated, and the quotient must exist."""
        return self.binary("div", other)

    def __and__(self, other: Reg | int) -> Reg:
        return self.binary("and", other)

    def __or__(self, other: Reg | int) -> Reg:
        return self.binary("or", other)

    def __xor__(self, other: Reg | int) -> Reg:
        return self.binary("xor", other)

    def __invert__(self) -> Reg:
        return self ^ self.function.literal(~np.zeros((), self.dtype), self.dtype, self.lanes)

    def __lshift__(self, count: Reg | int) -> Reg:
        """A count must be less than the width, here and in `>>`."""
        return self.binary("shl", count)

    def __rshift__(self, count: Reg | int) -> Reg:
        return self.binary("shr", count)

    def __lt__(self, other: Reg | float) -> Reg:
        return self.binary("lt", other, BOOL)

    def __le__(self, other: Reg | float) -> Reg:
        return self.binary("le", other, BOOL)

    def __gt__(self, other: Reg | float) -> Reg:
        return self.like(other) < self

    def __ge__(self, other: Reg | float) -> Reg:
        return self.like(other) <= self

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs")

    def equals(self, other: Reg | float) -> Reg:
        return self.binary("eq", other, BOOL)

    def at_least(self, bound: Reg | float) -> Reg:
        """The larger of the two; `self` if either is NaN."""
        return self.binary("max", bound)

    def at_most(self, bound: Reg | float) -> Reg:
        """The smaller of the two; `self` if either is NaN."""
        return self.binary("min", bound)

    def where(self, condition: Reg, otherwise: Reg | float) -> Reg:
        operands = (condition, self, self.like(otherwise))
        if self.lanes > 1 and self.dtype.itemsize > self.function.index.itemsize:
            # No 32-bit core chooses between such lanes, and for Helium LLVM aborts on some.
            lanes = zip(*(operand.split(1) for operand in operands), strict=True)
            return join([a.where(holds, b) for holds, a, b in lanes])
        return self.function.pure("select", self.dtype, self.lanes, operands)

    def to(self, dtype: DType) -> Reg:
        """Convert by value. Integers wrap; a float is truncated, and must then fit."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        return self.function.pure("convert", dtype, self.lanes, (self,))

    def view(self, dtype: DType) -> Reg:
        """The same bits as lanes of another type, little end first."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self if dtype == self.dtype else self.function.pure("view", dtype, lanes, (self,))

    def pick(self, lanes: Sequence[int] | Array) -> Reg:
        """The vector of these lanes."""
        source, chosen = self, tuple(map(int, lanes))
        if self.picked:
            source, earlier = self.picked
            chosen = tuple(earlier[lane] for lane in chosen)
        if chosen == tuple(range(source.lanes)):
            return source
        result = self.function.pure("pick", self.dtype, len(chosen), (source,), chosen)
        result.picked = source, chosen
        return result

    def splat(self, lanes: int) -> Reg:
        """Repeat the whole value until it fills so many lanes."""
        return self.pick([lane % self.lanes for lane in range(lanes)])

    def split(self, lanes: int) -> list[Reg]:
        starts = range(0, self.lanes, lanes)
        return [self.pick(range(start, min(start + lanes, self.lanes))) for start in starts]

    @property
    def index(self) -> Index:
        return Affine(0, ((self.to(self.function.index), 1),))


def join(parts: Sequence[Reg]) -> Reg:
    """One vector with the lanes of all the parts."""
    if len(parts) == 1:
        return parts[0]
    if any(part.lanes > 1 for part in parts):
        parts = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    lanes = sum(part.lanes for part in parts)
    return parts[0].function.pure("join", parts[0].dtype, lanes, tuple(parts))


class Instruction(NamedTuple):
    op: str
    result: Reg | None
    operands: tuple[Reg, ...]
    detail: Any = None  # the lanes of a pick, the callee's name, the body of a loop...


@dataclass(frozen=True, slots=True)
class Variable:
    """A value that changes, such as a sum carried round a loop."""

    slot: Reg

    def get(self) -> Reg:
        return self.slot.function.effect("get", (self.slot,), self.slot.dtype, self.slot.lanes)

    def set(self, value: Reg | float) -> None:
        self.slot.function.append("set", (self.slot, self.slot.like(value)))


class Function:
    """A function under construction. Equal pure instructions are recorded only once."""

    def __init__(self, result: DType, index: DType = INDEX) -> None:
        self.result, self.index = result, index
        self.features = ""  # of the processor, if they are not those of the whole module
        self.parameters: list[Reg] = []
        self.variables: list[Reg] = []
        self.body: list[Instruction] = []
        self._block = self.body
        self._known: dict[Hashable, Reg] = {}
        self._count = 0

    def parameter(self, dtype: DType) -> Reg:
        self.parameters.append(self._new(dtype, 1))
        return self.parameters[-1]

    def variable(self, initial: Reg) -> Variable:
        self.variables.append(self._new(initial.dtype, initial.lanes))
        variable = Variable(self.variables[-1])
        variable.set(initial)
        return variable

    def literal(self, value: ArrayLike, dtype: DType, lanes: int = 1) -> Reg:
        """A constant, from one number or one for each lane. Integers wrap to fit."""
        key = (dtype, lanes, value if type(value) is int else np.asarray(value, dtype).tobytes())
        if key not in self._known:
            self._known[key] = self._new(dtype, lanes)
            self._known[key].literal = np.asarray(value).astype(dtype).reshape(-1)
        return self._known[key]

    def compute(self, index: Index | int) -> Reg:
        if not isinstance(index, Affine):
            return self.literal(index, self.index)
        if not index.terms:
            return self.compute(index.constant)
        products = [term if factor == 1 else term * factor for term, factor in index.terms]
        total = sum(products[1:], products[0])
        return total + index.constant if index.constant else total

    def least(self, index: Index, bound: int) -> Index:
        if not index.terms:
            return Affine(min(index.constant, bound))
        return self.compute(index).at_most(bound).index

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """The quotient and remainder of an index that is not negative.

        The remainder is written in terms of the quotient. Where an address is linear in `index`,
        the quotient therefore cancels, and its division is dead code.
        """
        if divisor == 1:
            quotient = index
        elif index.terms:
            unsigned = np.dtype(f"u{self.index.itemsize}")
            quotient = (self.compute(index).to(unsigned) / divisor).index
        else:
            quotient = Affine(index.constant // divisor)
        return quotient, index - quotient * divisor

    def address(self, base: Reg, offset: Index | int) -> Reg:
        """`offset` bytes past `base`. The constant comes last, where instructions can hold it."""
        offset = offset if isinstance(offset, Affine) else Affine(offset)
        if terms := offset.terms:
            base = self.once((base, terms), lambda: self._offset(base, Affine(0, terms)))
        return self._offset(base, offset.constant) if offset.constant else base

    def load(
        self, base: Reg, offset: Index | int, dtype: DType, lanes: int = 1, align: int = 0
    ) -> Reg:
        """The address is a multiple of `align`, by default of the size of an element."""
        return self.effect("load", (self.address(base, offset),), dtype, lanes, align)

    def read(
        self, base: Reg, offset: Index | int, dtype: DType, lanes: int = 1, align: int = 0
    ) -> Reg:
        """Load memory that will not change while the result is in scope, and so only once."""
        address = self.address(base, offset)
        return self.once(
            (address, dtype, lanes), lambda: self.load(address, 0, dtype, lanes, align)
        )

    def store(self, base: Reg, offset: Index | int, value: Reg, align: int = 0) -> None:
        self.append("store", (self.address(base, offset), value), align)

    def pin(self, value: Reg, register: str = "") -> Reg:
        """The same integer or pointer, which the compiler must have in a register at this point.

        Pins, loads and stores stay in order, and the compiler knows nothing of the result.
        Any register will do, unless one is named.
        """
        return self.effect("pin", (value,), value.dtype, 1, register)

    def load_shared(self, address: Reg, dtype: DType) -> Reg:
        """All that another thread did before it stored this word is visible afterwards."""
        return self.effect("load_shared", (address,), dtype, 1)

    def store_shared(self, address: Reg, value: Reg) -> None:
        self.append("store_shared", (address, value))

    def swap_if(self, address: Reg, old: Reg, new: Reg) -> Reg:
        """Whether a shared word held `old`, in which case it now holds `new`."""
        return self.effect("swap_if", (address, old, new), BOOL, 1)

    def address_of(self, symbol: str) -> Reg:
        return self.pure("address_of", POINTER, 1, (), symbol)

    def prefetch(self, base: Reg, offset: Index | int) -> None:
        """Start to bring a line into L2. Any address will do, since it never faults."""
        self.append("prefetch", (self.address(base, offset),))

    def call(self, callee: str | Reg, dtype: DType, *arguments: Reg) -> Reg:
        """Call a function of the same module by name, or any function through a pointer."""
        if isinstance(callee, str):
            return self.effect("call", arguments, dtype, 1, callee)
        return self.effect("call", (callee, *arguments), dtype, 1)

    def return_(self, value: Reg | int) -> None:
        result = value if isinstance(value, Reg) else self.literal(value, self.result)
        self.append("return", (result,))

    @contextmanager
    def loop(self, count: Index | int) -> Iterator[Index]:
        """Run the block for each index below `count`."""
        count = ZERO + count
        if count == Affine(1):
            yield ZERO
            return
        counter = self._new(self.index, 1)
        counter.extent = None if count.terms else count.constant
        with self._nested("loop", counter, self.compute(count)):
            yield counter.index

    @contextmanager
    def repeat(self) -> Iterator[None]:
        """Run the block again and again, until `leave_if` ends it."""
        with self._nested("repeat", None):
            yield

    def leave_if(self, condition: Reg) -> None:
        """End the innermost `repeat`."""
        self.append("leave_if", (condition,))

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        with self._nested("when", None, condition):
            yield

    def pure(
        self, op: str, dtype: DType, lanes: int, operands: tuple[Reg, ...], detail: Hashable = None
    ) -> Reg:
        key = (op, dtype, operands, detail)
        if (result := self._known.get(key)) is None:
            result = self._known[key] = self.effect(op, operands, dtype, lanes, detail)
        return result

    def once(self, key: Hashable, make: Callable[[], Reg]) -> Reg:
        """Reuse what `make` gave for this key, for as long as it is in scope."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def effect(
        self, op: str, operands: tuple[Reg, ...], dtype: DType, lanes: int, detail: Any = None
    ) -> Reg:
        result = self._new(dtype, lanes)
        self._block.append(Instruction(op, result, operands, detail))
        return result

    def append(self, op: str, operands: tuple[Reg, ...], detail: Any = None) -> None:
        self._block.append(Instruction(op, None, operands, detail))

    @contextmanager
    def _nested(self, op: str, result: Reg | None, *operands: Reg) -> Iterator[None]:
        outer, known = self._block, len(self._known)
        self._block = []
        yield
        outer.append(Instruction(op, result, operands, self._block))
        self._block = outer
        while len(self._known) > known:
            self._known.popitem()

    def _offset(self, base: Reg, distance: Index | int) -> Reg:
        return self.pure("offset", POINTER, 1, (base, self.compute(distance)))

    def _new(self, dtype: DType, lanes: int) -> Reg:
        self._count += 1
        return Reg(self, dtype, lanes, self._count)
