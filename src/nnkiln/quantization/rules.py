"""What TFLite's quantisation specification and its reference kernels demand of each operator.

Every float32 operand and result of an operator in the table is an activation, unless its row names
it as the weights or the bias. An operator without a row stays float.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nnkiln.ir.graph import ABSENT, Node, Value
from nnkiln.ir.types import FLOAT32, INT8, INT16, DType, Quantization


@dataclass(frozen=True, slots=True)
class Product:
    """The positions of a layer's operands. The weights have a scale for each index along `axis`."""

    input: int = 0
    weights: int = 1
    bias: int = 2
    axis: int = 0

    def bias_of(self, node: Node) -> Value | None:
        given = node.inputs[self.bias] if self.bias < len(node.inputs) else ABSENT
        return None if given is ABSENT else given


@dataclass(frozen=True, slots=True)
class Rule:
    dtypes: tuple[DType, ...] = (INT8, INT16)
    product: Product | None = None
    # The kernel moves or compares stored integers, so all its activations have one scale.
    shares_scale: bool = False
    # The kernel ignores or refuses any other scale and zero point of its result.
    fixed: Mapping[DType, Quantization] = field(default_factory=dict)
    # Constant operands have the zero point 0, and this type if it is not the activations'.
    symmetric_constants: bool = False
    constant_dtype: DType | None = None
    # The kernel's multiplier overflows if the result's scale is further below an operand's.
    most_refinement: float | None = None
    int16_options: Mapping[str, Any] = field(default_factory=dict)


def _fixed(scale: float, zero_point: int, has_int16: bool = True) -> Rule:
    fixed = {INT8: Quantization((scale,), (zero_point,))}
    if has_int16:
        fixed[INT16] = Quantization((2**-15,), (0,))
    return Rule(tuple(fixed), fixed=fixed)


def _rows(ops: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(ops.split(), rule)


_ONLY_INT8 = (INT8,)
RULES: dict[str, Rule] = {
    "CONV_2D": Rule(product=Product()),
    "DEPTHWISE_CONV_2D": Rule(product=Product(axis=3)),
    "FULLY_CONNECTED": Rule(product=Product()),
    "TRANSPOSE_CONV": Rule(product=Product(input=2, bias=3)),
    "BATCH_MATMUL": Rule(symmetric_constants=True),
    "PRELU": Rule(symmetric_constants=True, constant_dtype=INT8),
    **_rows("ADD SUB", Rule(most_refinement=2**13, int16_options={"pot_scale_int16": False})),
    "HARD_SWISH": Rule(_ONLY_INT8, most_refinement=2**6),
    **_rows("SOFTMAX LOGISTIC", _fixed(1 / 256, -128)),
    "TANH": _fixed(1 / 128, 0),
    "L2_NORMALIZATION": _fixed(1 / 128, 0, has_int16=False),
    "LOG_SOFTMAX": _fixed(16 / 256, 127, has_int16=False),
    **_rows("ABS EXP GELU LEAKY_RELU LOG MEAN MUL RELU RELU6 RSQRT SHAPE SQRT SUM", Rule()),
    **_rows("ARG_MAX ARG_MIN ELU RELU_0_TO_1 RELU_N1_TO_1 SQUARED_DIFFERENCE", Rule(_ONLY_INT8)),
    **_rows(
        """AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION EXPAND_DIMS GATHER GATHER_ND
        MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE
        RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND
        SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE UNPACK""",
        Rule(shares_scale=True),
    ),
    **_rows("DEPTH_TO_SPACE SPACE_TO_DEPTH", Rule(_ONLY_INT8, shares_scale=True)),
}

# These have integer kernels, which are not fit to stand for the float ones.
UNFIT: dict[str, str] = {
    "DIV": "its integer kernel fails on a divisor that rounds to 0",
    **dict.fromkeys(
        ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
        "its integer kernel rounds both sides to 256ths",
    ),
    **dict.fromkeys(
        ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"), "its inner tensors are not calibrated"
    ),
}


def floats(values: tuple[Value, ...]) -> list[Value]:
    return [x for x in values if x.dtype == FLOAT32]


def activations(node: Node) -> list[Value]:
    """The float operands that are not constants."""
    return [x for x in floats(node.inputs) if x.data is None]
