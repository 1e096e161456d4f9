"""Quantisation on the vector unit: by given scales, and to the microscaling (MX) formats."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.sizes import ceil_div, rounded_up
from nnkiln.ir.types import Array, DType
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes import vector_rules as rules
from nnkiln.targets.ascend.opcodes.casts import convert, round_to_float
from nnkiln.targets.ascend.opcodes.table import Compute, Opcode, enter
from nnkiln.targets.ascend.opcodes.vector_rules import Types, resized, row
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import DTYPES

_FAMILY = "cast-quant"
_MX_GROUP = 32  # the elements that share a scale
_MX_BIAS = 127
_MX_NAN = 255


def _last_or_next(it: Instruction) -> int:
    axis = rules.checked_axis(it)
    if axis < len(it.inputs[0].shape) - 2:
        raise FormatError(f"axis must be one of the last two, not {it.attrs['axis']}")
    return axis


def _shared(it: Instruction, factors: Array) -> Array:
    return factors.reshape(resized(it.output.shape, it.attrs["axis"], 1))


def _quantize(it: Instruction, a: Array, scales: Array, offsets: Array | None = None) -> Array:
    scaled = a * _shared(it, scales)
    shifted = scaled if offsets is None else scaled + _shared(it, offsets)
    return convert(shifted, it.output.dtype, "rint", saturate=True)


def _dequantize(it: Instruction, a: Array, scales: Array, offsets: Array) -> Array:
    return np.asarray((a.astype(np.float32) - _shared(it, offsets)) * _shared(it, scales))


def _affine(
    name: str, compute: Compute, sources: str, target: str, inputs: int, meaning: str
) -> Opcode:
    def need_operands(chip: Chip, it: Instruction) -> None:
        a, *factors = it.inputs
        rules.need_type(chip, a, Types(sources), "the input")
        rules.need_type(chip, it.output, Types(target), "the result")
        rules.need_shape(it.output, "the result", a.shape)
        axis = _last_or_next(it)
        for tile in factors:
            what = "scales and offsets"
            rules.need_type(chip, tile, Types("f32"), what)
            rules.need_shape(tile, what, resized(a.shape, axis, 1), resized(a.shape, axis) or (1,))

    return row(
        name,
        _FAMILY,
        f"{meaning} The elements along `axis` share their factors.",
        compute,
        costs.vector("mul", "add", "cast", "cast"),
        (need_operands,),
        inputs=inputs,
        scratch=target != "f32",
        attrs={"axis": -1},
    )


def _need_mx_operands(chip: Chip, it: Instruction) -> None:
    (a,), (elements, scales, *_) = it.inputs, it.outputs
    rules.need_type(chip, a, Types("", "f16 bf16 f32"), "the input")
    formats = Types("e4m3" if a.dtype == np.float32 else "e4m3 e2m1")
    rules.need_type(chip, elements, formats, "the result for this input")
    rules.need_type(chip, scales, Types("e8m0"), "the scales")
    rules.need_shape(elements, "the result", a.shape)
    rules.need_word(it, "rounding", ("down", "up"))
    axis = _last_or_next(it)
    *outer, last = resized(a.shape, axis, ceil_div(a.shape[axis], 2 * _MX_GROUP))
    rules.need_shape(scales, "the scales", (*outer, last, 2), (*outer, 2 * last))


def _mx_exponents(peaks: Array, dtype: DType, rounding: str) -> Array:
    """Of each group's scale. Comparing mantissas keeps a logarithm's rounding out of it."""
    mantissas, exponents = np.frexp(peaks)
    top_mantissa, top_exponent = np.frexp(float(ml_dtypes.finfo(dtype).max))
    exponents = exponents - top_exponent + ((mantissas > top_mantissa) & (rounding == "up"))
    return np.where(peaks == 0, -_MX_BIAS, exponents.clip(-_MX_BIAS, _MX_BIAS))


def _in_groups(a: Array) -> Array:
    """The last axis as pairs of groups, filled up with zeros."""
    *outer, count = a.shape
    padded = np.zeros((*outer, rounded_up(count, 2 * _MX_GROUP)))
    padded[..., :count] = a
    return padded.reshape(*outer, -1, 2, _MX_GROUP)


def _quantize_mx(it: Instruction, a: Array) -> tuple[Array, Array]:
    dtype, axis = it.output.dtype, it.attrs["axis"] % a.ndim
    groups = _in_groups(np.moveaxis(a, axis, -1))
    peaks = np.abs(groups).max(-1, keepdims=True)
    exponents = _mx_exponents(peaks, dtype, it.attrs["rounding"])
    scaled = np.where(np.isfinite(peaks), np.ldexp(groups, -exponents), np.nan)
    lines = scaled.reshape(*scaled.shape[:-3], -1)[..., : a.shape[axis]]
    elements = round_to_float(np.moveaxis(lines, -1, axis), dtype, "rint", saturate=True)
    codes = np.where(np.isfinite(peaks), exponents + _MX_BIAS, _MX_NAN)[..., 0].astype(np.uint8)
    scales = np.moveaxis(codes, -2, axis).reshape(it.outputs[1].shape)
    return elements, scales.view(DTYPES["e8m0"])


enter(
    _affine(
        "QUANTIZE_SYM",
        _quantize,
        "f32",
        "i8",
        2,
        "Multiplies a by its scales, and takes the nearest i8, a half going to the even side.",
    ),
    _affine(
        "QUANTIZE_ASYM",
        _quantize,
        "f32",
        "u8",
        3,
        "Multiplies a by its scales, adds its offsets, and takes the nearest u8.",
    ),
    _affine(
        "DEQUANTIZE",
        _dequantize,
        "i8 i16",
        "f32",
        3,
        "Takes the offsets, its third input, from a, and then multiplies by the scales.",
    ),
    row(
        "QUANT_MX",
        _FAMILY,
        "Gives small floats, and a power of two as the scale of every 32 along `axis`, in pairs."
        " With `rounding` down a group's peak may saturate, and with up it cannot. A group that is"
        " not finite has NaN as its scale.",
        _quantize_mx,
        costs.vector("abs", "reduce", "mul", "cast"),
        (_need_mx_operands,),
        results=2,
        scratch=2,
        attrs={"axis": -1, "rounding": "down"},
    ),
)
