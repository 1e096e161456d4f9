"""Gives buffers their places and shapes their registers, which turns steps into instructions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.ir.sizes import rounded_up
from nnkiln.passes.arena import Lifetime, plan_arena
from nnkiln.targets.bytecode.encoding import Label
from nnkiln.targets.stackvm.compiler.layouts import Buffer, Tensor
from nnkiln.targets.stackvm.compiler.steps import Address, Padding, Pushed, Step
from nnkiln.targets.stackvm.dialects import since
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.rows import StackInstruction

ALIGNMENT = 8
REGISTERS = 256


def in_a_row(buffers: Iterable[Buffer]) -> int:
    """Returns the pool's size. `lea_buffer` needs even empty tensors to start apart."""
    size = 0
    for buffer in buffers:
        buffer.start = size
        size += rounded_up(max(buffer.nbytes, 1), ALIGNMENT)
    return size


def _buffers(item: Step | Label, pool: str) -> Iterator[Buffer]:
    pushed = item.pushed if isinstance(item, Step) else ()
    return (x.buffer for x in pushed if isinstance(x, Tensor | Address) and x.buffer.pool == pool)


def constants(items: Sequence[Step | Label]) -> bytes:
    used = dict.fromkeys(buffer for item in items for buffer in _buffers(item, "rdata"))
    body = bytearray(in_a_row(used))
    for buffer in used:
        body[buffer.start : buffer.start + buffer.nbytes] = buffer.contents
    return bytes(body)


def plan_data(items: Sequence[Step | Label]) -> int:
    """Returns the pool's size. What enters a loop alive stays so until the loop's end."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    labels: dict[str, int] = {}
    for at, item in enumerate(items):
        for buffer in _buffers(item, "data"):
            first.setdefault(buffer, at)
            last[buffer] = at
        if isinstance(item, Label):
            labels[item.name] = at
        elif (start := labels.get(item.operands.get("target", ""))) is not None:
            inside = (buffer for each in items[start:at] for buffer in _buffers(each, "data"))
            last.update({buffer: at for buffer in inside if first[buffer] < start})
    lifetimes = [Lifetime(buffer.nbytes, first[buffer], last[buffer]) for buffer in first]
    starts, size = plan_arena(lifetimes, ALIGNMENT)
    for buffer, start in zip(first, starts, strict=True):
        buffer.start = start
    return size


class _Emitter:
    def __init__(self, dialect: str) -> None:
        self.table, self.has_interior = instruction_set(dialect), since(dialect, "1.1")
        self.code: list[StackInstruction | Label] = []
        # By their contents, the least recently used first.
        self.registers: dict[tuple[int, ...], int] = {}

    def emit(self, name: str, *operands: Any) -> None:
        self.code.append(self.table.instruction(name, *operands))

    def push(self, x: Pushed) -> None:
        if isinstance(x, Tensor | Address):
            offset = x.offset if isinstance(x, Address) else 0
            self.emit("lea_buffer", x.buffer.pool, 0, x.buffer.start + offset)
        elif isinstance(x, Padding):
            for amount in (*x, 0) if self.has_interior else x:
                self.push(amount)
        elif isinstance(x, float):
            self.emit("ldc_r4", np.float32(x))
        else:
            self.emit("ldc_i4", int(x))

    def register(self, contents: tuple[Any, ...]) -> int:
        if isinstance(contents[0], Padding):
            self.fill("stpaddings", 0, contents)
            return 0
        if (number := self.registers.pop(contents, None)) is None:
            number = len(self.registers)
            if number == REGISTERS:
                number = self.registers.pop(next(iter(self.registers)))
            self.fill("stshape", number, contents)
        self.registers[contents] = number
        return number

    def fill(self, name: str, number: int, contents: tuple[Any, ...]) -> None:
        for x in contents:
            self.push(x)
        self.emit(name, number, len(contents))

    def step(self, step: Step) -> None:
        operands = [step.operands[name] for name in self.table[step.name].fields]
        operands = [self.register(x) if isinstance(x, tuple) else x for x in operands]
        for x in step.pushed:
            self.push(x)
        self.code.append(replace(self.table.instruction(step.name, *operands), comment=step.layer))


def instructions(items: Sequence[Step | Label], dialect: str) -> list[StackInstruction | Label]:
    """The layer of each step is the comment of its last instruction."""
    emitter = _Emitter(dialect)
    for item in items:
        if isinstance(item, Label):
            emitter.code.append(item)
            emitter.registers.clear()
        else:
            emitter.step(item)
    if items and isinstance(items[-1], Label):
        emitter.emit("nop")  # the end of a function is no target for a branch
    return emitter.code
