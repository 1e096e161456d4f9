"""Stands before a `Compilation`, and makes one only for what the cache lacks."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nnkiln.cache import entries
from nnkiln.cache.keys import key_of, request_key, source_has_changed
from nnkiln.cache.model_file import ModelFile
from nnkiln.compiled import Ready, Request, Shapes
from nnkiln.ir.types import Shape
from nnkiln.limits import applied
from nnkiln.locks import new_lock
from nnkiln.state import State

if TYPE_CHECKING:
    from nnkiln.compilation import Compilation
    from nnkiln.model import Model


class CachedCompilation:
    """Only the first shapes go through the cache.

    Later ones share their weights in memory, where each entry would bring a copy of its own.
    """

    def __init__(self, place: Path, file: ModelFile, request: Request, state: State) -> None:
        self.name, self.limits = file.name, request.limits
        self._place, self._file, self._request, self._state = place, file, request, state
        self._lock = new_lock()
        self._made: Compilation | None = None
        self._is_first = True
        self._from_disk: dict[tuple[Shape, ...], Ready] = {}
        self._key = request_key(file.digest, request)
        if self._key and isinstance(request.shapes, Mapping):
            # The compiler may read them much later, when the caller has changed its own.
            shapes = {name: copy(shape) for name, shape in request.shapes.items()}
            self._request = replace(request, shapes=shapes)
        summary = entries.read_summary(place, self._key) if self._key else None
        if not summary or _is_custom(summary.custom_codes) or not file.matches(summary.external):
            made = self._compilation()
            summary = entries.Summary(made.interface, file.external or [], made.custom_codes())
            if self._key and not _is_custom(summary.custom_codes) and not source_has_changed():
                entries.write_summary(place, self._key, summary)
        self.interface, self._summary = summary.interface, summary

    @property
    def model(self) -> Model:
        return self._compilation().model

    def for_shapes(self, shapes: tuple[Shape, ...]) -> Ready:
        with self._lock:
            if shapes in self._from_disk:
                return self._from_disk[shapes]
            if self._is_first and self._key and not _is_custom(self._summary.custom_codes):
                ready = self._through_cache(shapes)
                self._is_first = False
                return ready
        return self._compilation().for_shapes(shapes)

    def for_signature(self, key: str | None, shapes: Shapes | None) -> CachedCompilation:
        request = replace(self._request, signature=key, shapes=shapes)
        return CachedCompilation(self._place, self._file, request, self._state)

    def reset(self) -> None:
        self._state.reset()

    def _through_cache(self, shapes: tuple[Shape, ...]) -> Ready:
        key = key_of(self._key, self._summary.external, shapes)
        if ready := entries.read_program(self._place, key, self._state):
            self._from_disk[shapes] = ready
            return ready
        ready = self._compilation().for_shapes(shapes)
        if ready.standalone and not source_has_changed():
            entries.write_program(self._place, key, ready.standalone, ready)
        return ready

    def _compilation(self) -> Compilation:
        from nnkiln.compilation import Compilation

        with self._lock, applied(self.limits):
            if self._made is None:
                self._made = Compilation.of(self._file.model(), self._request, self._state)
            return self._made


def _is_custom(codes: Sequence[str]) -> bool:
    """Whether a user has given a meaning to one of the codes. That imports the registry."""
    registry = sys.modules.get("nnkiln.layers.custom")
    return not set(codes).isdisjoint(getattr(registry, "REGISTERED_CODES", ()))
