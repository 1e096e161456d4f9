"""The tensor instructions of each legal op. An op keeps the order of its operand where it can."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import permuted
from nnkiln.ir.types import FLOAT32, Shape
from nnkiln.passes.expansions.ranks import aligned
from nnkiln.targets.stackvm.compiler.abilities import BlockedError
from nnkiln.targets.stackvm.compiler.layouts import Tensor
from nnkiln.targets.stackvm.compiler.steps import (
    Address,
    Padding,
    Writer,
    datatype,
    destination,
    source,
)
from nnkiln.targets.strides import row_major_strides

NCHW = (0, 3, 1, 2)
NO_CLAMP = {"fused_clamp_low": -math.inf, "fused_clamp_high": math.inf}

_UNARY = {op: op for op in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "rsqrt", "sin")}
_UNARY |= {"sqrt": "sqrt", "tanh": "tanh", "negate": "neg"}
_BINARY = {op: op for op in ("add", "sub", "mul", "pow")}
_BINARY |= {"divide": "div", "maximum": "max", "minimum": "min"}
_REDUCTIONS = {
    "reduce_sum": ("sum", 0.0),
    "reduce_max": ("max", -math.inf),
    "reduce_min": ("min", math.inf),
}
_POOLS = {"avg_pool2d": ("mean", 0.0), "max_pool2d": ("max", -math.inf)}


def aligned_operands(w: Writer, node: Node) -> tuple[list[Tensor], Tensor]:
    """Of an elementwise op, all in the order of the largest one that is not a constant."""
    rank = len(node.output.shape)
    largest = max(node.inputs, key=lambda x: (x.data is None, x.type.size))
    order = w.reshaped(w.any_order(largest), aligned(largest.shape, rank)).order
    operands = [w.operand(x, order, aligned(x.shape, rank)) for x in node.inputs]
    return operands, w.result(node.output, order)


def _elementwise(w: Writer, node: Node, function: str, **fields: Any) -> None:
    operands, y = aligned_operands(w, node)
    for index, x in enumerate(operands, 1):
        fields |= source(x, str(index) if len(operands) > 1 else "")
    w.tensor(function, *operands, y, datatype="f32", **destination(y), **fields)


def _unary(w: Writer, node: Node) -> None:
    _elementwise(w, node, "unary", unary_op=_UNARY[node.op])


def _binary(w: Writer, node: Node) -> None:
    _elementwise(w, node, "binary", binary_op=_BINARY[node.op], **NO_CLAMP)


def _clamp(w: Writer, node: Node) -> None:
    """There is no such instruction, but multiplying by one changes nothing."""
    (x,), y = aligned_operands(w, node)
    one = w.constant(np.ones(1, FLOAT32), (0,))
    fields = {**source(x, "1"), **source(one, "2"), **destination(y), **clamp_fields(node)}
    w.tensor("binary", x, one, y, datatype="f32", binary_op="mul", **fields)


def clamp_fields(clamp: Node) -> dict[str, float]:
    return {"fused_clamp_low": clamp.attrs["low"], "fused_clamp_high": clamp.attrs["high"]}


def _convert(w: Writer, node: Node) -> None:
    types = [datatype(x.dtype) for x in (*node.inputs, node.output)]
    if "f64" in types:
        raise BlockedError("the machine cannot compute with float64")
    _elementwise(w, node, "convert", in_datatype=types[0], dst_datatype=types[1])


def _window(node: Node) -> tuple[tuple[Padding, Padding], dict[str, Any]]:
    pad, fields = node.attrs["pad"], dict[str, Any](NO_CLAMP, datatype="f32")
    for name in ("stride", "dilation"):
        fields[f"{name}_h"], fields[f"{name}_w"] = node.attrs.get(name, (1, 1))
    return (Padding(*pad[:2]), Padding(*pad[2:])), fields


def _conv2d(w: Writer, node: Node) -> None:
    image, filters, offsets = node.inputs
    paddings, fields = _window(node)
    is_pointwise = filters.shape[1:3] == (1, 1) and node.attrs["stride"] == (1, 1)
    if is_pointwise and not any(node.attrs["pad"]) and not w.any_order(image).lies_in(NCHW):
        # Each pixel is an image of its own, for which NHWC and NCHW are the same.
        pixels = math.prod(image.shape[:3])
        x = w.operand(image, NCHW, (pixels, 1, 1, image.shape[3]))
        y = replace(w.result(node.output), shape=(pixels, 1, 1, filters.shape[0]), order=NCHW)
    else:
        x, y = w.operand(image, NCHW), w.result(node.output, NCHW)
    weights, bias = w.operand(filters, NCHW), w.operand(offsets)
    fields |= {"rshape_kernel": weights.stored_shape, "rstride_kernel": weights.strides}
    fields |= {"rstride_bias": (1,), "groups": image.shape[3] // filters.shape[3]}
    w.tensor("conv2d", x, weights, bias, y, *paddings, **source(x), **destination(y), **fields)


def _pool(w: Writer, node: Node) -> None:
    x, y = w.operand(node.inputs[0], NCHW), w.result(node.output, NCHW)
    (paddings, fields), (word, start) = _window(node), _POOLS[node.op]
    fields["filter_h"], fields["filter_w"] = node.attrs["kernel"]
    fields |= {**source(x), **destination(y), "reduce_op": word}
    w.tensor("reduce_window2d", x, start, y, *paddings, **fields)


def _matmul(w: Writer, node: Node) -> None:
    """Before 1.6 the instruction has no batch axis."""
    tensors = [*map(w.operand, node.inputs), w.result(node.output)]
    a, b, y = (w.reshaped(x, x.shape[1:]) if x.shape[0] == 1 else x for x in tensors)
    bias = w.constant(np.zeros(y.shape[-1], FLOAT32), (0,))
    fields = {**source(a, "1"), **source(b, "2"), **destination(y), **NO_CLAMP}
    w.tensor("matmul", a, b, bias, y, **fields)


def _resize_image(w: Writer, node: Node) -> None:
    x, y = w.operand(node.inputs[0], NCHW), w.result(node.output, NCHW)
    fields = {**source(x), **destination(y), **node.attrs}
    w.tensor("resize_image", *y.shape[1:3], x, y, datatype="f32", **fields)


def _along_an_axis(w: Writer, node: Node) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The fields serve every function of this kind."""
    x, axis = w.any_order(node.inputs[0]), node.attrs["axis"]
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    y = w.new(node.output.dtype, x.shape if node.op == "cumsum" else kept, x.order)
    w.tensors[node.output] = w.reshaped(y, node.output.shape)
    at = x.order.index(axis)
    fields = {"axis": at, "rshape_axis": (at,), "rshape_axes": (at,), "keep_dims": True}
    return x, y, {**source(x), **destination(y), **fields, "datatype": "f32"}


