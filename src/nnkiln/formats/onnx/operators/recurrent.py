"""RNN, GRU and LSTM. One product serves the inputs of all the steps, before the loop begins."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nnkiln.core.builder import Builder
from nnkiln.core.checks import INTEGERS, check_elements, check_rank
from nnkiln.core.control import for_loop
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.operand_checks import check_floats, check_shape
from nnkiln.formats.onnx.operators.matrices import product, swapped
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value
from nnkiln.ir.types import INT32, INT64
from nnkiln.layers.common.floats import widened
from nnkiln.layers.common.rows import filled, row, with_row
from nnkiln.layers.recurrent.sequences import joined, split

_Activation: TypeAlias = Callable[[Builder, Value], Value]


def _hard_sigmoid(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.op("clamp", _affine(b, x, alpha, beta), low=0.0, high=1.0)


def _affine(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.op("add", b.op("mul", x, alpha), beta)


def _scaled_tanh(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.op("mul", b.op("tanh", b.op("mul", x, beta)), alpha)


def _leaky_relu(b: Builder, x: Value, alpha: float) -> Value:
    return b.op("select", b.op("greater", 0, x), b.op("mul", x, alpha), x)


def _thresholded_relu(b: Builder, x: Value, alpha: float) -> Value:
    return b.op("select", b.op("greater_equal", x, alpha), x, 0)


def _elu(b: Builder, x: Value, alpha: float) -> Value:
    return b.op("select", b.op("greater", 0, x), _affine(b, b.op("exp", x), alpha, -alpha), x)


def _softplus(b: Builder, x: Value) -> Value:
    tail = b.op("log", b.op("add", b.op("exp", b.op("negate", b.op("abs", x))), 1))
    return b.op("add", b.op("maximum", x, 0), tail)


# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    "relu": (lambda b, x: b.op("clamp", x, low=0.0, high=math.inf), {}),
    "tanh": (lambda b, x: b.op("tanh", x), {}),
    "sigmoid": (lambda b, x: b.op("sigmoid", x), {}),
    "softsign": (lambda b, x: b.op("divide", x, b.op("add", b.op("abs", x), 1)), {}),
    "softplus": (_softplus, {}),
    "leakyrelu": (_leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (_thresholded_relu, {"alpha": 1.0}),
    "elu": (_elu, {"alpha": 1.0}),
    "affine": (_affine, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (_scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
}
# Whether each direction runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_OPERANDS = "input weights recurrence bias? sequence_lens? initial_h?"
_NOTE = "As in ONNX Runtime, the last state of a sequence of length 0 is zero."


@dataclass(frozen=True, slots=True)
class _Cell:
    """The parameters of one direction."""

    recurrence: Value  # [hidden, gates * hidden]
    late_bias: Value | None  # of the last gate, if it could not be added before the loop
    peepholes: Value | None
    activations: Sequence[_Activation]

    def gate(self, t: Translation, activation: int, x: Value) -> Value:
        if (clip := t.real("clip", math.inf)) != math.inf:
            x = t.op("clamp", x, low=-clip, high=clip)
        return self.activations[activation](t.builder, x)


class _Kind(NamedTuple):
    gates: int
    activations: tuple[str, ...]
    # From the cell, the input's product and the state to the next state.
    step: Callable[..., list[Value]]


@onnx_op("RNN", _OPERANDS, _NOTE)
def rnn(t: Translation, *operands: Value | None) -> list[Value | None]:
    return _recur(t, _Kind(1, ("Tanh",), _rnn_step), operands[:5], operands[5:])


@onnx_op("GRU", _OPERANDS, _NOTE)
def gru(t: Translation, *operands: Value | None) -> list[Value | None]:
    return _recur(t, _Kind(3, ("Sigmoid", "Tanh"), _gru_step), operands[:5], operands[5:])


@onnx_op("LSTM", f"{_OPERANDS} initial_c? peepholes?", f"{_NOTE} `clip` applies to the four gates.")
def lstm(t: Translation, *operands: Value | None) -> list[Value | None]:
    kind = _Kind(4, ("Sigmoid", "Tanh", "Tanh"), _lstm_step)
    return _recur(t, kind, operands[:5], operands[5:7], peepholes=operands[7])


def _rnn_step(t: Translation, cell: _Cell, sums: Value, hidden: Value) -> list[Value]:
    return [cell.gate(t, 0, product(t, hidden, cell.recurrence, sums))]


def _gru_step(t: Translation, cell: _Cell, sums: Value, hidden: Value) -> list[Value]:
    b, size = t.builder, hidden.shape[1]
    (early_sums, late_sums), (early, late) = (
        (sliced(b, x, 1, 0, 2 * size), sliced(b, x, 1, 2 * size, size))
        for x in (sums, cell.recurrence)
    )
    update, reset = split(b, cell.gate(t, 0, product(t, hidden, early, early_sums)), 2)
    if t.integer("linear_before_reset", 0):
        remembered = t.op("mul", product(t, hidden, late, cell.late_bias), reset)
    else:
        remembered = product(t, t.op("mul", reset, hidden), late)
    candidate = cell.gate(t, 1, t.op("add", remembered, late_sums))
    return [
        t.op("add", t.op("mul", t.op("sub", 1, update), candidate), t.op("mul", update, hidden))
    ]


def _lstm_step(
    t: Translation, cell: _Cell, sums: Value, hidden: Value, memory: Value
) -> list[Value]:
    b = t.builder
    *gates, candidate = split(b, product(t, hidden, cell.recurrence, sums), 4)

    def gate(index: int, seen: Value) -> Value:
        if not cell.peepholes:
            return cell.gate(t, 0, gates[index])
        peep = t.op("mul", seen, split(b, cell.peepholes, 3)[index])
        return cell.gate(t, 0, t.op("add", gates[index], peep))

    admit = gate(0, memory)
    keep = t.op("sub", 1, admit) if t.integer("input_forget", 0) else gate(2, memory)
    memory = t.op("add", t.op("mul", keep, memory), t.op("mul", admit, cell.gate(t, 1, candidate)))
    return [t.op("mul", gate(1, memory), cell.activations[2](b, memory)), memory]


def _recur(
    t: Translation,
    kind: _Kind,
    operands: Sequence[Value | None],
    initials: Sequence[Value | None],
    peepholes: Value | None = None,
) -> list[Value | None]:
    b, (x, weights, recurrence, bias, lengths) = t.builder, operands
    assert x and weights and recurrence
    check_floats(x, weights, recurrence, bias, peepholes, *initials)
    check_rank("the input", x.type, 3)
    check_rank("the recurrence", recurrence.type, 3)
    directions, batch_first = (
        _DIRECTIONS[t.choice("direction", _DIRECTIONS)],
        t.integer("layout", 0),
    )
    layout = (1, 0, 2) if batch_first else (0, 1, 2)
    inputs = b.transpose(widened(b, x), layout)
    (steps, batch, depth), count = inputs.shape, len(directions)
    size = t.integer("hidden_size", recurrence.shape[2])
    width = kind.gates * size
    check_shape("weights", weights, count, width, depth)
    check_shape("recurrence", recurrence, count, width, size)
    check_shape("bias", bias, count, 2 * width)
    check_shape("peepholes", peepholes, count, 3 * size)
    for initial in initials:
        check_shape("initial state", initial, *((count, batch, size)[axis] for axis in layout))
    lengths = lengths and _checked_lengths(b, lengths, steps, batch)
    zeros = filled(b, 0, inputs.dtype, (count, batch, size))
    starts = [b.transpose(widened(b, each), layout) if each else zeros for each in initials]
    activations, runs = _activations(t, kind.activations, count), []
    for index, backwards in enumerate(directions):
        own = functools.partial(_of_direction, b, index)
        early_bias, late_bias = _biases(t, own(bias), size) if bias else (None, None)
        cell = _Cell(
            swapped(b, own(recurrence)), late_bias, peepholes and own(peepholes), activations[index]
        )
        sums = product(t, inputs, swapped(b, own(weights)), early_bias)
        runs.append(_run(t, kind, cell, sums, list(map(own, starts)), lengths, backwards))
    histories, *states = zip(*runs, strict=True)
    y = None
    if t.wants(0):
        y = joined(b, [b.reshape(each, (steps, 1, batch, size)) for each in histories], 1)
        y = b.transpose(y, (2, 0, 1, 3)) if batch_first else y
    last = [b.transpose(b.reshape(joined(b, each, 0), zeros.shape), layout) for each in states]
    return [each and b.cast(each, x.dtype) for each in (y, *last)]


def _run(
    t: Translation,
    kind: _Kind,
    cell: _Cell,
    sums: Value,
    start: Sequence[Value],
    lengths: Value | None,
    backwards: bool,
) -> list[Value]:
    """All the hidden states, if they are wanted, and then the last state.

    Beyond the end of its sequence a state stands still, and the output is zero.
    """
    steps = sums.shape[0]

    def turn(b: Builder, index: Value, history: Value, *state: Value) -> list[Value]:
        time = b.op("sub", steps - 1, index) if backwards else index
        following = kind.step(t.inside(b), cell, row(b, sums, time), *state)
        output = following[0]
        if lengths:
            where_running = functools.partial(b.op, "select", b.op("greater", lengths, time))
            output, following = where_running(output, 0), list(map(where_running, following, state))
        return [with_row(b, history, time, output) if t.wants(0) else history, *following]

    empty = filled(t.builder, 0, sums.dtype, (steps if t.wants(0) else 1, *start[0].shape))
    history, *last = for_loop(t.builder, steps, [empty, *start], turn)
    if lengths:
        last = [t.op("select", t.op("greater", lengths, 0), each, 0) for each in last]
    return [history, *last]


def _of_direction(b: Builder, index: int, x: Value) -> Value:
    """A matrix, which for vectors has one row."""
    chosen = widened(b, sliced(b, x, 0, index, 1))
    return b.reshape(chosen, chosen.shape[-2:])


def _biases(t: Translation, both: Value, size: int) -> tuple[Value, Value | None]:
    """What is added to the input's product, and what a GRU's reset gate must scale."""
    b = t.builder
    first, second = split(b, both, 2)
    if first.shape[1] != 3 * size or not t.integer("linear_before_reset", 0):
        return t.op("add", first, second), None
    early = t.op("pad", sliced(b, second, 1, 0, 2 * size), 0, padding=((0, 0), (0, size)))
    return t.op("add", first, early), sliced(b, second, 1, 2 * size, size)


def _checked_lengths(b: Builder, lengths: Value, steps: int, batch: int) -> Value | None:
    """As an int32 column, or None if all the sequences are known to be whole."""
    check_elements("the sequence_lens", lengths.dtype, INTEGERS)
    check_shape("sequence_lens", lengths, batch)
    if lengths.data is not None and (lengths.data == steps).all():
        return None
    wide = lengths if lengths.dtype == INT32 else b.cast(lengths, INT64)
    fit = b.op("equal", b.op("clamp", wide, low=0, high=steps), wide)
    b.results("check", fit, message=f"sequence_lens must be from 0 to {steps}")
    return b.reshape(b.cast(wide, INT32), (batch, 1))


def _activations(t: Translation, defaults: tuple[str, ...], count: int) -> list[list[_Activation]]:
    """Those of each direction. Each takes the next alpha and beta only if it has a use for them."""
    names, each = t.texts("activations", defaults * count), len(defaults)
    if len(names) not in (each * count, each * 2):
        raise GraphError(f"it needs {each * count} activations, but has {len(names)}")
    if not t.real("clip", 0.0) >= 0:
        raise GraphError(f"clip cannot be {t.real('clip'):g}")
    given = {name: iter(t.reals(f"activation_{name}", ())) for name in ("alpha", "beta")}
    functions: list[_Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"with the activation {name!r}")
        function, parameters = _ACTIVATIONS[name.lower()]
        values = {key: next(given[key], default) for key, default in parameters.items()}
        functions.append(functools.partial(function, **values))
    return [functions[index * each : (index + 1) * each] for index in range(count)]
