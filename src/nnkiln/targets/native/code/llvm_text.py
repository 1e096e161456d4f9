"""Prints the kernel builder's functions as LLVM text. No other file holds that syntax."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from nnkiln.ir.types import BOOL, Array, DType
from nnkiln.targets.native.code.builder import POINTER, Function, Instruction, Reg

# By op: the instruction for signed integers, for unsigned ones and booleans, and for floats.
_BINARY = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("sdiv", "udiv", "fdiv"),
    "and": ("and", "and", ""),
    "or": ("or", "or", ""),
    "xor": ("xor", "xor", ""),
    "shl": ("shl", "shl", ""),
    "shr": ("ashr", "lshr", ""),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
}
_SIGNED, _UNSIGNED, _FLOAT = range(3)
_FLOAT_NAMES = {2: "half", 4: "float", 8: "double"}
_MATHS = {"sqrt": "sqrt", "floor": "floor", "rint": "roundeven", "fma": "fma", "clz": "ctlz"}

# Without the width, LLVM splits 512-bit vectors on processors that prefer narrower ones.
# Without the alignment, it spills vectors across cache lines in about half of all processes.
_ATTRIBUTES = 'attributes #0 = { alignstack=64 noinline nounwind "min-legal-vector-width"="512" }'
_FIXED_FRAMES = _ATTRIBUTES.replace("alignstack=64", '"no-realign-stack"')
_ESCAPED_BYTES = np.array([f"\\{byte:02X}" for byte in range(256)], "S3")


@dataclass(frozen=True, slots=True)
class Printed:
    name: str
    signature: str
    body: str
    declarations: frozenset[str]
    attributes: str = "#0"


def print_function(function: Function, name: str | None = None) -> Printed:
    """By default it is named after its text, so that equal kernels are one and the same."""
    printer = _Printer()
    for slot in function.variables:
        printer.lines.append(f"{_name(slot)} = alloca {_type_of(slot)}")
    printer.block(function.body)
    parameters, body = ", ".join(map(_typed, function.parameters)), "\n".join(printer.lines)
    name = name or "kernel_" + hashlib.blake2b(f"{parameters}{body}".encode()).hexdigest()[:24]
    signature = f"{_type(function.result, 1)} @{name}({parameters})"
    attributes = f'#0 "target-features"="{function.features}"' if function.features else "#0"
    return Printed(name, signature, body, frozenset(printer.declarations), attributes)


def print_module(functions: Collection[Printed], elsewhere: Iterable[Printed] = ()) -> str:
    """The functions may call those that are defined `elsewhere`."""
    parts = sorted({line for function in functions for line in function.declarations})
    parts += [f"declare {function.signature}" for function in elsewhere]
    parts += [f"define {f.signature} {f.attributes} {_braced(f)}" for f in functions]
    return "\n".join((*parts, _ATTRIBUTES, ""))


def print_source(
    functions: Collection[Printed],
    exported: Collection[str],
    constants: Mapping[str, Array],
    alignment: int,
    realigns_stack: bool,
    is_outline: bool = False,
) -> str:
    """A module that stands alone, with arrays of bytes. Only the `exported` names are global.

    An outline has the same code, without the bytes and with directives that describe each frame.
    """
    parts = sorted({line for function in functions for line in function.declarations})
    for name, data in constants.items():
        array = f"constant [{data.size} x i8]"
        if is_outline:
            parts.append(f"@{name} = external dso_local {array}, align {alignment}")
        else:
            text = _ESCAPED_BYTES[data].tobytes().decode()
            parts.append(f'@{name} = internal {array} c"{text}", align {alignment}')
    for f in functions:
        linkage = "dso_local" if f.name in exported else "internal"
        attributes = f"uwtable {f.attributes}" if is_outline else f.attributes
        parts.append(f"define {linkage} {f.signature} {attributes} {_braced(f)}")
    return "\n".join((*parts, _ATTRIBUTES if realigns_stack else _FIXED_FRAMES, ""))


def _braced(function: Printed) -> str:
    return f"{{\nentry:\n{function.body}\nunreachable\n}}"


def _family(dtype: DType) -> int:
    return {"i": _SIGNED, "f": _FLOAT}.get(dtype.kind, _UNSIGNED)


@cache
def _type(dtype: DType, lanes: int) -> str:
    if lanes > 1:
        return f"<{lanes} x {_type(dtype, 1)}>"
    if dtype.kind == "f":
        return _FLOAT_NAMES[dtype.itemsize]
    return {BOOL: "i1", POINTER: "ptr"}.get(dtype, f"i{8 * dtype.itemsize}")


def _type_of(reg: Reg) -> str:
    return _type(reg.dtype, reg.lanes)


def _name(reg: Reg) -> str:
    if reg.literal is None:
        return f"%v{reg.number}"
    if reg.dtype.kind == "O":
        return "null"
    return _literal(reg.literal.tobytes(), reg.dtype, reg.lanes)


@lru_cache(maxsize=4096)
def _literal(data: bytes, dtype: DType, lanes: int) -> str:
    values = np.frombuffer(data, dtype)
    if dtype.kind == "f":  # LLVM spells every float with the bits of a double
        numbers = [f"0x{bits:016X}" for bits in values.astype(np.float64).view(np.uint64)]
    else:
        numbers = [str(int(number)) for number in values]
    if lanes == 1:
        return numbers[0]
    listed = ", ".join(f"{_type(dtype, 1)} {number}" for number in numbers)
    return f"splat ({listed})" if len(numbers) == 1 else f"<{listed}>"


def _typed(reg: Reg) -> str:
    return f"{_type(reg.dtype, reg.lanes)} {_name(reg)}"


def _suffix(reg: Reg) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    element = f"{'f' if reg.dtype.kind == 'f' else 'i'}{8 * reg.dtype.itemsize}"
    return f"v{reg.lanes}{element}" if reg.lanes > 1 else element


@lru_cache(maxsize=1024)
def _mask(*lanes: int | str) -> str:
    entries = [f"i32 {lane}" for lane in lanes]
    return f"<{len(entries)} x i32> <{', '.join(entries)}>"


def _conversion(source: DType, result: DType) -> str:
    kinds = _family(source), _family(result)
    if kinds == (_FLOAT, _FLOAT):
        return "fpext" if result.itemsize > source.itemsize else "fptrunc"
    if _FLOAT in kinds:
        return ("sitofp", "uitofp", ("fptosi", "fptoui", "")[kinds[1]])[kinds[0]]
    if source == BOOL or result.itemsize > source.itemsize:
        return "sext" if kinds[0] == _SIGNED else "zext"
    return "trunc" if result.itemsize < source.itemsize else "bitcast"


class _Printer:
    """Each method that is named after an op returns the right-hand side of its result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._label = "entry"
        self._exits: list[str] = []
        self._count = 0

    def block(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            op, result, operands, _ = instruction
            if op in _STATEMENTS:
                _STATEMENTS[op](self, instruction)
                continue
            assert result is not None
            if op in _BINARY:
                mnemonic = _BINARY[op][_family(operands[0].dtype)]
                text = f"{mnemonic} {_typed(operands[0])}, {_name(operands[1])}"
            else:
                text = _EXPRESSIONS[op](self, result, instruction)
            self.lines.append(f"{_name(result)} = {text}")

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _temporary(self, text: str) -> str:
        name = self._fresh("%t")
        self.lines.append(f"{name} = {text}")
        return name

    def _stack_slot(self, like: Reg) -> str:
        """It goes first: anywhere else, it would take more of the stack at each turn of a loop."""
        name = self._fresh("%slot")
        self.lines.insert(0, f"{name} = alloca {_type_of(like)}")
        return name

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._label = label

    def _intrinsic(self, name: str, result: str, arguments: Sequence[tuple[str, str]]) -> str:
        self.declarations.add(
            f"declare {result} @llvm.{name}({', '.join(t for t, _ in arguments)})"
        )
        return f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"

    def _as_vector(self, reg: Reg) -> str:
        if reg.lanes > 1:
            return _typed(reg)
        vector = f"<1 x {_type_of(reg)}>"
        return f"{vector} {self._temporary(f'bitcast {_typed(reg)} to {vector}')}"

    def _shuffle(self, reg: Reg, lanes: Iterable[int | str]) -> str:
        vector = f"<{reg.lanes} x {_type(reg.dtype, 1)}>"
        return f"shufflevector {self._as_vector(reg)}, {vector} poison, {_mask(*lanes)}"

    def pick(self, result: Reg, instruction: Instruction) -> str:
        (source,), lanes = instruction.operands, instruction.detail
        if result.lanes == 1:
            return f"extractelement {_typed(source)}, i32 {lanes[0]}"
        return self._shuffle(source, lanes)

    def join(self, result: Reg, instruction: Instruction) -> str:
        parts = instruction.operands
        if len(parts) == result.lanes:
            text = ""
            for lane, part in enumerate(parts):
                vector = self._temporary(text) if text else "poison"
                text = f"insertelement {_type_of(result)} {vector}, {_typed(part)}, i32 {lane}"
            return text
        width = max(part.lanes for part in parts)
        halves = []
        for part in parts:
            lanes = [*range(part.lanes), *["poison"] * (width - part.lanes)]
            name = (
                _name(part) if part.lanes == width else self._temporary(self._shuffle(part, lanes))
            )
            halves.append(f"{_type(part.dtype, width)} {name}")
        mask = _mask(*range(parts[0].lanes), *range(width, width + parts[1].lanes))
        return f"shufflevector {', '.join(halves)}, {mask}"

    def extremum(self, result: Reg, instruction: Instruction) -> str:
        x, bound = instruction.operands
        if x.dtype.kind != "f":
            name = f"{'su'[_family(x.dtype)]}{instruction.op}.{_suffix(x)}"
            arguments = [(_type_of(reg), _name(reg)) for reg in (x, bound)]
            return self._intrinsic(name, _type_of(result), arguments)
        test = "ogt" if instruction.op == "max" else "olt"
        beyond = self._temporary(f"fcmp {test} {_typed(bound)}, {_name(x)}")
        return f"select {_type(BOOL, x.lanes)} {beyond}, {_typed(bound)}, {_typed(x)}"

    def maths(self, result: Reg, instruction: Instruction) -> str:
        arguments = [(_type_of(reg), _name(reg)) for reg in instruction.operands]
        if instruction.op == "clz":
            arguments.append(("i1", "false"))  # zero is a valid operand
        name = f"{_MATHS[instruction.op]}.{_suffix(result)}"
        return self._intrinsic(name, _type_of(result), arguments)

    def machine(self, result: Reg, instruction: Instruction) -> str:
        arguments = [(_type_of(reg), _name(reg)) for reg in instruction.operands]
        return self._intrinsic(instruction.detail, _type_of(result), arguments)

    def select(self, _: Reg, instruction: Instruction) -> str:
        return f"select {', '.join(map(_typed, instruction.operands))}"

    def convert(self, result: Reg, instruction: Instruction) -> str:
        (source,) = instruction.operands
        by_value = instruction.op == "convert"
        mnemonic = _conversion(source.dtype, result.dtype) if by_value else "bitcast"
        return f"{mnemonic} {_typed(source)} to {_type_of(result)}"

    def offset(self, _: Reg, instruction: Instruction) -> str:
        return f"getelementptr i8, {', '.join(map(_typed, instruction.operands))}"

    def load(self, result: Reg, instruction: Instruction) -> str:
        stored = (
            _type(np.dtype(np.uint8), result.lanes) if result.dtype == BOOL else _type_of(result)
        )
        address = _typed(instruction.operands[0])
        text = f"load {stored}, {address}, align {instruction.detail or result.dtype.itemsize}"
        if result.dtype == BOOL:
            return f"icmp ne {stored} {self._temporary(text)}, zeroinitializer"
        return text

    def load_shared(self, result: Reg, instruction: Instruction) -> str:
        return f"load atomic {_type_of(result)}, {_typed(instruction.operands[0])} acquire, align 8"

    def store_shared(self, instruction: Instruction) -> None:
        address, value = map(_typed, instruction.operands)
        self.lines.append(f"store atomic {value}, {address} release, align 8")

    def swap_if(self, _: Reg, instruction: Instruction) -> str:
        operands = ", ".join(map(_typed, instruction.operands))
        pair = self._temporary(f"cmpxchg {operands} acq_rel acquire")
        return f"extractvalue {{{_type_of(instruction.operands[1])}, i1}} {pair}, 1"

    def address_of(self, _: Reg, instruction: Instruction) -> str:
        return f"getelementptr i8, ptr @{instruction.detail}, i64 0"

    def hint(self, instruction: Instruction) -> None:
        name, *numbers = instruction.detail
        self.lines.append(self._intrinsic(name, "void", [("i32", str(n)) for n in numbers]))

    def get(self, result: Reg, instruction: Instruction) -> str:
        return f"load {_type_of(result)}, ptr {_name(instruction.operands[0])}"

    def call(self, result: Reg, instruction: Instruction) -> str:
        operands = instruction.operands
        callee = f"@{instruction.detail}" if instruction.detail else _name(operands[0])
        arguments = operands if instruction.detail else operands[1:]
        return f"call {_type_of(result)} {callee}({', '.join(map(_typed, arguments))})"

    def get_float_mode(self, result: Reg, instruction: Instruction) -> str:
        name, through_memory = instruction.detail
        if not through_memory:
            return self._intrinsic(name, _type_of(result), [])
        slot = self._stack_slot(result)
        self.lines.append(self._intrinsic(name, "void", [("ptr", slot)]))
        return f"load {_type_of(result)}, ptr {slot}"

    def set_float_mode(self, instruction: Instruction) -> None:
        (mode,), (name, through_memory) = instruction.operands, instruction.detail
        argument = _type_of(mode), _name(mode)
        if through_memory:
            argument = "ptr", self._stack_slot(mode)
            self.lines.append(f"store {_typed(mode)}, {' '.join(argument)}")
        self.lines.append(self._intrinsic(name, "void", [argument]))

    def store(self, instruction: Instruction) -> None:
        address, value = instruction.operands
        text = _typed(value)
        if value.dtype == BOOL:
            stored = _type(np.dtype(np.uint8), value.lanes)
            text = f"{stored} {self._temporary(f'zext {text} to {stored}')}"
        align = instruction.detail or value.dtype.itemsize
        self.lines.append(f"store {text}, {_typed(address)}, align {align}")

    def pin(self, result: Reg, instruction: Instruction) -> str:
        """Assembly that is empty needs no assembler."""
        (value,) = instruction.operands
        register = f"{{{instruction.detail}}}" if instruction.detail else "r"
        return f'call {_type_of(result)} asm sideeffect "", "={register},0"({_typed(value)})'

    def prefetch(self, instruction: Instruction) -> None:
        read_data_into_l2 = [("i32", "0"), ("i32", "2"), ("i32", "1")]
        arguments = [("ptr", _name(instruction.operands[0])), *read_data_into_l2]
        self.lines.append(self._intrinsic("prefetch.p0", "void", arguments))

    def set(self, instruction: Instruction) -> None:
        slot, value = instruction.operands
        self.lines.append(f"store {_typed(value)}, ptr {_name(slot)}")

    def return_(self, instruction: Instruction) -> None:
        self.lines.append(f"ret {_typed(instruction.operands[0])}")
        self._start(self._fresh("returned"))

    def when(self, instruction: Instruction) -> None:
        then, after = self._fresh("then"), self._fresh("after")
        self.lines.append(f"br {_typed(instruction.operands[0])}, label %{then}, label %{after}")
        self._start(then)
        self.block(instruction.detail)
        self.lines.append(f"br label %{after}")
        self._start(after)

    def repeat(self, instruction: Instruction) -> None:
        again = self._fresh("again")
        self._exits.append(self._fresh("after"))
        self.lines.append(f"br label %{again}")
        self._start(again)
        self.block(instruction.detail)
        self.lines.append(f"br label %{again}")
        self._start(self._exits.pop())

    def leave_if(self, instruction: Instruction) -> None:
        condition, stay = _typed(instruction.operands[0]), self._fresh("stay")
        self.lines.append(f"br {condition}, label %{self._exits[-1]}, label %{stay}")
        self._start(stay)

    def loop(self, instruction: Instruction) -> None:
        counter, (count,) = instruction.result, instruction.operands
        assert counter is not None
        body, latch, after = map(self._fresh, ("loop", "latch", "after"))
        if counter.extent:
            self.lines.append(f"br label %{body}")
        else:
            entered = self._temporary(f"icmp sgt {_typed(count)}, 0")
            self.lines.append(f"br i1 {entered}, label %{body}, label %{after}")
        following = self._fresh("%next")
        sources = f"[0, %{self._label}], [{following}, %{latch}]"
        self._start(body)
        self.lines.append(f"{_name(counter)} = phi {_type_of(counter)} {sources}")
        self.block(instruction.detail)
        self.lines.append(f"br label %{latch}")
        self._start(latch)
        self.lines.append(f"{following} = add nuw nsw {_typed(counter)}, 1")
        more = self._temporary(f"icmp ne {_typed(count)}, {following}")
        self.lines.append(f"br i1 {more}, label %{body}, label %{after}")
        self._start(after)


_EXPRESSIONS: dict[str, Callable[[_Printer, Reg, Instruction], str]] = {
    **dict.fromkeys(_MATHS, _Printer.maths),
    "address_of": _Printer.address_of,
    "call": _Printer.call,
    "convert": _Printer.convert,
    "get": _Printer.get,
    "get_float_mode": _Printer.get_float_mode,
    "join": _Printer.join,
    "load": _Printer.load,
    "load_shared": _Printer.load_shared,
    "machine": _Printer.machine,
    "max": _Printer.extremum,
    "min": _Printer.extremum,
    "offset": _Printer.offset,
    "pick": _Printer.pick,
    "pin": _Printer.pin,
    "select": _Printer.select,
    "swap_if": _Printer.swap_if,
    "view": _Printer.convert,
}
_STATEMENTS: dict[str, Callable[[_Printer, Instruction], None]] = {
    "hint": _Printer.hint,
    "leave_if": _Printer.leave_if,
    "loop": _Printer.loop,
    "prefetch": _Printer.prefetch,
    "repeat": _Printer.repeat,
    "return": _Printer.return_,
    "set": _Printer.set,
    "set_float_mode": _Printer.set_float_mode,
    "store": _Printer.store,
    "store_shared": _Printer.store_shared,
    "when": _Printer.when,
}
