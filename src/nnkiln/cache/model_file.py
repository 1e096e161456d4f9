"""A model that is known by its hash, and parsed only if the cache lacks something."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nnkiln import sources
from nnkiln.errors import FormatError
from nnkiln.locks import new_lock
from nnkiln.sources import Contents, Part, Source

if TYPE_CHECKING:
    from nnkiln.model import Model

# A larger file is held open instead, which also outlasts its being deleted or replaced.
_MOST_BYTES_HELD = 1 << 20


class ModelFile:
    def __init__(self, source: Source) -> None:
        self._descriptor: int | None = None
        with sources.opened(source) as ((self.name, data, self._path), file):
            if file and file.seekable() and len(data) > _MOST_BYTES_HELD:
                self._descriptor = os.dup(file.fileno())
                self._close = weakref.finalize(self, os.close, self._descriptor)
        self.digest = hashlib.sha256(data).hexdigest()
        self.external: Sequence[Part] | None = None  # until it is parsed or matched
        self._data: bytes | None = data
        self._model: Model | None = None
        self._lock = new_lock()

    def matches(self, external: Sequence[Part]) -> bool:
        """Whether that is its external data. If so, a large file's bytes are let go."""
        with self._lock:
            if self.external is not None:
                return self.external == external
            try:
                with sources.noting_external() as found:
                    for location, offset, length, _ in external:
                        sources.read_external(self._path, location, offset, length)
            except FormatError:
                return False
            if found == external:
                self.external = found
                self._data = self._data if self._descriptor is None else None
            return found == external

    def model(self) -> Model:
        from nnkiln.model import parse

        with self._lock:
            if self._model is None:
                data = self._read_again() if self._data is None else self._data
                with sources.noting_external() as external:
                    model = parse(Contents(self.name, data, self._path))
                if self.external not in (None, external):
                    raise FormatError("its external data has changed; compile the model again")
                self._model, self.external, self._data = model, external, None
                if self._descriptor is not None:
                    self._close()
            return self._model

    def _read_again(self) -> bytes:
        """By offset, because a forked process shares the descriptor's position."""
        assert self._descriptor is not None
        chunks, offset = [], 0
        try:
            while chunk := os.pread(self._descriptor, 1 << 28, offset):
                chunks.append(chunk)
                offset += len(chunk)
        except OSError as error:
            raise FormatError(f"it cannot be read again: {error.strerror}") from None
        data = b"".join(chunks)
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise FormatError("the file has been written to since; compile it again")
        return data
