"""Samples that Python code supplies, in the forms of TFLite's `representative_dataset`."""

from __future__ import annotations

import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnkiln.datasets.records import Part, Parts, Record
from nnkiln.errors import InputError

_UNNAMED = ""


@dataclass(frozen=True, slots=True)
class Listed:
    """Samples that the caller holds anyway."""

    items: Sequence[object]

    @property
    def count(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Record]:
        for index, item in enumerate(self.items):
            yield _record(index, _parts(index, item))


class Spool:
    """Takes each item once and keeps it in a temporary file.

    Even an iterable that can start again may shuffle, or draw other random numbers, and all
    passes must see the same samples.
    """

    def __init__(self, items: Iterable[object]) -> None:
        self.count: int | None = None
        self._items = iter(items)
        self._taken = 0
        self._failure: BaseException | None = None
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Record]:
        position = 0
        for index in itertools.count():
            if index == self._taken and not self._take():
                return
            self._file.seek(position)
            parts = self._read()
            position = self._file.tell()
            yield _record(index, parts)

    def _take(self) -> bool:
        if self._failure:  # A generator that has raised would seem to have ended.
            raise self._failure
        try:
            self._write(_parts(self._taken, next(self._items)))
        except StopIteration:
            self.count = self._taken
            return False
        except BaseException as error:
            self._failure = error
            raise
        self._taken += 1
        return True

    def _write(self, parts: Parts) -> None:
        keys = list(parts) if isinstance(parts, Mapping) else [_UNNAMED] * len(parts)
        self._file.seek(0, os.SEEK_END)
        np.save(self._file, np.array(keys, str))
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            np.save(self._file, str(part) if isinstance(part, Path) else part)

    def _read(self) -> Parts:
        keys = np.load(self._file).tolist()
        arrays = [np.load(self._file) for _ in keys]
        parts = tuple(Path(x.item()) if x.dtype.kind == "U" else x for x in arrays)
        return dict(zip(keys, parts, strict=True)) if any(keys) else parts


def _record(index: int, parts: Parts) -> Record:
    match parts:
        case (Path() as path,):
            return Record(path.as_posix(), path, parts)
    return Record(f"sample {index}", Path(f"sample {index}"), parts)


def _parts(index: int, item: object) -> Parts:
    match item:
        case Mapping():
            return {str(name): _part(index, part) for name, part in item.items()}
        case (str(), Mapping() as named):  # a signature's key, and that signature's inputs
            return _parts(index, named)
        case list() | tuple():
            return tuple(_part(index, part) for part in item)
    return (_part(index, item),)


def _part(index: int, given: object) -> Part:
    if isinstance(given, str | os.PathLike):
        return Path(os.fsdecode(given))
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"sample {index} cannot be made into an array: {error}") from None
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)  # bfloat16 and its like, which a .npy cannot name
    raise InputError(f"sample {index} is a {type(given).__name__} that does not hold numbers")
