"""The square root, correctly rounded with or without an instruction for it."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.emitters.maths.floats import bits
from nnkiln.targets.native.processors import Processor


def sqrt(cpu: Processor, x: Reg) -> Reg:
    if x.dtype in cpu.square_roots:
        return x.unary("sqrt")
    info = np.finfo(x.dtype)
    places = info.nmant
    is_subnormal = x < float(info.smallest_normal)
    pattern = bits((x * 4.0**places).where(is_subnormal, x))
    # Twice the biased exponent of the root, and 1 more if a factor 2 must go to the significand.
    doubled = (pattern >> places) + (info.maxexp - 1)
    significand = ((pattern & ((1 << places) - 1)) | (1 << places)) << (doubled & 1)
    exponent = (doubled >> 1) - pattern.like(places).where(is_subnormal, 0)
    # No root lies halfway between two floats, so one more bit decides the rounding.
    rounded = (_digits_of_root(significand << 1, places + 1) + 1) >> 1
    root = (((exponent - 1) << places) + rounded).view(x.dtype)
    return root.where((x > 0) & (x < math.inf), x.where(x >= 0, math.nan))


def _digits_of_root(square: Reg, places: int) -> Reg:
    """Of a number from 1 up to 4, bit by bit. Both have so many places after the point."""
    f = square.function
    rest, root, bit = map(f.variable, (square, square.like(0), square.like(1 << places)))
    with f.loop(places + 1):
        left, found, tried = rest.get(), root.get(), bit.get()
        growth = found + found + tried
        fits = growth <= left
        rest.set((left - growth).where(fits, left) << 1)
        root.set((found + tried).where(fits, found))
        bit.set(tried >> 1)
    return root.get()
