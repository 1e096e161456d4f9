"""An LSTM's arithmetic on float data, with float or hybrid weights."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.core.control import Body
from nnkiln.ir.graph import Value
from nnkiln.layers.common.axes import check_shape
from nnkiln.layers.recurrent.lstm_operands import Gate, Lstm
from nnkiln.layers.recurrent.sequences import (
    activation,
    float_product,
    float_weights,
    joined,
    split,
    stacked,
)
from nnkiln.layers.table import Layer

_NORM_EPSILON = 1e-8


def input_sums(layer: Layer, lstm: Lstm, x: Value, aux: Value | None) -> Value:
    """What the inputs add to the gates, for all steps at once."""
    b, gates = layer.builder, lstm.gates
    bias = None if gates[0].norm else joined(b, [gate.bias.value for gate in gates], axis=0)
    sums = float_product(layer, b, x, stacked(b, [gate.weights for gate in gates]), bias)
    if aux is None:
        return sums
    matrices = [gate.aux_weights for gate in gates if gate.aux_weights]
    for matrix in matrices:
        check_shape(matrix, lstm.cells, aux.shape[-1])
    return b.op("add", sums, float_product(layer, b, aux, stacked(b, matrices)))


def step_of(layer: Layer, lstm: Lstm) -> Body:
    squash = activation(layer)
    recurrents = [gate.recurrent for gate in lstm.gates]
    if all(len(weights.shape) == 2 for weights in recurrents):
        recurrents = [stacked(layer.builder, recurrents)]

    def step(b: Builder, inputs: Value, output: Value, cell: Value) -> list[Value]:
        feedback = [
            float_product(layer, b, output, weights)
            if len(weights.shape) == 2
            else b.op("mul", output, weights.value)
            for weights in recurrents
        ]
        sums = split(b, b.op("add", inputs, joined(b, feedback, axis=1)), len(lstm.gates))
        *inlet, forget, news = (
            _completed(b, gate, total, cell)
            for gate, total in zip(lstm.gates[:-1], sums[:-1], strict=True)
        )
        forget = b.op("sigmoid", forget)
        admit = b.op("sigmoid", *inlet) if inlet else b.op("sub", 1, forget)
        cell = b.op("add", b.op("mul", forget, cell), b.op("mul", admit, squash(b, news)))
        cell = _clipped(b, cell, layer.options.get("cell_clip", 0))
        outlet = b.op("sigmoid", _completed(b, lstm.gates[-1], sums[-1], cell))
        output = b.op("mul", outlet, squash(b, cell))
        if lstm.projection:
            bias = lstm.projection_bias.value if lstm.projection_bias else None
            output = float_product(layer, b, output, lstm.projection, bias)
            output = _clipped(b, output, layer.options.get("proj_clip", 0))
        return [output, cell]

    return step


def _completed(b: Builder, gate: Gate, sums: Value, cell: Value) -> Value:
    """A gate's argument: its products, its peephole and its normalisation."""
    if gate.peephole:
        sums = b.op("add", sums, b.op("mul", float_weights(b, gate.peephole), cell))
    if not gate.norm:
        return sums
    centred = b.op("sub", sums, _mean(b, sums))
    variance = _mean(b, b.op("mul", centred, centred))
    normal = b.op("mul", centred, b.op("rsqrt", b.op("add", variance, _NORM_EPSILON)))
    return b.op("add", b.op("mul", normal, gate.norm.value), gate.bias.value)


def _mean(b: Builder, x: Value) -> Value:
    return b.op("divide", b.op("reduce_sum", x, axis=1), x.shape[1])


def _clipped(b: Builder, x: Value, clip: float) -> Value:
    return b.op("clamp", x, low=-clip, high=clip) if clip else x
