"""Finds the faults of StackVM code without running it.

Every path is followed with the tags of the stack's entries, and with their values for as long as
those are the same on all paths. So the memory that compiled code touches is known in full.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

from nnkiln.errors import Error, ExecutionError
from nnkiln.targets.machine import Finding, Position
from nnkiln.targets.stackvm import effects
from nnkiln.targets.stackvm.addresses import AddressMap, buffer_address
from nnkiln.targets.stackvm.container import Function, KModel
from nnkiln.targets.stackvm.rows import ALIKE, ANY, INTEGER, Number, StackInstruction, check_tags
from nnkiln.targets.stackvm.tensor_instructions import PADDING_REGISTER, SHAPE_REGISTER
from nnkiln.targets.stackvm.tensors import Setting, Step, Window

# The numbers of a module and of a function in it.
Key: TypeAlias = tuple[int, int]
Code: TypeAlias = Mapping[Key, Sequence[StackInstruction]]
Plan: TypeAlias = Callable[[str, Mapping[str, Any], Sequence[int | float], Setting], Step]

_MOST_AXES = 32
# In instructions followed and entries copied, which could otherwise grow with the code's square.
_WORK_PER_FUNCTION, _WORK_PER_INSTRUCTION = 1 << 16, 128


def function_name(key: Key) -> str:
    return "{}.{}".format(*key)


class _UnknownError(Exception):
    """A check needs a value that is only known at run time."""


def _unknown(window: Window) -> NoReturn:
    raise _UnknownError


class _Entry(NamedTuple):
    tag: str
    value: Number | None = None


class _Registers(dict[int, Any]):
    """Those that are set on every path. One whose contents are not known holds None."""

    is_open = False  # whether other code may have set the rest

    def __contains__(self, number: object) -> bool:
        return self.is_open or super().__contains__(number)

    def __getitem__(self, number: int) -> Any:
        if (contents := self.get(number)) is None:
            raise _UnknownError
        return contents

    def merged(self, other: _Registers) -> _Registers:
        numbers = [n for n in {**self, **other} if n in self and n in other]
        both = _Registers(
            {n: self.get(n) if self.get(n) == other.get(n) else None for n in numbers}
        )
        both.is_open = self.is_open and other.is_open
        return both

    def forget(self) -> None:
        self.clear()
        self.is_open = True


@dataclass
class _State:
    stack: list[_Entry] = field(default_factory=list)
    shapes: _Registers = field(default_factory=_Registers)
    paddings: _Registers = field(default_factory=_Registers)

    def merged(self, other: _State) -> _State:
        """What holds in both. Merged with itself, a state is copied."""
        if len(self.stack) != len(other.stack):
            raise ExecutionError(
                f"the stack's depth is {len(self.stack)} on one path to here "
                f"and {len(other.stack)} on another"
            )
        stack = []
        for depth, (a, b) in enumerate(zip(self.stack, other.stack, strict=True)):
            if a.tag != b.tag and ANY not in (a.tag, b.tag):
                raise ExecutionError(
                    f"entry {depth} of the stack is an integer on one path to here "
                    "and a real on another"
                )
            # As text, because 0.0 equals -0.0 and a NaN equals nothing.
            is_same = a is b or repr(a) == repr(b)
            stack.append(a if is_same else _Entry(a.tag if a.tag == b.tag else ANY))
        return _State(stack, self.shapes.merged(other.shapes), self.paddings.merged(other.paddings))

    def knowledge(self) -> tuple[Any, ...]:
        """Merging only ever loses some, which is why the search ends."""
        known = [(entry.tag, entry.value is None) for entry in self.stack]
        return known, self.shapes, self.shapes.is_open, self.paddings, self.paddings.is_open

    def after_other_code(self) -> _State:
        self.shapes.forget()
        self.paddings.forget()
        return self


# How many arguments the `call` in progress has, if one is, and the index of an instruction.
_Place: TypeAlias = tuple[int | None, int]


class _FunctionVerifier:
    def __init__(
        self,
        model: KModel,
        key: Key,
        code: Sequence[StackInstruction],
        setting: Callable[[_State], Setting],
        plan: Plan | None,
    ) -> None:
        self.model, self.key, self.code, self.setting, self.plan = model, key, code, setting, plan
        self.function = model.modules[key[0]].functions[key[1]]
        self.addresses = AddressMap(model, self.function)
        self.ports = self.addresses.ports()
        self.indices = {instruction.offset: index for index, instruction in enumerate(code)}
        targets = (to for instruction in code for to in instruction.targets().values())
        self.joins = {self.indices[to] for to in targets if to in self.indices}
        self.states: dict[_Place, _State] = {}
        self.pending: set[_Place] = set()
        self.allowance = _WORK_PER_FUNCTION + _WORK_PER_INSTRUCTION * len(code)
        # A block is followed again when less is known at its start, and its faults are replaced.
        self.faults: dict[_Place, list[tuple[int, Finding]]] = {}
        self.found: list[tuple[int, Finding]] = []

    def findings(self) -> list[Finding]:
        is_entry = self.key == (self.model.entry_module, self.model.entry_function)
        self._reach((None, 0), _State() if is_entry else _State().after_other_code())
        while self.pending and self.allowance >= 0:
            self.allowance -= len(self.pending)
            place = min(self.pending, key=lambda each: each[1])
            self.pending.remove(place)
            self.found = self.faults[place] = []
            self._follow(place, self.states[place].merged(self.states[place]))
        self.found = [each for block in self.faults.values() for each in block]
        if self.allowance < 0:
            self._note(0, "the function's branches are too tangled to verify")
        for index, instruction in enumerate(self.code):
            for to in instruction.targets().values():
                if to not in self.indices:
                    self._note(index, f"no instruction of the function starts at offset {to}")
            if instruction.opcode.is_extension:
                self._note(index, "nncase's runtime does not give it this meaning", True)
        return list(dict.fromkeys(each for _, each in sorted(self.found, key=lambda f: f[0])))

    def _note(self, index: int, message: str, is_warning: bool = False) -> None:
        offset = self.function.text_size
        if index < len(self.code):
            offset, message = self.code[index].offset, f"{self.code[index].opcode.name}: {message}"
        place = str(Position(function_name(self.key), offset))
        self.found.append((index, Finding(place, message, is_warning)))

    def _reach(self, place: _Place, state: _State) -> None:
        self.allowance -= len(state.stack) + len(state.shapes) + len(state.paddings)
        if self.allowance < 0:
            return
        before = self.states.get(place)
        try:
            after = state.merged(state) if before is None else before.merged(state)
        except Error as error:
            self._note(place[1], str(error))
            return
        if before is None or after.knowledge() != before.knowledge():
            self.states[place] = after
            self.pending.add(place)

    def _follow(self, place: _Place, state: _State) -> None:
        arguments, start = place
        for index in range(start, len(self.code)):
            if index > start and index in self.joins:
                self._reach((arguments, index), state)
                return
            self.allowance -= 1
            instruction = self.code[index]
            family = instruction.opcode.family
            if not self._apply(index, state, arguments):
                return
            if (target := self.indices.get(instruction.targets().get("target", -1))) is not None:
                if family == "call":
                    self._reach((instruction.operands["args"], target), _State().after_other_code())
                    state.after_other_code()
                else:
                    self._reach((arguments, target), state)
            if family == "ret":
                self._leave(index, state, arguments)
            if family in ("br", "ret", "throw"):
                return
        self._leave(len(self.code), state, arguments)

    def _leave(self, index: int, state: _State, arguments: int | None) -> None:
        depth = len(state.stack)
        if arguments is not None and depth != 1:
            self._note(index, f"a call must end with one value on its stack, not {depth}")
        elif arguments is None and depth:
            self._note(index, f"the function ends with a stack of depth {depth}", True)

    def _apply(self, index: int, state: _State, arguments: int | None) -> bool:
        """Returns whether it makes sense to go on."""
        instruction = self.code[index]
        slots = instruction.opcode.popped(instruction.operands)
        kept = len(state.stack) - len(slots)
        if kept < 0:
            self._note(index, f"it pops {len(slots)}, but the stack's depth is {len(state.stack)}")
            return False
        popped, state.stack[kept:] = state.stack[kept:], []
        alike, result = ANY, _Entry(ANY)
        try:
            alike = check_tags(slots, [entry.tag for entry in popped])
            result = self._effect(instruction, popped, state, arguments) or result
        except _UnknownError:
            pass
        except Error as error:
            self._note(index, str(error))
        for slot in instruction.opcode.pushes:
            tag = {ALIKE: alike, ANY: result.tag}.get(slot.tag, slot.tag)
            state.stack.append(_Entry(tag, result.value))
        return True

    def _effect(
        self,
        instruction: StackInstruction,
        popped: list[_Entry],
        state: _State,
        arguments: int | None,
    ) -> _Entry | None:
        """Returns what is known of the result, beyond the tag that the table gives."""
        opcode, operands = instruction.opcode, instruction.operands
        match opcode.family:
            case "compute":
                assert opcode.compute
                return _Entry(ANY, opcode.compute(*operands.values(), *_known(popped)))
            case "dup":
                return popped[0]
            case "lea_gp":
                return _Entry(INTEGER, effects.general_address(operands))
            case "lea_buffer":
                where = operands["location"], operands["offset"]
                return _Entry(
                    INTEGER, buffer_address(self.key[0], self.function, self.ports, *where)
                )
            case "ldarg" if arguments is None:
                index = effects.argument_index(instruction, len(self.ports))
                return _Entry(INTEGER, self.ports[index])
            case "ldarg" if arguments is not None:
                effects.argument_index(instruction, arguments)
            case "load" | "store" if self.plan:
                where = _known(popped if opcode.family == "load" else popped[:-1])
                effects.locate_element(self.addresses, instruction, *where)
            case "stshape":
                state.shapes[operands["rshape"]] = None
                state.shapes[operands["rshape"]] = _known(popped)
            case "stpaddings":
                state.paddings[operands["rpaddings"]] = None
                paddings = effects.grouped_paddings(_known(popped), operands["rank"])
                state.paddings[operands["rpaddings"]] = paddings
            case "tensor" if opcode.function == "call":
                self._tensor_call(operands, popped, state)
            case "tensor":
                self._tensor(instruction, popped, state)
        return None

    def _tensor(self, instruction: StackInstruction, popped: list[_Entry], state: _State) -> None:
        opcode, operands = instruction.opcode, instruction.operands
        for name, kind in opcode.fields.items():
            registers = {SHAPE_REGISTER: state.shapes, PADDING_REGISTER: state.paddings}.get(kind)
            if registers is not None and operands[name] not in registers:
                raise ExecutionError(f"{name} is {kind.show(operands[name])}, which may not be set")
        if self.plan:
            values = effects.plain(_known(popped))
            step = self.plan(opcode.function, operands, values, self.setting(state))
            for windows, writes in ((step.reads, False), (step.writes, True)):
                for window in windows:
                    effects.locate_window(self.addresses, window, writes)

    def _tensor_call(
        self, operands: Mapping[str, Any], popped: list[_Entry], state: _State
    ) -> None:
        (module, _), callee = effects.callee_of(self.model, operands)
        try:
            if self.plan:
                setting = self.setting(state)
                for window, writes in effects.bound_windows(
                    callee, operands, _known(popped), setting
                ):
                    effects.locate_window(self.addresses, window, writes)
        finally:
            if self.model.modules[module].type == "stackvm":
                state.after_other_code()


def _known(entries: Sequence[_Entry]) -> tuple[Any, ...]:
    if any(entry.value is None for entry in entries):
        raise _UnknownError
    return tuple(entry.value for entry in entries)


def port_faults(function: Function) -> Iterator[str]:
    for role, ports in (("input", function.inputs), ("output", function.outputs)):
        for index, port in enumerate(ports):
            if len(port.shape) > _MOST_AXES:
                yield f"{role} {index} has {len(port.shape)} axes, and at most {_MOST_AXES} work"
            elif math.prod(max(n, 1) for n in port.shape) >= 1 << 32:
                yield f"{role} {index} has the shape {list(port.shape)}, which is too large"
            elif (size := math.prod(port.shape) * port.dtype.itemsize) != port.size:
                yield f"{role} {index} has {port.size} bytes, but its type takes {size}"


def verify(
    model: KModel, code: Code, dialect: str, plan: Plan | None = None, most_bytes: int = 0
) -> list[Finding]:
    """Without a `plan`, only the stack, the branches and the use of registers are checked."""

    def setting(state: _State) -> Setting:
        return Setting(dialect, state.shapes, state.paddings, most_bytes, _unknown)

    findings = []
    for key, instructions in code.items():
        verifier = _FunctionVerifier(model, key, instructions, setting, plan)
        place = f"function {function_name(key)}"
        findings += [Finding(place, fault) for fault in port_faults(verifier.function)]
        findings += verifier.findings()
    return findings