def _reduce(w: Writer, node: Node) -> None:
    (x, y, fields), (word, start) = _along_an_axis(w, node), _REDUCTIONS[node.op]
    w.tensor("reduce", x, y, start, reduce_op=word, **fields)


def _reduce_product(w: Writer, node: Node) -> None:
    x, y, fields = _along_an_axis(w, node)
    w.tensor("reduce_prod", x, y, **fields)


def _argmax(w: Writer, node: Node) -> None:
    x, y, fields = _along_an_axis(w, node)
    types = {"datatype_src": "f32", "datatype_dest": "i32"}
    w.tensor("reduce_arg", x, y, reduce_arg_op="max", select_last_idx=False, **types, **fields)


def _cumsum(w: Writer, node: Node) -> None:
    x, y, fields = _along_an_axis(w, node)
    w.tensor("cumsum", x, y, exclusive=False, reverse=False, **fields)


def _pad(w: Writer, node: Node) -> None:
    x, fill = w.any_order(node.inputs[0]), node.inputs[1].data
    assert fill is not None
    y = w.result(node.output, x.order)
    paddings = tuple(Padding(*node.attrs["padding"][axis]) for axis in x.order)
    fields = {**source(x), **destination(y), "rpaddings": paddings, "pad_mode": "constant"}
    w.tensor("pad", x, y, float(fill.item()), datatype="f32", **fields)


