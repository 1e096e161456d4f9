"""What the recurrent ops have in common: the loop over time, products, and float activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.control import Body, for_loop
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT32, Quantization, Shape
from nnkiln.layers.common.axes import check_shape
from nnkiln.layers.common.rows import filled, row, with_row
from nnkiln.layers.products import hybrid
from nnkiln.layers.table import Layer, Operand

# Unlike convolutions, these ops apply every fused activation.
ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "NONE": lambda b, x: x,
    "RELU": lambda b, x: b.op("clamp", x, low=0.0, high=math.inf),
    "RELU6": lambda b, x: b.op("clamp", x, low=0.0, high=6.0),
    "RELU_N1_TO_1": lambda b, x: b.op("clamp", x, low=-1.0, high=1.0),
    "TANH": lambda b, x: b.op("tanh", x),
    "SIGN_BIT": lambda b, x: b.cast(b.op("greater", 0, b.op("bitcast", x, dtype=INT32)), FLOAT32),
}
HYBRID_WEIGHTS = "int8|uint8"
HYBRID_NOTE = (
    "With hybrid weights, a last-bit difference in the state can move a quantised value by a step, "
    "so results agree with LiteRT's only to that step."
)


def activation(layer: Layer) -> Callable[[Builder, Value], Value]:
    return ACTIVATIONS[layer.options["fused_activation_function"]]


def scan(
    b: Builder, rows: Value, state: Sequence[Value], step: Body, backwards: bool = False
) -> tuple[Value, list[Value]]:
    """Apply `step(builder, row, *state)` to each row, for the next state.

    Gives the first value of every state, stacked, and then the whole last state.
    """
    steps = rows.shape[0]

    def turn(b: Builder, index: Value, history: Value, *state: Value) -> list[Value]:
        time = b.op("sub", steps - 1, index) if backwards else index
        following = step(b, row(b, rows, time), *state)
        return [with_row(b, history, time, following[0]), *following]

    empty = filled(b, 0, state[0].dtype, (steps, *state[0].shape))
    history, *last = for_loop(b, steps, [empty, *state], turn)
    return history, last


def swap_time(layer: Layer, x: Value) -> Value:
    """From the file's order of time and batch to time first, or back."""
    return x if layer.options.get("time_major") else layer.builder.transpose(x, (1, 0, 2))


def sources(x: Operand, aux: Operand | None, weighted: bool) -> tuple[Operand, Operand]:
    """What each direction reads. An auxiliary input without weights is for the backward one."""
    leading = x.shape_of_rank(3)[:2]
    if aux:
        check_shape(aux, *leading, aux.shape_of_rank(3)[2])
    elif weighted:
        raise GraphError("the aux_input is missing, but it has weights")
    return x, aux if aux and not weighted else x


def merged(layer: Layer, outputs: list[Value]) -> list[Value]:
    """The results of a bidirectional op, from each direction's with time first."""
    if layer.options.get("merge_outputs"):
        outputs = [layer.builder.op("concat", *outputs, axis=2)]
    return [swap_time(layer, output) for output in outputs]


def matrix_shape(weights: Operand) -> Shape:
    if not all(weights.shape_of_rank(2)):
        raise GraphError(f"the {weights.role} must not be empty")
    return weights.shape


def state_of(b: Builder, operand: Operand, *shape: int) -> Value:
    """The engines look only at the size of a state."""
    if operand.value.type.size != math.prod(shape):
        raise GraphError(
            f"the {operand.role} must have the shape {list(shape)}, not {list(operand.shape)}"
        )
    return b.reshape(operand.value, shape)


def joined(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else b.op("concat", *parts, axis=axis)


def split(b: Builder, x: Value, count: int) -> list[Value]:
    """A matrix's columns, in equal parts."""
    size = x.shape[1] // count
    return [sliced(b, x, 1, index * size, size) for index in range(count)]


def stacked(b: Builder, matrices: Sequence[Operand]) -> Operand:
    """The weights of several gates as one matrix, so that one product serves them all."""
    first, quantization = matrices[0], None
    value = joined(b, [matrix.value for matrix in matrices], axis=0)
    if first.is_integer:
        scales = tuple(np.repeat([matrix.scale for matrix in matrices], first.shape[0]).tolist())
        quantization = Quantization(scales, (0,) * len(scales))
    return Operand(first.role, first.dtype, quantization, value)


def dense(b: Builder, x: Value, weights: Value, bias: Value | None, zero_point: int = 0) -> Value:
    """(x - zero_point) times the transpose of `weights`, in float32 or int32."""
    (*places, depth), outputs = x.shape, weights.shape[0]
    sums = b.op(
        "conv2d",
        b.reshape(x, (1, 1, math.prod(places), depth)),
        b.reshape(weights, (outputs, 1, 1, depth)),
        bias or constant(0, FLOAT32 if x.dtype == FLOAT32 else INT32),
        input_zp=zero_point,
    )
    return b.reshape(sums, (*places, outputs))


def float_product(
    layer: Layer, b: Builder, x: Value, weights: Operand, bias: Value | None = None
) -> Value:
    """`dense` for float data. Integer weights make it a hybrid product."""
    if not weights.is_integer:
        return dense(b, x, weights.value, bias)
    rows = hybrid.quantize(b, x, layer.options.get("asymmetric_quantize_inputs", False))
    sums = hybrid.product(b, rows, weights)
    return b.op("add", sums, bias) if bias else sums


def float_weights(b: Builder, weights: Operand) -> Value:
    """Those hybrid weights that the engines do not multiply as integers."""
    if not weights.is_integer:
        return weights.value
    return b.op("mul", b.cast(hybrid.signed_weights(b, weights), FLOAT32), weights.scale)


def float32_scale(first: float, second: float, divisor: float) -> float:
    """first * second / divisor, with each step rounded to float32."""
    with np.errstate(all="ignore"):
        scale = float(np.float32(first) * np.float32(second) / np.float32(divisor))
    if not math.isfinite(scale):
        raise GraphError(f"the scales {first:g} * {second:g} / {divisor:g} overflow float32")
    return scale
