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


_SECOND_WITH_INT8 = "CONCATENATION MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL PAD PADV2 RELU SLICE SUB"
_VERSIONS: dict[str, dict[int, _Test]] = {
    **{op: {2: _takes("int8")} for op in _SECOND_WITH_INT8.split()},
    "ADD": {2: _takes("int8"), 4: _takes("int64")},
    "BATCH_MATMUL": {2: _takes("int8")},
    "BROADCAST_TO": {2: lambda _: True},
    "CONV_2D": {3: _takes("int8"), 6: _has_groups},
    "DEPTHWISE_CONV_2D": {2: _is_dilated, 3: _takes("int8")},
    "DEQUANTIZE": {2: _takes("int8"), 3: _takes("int16"), 5: _has_channel_scales},
    "FULLY_CONNECTED": {4: _takes("int8"), 5: lambda node: bool(node.attrs.get("keep_num_dims"))},
    "GATHER": {6: lambda node: node.inputs[1].dtype.name == "int16"},
    "QUANTIZE": {2: lambda node: node.output.dtype.name == "int16", 3: _has_channel_scales},
    "TRANSPOSE": {
        2: _takes("int8"),
        3: _takes("bool"),
        4: _has_rank(5),
        5: _takes("int16"),
        6: _has_rank(6),
    },
    "TRANSPOSE_CONV": {3: lambda node: node.inputs[3:] not in ((), (ABSENT,)), 4: _is_activated},
}


def with_version(node: Node) -> Node:
    """A copy of a node of the file never gets a lower version than it had."""
    needed = [version for version, test in _VERSIONS.get(node.op, {}).items() if test(node)]
    version = max([*needed, node.attrs.get("operator_version", 1)])
    return (
        node if version == 1 else replace(node, attrs={**node.attrs, "operator_version": version})
    )
