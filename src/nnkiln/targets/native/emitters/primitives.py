"""A processor's primitives: its own instruction where it has one, else the portable definition."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnkiln.ir.types import INT8, INT16, INT32, UINT8, UINT32, Array, DType, is_float, limits
from nnkiln.targets.native.code.builder import Reg, join
from nnkiln.targets.native.processors import Dot, Narrow, Processor

# Shuffles are cheap within a block of this many bytes, and dear across blocks.
BLOCK_BYTES = 16


def multiply_add(cpu: Processor, a: Reg, b: Reg | float, c: Reg | float) -> Reg:
    """a * b + c, rounded once or twice."""
    if cpu.has_fma and is_float(a.dtype):
        return a.function.pure("fma", a.dtype, a.lanes, (a, a.like(b), a.like(c)))
    return a * b + c


def dot(cpu: Processor, kind: Dot, sums: Reg, data: Reg, weights: Reg) -> Reg:
    if kind.across:
        return sums + _total(kind, data.to(kind.sums) * weights.to(kind.sums))
    if kind.unpacking:
        for pair in zip(_as_halves(kind, data), _as_halves(kind, weights), strict=True):
            sums = dot_of_halves(kind, sums, *pair)
        return sums
    if intrinsic := kind.intrinsics.get(sums.lanes * sums.dtype.itemsize):
        if kind.widening:
            return chained_dot(cpu, kind, sums, [data], [weights])
        if is_float(kind.sums):
            return sums.function.pure(
                "machine", sums.dtype, sums.lanes, (data, weights, sums), intrinsic
            )
        operands = (sums, data, weights) if kind.accumulates else (data, weights)
        result = sums.function.pure("machine", sums.dtype, sums.lanes, operands, intrinsic)
        return result if kind.accumulates else sums + result
    for step in range(kind.depth):
        sums = multiply_add(cpu, _part(data, step, kind), _part(weights, step, kind), sums)
    return sums


def _total(kind: Dot, x: Reg) -> Reg:
    """The sum of all lanes. LLVM makes one instruction of it, the products and their widening."""
    if intrinsic := kind.intrinsics.get(x.dtype.itemsize):
        return x.function.pure("machine", x.dtype, 1, (x,), intrinsic)
    while x.lanes > 1:
        low, high = x.split(x.lanes // 2)
        x = low + high
    return x


def _as_halves(kind: Dot, x: Reg) -> Sequence[Reg]:
    if x.dtype.itemsize == 1:
        return unpack(kind, x.view(INT32))
    words = x.lanes // 2
    return [x.pick((first, first + words)).view(INT32) for first in range(words)]


def unpack(kind: Dot, word: Reg) -> tuple[Reg, Reg]:
    """Signed bytes 0 and 2 of an int32 as the halves of one word, and 1 and 3 as another's."""
    return spread(kind, word, 0), spread(kind, word, 1)


def spread(kind: Dot, word: Reg, first: int, offset: int = 0) -> Reg:
    """One of the words that `unpack` gives, with `offset` added to each half."""
    if not kind.intrinsics:
        low, high = ((word >> 8 * byte).to(INT8).to(INT32) for byte in (first, first + 2))
        return ((low + offset) & 0xFFFF) | ((high + offset) << 16)
    if first:  # The instruction rotates its operand for free.
        word = ((word.to(UINT32) >> 8) | (word.to(UINT32) << 24)).to(INT32)
    operands = (word.like((offset & 0xFFFF) * 0x10001), word) if offset else (word,)
    return word.function.pure("machine", INT32, 1, operands, kind.unpacking[bool(offset)])


def halves_of(word: Reg) -> tuple[Reg, Reg]:
    """The low and the high half, as int32. LLVM folds these into a product of two halves."""
    return word.to(INT16).to(INT32), word >> 16


def dot_of_halves(kind: Dot, sums: Reg, a: Reg, b: Reg) -> Reg:
    """Adds the product of the low halves of two words, and that of the high halves."""
    if intrinsic := kind.intrinsics.get(sums.dtype.itemsize):
        return sums.function.pure("machine", sums.dtype, 1, (a, b, sums), intrinsic)
    for x, y in zip(halves_of(a), halves_of(b), strict=True):
        sums += (x * y).to(sums.dtype)
    return sums


def greater_bytes(cpu: Processor, a: Reg, b: Reg) -> Reg:
    """The greater of each two unsigned bytes, of words that hold four."""
    if intrinsic := (cpu.byte_differences or {}).get(a.dtype.itemsize):
        return a + a.function.pure("machine", a.dtype, 1, (b, a), intrinsic)  # with no carry
    return a.view(UINT8).at_least(b.view(UINT8)).view(a.dtype)


