"""The least version of an operator that has the features which rewrites give to nodes.

An older runtime reads the version, and refuses the model rather than ignoring the feature.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from nnkiln.ir.graph import ABSENT, Node

_Test: TypeAlias = Callable[[Node], bool]


def _takes(dtype: str) -> _Test:
    return lambda node: node.inputs[0].dtype.name == dtype


def _has_rank(least: int) -> _Test:
    return lambda node: any(len(x.shape) >= least for x in node.inputs)


def _is_activated(node: Node) -> bool:
    return bool(node.attrs.get("fused_activation_function", "NONE") != "NONE")


def _has_channel_scales(node: Node) -> bool:
    tensors = (node.inputs[0].type, node.output.type)
    return any(each.quantization and each.quantization.per_channel for each in tensors)


def _has_groups(node: Node) -> bool:
    return node.inputs[0].shape[-1:] != node.inputs[1].shape[-1:]


def _is_dilated(node: Node) -> bool:
    return any(node.attrs.get(f"dilation_{letter}_factor", 1) > 1 for letter in "hw")


def _is_hybrid(node: Node) -> bool:
    return node.outputs[0].dtype.name == "float32" and _has_int8_weights(node)


def _has_int8_weights(node: Node) -> bool:
    return any(x.dtype.name == "int8" for x in node.inputs[1:3])


def _is_hybrid_per_channel(node: Node) -> bool:
    quantization = node.inputs[1].type.quantization
    return _is_hybrid(node) and bool(quantization and quantization.per_channel)


def _is_hybrid_asymmetric(node: Node) -> bool:
    return _is_hybrid(node) and bool(node.attrs.get("asymmetric_quantize_inputs"))


def _has_any_int16_scales(node: Node) -> bool:
    return _takes("int16")(node) and not node.attrs.get("pot_scale_int16", True)


def _scales_up(node: Node) -> bool:
    first, second, result = (x.type.quantization for x in (*node.inputs, node.output))
    if not (first and second and result):
        return False
    return first.scales[0] * second.scales[0] >= result.scales[0]


# The version that brought each type of data, which is the first operand but for these.
_DATA_POSITIONS = {"SELECT": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}
_TYPES = {
    "int8": {
        2: """ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION
        DEPTH_TO_SPACE DEQUANTIZE EXP GATHER GELU L2_NORMALIZATION LOG LOGISTIC LOG_SOFTMAX MAXIMUM
        MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6
        RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SELECT SLICE SOFTMAX SPACE_TO_BATCH_ND
        SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TOPK_V2
        TRANSPOSE TRANSPOSE_CONV UNPACK""",
        3: "BROADCAST_TO CONV_2D DEPTHWISE_CONV_2D REVERSE_V2 TILE",
        4: "FULLY_CONNECTED",
    },
    "int16": {
        2: "EXP LEAKY_RELU LOG SQRT TRANSPOSE_CONV",
        3: """ABS AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CONCATENATION DEQUANTIZE GATHER_ND
        LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT
        SOFTMAX TANH TOPK_V2""",
        4: """BATCH_TO_SPACE_ND CONV_2D GATHER MAXIMUM MINIMUM MUL RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_BATCH_ND SPLIT UNPACK""",
        5: "DEPTHWISE_CONV_2D TRANSPOSE",
        7: "FULLY_CONNECTED",
    },
    "float16": {3: "DEQUANTIZE"},
}
_FOR_TYPE = {
    (op, dtype): version
    for dtype, versions in _TYPES.items()
    for version, ops in versions.items()
    for op in ops.split()
}
_VERSIONS: dict[str, dict[int, _Test]] = {
    "ADD": {3: _has_any_int16_scales, 4: _takes("int64")},
    "BATCH_MATMUL": {4: _is_hybrid_asymmetric},
    "BROADCAST_TO": {2: lambda _: True},
    "CONV_2D": {2: _is_hybrid, 5: _is_hybrid_per_channel, 6: _has_groups},
    "DEPTHWISE_CONV_2D": {2: _is_dilated, 4: _is_hybrid, 6: _is_hybrid_per_channel},
    "DEQUANTIZE": {5: _has_channel_scales},
    "FULLY_CONNECTED": {
        3: _is_hybrid,
        5: lambda node: bool(node.attrs.get("keep_num_dims")),
        9: _is_hybrid_asymmetric,
        12: _is_hybrid_per_channel,
    },
    "GATHER": {6: lambda node: node.inputs[1].dtype.name == "int16"},
    "MUL": {3: _scales_up},
    "QUANTIZE": {2: lambda node: node.output.dtype.name == "int16", 3: _has_channel_scales},
    "SUB": {5: _has_any_int16_scales},
    "TRANSPOSE": {3: _takes("bool"), 4: _has_rank(5), 6: _has_rank(6)},
    "TRANSPOSE_CONV": {
        2: _has_int8_weights,
        3: lambda node: node.inputs[3:] not in ((), (ABSENT,)),
        4: _is_activated,
    },
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {2: _is_hybrid, 3: _is_hybrid_asymmetric},
}


def with_version(node: Node) -> Node:
    """A copy of a node of the file never gets a lower version than it had."""
    needed = [version for version, test in _VERSIONS.get(node.op, {}).items() if test(node)]
    data = node.inputs[_DATA_POSITIONS.get(node.op, 0) :][:1]
    needed += [_FOR_TYPE.get((node.op, x.dtype.name), 1) for x in data]
    version = max([*needed, node.attrs.get("operator_version", 1)])
    return (
        node if version == 1 else replace(node, attrs={**node.attrs, "operator_version": version})
    )
