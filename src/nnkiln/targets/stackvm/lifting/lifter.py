"""Follows a function's instructions, and builds the graph of what its tensor instructions do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.errors import ExecutionError, UnsupportedError, within
from nnkiln.ir.graph import Graph, Origin, Value, constant
from nnkiln.ir.types import UINT8, Array, Shape, is_integer
from nnkiln.limits import Limits
from nnkiln.targets.bytecode.faults import check_depth
from nnkiln.targets.machine import Position
from nnkiln.targets.stackvm import effects
from nnkiln.targets.stackvm.addresses import (
    AddressMap,
    Region,
    buffer_address,
    pool_region,
    start_of,
)
from nnkiln.targets.stackvm.arithmetic import signed
from nnkiln.targets.stackvm.container import DATATYPES
from nnkiln.targets.stackvm.decoding import Decoded
from nnkiln.targets.stackvm.lifting.contents import Contents
from nnkiln.targets.stackvm.rows import Number, StackInstruction, check_tags, tag_of
from nnkiln.targets.stackvm.tensors import Setting, Window, plan
from nnkiln.targets.stackvm.tensors.windows import dense_window
from nnkiln.targets.stackvm.verifier import Key, function_name, verify

_OBSTACLES = {
    **dict.fromkeys(("br", "br_true", "br_false"), "the code branches"),
    "call": "the code calls a subroutine",
    "ecall": "the code calls the host",
    "throw": "the code raises an error",
}


def lift(decoded: Decoded, limits: Limits) -> Graph:
    """The entry function. Its inputs and outputs have the types of the ports, and no names.

    An UnsupportedError says why there is no graph, and an ExecutionError what is wrong with the
    code, which the interpreter would report too.
    """
    if reason := decoded.foreign_modules():
        raise UnsupportedError(reason)
    for finding in verify(decoded.model, decoded.code, decoded.dialect):
        if not finding.is_warning:
            raise ExecutionError(f"{finding.place}: {finding.message}")
    try:
        return _Lifter(decoded, limits).graph()
    except UnsupportedError as error:
        raise UnsupportedError(f'{error}; target="stackvm" runs it') from None


class _Lifter:
    """The verifier has proved the stack's depth."""

    def __init__(self, decoded: Decoded, limits: Limits) -> None:
        self.decoded, self.model, self.limits = decoded, decoded.model, limits
        self.addresses, self.b = AddressMap(self.model, self.model.entry), Builder()
        self.regions: dict[int, Contents] = defaultdict(lambda: Contents(self.b))
        self.shapes: dict[int, dict[int, Shape]] = defaultdict(dict)
        self.paddings: dict[int, dict[int, tuple[Shape, ...]]] = defaultdict(dict)
        self.depth = self.called_instructions = 0
        for index, module in enumerate(self.model.modules):
            rdata = constant(np.frombuffer(module.section(".rdata"), UINT8))
            self.regions[pool_region(index, "rdata")].write(dense_window(0, rdata.type), rdata)

    def graph(self) -> Graph:
        entry, ports = self.model.entry, self.addresses.ports()
        windows = list(map(dense_window, ports, (*entry.inputs, *entry.outputs)))
        for window in windows[: len(entry.inputs)]:
            self._write(window, self.b.input(window.dtype, window.shape))
        self._run((self.model.entry_module, self.model.entry_function), ports)
        return self.b.graph(*map(self._read, windows[len(entry.inputs) :]))

    def _read(self, window: Window) -> Value:
        region, offset = effects.locate_window(self.addresses, window, writes=False)
        return self.regions[region].read(replace(window, address=offset))

    def _write(self, window: Window, value: Value) -> None:
        region, offset = effects.locate_window(self.addresses, window, writes=True)
        self.regions[region].write(replace(window, address=offset), value)

    def _known(self, window: Window) -> Array:
        if (data := self._read(window).data) is None:
            raise UnsupportedError("it needs a number that is known only at run time")
        return data

    def _setting(self, module: int) -> Setting:
        registers = self.shapes[module], self.paddings[module]
        return Setting(self.decoded.dialect, *registers, self.limits.memory, self._known)

    def _run(self, key: Key, ports: Sequence[int]) -> None:
        code = self.decoded.code[key]
        check_depth(self.depth, self.limits)
        self.called_instructions += len(code) if self.depth else 0
        if self.called_instructions > self.limits.nodes:  # Calls are inlined.
            raise UnsupportedError(
                f"its calls run over {self.limits.nodes:,} instructions (limit nodes)"
            )
        self.depth += 1
        stack: list[Number] = []
        for instruction in code:
            opcode = instruction.opcode
            if opcode.family == "ret":
                break
            slots = opcode.popped(instruction.operands)
            kept = len(stack) - len(slots)
            with within(f"{Position(function_name(key), instruction.offset)}: {opcode.name}"):
                check_tags(slots, [*map(tag_of, stack[kept:])])
                stack[kept:] = self._pushed(key, ports, instruction, stack[kept:])
        self.depth -= 1

    def _pushed(
        self, key: Key, ports: Sequence[int], instruction: StackInstruction, popped: list[Any]
    ) -> list[Number]:
        opcode, operands, (module, index) = instruction.opcode, instruction.operands, key
        match opcode.family:
            case "compute":
                assert opcode.compute
                return [opcode.compute(*operands.values(), *popped)]
            case "dup":
                return popped * 2
            case "lea_gp":
                return [effects.general_address(operands)]
            case "lea_buffer":
                function = self.model.modules[module].functions[index]
                place = operands["location"], operands["offset"]
                return [buffer_address(module, function, ports, *place)]
            case "ldarg":
                return [ports[effects.argument_index(instruction, len(ports))]]
            case "load":
                cell = self._known(_element(instruction, *popped))
                return [signed(int(cell)) if is_integer(cell.dtype) else np.float32(cell)]
            case "store":
                window = _element(instruction, *popped[:-1])
                with np.errstate(all="ignore"):
                    self._write(window, constant(np.asarray(popped[-1]).astype(window.dtype)))
            case "stshape":
                self.shapes[module][operands["rshape"]] = tuple(popped)
            case "stpaddings":
                paddings = effects.grouped_paddings(popped, operands["rank"])
                self.paddings[module][operands["rpaddings"]] = paddings
            case "tensor" if opcode.function == "call":
                self._call(module, operands, popped)
            case "tensor":
                self._inline(module, instruction, popped)
            case family if family not in ("nop", "pop", "break"):
                raise UnsupportedError(_OBSTACLES[family])
        return []

    def _inline(self, module: int, instruction: StackInstruction, popped: list[Number]) -> None:
        opcode = instruction.opcode
        self.b.origin = Origin(instruction.offset, opcode.name)
        step = plan(opcode.function, instruction.operands, popped, self._setting(module))
        results = self.b.inline(step.graph, [*map(self._read, step.reads)])
        for window, y in zip(step.writes, results, strict=True):
            self._write(window, y)

    def _call(self, module: int, operands: Mapping[str, Any], popped: list[Number]) -> None:
        """The callee works in the caller's buffers, and in dense copies of the strided ones."""
        key, callee = effects.callee_of(self.model, operands)
        ports, copied = [], []
        for window, is_output in effects.bound_windows(
            callee, operands, popped, self._setting(module)
        ):
            effects.locate_window(self.addresses, window, is_output)
            if window.is_dense:
                ports.append(window.address)
                continue
            region, copies = self.addresses.regions().stop, self.addresses.copies
            copies.append(Region(f"copy{len(copies)}", window.size * window.dtype.itemsize))
            copy = dense_window(start_of(region), window)
            self._write(copy, self._read(window))
            ports.append(copy.address)
            copied.append((region, copy, window if is_output else None))
        self._run(key, ports)
        for region, copy, destination in reversed(copied):
            if destination:
                self._write(destination, self._read(copy))
            self.addresses.copies.pop()
            del self.regions[region]


def _element(instruction: StackInstruction, address: int, index: int = 0) -> Window:
    dtype = DATATYPES[instruction.opcode.element]
    return Window(signed(address + index * dtype.itemsize), dtype, (), ())
