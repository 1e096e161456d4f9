"""Integers whose clamping is put off to merge with the next or with narrowing; high products."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nnkiln.ir.types import INT32, INT64, UINT32, DType, limits
from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.emitters.primitives import saturate
from nnkiln.targets.native.processors import Processor


@dataclass(frozen=True, slots=True)
class Pending:
    """Stands for clamp(reg, low, high) + offset. `reg` is known to lie within `reach`."""

    reg: Reg
    reach: tuple[int, int]
    low: int
    high: int
    offset: int = 0

    @staticmethod
    def of(reg: Reg, reach: tuple[int, int] | None = None, offset: int = 0) -> Pending:
        reach = reach or limits(reg.dtype)
        return Pending(reg, reach, *reach, offset)

    def fits(self, dtype: DType) -> bool:
        least, most = limits(dtype)
        return least <= self.low + self.offset and self.high + self.offset <= most

    def plus(self, amount: int) -> Pending:
        return replace(self, offset=self.offset + amount)

    def clamped(self, low: int, high: int) -> Pending:
        ends = [min(max(end + self.offset, low), high) for end in (self.low, self.high)]
        if ends[0] == ends[1]:
            return Pending.of(self.reg.like(0), (0, 0), offset=ends[0])
        return replace(self, low=ends[0] - self.offset, high=ends[1] - self.offset)

    def settled(self, cpu: Processor, dtype: DType) -> Reg:
        """The value, wrapped to `dtype` if it does not fit."""
        reg, moved = self.reg, None
        if reg.dtype.itemsize > dtype.itemsize:
            reg, moved = saturate(cpu, reg, self.low, self.high, dtype)
        else:
            reg = reg.at_least(self.low) if self.low > self.reach[0] else reg
            reg = reg.at_most(self.high) if self.high < self.reach[1] else reg
        reg = reg.to(dtype)
        if self.offset:
            reg += self.offset % 2 ** (8 * dtype.itemsize)
        return reg if moved is None else reg.pick(moved)


def high_product(cpu: Processor, a: Reg, b: Reg, rounded: bool = False) -> Reg:
    """The high half of a product of int32, to which 2**31 is added first if it is `rounded`."""
    if rounded and a.lanes > 1:  # Vectors have products of 64 bits, but no such sums.
        return high_product(cpu, a, b) + ((a * b).to(UINT32) >> 31).to(INT32)
    if cpu.has_long_multiply:
        product = a.to(INT64) * b.to(INT64)
        return ((product + (1 << 31) if rounded else product) >> 32).to(INT32)
    (a_low, a_high), (b_low, b_high) = ((x & 0xFFFF, x >> 16) for x in (a, b))
    middle = ((a_low * b_low).to(UINT32) >> 16).to(INT32) + a_high * b_low
    other = a_low * b_high + (middle & 0xFFFF)
    if rounded:
        other += 1 << 15
    return a_high * b_high + (middle >> 16) + (other >> 16)
