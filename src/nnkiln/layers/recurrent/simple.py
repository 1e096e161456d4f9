"""The recurrent ops that are simpler than an LSTM: plain RNNs, the GRU and the SVDF."""

from __future__ import annotations

from typing import Any

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import INT16
from nnkiln.layers.common.axes import check_shape
from nnkiln.layers.common.quantized import requantize, rescale
from nnkiln.layers.recurrent.sequences import (
    ACTIVATIONS,
    HYBRID_NOTE,
    HYBRID_WEIGHTS,
    activation,
    dense,
    float_product,
    float_weights,
    matrix_shape,
    merged,
    scan,
    sources,
    split,
    state_of,
    swap_time,
)
from nnkiln.layers.table import Layer, Operand, for_each, layer_op

_RNN_OPERANDS = "input weights recurrent_weights bias hidden_state"
_WEIGHT_TYPES = f"float32 {HYBRID_WEIGHTS}"
_FLOAT_TYPES = for_each("float32 T T float32 float32 -> float32", _WEIGHT_TYPES)


@layer_op("RNN", _RNN_OPERANDS, _FLOAT_TYPES, HYBRID_NOTE, fused_activation_function=ACTIVATIONS)
def rnn(layer: Layer, x: Operand, *parameters: Operand) -> Value:
    outputs = _rnn(layer, layer.builder.reshape(x.value, (1, *x.shape_of_rank(2))), *parameters)
    return layer.builder.reshape(outputs, outputs.shape[1:])


@layer_op(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    _RNN_OPERANDS,
    _FLOAT_TYPES,
    HYBRID_NOTE,
    fused_activation_function=ACTIVATIONS,
)
def unidirectional_sequence_rnn(layer: Layer, x: Operand, *parameters: Operand) -> Value:
    x.shape_of_rank(3)
    return swap_time(layer, _rnn(layer, swap_time(layer, x.value), *parameters))


@layer_op(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    "input fw_weights fw_recurrent_weights fw_bias fw_hidden_state bw_weights bw_recurrent_weights "
    "bw_bias bw_hidden_state aux_input? fw_aux_weights? bw_aux_weights?",
    for_each(
        "float32 T T float32 float32 T T float32 float32 float32 T T -> float32...", _WEIGHT_TYPES
    ),
    note="The result does not depend on the order of the axes. LiteRT's does: with the batch first "
    "it ignores an aux_input that has no weights, and with time first its hybrid kernel runs the "
    f"whole sequence again for every step. {HYBRID_NOTE}",
    fused_activation_function=ACTIVATIONS,
)
def bidirectional_sequence_rnn(layer: Layer, x: Operand, *operands: Any) -> list[Value]:
    aux, *aux_weights = operands[8:]
    if any(aux_weights) != all(aux_weights):
        raise GraphError("only one direction has weights for the aux_input")
    outputs = []
    for way, source in enumerate(sources(x, aux, any(aux_weights))):
        weights, recurrent, bias, state = operands[4 * way : 4 * way + 4]
        beside = None
        if matrix := aux_weights[way]:
            check_shape(matrix, matrix_shape(weights)[0], aux.shape[2])
            beside = float_product(layer, layer.builder, swap_time(layer, aux.value), matrix)
        rows = swap_time(layer, source.value)
        outputs.append(
            _rnn(layer, rows, weights, recurrent, bias, state, beside=beside, backwards=way == 1)
        )
    return merged(layer, outputs)


def _rnn(
    layer: Layer,
    x: Value,
    weights: Operand,
    recurrent: Operand,
    bias: Operand,
    state: Operand,
    *,
    beside: Value | None = None,
    backwards: bool = False,
) -> Value:
    """The outputs of all steps, with time first. `beside` is added to the input's products."""
    b, (_, batch, depth) = layer.builder, x.shape
    units, _ = matrix_shape(weights)
    check_shape(weights, units, depth)
    check_shape(recurrent, units, units)
    check_shape(bias, units)

    def step(b: Builder, inputs: Value, hidden: Value) -> list[Value]:
        sums = b.op("add", inputs, float_product(layer, b, hidden, recurrent))
        return [activation(layer)(b, sums)]

    sums = float_product(layer, b, x, weights, bias.value)
    sums = b.op("add", sums, beside) if beside else sums
    outputs, (last,) = scan(b, sums, [state_of(b, state, batch, units)], step, backwards)
    layer.assign(state, last)
    return outputs


