"""Fourier transforms as products with constant matrices. Long ones are factored into short ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import Array
from nnkiln.passes.expansions.movement import narrowed
from nnkiln.passes.rewriting import Rules

RULES = Rules()

# The matrix of a longer transform would not stay in cache.
_LONGEST_PRODUCT = 128


@RULES.on("fft2d", "rfft2d")
def rows_then_columns(b: Builder, node: Node) -> tuple[Value, ...]:
    sign = 1 if node.attrs.get("inverse") else -1
    _, height, width = node.outputs[0].shape
    parts = _transform(b, node.inputs, sign, width)
    if height > 1:
        parts = _swapped(b, _transform(b, _swapped(b, parts), sign, height))
    return tuple(parts)


def _transform(b: Builder, parts: Sequence[Value], sign: int, kept: int) -> list[Value]:
    """The first `kept` frequencies along the last axis. The imaginary part may be left out."""
    (*outer, length), dtype = parts[0].shape, parts[0].dtype
    if length > _LONGEST_PRODUCT:
        spectrum = _factored(b, [b.reshape(x, (math.prod(outer), length)) for x in parts], sign)
        return [b.reshape(narrowed(b, y, 1, 0, kept), (*outer, kept)) for y in spectrum]
    cos, sin = _turns(length, kept, sign / length)
    matrix = np.block([[cos, sin], [-sin, cos]][: len(parts)])
    rows = b.reshape(b.op("concat", *parts, axis=len(outer)), (1, math.prod(outer), len(matrix)))
    both = b.op("matmul", rows, constant(matrix[np.newaxis], dtype), dtype=dtype)
    return [b.reshape(narrowed(b, both, 2, start, kept), (*outer, kept)) for start in (0, kept)]


def _factored(b: Builder, parts: Sequence[Value], sign: int) -> list[Value]:
    """Cooley and Tukey: lay the signal out as a grid, and transform its columns, then its rows."""
    signals, length = parts[0].shape
    height = 1 << length.bit_length() // 2
    width = length // height
    grids = [b.reshape(x, (signals, height, width)) for x in parts]
    real, imag = _transform(b, _swapped(b, grids), sign, height)
    cos, sin = (constant(each, real.dtype) for each in _turns(width, height, sign / length))
    turned = [
        b.op("sub", b.op("mul", real, cos), b.op("mul", imag, sin)),
        b.op("add", b.op("mul", real, sin), b.op("mul", imag, cos)),
    ]
    spectrum = _swapped(b, _transform(b, _swapped(b, turned), sign, width))
    return [b.reshape(y, (signals, length)) for y in spectrum]


def _swapped(b: Builder, parts: Sequence[Value]) -> list[Value]:
    return [b.transpose(x, (0, 2, 1)) for x in parts]


def _turns(rows: int, columns: int, share: float) -> tuple[Array, Array]:
    """The cosine and the sine of row * column * share turns, with exact zeros."""
    turns = np.outer(np.arange(rows), np.arange(columns)) * share % 1
    cos, sin = np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)
    return np.where(turns % 0.5 == 0.25, 0, cos), np.where(turns % 0.5 == 0, 0, sin)
