"""CAST: which conversions each chip has, and their exact arithmetic."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.types import Array, DType
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes import vector_rules as rules
from nnkiln.targets.ascend.opcodes.table import enter
from nnkiln.targets.ascend.opcodes.vector_rules import Types, is_whole, row
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, DTYPES

_TARGETS = {
    "f32": Types("f32 f16 bf16 i16 i32 i64", "e4m3 e5m2"),
    "f16": Types("f32 i4 i8 u8 i16 i32"),
    "bf16": Types("f32 i32", "f16 e2m1"),
    "i4": Types("f16"),
    "i8": Types("f16", "i16 i32"),
    "u8": Types("f16", "u16"),
    "i16": Types("f16 f32", "u8 i32 u32"),
    "i32": Types("f16 f32 i16 i64", "u8 u16"),
    "u32": Types("", "u8 i16 u16"),
    "i64": Types("f32 i32"),
    "e4m3": Types("", "f32"),
    "e5m2": Types("", "f32"),
    "e2m1": Types("", "bf16"),
}
_DROPPED_BY_NEWER = {("f16", "i4"), ("i4", "f16"), ("i32", "f16")}
_ONLY_TO_NEAREST = {("i32", "f16"), ("bf16", "e2m1")}


def _to_odd(x: Array) -> Array:
    below = np.floor(x)
    return np.asarray(np.copysign(below + ((below != x) & (below % 2 == 0)), x))


_ROUNDINGS: dict[str, rules.Function] = {
    "rint": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "odd": _to_odd,
}
# Whether a negative value, and a positive one, that is too large for a float type becomes infinite.
_OVERFLOWS = {
    "rint": (True, True),
    "round": (True, True),
    "floor": (True, False),
    "ceil": (False, True),
    "trunc": (False, False),
    "odd": (False, False),
}


def cast_targets(chip: Chip, source: DType) -> list[DType]:
    """What one CAST can make of `source`."""
    name = DTYPE_NAMES[source]
    dropped = _DROPPED_BY_NEWER if rules.is_newer(chip) else set()
    targets = _TARGETS.get(name, Types("")).on(chip)
    return [DTYPES[target] for target in targets if (name, target) not in dropped]


def convert(values: Array, dtype: DType, rounding: str, saturate: bool) -> Array:
    if is_whole(dtype):
        if not is_whole(values.dtype):
            values = _to_int64(_ROUNDINGS[rounding](values.astype(np.float64)), saturate)
        limits = ml_dtypes.iinfo(dtype)
        wide = values.astype(np.int64, copy=False)
        return (wide.clip(limits.min, limits.max) if saturate else wide).astype(dtype)
    if values.dtype == dtype:
        return _ROUNDINGS[rounding](values.astype(np.float64)).astype(dtype)
    if rounding == "rint" and not saturate and dtype in (np.float16, np.float32):
        # The frequent casts, which NumPy rounds in just this way.
        return values.astype(dtype)
    return round_to_float(_to_float64(values), dtype, rounding, saturate)


def round_to_float(x: Array, dtype: DType, rounding: str, saturate: bool) -> Array:
    """Rounds float64 values once."""
    limits = ml_dtypes.finfo(dtype)
    last_place = np.maximum(np.frexp(x)[1] - 1, limits.minexp) - limits.nmant
    rounded = np.ldexp(_ROUNDINGS[rounding](np.ldexp(x, -last_place)), last_place)
    largest = float(limits.max)
    if dtype == DTYPES["e2m1"]:  # it has neither infinities nor NaN
        return np.asarray(np.nan_to_num(rounded).clip(-largest, largest)).astype(dtype)
    escapes = (np.where(x < 0, *_OVERFLOWS[rounding]) | np.isinf(x)) & (not saturate)
    beyond = np.copysign(np.where(escapes, np.inf, largest), x)
    return np.where(np.abs(rounded) > largest, beyond, rounded).astype(dtype)


def _to_int64(whole: Array, saturate: bool) -> Array:
    """NaN gives 0. So does an infinity that wraps, as do the largest finite floats."""
    fits = np.abs(whole) < 2.0**63
    if fits.all():
        return whole.astype(np.int64)
    if saturate:
        limits = np.iinfo(np.int64)
        beyond = np.select([whole > 0, whole < 0], [limits.max, limits.min])
    else:
        low_bits = np.nan_to_num(np.abs(whole) % 2.0**64).astype(np.uint64).view(np.int64)
        beyond = np.where(whole < 0, -low_bits, low_bits)
    return np.where(fits, np.where(fits, whole, 0).astype(np.int64), beyond)


def _to_float64(values: Array) -> Array:
    """Bits of an int64 that do not fit leave a trace in one that does, for the rounding to come."""
    if values.dtype == np.int64:
        spare = (1 << 11) - 1
        traced = (values | ((values & spare) + spare)) & ~spare
        values = np.where(np.abs(values >> 1) >> 52, traced, values)
    return values.astype(np.float64)


def _need_conversion(chip: Chip, it: Instruction) -> None:
    pair = source, target = DTYPE_NAMES[it.inputs[0].dtype], DTYPE_NAMES[it.output.dtype]
    if it.output.dtype not in (targets := cast_targets(chip, it.inputs[0].dtype)):
        known = " or ".join(DTYPE_NAMES[each] for each in targets) or "nothing"
        raise FormatError(f"the {chip.name} casts {source} to {known}, and not to {target}")
    roundings = ["rint"] if pair in _ONLY_TO_NEAREST else list(_ROUNDINGS)
    allowed = [each for each in roundings if each != "odd" or pair == ("f32", "f16")]
    rules.need_word(it, "rounding", ["none", *allowed])


def _cast(it: Instruction, a: Array) -> Array:
    dtype, rounding = it.output.dtype, it.attrs["rounding"]
    if rounding == "none":
        rounding = "trunc" if is_whole(dtype) else "rint"
    return convert(a, dtype, rounding, bool(it.attrs["saturate"]))


enter(
    row(
        "CAST",
        "cast-quant",
        "Converts a to the result's type; from f32 to f32, to a whole number. `rounding` is rint"
        " (halves to even), round (halves outwards), floor, ceil, trunc or odd, and none means"
        " trunc for an integer and rint for a float. Unless `saturate` is set, integers wrap.",
        _cast,
        costs.vector("cast"),
        (_need_conversion, rules.need_one_shape),
        scratch=1,
        attrs={"rounding": "none", "saturate": False},
    )
)
