"""The cube's products, and the loads that turn a convolution into one."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.ir.sizes import ceil_div, rounded_up
from nnkiln.ir.types import Array, Shape
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes.copies import move
from nnkiln.targets.ascend.opcodes.requirements import (
    input_in,
    integers,
    is_same_place,
    need,
    need_layout,
    need_row,
    need_shape,
    need_type,
    type_of,
)
from nnkiln.targets.ascend.opcodes.table import Opcode, enter
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, Tile, per_block

_MX_GROUP = 32
_MX_FAMILIES = (("e4m3", "e5m2"), ("e2m1",))  # the two operands may differ within one
LARGEST_WINDOW = 2**16 - 1
_SHORT_NAMES = {dtype.name: name for dtype, name in DTYPE_NAMES.items()}


def _product(name: str, meaning: str, accumulates: bool, transposes: bool) -> Opcode:
    def verify(chip: Chip, it: Instruction) -> None:
        left, right = it.inputs[:2]
        need_layout(left, chip.l0a_layout)
        need_layout(right, "zn|nz" if transposes else "zn")
        need_layout(it.output, "acc")
        _verify_types(chip, it)
        (rows, depth), columns = left.shape, right.shape[0 if transposes else 1]
        need_shape(right, (columns, depth) if transposes else (depth, columns))
        need_shape(it.output, (rows, columns))
        if accumulates:
            is_in_place = is_same_place(it.inputs[2], it.output)
            need(is_in_place, "the sums are added to in place: the third input is the output")
        if bias := input_in(it, "BT"):
            need_type(bias, [type_of(it.output)])
            need_row(bias, columns)
        _verify_scales(it, rows, depth, columns)

    def compute(it: Instruction, *values: Array) -> Array:
        # Sums of a tile's products are exact in float64 for integers, and nearly so for floats.
        given = {
            tile.memory: each.astype(np.float64)
            for tile, each in zip(it.inputs, values, strict=True)
        }
        left, right = given["L0A"], given["L0B"].T if transposes else given["L0B"]
        if "L0AMX" in given:
            left = left * _spread(given["L0AMX"], left.shape[1])
            right = right * _spread(given["L0BMX"].swapaxes(0, 1), left.shape[1]).T
        sums: Array = left @ right + given.get("BT", 0) + given.get("L0C", 0)
        return sums.astype(np.int64) if type_of(it.output) == "i32" else sums

    inputs = f"L0A L0B {'L0C ' * accumulates}{'' if transposes else 'L0AMX? L0BMX? '}BT?"
    return Opcode(
        name,
        "matmul-conv",
        "aic",
        "M",
        inputs,
        "L0C",
        meaning,
        is_inferred=transposes,
        compute=compute,
        verify=verify,
        cost=costs.cube(),
    )


def _verify_types(chip: Chip, it: Instruction) -> None:
    left, right = it.inputs[:2]
    need_type(left, [_SHORT_NAMES[name] for name in chip.cube_types])
    need_type(right, next((f for f in _MX_FAMILIES if type_of(left) in f), [type_of(left)]))
    need_type(it.output, [_SHORT_NAMES[chip.cube_types[left.dtype.name]]])


def _verify_scales(it: Instruction, rows: int, depth: int, columns: int) -> None:
    left, right = input_in(it, "L0AMX"), input_in(it, "L0BMX")
    need(bool(left) == bool(right), "both operands need MX scales, or neither")
    if left and right:
        need_type(it.inputs[0], [name for family in _MX_FAMILIES for name in family])
        pairs = ceil_div(depth, 2 * _MX_GROUP)
        for tile, shape in ((left, (rows, pairs, 2)), (right, (pairs, columns, 2))):
            need_type(tile, ["e8m0"])
            need_shape(tile, shape)


def _spread(scales: Array, depth: int) -> Array:
    """From [rows, pairs, 2] to a scale for each of [rows, depth]."""
    rows, pairs, _ = scales.shape
    return np.repeat(scales.reshape(rows, 2 * pairs), _MX_GROUP, axis=1)[:, :depth]


def _in_blocks(values: Array) -> Array:
    """From [N, C, (D,) H, W] to [N, (D *) C1, H, W, C0], with zeros for the missing channels."""
    count, channels, *depth, height, width = values.shape
    c0, layers = per_block(values.dtype), math.prod(depth)
    blocks = ceil_div(channels, c0)
    padded = np.zeros((count, blocks * c0, *values.shape[2:]), values.dtype)
    padded[:, :channels] = values
    cut = padded.reshape(count, blocks, c0, layers, height, width).transpose(0, 3, 1, 4, 5, 2)
    return cut.reshape(count, layers * blocks, height, width, c0)


def unfolded_depth(tile: Tile, taps: int) -> int:
    """K: the columns of an unfolded feature map, and the rows of the filters as a matrix."""
    return rounded_up(tile.shape[1], per_block(tile.dtype)) * math.prod(tile.shape[2:-2]) * taps


def window_counts(it: Instruction, sizes: Shape, filter_: Shape) -> list[int]:
    padding = it.attrs["padding"]
    padded = [size + sum(padding[2 * i : 2 * i + 2]) for i, size in enumerate(sizes)]
    steps = zip(padded, filter_, it.attrs["strides"], it.attrs["dilations"], strict=True)
    return [max((size - (taps - 1) * gap - 1) // step + 1, 0) for size, taps, step, gap in steps]


def _need_range(it: Instruction, key: str, count: int, total: int) -> None:
    start = it.attrs[key]
    message = f"{key}={start} and a size of {count} reach outside the {total} that there are"
    need(0 <= start <= total - count, message)


def _verify_windows(it: Instruction) -> None:
    features, value = it.inputs[0], it.attrs["pad_value"]
    need(features.shape[0] == 1 and features.size, "the feature map must be one image")
    for key in ("filter", "strides", "dilations"):
        integers(it, key, 2, 1, LARGEST_WINDOW)
    integers(it, "padding", 4, 0, LARGEST_WINDOW)
    need_type(features, ("f16", "bf16", "f32", "i8", "u8", "e4m3", "e5m2"))
    if features.dtype.kind in "iu":
        limits = np.iinfo(features.dtype)
        fits = limits.min <= value <= limits.max and value == int(value)
        need(fits, f"pad_value must be an {type_of(features)}, not {value}")
    rows, columns = it.output.shape
    _need_range(
        it, "start_m", rows, math.prod(window_counts(it, features.shape[-2:], it.attrs["filter"]))
    )
    _need_range(it, "start_k", columns, unfolded_depth(features, math.prod(it.attrs["filter"])))
    need(it.attrs["start_k"] % per_block(features.dtype) == 0, "start_k must begin a 32-byte block")


def _unfold(it: Instruction, values: Array) -> Array:
    attrs, (rows, columns) = it.attrs, it.output.shape
    planes = _in_blocks(values)[0]
    blocks, height, width, c0 = planes.shape
    _, across = window_counts(it, (height, width), attrs["filter"])
    windows = np.divmod(attrs["start_m"] + np.arange(rows)[:, None], across)
    block, *taps = np.unravel_index(
        attrs["start_k"] // c0 + np.arange(ceil_div(columns, c0)), (blocks, *attrs["filter"])
    )
    y, x = (
        window * stride + tap * gap - before
        for window, tap, stride, gap, before in zip(
            windows, taps, attrs["strides"], attrs["dilations"], attrs["padding"][::2], strict=True
        )
    )
    unfolded: Array = planes[block, y.clip(0, height - 1), x.clip(0, width - 1)]
    unfolded[(y < 0) | (y >= height) | (x < 0) | (x >= width)] = attrs["pad_value"]
    return unfolded.reshape(rows, block.size * c0)[:, :columns]


def _verify_filters(it: Instruction) -> None:
    filters, (rows, columns) = it.inputs[0], it.output.shape
    _need_range(it, "start_k", rows, unfolded_depth(filters, math.prod(filters.shape[-2:])))
    _need_range(it, "start_n", columns, filters.shape[0])
    need(it.attrs["start_k"] % per_block(filters.dtype) == 0, "start_k must begin a 32-byte block")


def _filter_matrix(it: Instruction, values: Array) -> Array:
    (rows, columns), k, n = it.output.shape, it.attrs["start_k"], it.attrs["start_n"]
    blocks = _in_blocks(values[n : n + columns])
    return blocks.reshape(columns, math.prod(blocks.shape[1:]))[:, k : k + rows].T


# Padding is top, bottom, left and right. The other lists are for the height and the width.
WINDOW = {"strides": (1, 1), "dilations": (1, 1), "padding": (0, 0, 0, 0)}
_FEATURES, _FILTERS = "nc1hwc0|ndc1hwc0", "fractal_z|fractal_z_3d"

# fmt: off
enter(
    _product("A_MUL_B", "Starts the sums: A @ B, plus a row of the bias table. MX scales first "
             "multiply each 32 elements along k.", accumulates=False, transposes=False),
    _product("A_MULACC_B", "Adds what A_MUL_B gives to the sums.",
             accumulates=True, transposes=False),
    _product("A_MUL_BT", "A_MUL_B with B given as [n, k].", accumulates=False, transposes=True),
    _product("A_MULACC_BT", "A_MULACC_B with B given as [n, k].",
             accumulates=True, transposes=True),
    move("L1_COPY_IN_CONV", f"GM nd|{_FEATURES}|{_FILTERS} > L1 {_FEATURES}|{_FILTERS}",
         "Loads a box of a feature map or of filters, with its channels in blocks of 32 bytes.",
         family="matmul-conv", is_inferred=True),
    move("LOAD3D_CONV", f"L1 {_FEATURES} > L0A zz|nz",
         "Takes a box of the matrix with a row for each window of a feature map, and columns in "
         "the order (layer,) channel block, filter row, filter column, channel.",
         rule=_verify_windows, arrange=_unfold, family="matmul-conv", is_inferred=True,
         attrs={"filter": REQUIRED, **WINDOW, "pad_value": 0.0, "start_m": 0, "start_k": 0}),
    move("LOAD2D_CONV", f"L1 {_FILTERS} > L0B zn",
         "Takes a box of the matrix with a column for each filter, and rows in the order of the "
         "columns of LOAD3D_CONV.",
         rule=_verify_filters, arrange=_filter_matrix, family="matmul-conv", is_inferred=True,
         attrs={"start_k": 0, "start_n": 0}),
)
# fmt: on
