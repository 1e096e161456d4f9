"""Maps object code into this process."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from nnkiln.targets.native.code.machine import host_machine, target_machine

_LOCK = threading.Lock()
_NUMBERS = itertools.count()
# The object code of the runtime itself, by name. The disk cache saves and restores it.
SUPPORT_CODE: dict[str, bytes] = {}


@dataclass(frozen=True, slots=True)
class Loaded:
    """The code stays mapped for as long as this lives."""

    address: int
    library: Any
    callees: tuple[Loaded, ...] = ()  # in other libraries
    objects: tuple[bytes, ...] = ()  # what it was linked from, where that is kept


def support_code(name: str, compile_it: Callable[[], bytes]) -> bytes:
    if name not in SUPPORT_CODE:
        SUPPORT_CODE[name] = compile_it()
    return SUPPORT_CODE[name]


def load(objects: Iterable[bytes], symbol: str) -> Loaded:
    return load_all(objects, [symbol], {})[symbol]


def load_all(
    objects: Iterable[bytes], symbols: Collection[str], imports: Mapping[str, Loaded]
) -> dict[str, Loaded]:
    """The caller must keep the `imports` for as long as code that calls them may run."""
    with _LOCK:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for object_code in objects:
            builder.add_object_img(object_code)
        for name, function in imports.items():
            builder.import_symbol(name, function.address)
        for symbol in symbols:
            builder.export_symbol(symbol)
        library = builder.link(_linker(), f"nnkiln{next(_NUMBERS)}")
        return {symbol: Loaded(library[symbol], library) for symbol in symbols}


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(target_machine(host_machine()))
