"""Reads flatbuffer tables from a file that cannot be trusted.

The `flatbuffers` package checks no offset or length in Python, so damage would surface as any
exception, or as a loop over billions of entries. Here it is always a `FormatError`.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.types import Array

# Many tables can point to one long vector, so that decoding a small file would never end.
_MOST_DECODED_PER_BYTE = 16


def damaged(problem: str) -> FormatError:
    return FormatError(f"the file is truncated or damaged: {problem}")


class Flatbuffer:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._allowance = _MOST_DECODED_PER_BYTE * len(data)

    def root(self) -> Table:
        return Table(self, self.follow(0))

    def number(self, code: str, position: int) -> Any:
        """`code` is a format of the `struct` module."""
        self._check(position, struct.calcsize(code))
        return struct.unpack_from(code, self.data, position)[0]

    def follow(self, position: int) -> int:
        return position + int(self.number("<I", position))

    def view(self, code: str, position: int, count: int) -> Array:
        self._check(position, count * struct.calcsize(code))
        return np.frombuffer(self.data, code, count, position)

    def charge(self, size: int) -> None:
        """Account for `size` bytes that are about to become Python objects."""
        self._allowance -= size
        if self._allowance < 0:
            raise damaged("its tables overlap")

    def _check(self, position: int, size: int) -> None:
        if position < 0 or position + size > len(self.data):
            raise damaged(
                f"it has {len(self.data):,} bytes, but refers to {size:,} at offset {position:,}"
            )


class Table:
    """Fields are known by their slots. An absent vector is empty."""

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self.file = file
        self.position = position
        vtable = position - file.number("<i", position)
        entries = file.view("<H", vtable, file.number("<H", vtable) // 2)
        file.charge(entries.size)
        self._offsets: list[int] = entries[2:].tolist()

    def integer(self, slot: int, code: str, default: int = 0) -> int:
        field = self._field(slot)
        return default if field is None else int(self.file.number(code, field))

    def table(self, slot: int) -> Table | None:
        field = self._field(slot)
        return None if field is None else Table(self.file, self.file.follow(field))

    def view(self, slot: int, code: str) -> Array:
        return self.file.view(code, *self._vector(slot))

    def numbers(self, slot: int, code: str) -> tuple[Any, ...]:
        view = self.view(slot, code)
        self.file.charge(view.nbytes)
        return tuple(view.tolist())

    def blob(self, slot: int) -> bytes:
        view = self.view(slot, "<B")
        self.file.charge(view.nbytes)
        return view.tobytes()

    def text(self, slot: int) -> str:
        return self.blob(slot).decode(errors="replace")

    def texts(self, slot: int) -> list[str]:
        start, _ = self._vector(slot)
        texts = []
        for index, offset in enumerate(self.numbers(slot, "<I")):
            header = start + 4 * index + offset
            content = self.file.view("<B", header + 4, self.file.number("<I", header))
            self.file.charge(content.size)
            texts.append(content.tobytes().decode(errors="replace"))
        return texts

    def length(self, slot: int) -> int:
        """Of a vector of tables, as far as the file has room for it."""
        start, count = self._vector(slot)
        return min(count, (len(self.file.data) - start) // 4)

    def tables(self, slot: int) -> list[Table]:
        start, _ = self._vector(slot)
        offsets = enumerate(self.numbers(slot, "<I"))
        return [Table(self.file, start + 4 * index + offset) for index, offset in offsets]

    def _field(self, slot: int) -> int | None:
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self.position + offset if offset else None

    def _vector(self, slot: int) -> tuple[int, int]:
        """Where the elements start, and how many there are."""
        field = self._field(slot)
        if field is None:
            return 0, 0
        header = self.file.follow(field)
        return header + 4, self.file.number("<I", header)
