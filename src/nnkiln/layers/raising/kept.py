"""Fits the layer ops that lowering has kept to what LiteRT's kernels take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import ABSENT, Node, Value, constant
from nnkiln.ir.types import FLOAT32, INT8, INT32, UINT8, DType, Quantization, TensorType, limits
from nnkiln.layers.blockers import blockers_of
from nnkiln.layers.raising.raiser import Raiser, held_type, signed

# The options that a file stores for an op, or None if it has no such op.
StoredOptions: TypeAlias = Callable[[str], Collection[str] | None]

_PLAIN_TYPES = ("float32", "int32", "int64", "bool")
_DIFFERING_BETWEEN_KERNELS = ("LOCAL_RESPONSE_NORMALIZATION",)
_OF_ANY_RANK = "CONV_3D CONV_3D_TRANSPOSE DEQUANTIZE GELU HARD_SWISH MEAN QUANTIZE SOFTMAX"
# The positions of the input and the bias, and the filter's axis of output channels.
_PRODUCTS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}
# LiteRT's other kernels prescribe their results' scales.
_WITH_ANY_SCALES = (
    *_PRODUCTS,
    "ADD",
    "SUB",
    "MUL",
    "BATCH_MATMUL",
    "MEAN",
    "QUANTIZE",
    "DEQUANTIZE",
)
# A file does without these options, which decide only how results are rounded.
_DROPPED = ("rounding", "precise_near_zero")


def is_writable(layer: Node, stored_options: StoredOptions) -> bool:
    """If it is not, its core ops are raised instead."""
    stored, tensors = stored_options(layer.op), [x.type for x in (*layer.inputs, *layer.outputs)]
    if layer.op in _DIFFERING_BETWEEN_KERNELS:
        return False
    if stored is None or any(x and k not in (*stored, *_DROPPED) for k, x in layer.attrs.items()):
        return False
    if any(not x.type.size for x in (*layer.inputs, *layer.outputs) if x is not ABSENT):
        return False
    if max(len(x.shape) for x in tensors) > 4 and layer.op not in _OF_ANY_RANK.split():
        return False
    if all(x.dtype.name in _PLAIN_TYPES for x in tensors):
        return not any(blockers_of(layer, set()))
    widths = (1, 2) if layer.op in ("QUANTIZE", "DEQUANTIZE") else (1,)
    return all(
        x.dtype.name in _PLAIN_TYPES
        or (
            x.quantization
            and x.dtype.name in ("int8", "uint8", "int16")
            and x.dtype.itemsize in widths
        )
        for x in tensors
    )


def core_operands(node: Node) -> list[tuple[Value, Quantization | None]]:
    """The operands of a composite's layer op in the core graph, each with its scale."""
    computed = iter(node.inputs)
    return [
        (next(computed) if x.data is None else x, x.type.quantization)
        for x in node.attrs["layer"].inputs
    ]


def raise_kept(r: Raiser, node: Node) -> Sequence[Value]:
    layer, cores = node.attrs["layer"], core_operands(node)
    attrs = {name: x for name, x in layer.attrs.items() if name not in _DROPPED}
    is_unsigned = layer.op in _PRODUCTS and _needs_unsigned(*cores[1])

    def held(dtype: DType, quantization: Quantization | None) -> DType:
        if is_unsigned and quantization and dtype.itemsize == 1:
            return UINT8
        return signed(dtype, quantization)

    operands = [
        r.scaled(x, scale, held(x.dtype, scale)) if scale else r.plain(x) for x, scale in cores
    ]
    tensors = [
        held_type(y.dtype, y.shape, y.type.quantization, held(y.dtype, y.type.quantization))
        for y in layer.outputs
    ]
    if layer.op in _PRODUCTS:
        _fit_weights(layer.op, operands, None if is_unsigned else _symmetric(*cores[1]))
    if layer.op == "DEPTHWISE_CONV_2D":
        attrs["depth_multiplier"] = operands[1].shape[3] // operands[0].shape[3]
    if layer.op in _WITH_ANY_SCALES or not any(tensor.quantization for tensor in tensors):
        return r.results(layer.op, tensors, *operands, **attrs)
    reals = [r.map("DEQUANTIZE", x, dtype=FLOAT32) if x.type.quantization else x for x in operands]
    floats = [TensorType(FLOAT32, y.shape) if y.quantization else y for y in tensors]
    results = zip(r.results(layer.op, floats, *reals, **attrs), tensors, strict=True)
    return [r.op("QUANTIZE", tensor, y) if tensor.quantization else y for y, tensor in results]


def _symmetric(weights: Value, quantization: Quantization | None) -> Value | None:
    """Constant weights as int8 with zero points of 0, if they fit."""
    if quantization is None or weights.data is None:
        return None
    along = [-1 if axis == quantization.axis else 1 for axis in range(len(weights.shape))]
    centred = weights.data.astype(INT32) - np.reshape(quantization.zero_points, along)
    low, high = limits(INT8)
    if centred.min() < low or centred.max() > high:
        return None
    zero_points = (0,) * len(quantization.scales)
    return constant(centred, INT8, weights.name, replace(quantization, zero_points=zero_points))


def _needs_unsigned(weights: Value, quantization: Quantization | None) -> bool:
    """Only LiteRT's uint8 kernels take a zero point for the weights, and only one scale."""
    if quantization is None or _symmetric(weights, quantization):
        return False
    if set(quantization.zero_points) == {0 if weights.dtype == INT8 else 128}:
        return False
    if quantization.per_channel:
        raise UnsupportedError("weights with a scale for each channel and zero points other than 0")
    return True


def _fit_weights(op: str, operands: list[Value], symmetric: Value | None) -> None:
    """Engines want a bias, and that of integers must state the scale of the sums."""
    first, last, axis = _PRODUCTS[op]
    operands += [ABSENT] * (last + 1 - len(operands))
    weights = operands[1] = symmetric or operands[1]
    x, bias = operands[first].type.quantization, operands[last]
    if bias is ABSENT:
        bias = constant(np.zeros(weights.shape[axis]), INT32 if x else FLOAT32)
    if x and weights.type.quantization and bias.data is not None:
        scales = np.array(weights.type.quantization.scales, FLOAT32) * np.float32(x.scales[0])
        sums = Quantization(tuple(scales.tolist()), (0,) * scales.size)
        bias = constant(np.resize(bias.data, weights.shape[axis]), None, bias.name, sums)
    operands[last] = bias
