"""Arrays with the samples along their first axis, in memory or read a little at a time."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from nnkiln.datasets.records import Notes, Record
from nnkiln.errors import Error, FormatError, InputError
from nnkiln.input_files.fitting import described, fitting_shape
from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array, DType, Shape
from nnkiln.sources import TELLING_BYTES, refuse_placeholder
from nnkiln.wording import counted, shape_text

# In Fortran order every sample is spread over the whole file. Each pass gathers this many bytes.
_GATHERED_BYTES = 16 << 20
_READ_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class StoredArray:
    """A .npy file, or one member of a .npz."""

    path: Path
    member: str | None
    shape: Shape
    is_fortran: bool
    dtype: DType
    offset: int

    def __iter__(self) -> Iterator[Array]:
        with _damage_reported(self.path), _opened(self.path, self.member) as (file, _):
            if self.is_fortran:
                yield from self._gathered_rows(file)
                return
            file.seek(self.offset)
            for _ in range(self.shape[0]):
                yield self._read(file, self.shape[1:])

    def _gathered_rows(self, file: IO[bytes]) -> Iterator[Array]:
        count, size = self.shape[0], math.prod(self.shape[1:])
        rows_per_pass = max(1, _GATHERED_BYTES // max(1, size * self.dtype.itemsize))
        columns_per_read = max(1, _READ_BYTES // (count * self.dtype.itemsize))
        block = np.empty((size, min(rows_per_pass, count)), self.dtype)
        for first in range(0, count, rows_per_pass):
            file.seek(self.offset)
            rows = min(rows_per_pass, count - first)
            for start in range(0, size, columns_per_read):
                columns = self._read(file, (min(columns_per_read, size - start), count))
                block[start : start + len(columns), :rows] = columns[:, first : first + rows]
            for row in range(rows):
                yield block[:, row].reshape(self.shape[1:], order="F").copy()

    def _read(self, file: IO[bytes], shape: Shape) -> Array:
        data = file.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)


Stack = StoredArray | Array


@dataclass(frozen=True, slots=True)
class Stacks:
    """For each input, an array and the shape of one sample in it."""

    place: Path
    stacks: Sequence[tuple[Stack, Shape]]
    count: int

    def __iter__(self) -> Iterator[Record]:
        pieces = [_pieces(stack, shape, self.count) for stack, shape in self.stacks]
        for index, parts in enumerate(zip(*pieces, strict=True)):
            yield Record(f"{self.place.name}[{index}]", Path(f"{self.place}[{index}]"), parts)


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a .npz by name, or that of a .npy under "". Only their headers are read."""
    with _damage_reported(path):
        with path.open("rb") as file:
            start = file.read(TELLING_BYTES)
        refuse_placeholder(start, f"{path}: the file")
        if start.startswith(npy.MAGIC_PREFIX):
            return {"": _stored(path, None)}
        if not zipfile.is_zipfile(path):
            raise FormatError(f"{path}: not a NumPy .npy or .npz file, or not a whole one")
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
        return {name.removesuffix(".npy"): _stored(path, name) for name in members}


def open_stacks(
    place: Path, arrays: Mapping[str, Stack], inputs: Sequence[TensorInfo], notes: Notes
) -> Stacks:
    stacks, counts = [], []
    for tensor, stack in zip(inputs, _assigned(place, arrays, inputs, notes), strict=True):
        if stack.dtype.hasobject:
            raise FormatError(f"{place}: holds Python objects, which are never unpickled")
        if not math.prod(stack.shape):
            raise InputError(f"{place} holds no samples: its shape is {shape_text(stack.shape)}")
        shape = _sample_shape(stack.shape, tensor)
        if shape is None:
            raise InputError(
                f"{place} does not fit input {described(tensor)}: its shape is "
                f"{shape_text(stack.shape)}, with the samples along the first axis"
            )
        count, spare = divmod(math.prod(stack.shape), math.prod(shape))
        if spare:
            left = counted(stack.shape[0] % shape[0], "row")
            notes(f"{place}: left out the last {left}, as the model takes batches of {shape[0]}")
        stacks.append((stack, shape))
        counts.append(count)
    if len(set(counts)) != 1:
        each = ", ".join(f"{n:,} for '{x.name}'" for n, x in zip(counts, inputs, strict=True))
        raise InputError(f"{place}: the inputs have different numbers of samples: {each}")
    return Stacks(place, stacks, counts[0])


def _assigned(
    place: Path, arrays: Mapping[str, Stack], inputs: Sequence[TensorInfo], notes: Notes
) -> list[Stack]:
    """By name, in the order of `np.savez(file, a, b)`, or the only one that fits the only input."""
    names = [tensor.name for tensor in inputs]
    for keys in (names, [f"arr_{index}" for index in range(len(arrays))]):
        if len(keys) == len(inputs) and all(key in arrays for key in keys):
            return [arrays[key] for key in keys]
    if len(inputs) == 1 == len(arrays):
        return list(arrays.values())
    fitting = [key for key in arrays if _sample_shape(arrays[key].shape, inputs[0]) is not None]
    if len(inputs) == 1 == len(fitting):
        notes(f"{place}: the samples are '{fitting[0]}', the only array that fits the input")
        return [arrays[fitting[0]]]
    held = ", ".join(f"'{key}'" if key else "one array" for key in arrays) or "no array"
    raise InputError(
        f"{place} holds {held}; it needs an array under the name of each input: {', '.join(names)}"
    )


def _sample_shape(shape: Shape, tensor: TensorInfo) -> Shape | None:
    """A row, the rows of a batch whose size the model fixes, or all of the array."""
    candidates = [shape[1:], shape]
    if shape and tensor.shape and 1 < tensor.shape[0] < shape[0]:
        candidates.insert(1, (tensor.shape[0], *shape[1:]))
    return next((c for c in candidates if fitting_shape(c, tensor) is not None), None)


def _pieces(stack: Stack, shape: Shape, count: int) -> Iterator[Array]:
    rows = iter(stack.reshape(1) if isinstance(stack, np.ndarray) and not stack.shape else stack)
    rows_in_sample = math.prod(shape) // math.prod(stack.shape[1:])
    for _ in range(count):
        yield np.stack([next(rows) for _ in range(rows_in_sample)]).reshape(shape)


def _stored(path: Path, member: str | None) -> StoredArray:
    with _opened(path, member) as (file, size):
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        offset = file.tell()
    is_cut_short = not dtype.hasobject and offset + math.prod(shape) * dtype.itemsize > size
    if is_cut_short or min(shape, default=0) < 0:
        raise FormatError(f"{path}: a damaged NumPy file (too short for {shape_text(shape)})")
    return StoredArray(path, member, shape or (1,), is_fortran, dtype, offset)


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[tuple[IO[bytes], int]]:
    """The bytes of an array's file, and how many there are."""
    with ExitStack() as stack:
        if member is None:
            yield stack.enter_context(path.open("rb")), path.stat().st_size
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            yield stack.enter_context(archive.open(member)), archive.getinfo(member).file_size


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except OSError as error:
        raise FormatError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and Python's parser raise
        raise FormatError(f"{path}: a damaged NumPy file ({error})") from None
