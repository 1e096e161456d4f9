"""Rules that rearrange an op's work, whatever its element type."""

from __future__ import annotations

import numpy as np

from nnkiln.core.idioms import sliced
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import FLOAT32, INT32, Array, TensorType, is_float, limits
from nnkiln.passes.constant_folding import empty_results
from nnkiln.passes.expansions import indexing, resizing
from nnkiln.passes.expansions.movement import padded, taken
from nnkiln.passes.ranges import lies_within
from nnkiln.passes.rewriting import Rules
from nnkiln.targets.stackvm.compiler.legalizer import Legalizer, Results, on

EMPTY, RULES = Rules(), Rules()

# Each update of a scatter is a pass over the whole tensor, and a dozen instructions.
_MOST_UPDATES = 256
_COMBINERS = {
    "reduce_sum": "add",
    "reduce_product": "mul",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
}
_PURE_OPS = [op for op in OPS if OPS[op].kind not in (Kind.CONTROL, Kind.EFFECT)]


EMPTY.on(*_PURE_OPS)(empty_results)


RULES.on("dynamic_slice")(indexing.dynamic_slice)
RULES.on("dynamic_update_slice")(indexing.dynamic_update_slice)
RULES.on("argsort")(indexing.only_the_greatest)


@on(RULES, "cumsum")
def running_sum_without_its_instruction(b: Legalizer, node: Node) -> Results:
    (x,) = node.inputs
    is_direct = b.abilities.has("cumsum") and x.dtype == FLOAT32
    return None if is_direct else indexing.running_sum(b, node)


@on(RULES, *_COMBINERS)
def reduction_by_halves(b: Legalizer, node: Node) -> Value | None:
    """For wide integers, and for products in the dialects that lack their instruction."""
    (x,), axis, combine = node.inputs, node.attrs["axis"], _COMBINERS[node.op]
    if is_float(x.dtype) and (combine != "mul" or b.abilities.has("reduce_prod")):
        return None
    while (length := x.shape[axis]) > 1:
        half = length // 2
        pairs = b.op(combine, sliced(b, x, axis, 0, half), sliced(b, x, axis, half, half))
        odd = sliced(b, x, axis, 2 * half, length % 2)
        x = b.op("concat", b.cast(pairs, x.dtype), odd, axis=axis)
    return x


@on(RULES, "concat")
def without_empty_parts(b: Legalizer, node: Node) -> Value | None:
    parts = [x for x in node.inputs if x.type.size]
    if len(parts) == 1:
        return parts[0]
    return b.op("concat", *parts, **node.attrs) if len(parts) < len(node.inputs) else None


@on(RULES, "pad")
def pad_by_concatenating(b: Legalizer, node: Node) -> Value | None:
    """The instruction takes its fill from the code."""
    x, fill = node.inputs
    if x.dtype == FLOAT32 and fill.data is not None and x.type.size and x.shape:
        return None
    fill = b.reshape(fill, (1,) * len(x.shape))
    for axis, margins in enumerate(node.attrs["padding"]):
        before, after = (b.op("tile", fill, multiples=resized(x.shape, axis, n)) for n in margins)
        x = b.op("concat", before, x, after, axis=axis)
    return x


@on(RULES, "reverse")
def reverse_by_gathering(b: Legalizer, node: Node) -> Value:
    (x,), axis = node.inputs, node.attrs["axis"]
    return taken(b, x, axis, np.arange(x.shape[axis])[::-1])


@on(RULES, "conv2d", "depthwise_conv2d")
def negative_pads_as_a_crop(b: Legalizer, node: Node) -> Value | None:
    (x, *others), pad = node.inputs, node.attrs["pad"]
    if min(pad) >= 0:
        return None
    for axis, (before, after) in enumerate((pad[:2], pad[2:]), 1):
        length = x.shape[axis] + before + after
        x = padded(b, x, node.attrs["input_zp"], {axis: (max(before, 0), max(after, 0))})
        x = sliced(b, x, axis, max(-before, 0), length)
    return b.op(node.op, x, *others, **{**node.attrs, "pad": (0, 0, 0, 0)})


@on(RULES, "depthwise_conv2d")
def channels_as_groups(b: Legalizer, node: Node) -> Value | None:
    """Integers become floats first, while the range of their sums is still known."""
    x, weights, bias = node.inputs
    if not is_float(x.dtype):
        return None
    height, width, channels, multiplier = weights.shape
    weights = b.reshape(weights, (height, width, channels * multiplier, 1))
    return b.op("conv2d", x, b.transpose(weights, (2, 0, 1, 3)), bias, **node.attrs)


@on(RULES, "conv2d")
def bias_for_each_channel(b: Legalizer, node: Node) -> Value | None:
    x, weights, bias = node.inputs
    if bias.shape == weights.shape[:1]:
        return None
    repeated = b.op("tile", b.reshape(bias, (1,)), multiples=weights.shape[:1])
    return b.op("conv2d", x, weights, repeated, **node.attrs)


