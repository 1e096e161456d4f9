"""Prints the kernel builder's functions as portable C99.

A function is first taken apart into statements on scalars. Those that nothing needs are dropped,
and a scalar with one use is written where it is used.
"""

from __future__ import annotations

import hashlib
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from nnkiln.ir.types import BOOL, UINT8, Array, DType
from nnkiln.targets.native.code.builder import POINTER, Function, Instruction, Reg
from nnkiln.targets.native.code.c_helpers import c_type, held_as, helper
from nnkiln.targets.native.code.c_scalars import BINARY, MEMORY, Arithmetic, Scalar, span_of
from nnkiln.targets.native.code.llvm_text import Printed

_INDENT = "    "
_LONGEST_NESTED = 48  # characters of an expression that is written inside another
_BYTES_PER_LINE = 24

_PREAMBLE = """\
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && defined(__ORDER_LITTLE_ENDIAN__)
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the weights are stored for a little-endian processor"
#endif
#elif defined(__BIG_ENDIAN__) || defined(__ARMEB__) || defined(__ARM_BIG_ENDIAN)
#error "the weights are stored for a little-endian processor"
#endif
typedef char int_must_have_32_bits[sizeof(int) == 4 ? 1 : -1];"""

_FLOAT_PREAMBLE = """\
/* Every operation on floats must be rounded by itself, and to its own type. */
#if defined(__FAST_MATH__)
#error "compile this file without -ffast-math and -Ofast"
#endif
#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ == 2
#error "floats must have no excess precision: on x86, compile with -msse2 -mfpmath=sse"
#endif
#if defined(__clang__) || !defined(__GNUC__)
#pragma STDC FP_CONTRACT OFF
#elif !defined(__STRICT_ANSI__)
#pragma GCC optimize("fp-contract=off")
#endif"""
_DOUBLE_PREAMBLE = "typedef char double_must_have_64_bits[sizeof(double) == 8 ? 1 : -1];"


def print_function(function: Function, name: str | None = None) -> Printed:
    """By default it is named after its text, so that equal kernels are one and the same."""
    lowering = _Lowering(function)
    writer = _Writer(lowering.steps)
    writer.block(lowering.steps, _INDENT)
    parameters = lowering.parameters
    lines = [f"{_INDENT}(void){x.template};" for x in parameters if not writer.uses[x]]
    lines += _declarations({v: t for v, t in lowering.variables.items() if v in writer.read})
    body = "\n".join([*lines, *filter(None, writer.lines)])
    listed = ", ".join(_declared(x.dtype, x.template) for x in parameters) or "void"
    name = name or "kernel_" + hashlib.blake2b(f"{listed}{body}".encode()).hexdigest()[:16]
    signature = f"{_declared(held_as(function.result), name)}({listed})"
    return Printed(name, signature, body, frozenset(writer.definitions))


def print_source(
    functions: Collection[Printed],
    exported: Collection[str],
    constants: Mapping[str, Array],
    alignment: int,
    header: str,
) -> str:
    """One C file, of the `exported` functions and all they reach. `header` is a file's name."""
    reached = _reached({function.name: function for function in functions}, exported)
    code = [
        "\n".join(sorted({line for function in reached for line in function.declarations})),
        *(
            f"{'' if f.name in exported else 'static '}{f.signature}\n{{\n{f.body}\n}}"
            for f in reached
        ),
    ]
    words = set(re.findall(r"\w+", "\n".join(code)))
    parts = [f'#include "{header}"', _PREAMBLE]
    parts += [_FLOAT_PREAMBLE] * bool(words & {"float", "double"})
    parts += [_DOUBLE_PREAMBLE] * ("double" in words)
    parts += [_array(name, data, alignment) for name, data in constants.items() if name in words]
    return "\n\n".join(filter(None, [*parts, *code])) + "\n"


def _reached(functions: Mapping[str, Printed], names: Collection[str]) -> list[Printed]:
    """Each comes after those that it calls, so that none needs a prototype."""
    ordered: dict[str, Printed] = {}

    def visit(name: str) -> None:
        if name in functions and name not in ordered:
            for callee in re.findall(r"(\w+)\(", functions[name].body):
                visit(callee)
            ordered[name] = functions[name]

    for name in functions:
        if name in names:
            visit(name)
    return list(ordered.values())


def _array(name: str, array: Array, alignment: int) -> str:
    """Alignment only makes it faster: no load relies on it."""
    data = array.tobytes() or b"\0"
    starts = range(0, len(data), _BYTES_PER_LINE)
    rows = ",\n".join(",".join(map(str, data[i : i + _BYTES_PER_LINE])) for i in starts)
    members = f"uint8_t bytes[{len(data)}]; uint{8 * min(alignment, 8)}_t alignment;"
    return f"static const union {{ {members} }} {name} = {{{{\n{rows}\n}}}};"


