"""Contractions and windows as the emitters see them: one form for all the ops of each kind."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnkiln.ir.graph import Node, Value
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT8, INT16, Array, DType, Shape, is_float, limits
from nnkiln.passes.ranges import CHANNEL_SUMS
from nnkiln.targets.native.code.builder import Index
from nnkiln.targets.native.excess import Excess, by_steps, cost, split
from nnkiln.targets.native.processors import Dot, Processor
from nnkiln.targets.native.views import Border, Encoding, View

# After legalising, the ops that move a window over an image.
WINDOWED_OPS = ("conv2d", "depthwise_conv2d", "max_pool2d")
# What is left of the work in 16 bits, where Winograd's algorithm applies.
_WINOGRAD_SHARE = 0.6
_SAMPLED_PANELS = 3
# Another form of the input may cost a copy.
_MARGIN = 0.95
_HOPELESS = 1.15


@dataclass(frozen=True, slots=True)
class Demand:
    """The layout in which an anchor wants its first operand. The last axis must be dense."""

    encoding: Encoding | None  # None if any will do
    border: Border
    reads_past_end: bool = False  # by less than a chain of steps, whose weights there are zero


@dataclass(frozen=True, slots=True)
class Contraction:
    """Pixels of `x` times each of several sets of weights.

    The sets are the groups of a convolution or the batch of a product. Under one pixel's window,
    `x` consists of runs of neighbouring elements.
    """

    dot: Dot
    x: View
    x_strides: Shape  # from one set, image, row and column of the result to the next
    pixels: Shape  # the images, rows and columns of the result
    runs: tuple[tuple[int, int], ...]  # the count and the stride, down and then across
    run_length: int
    # [set, channel, ...] less the zero point, or a view [set, step, channel, depth]
    weights: Array | View
    bias: Array  # [set, channel]
    batched: bool  # whether the sets lie along the result's first axis or along its last
    # Brings the weights into that form, if they are not in it yet.
    transform: Callable[[Array], Array] = np.asarray
    excess: Excess | None = None  # what the dot product cannot hold of the weights
    weight_offset: int = 0  # to take from the weights so that they fit, and add as they are loaded

    @property
    def sets(self) -> int:
        return int(self.bias.shape[0])

    @property
    def channels(self) -> int:
        return int(self.bias.shape[1])

    @property
    def steps(self) -> int:
        return math.prod(count for count, _ in self.runs) * ceil_div(
            self.run_length, self.dot.depth
        )

    def result_position(
        self, weight_set: Index, pixel: Sequence[Index], channel: Index
    ) -> tuple[Index, ...]:
        if self.batched:
            return weight_set, pixel[2], channel
        return *pixel, weight_set * self.channels + channel


@dataclass(frozen=True, slots=True)
class Window:
    dot: Dot
    x: View  # from the corner of its padding
    kernel: Shape
    stride: Shape
    dilation: Shape
    weights: Array | None  # [row, column, channel] less the zero point; None takes the maximum
    bias: Array

    @property
    def depth(self) -> int:
        return self.dot.depth


def choose_dot(cpu: Processor, node: Node) -> Dot:
    """The fastest dot product that holds the operands exactly."""
    x, weights = node.inputs[:2]
    sums = node.output.dtype
    faster: list[Dot] = []
    for dot in cpu.dots:
        if dot.sums == sums and _holds(dot.data, x.dtype) and _suits(cpu, node, dot):
            fits = _weights_fit(node, weights, dot) or _offsets_weights(cpu, node, dot)
            if not dot.widening and fits:
                return _cheapest(cpu, node, dot, faster)
            faster.append(dot)
    if cpu.is_microcontroller and not is_float(sums):
        narrow = (Dot(x.dtype, dtype, sums) for dtype in (INT8, INT16, weights.dtype, sums))
        return next(
            dot
            for dot in narrow
            if _weights_fit(node, weights, dot) or _offsets_weights(cpu, node, dot)
        )
    return Dot(sums, sums, sums, accumulates=False)


def _offsets_weights(cpu: Processor, node: Node, dot: Dot) -> bool:
    """Whether bytes can stay bytes, whatever their zero point."""
    in_bytes = node.inputs[1].dtype.itemsize == 1 and dot.weights == INT8
    return in_bytes and node.op == "conv2d" and cpu.is_scalar


def _suits(cpu: Processor, node: Node, dot: Dot) -> bool:
    if cpu.is_microcontroller and dot.data.itemsize > node.inputs[0].dtype.itemsize:
        return False
    if dot.unpacking and node.op == "matmul":  # which reads its second operand where it lies
        return dot.weights == node.inputs[1].dtype
    if dot.across:  # Shorter runs would mostly meet weights that are zero.
        return node.op == "conv2d" and 2 * _run_length(node) > dot.depth
    # The products of a depthwise convolution go to different sums.
    return not dot.unpacking or node.op != "depthwise_conv2d"


def _run_length(node: Node) -> int:
    """Of a convolution whose input is dense."""
    _, _, width, depth = node.inputs[1].shape
    whole_rows = node.attrs["dilation"][1] == 1 and node.inputs[0].shape[3] == depth
    return depth * width if whole_rows else depth


def _cheapest(cpu: Processor, node: Node, fitting: Dot, faster: Sequence[Dot]) -> Dot:
    """The `faster` ones do not hold all weights, and so have an excess to make up for."""
    x, weights = node.inputs[:2]
    if cpu.is_microcontroller:
        return fitting
    if not faster or node.op != "conv2d" or weights.data is None or weights.dtype.itemsize > 1:
        return fitting
    _, height, width, depth = weights.shape
    run_length, lanes = _run_length(node), cpu.lanes(fitting.sums)
    least = height * width * depth // run_length * ceil_div(run_length, fitting.depth) * 1.0
    is_dense = node.attrs["stride"] == node.attrs["dilation"] == (1, 1) and x.shape[3] == depth
    if is_dense and (height, width) == (3, 3) and depth >= lanes:
        least *= _WINOGRAD_SHARE
    channels = len(weights.data)
    panel = min(2 * lanes, channels)
    starts = range(0, channels - panel + 1, max(channels // _SAMPLED_PANELS, panel))
    sample = weights.data[np.add.outer(starts, range(panel))].astype(INT16)
    best, hopeless, least = fitting, _HOPELESS * least, _MARGIN * least
    for dot in reversed(faster):
        if (found := cost(sample - node.attrs["weight_zp"], run_length, dot)) < least:
            best, least = dot, found
        elif found > hopeless:  # The next holds even less.
            break
    return best


def _holds(stored: DType, dtype: DType) -> bool:
    return stored == dtype or (dtype.itemsize == 1 and not is_float(stored))


def _weights_fit(node: Node, weights: Value, dot: Dot) -> bool:
    if weights.data is None or is_float(weights.dtype):
        return weights.dtype == dot.weights
    zero, (least, most) = node.attrs.get("weight_zp", 0), limits(dot.weights)
    return bool(least <= int(weights.data.min()) - zero and int(weights.data.max()) - zero <= most)


def demand(cpu: Processor, node: Node) -> Demand:
    x = node.inputs[0]
    pad = node.attrs.get("pad", (0, 0, 0, 0))
    if node.op == "max_pool2d":
        lowest = limits(x.dtype)[0] if not is_float(x.dtype) else -math.inf
        ignores_nan = is_float(x.dtype) and node.attrs["nan_mode"] == "ignore"
        return Demand(None, Border(pad, math.nan if ignores_nan else lowest))
    dot = choose_dot(cpu, node)
    encoding = Encoding(x.dtype)
    if x.dtype.itemsize == 1 and dot.data.itemsize <= 2:
        # In 16 bits too, values start at 0, where narrowing saturates for free.
        start = 0 if dot.data == INT16 else limits(dot.data)[0]
        encoding = Encoding(dot.data, start - limits(x.dtype)[0])
    ragged = node.op != "depthwise_conv2d" and _depth_of_input(node) % (dot.depth * dot.chain) != 0
    return Demand(encoding, Border(pad, node.attrs.get("input_zp", 0)), ragged)


def _depth_of_input(node: Node) -> int:
    return node.inputs[1].shape[3 if node.op == "conv2d" else 1]


def _centred(node: Node, dot: Dot, x: View) -> tuple[Array, Array]:
    """The weights less their zero point, and the bias that makes up for the stored input's."""
    weights, bias = (value.data for value in node.inputs[1:])
    assert weights is not None
    assert bias is not None
    axes = CHANNEL_SUMS[node.op]
    if is_float(dot.sums):
        channels = weights.size // math.prod(weights.shape[axis] for axis in axes)
        return weights, np.broadcast_to(bias, channels)
    if zero := node.attrs["weight_zp"]:
        weights = weights.astype(dot.sums) - zero
    stored_zero = node.attrs["input_zp"] + x.encoding.offset
    return weights, bias - weights.sum(axes, dtype=dot.sums).reshape(-1) * stored_zero