@on(RULES, "matmul")
def product_before_its_instruction(b: Legalizer, node: Node) -> Value | None:
    """Each row is an image of one pixel, and each matrix of the batch is a group."""
    x, y = node.inputs
    if x.dtype != FLOAT32 or node.output.dtype != FLOAT32:
        return None
    (batch, rows, depth), columns = x.shape, y.shape[2]
    if b.abilities.has("matmul") and (batch == 1 or b.abilities.since("1.6")):
        return None
    pixels = b.reshape(b.transpose(x, (1, 0, 2)), (rows, 1, 1, batch * depth))
    weights = b.reshape(b.transpose(y, (0, 2, 1)), (batch * columns, 1, 1, depth))
    sums = b.op("conv2d", pixels, weights, constant([0], FLOAT32))
    return b.transpose(b.reshape(sums, (rows, batch, columns)), (1, 0, 2))


@on(RULES, "check")
def check_of_one_element(b: Legalizer, node: Node) -> tuple[Value, ...] | None:
    (condition,) = node.inputs
    if condition.type.size == 1:
        return None
    holds = b.op("reduce_all", b.reshape(condition, (condition.type.size,)), axis=0)
    return b.results("check", holds, **node.attrs)


def _checked(b: Legalizer, indices: Value, rows: int) -> Value:
    """As int32. The real runtime checks no index, so the code does, unless their range is known."""
    if not lies_within(b.range(indices), (0, rows - 1)):
        inside = b.op("clamp", indices, low=0, high=min(max(rows - 1, 0), limits(indices.dtype)[1]))
        holds = b.op("logical_and", b.op("equal", indices, inside), rows > 0)
        b.results("check", holds, message=f"an index is outside an axis of size {rows}")
        indices = inside
    return b.cast(indices, INT32)


@on(RULES, "gather")
def gather_along_one_axis(b: Legalizer, node: Node) -> Value | None:
    """The instruction has one list of indices for the whole batch."""
    (values, indices), (batch, count, width) = node.inputs, node.output.shape
    if not (rows := values.shape[1]):
        return None
    if (
        (tile := b.producer(indices))
        and tile.op == "tile"
        and tile.attrs["multiples"] == (batch, 1)
    ):
        indices = tile.inputs[0]
    elif indices.data is not None and (indices.data == indices.data[0]).all():
        indices = constant(indices.data[:1])
    indices = _checked(b, indices, rows)
    if indices.shape[0] > 1:
        indices = b.op("add", indices, constant(np.arange(batch)[:, np.newaxis] * rows, INT32))
        values, count = b.reshape(values, (1, batch * rows, width)), batch * count
    result = TensorType(values.dtype, (values.shape[0], count, width))
    taken_rows = b.machine_op("take", result, values, b.reshape(indices, (count,)))
    return b.reshape(taken_rows, node.output.shape)


@on(RULES, "table")
def table_by_gathering(b: Legalizer, node: Node) -> Value | None:
    x, table = node.inputs
    if x.dtype.itemsize != 1:
        return None
    indices = b.reshape(b.op("sub", b.cast(x, INT32), limits(x.dtype)[0]), (1, x.type.size))
    return b.reshape(b.op("gather", b.reshape(table, (1, 256, 1)), indices), x.shape)


@on(RULES, "scatter")
def scatter_by_selecting(b: Legalizer, node: Node) -> Value | None:
    (values, indices, updates), combine = node.inputs, node.attrs["combine"]
    (batch, count), rows = indices.shape, values.shape[1]
    if count > _MOST_UPDATES:
        return None
    indices = b.reshape(_checked(b, indices, rows), (batch, count, 1))
    positions = constant(np.arange(rows)[:, np.newaxis], INT32)
    for at in range(count):
        index, update = (sliced(b, each, 1, at, 1) for each in (indices, updates))
        if combine != "replace":
            update = b.cast(b.op(combine, values, update), values.dtype)
        values = b.op("select", b.op("equal", index, positions), update, values)
    return values


@on(RULES, "resize")
def resize(b: Legalizer, node: Node) -> Results:
    """By the instruction, if some choice of its flags reads the very same places."""
    (x,), mode = node.inputs, node.attrs["mode"]
    if x.dtype == FLOAT32 and b.abilities.has("resize_image"):
        for corners, centres in ((False, False), (False, True), (True, False)):
            if all(_same_places(node, axis, corners, centres) for axis in (1, 2)):
                flags = {"align_corners": corners, "half_pixel_centers": centres}
                return b.machine_op(
                    "resize_image", node.output.type, x, image_resize_mode=mode, **flags
                )
    return resizing.one_axis_at_a_time(b, node)


def _same_places(node: Node, axis: int, corners: bool, centres: bool) -> bool:
    cells, count = node.inputs[0].shape[axis], node.output.shape[axis]
    unit, step = node.attrs["scale"][2 * axis - 2 : 2 * axis]
    wanted: Array = np.arange(count) * step + node.attrs["offset"][axis - 1]
    spans = (cells - 1, count - 1) if corners and count > 1 else (cells, count)
    if node.attrs["mode"] == "bilinear":
        places = (np.arange(count) + centres / 2) * spans[0] / spans[1] - centres / 2
        return np.allclose(places, wanted / unit, rtol=0, atol=1e-9)
    # The runtime's own arithmetic is in float32, which decides the ties.
    centred = (np.arange(count) + centres / 2).astype(FLOAT32)
    places = centred * (np.float32(spans[0]) / np.float32(spans[1]))
    picks = np.floor(places.astype(np.float64) + corners / 2), (wanted + unit // 2) // unit
    return np.array_equal(*(each.clip(0, cells - 1) for each in picks))