def _declared(dtype: DType, name: str) -> str:
    return f"{c_type(dtype)} {name}".replace("* ", "*")


def _declarations(variables: Mapping[str, DType]) -> Iterator[str]:
    for dtype in dict.fromkeys(variables.values()):
        names = [name for name in variables if variables[name] == dtype]
        text = _declared(dtype, ", ".join(names)) + ";"
        yield from textwrap.wrap(text, 100, initial_indent=_INDENT, subsequent_indent=2 * _INDENT)


@dataclass(eq=False, slots=True)
class _Statement:
    template: str
    operands: tuple[Scalar, ...] = ()
    writes: str | None = None  # MEMORY or a variable
    body: list[_Step] | None = None
    definition: str | None = None  # of the helper that it calls
    result: Scalar | None = None  # of a call, which is made whether or not that is used


_Step: TypeAlias = Scalar | _Statement
_Lanes: TypeAlias = Sequence[Scalar]


class _Lowering:
    """Each method that is named after an op takes it apart, and returns its result's lanes."""

    def __init__(self, function: Function) -> None:
        self.steps: list[_Step] = []
        self.variables: dict[str, DType] = {}
        self._index = function.index
        self._maths = Arithmetic(lambda scalar: self.steps.append(scalar))
        self._lanes: dict[Reg, _Lanes] = {}
        self._slots: dict[Reg, list[str]] = {}
        # A pointer may step past its array, which C forbids, so its variable holds a distance.
        self._roots: dict[Reg, Scalar] = {}
        self._open: list[str] = []  # the op of each loop around the present point
        self._count = 0
        for position, reg in enumerate(function.parameters):
            self._lanes[reg] = [self._named(f"p{position}", reg.dtype)]
        self.parameters = [self._lanes[reg][0] for reg in function.parameters]
        for slot in function.variables:
            self._slots[slot] = [f"s{len(self.variables) + lane}" for lane in range(slot.lanes)]
            dtype = self._index if slot.dtype == POINTER else held_as(slot.dtype)
            self.variables |= dict.fromkeys(self._slots[slot], dtype)
        self._block(function.body)

    def _block(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            assert instruction.op in _RULES, f"portable C has no {instruction.op}"
            lanes = _RULES[instruction.op](self, instruction)
            if lanes and instruction.result is not None:
                self._lanes[instruction.result] = lanes

    def _nested(self, template: str, operands: _Lanes, body: Sequence[Instruction]) -> None:
        outer, known = self.steps, self._maths.known
        self.steps, self._maths.known = [], dict(known)
        self._block(body)
        outer.append(_Statement(template, tuple(operands), body=self.steps))
        self.steps, self._maths.known = outer, known

    def _named(self, name: str, dtype: DType) -> Scalar:
        return Scalar(held_as(dtype), name, span=span_of(dtype))

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _of(self, reg: Reg) -> _Lanes:
        if reg.literal is None:
            return self._lanes[reg]
        if reg.dtype == POINTER:
            return [self._named("NULL", POINTER)]
        numbers = np.broadcast_to(reg.literal, reg.lanes).tolist()
        return [self._maths.literal(number, reg.dtype) for number in numbers]

    def _each_lane(self, instruction: Instruction) -> Iterator[tuple[Scalar, ...]]:
        return zip(*map(self._of, instruction.operands), strict=True)

    def _addresses(self, address: Reg, like: Reg) -> Iterator[Scalar]:
        for lane in range(like.lanes):
            distance = self._maths.literal(lane * like.dtype.itemsize, self._index)
            yield self._maths.offset(self._of(address)[0], distance)

    def binary(self, instruction: Instruction) -> _Lanes:
        op, dtype = instruction.op, instruction.operands[0].dtype
        if dtype == POINTER:
            a, b = (
                self._maths.taken_apart(x, self._index) for x in next(self._each_lane(instruction))
            )
            assert a[0] is b[0], "portable C compares pointers within one array alone"
            return [self._maths.binary(op, self._index, a[1], b[1])]
        return [self._maths.binary(op, dtype, *each) for each in self._each_lane(instruction)]

    def select(self, instruction: Instruction) -> _Lanes:
        dtype = _result(instruction).dtype
        return [self._maths.select(dtype, *each) for each in self._each_lane(instruction)]

    def convert(self, instruction: Instruction) -> _Lanes:
        dtype = _result(instruction).dtype
        return [self._maths.convert(x, dtype) for (x,) in self._each_lane(instruction)]

    def clz(self, instruction: Instruction) -> _Lanes:
        dtype = _result(instruction).dtype
        return [self._maths.count_leading_zeros(dtype, x) for (x,) in self._each_lane(instruction)]

    def view(self, instruction: Instruction) -> _Lanes:
        (source,) = instruction.operands
        return self._maths.view(self._of(source), source.dtype, _result(instruction).dtype)

    def pick(self, instruction: Instruction) -> _Lanes:
        source = self._of(instruction.operands[0])
        return [source[lane] for lane in instruction.detail]

    def join(self, instruction: Instruction) -> _Lanes:
        return [lane for part in instruction.operands for lane in self._of(part)]

    def offset(self, instruction: Instruction) -> _Lanes:
        return [self._maths.offset(*each) for each in self._each_lane(instruction)]

    def address_of(self, instruction: Instruction) -> _Lanes:
        return [self._named(f"(uint8_t *)(uintptr_t)&{instruction.detail}", POINTER)]

    def load(self, instruction: Instruction) -> _Lanes:
        result, lanes = _result(instruction), []
        stored = UINT8 if result.dtype == BOOL else result.dtype
        name, definition = helper("load", stored)
        for address in self._addresses(instruction.operands[0], result):
            x = Scalar(held_as(stored), f"{name}({{}})", (address,), span_of(stored), MEMORY)
            x.definition = definition
            self.steps.append(x)
            lanes.append(self._maths.make(BOOL, "{} != 0", x) if result.dtype == BOOL else x)
        return lanes

    def store(self, instruction: Instruction) -> None:
        address, value = instruction.operands
        name, definition = helper("store", UINT8 if value.dtype == BOOL else value.dtype)
        for operands in zip(self._addresses(address, value), self._of(value), strict=True):
            self.steps.append(
                _Statement(f"{name}({{}}, {{}});", operands, MEMORY, None, definition)
            )

    def get(self, instruction: Instruction) -> _Lanes:
        (slot,) = instruction.operands
        span = span_of(self._index if slot.dtype == POINTER else slot.dtype)
        lanes = [Scalar(self.variables[name], name, (), span, name) for name in self._slots[slot]]
        self.steps += lanes
        return [self._maths.offset(self._roots[slot], *lanes)] if slot.dtype == POINTER else lanes

    def set(self, instruction: Instruction) -> None:
        slot, value = instruction.operands
        lanes = self._of(value)
        if slot.dtype == POINTER:
            root, *lanes = self._maths.taken_apart(lanes[0], self._index)
            first = self._roots.setdefault(slot, root)
            assert root is first, "in portable C, a pointer variable stays with one array"
        for name, x in zip(self._slots[slot], lanes, strict=True):
            self.steps.append(_Statement(f"{name} = {{}};", (x,), name))

    def call(self, instruction: Instruction) -> _Lanes:
        assert instruction.detail, "portable C calls functions by name alone"
        arguments = tuple(self._of(reg)[0] for reg in instruction.operands)
        template = f"{instruction.detail}({', '.join(['{}'] * len(arguments))});"
        result = self._named(self._fresh("r"), _result(instruction).dtype)
        self.steps.append(_Statement(template, arguments, MEMORY, result=result))
        return [result]

    def return_(self, instruction: Instruction) -> None:
        self.steps.append(_Statement("return {};", tuple(self._of(instruction.operands[0]))))

    def when(self, instruction: Instruction) -> None:
        (condition,) = self._of(instruction.operands[0])
        if condition.number != 0:
            self._nested("if ({})", [condition], instruction.detail)

    def loop(self, instruction: Instruction) -> None:
        (count,) = self._of(instruction.operands[0])
        assert count.span
        if count.span[1] > 0:
            name = f"i{len(self._open)}"
            counter = Scalar(count.dtype, name, span=(0, count.span[1] - 1))
            self._lanes[_result(instruction)] = [counter]
            self._open.append("loop")
            template = f"for ({_declared(count.dtype, name)} = 0; {name} < {{}}; ++{name})"
            # Naming the count twice keeps it from being computed anew at each turn.
            self._nested(template, [count, count], instruction.detail)
            self._open.pop()

    def repeat(self, instruction: Instruction) -> None:
        self._open.append("repeat")
        self._nested("for (;;)", [], instruction.detail)
        self._open.pop()

    def leave_if(self, instruction: Instruction) -> None:
        assert self._open[-1] == "repeat", "break would leave only the loop within"
        condition = tuple(self._of(instruction.operands[0]))
        self.steps.append(_Statement("if ({})", condition, body=[_Statement("break;")]))


def _result(instruction: Instruction) -> Reg:
    assert instruction.result is not None
    return instruction.result


_RULES: dict[str, Callable[[_Lowering, Instruction], _Lanes | None]] = {
    **dict.fromkeys(BINARY, _Lowering.binary),
    "address_of": _Lowering.address_of,
    "call": _Lowering.call,
    "clz": _Lowering.clz,
    "convert": _Lowering.convert,
    "get": _Lowering.get,
    "join": _Lowering.join,
    "leave_if": _Lowering.leave_if,
    "load": _Lowering.load,
    "loop": _Lowering.loop,
    "offset": _Lowering.offset,
    "pick": _Lowering.pick,
    "pin": _Lowering.join,
    "prefetch": lambda *_: None,
    "repeat": _Lowering.repeat,
    "return": _Lowering.return_,
    "select": _Lowering.select,
    "set": _Lowering.set,
    "store": _Lowering.store,
    "view": _Lowering.view,
    "when": _Lowering.when,
}


def _statements(steps: Sequence[_Step]) -> Iterator[_Statement]:
    for step in steps:
        if isinstance(step, _Statement):
            yield step
            yield from _statements(step.body or ())


class _Movable(NamedTuple):
    """A scalar with one use. Its line is erased if the expression moves there."""

    text: str
    line: int
    reads: frozenset[str]


class _Writer:
    def __init__(self, steps: Sequence[_Step]) -> None:
        self.lines: list[str] = []
        self.definitions: set[str] = set()
        self.uses: Counter[Scalar] = Counter()
        self.read = {MEMORY, None}  # with every variable that matters
        self._names: dict[Scalar, str] = {}
        self._movable: dict[Scalar, _Movable] = {}
        self._count_uses(steps)

    def _count_uses(self, steps: Sequence[_Step]) -> None:
        written: dict[str | None, list[Scalar]] = defaultdict(list)
        for statement in _statements(steps):
            written[statement.writes] += statement.operands
        waiting = [*written[None], *written[MEMORY]]
        while waiting:
            x = waiting.pop()
            self.uses[x] += 1
            if self.uses[x] == 1:
                waiting += x.operands
            if x.reads not in self.read:
                self.read.add(x.reads)
                waiting += written[x.reads]

    def block(self, steps: Sequence[_Step], indent: str) -> None:
        for step in steps:
            if isinstance(step, Scalar):
                if self.uses[step]:
                    self._define(step, indent)
            elif step.writes in self.read:
                self._perform(step, indent)

    def _define(self, x: Scalar, indent: str) -> None:
        text, reads = self._expression(x)
        name = self._names[x] = f"v{len(self._names)}"
        if self.uses[x] == 1 and len(text) <= _LONGEST_NESTED:
            self._movable[x] = _Movable(text, len(self.lines), reads | {x.reads or ""})
        self.lines.append(f"{indent}{_declared(x.dtype, name)} = {text};")

    def _perform(self, statement: _Statement, indent: str) -> None:
        text, _ = self._expression(statement)
        if statement.result and self.uses[statement.result]:
            text = f"{_declared(statement.result.dtype, statement.result.template)} = {text}"
        if text == f"{statement.writes} = {statement.writes};":
            return
        if statement.body is None:
            self.lines.append(indent + text)
            if statement.writes:
                stale = [x for x, each in self._movable.items() if statement.writes in each.reads]
                for x in stale:
                    del self._movable[x]
            return
        self._movable.clear()
        self.lines.append(f"{indent}{text} {{")
        self.block(statement.body, indent + _INDENT)
        self.lines.append(f"{indent}}}")

    def _expression(self, step: _Step) -> tuple[str, frozenset[str]]:
        """Also returns what the expressions that moved into it read."""
        if step.definition:
            self.definitions.add(step.definition)
        is_operator = isinstance(step, Scalar) and not _is_call(step)
        texts, reads = [], frozenset[str]()
        for position, x in enumerate(step.operands):
            text = self._names.get(x, x.template)
            # Compilers warn of tests that are operands of anything but a choice.
            is_condition = not is_operator or (position == 0 and "?" in step.template)
            if x in self._movable and (is_condition or not x.is_test):
                text, line, more = self._movable.pop(x)
                self.lines[line], reads = "", reads | more
                if is_operator and not _is_call(x) and " " in x.template:
                    text = f"({text})"
            texts.append(text)
        return step.template.format(*texts), reads


def _is_call(x: Scalar) -> bool:
    return x.definition is not None
