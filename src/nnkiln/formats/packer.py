"""Writes flatbuffer tables by slot, and lays out large byte vectors without copying them."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import flatbuffers
import numpy as np

from nnkiln.ir.types import Array

Chunk: TypeAlias = bytes | memoryview

ALIGNMENT = 16
_LENGTH = struct.Struct("<I")
_SLOT_METHODS = {"<b": "Int8", "<B": "Uint8", "<i": "Int32", "<I": "Uint32", "<Q": "Uint64"}


class Number(NamedTuple):
    code: str  # as in the `struct` module
    value: int
    default: int = 0  # the schema's


class BeyondEnd(NamedTuple):
    """A place `distance` bytes after the last table. It is stored as a uint64 file offset."""

    distance: int


# By slot. An int is a reference, and None an absent field.
Fields: TypeAlias = dict[int, Number | BeyondEnd | int | None]


class Packer:
    """Each method returns a reference to what it wrote, which a later table can hold."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        self.builder = flatbuffers.Builder()
        self.builder.Prep(alignment, 0)  # makes the whole a multiple of it
        self._file_offsets: dict[int, BeyondEnd] = {}

    @property
    def size(self) -> int:
        return int(self.builder.Offset())

    def table(self, fields: Fields) -> int:
        """A number that equals its default is left out."""
        self.builder.StartObject(max(fields, default=-1) + 1)
        for slot, field in fields.items():
            if isinstance(field, Number):
                prepend = getattr(self.builder, f"Prepend{_SLOT_METHODS[field.code]}Slot")
                prepend(slot, field.value, field.default)
            elif isinstance(field, BeyondEnd):
                self.builder.PrependUint64Slot(slot, 0, None)
                self._file_offsets[self.size] = field
            elif field is not None:
                self.builder.PrependUOffsetTRelativeSlot(slot, field, None)
        return int(self.builder.EndObject())

    def tables(self, references: Iterable[int]) -> int:
        written = list(references)
        self.builder.StartVector(_LENGTH.size, len(written), _LENGTH.size)
        for reference in reversed(written):
            self.builder.PrependUOffsetTRelative(reference)
        return int(self.builder.EndVector())

    def numbers(self, code: str, values: Any) -> int:
        return int(self.builder.CreateNumpyVector(np.asarray(values, code)))

    def blob(self, content: bytes) -> int:
        return int(self.builder.CreateByteVector(content))

    def text(self, text: str) -> int:
        return int(self.builder.CreateString(text, errors="replace"))

    def vector_beyond_end(self, position: int) -> int:
        """Refers to the vector whose elements will start `position` bytes after the last table.

        The builder counts backwards from the end of what it has written.
        """
        return _LENGTH.size - position

    def finish(self, root: int, identifier: bytes) -> bytes:
        self.builder.Finish(root, identifier)
        output = self.builder.Output()
        for from_end, place in self._file_offsets.items():
            struct.pack_into("<Q", output, len(output) - from_end, len(output) + place.distance)
        return bytes(output)


class Pool:
    """Byte vectors to follow a flatbuffer's tables. Each is aligned, and equal ones are shared."""

    def __init__(self) -> None:
        self.vectors: list[Array] = []
        self.positions: list[int] = []  # of each one's first element, from the start of the pool
        self.size = 0
        self._by_checksum: dict[tuple[int, int], list[int]] = {}

    def add(self, vector: Array) -> int:
        """Returns its index."""
        alike = self._by_checksum.setdefault((vector.size, zlib.crc32(vector.data)), [])
        for index in alike:
            if np.array_equal(self.vectors[index], vector):
                return index
        alike.append(len(self.vectors))
        start = self.size + _LENGTH.size
        self.vectors.append(vector)
        self.positions.append(start + -start % ALIGNMENT)
        self.size = self.positions[-1] + vector.size
        return alike[-1]

    def chunks(self, with_lengths: bool) -> Iterator[Chunk]:
        end = 0
        for position, vector in zip(self.positions, self.vectors, strict=True):
            length = _LENGTH.pack(vector.size) if with_lengths else b""
            yield length.rjust(position - end, b"\0")
            yield vector.data
            end = position + vector.size
