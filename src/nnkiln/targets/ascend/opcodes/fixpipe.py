"""The ways out of L0C. Each scales, applies a ReLU and converts, in that order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.copies import Rule, dispatching, same_shape
from nnkiln.targets.ascend.opcodes.requirements import (
    atomic_of,
    input_in,
    need,
    need_layout,
    need_rank,
    need_row,
    need_same_size,
    need_shape,
    need_type,
    need_valid_atomic,
    type_of,
)
from nnkiln.targets.ascend.opcodes.table import Access, Opcode, enter
from nnkiln.targets.ascend.program import Instruction

# With `relu`, negative values are multiplied by `slope`, or by their column's in FIX_RELU_PRE.
ATTRS = {"scale": 1.0, "relu": False, "slope": 0.0}
PARAMETERS = "FIX_QUANT_PRE? FIX_RELU_PRE?"

_NARROW = ("i8", "u8", "i4")
_CONVERSIONS = {"f32": ("f32", "f16", "bf16", *_NARROW), "i32": ("i32", "f16", *_NARROW)}
_KEPT_BITS = np.uint32(0xFFFFE000)  # of a scale: the sign, the exponent and 10 of the mantissa


def _finished(access: Access, it: Instruction) -> Array:
    sums = access.read(it.inputs[0])
    scales, slopes = input_in(it, "FIX_QUANT_PRE"), input_in(it, "FIX_RELU_PRE")
    # The product of a sum and a scale is exact in float64, so the result is rounded only once.
    values = sums.astype(np.float64)
    if scales or it.attrs["scale"] != 1:
        given = np.array([it.attrs["scale"]], np.float32).view(np.uint32)
        words = access.read(scales).astype(np.uint32) if scales else given
        values *= (words & _KEPT_BITS).view(np.float32)
    if slopes or it.attrs["slope"]:
        slope = access.read(slopes) if slopes else np.float32(it.attrs["slope"])
        values = np.where(values < 0, values * slope, values)
    elif it.attrs["relu"]:
        values = np.maximum(values, 0)
    if type_of(it.output) in _NARROW:
        limits = ml_dtypes.iinfo(it.output.dtype)
        values = np.clip(np.rint(np.nan_to_num(values)), limits.min, limits.max).astype(np.int16)
    return values


def _verify_stages(it: Instruction) -> None:
    sums, attrs = it.inputs[0], it.attrs
    need_layout(sums, "acc")
    need_type(sums, list(_CONVERSIONS))
    need_type(it.output, _CONVERSIONS[type_of(sums)])
    scales, slopes = input_in(it, "FIX_QUANT_PRE"), input_in(it, "FIX_RELU_PRE")
    for tile, types in ((scales, ("u64", "i64")), (slopes, ("f32", "f16"))):
        if tile:
            need_type(tile, types)
            need_row(tile, sums.shape[1])
    for key in ("scale", "slope"):
        need(abs(attrs[key]) < 2.0**128, f"{key} must be a finite f32, not {attrs[key]}")
    need(not scales or attrs["scale"] == 1, "give a scale, or one for each column, but not both")
    need(not slopes or not attrs["slope"], "give a slope, or one for each column, but not both")
    is_sloped = slopes or attrs["slope"]
    need(attrs["relu"] or not is_sloped, "a slope needs relu=true")
    if type_of(it.output) == "i32":
        need(not (scales or is_sloped) and attrs["scale"] == 1, "an i32 result cannot be scaled")


def _in_order(it: Instruction, values: Array) -> list[Array]:
    return [values.reshape(it.output.shape)]


def _drain(
    name: str,
    outputs: str,
    layouts: str,
    meaning: str,
    rule: Rule = same_shape,
    arrange: Callable[[Instruction, Array], list[Array]] = _in_order,
    **fields: Any,
) -> Opcode:
    def verify(chip: Chip, it: Instruction) -> None:
        _verify_stages(it)
        for tile in it.outputs:
            need_layout(tile, layouts)
        rule(it)
        need_valid_atomic(it)

    def perform(access: Access, it: Instruction) -> None:
        for tile, values in zip(it.outputs, arrange(it, _finished(access, it)), strict=True):
            access.write(tile, values, atomic_of(it))

    usual: dict[str, Any] = {
        "family": "data-move",
        "attrs": ATTRS | ({"atomic": "none"} if outputs == "GM" else {}),
        "cost": costs.transfer(),
    }
    return Opcode(
        name,
        core="aic",
        pipes="FIX",
        inputs=f"L0C {PARAMETERS}",
        outputs=outputs,
        meaning=meaning,
        perform=perform,
        verify=verify,
        **(usual | fields),
    )


def _pixels_by_channels(it: Instruction) -> None:
    need_rank(it.output, 4, 5)
    batch, channels, *plane = it.output.shape
    need_shape(it.inputs[0], (batch * math.prod(plane), channels))


def _as_features(it: Instruction, values: Array) -> list[Array]:
    batch, channels, *plane = it.output.shape
    return [np.moveaxis(values.reshape(batch, *plane, channels), -1, 1)]


def _two_parts(it: Instruction) -> None:
    axis, (first, second) = it.attrs["axis"], it.outputs
    need(axis in (0, 1), f"axis must be 0 or 1, not {axis}")
    need({first.core or 0, second.core or 0} == {0, 1}, "the parts go to core=0 and to core=1")
    need_type(second, [type_of(first)])
    need_rank(first, 2)
    whole = it.inputs[0].shape
    for tile, size in ((first, first.shape[axis]), (second, whole[axis] - first.shape[axis])):
        need_shape(tile, (*whole[:axis], size, *whole[axis + 1 :]))


def _split(it: Instruction, values: Array) -> list[Array]:
    return np.split(values, [it.output.shape[it.attrs["axis"]]], it.attrs["axis"])


def _sources(it: Instruction) -> str:
    """Only L0C may come with parameters."""
    memories = [tile.memory for tile in it.inputs]
    return "L0C" if memories[:1] == ["L0C"] else " with ".join(memories)


# fmt: off
enter(
    _drain("L0C_COPY_OUT", "GM", "nd|nz",
           "Stores the sums after a scale, a ReLU and a conversion. A scale is cut to 10 mantissa "
           "bits. Integers round to even and saturate."),
    _drain("L0C_RESHAPE_COPY_OUT", "GM", "nd", "L0C_COPY_OUT, in order, under a new shape.",
           need_same_size, is_inferred=True),
    _drain("L0C_COPY_OUT_CONV", "GM", "nd|nc1hwc0|ndc1hwc0",
           "L0C_COPY_OUT of [pixels, channels] into a feature map.",
           _pixels_by_channels, _as_features, family="matmul-conv", is_inferred=True),
    _drain("L0C_TO_L1", "L1", "nz", "L0C_COPY_OUT into L1, as an operand of a later product.",
           is_inferred=True),
    _drain("L0C_COPY_UB", "UB", "nd|nz", "L0C_COPY_OUT into the UB of one vector core.",
           is_inferred=True),
    _drain("L0C_COPY_UB_DUAL_DST", "UB UB", "nd|nz",
           "L0C_COPY_OUT, cut in two along `axis`, with a part for each vector core.",
           _two_parts, _split, attrs=ATTRS | {"axis": 0},
           cost=lambda chip, it: max(
               costs.transfer_cycles(chip, "L0C", "UB", tile.nbytes) for tile in it.outputs
           )),
    dispatching("COPY_OUT", "UB_COPY_OUT, L1_COPY_OUT or L0C_COPY_OUT, by where its source is.",
                _sources,
                {"UB": "UB_COPY_OUT", "L1": "L1_COPY_OUT", "L0C": "L0C_COPY_OUT"},
                inputs=f"UB|L1|L0C {PARAMETERS}", outputs="GM", attrs=ATTRS | {"atomic": "none"}),
)
# fmt: on
