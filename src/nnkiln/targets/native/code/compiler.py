"""Compiles the kernels of a large model on another thread, while the next are being written.

A kernel that the memo in force knows is not compiled again, but called where it is.
"""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from nnkiln.core import memo
from nnkiln.targets.native.code.llvm_text import Printed, print_module
from nnkiln.targets.native.code.machine import Machine, object_code
from nnkiln.targets.native.runtime.loader import Loaded, load_all

# About 50 ms of work. Each batch also waits for the GIL a dozen times.
_LEAST_BATCH_CHARACTERS = 60_000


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
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, kernel: Printed) -> None:
        name = kernel.name
        if loaded := memo.recall((self._machine, name)):
            self._sent[name], self._loaded[name] = kernel, loaded
        if name not in self._sent and name not in self._waiting:
            self._waiting[name] = kernel
            self._waiting_characters += len(kernel.body)
        is_idle = not self._objects or self._objects[-1].done()
        if is_idle and self._waiting_characters >= _LEAST_BATCH_CHARACTERS:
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
        return replace(functions[caller.name], callees=tuple(self._loaded.values()))
