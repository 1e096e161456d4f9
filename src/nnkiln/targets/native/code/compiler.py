"""Compiles the kernels of a large model on another thread, while the next are being written.

A kernel that the memo in force knows is not compiled again, but called where it is.
"""

from __future__ import annotations

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from nnkiln.core import memo
from nnkiln.locks import new_lock
from nnkiln.targets.native.code.llvm_text import Printed, print_module
from nnkiln.targets.native.code.machine import Machine, object_code
from nnkiln.targets.native.runtime.loader import Loaded, load_all

# Large beside what LLVM takes for an empty module, and small enough to give it an early start.
_LEAST_BATCH_CHARACTERS = 30_000
# Each of a batch's twenty calls of LLVM ends by waiting this long for the GIL, by default 5 ms.
_SWITCH_SECONDS = 0.0002


class _Haste:
    """Keeps the switch interval short from the first compiler's start to the last one's end."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._compilers: set[Compiler] = set()
        self._usual = self._short = sys.getswitchinterval()

    def begin(self, compiler: Compiler) -> None:
        with self._lock:
            if not self._compilers:
                self._usual = sys.getswitchinterval()
                self._set(min(self._usual, _SWITCH_SECONDS))
                self._short = sys.getswitchinterval()
            self._compilers.add(compiler)

    def end(self, compiler: Compiler) -> None:
        """An interval that the program has chosen in the meantime stays."""
        with self._lock:
            self._compilers.discard(compiler)
            if not self._compilers and sys.getswitchinterval() == self._short:
                self._set(self._usual)

    @staticmethod
    def _set(seconds: float) -> None:
        sys.setswitchinterval(seconds + 1e-7)  # Python cuts it to whole microseconds.


_HASTE = _Haste()


class Compiler:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._pool = ThreadPoolExecutor(1, "nnkiln-compiler")
        self._sent: dict[str, Printed] = {}  # those that are loaded already too
        self._loaded: dict[str, Loaded] = {}
        self._waiting: dict[str, Printed] = {}
        self._waiting_characters = 0
        self._objects: list[Future[bytes]] = []

    def __enter__(self) -> Self:
        _HASTE.begin(self)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._pool.shutdown(cancel_futures=True)
        finally:
            _HASTE.end(self)

    def add(self, kernel: Printed) -> None:
        name = kernel.name
        if loaded := memo.recall((self._machine, name)):
            self._sent[name], self._loaded[name] = kernel, loaded
        if name not in self._sent and name not in self._waiting:
            self._waiting[name] = kernel
            self._waiting_characters += len(kernel.body)
        if self._waiting_characters >= _LEAST_BATCH_CHARACTERS:
            text = print_module(self._waiting.values())
            self._objects.append(self._pool.submit(object_code, text, self._machine))
            self._sent |= self._waiting
            self._waiting, self._waiting_characters = {}, 0

    def finish(self, *callers: Printed) -> Loaded:
        """The last of the functions that call the kernels."""
        caller = callers[-1]
        text = print_module([*self._waiting.values(), *callers], elsewhere=self._sent.values())
        objects = [object_code(text, self._machine), *(each.result() for each in self._objects)]
        new = (self._sent.keys() | self._waiting.keys()) - self._loaded.keys()
        functions = load_all(objects, [caller.name, *new], self._loaded)
        for name in new:
            memo.remember((self._machine, name), functions[name])
        callees = tuple(self._loaded.values())
        return replace(functions[caller.name], callees=callees, objects=tuple(objects))
