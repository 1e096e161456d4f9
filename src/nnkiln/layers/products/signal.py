"""The Fourier transform of real signals."""

from __future__ import annotations

import math

from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import UINT32, UINT64
from nnkiln.layers.common.axes import check_shape
from nnkiln.layers.common.rows import fitted
from nnkiln.layers.table import Layer, Operand, layer_op


@layer_op("RFFT2D", "input fft_length", ["float32 int32 -> complex64"])
def rfft_2d(layer: Layer, x: Operand, fft_length: Operand) -> Value:
    b = layer.builder
    if len(x.shape) < 2:
        raise GraphError(f"the input must have at least 2 axes, but its shape is {list(x.shape)}")
    check_shape(fft_length, 2)
    height, width = lengths = fft_length.constant().tolist()
    if any(length < 1 or length.bit_count() != 1 for length in lengths):
        raise GraphError(f"fft_length is {lengths}; both must be powers of two")
    planes = b.reshape(x.value, (math.prod(x.shape[:-2]), *x.shape[-2:]))
    spectrum = b.results("rfft2d", fitted(b, fitted(b, planes, 1, height), 2, width))
    real, imag = (b.cast(b.op("bitcast", part, dtype=UINT32), UINT64) for part in spectrum)
    joined = b.op("bitwise_or", real, b.op("logical_left_shift", imag, 32))
    return b.reshape(joined, (*x.shape[:-2], height, width // 2 + 1))
