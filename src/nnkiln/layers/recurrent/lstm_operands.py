"""The many operands of an LSTM, gathered by gate and checked against each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nnkiln.errors import GraphError
from nnkiln.layers.common.axes import check_shape
from nnkiln.layers.recurrent.sequences import matrix_shape
from nnkiln.layers.table import Operand

GATES = ("input", "forget", "cell", "output")


@dataclass(frozen=True, slots=True)
class Gate:
    name: str
    weights: Operand
    recurrent: Operand  # a matrix, or its diagonal
    bias: Operand
    peephole: Operand | None
    norm: Operand | None
    aux_weights: Operand | None


@dataclass(frozen=True, slots=True)
class Lstm:
    """Without an input gate, its place is taken by one less the forget gate."""

    gates: tuple[Gate, ...]
    projection: Operand | None
    projection_bias: Operand | None
    output_state: Operand
    cell_state: Operand
    cells: int
    outputs: int


def gather_lstm(operands: Mapping[str, Operand], depth: int, prefix: str = "") -> Lstm:
    """`operands` holds those that are present, by role. `depth` is the length of an input row."""

    def optional(role: str) -> Operand | None:
        return operands.get(prefix + role)

    def required(role: str) -> Operand:
        if operand := optional(role):
            return operand
        raise GraphError(f"the {prefix}{role} is missing")

    def like_forget(pattern: str, gate: str) -> Operand | None:
        """An optional feature is for all gates or for none."""
        if optional(pattern.format("forget")) or optional(pattern.format(gate)):
            required(pattern.format("forget"))
            return required(pattern.format(gate))
        return None

    coupled = not (optional("input_to_input_weights") or optional("recurrent_to_input_weights"))
    gates = tuple(
        Gate(
            name,
            required(f"input_to_{name}_weights"),
            required(f"recurrent_to_{name}_weights"),
            required(f"{name}_gate_bias"),
            like_forget("cell_to_{}_weights", name) if name != "cell" else None,
            like_forget("{}_layer_norm_coefficients", name),
            like_forget("aux_input_to_{}_weights", name),
        )
        for name in GATES[coupled:]
    )
    cells, _ = matrix_shape(gates[-1].weights)
    projection_bias = optional("projection_bias")
    projection = (required if projection_bias else optional)("projection_weights")
    outputs = matrix_shape(projection)[0] if projection else cells
    check_shape(projection, outputs, cells)
    check_shape(projection_bias, outputs)
    for gate in gates:
        check_shape(gate.weights, cells, depth)
        diagonal = len(gate.recurrent.shape) == 1 and cells == outputs
        check_shape(gate.recurrent, *([cells] if diagonal else [cells, outputs]))
        for vector in (gate.bias, gate.peephole, gate.norm):
            check_shape(vector, cells)
        _check_types(gate.weights, gates[-1].weights)
        if not diagonal:
            _check_types(gate.recurrent, gates[-1].weights)
        elif gate.recurrent.is_integer:
            raise GraphError(f"the {gate.recurrent.role} is a diagonal, so it must be float32")
    states = required("output_state"), required("cell_state")
    return Lstm(gates, projection, projection_bias, *states, cells, outputs)


def _check_types(weights: Operand, others: Operand) -> None:
    if weights.dtype != others.dtype:
        raise GraphError(
            f"the {weights.role} is {weights.dtype}, but the {others.role} is {others.dtype}"
        )
