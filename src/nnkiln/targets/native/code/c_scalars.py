"""The builder's arithmetic on one lane, as C expressions whose behaviour is always defined.

Each integer carries the range of its values. Where that proves an operator safe, the operator is
printed; elsewhere a helper wraps. A comparison that the ranges decide is not printed at all.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from nnkiln.ir.types import BOOL, INT32, DType, is_float, limits
from nnkiln.targets.native.code.builder import POINTER
from nnkiln.targets.native.code.c_helpers import c_type, held_as, helper, unsigned

Span: TypeAlias = tuple[int, int]

MEMORY = "memory"
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "shl": "<<", "shr": ">>"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "=="}
# Each of these has its extremes where its operands have theirs.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "max": max,
    "min": min,
    "lt": operator.lt,
    "le": operator.le,
}
_BITWISE: dict[str, Callable[[int, int], int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "shl": 0, "shr": 0, "or": 0, "xor": 0}
_COMPARISONS = ("lt", "le", "eq")
BINARY = (*_SYMBOLS, "max", "min")
_SUM = "{} + {}"


@dataclass(eq=False, slots=True)
class Scalar:
    """An expression. Without operands, and unless it `reads`, it is a literal or a name."""

    dtype: DType  # as it is held
    template: str
    operands: tuple[Scalar, ...] = ()
    span: Span | None = None  # of an integer
    reads: str | None = None  # MEMORY or a variable
    definition: str | None = None  # of the helper that it calls
    is_test: bool = False

    @property
    def number(self) -> int | None:
        return self.span[0] if self.span and self.span[0] == self.span[1] else None


def span_of(dtype: DType) -> Span | None:
    return (0, 1) if dtype == BOOL else limits(dtype) if dtype.kind in "iu" else None


def _within(span: Span | None, dtype: DType) -> bool:
    whole = span_of(dtype)
    return span is not None and whole is not None and whole[0] <= span[0] and span[1] <= whole[1]


def _integer_text(number: int, held: DType) -> str:
    if number < 0 and number == limits(held)[0]:
        return f"{held.name.upper()}_MIN"
    digits = f"{abs(number):#x}" if abs(number) >= 1 << 24 else str(abs(number))
    text = f"{held.name.upper()}_C({digits})" if held.itemsize == 8 else digits
    return f"{'-' * (number < 0)}{text}{'u' * (held.name == 'uint32')}"


def _float_text(number: float, dtype: DType) -> str:
    """In hexadecimal unless it is plainly exact, as C lets decimals be rounded either way."""
    digits, exponent = number.hex().split("p")
    is_short = abs(number) < 1e7 and (number * 256).is_integer()
    text = repr(number) if is_short else f"{digits.rstrip('0')}p{exponent}"
    return text + "f" * (dtype.itemsize == 4)


def _result_span(op: str, a: Span, b: Span, dtype: DType) -> Span | None:
    """Before any wrapping. None stands for all that the type holds."""
    are_known = a[0] == a[1] and b[0] == b[1]
    if op in _MONOTONIC:
        corners = [int(_MONOTONIC[op](x, y)) for x in a for y in b]
        return min(corners), max(corners)
    if op == "eq":
        return (0, 0) if a[1] < b[0] or b[1] < a[0] else (int(are_known), 1)
    if op == "div":
        return (a[0] // b[1], a[1] // b[0]) if a[0] >= 0 and b[0] > 0 else None
    if are_known:
        return (_BITWISE[op](a[0], b[0]),) * 2
    if op == "and" and (masks := [high for low, high in (a, b) if low >= 0]):
        return 0, min(masks)
    if a[0] >= 0 and b[0] >= 0:
        return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    return span_of(dtype)


class Arithmetic:
    """Makes scalars, and hands each new one to `record`. Equal ones are made once."""

    def __init__(self, record: Callable[[Scalar], None]) -> None:
        self._record = record
        self.known: dict[tuple[object, ...], Scalar] = {}

    def make(
        self,
        dtype: DType,
        template: str,
        *operands: Scalar,
        span: Span | None = None,
        definition: str | None = None,
    ) -> Scalar:
        held = held_as(dtype)
        if operands and span and span[0] == span[1]:
            return self.literal(span[0], dtype)
        key = held, template, operands
        if key not in self.known:
            span = span or span_of(dtype)
            scalar = Scalar(held, template, operands, span, None, definition, dtype == BOOL)
            self.known[key] = scalar
            if operands:
                self._record(scalar)
        return self.known[key]

    def call(self, kind: str, dtype: DType, *operands: Scalar, span: Span | None = None) -> Scalar:
        name, definition = helper(kind, dtype)
        result = unsigned(dtype) if kind == "bits" else dtype
        template = f"{name}({', '.join(['{}'] * len(operands))})"
        return self.make(result, template, *operands, span=span, definition=definition)

    def literal(self, number: float, dtype: DType) -> Scalar:
        held = held_as(dtype)
        if not is_float(dtype):
            whole = int(number)
            return self.make(held, _integer_text(whole, held), span=(whole, whole))
        if np.isfinite(number):
            return self.make(dtype, _float_text(float(number), dtype))
        pattern = np.array(number, dtype).view(unsigned(dtype)).item()
        return self.call("as", dtype, self.literal(pattern, unsigned(dtype)))

    def binary(self, op: str, dtype: DType, a: Scalar, b: Scalar) -> Scalar:
        result = BOOL if op in _COMPARISONS else dtype
        if is_float(dtype):
            if op not in _SYMBOLS:
                return self.call(op, dtype, a, b)
            return self.make(result, f"{{}} {_SYMBOLS[op]} {{}}", a, b)
        held, width = held_as(dtype), 8 * dtype.itemsize
        assert a.span
        assert b.span
        if op in ("shl", "shr") and not 0 <= b.span[0] <= b.span[1] < width:
            return self.binary(op, dtype, a, self.binary("and", dtype, b, self._like(b, width - 1)))
        if op in _COMPARISONS and a is b:
            return self.literal(op != "lt", BOOL)
        if kept := self._unchanged(op, a, b):
            return kept
        span = _result_span(op, a.span, b.span, dtype)
        fits = _within(span, held) or op in ("div", *_COMPARISONS)
        span = span if fits else None
        is_negative_shift = op in ("shl", "shr") and a.span[0] < 0
        if op not in _SYMBOLS or (held.kind == "i" and (is_negative_shift or not fits)):
            scalar = self.call(op, held, a, b, span=span)
        elif dtype == BOOL and op == "xor" and b.number == 1:
            scalar = self.make(BOOL, "!{}", a, span=span)
        else:
            template = f"{{}} {_SYMBOLS[op]} {{}}"
            scalar = self.make(result if result == BOOL else held, template, a, b, span=span)
        return self._narrowed(scalar, result)

    def select(self, dtype: DType, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
        if condition.number is not None or a is b:
            return a if condition.number else b
        span = a.span and b.span and (min(a.span[0], b.span[0]), max(a.span[1], b.span[1]))
        return self.make(dtype, "{} ? {} : {}", condition, a, b, span=span)

    def convert(self, x: Scalar, dtype: DType) -> Scalar:
        held = held_as(dtype)
        if x.number is not None:
            return self.literal(np.array(x.number, x.dtype).astype(dtype).item(), dtype)
        if x.dtype == held:
            return self._narrowed(x, dtype)
        fits = _within(x.span, held)
        if x.span and held.kind == "i" and not fits:
            return self._narrowed(self.call("as", held, self.convert(x, unsigned(held))), dtype)
        cast = self.make(held, f"({c_type(held)}){{}}", x, span=x.span if fits else None)
        return self._narrowed(cast, dtype)

    def count_leading_zeros(self, dtype: DType, x: Scalar) -> Scalar:
        pattern = self.convert(x, unsigned(dtype))
        count = self.call("clz", unsigned(dtype), pattern, span=(0, 8 * dtype.itemsize))
        return self.convert(count, dtype)

    def view(self, lanes: Sequence[Scalar], source: DType, dtype: DType) -> list[Scalar]:
        """The same bits as lanes of another type, little end first."""
        word = unsigned(max(source, dtype, key=lambda each: each.itemsize))
        before, after = 8 * source.itemsize, 8 * dtype.itemsize
        patterns = [
            self.call("bits", source, x) if is_float(source) else self.convert(x, unsigned(source))
            for x in lanes
        ]
        words = [self.convert(x, word) for x in patterns]
        if after > before:
            count = after // before
            moved = [self._shift("shl", word, x, i % count * before) for i, x in enumerate(words)]
            groups = (moved[start : start + count] for start in range(0, len(moved), count))
            words = [reduce(lambda a, b: self.binary("or", word, a, b), each) for each in groups]
        else:
            words = [self._shift("shr", word, x, n) for x in words for n in range(0, before, after)]
        if is_float(dtype):
            return [self.call("as", dtype, self.convert(x, unsigned(dtype))) for x in words]
        return [self.convert(x, dtype) for x in words]

    def offset(self, base: Scalar, distance: Scalar) -> Scalar:
        """Distances are summed first, as a pointer may not leave its array even for a moment."""
        root, earlier = self.taken_apart(base, distance.dtype)
        if earlier.template == _SUM and None not in (earlier.operands[1].number, distance.number):
            distance = self.binary("add", distance.dtype, earlier.operands[1], distance)
            earlier = earlier.operands[0]
        assert earlier.span
        assert distance.span
        span = _result_span("add", earlier.span, distance.span, distance.dtype)
        # No array is so large that this sum could wrap, and compilers gain by knowing it.
        total = self._unchanged("add", earlier, distance) or self.make(
            distance.dtype,
            _SUM,
            earlier,
            distance,
            span=span if _within(span, distance.dtype) else None,
        )
        return root if total.number == 0 else self.make(POINTER, _SUM, root, total)

    def taken_apart(self, pointer: Scalar, index: DType) -> tuple[Scalar, Scalar]:
        """The pointer that it derives from, and its distance from that."""
        if pointer.template == _SUM:
            return pointer.operands[0], pointer.operands[1]
        return pointer, self.literal(0, index)

    def _shift(self, op: str, dtype: DType, x: Scalar, count: int) -> Scalar:
        return self.binary(op, dtype, x, self._like(x, count))

    def _like(self, x: Scalar, number: int) -> Scalar:
        return self.literal(number, x.dtype)

    def _narrowed(self, x: Scalar, dtype: DType) -> Scalar:
        if held_as(dtype) == dtype or _within(x.span, dtype):
            return x
        if x.number is not None:
            return self.literal(np.array(x.number).astype(dtype).item(), dtype)
        if dtype.kind == "i":
            return self.call("wrap", dtype, x)
        return self.binary("and", INT32, x, self._like(x, 1 if dtype == BOOL else limits(dtype)[1]))

    @staticmethod
    def _unchanged(op: str, a: Scalar, b: Scalar) -> Scalar | None:
        """The operand that is the result as well, if one is."""
        assert a.span
        assert b.span
        if b.number is not None and b.number == _IDENTITIES.get(op):
            return a
        if op in ("add", "or", "xor") and a.number == 0:
            return b
        if op in ("max", "min"):
            for lower, upper in ((a, b), (b, a)):
                if lower.span and upper.span and lower.span[1] <= upper.span[0]:
                    return upper if op == "max" else lower
        return None