def _reshape(w: Writer, node: Node) -> None:
    w.tensors[node.output] = w.reshaped(w.any_order(node.inputs[0]), node.output.shape)


def _transpose(w: Writer, node: Node) -> None:
    w.tensors[node.output] = w.any_order(node.inputs[0]).transposed(node.attrs["perms"])


def _bitcast(w: Writer, node: Node) -> None:
    w.tensors[node.output] = replace(w.any_order(node.inputs[0]), dtype=node.output.dtype)


def _slice(w: Writer, node: Node) -> None:
    x = w.any_order(node.inputs[0])
    y = w.result(node.output, x.order)
    begins = permuted(node.attrs["start"], x.order) or (0,)
    ends = tuple(first + size for first, size in zip(begins, y.stored_shape, strict=True))
    fields = {"rbegins": begins, "rends": ends, "rstrides": (1,) * len(ends)}
    w.tensor("slice", x, y, datatype=datatype(x.dtype), **source(x), **destination(y), **fields)


def _concat(w: Writer, node: Node) -> None:
    order = w.any_order(max(node.inputs, key=lambda x: (x.data is None, x.type.size))).order
    y = w.result(node.output, order)
    rows = math.prod(y.stored_shape[: order.index(node.attrs["axis"])])
    column = 0
    for part in node.inputs:
        width, to = part.type.size // rows, Address(y.buffer, column * y.dtype.itemsize)
        w.copy(w.operand(part, order), to, (rows, width), (node.output.type.size // rows, 1))
        column += width


def _tile(w: Writer, node: Node) -> None:
    x = w.any_order(node.inputs[0])
    y = w.result(node.output, x.order)
    pairs = zip(permuted(node.attrs["multiples"], x.order) or (1,), x.stored_shape, strict=True)
    # Each axis becomes two, of which the outer one is broadcast.
    sides = [side for count, size in pairs for side in ((1, count), (size, size)) if side[1] != 1]
    small, large = (tuple(each) for each in zip(*sides or [(1, 1)], strict=True))
    broadcast(w, x, small, y, large)


def broadcast(w: Writer, x: Tensor, small: Shape, y: Tensor, large: Shape) -> None:
    fields = {"rshape_src": small, "rstride_src": row_major_strides(small)}
    fields |= {"rshape_dest": large, "rstride_dest": row_major_strides(large)}
    w.tensor("broadcast", x, y, datatype=datatype(x.dtype), **fields)


def _take(w: Writer, node: Node) -> None:
    x, indices = w.any_order(node.inputs[0]), w.operand(node.inputs[1])
    y = w.result(node.output, x.order)
    fields = {"rshape_indices": indices.shape, "axis": x.order.index(1)}
    fields |= {**source(x), **destination(y)}
    w.tensor("gather", x, y, indices, datatype=datatype(x.dtype), **fields)


Selector = Callable[[Writer, Node], None]

# These take float32 operands only.
COMPUTING: dict[str, Selector] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(_POOLS, _pool),
    **dict.fromkeys(("sigmoid", "ternary"), lambda w, node: _elementwise(w, node, node.op)),
    **dict.fromkeys(
        ("equal", "greater", "greater_equal"),
        lambda w, node: _elementwise(w, node, "compare", compare_op=node.op),
    ),
    "argmax": _argmax,
    "clamp": _clamp,
    "conv2d": _conv2d,
    "cumsum": _cumsum,
    "matmul": _matmul,
    "pad": _pad,
    "reduce_product": _reduce_product,
    "resize_image": _resize_image,
}
MOVING: dict[str, Selector] = {
    "bitcast": _bitcast,
    "cast": _convert,
    "concat": _concat,
    "reshape": _reshape,
    "slice": _slice,
    "take": _take,
    "tile": _tile,
    "transpose": _transpose,
}
