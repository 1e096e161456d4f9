"""The TFLite schema: the slots of its structural tables, its enums and its operators' options.

Enums and options come from the bindings of Circle, whose schema extends TFLite's.
"""

from __future__ import annotations

import functools
import importlib.util
import re
import struct
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.formats.flatbuffer import Table, damaged


class Model(IntEnum):
    VERSION = 0
    OPERATOR_CODES = 1
    SUBGRAPHS = 2
    DESCRIPTION = 3
    BUFFERS = 4
    METADATA = 6
    SIGNATURE_DEFS = 7


class Metadata(IntEnum):
    NAME = 0
    BUFFER = 1


class SignatureDef(IntEnum):
    INPUTS = 0
    OUTPUTS = 1
    KEY = 2
    SUBGRAPH_INDEX = 4


class TensorMap(IntEnum):
    NAME = 0
    TENSOR_INDEX = 1


class OperatorCode(IntEnum):
    DEPRECATED_BUILTIN_CODE = 0
    CUSTOM_CODE = 1
    VERSION = 2
    BUILTIN_CODE = 3


class Buffer(IntEnum):
    DATA = 0
    OFFSET = 1
    SIZE = 2


class SubGraph(IntEnum):
    TENSORS = 0
    INPUTS = 1
    OUTPUTS = 2
    OPERATORS = 3
    NAME = 4
    CIRCLE_DATA_FORMAT = 5


class Tensor(IntEnum):
    SHAPE = 0
    TYPE = 1
    BUFFER = 2
    NAME = 3
    QUANTIZATION = 4
    IS_VARIABLE = 5
    SPARSITY = 6
    SHAPE_SIGNATURE = 7
    HAS_RANK = 8
    TFLITE_EXTERNAL_BUFFER = 10
    CIRCLE_COMPRESSION_TYPE = 10


class QuantizationParameters(IntEnum):
    MIN = 0
    MAX = 1
    SCALE = 2
    ZERO_POINT = 3
    DETAILS_TYPE = 4
    DETAILS = 5
    QUANTIZED_DIMENSION = 6


class BlockwiseQuantization(IntEnum):
    SCALES = 0
    ZERO_POINTS = 1
    BLOCK_SIZE = 2
    BLOCK_SHAPE = 3


class SparsityParameters(IntEnum):
    TRAVERSAL_ORDER = 0
    BLOCK_MAP = 1
    DIM_METADATA = 2


class DimensionMetadata(IntEnum):
    FORMAT = 0
    DENSE_SIZE = 1
    SEGMENTS_TYPE = 2
    SEGMENTS = 3
    INDICES_TYPE = 4
    INDICES = 5


class FullyConnectedOptions(IntEnum):
    QUANT_SPEC = 5  # newer than Circle's bindings


# The element type for each tag of the union SparseIndexVector.
INDEX_VECTORS = {1: "<i", 2: "<H", 3: "<B"}


class Operator(IntEnum):
    OPCODE_INDEX = 0
    INPUTS = 1
    OUTPUTS = 2
    BUILTIN_OPTIONS_TYPE = 3
    BUILTIN_OPTIONS = 4
    CUSTOM_OPTIONS = 5
    INTERMEDIATES = 8
    LARGE_CUSTOM_OPTIONS_OFFSET = 9
    LARGE_CUSTOM_OPTIONS_SIZE = 10
    BUILTIN_OPTIONS_2_TYPE = 11
    BUILTIN_OPTIONS_2 = 12


_OPTION_UNIONS = {
    "BuiltinOptions": (Operator.BUILTIN_OPTIONS_TYPE, Operator.BUILTIN_OPTIONS),
    "BuiltinOptions2": (Operator.BUILTIN_OPTIONS_2_TYPE, Operator.BUILTIN_OPTIONS_2),
}

# The bindings do not say which integers are enums. A key is a field, or a table and a field.
_ENUM_OF_FIELD = {
    "algorithm": "RngAlgorithm",
    "combiner": "CombinerType",
    "compare_type": "StablehloComparisonType",
    "comparison_direction": "StablehloComparisonDirection",
    "composite_attributes_format": "CustomOptionsFormat",
    "fused_activation_function": "ActivationFunctionType",
    "kernel_type": "LSTMKernelType",
    "padding": "Padding",
    "reduce_function": "ReduceWindowFunction",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "LSHProjectionOptions.type": "LSHProjectionType",
    "MirrorPadOptions.mode": "MirrorPadMode",
    "RoPEOptions.mode": "RoPEMode",
    **dict.fromkeys(("in_data_type", "out_data_type", "key_dtype", "value_dtype"), "TensorType"),
    **dict.fromkeys(("idx_out_type", "out_type", "output_type"), "TensorType"),
    "quantized_bias_type": "TensorType",
}

