"""Fourier transforms as products with constant matrices. Long ones are factored into short ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import Array
from nnkiln.passes.rewriting import Rules

RULES = Rules()

# The matrix of a longer transform would not stay in cache.
_LONGEST_PRODUCT = 128
# A prime length has no factors. Up to here its matrix still costs less than two longer transforms.
_LONGEST_PRIME_PRODUCT = 512


@RULES.on("fft2d", "rfft2d")
def rows_then_columns(b: Builder, node: Node) -> tuple[Value, ...]:
    sign = 1 if node.attrs.get("inverse") else -1
    _, height, width = node.outputs[0].shape
    parts = transform(b, node.inputs, sign, width)
    if height > 1:
        parts = _swapped(b, transform(b, _swapped(b, parts), sign, height))
    return tuple(parts)


def transform(b: Builder, parts: Sequence[Value], sign: int, kept: int) -> list[Value]:
    """The first `kept` frequencies along the last axis. The imaginary part may be left out."""
    (*outer, length), dtype = parts[0].shape, parts[0].dtype
    is_prime = _middle_factor(length) == length
    if length > (_LONGEST_PRIME_PRODUCT if is_prime else _LONGEST_PRODUCT):
        signals = [b.reshape(x, (math.prod(outer), length)) for x in parts]
        spectrum = (_as_convolution if is_prime else _factored)(b, signals, sign)
        return [b.reshape(sliced(b, y, 1, 0, kept), (*outer, kept)) for y in spectrum]
    cos, sin = _turns(length, kept, sign / length)
    matrix = np.block([[cos, sin], [-sin, cos]][: len(parts)])
    rows = b.reshape(b.op("concat", *parts, axis=len(outer)), (1, math.prod(outer), len(matrix)))
    both = b.op("matmul", rows, constant(matrix[np.newaxis], dtype), dtype=dtype)
    return [b.reshape(sliced(b, both, 2, start, kept), (*outer, kept)) for start in (0, kept)]


def _factored(b: Builder, parts: Sequence[Value], sign: int) -> list[Value]:
    """Cooley and Tukey: lay the signal out as a grid, and transform its columns, then its rows."""
    signals, length = parts[0].shape
    height = _middle_factor(length)
    width = length // height
    grids = [b.reshape(x, (signals, height, width)) for x in parts]
    columns = transform(b, _swapped(b, grids), sign, height)
    turned = _times(b, columns, *_turns(width, height, sign / length))
    spectrum = _swapped(b, transform(b, _swapped(b, turned), sign, width))
    return [b.reshape(y, (signals, length)) for y in spectrum]


def _as_convolution(b: Builder, parts: Sequence[Value], sign: int) -> list[Value]:
    """Bluestein: 2nk = n*n + k*k - (k - n)**2, so between two chirps it is a convolution."""
    length = parts[0].shape[1]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(sign * 1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    response = np.fft.fft(kernel) / padded
    padding = ((0, 0), (0, padded - length))
    signal = [b.op("pad", x, 0, padding=padding) for x in _times(b, parts, chirp.real, chirp.imag)]
    spectrum = _times(b, transform(b, signal, -1, padded), response.real, response.imag)
    return _times(b, transform(b, spectrum, 1, length), chirp.real, chirp.imag)


def _middle_factor(length: int) -> int:
    """The least that is not below the square root."""
    return length // next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


def _times(b: Builder, parts: Sequence[Value], real: Array, imag: Array) -> list[Value]:
    """The product with complex constants."""
    cos, sin = (constant(each, parts[0].dtype) for each in (real, imag))
    if len(parts) == 1:
        return [b.op("mul", parts[0], cos), b.op("mul", parts[0], sin)]
    return [
        b.op("sub", b.op("mul", parts[0], cos), b.op("mul", parts[1], sin)),
        b.op("add", b.op("mul", parts[0], sin), b.op("mul", parts[1], cos)),
    ]


def _swapped(b: Builder, parts: Sequence[Value]) -> list[Value]:
    return [b.transpose(x, (0, 2, 1)) for x in parts]


def _turns(rows: int, columns: int, share: float) -> tuple[Array, Array]:
    """The cosine and the sine of row * column * share turns, with exact zeros."""
    turns = np.outer(np.arange(rows), np.arange(columns)) * share % 1
    cos, sin = np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)
    return np.where(turns % 0.5 == 0.25, 0, cos), np.where(turns % 0.5 == 0, 0, sin)
