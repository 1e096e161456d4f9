"""Fourier transforms, and the windows and filter banks that go with them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.checks import NUMBERS, check_elements, check_rank
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.operand_checks import check_floats, check_shape
from nnkiln.formats.onnx.tensors import element_type
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import Array, TensorType, is_integer
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.common.floats import widened
from nnkiln.layers.common.rows import fitted, positions
from nnkiln.layers.scope import check_size
from nnkiln.passes.expansions.fourier import transform

# A wild number in a file must not make a small model ask for a table of gigabytes.
_LARGEST_TABLE = 2**24


@onnx_op("DFT", "input dft_length? axis?", note="Any length takes O(n log n) steps.")
def dft(t: Translation, x: Value, dft_length: Value | None, axis_operand: Value | None) -> Value:
    b, inverse, onesided = t.builder, t.integer("inverse", 0), t.integer("onesided", 0)
    parts = _parts(b, x)
    axis = t.integer("axis", 1 if t.opset < 20 else -2)
    axis = resolve_axis(_integer(t, axis_operand, "axis") if axis_operand else axis, x.shape)
    if axis == len(x.shape) - 1:
        raise GraphError("the last axis holds the parts of a number, and cannot be transformed")
    order = [each for each in range(len(x.shape) - 1) if each != axis] + [axis]
    parts, last = [b.transpose(each, order) for each in parts], len(order) - 1
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = _positive(
        "dft_length", _integer(t, dft_length, "dft_length") if dft_length else length
    )
    _check_table(length)
    if inverse and onesided:
        parts = [_real_signal(b, parts, length)]
    elif inverse:
        parts = transform(b, [fitted(b, each, last, length) for each in parts], 1, length)
    else:
        parts = _spectrum(b, [fitted(b, each, last, length) for each in parts], onesided)
    if inverse:
        parts = [t.op("divide", each, length) for each in parts]
    restored = [b.transpose(each, np.argsort(order).tolist()) for each in parts]
    return b.cast(_interleaved(b, restored), x.dtype)


@onnx_op("STFT", "signal frame_step window? frame_length?")
def stft(
    t: Translation, x: Value, frame_step: Value, window: Value | None, frame_length: Value | None
) -> Value:
    b = t.builder
    check_floats(x, window)
    # PyTorch's exporter leaves out the last axis of a real signal.
    x = b.reshape(x, (*x.shape, 1)) if len(x.shape) == 2 else x
    check_rank("the signal", x.type, 3)
    step = _positive("frame_step", _integer(t, frame_step, "frame_step"))
    length = window.type.size if window else x.shape[1]
    length = _integer(t, frame_length, "frame_length") if frame_length else length
    check_shape("window", window, length)
    if _positive("frame_length", length) > x.shape[1]:
        raise GraphError(f"a frame of {length} samples does not fit a signal of {x.shape[1]}")
    frames = [_frames(b, each, length, step) for each in _parts(b, x)]
    if window:
        frames = [t.op("mul", each, widened(b, window)) for each in frames]
    return b.cast(_interleaved(b, _spectrum(b, frames, t.integer("onesided", 1))), x.dtype)


@onnx_op("HannWindow", "size")
def hann_window(t: Translation, size: Value) -> Value:
    return _sum_of_cosines(t, size, 0.5, -0.5)


@onnx_op("HammingWindow", "size")
def hamming_window(t: Translation, size: Value) -> Value:
    alpha, beta = (25 / 46, 21 / 46) if t.opset < 29 else (0.54, 0.46)
    return _sum_of_cosines(t, size, t.real("alpha", alpha), -t.real("beta", beta))


@onnx_op("BlackmanWindow", "size")
def blackman_window(t: Translation, size: Value) -> Value:
    return _sum_of_cosines(t, size, 0.42, -0.5, 0.08)


@onnx_op("MelWeightMatrix", "num_mel_bins dft_length sample_rate lower_edge upper_edge")
def mel_weight_matrix(
    t: Translation, bands: Value, dft_length: Value, sample_rate: Value, lower: Value, upper: Value
) -> Value:
    """Triangles whose corners are whole frequency bins, evenly spaced in mels."""
    count, length, rate = (
        _positive(role, _integer(t, x, role))
        for x, role in ((bands, "num_mel_bins"), (dft_length, "dft_length"), (sample_rate, "rate"))
    )
    edges = np.array([_number(t, lower, "lower_edge"), _number(t, upper, "upper_edge")], float)
    if not 0 <= edges[0] <= edges[1] <= rate / 2:
        raise GraphError(f"the edges {edges.tolist()} must rise from 0 to at most {rate / 2:g} Hz")
    _check_table(count * (length // 2 + 1))
    low, high = np.log1p(edges / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, count + 2, endpoint=False))
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, np.newaxis]
    peaks = corners[1:-1]
    widths = np.where(bins < peaks, peaks - corners[:-2], corners[2:] - peaks)
    return _as_output(t, np.maximum(1 - np.abs(bins - peaks) / np.maximum(widths, 1), 0))


def _parts(b: Builder, x: Value) -> list[Value]:
    """The real one, and the imaginary one if there is any."""
    check_floats(x)
    if len(x.shape) < 2 or x.shape[-1] not in (1, 2):
        raise GraphError(f"the input must end in an axis of 1 or 2 parts, but is {x.type}")
    x, last = widened(b, x), len(x.shape) - 1
    return [b.reshape(sliced(b, x, last, index, 1), x.shape[:-1]) for index in range(x.shape[-1])]


def _interleaved(b: Builder, parts: Sequence[Value]) -> Value:
    shape = parts[0].shape
    return b.op("concat", *(b.reshape(each, (*shape, 1)) for each in parts), axis=len(shape))


def _spectrum(b: Builder, parts: Sequence[Value], onesided: int) -> list[Value]:
    if onesided and len(parts) == 2:
        raise GraphError("a complex signal has no one-sided spectrum")
    length = parts[0].shape[-1]
    return transform(b, parts, -1, length // 2 + 1 if onesided else length)


def _real_signal(b: Builder, parts: Sequence[Value], length: int) -> Value:
    """A frequency and its missing mirror image add up to twice its real part."""
    last, kept = len(parts[0].shape) - 1, length // 2 + 1
    halves = [fitted(b, fitted(b, each, last, kept), last, length) for each in parts]
    counts = constant(np.where(2 * np.arange(length) % length, 2, 1), parts[0].dtype)
    return transform(b, [b.op("mul", each, counts) for each in halves], 1, length)[0]


def _frames(b: Builder, signals: Value, length: int, step: int) -> Value:
    """[batch, frames, length], gathered in the longest blocks that all frames are made of."""
    (batch, samples), block = signals.shape, math.gcd(length, step)
    count, blocks = (samples - length) // step + 1, samples // block
    check_size(TensorType(signals.dtype, (batch, count, length)), "tensor of frames")
    if count == 1 or step == length:
        return b.reshape(sliced(b, signals, 1, 0, count * length), (batch, count, length))
    starts = b.op("mul", b.reshape(positions(b, count), (count, 1)), step // block)
    indices = b.op("add", starts, positions(b, length // block))
    indices = b.op("tile", b.reshape(indices, (1, indices.type.size)), multiples=(batch, 1))
    rows = b.reshape(sliced(b, signals, 1, 0, blocks * block), (batch, blocks, block))
    return b.reshape(b.op("gather", rows, indices), (batch, count, length))


def _sum_of_cosines(t: Translation, size: Value, *coefficients: float) -> Value:
    if (length := _integer(t, size, "size")) < 0:
        raise GraphError(f"a window cannot have the size {length}")
    _check_table(length)
    period = length if t.integer("periodic", 1) else length - 1
    angles = 2 * np.pi * np.arange(length) / max(period, 1)
    return _as_output(t, np.cos(np.outer(angles, range(len(coefficients)))) @ coefficients)


def _as_output(t: Translation, table: Array) -> Value:
    dtype = element_type(t.integer("output_datatype", 1))
    check_elements("the output", dtype, NUMBERS)
    return t.op("cast", constant(table), dtype=dtype, rounding="truncate")


def _check_table(size: int) -> None:
    if size > _LARGEST_TABLE:
        raise UnsupportedError(f"with over {_LARGEST_TABLE:,} elements")


def _number(t: Translation, x: Value, role: str) -> float:
    if x.type.size != 1:
        raise GraphError(f"the {role} must be one number, but is {x.type}")
    number: float = t.known(x, role).item()
    return number


def _integer(t: Translation, x: Value, role: str) -> int:
    if not is_integer(x.dtype):
        raise GraphError(f"the {role} must be an integer, but is {x.type}")
    return int(_number(t, x, role))


def _positive(role: str, number: int) -> int:
    if number < 1:
        raise GraphError(f"the {role} is {number}; it must be at least 1")
    return number