# The other operators have a table named after them, or none.
_OPTIONS_OF_OPERATOR = {
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"), "Random"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), "Reducer"),
    **dict.fromkeys(("REDUCE_ALL", "REDUCE_ANY"), "Reducer"),
}

# What TFLite has added since Circle last followed it.
_NEWER_MEMBERS = {"TensorType": {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}}
FIRST_NEWER_TYPE = min(_NEWER_MEMBERS["TensorType"])


@functools.cache
def enum_names(enum: str) -> dict[int, str]:
    members = vars(getattr(_binding(enum), enum))
    names = {code: name for name, code in members.items() if not name.startswith("_")}
    return names | _NEWER_MEMBERS.get(enum, {})


def read_options(operator: Table) -> dict[str, Any]:
    """An operator's options, named as in the schema. An enum's value is its name, if it has one."""
    for union, (type_slot, slot) in _OPTION_UNIONS.items():
        kind = enum_names(union).get(operator.integer(type_slot, "<B"), "NONE")
        if kind != "NONE" and (table := operator.table(slot)):
            if kind == "FullyConnectedOptions" and table.blob(FullyConnectedOptions.QUANT_SPEC):
                raise UnsupportedError("FULLY_CONNECTED has a quant_spec, which changes its result")
            return _unpack(kind, table)
    return {}


def is_type_option(name: str) -> bool:
    return _ENUM_OF_FIELD.get(name) == "TensorType"


class PackedOptions(NamedTuple):
    tag_slot: int
    tag: int
    slot: int
    table: int


def pack_options(builder: Any, op: str, options: Mapping[str, Any]) -> PackedOptions | None:
    """The reverse of `read_options`. None if the operator has no table, or sets none of its fields.

    LiteRT does not treat an absent table as one full of defaults, so it stays absent.
    """
    found = _options_table(op)
    if found is None:
        return None
    union, tag, kind = found
    table = getattr(_binding(kind), f"{kind}T")()
    given = [field for field in vars(table) if _snake_case(field) in options]
    if vars(table) and not given:
        return None
    for field in given:
        value, enum = options[_snake_case(field)], _enum_of(kind, _snake_case(field))
        if enum and isinstance(value, str):
            value = getattr(getattr(_binding(enum), enum), value)
        setattr(table, field, value)
    tag_slot, slot = _OPTION_UNIONS[union]
    return PackedOptions(tag_slot, tag, slot, table.Pack(builder))


@functools.cache
def option_names(op: str) -> tuple[str, ...]:
    """The options that a file stores for an operator."""
    if (found := _options_table(op)) is None:
        return ()
    return tuple(map(_snake_case, vars(getattr(_binding(found[2]), f"{found[2]}T")())))


def _options_table(op: str) -> tuple[str, int, str] | None:
    return _options_tables().get(_OPTIONS_OF_OPERATOR.get(op, op).replace("_", "").lower())


@functools.cache
def _options_tables() -> dict[str, tuple[str, int, str]]:
    """Each table's union, tag and name, by its name in lower case without "Options"."""
    return {
        kind.removesuffix("Options").lower(): (union, tag, kind)
        for union in _OPTION_UNIONS
        for tag, kind in enum_names(union).items()
    }


def _enum_of(kind: str, name: str) -> str | None:
    return _ENUM_OF_FIELD.get(name) or _ENUM_OF_FIELD.get(f"{kind}.{name}")


def _unpack(kind: str, table: Table) -> dict[str, Any]:
    options_class = getattr(_binding(kind), f"{kind}T")
    try:
        fields = vars(options_class.InitFromBuf(table.file.data, table.position))
    except (struct.error, TypeError, ValueError, IndexError) as error:
        raise damaged(f"an operator's {kind} cannot be read") from error
    options = {}
    for field, value in fields.items():
        name = _snake_case(field)
        if isinstance(value, np.ndarray):
            table.file.charge(value.nbytes)
            value = value.tobytes() if value.dtype == np.uint8 else tuple(value.tolist())
        elif isinstance(value, bytes):
            table.file.charge(len(value))
            value = value.decode(errors="replace")
        elif enum := _enum_of(kind, name):
            value = enum_names(enum).get(value, value)
        options[name] = value
    return options


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub("(?=[A-Z])", "_", name).lower()


@functools.cache
def _binding(name: str) -> ModuleType:
    """One module of the bindings, run on its own.

    An ordinary import runs all 200 of them, which takes longer than reading a large model.
    """
    package = importlib.util.find_spec("circle_schema")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'circle_schema'", name="circle_schema")
    path = Path(package.origin).parent / "v0_10" / "circle" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
