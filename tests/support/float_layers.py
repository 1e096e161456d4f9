"""A small float model for each operator that can be quantised."""

import numpy as np

import nnkiln
from nnkiln.model import export
from nnkiln.quantization import STEPS
from nnkiln.targets.machine import Options
from support.tflite_models import Operator, Tensor, const, model

# The rewrite alone, without the steps that tune it.
PLAIN = {"calibration": "minmax", "skip": STEPS}
IMAGE = (1, 4, 6, 8)
SAME = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
_POOL = {"padding": "VALID", "stride_h": 2, "stride_w": 2, "filter_height": 2, "filter_width": 2}
_EDGES = [[0, 0], [1, 1], [2, 0], [0, 0]]


def real(shape=IMAGE, name=""):
    return Tensor("float32", shape, name=name)


def ints(data):
    return const(data, "int32")


def weights(*shape, axis=0, seed=0):
    """The channels differ in size, so that a scale along the wrong axis shows."""
    rng = np.random.default_rng([seed, *shape])
    sizes = np.linspace(0.3, 1, shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    return const(rng.uniform(-1, 1, shape) * sizes, "float32")


def layer(op, inputs, kind=None, results=None, **options):
    return Operator(op, inputs, results or [real()], kind, options)


def conv(x, name="", seed=0, **options):
    operands = [x, weights(8, 3, 3, 8, seed=seed), weights(8, seed=seed)]
    return layer("CONV_2D", operands, "Conv2D", [real(name=name)], **SAME, **options)


def file_of(quantized, format="tflite"):
    return b"".join(export(quantized, format, None, "litert", Options()).chunks)


def samples_for(data, count=3, low=-2.0, high=3.0):
    rng = np.random.default_rng(1)
    inputs = nnkiln.load(data).inputs
    return [
        tuple(
            rng.uniform(low, high, x.shape).astype(x.dtype)
            if x.dtype.kind == "f"
            else rng.integers(0, 2, x.shape).astype(x.dtype)
            for x in inputs
        )
        for _ in range(count)
    ]


def _each(ops, operands, kind=None, **options):
    return {op: layer(op, operands, kind, **options) for op in ops.split()}


def _operators():
    x, other, matrices = real(), real(), real((2, 5, 32))
    two = [real(), real()]
    index = [Tensor("int32")]
    bias = weights(16)
    return {
        "CONV_2D": layer("CONV_2D", [x, weights(16, 3, 3, 8), bias], "Conv2D", **SAME),
        "DEPTHWISE_CONV_2D": layer(
            "DEPTHWISE_CONV_2D",
            [x, weights(1, 8, 8, 16, axis=3), bias],
            "DepthwiseConv2D",
            depth_multiplier=2,
            **SAME,
        ),
        "FULLY_CONNECTED": layer("FULLY_CONNECTED", [x, weights(16, 96), None], "FullyConnected"),
        "TRANSPOSE_CONV": layer(
            "TRANSPOSE_CONV",
            [ints([1, 8, 12, 16]), weights(16, 3, 3, 8), x, bias],
            "TransposeConv",
            **SAME | {"stride_h": 2, "stride_w": 2},
        ),
        "BATCH_MATMUL": layer("BATCH_MATMUL", [matrices, weights(32, 32)], "BatchMatMul"),
        "PRELU": layer("PRELU", [x, weights(1, 1, 8, axis=2)]),
        "ADD": layer("ADD", [x, other], "Add", fused_activation_function="RELU"),
        "SUB": layer("SUB", [x, weights(8)], "Sub"),
        "MUL": layer("MUL", [x, other], "Mul"),
        **_each("MAXIMUM MINIMUM SQUARED_DIFFERENCE", [x, other]),
        **_each("ABS ELU EXP HARD_SWISH LOG LOGISTIC LOG_SOFTMAX RSQRT SQRT TANH", [x]),
        **_each("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1", [x]),
        "GELU": layer("GELU", [x], "Gelu"),
        "LEAKY_RELU": layer("LEAKY_RELU", [x], "LeakyRelu", alpha=0.2),
        "SOFTMAX": layer("SOFTMAX", [x], "Softmax", beta=1.0),
        "L2_NORMALIZATION": layer("L2_NORMALIZATION", [x], "L2Norm"),
        **_each("MEAN SUM REDUCE_MAX REDUCE_MIN", [x, ints([1])], "Reducer"),
        "SHAPE": layer("SHAPE", [x], "Shape", index, out_type="INT32"),
        "ARG_MAX": layer("ARG_MAX", [real((2, 3)), ints(1)], "ArgMax", index, output_type="INT32"),
        "ARG_MIN": layer("ARG_MIN", [real((2, 3)), ints(1)], "ArgMin", index, output_type="INT32"),
        "TOPK_V2": layer("TOPK_V2", [real((2, 3)), ints(2)], None, [real(), *index]),
        **_each("AVERAGE_POOL_2D MAX_POOL_2D", [x], "Pool2D", **_POOL),
        "BATCH_TO_SPACE_ND": layer(
            "BATCH_TO_SPACE_ND", [real((4, 2, 2, 3)), ints([2, 2]), ints([[0, 0], [0, 1]])]
        ),
        "SPACE_TO_BATCH_ND": layer("SPACE_TO_BATCH_ND", [x, ints([2, 2]), ints([[1, 1], [0, 2]])]),
        "DEPTH_TO_SPACE": layer("DEPTH_TO_SPACE", [x], "DepthToSpace", block_size=2),
        "SPACE_TO_DEPTH": layer("SPACE_TO_DEPTH", [x], "SpaceToDepth", block_size=2),
        "BROADCAST_TO": Operator("BROADCAST_TO", [x, ints([2, 4, 6, 8])], [real()], version=2),
        "CONCATENATION": layer(
            "CONCATENATION", [x, other, weights(1, 4, 6, 1)], "Concatenation", axis=3
        ),
        "PACK": layer("PACK", [x, other], "Pack", values_count=2, axis=1),
        "EXPAND_DIMS": layer("EXPAND_DIMS", [x, ints(1)]),
        "GATHER": layer("GATHER", [weights(32, 32), Tensor("int32", (5,))], "Gather"),
        "GATHER_ND": layer("GATHER_ND", [x, ints([[0, 1], [0, 3]])]),
        "MIRROR_PAD": layer("MIRROR_PAD", [x, ints(_EDGES)], "MirrorPad", mode="REFLECT"),
        "PAD": layer("PAD", [x, ints(_EDGES)]),
        "PADV2": layer("PADV2", [x, ints(_EDGES), const(4.5, "float32")]),
        "RESHAPE": layer("RESHAPE", [x, ints([24, 8])]),
        "RESIZE_BILINEAR": layer("RESIZE_BILINEAR", [x, ints([8, 12])], "ResizeBilinear"),
        "RESIZE_NEAREST_NEIGHBOR": layer(
            "RESIZE_NEAREST_NEIGHBOR", [x, ints([8, 12])], "ResizeNearestNeighbor"
        ),
        "REVERSE_V2": layer("REVERSE_V2", [x, ints([2])]),
        **_each("SELECT SELECT_V2", [Tensor("bool", IMAGE), x, other]),
        "SLICE": layer(
            "SLICE", [x, ints([0, 1, 2, 0]), ints([1, 2, 3, 8])], None, [real((1, 2, 3, 8))]
        ),
        "STRIDED_SLICE": layer(
            "STRIDED_SLICE", [x, ints([0] * 4), ints(IMAGE), ints([1, 2, 2, 1])], "StridedSlice"
        ),
        "SPLIT": layer("SPLIT", [ints(3), x], "Split", two, num_splits=2),
        "SPLIT_V": layer("SPLIT_V", [x, ints([3, 5]), ints(3)], "SplitV", two, num_splits=2),
        "UNPACK": layer("UNPACK", [matrices], "Unpack", two, num=2),
        "SQUEEZE": layer("SQUEEZE", [x], "Squeeze", squeeze_dims=[0]),
        "TILE": layer("TILE", [x, ints([1, 2, 1, 1])]),
        "TRANSPOSE": layer("TRANSPOSE", [x, ints([0, 3, 1, 2])]),
        "EMBEDDING_LOOKUP": layer("EMBEDDING_LOOKUP", [Tensor("int32", (5,)), weights(32, 32)]),
        "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm(matrices),
    }


def _lstm(x):
    gates = [weights(8, depth, seed=gate) for depth in (32, 8) for gate in range(4)]
    biases = [weights(8, seed=gate) for gate in range(4)]
    state = [Tensor("float32", (2, 8), is_variable=True) for _ in range(2)]
    return layer(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [x, *gates, *[None] * 3, *biases, None, None, *state, *[None] * 4],
        "UnidirectionalSequenceLSTM",
        fused_activation_function="TANH",
    )


def one_layer(op):
    """The file and samples for it."""
    data = model([_operators()[op]])
    return data, samples_for(data, low=0.5 if op in ("LOG", "RSQRT", "SQRT") else -2.0)