@layer_op(
    "GRU",
    "input hidden_weights hidden_bias? input_weights input_bias? initial_state",
    ["float32... -> float32"],
    note="Circle's. The gates are in the order update, reset, candidate. Time is the first axis "
    "whatever time_major says, and every call starts from the initial state.",
    fused_activation_function=("NONE", "TANH"),
)
def gru(
    layer: Layer,
    x: Operand,
    hidden_weights: Operand,
    hidden_bias: Operand | None,
    input_weights: Operand,
    input_bias: Operand | None,
    initial_state: Operand,
) -> Value:
    b, (_, batch, depth) = layer.builder, x.shape_of_rank(3)
    _, units = matrix_shape(hidden_weights)
    check_shape(hidden_weights, 3 * units, units)
    check_shape(input_weights, 3 * units, depth)
    for bias in (hidden_bias, input_bias):
        check_shape(bias, 3 * units)

    def step(b: Builder, inputs: Value, hidden: Value) -> list[Value]:
        feedback = dense(
            b, hidden, hidden_weights.value, hidden_bias.value if hidden_bias else None
        )
        *gates, (news, recalled) = zip(split(b, inputs, 3), split(b, feedback, 3), strict=True)
        update, reset = (b.op("sigmoid", b.op("add", *terms)) for terms in gates)
        candidate = b.op("tanh", b.op("add", b.op("mul", reset, recalled), news))
        admitted = b.op("mul", b.op("sub", 1, update), candidate)
        return [b.op("add", b.op("mul", update, hidden), admitted)]

    sums = dense(b, x.value, input_weights.value, input_bias.value if input_bias else None)
    outputs, (last,) = scan(b, sums, [state_of(b, initial_state, batch, units)], step)
    return outputs if layer.options.get("return_sequences") else b.reshape(last, (1, batch, units))


@layer_op(
    "SVDF",
    "input feature_weights time_weights bias? state",
    [*_FLOAT_TYPES, "int8 int8 int16 int32 int16 -> int8"],
    note="As in the engines, int8 ignores the fused activation, and its sums wrap to int32.",
    fused_activation_function=ACTIVATIONS,
)
def svdf(
    layer: Layer,
    x: Operand,
    feature_weights: Operand,
    time_weights: Operand,
    bias: Operand | None,
    state: Operand,
) -> Value:
    """Each filter remembers its last features. A unit weighs the memories of `rank` filters."""
    b, (rank,) = layer.builder, layer.positive("rank")
    (batch, depth), (filters, memory) = x.shape_of_rank(2), matrix_shape(time_weights)
    units, spare = divmod(filters, rank)
    if spare:
        raise GraphError(f"the rank is {rank}, which does not divide the {filters} filters")
    check_shape(feature_weights, filters, depth)
    check_shape(bias, units)

    if x.is_integer:
        sums = dense(b, x.value, feature_weights.value, None, x.zero_point)
        scale = x.scale * feature_weights.scale / state.scale
        features, weights = rescale(b, sums, scale, INT16), time_weights.value
    else:
        features = float_product(layer, b, x.value, feature_weights)
        weights = float_weights(b, time_weights)
    recent = sliced(b, state_of(b, state, batch, filters, memory), 2, 1, memory - 1)
    memories = b.op("concat", recent, b.reshape(features, (batch, filters, 1)), axis=2)
    layer.assign(state, memories)

    terms = b.reshape(b.op("mul", memories, weights), (batch, units, rank * memory))
    sums = b.reshape(b.op("reduce_sum", terms, axis=2), (batch, units))
    sums = b.op("add", sums, bias.value) if bias else sums
    if not x.is_integer:
        return activation(layer)(b, sums)
    scale = state.scale * time_weights.scale / layer.output.scale
    return requantize(b, sums, scale, layer.output)
