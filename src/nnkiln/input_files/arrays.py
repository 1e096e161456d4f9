"""NumPy files and raw bytes."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nnkiln.errors import Error, FormatError
from nnkiln.formats.plain_files import read_bytes
from nnkiln.input_files.fitting import Source, fit, fitting_shape
from nnkiln.ir.types import FLOAT32, Array
from nnkiln.wording import counted


def names_in_archive(path: Path) -> list[str]:
    with _opened(path) as content:
        return [] if isinstance(content, np.ndarray) else list(content)


def read_numpy(source: Source) -> Array:
    with _opened(source.path) as content:
        data = content if isinstance(content, np.ndarray) else _member(content, source)
    return fit(data, source)


def _member(archive: np.lib.npyio.NpzFile, source: Source) -> Array:
    names = list(archive)
    if source.tensor.name in names:
        return np.asarray(archive[source.tensor.name])
    if len(names) != 1:
        raise source.misfit(f"none of its arrays has that name; it holds: {', '.join(names)}")
    return np.asarray(archive[names[0]])


@contextmanager
def _opened(path: Path) -> Iterator[Array | np.lib.npyio.NpzFile]:
    """An archive's members are read on demand, so the body can meet damage too."""
    file = io.BytesIO(read_bytes(path))
    if not file.getvalue().startswith(np.lib.format.MAGIC_PREFIX) and not zipfile.is_zipfile(file):
        raise FormatError(f"{path}: not a NumPy .npy or .npz file, or not a whole one")
    file.seek(0)
    try:
        yield np.load(file, allow_pickle=False)
    except Error:
        raise
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and Python's parser raise
        if "allow_pickle" in str(error):
            raise FormatError(f"{path}: holds Python objects, which are never unpickled") from None
        raise FormatError(f"{path}: a damaged NumPy file ({error})") from None


def read_raw(source: Source) -> Array:
    """Little-endian values of the input's own type or, going by the size, float32."""
    data = read_bytes(source.path)
    tensor = source.tensor
    dtypes = (tensor.dtype,) if tensor.scale is None else (tensor.dtype, FLOAT32)
    for dtype in dtypes:
        count, spare = divmod(len(data), dtype.itemsize)
        if not spare and (shape := fitting_shape((count,), tensor)) is not None:
            source.note(f"read as {counted(count, f'little-endian {dtype.name} value')}")
            return fit(np.frombuffer(data, dtype.newbyteorder("<")).reshape(shape), source)
    count = int(np.prod(tensor.shape))
    sizes = " or ".join(f"{count * dtype.itemsize:,} as {dtype.name}" for dtype in dtypes)
    raise source.misfit(f"it has {counted(len(data), 'byte')}, and the input takes {sizes}")
