"""Runs verified modules, to the end or a step at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnkiln.errors import Error, ExecutionError, InputError, OptionError, within
from nnkiln.ir.graph import Value
from nnkiln.ir.types import BOOL, Array, TensorType
from nnkiln.limits import check_time
from nnkiln.locks import new_lock
from nnkiln.targets.bytecode import faults
from nnkiln.targets.machine import Event, Options, Position, refuse_errors
from nnkiln.targets.v0 import container, notes
from nnkiln.targets.v0.buffers import loaded
from nnkiln.targets.v0.container import FREE, Function, Type
from nnkiln.targets.v0.instructions import V0Instruction, lettered
from nnkiln.targets.v0.operands import ELEMENTS
from nnkiln.targets.v0.state import Frame, Image, Routine, State, fits
from nnkiln.targets.v0.text import show_briefly
from nnkiln.targets.v0.verifier import verify


def load(data: bytes, options: Options) -> tuple[Image, Routine]:
    """The module, ready to run, and the function to call."""
    module = container.read(data)
    verified = verify(module)
    refuse_errors(verified.findings)
    routines = list(map(_routine, module.functions, module.names(), verified.bodies))
    exported = {routines[index].name: routines[index] for index in module.exports}
    if options.entry is not None and options.entry not in exported:
        raise OptionError(f"the module exports {list(exported)}, but not {options.entry!r}")
    imports = [routines[index] for index in module.imports]
    statics = {} if options.kept is None else options.kept
    image = Image(routines, imports, options.imports, options.limits, statics)
    return image, routines[module.exports[0]] if options.entry is None else exported[options.entry]


def _routine(function: Function, name: str, body: Sequence[V0Instruction]) -> Routine:
    indices = {instruction.offset: index for index, instruction in enumerate(body)}
    preparations: dict[str, Callable[[Any], Any]] = {"b": indices.__getitem__, "c": loaded}
    steps = [
        (
            instruction.opcode.execute,
            tuple(
                preparations[letter](operand) if letter in preparations else operand
                for letter, operand in lettered(instruction)
            ),
        )
        for instruction in body
    ]
    return Routine(function, name, body, steps, notes.layers(function, indices) if body else {})


def program(data: bytes, options: Options) -> Callable[[Sequence[Array]], Sequence[Array]]:
    image, entry = load(data, options)
    needed = dict.fromkeys(routine.function.name for routine in image.imports)
    if unbound := [name for name in needed if name not in image.hosts]:
        raise OptionError(f"the module imports {unbound}, which `imports` must bind to functions")
    interface = notes.interface(entry.function)
    opcodes = {each.opcode.name for routine in image.routines for each in routine.instructions}
    turns = new_lock() if "alloc_static" in opcodes else contextlib.nullcontext()

    def run(inputs: Sequence[Array]) -> Sequence[Array]:
        with turns:
            call = Call(image, entry, interface, inputs)
            call.execute(to_the_end=True)
        return call.outputs()

    return run


def start(data: bytes, inputs: Sequence[Array], options: Options) -> Call:
    image, entry = load(data, options)
    return Call(image, entry, notes.interface(entry.function), inputs)


class Call:
    """The machine's `Process`."""

    def __init__(
        self,
        image: Image,
        entry: Routine,
        interface: tuple[Sequence[Value], Sequence[Value]],
        inputs: Sequence[Array],
    ) -> None:
        expected, self._results = interface
        if len(inputs) != len(expected):
            raise InputError(f"{entry.name} takes {len(expected)} inputs, not {len(inputs)}")
        self._executed = 0
        self._state = State(image)
        with within(str(Position(entry.name, 0))):
            self._state.enter(entry, (), ())
            for local, declared in enumerate(entry.function.inputs):
                self._state.locals[local] = self._argument(inputs[local], expected[local], declared)

    def _argument(self, array: Array, expected: Value, declared: Type) -> Array:
        """A copy, as the code may write into its arguments."""
        is_free = FREE in declared.shape
        wanted = declared.shape if is_free else expected.shape
        if array.dtype != expected.dtype or not fits(array.shape, wanted):
            given = TensorType(array.dtype, array.shape)
            raise InputError(f"an input must be {expected.type}, not {given}")
        shape = array.shape if is_free else declared.shape
        buffer = self._state.allocate(ELEMENTS[declared.element], shape)
        buffer.view(array.dtype)[...] = array.reshape(shape)
        return buffer

    def execute(self, to_the_end: bool) -> Event | None:
        state, frames = self._state, self._state.frames
        limit = state.image.limits.steps
        with np.errstate(all="ignore"):
            while frames:
                if not self._executed % faults.STEPS_PER_CLOCK:
                    check_time()
                frame = frames[-1]
                execute, operands = frame.routine.steps[frame.next]
                frame.next += 1
                try:
                    if self._executed == limit:
                        raise faults.too_many_steps(state.image.limits)
                    self._executed += 1
                    event = execute(state, *operands)
                except (Error, MemoryError) as error:
                    frame.next -= 1
                    raise _located(error, frame) from error.__cause__
                if not to_the_end:
                    return event
        return None

    def step(self) -> Event | None:
        event = self.execute(to_the_end=False)
        if event and event.value is not None:
            return Event(event.kind, event.value.copy())  # Later instructions may write into it.
        return event

    def frames(self) -> Sequence[Position]:
        """A caller is at its call."""
        frames = self._state.frames
        return [_position(frame, frame.next - (frame is not frames[-1])) for frame in frames]

    def mnemonics(self) -> Mapping[Position, str]:
        return {
            Position(routine.name, instruction.offset): instruction.opcode.name
            for routine in self._state.image.routines
            for instruction in routine.instructions
        }

    def instruction(self) -> str:
        frame = self._state.frames[-1]
        instruction = frame.routine.instructions[frame.next]
        return show_briefly(instruction, frame.routine.layers.get(instruction.offset, ""))

    def values(self) -> Mapping[str, Any]:
        """Each buffer is shown as the type that it was allocated with."""
        held = enumerate(self._state.locals)
        return {f"%{local}": array for local, array in held if array is not None}

    def outputs(self) -> Sequence[Array]:
        return list(map(_result, self._state.returned, self._results))


def _result(array: Array, result: Value) -> Array:
    # Any byte but 0 is true here, whereas NumPy's booleans must be 0 or 1.
    typed = array.astype(BOOL) if result.dtype == BOOL else array.view(result.dtype)
    return typed if result.type.free_axes else typed.reshape(result.shape)


def _position(frame: Frame, index: int) -> Position:
    return Position(frame.routine.name, frame.routine.instructions[index].offset)


def _located(error: Exception, frame: Frame) -> ExecutionError:
    instruction = frame.routine.instructions[frame.next]
    layer = frame.routine.layers.get(instruction.offset)
    return faults.located(error, _position(frame, frame.next), instruction.opcode.name, layer)
