"""Products of transposed operands, and whole convolutions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from nnkiln.targets.ascend.opcodes import fixpipe
from nnkiln.targets.ascend.opcodes.lowered.routes import along, bounded
from nnkiln.targets.ascend.opcodes.lowered.row import lowered
from nnkiln.targets.ascend.opcodes.products import (
    LARGEST_WINDOW,
    WINDOW,
    unfolded_depth,
    window_counts,
)
from nnkiln.targets.ascend.opcodes.requirements import (
    input_in,
    integers,
    is_same_place,
    need,
    need_layout,
    need_rank,
    need_row,
    need_shape,
)
from nnkiln.targets.ascend.opcodes.table import enter, instruction
from nnkiln.targets.ascend.program import Instruction
from nnkiln.targets.ascend.tiles import Tile


def _transposed_product(right_load: str, it: Instruction) -> list[Instruction]:
    sums, left, right = it.outputs
    return [
        instruction("L1_TO_L0_AT", left, it.inputs[0]),
        instruction(right_load, right, it.inputs[1]),
        instruction("A_MUL_B", sums, left, right, *it.inputs[2:]),
    ]


def _verify_convolution(it: Instruction, axes: int) -> None:
    (features, filters, *_), (result, sums, left, right) = it.inputs, it.outputs
    need_layout(features, "nc1hwc0" if axes == 2 else "ndc1hwc0")
    need_layout(filters, "fractal_z" if axes == 2 else "fractal_z_3d")
    need_shape(filters, (filters.shape[0], features.shape[1], *filters.shape[2:]))
    for key in ("strides", "dilations"):
        integers(it, key, axes, 1, LARGEST_WINDOW)
    integers(it, "padding", 2 * axes, 0, LARGEST_WINDOW)
    plane = window_counts(it, features.shape[2:], filters.shape[2:])
    need_shape(result, (features.shape[0], filters.shape[0], *plane))
    need_rank(sums, 2)
    need_rank(left, 2)
    need_shape(left, (sums.shape[0], left.shape[1]))
    need_shape(right, (left.shape[1], sums.shape[1]))
    need(sums.shape[0] >= plane[-1], f"the scratch tiles must hold a row of {plane[-1]} pixels")
    if bias := input_in(it, "BT"):
        need_row(bias, filters.shape[0])
    if addend := input_in(it, "GM"):
        need(is_same_place(addend, result), "the addend is added to in place: it is the output")


def _cuts(total: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(step, total - start)) for start in range(0, total, step))


def _planes(it: Instruction) -> Iterator[tuple[Tile, dict[int, Tile]]]:
    """Each plane of the result, with the plane of the features under each layer of the filters."""
    (features, filters, *_), result, attrs = it.inputs, it.output, it.attrs
    for number in range(result.shape[0]):
        image, target = along(features, 0, number, 1), along(result, 0, number, 1)
        if len(result.shape) == 4:
            yield target, {0: image}
            continue
        for layer in range(result.shape[2]):
            first = layer * attrs["strides"][0] - attrs["padding"][0]
            under = {tap: first + tap * attrs["dilations"][0] for tap in range(filters.shape[2])}
            inside = {tap: i for tap, i in under.items() if 0 <= i < features.shape[2]}
            need(inside, f"layer {layer} of the result lies over padding alone")
            yield along(target, 2, layer, 1), {t: along(image, 2, i, 1) for t, i in inside.items()}


def _block(
    it: Instruction, planes: dict[int, Tile], sums: Tile, start_m: int, start_n: int
) -> Iterator[Instruction]:
    """The sums of some pixels and filters, over all of the depth."""
    filters, (*_, left, right), (rows, columns) = it.inputs[1], it.outputs, sums.shape
    window = {key: it.attrs[key][-len(default) :] for key, default in WINDOW.items()}
    window |= {"filter": filters.shape[-2:], "start_m": start_m}
    bias = [along(tile, -1, start_n, columns) for tile in it.inputs if tile.memory == "BT"]
    name, earlier = "A_MUL_B", bias
    for tap, plane in planes.items():
        depth = unfolded_depth(plane, math.prod(filters.shape[-2:]))
        for start_k, count in _cuts(depth, left.shape[1]):
            a, b = left.part((0, 0), (rows, count)), right.part((0, 0), (count, columns))
            yield instruction("LOAD3D_CONV", a, plane, start_k=start_k, **window)
            yield instruction(
                "LOAD2D_CONV", b, filters, start_k=tap * depth + start_k, start_n=start_n
            )
            yield instruction(name, sums, a, b, *earlier)
            name, earlier = "A_MULACC_B", [sums]


def _convolution(it: Instruction, axes: int) -> Iterator[Instruction]:
    _verify_convolution(it, axes)
    (_, channels, *_, height, width), scratch = it.output.shape, it.outputs[1]
    stages = {key: it.attrs[key] for key in fixpipe.ATTRS}
    stages["atomic"] = "add" if input_in(it, "GM") else "none"
    for target, planes in _planes(it):
        for top, rows in _cuts(height, scratch.shape[0] // width):
            for start_n, columns in _cuts(channels, scratch.shape[1]):
                sums = scratch.part((0, 0), (rows * width, columns))
                yield from _block(it, planes, sums, top * width, start_n)
                part = along(along(target, -2, top, rows), 1, start_n, columns)
                yield instruction("L0C_COPY_OUT_CONV", part, sums, **stages)


def _depth_to_space(it: Instruction) -> list[Instruction]:
    target, side = it.output, it.attrs["block"]
    need_layout(target, "nd")
    need_rank(target, 4)
    batch, channels, height, width = target.shape
    need(side > 0 and height % side == width % side == 0, f"squares of side {side} do not tile it")
    need_shape(it.inputs[0], (target.size // (channels * side**2), channels * side**2))
    image, channel, row, column = (axis.outer for axis in target.axes)
    squares = target.viewed(
        (batch, height // side, width // side, side, side, channels),
        (image, row * side, column * side, row, column, channel),
    )
    stages = {key: it.attrs[key] for key in fixpipe.ATTRS}
    return [instruction("L0C_RESHAPE_COPY_OUT", squares, *it.inputs, **stages)]


_PRODUCT, _CONVOLUTION = "L0C L0A L0B <- L1 L1 BT?", "GM L0C L0A L0B <- L1 L1"
_WINDOW_3D = {"strides": (1,) * 3, "dilations": (1,) * 3, "padding": (0,) * 6}

# fmt: off
enter(
    lowered("AT_MUL_B", "matmul-conv", "aic", "M", _PRODUCT,
            "A_MUL_B of A given as [k, m]. Only a load can transpose, so the operands are in L1 "
            "and pass through the scratch tiles.",
            functools.partial(_transposed_product, "L1_TO_L0B"), is_inferred=True),
    lowered("AT_MUL_BT", "matmul-conv", "aic", "M", _PRODUCT, "AT_MUL_B with B given as [n, k].",
            functools.partial(_transposed_product, "L1_TO_L0_BT"), is_inferred=True),
    lowered("CONV2D", "matmul-conv", "aic", "M", f"{_CONVOLUTION} BT?",
            "Convolves features with filters and stores the result, in blocks that have the shapes "
            "of the scratch tiles: [m, n], [m, k] and [k, n].",
            lambda it: bounded(_convolution(it, 2)), attrs=WINDOW | fixpipe.ATTRS),
    lowered("CONV3D", "matmul-conv", "aic", "M", f"{_CONVOLUTION} BT?",
            "CONV2D with a further axis, which comes first in each list.",
            lambda it: bounded(_convolution(it, 3)), attrs=_WINDOW_3D | fixpipe.ATTRS),
    lowered("CONV_ADD", "matmul-conv", "aic", "M", f"{_CONVOLUTION} GM BT?",
            "CONV2D whose result is added atomically to the third input, which is the output.",
            lambda it: bounded(_convolution(it, 2)), attrs=WINDOW | fixpipe.ATTRS,
            is_inferred=True),
    lowered("CUBE_CONV_D2S", "matmul-conv", "aic", "FIX", f"GM <- L0C {fixpipe.PARAMETERS}",
            "L0C_COPY_OUT_CONV that spreads channels over squares, as L1_LOOP_ENHANCE does.",
            _depth_to_space, attrs={"block": 2} | fixpipe.ATTRS, is_inferred=True),
)
# fmt: on