def chained_dot(
    cpu: Processor, kind: Dot, sums: Reg, data: Sequence[Reg], weights: Sequence[Reg]
) -> Reg:
    """Several steps, whose pairs are added up in 16 bits if the instruction gives those."""
    f, size = sums.function, sums.lanes * sums.dtype.itemsize
    steps = list(zip(data, weights, strict=True))
    if kind.widening and (intrinsic := kind.intrinsics.get(size)):
        first, *rest = (f.pure("machine", INT16, 2 * sums.lanes, step, intrinsic) for step in steps)
        operands = (sum(rest, first), first.like(1))
        return sums + f.pure("machine", sums.dtype, sums.lanes, operands, kind.widening[size])
    for step in steps:
        sums = dot(cpu, kind, sums, *step)
    return sums


def _part(x: Reg, step: int, kind: Dot) -> Reg:
    """Every `depth`-th lane from `step` on, in the type of the sums."""
    if kind.depth == 1:
        return x.to(kind.sums)
    bits, width = 8 * x.dtype.itemsize, 8 * kind.sums.itemsize
    words = x.view(np.dtype(f"{x.dtype.kind}{kind.sums.itemsize}"))
    return ((words << (width - bits * (step + 1))) >> (width - bits)).to(kind.sums)


def packing_order(lanes: int, vectors: int) -> Array:
    """Where each 32-bit lane of several vectors lands when they are narrowed into one.

    `interleave` leaves its elements in this same order, so the two undo each other for free.
    """
    block = BLOCK_BYTES // INT32.itemsize
    positions = np.arange(lanes * vectors).reshape(-1, vectors, block)
    return positions.transpose(1, 0, 2).reshape(-1)


def interleave(rows: Sequence[Reg]) -> list[Reg]:
    """As many vectors as `rows`. Each 32-bit lane holds the same element of every row."""
    if len(rows) == 1:
        return list(rows)
    half = len(rows) // 2
    if half == 1:
        return _unpack(*rows)
    unit = np.dtype(f"i{half * rows[0].dtype.itemsize}")
    return [
        mixed.view(rows[0].dtype)
        for a, b in zip(interleave(rows[:half]), interleave(rows[half:]), strict=True)
        for mixed in _unpack(a.view(unit), b.view(unit))
    ]


def _unpack(a: Reg, b: Reg) -> list[Reg]:
    """Alternate the lanes of two vectors: the low half of each block, and then the high half."""
    half_block = BLOCK_BYTES // a.dtype.itemsize // 2
    lanes = np.arange(2 * a.lanes).reshape(2, -1, 2, half_block).transpose(2, 1, 3, 0)
    return [join([a, b]).pick(half.reshape(-1)) for half in lanes]


def saturate(cpu: Processor, x: Reg, low: int, high: int, dtype: DType) -> tuple[Reg, Array]:
    """Clamp integers that then fit `dtype`. Also returns the lane that each one has moved to.

    The result is as narrow as the processor's saturating instructions make it.
    """
    sources = np.arange(x.lanes)
    while x.dtype.itemsize > dtype.itemsize and (step := _narrowing(cpu, x, low, high, dtype)):
        size = min(cpu.vector_bytes, x.lanes * x.dtype.itemsize // 2)
        lanes, block = size // x.dtype.itemsize, BLOCK_BYTES // x.dtype.itemsize
        x = join([_narrow(step, *pair.split(lanes)) for pair in x.split(2 * lanes)])
        sources = sources.reshape(-1, 2, lanes // block, block).transpose(0, 2, 1, 3).reshape(-1)
    return clamp(x, low, high), np.argsort(sources)


def clamp(x: Reg, low: int, high: int) -> Reg:
    least, most = limits(x.dtype)
    x = x.at_least(low) if low > least else x
    return x.at_most(high) if high < most else x


def _narrowing(cpu: Processor, x: Reg, low: int, high: int, dtype: DType) -> Narrow | None:
    size = x.lanes * x.dtype.itemsize
    if size < 2 * BLOCK_BYTES or size & (size - 1):
        return None
    usable = [
        step
        for step in cpu.narrows
        if step.source == x.dtype
        and limits(step.result)[0] <= low
        and high <= limits(step.result)[1]
        and (step.result.itemsize == dtype.itemsize or step.result.kind == "i")
    ]
    # A step that saturates at the lower bound saves a comparison.
    return max(usable, key=lambda step: limits(step.result)[0], default=None)


def _narrow(step: Narrow, a: Reg, b: Reg) -> Reg:
    if intrinsic := step.intrinsics.get(a.lanes * a.dtype.itemsize):
        return a.function.pure("machine", step.result, 2 * a.lanes, (a, b), intrinsic)
    blocks = np.arange(2 * a.lanes).reshape(2, -1, BLOCK_BYTES // a.dtype.itemsize)
    narrowed = clamp(join([a, b]), *limits(step.result)).to(step.result)
    return narrowed.pick(blocks.transpose(1, 0, 2).reshape(-1))
