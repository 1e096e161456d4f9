"""The instructions for each op of a legalised graph, other than `if` and `while`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from nnkiln.core.semantics.reduction import extremes_of_nothing
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import BOOL, INT16, INT32, Shape
from nnkiln.targets.v0.compiler.code import Slot, held_shape
from nnkiln.targets.v0.compiler.frame import Frame
from nnkiln.targets.v0.compiler.legalization.requantized import MANTISSA_BITS

Selector: TypeAlias = Callable[[Frame, Node], Slot | None]

# An opcode, and perhaps a predicate, for signed integers, unsigned ones or bools, and floats.
_ELEMENTWISE: dict[str, tuple[str, str, str]] = {
    **{op: (f"{op}_i", f"{op}_i", f"{op}_f") for op in ("add", "sub", "mul")},
    **{op: ("", "", f"{op}_f") for op in ("abs", "ceil", "floor", "rsqrt")},
    **{op: ("", "", f"{op}_f") for op in ("atan2", "cos", "exp", "log", "sin", "tanh")},
    **{f"bitwise_{op}": (op, op, "") for op in ("and", "not", "or", "xor")},
    **{f"logical_{op}": ("", op, "") for op in ("and", "or", "xor")},
    "logical_not": ("", "xor", ""),
    "logical_left_shift": ("sll", "sll", ""),
    "logical_right_shift": ("srl", "srl", ""),
    "arithmetic_right_shift": ("sra", "", ""),
    "divide": ("", "", "div_f"),
    "intdiv": ("div_i_s", "div_i_u", ""),
    "maximum": ("max_i_s", "max_i_u", "max_f"),
    "minimum": ("min_i_s", "min_i_u", "min_f"),
    "clamp": ("clamp_i_s", "", "clamp_f"),
    "equal": ("cmp_i eq", "cmp_i eq", "cmp_f oeq"),
    "greater": ("cmp_i sgt", "cmp_i ugt", "cmp_f ogt"),
    "greater_equal": ("cmp_i sge", "cmp_i uge", "cmp_f oge"),
    "select": ("select", "select", "select"),
}
_COLUMNS = {"i": 0, "u": 1, "b": 1, "f": 2}


def _elementwise(frame: Frame, node: Node) -> Slot:
    y, dtype = node.output, node.inputs[-1].dtype
    name, *predicate = _ELEMENTWISE[node.op][_COLUMNS[dtype.kind]].split()
    numbers = [node.attrs[end] for end in ("low", "high") if end in node.attrs]
    with np.errstate(over="ignore"):
        implied = [constant(n, dtype) for n in ([True] if node.op == "logical_not" else numbers)]
    operands = [frame.spread(x, y.shape) for x in (*node.inputs, *implied)]
    return frame.code.computed(y.dtype, held_shape(y.shape), name, *predicate, *operands)


def _same_bits(frame: Frame, node: Node) -> Slot:
    return frame.slot(node.inputs[0])


def _cast(frame: Frame, node: Node) -> Slot:
    (x,), y = node.inputs, node.output
    return frame.code.converted(frame.slot(x), x.dtype, y.dtype, held_shape(y.shape))


def _reduction(frame: Frame, node: Node) -> Slot:
    (x,), axis = node.inputs, node.attrs["axis"]
    lowest, highest = (0, 1) if x.dtype == BOOL else extremes_of_nothing(x.dtype, "propagate")
    name, start = {
        "reduce_sum": ("reduce_sum", 0),
        **dict.fromkeys(("reduce_max", "reduce_any"), ("reduce_max", lowest)),
        **dict.fromkeys(("reduce_min", "reduce_all"), ("reduce_min", highest)),
    }[node.op]
    name += "_f" if x.dtype.kind == "f" else "_i"
    operands = frame.shaped(x), frame.slot(constant(start, x.dtype)), axis
    return frame.code.computed(x.dtype, resized(x.shape, axis), name, *operands)


def _matmul(frame: Frame, node: Node) -> Slot:
    code, y = frame.code, node.output
    if y.dtype.kind == "f":
        factors = [frame.shaped(x, x.shape[1:]) for x in node.inputs]
        return code.computed(y.dtype, y.shape[1:], "matmul_f", *factors)
    zero_points = node.attrs["a_zp"], node.attrs["b_zp"]
    factors = [_centred(frame, *pair) for pair in zip(node.inputs, zero_points, strict=True)]
    unscaled = code.integers([0])
    return code.computed(INT32, y.shape[1:], "matmul_i", *factors, unscaled, unscaled)


def _centred(frame: Frame, x: Value, zero_point: int) -> Slot:
    """`matmul_i` gives its sums as they are only if its factors are int32 too."""
    code, shape = frame.code, x.shape[1:]
    wide = code.converted(frame.slot(x), x.dtype, INT32, shape)
    if not zero_point:
        return wide
    return code.computed(
        INT32, shape, "sub_i", wide, code.splat(np.array(zero_point, INT32), shape)
    )


def _requantized_product(frame: Frame, node: Node) -> Slot:
    code, (weights, bias, rows, multiplier, shift) = frame.code, node.inputs
    assert multiplier.data is not None
    assert shift.data is not None
    shape = weights.shape[1], rows.shape[1]
    filters = code.viewed(_joined(frame, (weights, bias), 2, (1, *shape)), shape)
    scale = multiplier.data, MANTISSA_BITS - shift.data.astype(INT32)
    operands = filters, frame.shaped(rows, rows.shape[1:]), *map(code.constant, scale)
    return code.computed(INT16, node.output.shape[1:], "matmul_i", *operands)


def _concat(frame: Frame, node: Node) -> Slot:
    return _joined(frame, node.inputs, node.attrs["axis"], node.output.shape)


def _joined(frame: Frame, parts: Sequence[Value], axis: int, shape: Shape) -> Slot:
    whole, corner = frame.code.blank(parts[0].dtype, shape), (0,) * len(shape)
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        if part.type.size:
            place = resized(corner, axis, start)
            frame.code.emit("static_copy", frame.shaped(part), corner, whole, place, part.shape)
    return whole


def _slice(frame: Frame, node: Node) -> Slot:
    (x,), start, size = node.inputs, node.attrs["start"], node.output.shape
    code, source = frame.code, frame.shaped(x)
    outermost = next((axis for axis, count in enumerate(size) if count > 1), len(size))
    if size[outermost + 1 :] == x.shape[outermost + 1 :]:
        return code.bound(size, "static_slice", source, start, size)
    box = code.blank(x.dtype, size)
    code.emit("static_copy", source, start, box, (0,) * len(size), size)
    return box


def _dynamic_slice(frame: Frame, node: Node) -> Slot:
    """Always a copy, so that a loop may go on to update its source in place."""
    code, (x, start), size = frame.code, node.inputs, node.output.shape
    source, corner = (frame.shaped(x), frame.shaped(start)), code.integers((0,) * len(size))
    box = code.blank(x.dtype, size)
    code.emit("dynamic_copy", *source, box, corner, code.integers(size))
    return box


def _dynamic_update_slice(frame: Frame, node: Node) -> Slot:
    code, (x, update, start) = frame.code, node.inputs
    whole = frame.shaped(x)
    if x not in frame.writable:
        whole = code.bound(x.shape, "clone", whole)
    source = frame.shaped(update), code.integers((0,) * len(x.shape))
    code.emit("dynamic_copy", *source, whole, frame.shaped(start), code.integers(update.shape))
    return whole


def _movement(lists: Callable[[Node], Sequence[Sequence[int]]]) -> Selector:
    """For an instruction of the op's name, which takes its operands and then lists of integers."""

    def select(frame: Frame, node: Node) -> Slot:
        x, *others = node.inputs
        tensors = frame.shaped(x), *map(frame.slot, others)
        operands = *tensors, *map(frame.code.integers, lists(node))
        return frame.code.computed(x.dtype, node.output.shape, node.op, *operands)

    return select


def _padding(node: Node) -> Sequence[Sequence[int]]:
    before, after = zip(*node.attrs["padding"], strict=True)
    return before, after, [0] * len(before)


def _check(frame: Frame, node: Node) -> None:
    """No instruction is there to fail, but a slice that starts out of range does."""
    code = frame.code
    holds = code.converted(frame.slot(node.inputs[0]), BOOL, INT32, (1,))
    one = code.integers([1])
    start = code.computed(INT32, (1,), "xor", holds, one)
    code.comment = f"{node.place}: {node.attrs['message']}"
    code.bound((1,), "dynamic_slice", one, start, one)


SELECTORS: dict[str, Selector] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("bitcast", "reshape"), _same_bits),
    **{f"reduce_{name}": _reduction for name in ("all", "any", "max", "min", "sum")},
    "cast": _cast,
    "check": _check,
    "composite": _requantized_product,
    "concat": _concat,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "matmul": _matmul,
    "pad": _movement(_padding),
    "reverse": _movement(lambda node: [[node.attrs["axis"]]]),
    "slice": _slice,
    "tile": _movement(lambda node: [node.output.shape]),
    "transpose": _movement(lambda node: [node.attrs["perms"]]),
}
