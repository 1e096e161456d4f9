"""Fourier transforms, windows and the mel filter bank."""

import numpy as np
import pytest

import nnkiln
from support.onnx_models import Stored, agrees, in_evaluator, one_node, ours


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def number(value, dtype=np.int64):
    return Stored(np.array(value, dtype))


@pytest.mark.parametrize("length", [1, 7, 400, 2 * 131, 521])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 1), (2, 1, 0), (2, 1, 1)])
def test_dft_of_any_length(length, parts, inverse, onesided):
    attrs = {"inverse": inverse, "onesided": onesided, "engine": in_evaluator}
    agrees("DFT", normal(2, 300, parts), number(length), **attrs)


def test_dft_along_another_axis():
    agrees("DFT", normal(2, 6, 3, 1), opset=17)
    agrees("DFT", normal(5, 2, 3, 2), None, number(0), engine=in_evaluator)


@pytest.mark.parametrize(("length", "step"), [(400, 160), (9, 4), (16, 16), (6, 300)])
def test_stft(length, step):
    agrees("STFT", normal(2, 1001, 1), number(step), Stored(normal(length)), engine=in_evaluator)


def test_stft_of_a_complex_signal():
    operands = normal(1, 40, 2), number(3), None, number(8)
    agrees("STFT", *operands, onesided=0, engine=in_evaluator)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, periodic):
    agrees(op, np.array(11), periodic=periodic)


@pytest.mark.parametrize(("bands", "length"), [(80, 400), (40, 512), (13, 31)])
def test_mel_weight_matrix(bands, length):
    edges = number(20, np.float32), number(7600, np.float32)
    agrees("MelWeightMatrix", number(bands), number(length), number(16000), *edges)


def test_a_frame_must_fit_the_signal():
    with pytest.raises(nnkiln.Error, match="a frame of 9 samples"):
        ours(*one_node("STFT", normal(1, 8, 1), np.array(2), None, np.array(9)))
