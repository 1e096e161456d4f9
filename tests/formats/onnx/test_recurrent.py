"""RNN, GRU and LSTM."""

import numpy as np
import pytest

import nnkiln
from support.onnx_models import Stored, agrees, in_runtime, matches, one_node, ours
from support.targets import TARGETS

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, DEPTH, HIDDEN = 4, 3, 2, 5


def operands(op, directions=1, lengths=None):
    random, width = np.random.default_rng(GATES[op]), GATES[op] * HIDDEN

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    shapes = (width, DEPTH), (width, HIDDEN), (2 * width,)
    weights = [Stored(normal(directions, *shape)) for shape in shapes]
    states = [normal(directions, BATCH, HIDDEN) for _ in range(1 + (op == "LSTM"))]
    peepholes = [Stored(normal(directions, 3 * HIDDEN))] if op == "LSTM" else []
    lengths = lengths and np.array(lengths, np.int32)
    return [normal(STEPS, BATCH, DEPTH), *weights, lengths, *states, *peepholes]


def options(op):
    return {"hidden_size": HIDDEN, "outputs": 2 + (op == "LSTM")}


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("RNN", {"clip": 0.5}),
        ("GRU", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_both_directions_with_lengths(op, attrs):
    agrees(op, *operands(op, 2, [4, 0, 2]), direction="bidirectional", **options(op), **attrs)


@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        (["HardSigmoid", "Softsign", "ScaledTanh"], [0.3, 0.5], [0.4, 2.0]),
        (["Sigmoid", "LeakyRelu", "Elu"], [0.1, 0.7], [0.0]),
        (["Softsign", "Softplus", "Affine"], [0.2], [0.1]),
        (["Tanh", "ThresholdedRelu", "Relu"], [0.3], [0.0]),
    ],
)
def test_activations(names, alphas, betas):
    attrs = {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
    agrees("LSTM", *operands("LSTM"), direction="reverse", **options("LSTM"), **attrs)


def test_the_batch_may_come_first():
    time_first = operands("GRU", 2)
    attrs = {"direction": "bidirectional", **options("GRU")}
    y, last = in_runtime(*one_node("GRU", *time_first, **attrs))
    swapped = [x.swapaxes(0, 1) if isinstance(x, np.ndarray) else x for x in time_first]
    expected = [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)]
    matches(*one_node("GRU", *swapped, layout=1, **attrs), lambda *_: expected)


@pytest.mark.parametrize("target", TARGETS)
def test_lengths_are_checked(target):
    with pytest.raises(nnkiln.Error, match="sequence_lens must be from 0 to 4"):
        ours(*one_node("RNN", *operands("RNN", 1, [1, 5, 1]), **options("RNN")), target)
