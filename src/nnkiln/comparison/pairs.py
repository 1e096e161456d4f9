"""A tensor of A and its counterpart in B, and the way between their stored values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.comparison.differences import widened
from nnkiln.ir.graph import Value
from nnkiln.ir.types import INT32, Array, Shape, TensorType, inverse_order, is_integer, limits

_MOST_PERMUTED_AXES = 5


@dataclass(frozen=True, slots=True, eq=False)
class Pair:
    """Real values are on A's scale and in B's layout.

    A coding says how a side's stored values are read. A file of core ops records no scales, so its
    coding may be the other side's.
    """

    a: Value
    b: Value
    a_coding: TensorType
    b_coding: TensorType
    order: tuple[int, ...] | None = None  # of A's axes that are longer than 1
    factors: Array | None = None  # by which B's channels are larger

    def real_a(self, stored: Array) -> Array:
        real = decoded(stored, self.a_coding)
        if real.size != self.a_coding.size:
            return real
        if self.order:
            real = real.reshape(squeezed(self.a_coding.shape)).transpose(self.order)
        return real.reshape(self.b_coding.shape)

    def real_b(self, stored: Array) -> Array:
        real = decoded(stored, self.b_coding)
        return real if self.factors is None else real / self.factors

    def stored_a(self, real: Array) -> Array:
        if self.order:
            real = real.reshape(squeezed(self.b_coding.shape)).transpose(inverse_order(self.order))
        return _encoded(real.reshape(self.a_coding.shape), self.a_coding).astype(self.a.dtype, "C")

    def stored_b(self, real: Array) -> Array:
        return _encoded(self._in_b(real), self.b_coding).astype(self.b.dtype, "C")

    def as_b_holds(self, real: Array) -> Array:
        return self.real_b(self.stored_b(real))

    def steps(self, real: Array) -> Array:
        """B's integers for these values, before they are clipped."""
        return _steps(self._in_b(real), self.b_coding)

    def _in_b(self, real: Array) -> Array:
        return real if self.factors is None else real * self.factors


def possible_pairs(
    a: Value, b: Value, a_shape: Shape, b_shape: Shape, *, holds_steps: bool = False
) -> Iterator[Pair]:
    """Each way in which the two could be one tensor, the plainest first.

    With `holds_steps`, a float may hold the integers of its quantised counterpart.
    """
    first, second = replace(a.type, shape=a_shape), replace(b.type, shape=b_shape)
    if first.size == second.size:
        for order in _orders(squeezed(a_shape), squeezed(b_shape)):
            for codings in _codings(first, second, holds_steps):
                yield Pair(a, b, *codings, order)


def distance(pair: Pair, stored_a: Array, stored_b: Array, *, fitted: bool = False) -> float:
    """From 0 for equal values to 1. If `fitted`, after the best factor for each channel."""
    x, y = (
        np.nan_to_num(np.real(each), posinf=0, neginf=0).reshape(-1)
        for each in (pair.real_a(stored_a), pair.real_b(stored_b))
    )
    if fitted and y.size:
        channels = pair.b_coding.shape[-1] if pair.b_coding.shape else 1
        # A factor for each of a few values would fit anything.
        x, y = (each.reshape(-1, channels if y.size >= 8 * channels else 1) for each in (x, y))
        y = y * np.abs(least_squares(y, x, axis=0))
    size = max(np.linalg.norm(x), np.linalg.norm(y))
    return min(float(np.linalg.norm(x - y) / size), 1.0) if size else 0.0


def least_squares(x: Array, y: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """The factors that take `x` nearest to `y`, and 1 where `x` is zero."""
    power = np.sum(x * x, axis)
    return np.where(power > 0, np.sum(x * y, axis) / np.where(power > 0, power, 1), 1.0)


def decoded(stored: Array, coding: TensorType) -> Array:
    if not coding.quantization or not is_integer(coding.dtype):
        return widened(stored)
    if is_integer(stored.dtype):  # A signed tensor may hold the bits of an unsigned one.
        stored = stored.astype(coding.dtype, copy=False)
    scale, zero_point = _parameters(coding)
    return np.asarray((widened(stored) - zero_point) * scale)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def is_quantised(tensor: TensorType) -> bool:
    return bool(tensor.quantization) and is_integer(tensor.dtype)


def _encoded(real: Array, coding: TensorType) -> Array:
    if is_quantised(coding):
        real = np.clip(np.nan_to_num(_steps(real, coding)), *limits(coding.dtype))
    return np.asarray(real).astype(coding.dtype)


def _steps(real: Array, coding: TensorType) -> Array:
    scale, zero_point = _parameters(coding)
    return np.asarray(np.rint(real / scale) + zero_point)


def _parameters(coding: TensorType) -> tuple[Array, Array]:
    quantization = coding.quantization
    assert quantization
    trailing = len(coding.shape) - quantization.axis - 1
    shape = (-1, *[1] * trailing) if quantization.per_channel else ()
    return np.reshape(quantization.scales, shape), np.reshape(quantization.zero_points, shape)


def _orders(a: Shape, b: Shape) -> list[tuple[int, ...] | None]:
    """None is a plain reshape."""
    axes = range(len(a) if len(a) <= _MOST_PERMUTED_AXES else 0)
    turns = [
        order
        for order in itertools.permutations(axes)
        if order != tuple(axes) and tuple(a[axis] for axis in order) == b
    ]
    return [None, *turns] if a == b else [*turns, None]


def _codings(
    a: TensorType, b: TensorType, holds_steps: bool
) -> Iterator[tuple[TensorType, TensorType]]:
    if _is_bare(a) == _is_bare(b):
        yield a, b
    for coding in _borrowed(b, a, holds_steps):
        yield a, coding
    for coding in _borrowed(a, b, holds_steps):
        yield coding, b
    if not (is_quantised(a) or is_quantised(b)) and min(a.dtype.itemsize, b.dtype.itemsize) >= 4:
        yield a, b  # Wide integers are counts or indices, whatever type the other side gives them.


def _borrowed(own: TensorType, lender: TensorType, holds_steps: bool) -> Iterator[TensorType]:
    scales = lender.quantization
    if not scales or scales.per_channel or is_quantised(own) or not is_integer(lender.dtype):
        return
    coding = replace(lender, shape=own.shape)
    if _is_bare(own) and own.dtype.itemsize == lender.dtype.itemsize:
        yield coding
    elif holds_steps and not _is_bare(own):
        yield coding
        yield replace(coding, dtype=INT32, quantization=replace(scales, zero_points=(0,)))


def _is_bare(tensor: TensorType) -> bool:
    return tensor.dtype.kind in "biu" and not tensor.quantization
