"""The instructions of one function in another dialect. The code is kept, and only patched.

The patches need to know the registers and the stack, which are followed between branch targets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from nnkiln.ir.types import Shape
from nnkiln.targets.bytecode.encoding import Label
from nnkiln.targets.stackvm.compiler.abilities import Abilities, BlockedError
from nnkiln.targets.stackvm.dialects import since
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.rows import StackInstruction
from nnkiln.targets.strides import row_major_strides

Operands: TypeAlias = dict[str, Any]

_CONSTANTS = {"ldnull": 0, "ldc_i4_0": 0, "ldc_i4_1": 1}
# The first dialect whose runtime has a kernel for a function with this word among its operands.
_FIRST_KERNELS = {
    **{("binary", word): "1.3" for word in ("i32", "i64")},
    **{(function, "i32"): "1.6" for function in ("reduce", "reduce_prod", "compare", "equal")},
    ("cumsum", "i32"): "1.3",
    ("reduce", "i64"): "1.9",
    ("unary", "logical_not"): "1.3",
    ("quantize", "i8"): "1.1",
}
# The dialect that changed the meaning of a function with this word, and how.
_CHANGES = {
    ("unary", "round"): ("1.4", "round takes ties to even from 1.4 on, and away from 0 before"),
    ("reduce_arg", "max"): ("1.8", "before 1.8, nncase's reduce_arg needs a positive maximum"),
}
_TWINS = {"equal": "compare", "compare": "equal"}


@dataclass(slots=True)
class _Entry:
    """Of the stack. `on_top_after` is the index of an instruction, or None if there is none."""

    value: int | None = None
    on_top_after: int | None = None


@dataclass(slots=True)
class Translator:
    """`spare` are shape registers that the module never uses."""

    source: str
    target: str
    spare: Sequence[int]
    notes: dict[str, None] = field(default_factory=dict)
    blockers: list[tuple[int, str]] = field(default_factory=list)  # with their offsets
    _stack: list[_Entry] = field(default_factory=list)
    _shapes: dict[int, Shape | None] = field(default_factory=dict)
    _patched: list[list[StackInstruction]] = field(default_factory=list)  # for each of the source

    def translated(self, code: Sequence[StackInstruction]) -> Iterator[StackInstruction | Label]:
        """The comment of an instruction that is kept is its old offset."""
        targets = {offset for each in code for offset in each.targets().values()}
        for instruction in code:
            if instruction.offset in targets:
                self._forget()
            self._patched.append([])
            popped = [self._pop() for _ in instruction.opcode.popped(instruction.operands)][::-1]
            try:
                self._translate(instruction, popped)
            except BlockedError as error:
                self.blockers.append((instruction.offset, str(error)))
            self._follow(instruction, popped)
        for instruction, replacement in zip(code, self._patched, strict=True):
            if instruction.offset in targets:
                yield Label(str(instruction.offset))
            yield from replacement

    def shape(self, register: int) -> Shape:
        if (shape := self._shapes.get(register)) is None:
            raise BlockedError(f"it needs shape register {register}, known only at run time")
        return shape

    def _forget(self) -> None:
        self._stack.clear()
        self._shapes.clear()

    def _pop(self) -> _Entry:
        return self._stack.pop() if self._stack else _Entry()

    def _follow(self, instruction: StackInstruction, popped: Sequence[_Entry]) -> None:
        name, operands = instruction.opcode.name, instruction.operands
        if name == "stshape":
            values = tuple(entry.value for entry in popped if entry.value is not None)
            self._shapes[operands["rshape"]] = values if len(values) == len(popped) else None
        value = operands["imm"] if name == "ldc_i4" else _CONSTANTS.get(name)
        self._stack += [_Entry(value) for _ in instruction.opcode.pushes]
        if instruction.opcode.pushes:
            self._stack[-1].on_top_after = len(self._patched) - 1
        if instruction.targets():  # a patch before a branch would reach both of its sides
            self._stack.clear()
        if name.endswith("call"):
            self._forget()

    def _new(self, name: str, *values: Any) -> StackInstruction:
        return instruction_set(self.target).instruction(name, *values)

    def _translate(self, instruction: StackInstruction, popped: Sequence[_Entry]) -> None:
        name, operands = instruction.opcode.name, dict(instruction.operands)
        if function := instruction.opcode.function:
            self._check_kernel(function, operands)
            name = f"tensor.{self._function(function, operands)}"
            operands = self._fields(name, operands)
        self._patch_paddings(instruction, popped)
        operands |= {key: str(offset) for key, offset in instruction.targets().items()}
        table, old_offset = instruction_set(self.target), str(instruction.offset)
        self._patched[-1].append(table.instruction(name, comment=old_offset, **operands))

    def _function(self, function: str, operands: Operands) -> str:
        abilities = Abilities(self.target)
        if not abilities.has(function) and abilities.has(_TWINS.get(function, "")):
            function = _TWINS[function]
        abilities.require(function, operands)
        return function

    def _check_kernel(self, function: str, operands: Operands) -> None:
        for word in (x for x in operands.values() if isinstance(x, str)):
            if self._loses(_FIRST_KERNELS.get((function, word), "seed")):
                raise BlockedError(f"dialect {self.target} has no {function} for {word}")
            first, change = _CHANGES.get((function, word), ("seed", ""))
            if since(self.source, first) != since(self.target, first):
                self.notes[change] = None
        ranks = (len(self.shape(operands[f"rshape_src{n}"])) for n in (1, 2))
        if function == "matmul" and self._loses("1.6") and set(ranks) != {2}:
            raise BlockedError(f"dialect {self.target} has no batch axis in matmul")
        if function == "slice" and self._loses("1.1") and min(self.shape(operands["rends"])) < 0:
            raise BlockedError(f"dialect {self.target} has no slice with a negative end")

    def _loses(self, first: str) -> bool:
        return since(self.source, first) and not since(self.target, first)

    def _fields(self, name: str, operands: Operands) -> Operands:
        """A field that only one side has must hold what the other side implies."""
        fields = instruction_set(self.target)[name].fields
        for key in [key for key in operands if key not in fields]:
            implied, found = _IMPLIED[key](self, name, operands), operands[key]
            if isinstance(implied, tuple):
                found = self.shape(found)
            if not _is_same(key, found, implied):
                raise BlockedError(f"dialect {self.target} has no {name} with {key} {found}")
        result, spare = {}, iter(self.spare)
        for key in fields:
            value = operands[key] if key in operands else _IMPLIED[key](self, name, operands)
            result[key] = self._register(value, spare) if isinstance(value, tuple) else value
        return result

    def _register(self, shape: Shape, spare: Iterator[int]) -> int:
        if (register := next(spare, None)) is None:
            raise BlockedError("it needs another shape register, and all are in use")
        self._patched[-1] += [self._new("ldc_i4", size) for size in shape]
        self._patched[-1].append(self._new("stshape", register, len(shape)))
        return register

    def _patch_paddings(self, instruction: StackInstruction, popped: Sequence[_Entry]) -> None:
        """From 1.1 on, a padding has a third value on the stack: its interior."""
        adds = since(self.target, "1.1")
        if adds == since(self.source, "1.1"):
            return
        slots = instruction.opcode.popped(instruction.operands)
        for slot, entry in zip(slots, popped, strict=True):
            if ("after" if adds else "interior") not in slot.name:
                continue
            if entry.on_top_after is None or not (adds or entry.value is not None):
                raise BlockedError("its paddings are not plain constants, and cannot be changed")
            if adds:
                self._patched[entry.on_top_after].append(self._new("ldc_i4", 0))
            elif entry.value and instruction.opcode.name == "stpaddings":
                raise BlockedError(f"dialect {self.target} has no interior padding")
            else:
                self._patched[entry.on_top_after].clear()


def _is_same(key: str, found: Any, implied: Any) -> bool:
    """nncase writes a stride of 0 for an axis of length 1."""
    if key.startswith("rstride") and len(found) == len(implied):
        return all(stride in (0, dense) for stride, dense in zip(found, implied, strict=True))
    return bool(found == implied)


def _result_shape(t: Translator, name: str, operands: Operands) -> Shape:
    a, b = (t.shape(operands[f"rshape_src{n}"]) for n in (1, 2))
    if name == "tensor.matmul":
        return (*a[:-1], *b[-1:])
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        raise BlockedError(f"its operands of shapes {a} and {b} do not broadcast") from None


def _result_strides(t: Translator, name: str, operands: Operands) -> Shape:
    if name == "tensor.sigmoid":
        return t.shape(operands["rstride_src"])
    return row_major_strides(_result_shape(t, name, operands))


# What a dialect without the field does.
_IMPLIED: dict[str, Callable[[Translator, str, Operands], Any]] = {
    "rshape_dest": _result_shape,
    "rstride_dest": _result_strides,
    "rstride_src1": lambda t, _, operands: row_major_strides(t.shape(operands["rshape_src1"])),
    "rstride_src2": lambda t, _, operands: row_major_strides(t.shape(operands["rshape_src2"])),
    "compare_op": lambda *_: "equal",
    "datatype": lambda *_: "f32",
    "function_id": lambda *_: 0,
    "linear_before_reset": lambda *_: False,
}
