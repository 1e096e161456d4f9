"""Runs StackVM code. The verifier has proved the stack's depth, the branches and the registers;
tags and accesses to memory are checked here, since they may depend on data.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkiln.errors import Error, ExecutionError, UnsupportedError
from nnkiln.ir.types import Array, Shape
from nnkiln.limits import check_time, remedy
from nnkiln.targets.bytecode import faults
from nnkiln.targets.bytecode.text import show
from nnkiln.targets.machine import Event, Options, Position, refuse_errors
from nnkiln.targets.stackvm import effects
from nnkiln.targets.stackvm.addresses import (
    AddressMap,
    Region,
    buffer_address,
    pool_region,
    split,
    start_of,
)
from nnkiln.targets.stackvm.arithmetic import signed
from nnkiln.targets.stackvm.container import DATATYPES, Function
from nnkiln.targets.stackvm.decoding import Decoded
from nnkiln.targets.stackvm.kernels import Kernels
from nnkiln.targets.stackvm.rows import (
    INTEGER,
    REAL,
    Number,
    Slot,
    StackInstruction,
    check_tags,
    tag_of,
)
from nnkiln.targets.stackvm.tensors import Setting, Window, remembering_plan
from nnkiln.targets.stackvm.verifier import Key, function_name, verify
from nnkiln.targets.tokens import with_comment

_TYPES = {INTEGER: int, REAL: np.float32}

_Handler: TypeAlias = Callable[..., Event | None]


class _Prepared(NamedTuple):
    """An instruction, with all that can be worked out before it runs."""

    instruction: StackInstruction
    handler: _Handler
    slots: tuple[Slot, ...]
    types: list[type | None]  # what the popped values usually are, which saves checking further
    constant: Number | None  # if all it does is to push that


@dataclass(frozen=True, slots=True)
class _Routine:
    key: Key
    function: Function
    code: list[_Prepared]
    indices: Mapping[int, int]  # of the instructions, by offset


@dataclass(slots=True)
class _Frame:
    routine: _Routine
    ports: Sequence[int]
    arguments: Sequence[Number]
    next: int = 0
    stack: list[Number] = field(default_factory=list)
    on_return: Callable[[_Frame], None] | None = None


@dataclass(slots=True)
class _Registers:
    shapes: dict[int, Shape] = field(default_factory=dict)
    paddings: dict[int, tuple[tuple[int, ...], ...]] = field(default_factory=dict)


class Executable:
    """Verified code. It holds nothing of any one call, so threads may share it."""

    def __init__(self, decoded: Decoded, options: Options, layers: Mapping[int, str]) -> None:
        if reason := decoded.foreign_modules():
            raise UnsupportedError("the file cannot run here:", [reason])
        self.model, self.dialect = decoded.model, decoded.dialect
        self.options, self.layers, self.plan = options, layers, remembering_plan()
        addresses = AddressMap(self.model, self.model.entry)
        self.regions = [addresses.region(number) for number in addresses.regions()]
        needed = sum(region.size for region in self.regions if region.is_writable)
        self.spare_bytes = options.limits.memory - needed
        if self.spare_bytes < 0:
            raise ExecutionError(
                f"its pools have {needed:,} bytes, which is over the memory limit of "
                f"{options.limits.memory:,}; {remedy('memory')}"
            )
        refuse_errors(verify(self.model, decoded.code, self.dialect, self.plan, self.spare_bytes))
        self.constants = {
            pool_region(number, "rdata"): np.frombuffer(module.section(".rdata"), np.uint8)
            for number, module in enumerate(self.model.modules)
        }
        self.kernels = Kernels(lambda at: split(at.address)[0] in self.constants, self.spare_bytes)
        self.routines = {key: self._routine(key, code) for key, code in decoded.code.items()}

    def _routine(self, key: Key, code: Sequence[StackInstruction]) -> _Routine:
        prepared = []
        for instruction in code:
            opcode, operands = instruction.opcode, instruction.operands
            slots = opcode.popped(operands)
            handler = _tensor_call if opcode.function == "call" else _HANDLERS[opcode.family]
            constant = opcode.compute(*operands.values()) if opcode.compute and not slots else None
            types = [_TYPES.get(slot.tag) for slot in slots]
            prepared.append(_Prepared(instruction, handler, slots, types, constant))
        function = self.model.modules[key[0]].functions[key[1]]
        return _Routine(key, function, prepared, {x.offset: n for n, x in enumerate(code)})


class StackProcess:
    """One call of the entry function. Its pools start as zeros, and its inputs are copies."""

    def __init__(self, executable: Executable, inputs: Sequence[Array]) -> None:
        model = executable.model
        self.executable, self.limits = executable, executable.options.limits
        self.addresses = AddressMap(model, model.entry)
        self.spare_bytes, self.steps = executable.spare_bytes, 0
        self.registers = [_Registers() for _ in model.modules]
        self.memory = [np.zeros(0, np.uint8)] + [
            np.zeros(each.size, np.uint8) if each.is_writable else executable.constants[number]
            for number, each in enumerate(executable.regions, 1)
        ]
        self.latest: list[tuple[str, Window]] = []  # of the last tensor instruction
        for port, array in zip(self._ports(), inputs, strict=False):
            port[...] = array
        self.calls: list[_Frame] = []
        ports = self.addresses.ports()
        self.enter(
            _Frame(executable.routines[model.entry_module, model.entry_function], ports, ports)
        )
        self._return_from_finished_calls()

    def step(self) -> Event | None:
        if not self.steps % faults.STEPS_PER_CLOCK:
            check_time()
        frame = self.calls[-1]
        index, stack = frame.next, frame.stack
        instruction, handler, slots, types, constant = frame.routine.code[index]
        frame.next += 1
        self.steps += 1
        event = None
        kept = len(stack) - len(slots)
        popped = stack[kept:]
        try:
            if self.limits.steps is not None and self.steps > self.limits.steps:
                raise faults.too_many_steps(self.limits)
            if constant is not None:
                stack.append(constant)
            else:
                if [*map(type, popped)] != types:
                    check_tags(slots, [*map(tag_of, popped)])
                del stack[kept:]
                event = handler(self, frame, instruction, *popped)
        except (Error, MemoryError) as error:
            frame.next, stack[kept:] = index, popped  # for the debugger to show
            position = Position(function_name(frame.routine.key), instruction.offset)
            layer = self._layer(frame)
            raise faults.located(error, position, instruction.opcode.name, layer) from error
        if handler is _tensor_call or frame.next == len(frame.routine.code):
            self._return_from_finished_calls()
        return event

    def _return_from_finished_calls(self) -> None:
        calls = self.calls
        while calls and calls[-1].next == len(calls[-1].routine.code):
            frame = calls.pop()
            if frame.on_return:
                frame.on_return(frame)

    def enter(self, frame: _Frame) -> None:
        faults.check_depth(len(self.calls), self.limits)
        self.calls.append(frame)

    def view(self, window: Window, writes: bool = False) -> Array:
        region, offset = effects.locate_window(self.addresses, window, writes)
        return window.view(self.memory[region], offset)

    def element(self, instruction: StackInstruction, *where: int) -> Array:
        region, offset = effects.locate_element(self.addresses, instruction, *where)
        return np.ndarray((), DATATYPES[instruction.opcode.element], self.memory[region], offset)

    def setting(self, frame: _Frame) -> Setting:
        own = self.registers[frame.routine.key[0]]
        dialect = self.executable.dialect
        return Setting(dialect, own.shapes, own.paddings, self.spare_bytes, self.view)

    def add_copy(self, array: Array) -> int:
        """The address of a dense copy, which lasts until `drop_copy`."""
        if array.nbytes > self.spare_bytes:
            raise ExecutionError(f"a copy of {array.nbytes:,} bytes is over the memory limit")
        self.spare_bytes -= array.nbytes
        self.addresses.copies.append(Region(f"copy{len(self.addresses.copies)}", array.nbytes))
        self.memory.append(array.flatten().view(np.uint8))
        return start_of(len(self.memory) - 1)

    def drop_copy(self) -> Array:
        self.spare_bytes += self.addresses.copies.pop().size
        self.latest = []
        return self.memory.pop()

    def _ports(self) -> list[Array]:
        function, buffers = self.addresses.function, self.memory[self.addresses.first_port :]
        pairs = zip((*function.inputs, *function.outputs), buffers, strict=False)
        return [buffer.view(port.dtype).reshape(port.shape) for port, buffer in pairs]

    def outputs(self) -> list[Array]:
        return self._ports()[len(self.addresses.function.inputs) :]

    def frames(self) -> list[Position]:
        return [
            Position(
                function_name(frame.routine.key),
                frame.routine.code[frame.next - (frame is not self.calls[-1])].instruction.offset,
            )
            for frame in self.calls
        ]

    def mnemonics(self) -> dict[Position, str]:
        return {
            Position(function_name(key), each.instruction.offset): each.instruction.opcode.name
            for key, routine in self.executable.routines.items()
            for each in routine.code
        }

    def instruction(self) -> str:
        frame = self.calls[-1]
        return with_comment(show(frame.routine.code[frame.next].instruction), self._layer(frame))

    def _layer(self, frame: _Frame) -> str:
        """The source of the frame's next instruction. Only the entry function's are noted."""
        if frame.routine.function is not self.addresses.function:
            return ""
        return self.executable.layers.get(frame.routine.code[frame.next].instruction.offset, "")

    def values(self) -> dict[str, Any]:
        """An address is shown as data+64. `read0` and `wrote0` are of the last tensor function."""
        found: dict[str, Any] = {}
        if self.calls:
            frame = self.calls[-1]
            own = self.registers[frame.routine.key[0]]
            found["stack"] = self._shown(frame.stack)
            found["arguments"] = self._shown(frame.arguments)
            found |= {f"s{number}": shape for number, shape in sorted(own.shapes.items())}
            found |= {f"p{number}": each for number, each in sorted(own.paddings.items())}
        found |= {name: self.view(window) for name, window in self.latest}
        arrays = self.memory[1 : self.addresses.first_port] + self._ports()
        return found | {r.name: x for r, x in zip(self.executable.regions, arrays, strict=True)}

    def _shown(self, values: Sequence[Number]) -> tuple[Any, ...]:
        return tuple(
            self.addresses.shown(value) or value if isinstance(value, int) else float(str(value))
            for value in values
        )


def _nothing(process: StackProcess, frame: _Frame, _: StackInstruction, *popped: Number) -> None:
    pass


def _compute(process: StackProcess, frame: _Frame, at: StackInstruction, *popped: Number) -> None:
    assert at.opcode.compute
    frame.stack.append(at.opcode.compute(*popped))


def _load(process: StackProcess, frame: _Frame, at: StackInstruction, *where: int) -> None:
    cell = process.element(at, *where)
    is_integer = at.opcode.pushes[0].tag == INTEGER
    frame.stack.append(signed(int(cell)) if is_integer else cell.astype(np.float32).flat[0])


def _store(process: StackProcess, frame: _Frame, at: StackInstruction, *popped: Any) -> None:
    *where, value = popped
    cell = process.element(at, *where)
    with np.errstate(all="ignore"):
        cell[...] = signed(value, 8 * cell.itemsize) if isinstance(value, int) else np.array(value)


def _lea_buffer(process: StackProcess, frame: _Frame, at: StackInstruction) -> None:
    routine, where = frame.routine, (at.operands["location"], at.operands["offset"])
    frame.stack.append(buffer_address(routine.key[0], routine.function, frame.ports, *where))


def _ldarg(process: StackProcess, frame: _Frame, at: StackInstruction) -> None:
    frame.stack.append(frame.arguments[effects.argument_index(at, len(frame.arguments))])


def _stshape(process: StackProcess, frame: _Frame, at: StackInstruction, *lengths: int) -> None:
    process.registers[frame.routine.key[0]].shapes[at.operands["rshape"]] = lengths


def _stpaddings(process: StackProcess, frame: _Frame, at: StackInstruction, *sizes: int) -> None:
    paddings = effects.grouped_paddings(sizes, at.operands["rank"])
    process.registers[frame.routine.key[0]].paddings[at.operands["rpaddings"]] = paddings


def _branch(is_taken: Callable[..., bool]) -> _Handler:
    def branch(process: StackProcess, frame: _Frame, at: StackInstruction, *popped: int) -> None:
        if is_taken(*popped):
            frame.next = frame.routine.indices[at.operands["target"]]

    return branch


def _ret(process: StackProcess, frame: _Frame, at: StackInstruction) -> None:
    frame.next = len(frame.routine.code)


def _call(process: StackProcess, frame: _Frame, at: StackInstruction, *arguments: Number) -> None:
    start = frame.routine.indices[at.operands["target"]]
    called = replace(frame, arguments=arguments, next=start, stack=[])
    called.on_return = lambda finished: frame.stack.extend(finished.stack)
    process.enter(called)


def _ecall(process: StackProcess, frame: _Frame, at: StackInstruction, *popped: Number) -> None:
    *arguments, service = popped
    name, imports = f"ecall_{service}", process.executable.options.imports
    if name not in imports:
        raise ExecutionError(f"no function is imported as {name}")
    try:
        result = imports[name](*arguments)
    except Exception as error:
        raise ExecutionError(f"{name} raised {type(error).__name__}: {error}") from error
    if isinstance(result, np.ndarray | np.generic) and result.size == 1:
        result = result.item()
    if not isinstance(result, int | float | None):
        raise ExecutionError(f"{name} must return a number or None, not {type(result).__name__}")
    with np.errstate(over="ignore"):
        frame.stack.append(np.float32(result) if isinstance(result, float) else signed(result or 0))


def _throw(process: StackProcess, frame: _Frame, at: StackInstruction, code: Number) -> None:
    raise ExecutionError(f"the program threw {code}")


def _tensor(process: StackProcess, frame: _Frame, at: StackInstruction, *popped: Number) -> None:
    plan, values = process.executable.plan, effects.plain(popped)
    step = plan(at.opcode.function, at.operands, values, process.setting(frame))
    process.executable.kernels.run(step, process.view)
    sides = ("read", step.reads), ("wrote", step.writes)
    process.latest = [(f"{verb}{n}", each) for verb, side in sides for n, each in enumerate(side)]


def _tensor_call(process: StackProcess, frame: _Frame, at: StackInstruction, *popped: int) -> None:
    key, callee = effects.callee_of(process.executable.model, at.operands)
    ports, copied = [], []
    for window, is_output in effects.bound_windows(
        callee, at.operands, popped, process.setting(frame)
    ):
        array = process.view(window, is_output)
        ports.append(window.address if window.is_dense else process.add_copy(array))
        if not window.is_dense:
            copied.append((array, is_output))

    def copy_back(finished: _Frame) -> None:
        for array, is_output in reversed(copied):
            copy = process.drop_copy()
            if is_output:
                array[...] = copy.view(array.dtype).reshape(array.shape)

    process.enter(_Frame(process.executable.routines[key], ports, ports, on_return=copy_back))


# By family. A handler takes the process, the frame, the instruction and the popped values.
_HANDLERS: dict[str, _Handler] = {
    "nop": _nothing,
    "pop": _nothing,
    "dup": lambda process, frame, at, value: frame.stack.extend((value, value)),
    "compute": _compute,
    "load": _load,
    "store": _store,
    "lea_gp": lambda process, frame, at: frame.stack.append(effects.general_address(at.operands)),
    "lea_buffer": _lea_buffer,
    "ldarg": _ldarg,
    "stshape": _stshape,
    "stpaddings": _stpaddings,
    "br": _branch(lambda: True),
    "br_true": _branch(lambda a: a != 0),
    "br_false": _branch(lambda a: a == 0),
    "ret": _ret,
    "call": _call,
    "ecall": _ecall,
    "throw": _throw,
    "break": lambda process, frame, at: Event("break"),
    "tensor": _tensor,
}
