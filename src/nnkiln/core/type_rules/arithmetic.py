"""The type rules of elementwise ops and reductions."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from nnkiln.core.checks import (
    ANY,
    BOOLS,
    FLOATS,
    INTEGERS,
    MOST_COUNT,
    NARROW,
    NUMBERS,
    SIGNED,
    Elements,
    Rule,
    broadcast,
    check_axis,
    check_choice,
    check_dtype_attribute,
    check_elements,
    check_instance,
    check_int,
    check_same_dtype,
    check_zero_point,
)
from nnkiln.core.ops import (
    CAST_ROUNDINGS,
    RESCALE_ROUNDINGS,
)
from nnkiln.errors import GraphError
from nnkiln.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT64,
    DType,
    TensorType,
    is_integer,
    limits,
)


def _elementwise(allowed: Elements, *operands: TensorType, **_: Any) -> TensorType:
    check_same_dtype(*operands)
    check_elements("the operands", operands[0].dtype, allowed)
    return TensorType(operands[0].dtype, broadcast(*operands))


def _comparison(allowed: Elements, a: TensorType, b: TensorType) -> TensorType:
    return TensorType(BOOL, _elementwise(allowed, a, b).shape)


def _negate(x: TensorType, input_zp: int, output_zp: int) -> TensorType:
    result = _elementwise(NUMBERS, x)
    check_zero_point("input_zp", input_zp, x.dtype)
    check_zero_point("output_zp", output_zp, x.dtype)
    if x.dtype.itemsize == 8 and (input_zp or output_zp):
        raise GraphError(f"the zero points must be 0 for {x.dtype}, not {input_zp} and {output_zp}")
    return result


def _check_bound(name: str, bound: Any, dtype: DType) -> None:
    if is_integer(dtype):
        check_int(name, bound, *limits(dtype))
        return
    if type(bound) is int:
        check_int(name, bound, *limits(INT64))
    else:
        check_instance(name, bound, float)
    with np.errstate(all="ignore"):
        if not (math.isinf(bound) or math.isfinite(dtype.type(bound))):
            raise GraphError(f"{name} must be a number that {dtype} can hold, not {bound!r}")


def _clamp(x: TensorType, low: float, high: float, nan_mode: str) -> TensorType:
    result = _elementwise(NUMBERS, x)
    _check_bound("low", low, x.dtype)
    _check_bound("high", high, x.dtype)
    if low > high:
        raise GraphError(f"low ({low}) must not exceed high ({high})")
    return result


def _mul(a: TensorType, b: TensorType, shift: int) -> TensorType:
    result = _elementwise(NUMBERS, a, b)
    check_int("shift", shift, 0, 63)
    if shift and a.dtype != INT32:
        raise GraphError(f"only int32 operands may have a shift, not {a.dtype}")
    return TensorType(INT32, result.shape) if NARROW.includes(a.dtype) else result


def _select(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    check_elements("the condition", condition.dtype, BOOLS)
    check_same_dtype(a, b)
    return TensorType(a.dtype, broadcast(condition, a, b))


def _table(x: TensorType, table: TensorType) -> TensorType:
    if x.dtype == INT16:
        if (table.dtype, table.shape) != (INT16, (513,)):
            raise GraphError(f"the table for int16 must be int16[513], not {table}")
        return TensorType(INT32, x.shape)
    if not is_integer(x.dtype) or x.dtype.itemsize != 1:
        raise GraphError(f"the input must be int8, uint8 or int16, not {x.dtype}")
    if table.shape != (256,):
        raise GraphError(f"the table for {x.dtype} must have 256 entries, but is {table}")
    return TensorType(table.dtype, x.shape)


def _cast(x: TensorType, dtype: DType, rounding: str) -> TensorType:
    check_dtype_attribute(dtype, ANY)
    check_choice("rounding", rounding, CAST_ROUNDINGS)
    return TensorType(dtype, x.shape)


_MULTIPLIERS = {
    "double": (INT32, INT16),
    "single": (INT32, INT16),
    "float64_away": (FLOAT64,),
    "float32_even": (FLOAT32,),
}


def _rescale(
    x: TensorType,
    multiplier: TensorType,
    shift: TensorType,
    dtype: DType,
    rounding: str,
    input_zp: int,
    output_zp: int,
) -> TensorType:
    check_elements("the input", x.dtype, INTEGERS)
    check_dtype_attribute(dtype, INTEGERS)
    check_choice("rounding", rounding, RESCALE_ROUNDINGS)
    check_zero_point("input_zp", input_zp, x.dtype)
    check_zero_point("output_zp", output_zp, dtype)
    for what, side, zero in (("input", x.dtype, input_zp), ("result", dtype, output_zp)):
        if side == UINT64 or (side == INT64 and zero):
            raise GraphError(f"a 64-bit {what} is int64 with zero point 0, not {side} with {zero}")
    if multiplier.dtype not in _MULTIPLIERS[rounding]:
        wanted = " or ".join(map(str, _MULTIPLIERS[rounding]))
        raise GraphError(f"rounding {rounding} needs a multiplier of {wanted}, not {multiplier}")
    if shift.dtype != INT8:
        raise GraphError(f"the shift must be int8, not {shift.dtype}")
    return TensorType(dtype, broadcast(x, multiplier, shift))


def _reduce(allowed: Elements, x: TensorType, axis: int, **_: Any) -> TensorType:
    check_elements("the input", x.dtype, allowed)
    check_axis(axis, x)
    return TensorType(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def _argmax(x: TensorType, axis: int, nan_mode: str) -> TensorType:
    check_elements("the input", x.dtype, NUMBERS)
    check_axis(axis, x)
    check_int(f"the size of axis {axis}", x.shape[axis], 1, MOST_COUNT)
    return TensorType(INT32, x.shape[:axis] + x.shape[axis + 1 :])


def _each(ops: str, rule: Rule, allowed: Elements) -> dict[str, Rule]:
    return dict.fromkeys(ops.split(), partial(rule, allowed))


RULES: dict[str, Rule] = {
    **_each("abs add sub maximum minimum", _elementwise, NUMBERS),
    **_each("ceil floor cos sin erf exp log sigmoid tanh", _elementwise, FLOATS),
    **_each("atan2 divide pow remainder reciprocal rsqrt sqrt", _elementwise, FLOATS),
    **_each("bitwise_and bitwise_not bitwise_or bitwise_xor clz", _elementwise, INTEGERS),
    **_each("intdiv logical_left_shift logical_right_shift", _elementwise, INTEGERS),
    **_each("arithmetic_right_shift", _elementwise, SIGNED),
    **_each("logical_and logical_not logical_or logical_xor", _elementwise, BOOLS),
    **_each("equal", _comparison, ANY),
    **_each("greater greater_equal", _comparison, NUMBERS),
    "negate": _negate,
    "clamp": _clamp,
    "mul": _mul,
    "select": _select,
    "table": _table,
    "cast": _cast,
    "rescale": _rescale,
    **_each("reduce_all reduce_any", _reduce, BOOLS),
    **_each("reduce_max reduce_min reduce_product reduce_sum", _reduce, NUMBERS),
    "argmax": _argmax,
}
