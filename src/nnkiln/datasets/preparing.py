"""Turns a record into the arrays that a model takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nnkiln.datasets.records import Part, Record
from nnkiln.errors import FormatError, InputError
from nnkiln.input_files import check_rescaling, reader_for
from nnkiln.input_files.arrays import names_in_archive
from nnkiln.input_files.fitting import Listener, Preparation, Source, fit
from nnkiln.inputs import TensorInfo, real_values
from nnkiln.ir.types import Array
from nnkiln.wording import counted

_TO_CHANNELS_LAST = (0, 2, 3, 1)
_TO_CHANNELS_FIRST = (0, 3, 1, 2)


def prepare(
    record: Record, inputs: Sequence[TensorInfo], preparation: Preparation, listener: Listener
) -> tuple[Array, ...]:
    parts = _in_order(record, inputs)
    check_rescaling(preparation, [reader_for(part) for part in parts if isinstance(part, Path)])
    return tuple(
        _read(Source(part, tensor, preparation, listener))
        if isinstance(part, Path)
        else _fitted(part, Source(record.place, tensor, preparation, listener))
        for part, tensor in zip(parts, inputs, strict=True)
    )


def carry_over(array: Array, old: TensorInfo, source: Source, channels_last: bool) -> Array:
    """The same real values as `array` has for the input `old`, for the input of `source`."""
    new = source.tensor
    if array.ndim == len(_TO_CHANNELS_LAST) and (channels_last or not new.accepts(array.shape)):
        turned = (array.transpose(order) for order in (_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST))
        array = next((x for x in turned if new.accepts(x.shape)), array)
    if (old.dtype, old.scale, old.zero_point) != (new.dtype, new.scale, new.zero_point):
        if old.scale is not None:
            array = real_values(array, old)
        elif new.scale is not None and old.dtype != new.dtype:
            array = array.astype(np.float64)
    return _fitted(array, source)


def _read(source: Source) -> Array:
    if source.path.is_fifo() or source.path.is_char_device():
        raise FormatError(f"{source.path}: a pipe or a device, and samples are read several times")
    return reader_for(source.path)(source)


def _fitted(array: Array, source: Source) -> Array:
    """Adding or dropping axes of size 1, such as the batch, is not worth a note."""
    tensor = source.tensor
    for reshaped in (array, array[None], *(array[:1] if array.shape[:1] == (1,) else ())):
        if tensor.accepts(reshaped.shape):
            return fit(np.asarray(reshaped), source)
    return fit(array, source)


def _in_order(record: Record, inputs: Sequence[TensorInfo]) -> Sequence[Part]:
    names, parts = [tensor.name for tensor in inputs], record.parts
    match parts:
        case Mapping() if len(parts) == len(names) == 1:
            return list(parts.values())
        case Mapping():
            if missing := [name for name in names if name not in parts]:
                raise InputError(
                    f"{record.place} has nothing for input '{missing[0]}'; "
                    f"its keys are: {', '.join(parts)}"
                )
            return [parts[name] for name in names]
        case tuple() if len(parts) == len(names):
            return parts
        case (Path() as path,) if path.suffix.lower() == ".npz":
            if set(names) <= set(names_in_archive(path)):
                return [path] * len(names)
    arrays = [part for part in parts if not isinstance(part, Path)]
    if len(names) == 1 and len(arrays) == len(parts) and len({x.shape for x in arrays}) == 1:
        return [np.stack(arrays)]  # a plain list of numbers, or of lists
    raise InputError(
        f"{record.place} has {counted(len(parts), 'part')}, but the model has "
        f"{counted(len(names), 'input')}; give a tuple, or a dict or .npz with: {', '.join(names)}"
    )
