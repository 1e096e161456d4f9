"""Reads a model's file, and the files beside it that hold its data."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from nnkiln import limits
from nnkiln.errors import FormatError
from nnkiln.ir.types import UINT8, Array

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview


# How the files begin that a download leaves in the place of the real one.
PLACEHOLDERS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?is)(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<(!doctype html|html|head)[\s>]": (
        "a web page; download the raw file"
    ),
}
TELLING_BYTES = 512


class Contents(NamedTuple):
    name: str
    data: bytes
    path: Path | None = None


class Part(NamedTuple):
    """Some external data, under the location that the model gives, and its SHA-256."""

    location: str
    offset: int
    length: int
    digest: str


_PARTS_READ: ContextVar[list[Part] | None] = ContextVar("parts_read", default=None)


@contextmanager
def opened(source: Source) -> Iterator[tuple[Contents, BinaryIO | None]]:
    """All the bytes, and the file that they came from, if any."""
    if isinstance(source, bytes | bytearray | memoryview):
        limits.check("file_bytes", memoryview(source).nbytes, "the model's size in bytes")
        yield Contents("<bytes>", bytes(source)), None
        return
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"a model is given as a path or as bytes, not as {type(source).__name__}")
    path = Path(os.fsdecode(source))
    try:
        if path.is_char_device():  # Such a device may never end.
            raise FormatError(f"{path}: cannot be read: it is a device")
        with path.open("rb") as file:
            yield Contents(path.name, _all_of(file, path.name), path.absolute()), file
    except OSError as error:
        raise FormatError(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError:
        raise FormatError("a model's path cannot hold NUL; pass its content as bytes") from None


def _all_of(file: BinaryIO, name: str) -> bytes:
    what = f"{name}: its size in bytes"
    if file.seekable():
        limits.check("file_bytes", os.fstat(file.fileno()).st_size, what)
        return file.read()
    received = bytearray()
    while chunk := file.read(1 << 20):
        received += chunk
        limits.check("file_bytes", len(received), what)
    return bytes(received)


def read(source: Source) -> Contents:
    with opened(source) as (contents, _):
        return contents


def refuse_placeholder(start: bytes, subject: str) -> None:
    for pattern, kind in PLACEHOLDERS.items():
        if re.match(pattern, start[:TELLING_BYTES]):
            raise FormatError(f"{subject} is {kind}")


def read_external(model_path: Path | None, location: str, offset: int, length: int) -> Array:
    if model_path is None:
        raise FormatError(f"its data is in the file {location!r}, so load the model by its path")
    try:
        path = _beside(model_path, location)
        with path.open("rb") as file:
            refuse_placeholder(file.read(TELLING_BYTES), f"the file {location!r} with its data")
        size = path.stat().st_size
        if not 0 <= offset <= offset + length <= size:
            raise FormatError(f"it takes {length} bytes at {offset}, but {location!r} has {size}")
        limits.spend("file_bytes", length, "its size in bytes, with its external data")
        data = np.fromfile(path, UINT8, length, offset=offset)
    except (OSError, ValueError, RuntimeError) as error:
        raise FormatError(f"its data in {location!r} cannot be read: {error}") from None
    if (parts := _PARTS_READ.get()) is not None:
        parts.append(Part(location, offset, length, hashlib.sha256(data.data).hexdigest()))
    return data


@contextmanager
def noting_external() -> Iterator[list[Part]]:
    """The very bytes that a reader gets are hashed, since the file may change at any time."""
    parts: list[Part] = []
    token = _PARTS_READ.set(parts)
    try:
        yield parts
    finally:
        _PARTS_READ.reset(token)


def _beside(model_path: Path, location: str) -> Path:
    """A model that is a link has two folders. In a download cache its data is a link as well."""
    spelt = PureWindowsPath(location)  # which takes either separator
    outside = FormatError(f"its data is in {location!r}, which is outside the model's folder")
    if spelt.anchor or ".." in spelt.parts:
        raise outside
    folders = model_path.parent.resolve(), model_path.resolve().parent
    for folder in folders:
        path = folder.joinpath(*spelt.parts).resolve()
        if not any(map(path.is_relative_to, folders)):
            raise outside
        if path.is_file():
            return path
    raise FormatError(f"its data is in {location!r}, which is not beside the model")
