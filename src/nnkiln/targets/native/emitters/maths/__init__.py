"""Functions of floats, built from arithmetic alone, so that kernels need no maths library.

They take float32 or float64, have C's special values, and are within 4 units in the last place.
"""

from __future__ import annotations

from nnkiln.targets.native.emitters.maths.exponentials import erf, exp, sigmoid, tanh
from nnkiln.targets.native.emitters.maths.floats import absolute, ceil, floor, to_integer
from nnkiln.targets.native.emitters.maths.logarithms import log, power
from nnkiln.targets.native.emitters.maths.remainders import remainder
from nnkiln.targets.native.emitters.maths.roots import sqrt
from nnkiln.targets.native.emitters.maths.trigonometry import atan2, cos, sin

__all__ = [
    "absolute",
    "atan2",
    "ceil",
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "power",
    "remainder",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "to_integer",
]
