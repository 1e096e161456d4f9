"""Arithmetic, logic and comparison, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnkiln.core.semantics.numbers import (
    Meaning,
    centred,
    computable,
    saturate,
    shift_ties_up,
    wide,
)
from nnkiln.errors import ExecutionError
from nnkiln.ir.types import FLOAT64, Array, TensorType, is_float, is_integer


def _exact(function: Callable[..., Any]) -> Meaning:
    """For a function that NumPy computes exactly, or rounds correctly."""
    return lambda out, *operands: function(*map(computable, operands))


def _in_float64(function: Callable[..., Any]) -> Meaning:
    return lambda out, *operands: function(*map(wide, operands))


def _choose(take_a: Any, a: Array, b: Array, nan_mode: str) -> Array:
    """`take_a` comes from a comparison, so it is false wherever there is a NaN."""
    if is_float(a.dtype):
        take_a = take_a | np.isnan(a if nan_mode == "propagate" else b)
    return np.where(take_a, a, b)


def maximum(a: Array, b: Array, nan_mode: str) -> Array:
    return _choose(a >= b, a, b, nan_mode)


def minimum(a: Array, b: Array, nan_mode: str) -> Array:
    return _choose(a < b, a, b, nan_mode)


def _extremum(function: Callable[[Array, Array, str], Array]) -> Meaning:
    return lambda out, a, b, nan_mode: function(computable(a), computable(b), nan_mode)


def _clamp(out: TensorType, x: Array, low: float, high: float, nan_mode: str) -> Array:
    x = computable(x)
    least, most = np.array(low, x.dtype), np.array(high, x.dtype)
    # NumPy's own are much faster, and differ only in which of two zeros they give.
    if nan_mode == "propagate" and most and (least or x.all()):
        raised = np.maximum(x, least)
        return np.asarray(raised if high == math.inf else np.minimum(raised, most))
    return minimum(maximum(x, least, nan_mode), most, nan_mode)


def _negate(out: TensorType, x: Array, input_zp: int, output_zp: int) -> Any:
    if is_integer(x.dtype) and (x.itemsize <= 2 or input_zp or output_zp):
        return saturate(-centred(x, input_zp), out.dtype, output_zp).reshape(out.shape)
    return np.negative(computable(x))


def _mul(out: TensorType, a: Array, b: Array, shift: int) -> Any:
    if shift:
        return shift_ties_up(wide(a) * wide(b), shift)
    if is_integer(a.dtype):
        return np.multiply(a, b, dtype=out.dtype)
    return computable(a) * computable(b)


def _intdiv(out: TensorType, a: Array, b: Array) -> Any:
    if out.size and not b.all():
        raise ExecutionError("division by zero")
    floor, remainder = np.divmod(a, b)
    return floor + ((remainder != 0) & ((a < 0) != (b < 0)))


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _shift_count(b: Array) -> Any:
    return b & (8 * b.itemsize - 1)


def _clz(out: TensorType, x: Array) -> Any:
    # With its highest set bit copied to all below, x has a one for each bit that is not counted.
    smeared = _bits(x)
    for step in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> step)
    return 8 * x.itemsize - np.bitwise_count(smeared)


def _arithmetic_right_shift(out: TensorType, a: Array, b: Array, round: bool) -> Any:
    return shift_ties_up(a, _shift_count(b)) if round else a >> _shift_count(b)


MEANINGS: dict[str, Meaning] = {
    "abs": _exact(np.abs),
    "add": _exact(np.add),
    "sub": _exact(np.subtract),
    "atan2": _in_float64(np.arctan2),
    "remainder": _exact(np.fmod),
    "bitcast": lambda out, x, dtype: x.view(dtype),
    "divide": _exact(np.divide),
    "reciprocal": _exact(np.reciprocal),
    "sqrt": _exact(np.sqrt),
    "ceil": _exact(np.ceil),
    "floor": _exact(np.floor),
    "equal": _exact(np.equal),
    "greater": _exact(np.greater),
    "greater_equal": _exact(np.greater_equal),
    "bitwise_and": _exact(np.bitwise_and),
    "bitwise_not": _exact(np.invert),
    "bitwise_or": _exact(np.bitwise_or),
    "bitwise_xor": _exact(np.bitwise_xor),
    "logical_and": _exact(np.logical_and),
    "logical_not": _exact(np.logical_not),
    "logical_or": _exact(np.logical_or),
    "logical_xor": _exact(np.logical_xor),
    "logical_left_shift": _exact(lambda a, b: _bits(a) << _shift_count(_bits(b))),
    "logical_right_shift": _exact(lambda a, b: _bits(a) >> _shift_count(_bits(b))),
    "arithmetic_right_shift": _arithmetic_right_shift,
    "cos": _in_float64(np.cos),
    "sin": _in_float64(np.sin),
    "erf": _in_float64(np.vectorize(math.erf, otypes=[FLOAT64])),
    "exp": _in_float64(np.exp),
    "log": _in_float64(np.log),
    "pow": _in_float64(np.power),
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "tanh": _in_float64(np.tanh),
    "maximum": _extremum(maximum),
    "minimum": _extremum(minimum),
    "clamp": _clamp,
    "clz": _clz,
    "intdiv": _intdiv,
    "mul": _mul,
    "negate": _negate,
    "select": lambda out, condition, a, b: np.where(condition, a, b),
}
