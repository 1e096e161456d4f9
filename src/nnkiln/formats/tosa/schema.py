"""The numbers and slots of TOSA's flatbuffer, and how it stores elements."""

from __future__ import annotations

import math
from enum import IntEnum

import numpy as np

from nnkiln.errors import GraphError
from nnkiln.formats.tosa.instructions import BY_NUMBER, ENUMS, Instruction
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import BOOL, INT8, INT64, UINT8, Array, DType, Shape

IDENTIFIER = b"TOSA"
MAIN = "main"

RootSlot = IntEnum("RootSlot", "version regions", start=0)
VersionSlot = IntEnum("VersionSlot", "major minor patch draft", start=0)
RegionSlot = IntEnum("RegionSlot", "title blocks", start=0)
BlockSlot = IntEnum("BlockSlot", "title operators tensors inputs outputs shapes", start=0)
OperatorSlot = IntEnum("OperatorSlot", "op attribute_type attribute inputs outputs", start=0)
ShapeSlot = IntEnum("ShapeSlot", "title rank data", start=0)
TensorSlot = IntEnum(
    "TensorSlot",
    "title shape type data variable unranked variable_name offset size scale_type",
    start=0,
)


def _numbered(words: str, start: int) -> dict[int, str]:
    return dict(enumerate(words.split(), start))


# The tag of an operator's attribute table is its number too.
OPS = {number + 1: row.name for number, row in BY_NUMBER.items()} | _numbered(
    "CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE", 67
)
DRAFT_OPS = _numbered(
    "MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE"
    " SUB_SHAPE MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE"
    " MIN_SHAPE MOD_SHAPE DIV_CEIL_SHAPE DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED"
    " MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED"
    " ROW_GATHER MATMUL_T ARGMIN",
    76,
)
TYPES = _numbered("BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2", 1)
DRAFT_TYPES = _numbered("FP6E2M3 FP6E3M2 FP4E2M1 FP8UE8M0 INT64 MXINT8", 13)
WORDS = {kind: dict(enumerate(words, 1)) for kind, words in ENUMS.items()} | {
    "acc_type": {number: word for number, word in TYPES.items() if word in ENUMS["acc_type"]}
}

DTYPE_NAMES = {
    "BOOL": "bool",
    "INT4": "int4",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT48": "int64",
    "FP32": "float32",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP8E4M3": "float8_e4m3fn",
    "FP8E5M2": "float8_e5m2",
}
_PACKED_BITS = {"INT4": 4, "INT48": 48}
# TOSA's int4 is symmetric. Arm's reference model reads a tensor that holds -8 as zeros.
_PACKED_RANGES = {"INT4": (-7, 7), "INT48": (-(2**47), 2**47 - 1)}


def attribute_slots(instruction: Instruction) -> dict[str, int]:
    """The order is SPIR-V's, except that acc_type comes last."""
    names = sorted(instruction.attributes, key=lambda name: name == "acc_type")
    return {name: slot for slot, name in enumerate(names)}


def dtype_of(word: str) -> DType:
    name = "int64" if word == "SHAPE" else DTYPE_NAMES[word]
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # Few models need it.

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def decode(stored: Array, word: str, shape: Shape) -> Array:
    """The elements in an array of bytes, which writers may have padded."""
    dtype, count = dtype_of(word), math.prod(shape)
    size = ceil_div(count * _PACKED_BITS.get(word, 8 * dtype.itemsize), 8)
    if stored.size < size:
        raise GraphError(f"has {stored.size:,} bytes, but {word}{list(shape)} takes {size:,}")
    stored = stored[:size]
    if word == "INT4":
        nibbles = np.stack([stored << 4, stored], axis=1).view(INT8) >> 4
        elements = nibbles.ravel()[:count].astype(dtype)
    elif word == "INT48":
        elements = np.pad(stored.reshape(count, 6), ((0, 0), (2, 0))).view(INT64) >> 16
    else:
        elements = stored != 0 if dtype == BOOL else np.require(stored.view(dtype), None, "A")
    return elements.reshape(shape)


def encode(elements: Array, word: str) -> Array:
    """The bytes of an array whose type is `dtype_of(word)`."""
    flat = np.ascontiguousarray(elements).ravel()
    if word in _PACKED_RANGES:
        wide = flat.astype(INT64)
        if (outside := wide[wide != wide.clip(*_PACKED_RANGES[word])]).size:
            raise GraphError(f"holds {outside[0]}, which does not fit {word}")
    if word == "INT4":
        nibbles = np.pad(flat.astype(INT8), (0, flat.size % 2)).view(UINT8) & 15
        return np.asarray(nibbles[::2] | nibbles[1::2] << 4)
    if word == "INT48":
        return flat.view(UINT8).reshape(-1, 8)[:, :6].flatten()
    return flat.view(UINT8)
