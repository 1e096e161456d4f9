"""The types and the stored data of ONNX's tensors."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nnkiln import limits
from nnkiln.core.builder import spend_on_constant
from nnkiln.errors import FormatError, UnsupportedError, within
from nnkiln.formats.onnx import schema
from nnkiln.formats.onnx.protobuf import Message
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import FLOAT32, FLOAT64, UINT8, UNKNOWN, Array, DType, Shape, TensorType
from nnkiln.layers.scope import check_size
from nnkiln.sources import read_external

_OBJECT: DType = np.dtype(object)  # strings, sequences, maps and optionals
_EXTERNAL = 1
_MOST_AXES = 32


def element_type(code: int) -> DType:
    if code not in schema.ELEMENT_TYPES:
        raise FormatError(f"{code} stands for no element type")
    name = schema.ELEMENT_TYPES[code]
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")  # which is slow, and teaches NumPy the name
    return np.dtype(name)


def _stored_type(code: int) -> DType:
    """The lowering holds a complex number as an integer, and ONNX's operators cannot tell."""
    if (dtype := element_type(code)).kind == "c":
        blocker = f"tensors of the type {dtype.name}"
        raise UnsupportedError("the model needs what nnkiln does not support:", [blocker])
    return dtype


def declared_type(value_info: Message) -> TensorType:
    """A free axis gets the size 1, since the file suggests none."""
    kind = value_info.message("type", schema.TYPE)
    if not kind.has("tensor_type"):
        return TensorType(_OBJECT if kind.data else UNKNOWN, (), unknown_rank=True, is_open=True)
    tensor = kind.message("tensor_type", schema.TENSOR_TYPE)
    dims = tensor.message("shape", schema.SHAPE).messages("dim", schema.DIMENSION)
    sizes = [dim.integer("dim_value") if dim.has("dim_value") else -1 for dim in dims]
    return TensorType(
        _stored_type(code) if (code := tensor.integer("elem_type")) else UNKNOWN,
        tuple(1 if size < 0 else size for size in sizes),
        free_axes=tuple(axis for axis, size in enumerate(sizes) if size < 0),
        unknown_rank=not tensor.has("shape"),
        is_open=not tensor.has("shape") or min(sizes, default=0) < 0,
        axis_names=tuple(dim.string("dim_param") for dim in dims),
    )


def stored_array(tensor: Message, model_path: Path | None) -> Array:
    """Data in other files is read from the folder of `model_path`, and nowhere else."""
    with within(f"tensor {tensor.string('name')!r}"):
        dtype = _stored_type(tensor.integer("data_type"))
        shape = _shape(tensor, dtype)
        if dtype.hasobject:
            return np.broadcast_to(np.array("", object), shape)
        width = bit_width(dtype)
        needed = ceil_div(math.prod(shape) * width, 8)
        if tensor.integer("data_location") == _EXTERNAL:
            stored = _external_bytes(tensor, needed, model_path)
        else:
            stored = _stored_bytes(tensor, dtype)
        if stored.size != needed:
            kind = TensorType(dtype, shape)
            raise FormatError(f"it is {kind}, which takes {needed} bytes, but it has {stored.size}")
        if width < 8:
            bits = np.unpackbits(stored, count=math.prod(shape) * width, bitorder="little")
            stored = np.packbits(bits.reshape(-1, width), axis=1, bitorder="little").ravel()
        return (stored != 0 if dtype.kind == "b" else stored.view(dtype)).reshape(shape)


def check_external_size(tensors: Iterable[Message]) -> None:
    """Before any is read."""
    total = 0
    for tensor in tensors:
        if tensor.integer("data_location") == _EXTERNAL:
            with within(f"tensor {tensor.string('name')!r}"):
                dtype = element_type(tensor.integer("data_type"))
                total += math.prod(_shape(tensor, dtype)) * bit_width(dtype) // 8
    limits.check("file_bytes", total, "the size of its external data in bytes")


def sparse_array(sparse: Message, model_path: Path | None) -> Array:
    values, indices = (
        stored_array(sparse.message(name, schema.TENSOR), model_path)
        for name in ("values", "indices")
    )
    shape = _shape(sparse, values.dtype)
    spend_on_constant(math.prod(shape) * values.itemsize, values.nbytes)
    dense = np.zeros(shape, values.dtype)
    misfit = FormatError("the indices of a sparse tensor do not fit its values or shape")
    sizes = dense.shape if indices.ndim == 2 else (dense.size,)
    if indices.dtype.kind != "i" or values.ndim != 1 or indices.shape[:1] != values.shape:
        raise misfit
    try:
        coordinates = indices.reshape(values.size, len(sizes)).T
        dense.reshape(-1)[np.ravel_multi_index(tuple(coordinates), sizes)] = values
    except ValueError:
        raise misfit from None
    return dense


def _shape(tensor: Message, dtype: DType) -> Shape:
    shape = tuple(tensor.integers("dims").tolist())
    if min(shape, default=0) < 0 or len(shape) > _MOST_AXES:
        raise FormatError(f"it cannot have the shape {list(shape[:_MOST_AXES])}")
    check_size(TensorType(dtype, tuple(max(size, 1) for size in shape)), "tensor")
    return shape


def bit_width(dtype: DType) -> int:
    narrow = re.match(r"(?:u?int|float)([246])(?![0-9])", dtype.name)
    return int(narrow[1]) if narrow else 8 * dtype.itemsize


def _stored_bytes(tensor: Message, dtype: DType) -> Array:
    if tensor.has("raw_data"):
        return np.frombuffer(tensor.chunk("raw_data"), UINT8)
    for name, kind in (("float_data", FLOAT32), ("double_data", FLOAT64)):
        if tensor.has(name):
            return tensor.floats(name, kind).view(UINT8)
    # Every other type is kept in integers, a small float by its bits.
    name = next(filter(tensor.has, ("int64_data", "uint64_data")), "int32_data")
    return tensor.integers(name).astype(f"u{min(dtype.itemsize, 8)}").view(UINT8)


def _external_bytes(tensor: Message, needed: int, model_path: Path | None) -> Array:
    entries = tensor.messages("external_data", schema.ENTRY)
    fields = {entry.string("key"): entry.string("value") for entry in entries}
    location = fields.get("location", "")
    try:
        offset, length = int(fields.get("offset", 0)), int(fields.get("length", needed))
    except ValueError as error:
        raise FormatError(f"its data in {location!r} cannot be read: {error}") from None
    return read_external(model_path, location, offset, length)
