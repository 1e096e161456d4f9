"""Reads Protocol Buffers in place.

The `onnx` package takes longer to import than most models take to compile, and copies the weights.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.types import INT64, UINT8, UINT64, Array, DType

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class Message:
    """`numbers` gives each field's number by its name. Of a repeated scalar the last counts."""

    def __init__(self, data: memoryview, numbers: Mapping[str, int]) -> None:
        self.data, self._numbers, self._fields = data, numbers, _fields(data)

    def has(self, name: str) -> bool:
        return self._numbers[name] in self._fields

    def integer(self, name: str) -> int:
        value = self._all(name)[-1] if self.has(name) else 0
        if not isinstance(value, int):
            raise _damaged(f"{name} is not an integer")
        return value

    def integers(self, name: str) -> Array:
        """As int64, whether they are packed or not."""
        values = self._all(name)
        if all(isinstance(value, int) for value in values):
            return np.array(values, INT64)
        parts = (np.array([x], INT64) if isinstance(x, int) else _packed(x) for x in values)
        return np.concatenate(list(parts))

    def floats(self, name: str, dtype: DType) -> Array:
        chunks = self.chunks(name)
        if any(len(chunk) % dtype.itemsize for chunk in chunks):
            raise _damaged(f"{name} is not a list of {dtype.name}")
        return np.frombuffer(chunks[0] if len(chunks) == 1 else b"".join(chunks), dtype)

    def chunks(self, name: str) -> list[memoryview]:
        values = self._all(name)
        chunks = [value for value in values if isinstance(value, memoryview)]
        if len(chunks) != len(values):
            raise _damaged(f"{name} is an integer")
        return chunks

    def chunk(self, name: str) -> memoryview:
        return self.chunks(name)[-1] if self.has(name) else memoryview(b"")

    def strings(self, name: str) -> list[str]:
        return [str(chunk, "utf-8", "backslashreplace") for chunk in self.chunks(name)]

    def string(self, name: str) -> str:
        return str(self.chunk(name), "utf-8", "backslashreplace")

    def messages(self, name: str, numbers: Mapping[str, int]) -> list[Message]:
        return [Message(chunk, numbers) for chunk in self.chunks(name)]

    def message(self, name: str, numbers: Mapping[str, int]) -> Message:
        return Message(self.chunk(name), numbers)

    def _all(self, name: str) -> list[int | memoryview]:
        return self._fields.get(self._numbers[name], [])


def _fields(data: memoryview) -> dict[int, list[int | memoryview]]:
    fields: dict[int, list[int | memoryview]] = {}
    at, end = 0, len(data)
    while at < end:
        tag, at = _varint(data, at)
        if tag < 8:
            raise _damaged("a field has no number")
        wire = tag & 7
        value: int | memoryview
        if wire == _VARINT:
            value, at = _varint(data, at)
        else:
            size, at = _varint(data, at) if wire == _DELIMITED else (_FIXED_SIZES.get(wire, -1), at)
            if not 0 <= size <= end - at:
                raise _damaged("a field runs past the end of its message")
            value, at = data[at : at + size], at + size
        fields.setdefault(tag >> 3, []).append(value)
    return fields


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value as an int64, and where it ends."""
    value = 0
    for count, byte in enumerate(data[at : at + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return (value + 2**63) % 2**64 - 2**63, at + count + 1
    raise _damaged("a number never ends")


def _packed(data: memoryview) -> Array:
    stored = np.frombuffer(data, UINT8)
    ends = np.flatnonzero(stored < 0x80) + 1
    lengths = np.diff(ends, prepend=0)
    if lengths.sum() != stored.size or lengths.max(initial=0) > _LONGEST_VARINT:
        raise _damaged("a number never ends")
    values = np.zeros(ends.size, UINT64)
    for count in range(lengths.max(initial=0)):
        longer = np.flatnonzero(lengths > count)
        digits = stored[ends[longer] - lengths[longer] + count] & 0x7F
        values[longer] |= digits.astype(UINT64) << np.uint64(7 * count)
    return values.view(INT64)


def _damaged(reason: str) -> FormatError:
    return FormatError(f"the file is damaged or cut short: {reason}")
