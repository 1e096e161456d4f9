"""Maps object code into this process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

from nnkiln.locks import new_lock
from nnkiln.targets.native.code.machine import host_machine, target_machine

_LOCK = new_lock()
_NUMBERS = itertools.count()
# A linker keeps 9 KB for each library that it ever had, until it and all of them are dropped.
_LIBRARIES_OF_A_LINKER = 16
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
        number = next(_NUMBERS)
        library = builder.link(_linker(number // _LIBRARIES_OF_A_LINKER), f"nnkiln{number}")
        return {symbol: Loaded(library[symbol], library) for symbol in symbols}


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A library keeps its linker alive.

    JITLink maps an object in one piece. The older linker maps code and constants apart, and aborts
    if they land more than 2 GiB from each other.
    """
    return llvm.create_lljit_compiler(target_machine(host_machine()), use_jit_link=True)
