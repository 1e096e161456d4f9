"""Copies between memories. The tiles' layouts do the repacking, so a copy only passes values on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.requirements import (
    atomic_of,
    need,
    need_layout,
    need_rank,
    need_same_size,
    need_shape,
    need_type,
    need_valid_atomic,
    type_of,
)
from nnkiln.targets.ascend.opcodes.table import OPCODES, Access, Opcode, enter
from nnkiln.targets.ascend.program import Instruction

Rule = Callable[[Instruction], None]

_PIPES = {"GM": "MTE2", "UB": "MTE3", "L1": "MTE1"}
_MATRIX = "nd|nz|zn"
_ANY = "nd|nz|zn|nc1hwc0|ndc1hwc0|fractal_z|fractal_z_3d|scale_a|scale_b"


def same_shape(it: Instruction) -> None:
    need_shape(it.output, it.inputs[0].shape)


def _pass_on(it: Instruction, values: Array) -> Array:
    return values.reshape(it.output.shape)


def move(
    name: str,
    route: str,
    meaning: str,
    *,
    rule: Rule = same_shape,
    arrange: Callable[[Instruction, Array], Array] = _pass_on,
    widens: bool = False,
    scratch: bool = False,
    **fields: Any,
) -> Opcode:
    """A row for `route`, which is like "GM nd|nz > L1 nz": memories, with their layouts.

    `rule` checks the shapes, and `arrange` gives the target's values. `fields` go to the row.
    """
    source, source_layouts, _, target, target_layouts = route.split()

    def verify(chip: Chip, it: Instruction) -> None:
        need_layout(it.inputs[0], source_layouts)
        need_layout(it.output, chip.l0a_layout if target == "L0A" else target_layouts)
        if not widens:
            need_type(it.output, [type_of(it.inputs[0])])
        rule(it)
        need_valid_atomic(it)

    def perform(access: Access, it: Instruction) -> None:
        values = arrange(it, access.read(it.inputs[0]))
        for tile in it.outputs[1:]:
            access.write(tile, np.zeros(tile.shape, tile.dtype))
        access.write(it.output, values, atomic_of(it))

    usual: dict[str, Any] = {
        "family": "data-move",
        "core": "aiv" if "UB" in (source, target) else "aic",
        "pipes": _PIPES.get(source),
        "cost": costs.transfer(),
    }
    outputs = f"{target} UB?" if scratch else target
    return Opcode(
        name,
        inputs=source,
        outputs=outputs,
        meaning=meaning,
        perform=perform,
        verify=verify,
        **(usual | fields),
    )


def _verbatim(it: Instruction) -> None:
    same_shape(it)
    need_layout(it.output, it.inputs[0].layout)


def _transposed(it: Instruction) -> None:
    need_shape(it.output, it.inputs[0].shape[::-1])


def _transpose(_: Instruction, values: Array) -> Array:
    return values.T


def _one_row(it: Instruction) -> None:
    same_shape(it)
    shape = it.output.shape
    need(shape[:-1] in ((), (1,)) and shape, f"the parameters must be one row, not {list(shape)}")


def _bias(it: Instruction) -> None:
    _one_row(it)
    need_type(it.inputs[0], ("f32", "f16", "bf16", "i32"))
    need_type(it.output, ["i32" if type_of(it.inputs[0]) == "i32" else "f32"])


def _row_of(*types: str) -> Rule:
    def rule(it: Instruction) -> None:
        _one_row(it)
        need_type(it.output, types)

    return rule


def _mx_scales(it: Instruction) -> None:
    same_shape(it)
    need_type(it.output, ["e8m0"])
    need_rank(it.output, 3)
    need_shape(it.output, (*it.output.shape[:2], 2))


def _fits_a_register(it: Instruction) -> None:
    same_shape(it)
    need(it.output.nbytes <= costs.REPEAT, f"a vector register holds {costs.REPEAT} bytes")


def depth_to_space_factor(it: Instruction) -> int:
    source, target = it.inputs[0], it.output
    need_rank(source, 4)
    need_rank(target, 4)
    batch, channels, height, width = source.shape
    factor = max(target.shape[2] // max(height, 1), 1)
    need(channels % factor**2 == 0, f"{channels} channels do not fill squares of side {factor}")
    need_shape(target, (batch, channels // factor**2, height * factor, width * factor))
    return factor


def _grows_by_a_factor(it: Instruction) -> None:
    depth_to_space_factor(it)


def _depth_to_space(it: Instruction, values: Array) -> Array:
    factor, (batch, _, height, width) = depth_to_space_factor(it), values.shape
    squares = values.reshape(batch, factor, factor, it.output.shape[1], height, width)
    return squares.transpose(0, 3, 4, 1, 5, 2).reshape(it.output.shape)


_ATOMIC = {"atomic": "none"}
_INSIDE_UB: dict[str, Any] = {"pipes": "V", "cost": costs.vector("copy")}

# fmt: off
_DOCUMENTED = (
    move("L1_COPY_IN", f"GM {_MATRIX} > L1 {_MATRIX}",
         "Loads a matrix into L1, and cuts it into fractals on the way."),
    move("L1_TO_L0A", "L1 nz|zn > L0A zz|nz", "Hands the cube its left operand."),
    move("L1_TO_L0B", "L1 nz|zn > L0B zn", "Hands the cube its right operand."),
    move("L1_TO_L0_AT", "L1 nz|zn > L0A zz|nz", "Hands the cube a left operand stored as [k, m].",
         rule=_transposed, arrange=_transpose),
    move("L1_TO_L0_BT", "L1 nz|zn > L0B zn", "Hands the cube a right operand stored as [n, k].",
         rule=_transposed, arrange=_transpose),
    move("L1_TO_BT", "L1 nd|nz > BT nd", "Fills the bias table. A 16-bit float widens to f32.",
         rule=_bias, widens=True),
    move("L1_TO_FIX_QUANT_PRE", "L1 nd|nz > FIX_QUANT_PRE nd",
         "Gives the fixpipe a scale for each column: a u64 with an f32 in its low half.",
         rule=_row_of("u64", "i64"), pipes="FIX"),
    move("L1_TO_L0A_SCALE", "L1 nd|scale_a > L0AMX nd|scale_a",
         "Hands the cube the left operand's MX scales, [m, ceil(k / 64), 2].", rule=_mx_scales),
    move("L1_TO_L0B_SCALE", "L1 nd|scale_b > L0BMX nd|scale_b",
         "Hands the cube the right operand's MX scales, [ceil(k / 64), n, 2].", rule=_mx_scales),
)
_INFERRED = (
    move("UB_COPY_IN", f"GM {_ANY} > UB {_ANY}", "Loads a tile with any strides into UB."),
    move("UB_COPY_OUT", f"UB {_ANY} > GM {_ANY}",
         "Stores a tile with any strides, or combines it with what GM holds.", attrs=_ATOMIC),
    move("RESHAPE_COPY_IN", "GM nd > UB nd", "Loads the elements in order, under a new shape.",
         rule=need_same_size, core="any"),
    move("RESHAPE_COPY_OUT", "UB nd > GM nd", "Stores the elements in order, under a new shape.",
         rule=need_same_size, core="any"),
    move("COPY_UB_TO_UB", f"UB {_ANY} > UB {_ANY}", "Copies a tile within UB.",
         rule=_verbatim, **_INSIDE_UB),
    move("VLD", "UB nd > VECTOR_REG nd", "Fills a vector register.",
         rule=_fits_a_register, core="any", **_INSIDE_UB),
    move("VST", "VECTOR_REG nd > UB nd", "Writes a vector register back.",
         rule=_fits_a_register, core="any", **_INSIDE_UB),
    move("UB_COPY_L1", "UB nz > L1 nz", "Sends fractals to the cluster's L1."),
    move("UB_COPY_L1_ND", "UB nd > L1 nd|nz", "Sends rows to the cluster's L1."),
    move("L1_COPY_UB", f"L1 {_MATRIX} > UB {_MATRIX}", "Sends a tile of L1 to a vector core.",
         core="aic", pipes="FIX"),
    move("L1_RESHAPE_COPY_IN", f"GM nd > L1 {_MATRIX}",
         "Loads the elements in order, as a matrix of a new shape.", rule=need_same_size),
    move("L1_COPY_IN_FRACTAL_Z", "GM nd|fractal_z|fractal_z_3d > L1 fractal_z|fractal_z_3d",
         "Loads filters, packed as the cube reads them."),
    move("L1_COPY_IN_DMA", f"GM {_ANY} > L1 {_ANY}", "Loads a tile that keeps its layout.",
         rule=_verbatim),
    move("L1_COPY_IN_A_SCALE", "GM nd|scale_a > L1 nd|scale_a",
         "Loads the left operand's MX scales.", rule=_mx_scales),
    move("L1_COPY_IN_B_SCALE", "GM nd|scale_b > L1 nd|scale_b",
         "Loads the right operand's MX scales.", rule=_mx_scales),
    move("L1_COPY_OUT", f"L1 {_MATRIX} > GM {_MATRIX}",
         "Stores a matrix of L1, as rows or as fractals.", pipes="FIX"),
    move("L1_COPY_OUT_DMA", f"L1 {_ANY} > GM {_ANY}", "Stores a tile that keeps its layout.",
         rule=_verbatim, pipes="MTE3"),
    move("L1_TO_L1", f"L1 {_ANY} > L1 {_ANY}", "Copies a tile within L1.", rule=_verbatim),
    move("L1_LOOP_ENHANCE", "L1 nc1hwc0 > L1 nc1hwc0",
         "Spreads channel (i * b + j) * C + c over row i and column j of squares of side b.",
         rule=_grows_by_a_factor, arrange=_depth_to_space, pipes="FIX"),
    move("L1_TO_FIX", "L1 nd|nz > FIX nd", "Gives the fixpipe a row of parameters.", rule=_one_row),
    move("L1_TO_FIX_RELU_PRE", "L1 nd|nz > FIX_RELU_PRE nd",
         "Gives the fixpipe a slope for the negative values of each column.",
         rule=_row_of("f32", "f16")),
    *(
        move(f"L1_TO_{part}", f"L1 nd|nz > {part} nd",
             f"Gives the fixpipe {what}. No opcode reads them.", rule=_one_row)
        for part, what in {
            "FIX_RELU_POST": "the slopes of its second activation",
            "FIX_QUANT_POST": "the scales of its second quantisation",
            "FIX_ELT_ANTIQ": "what dequantises its second operand",
            "FIX_MTE2_ANTIQ": "what dequantises weights during a load",
        }.items()
    ),
)
# fmt: on
enter(*_DOCUMENTED, *(replace(row, is_inferred=True) for row in _INFERRED))


def dispatching(
    name: str, meaning: str, side: Callable[[Instruction], str], forms: dict[str, str], **more: Any
) -> Opcode:
    """A row that behaves as one of `forms`, chosen by the memory that `side` gives."""

    def concrete(it: Instruction) -> Instruction:
        need(side(it) in forms, f"{name} has no form for {side(it) or 'these operands'}")
        opcode = OPCODES[forms[side(it)]]
        for key in it.attrs.keys() - opcode.attrs.keys():
            need(it.attrs[key] == it.opcode.attrs[key], f"a copy from {side(it)} takes no {key}")
        return replace(it, opcode=opcode, attrs={**opcode.attrs, **it.attrs})

    def forwarded(field: str) -> Callable[[Any, Instruction], Any]:
        def call(context: Any, it: Instruction) -> Any:
            form = concrete(it)
            return getattr(form.opcode, field)(context, form)

        return call

    return Opcode(
        name,
        "data-move",
        "any",
        lambda it: concrete(it).pipes[0],
        meaning=meaning,
        perform=forwarded("perform"),
        verify=forwarded("verify"),
        cost=forwarded("cost"),
        **more,
    )


enter(
    dispatching(
        "COPY_IN",
        "UB_COPY_IN or L1_COPY_IN, as its target is in UB or in L1.",
        lambda it: "".join(tile.memory for tile in it.outputs[:1]),
        {"UB": "UB_COPY_IN", "L1": "L1_COPY_IN"},
        inputs="GM",
        outputs="UB|L1",
    )
)
