"""Compiles the kernels of a large model on another thread, while the next are being written.

A kernel that the memo in force knows is not compiled again, but called where it is.
"""

from __future__ import annotations

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from nnkiln.core import memo
from nnkiln.targets.native.code.llvm_text import Printed, print_module
from nnkiln.targets.native.code.machine import Machine, object_code
from nnkiln.targets.native.runtime.loader import Loaded, load_all

# Large beside what LLVM takes for an empty module, and small enough to give it an early start.
_LEAST_BATCH_CHARACTERS = 30_000
# Each of a batch's twenty calls of LLVM ends by waiting this long for the GIL, by default 5 ms.
_SWITCH_SECONDS = 0.0002


class Compiler:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._pool = ThreadPoolExecutor(1, "nnkiln-compiler")
        self._sent: dict[str, Printed] = {}  # those that are loaded already too
        self._loaded: dict[str, Loaded] = {}
        self._waiting: dict[str, Printed] = {}
        self._waiting_characters = 0
        self._objects: list[Future[bytes]] = []
        self._usual_switch_seconds = sys.getswitchinterval()

    def __enter__(self) -> Self:
        self._switch_after(_SWITCH_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._switch_after(self._usual_switch_seconds)

    def _switch_after(self, seconds: float) -> None:
        """Of compilations that overlap, only one that found the interval long restores it."""
        if self._usual_switch_seconds > 2 * _SWITCH_SECONDS:
            sys.setswitchinterval(seconds)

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

    def finish(self, caller: Printed) -> Loaded:
        """The function that calls the kernels."""
        text = print_module([*self._waiting.values(), caller], elsewhere=self._sent.values())
        objects = [object_code(text, self._machine), *(each.result() for each in self._objects)]
        new = (self._sent.keys() | self._waiting.keys()) - self._loaded.keys()
        functions = load_all(objects, [caller.name, *new], self._loaded)
        for name in new:
            memo.remember((self._machine, name), functions[name])
        callees = tuple(self._loaded.values())
        return replace(functions[caller.name], callees=callees, objects=tuple(objects))