def convolution(cpu: Processor, node: Node, x: View) -> Contraction:
    dot = choose_dot(cpu, node)
    weights, bias = _centred(node, dot, x)
    _, height, width, depth = weights.shape
    sets = x.shape[3] // depth
    (down, across), (gap_down, gap_across) = node.attrs["stride"], node.attrs["dilation"]
    image, row, column, _ = x.strides
    whole_rows = column * gap_across == depth
    runs = ((height, row * gap_down), (1 if whole_rows else width, column * gap_across))
    run_length = depth * width if whole_rows else depth
    weights = weights.reshape(sets, len(bias) // sets, height, width, depth)
    excess, weight_offset = None, 0
    if _offsets_weights(cpu, node, dot):
        least, most = limits(INT8)
        weight_offset = min(int(weights.min()) - least, 0) + max(int(weights.max()) - most, 0)
    elif dot.weights == INT8 and (dot.widening or not _weights_fit(node, node.inputs[1], dot)):
        weights, excess = split(by_steps(weights, run_length, dot), dot)
        run_length += -run_length % (dot.depth * dot.chain)
    return Contraction(
        dot=dot,
        x=x,
        x_strides=(depth, image, row * down, column * across),
        pixels=node.output.shape[:3],
        runs=runs,
        run_length=run_length,
        weights=weights,
        bias=bias.reshape(sets, -1),
        batched=False,
        excess=excess,
        weight_offset=weight_offset,
    )


def matrix_product(cpu: Processor, node: Node, a: View, b: View) -> Contraction:
    """`b` is [batch, step, column, depth], and neither operand has a zero point."""
    dot = choose_dot(cpu, node)
    batch, rows, columns = node.output.shape
    return Contraction(
        dot=dot,
        x=a,
        x_strides=(a.strides[0], 0, 0, a.strides[1]),
        pixels=(1, 1, rows),
        runs=((1, 0), (1, 0)),
        run_length=a.shape[2],
        weights=b,
        bias=np.zeros((batch, columns), dot.sums),
        batched=True,
    )


def window(cpu: Processor, node: Node, x: View) -> Window:
    stride, stored = node.attrs["stride"], x.encoding.dtype
    if node.op == "max_pool2d":
        plain = Dot(stored, stored, stored)
        return Window(plain, x, node.attrs["kernel"], stride, (1, 1), None, np.empty(0))
    dot = choose_dot(cpu, node)
    weights, bias = _centred(node, dot, x)
    return Window(dot, x, weights.shape[:2], stride, node.attrs["dilation"], weights[..., 0], bias)
