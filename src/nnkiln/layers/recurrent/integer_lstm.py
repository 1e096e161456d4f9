"""An LSTM's arithmetic on int8 data with an int16 cell, as LiteRT and as TFLite Micro do it.

A gate's argument has the scale 2**-12 and its result 2**-15. The cell's scale is a power of two.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import INT8, INT16, INT32, DType, Quantization, limits
from nnkiln.layers.common import int16_activations as functions
from nnkiln.layers.common.quantized import rescale
from nnkiln.layers.recurrent.integer_layer_norm import integer_layer_norm
from nnkiln.layers.recurrent.lstm_operands import GATES, Gate, Lstm
from nnkiln.layers.recurrent.sequences import dense, float32_scale, joined, split, stacked
from nnkiln.layers.table import Layer, Operand, Result

_GATE_SCALE = 2.0**-12
_ALMOST_ONE = 2**15 - 1
_CELL_FRACTION_BITS = range(9, 16)


@dataclass(frozen=True, slots=True)
class IntegerLstm:
    layer: Layer
    lstm: Lstm

    def input_sums(self, x: Value, declared: Operand) -> Value:
        """What the input adds to the gates, for all steps at once."""
        b, gates = self.layer.builder, self.lstm.gates
        if self._micro and (len(gates) < 4 or gates[0].peephole or gates[0].norm):
            raise UnsupportedError(
                "with coupled gates, peepholes or layer norm under rounding='micro', "
                "which TFLite Micro does not run"
            )
        bias = None if gates[0].norm else joined(b, [gate.bias.value for gate in gates], axis=0)
        return self._products(b, x, declared, [gate.weights for gate in gates], bias, INT16)

    def step(self, b: Builder, inputs: Value, output: Value, cell: Value) -> list[Value]:
        gates, wide_cell = self.lstm.gates, b.cast(cell, INT32)
        recurrents, width = [gate.recurrent for gate in gates], INT16 if self._micro else INT32
        feedback = self._products(b, output, self.lstm.output_state, recurrents, None, width)
        sums = _saturated(b, b.op("add", b.cast(inputs, INT32), b.cast(feedback, INT32)))
        *early_sums, output_sums = split(b, sums, len(gates))
        *inlet, forget, news = (
            self._opened(b, gate, total, wide_cell)
            for gate, total in zip(gates[:-1], early_sums, strict=True)
        )
        admit = inlet[0] if inlet else b.op("sub", _ALMOST_ONE, forget)
        kept = self._shifted(b, b.op("mul", forget, wide_cell), 15)
        added = self._shifted(b, b.op("mul", admit, news), 30 - self._cell_bits)
        wide_cell = _saturated(b, b.op("add", kept, added))
        wide_cell = self._clipped(b, wide_cell, "cell_clip", self.lstm.cell_state)
        outlet = self._opened(b, gates[-1], output_sums, wide_cell)
        squashed = _look_up(b, wide_cell, _tanh_table(self._micro, 15 - self._cell_bits))
        return [self._output(b, b.op("mul", outlet, squashed)), b.cast(wide_cell, INT16)]

    @property
    def _micro(self) -> bool:
        return self.layer.rounding == "micro"

    @property
    def _cell_bits(self) -> int:
        exponent = -math.log2(self.lstm.cell_state.scale)
        if abs(exponent - round(exponent)) >= 1e-3 or round(exponent) not in _CELL_FRACTION_BITS:
            raise GraphError(
                f"the cell_state has the scale {self.lstm.cell_state.scale:g}; "
                "it must be a power of two from 2**-15 to 2**-9"
            )
        return round(exponent)

    def _intermediate(self, index: int) -> Result:
        """The first four give the scales of normalised gates, and the fifth the hidden value's."""
        intermediates = self.layer.options.get("intermediates", ())
        if len(intermediates) != 5:
            raise UnsupportedError(f"on int8 with {len(intermediates)} intermediates, and not 5")
        _, _, _, scales, zero_points = intermediates[index]
        quantization = Quantization(scales, zero_points) if scales and zero_points else None
        return Result(f"intermediate {index}", INT8 if index == 4 else INT16, quantization)

    def _gate_scale(self, gate: Gate) -> float:
        return self._intermediate(GATES.index(gate.name)).scale if gate.norm else _GATE_SCALE

    def _scale(self, first: float, second: float, divisor: float) -> float:
        return first * second / divisor if self._micro else float32_scale(first, second, divisor)

    def _products(
        self,
        b: Builder,
        x: Value,
        declared: Operand,
        matrices: list[Operand],
        bias: Value | None,
        dtype: DType,
    ) -> Value:
        scales = [
            self._scale(matrix.scale, declared.scale, self._gate_scale(gate))
            for gate, matrix in zip(self.lstm.gates, matrices, strict=True)
        ]
        sums = dense(b, x, stacked(b, matrices).value, bias, declared.zero_point)
        return rescale(b, sums, np.repeat(scales, self.lstm.cells), dtype)

    def _opened(self, b: Builder, gate: Gate, sums: Value, cell: Value) -> Value:
        """A gate's result, from its products."""
        if gate.peephole:
            scale = self._scale(gate.peephole.scale, 2.0**-self._cell_bits, self._gate_scale(gate))
            glimpse = b.op("mul", b.cast(gate.peephole.value, INT32), cell)
            sums = _saturated(b, b.op("add", sums, rescale(b, glimpse, scale, INT32)))
        if gate.norm:
            sums = integer_layer_norm(b, sums, gate.norm, gate.bias.value)
        table = _tanh_table(self._micro, 3) if gate.name == "cell" else _sigmoid_table(self._micro)
        return _look_up(b, sums, table)

    def _shifted(self, b: Builder, x: Value, count: int) -> Value:
        """Micro rounds twice, and LiteRT once, with ties away from zero."""
        if self._micro:
            return rescale(b, x, 2.0**-count, INT32)
        nudged = b.op("add", x, b.op("arithmetic_right_shift", x, 31))
        return b.op("arithmetic_right_shift", b.op("add", nudged, 1 << (count - 1)), count)

    def _output(self, b: Builder, product: Value) -> Value:
        state, projection = self.lstm.output_state, self.lstm.projection
        hidden = state if self._micro else self._intermediate(4)
        scale = self._scale(2.0**-15, 2.0**-15, hidden.scale)
        if projection is None:
            return rescale(b, product, scale, INT8, output_zp=hidden.zero_point)
        if self._micro:
            raise UnsupportedError("with a projection under rounding='micro'")
        # LiteRT negates this zero point both where it adds it and where it takes it away.
        steps = b.op("sub", rescale(b, product, scale, INT32), hidden.zero_point)
        values = b.cast(_saturated(b, steps, INT8), INT8)
        totals = b.op("reduce_sum", b.cast(projection.value, INT32), axis=1)
        bias = b.op("mul", b.reshape(totals, (self.lstm.outputs,)), hidden.zero_point)
        if self.lstm.projection_bias:
            bias = b.op("add", bias, self.lstm.projection_bias.value)
        scale = self._scale(projection.scale, hidden.scale, state.scale)
        sums = dense(b, values, projection.value, bias)
        output = rescale(b, sums, scale, INT8, output_zp=state.zero_point)
        return self._clipped(b, output, "proj_clip", self.layer.output)

    def _clipped(self, b: Builder, x: Value, option: str, tensor: Result) -> Value:
        """The bound is on the stored integer, whatever its zero point."""
        with np.errstate(over="ignore"):
            steps = np.float32(self.layer.options.get(option, 0)) / np.float32(tensor.scale)
        bound = int(min(float(steps), limits(tensor.dtype)[1]))
        return b.op("clamp", x, low=-bound, high=bound) if bound else x


def _saturated(b: Builder, x: Value, dtype: DType = INT16) -> Value:
    low, high = limits(dtype)
    return b.op("clamp", x, low=low, high=high)


def _look_up(b: Builder, x: Value, table: Value) -> Value:
    return b.cast(functions.look_up(b, x, table), INT32)


@functools.cache
def _sigmoid_table(micro: bool) -> Value:
    if micro:
        return functions.table_of(functions.interpolated_sigmoid, 3, 0)
    return functions.table_of(functions.sigmoid_fixed_point)


@functools.cache
def _tanh_table(micro: bool, integer_bits: int) -> Value:
    if micro:
        return functions.table_of(functions.interpolated_tanh, 3 << integer_bits, 3)
    return functions.table_of(functions.tanh_fixed_point, integer_bits)
