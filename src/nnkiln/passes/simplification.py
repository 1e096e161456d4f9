"""Removes and merges nodes. Rules are exact. Each shortens a path or moves a reshape down."""

from __future__ import annotations

import math

from nnkiln.core.builder import Builder
from nnkiln.core.type_rules import result_types
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import is_integer, limits
from nnkiln.passes.rewriting import Rules, rewrite

_RULES = Rules()
_PRODUCTS = ("conv2d", "depthwise_conv2d", "matmul")
_FINISHES = {"rescale": _PRODUCTS, "clamp": (*_PRODUCTS, "rescale")}


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _RULES)


def _fed_by(b: Builder, node: Node, op: str) -> Node | None:
    producer = b.producer(node.inputs[0])
    return producer if producer and producer.op == op else None


@_RULES.on("cast", "concat", "pad", "reshape", "slice", "tile")
def unchanged(_: Builder, node: Node) -> Value | None:
    """Each of these does nothing unless it changes the type."""
    return node.inputs[0] if node.inputs[0].type == node.output.type else None


@_RULES.on("reshape")
def merge_reshapes(b: Builder, node: Node) -> Value | None:
    inner = _fed_by(b, node, "reshape")
    return b.reshape(inner.inputs[0], node.output.shape) if inner else None


@_RULES.on("transpose")
def merge_transposes(b: Builder, node: Node) -> Value | None:
    if inner := _fed_by(b, node, "transpose"):
        return b.transpose(inner.inputs[0], [inner.attrs["perms"][i] for i in node.attrs["perms"]])
    return None


@_RULES.on("transpose")
def merge_transposes_across_reshape(b: Builder, node: Node) -> Value | None:
    """A reshape that only adds or drops axes of size 1 leaves the others as they are."""
    reshape = _fed_by(b, node, "reshape")
    inner = _fed_by(b, reshape, "transpose") if reshape else None
    if not inner:
        return None
    x, middle = inner.inputs[0], node.inputs[0].shape
    sources = [axis for axis in inner.attrs["perms"] if x.shape[axis] != 1]
    long_axes = [axis for axis, size in enumerate(middle) if size != 1]
    if [x.shape[axis] for axis in sources] != [middle[axis] for axis in long_axes]:
        return None
    order = [sources[long_axes.index(axis)] for axis in node.attrs["perms"] if middle[axis] != 1]
    units = [axis for axis, size in enumerate(x.shape) if size == 1]
    return b.reshape(b.transpose(x, (*units, *order)), node.output.shape)


@_RULES.on("transpose")
def transpose_of_unit_axes(b: Builder, node: Node) -> Value | None:
    """Moving only axes of size 1 leaves the elements in order."""
    (x,) = node.inputs
    moved = [axis for axis in node.attrs["perms"] if x.shape[axis] != 1]
    return b.reshape(x, node.output.shape) if moved == sorted(moved) else None


@_RULES.on("slice")
def merge_slices(b: Builder, node: Node) -> Value | None:
    if inner := _fed_by(b, node, "slice"):
        start = tuple(map(sum, zip(inner.attrs["start"], node.attrs["start"], strict=True)))
        return b.op("slice", inner.inputs[0], start=start, size=node.attrs["size"])
    return None


@_RULES.on("clamp")
def clamp_that_never_bites(_: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    if node.attrs["nan_mode"] == "ignore" and not is_integer(x.dtype):
        return None
    least, most = limits(x.dtype) if is_integer(x.dtype) else (-math.inf, math.inf)
    return x if node.attrs["low"] <= least and most <= node.attrs["high"] else None


@_RULES.on("clamp")
def merge_clamps(b: Builder, node: Node) -> Value | None:
    """Clamping twice is clamping to the first bounds, themselves clamped."""
    inner = _fed_by(b, node, "clamp")
    if not inner or inner.attrs["nan_mode"] != node.attrs["nan_mode"]:
        return None
    low, high = (
        min(max(inner.attrs[end], node.attrs["low"]), node.attrs["high"]) for end in ("low", "high")
    )
    return b.op("clamp", inner.inputs[0], low=low, high=high, nan_mode=node.attrs["nan_mode"])


@_RULES.on("conv2d", "depthwise_conv2d")
def absorb_pad(b: Builder, node: Node) -> Value | None:
    """Padding rows and columns with the zero point is what a convolution does anyway."""
    pad = _fed_by(b, node, "pad")
    if not pad or (fill := pad.inputs[1].data) is None or fill.item() != node.attrs["input_zp"]:
        return None
    images, rows, columns, channels = pad.attrs["padding"]
    if any((*images, *channels)) or not pad.inputs[0].type.size:
        return None
    sizes = tuple(map(sum, zip(node.attrs["pad"], (*rows, *columns), strict=True)))
    return b.op(node.op, pad.inputs[0], *node.inputs[1:], **{**node.attrs, "pad": sizes})


@_RULES.on("conv2d", "conv3d", "depthwise_conv2d", "avg_pool2d", "max_pool2d")
def absorb_crop(b: Builder, node: Node) -> Value | None:
    """TOSA's windows must end at the edge, so files cut off rows that no window reaches anyway."""
    crop = _fed_by(b, node, "slice")
    if not crop or any(crop.attrs["start"]):
        return None
    whole, *_ = operands = (crop.inputs[0], *node.inputs[1:])
    pads_after = (0, *node.attrs["pad"][1::2], 0)
    sides = zip(whole.shape, crop.output.shape, pads_after, strict=True)
    if whole.shape[-1] != crop.output.shape[-1] or any(n != kept and pad for n, kept, pad in sides):
        return None
    same_windows = result_types(node.op, [x.type for x in operands], node.attrs) == (
        node.output.type,
    )
    return b.op(node.op, *operands, **node.attrs) if same_windows else None


@_RULES.on(*_FINISHES)
def finish_before_reshaping(b: Builder, node: Node) -> Value | None:
    """A reshape in between would keep a product's kernel from finishing its own sums."""
    reshape = _fed_by(b, node, "reshape")
    source = b.producer(reshape.inputs[0]) if reshape else None
    if not source or source.op not in _FINISHES[node.op]:
        return None
    x, scales, shape = source.output, node.inputs[1:], node.inputs[0].shape
    allowed = ((), shape[-1:]) if x.shape[-1:] == shape[-1:] else ((),)
    if any(scale.shape not in allowed for scale in scales):
        return None
    return b.reshape(b.op(node.op, x, *scales, **node.attrs), shape)
