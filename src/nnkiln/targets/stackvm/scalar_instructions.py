"""The 94 scalar instructions, which have the same codes in every dialect."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnkiln.targets.bytecode.encoding import F32, I32, U8, U32, Kind, branch_target, choice
from nnkiln.targets.stackvm import arithmetic
from nnkiln.targets.stackvm.arithmetic import operation, unsigned
from nnkiln.targets.stackvm.container import DATATYPES, LOCATIONS
from nnkiln.targets.stackvm.dialects import since
from nnkiln.targets.stackvm.rows import INTEGER, REAL, Number, StackOpcode, slots

GENERAL_REGISTERS = 32

_TARGET = {"target": branch_target(I32, "end")}
_LOCATION = choice("location", LOCATIONS)
# The ending of a name, and the datatype that it stands for. Pointers have 64 bits.
_ELEMENTS = {
    "i1": "i8",
    "i2": "i16",
    "i4": "i32",
    "i": "i64",
    "u1": "u8",
    "u2": "u16",
    "u4": "u32",
    "u": "u64",
    "br2": "bf16",
    "r4": "f32",
}

_ON_EITHER = "a:alike b:alike -> result:alike"
_ON_INTEGERS = "a b -> result"
_COMPARISON = "a:alike b:alike -> result"


def _row(
    name: str,
    stack: str,
    meaning: str,
    fields: Mapping[str, Kind] | None = None,
    each: tuple[str, ...] = (),
    **columns: Any,
) -> StackOpcode:
    """In `stack`, what stands before a * is there once for `each` of an operand."""
    before, after = stack.split("->")
    repeated, _, single = before.rpartition("*")
    pops = (*slots(repeated, each), *slots(single))
    columns.setdefault("family", name)
    return StackOpcode(name, b"", fields or {}, meaning, pops, slots(after), **columns)


def _pure(
    name: str, stack: str, meaning: str, compute: Callable[..., Number], **columns: Any
) -> StackOpcode:
    return _row(name, stack, meaning, family="compute", compute=compute, **columns)


def _extension(row: StackOpcode) -> StackOpcode:
    return replace(row, is_extension=True)


def _tag(datatype: str) -> str:
    return INTEGER if DATATYPES[datatype].kind in "iu" else REAL


def _accesses(kind: str, address: str, place: str) -> Iterator[StackOpcode]:
    """The ten loads and six stores of one way of addressing."""
    for ending, element in _ELEMENTS.items():
        stack = f"{address} -> value:{_tag(element)}"
        meaning = f"Load the {element} {place}."
        yield _row(f"ld{kind}_{ending}", stack, meaning, family="load", element=element)
    for ending, element in _ELEMENTS.items():
        if not element.startswith("u"):
            stack = f"{address} value:{_tag(element)} ->"
            meaning = f"Store as the {element} {place}" + (
                ", rounded to nearest." if element == "bf16" else "."
            )
            yield _row(f"st{kind}_{ending}", stack, meaning, family="store", element=element)


def _arguments() -> Iterator[StackOpcode]:
    meaning = (
        "Push an argument of the current `call`. Outside one, the arguments are the addresses of "
        "the function's inputs and then of its outputs."
    )
    yield _row("ldarg", "-> value:any", meaning, {"index": U32})
    for index in range(6):
        yield _row(f"ldarg_{index}", "-> value:any", f"`ldarg {index}`.", family="ldarg")


def _arithmetic() -> Iterator[StackOpcode]:
    yield _pure("neg", "a:alike -> result:alike", "-a.", operation(operator.neg))
    yield _pure("add", _ON_EITHER, "a + b.", operation(operator.add))
    yield _pure("sub", _ON_EITHER, "a - b.", operation(operator.sub))
    yield _pure("mul", _ON_EITHER, "a * b.", operation(operator.mul))
    divide = partial(operation, arithmetic.quotient, operator.truediv)
    yield _pure("div", _ON_EITHER, "a / b. Integers round to zero, and b must not be 0.", divide())
    yield _pure("div_u", _ON_EITHER, "`div`, with integers as unsigned.", divide(unsigned))
    remainder = partial(operation, arithmetic.remainder, np.fmod)
    meaning = "The remainder of a / b, with the sign of a. nncase gives the quotient."
    yield _extension(_pure("rem", _ON_EITHER, meaning, remainder()))
    meaning = "`rem`, with integers as unsigned. nncase gives the quotient."
    yield _extension(_pure("rem_u", _ON_EITHER, meaning, remainder(unsigned)))
    yield _pure("and", _ON_INTEGERS, "Bitwise and.", operation(operator.and_))
    yield _pure("or", _ON_INTEGERS, "Bitwise or.", operation(operator.or_))
    yield _pure("xor", _ON_INTEGERS, "Bitwise exclusive or.", operation(operator.xor))
    yield _pure("not", "a -> result", "Bitwise complement.", operation(operator.invert))
    left, right = partial(operation, arithmetic.shift_left), arithmetic.shift_right
    yield _pure("shl", _ON_INTEGERS, "Shift left by b modulo 64.", left())
    meaning = "Shift right by b modulo 64, copying the sign bit."
    yield _pure("shr", _ON_INTEGERS, meaning, operation(right))
    meaning = "Shift right by b modulo 64, filling with zeros."
    yield _pure("shr_u", _ON_INTEGERS, meaning, operation(right, seen_as=unsigned))


def _comparisons() -> Iterator[StackOpcode]:
    signs = {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">", "ne": "!="}
    for name, sign in signs.items():
        compare = getattr(operator, name)
        yield _pure(f"c{name}", _COMPARISON, f"1 if a {sign} b, else 0.", operation(compare))
        if name not in ("eq", "ne"):
            meaning = f"`c{name}`, with integers as unsigned."
            yield _pure(f"c{name}_u", _COMPARISON, meaning, operation(compare, seen_as=unsigned))


def _conversions() -> Iterator[StackOpcode]:
    how = {"bf16": "by dropping the low bits of the f32", "f32": "rounding to nearest"}
    for ending, datatype in _ELEMENTS.items():
        manner = how.get(datatype, "rounding to zero and wrapping; a real must be finite")
        convert = partial(arithmetic.converted, datatype=datatype)
        stack = f"a:any -> result:{_tag(datatype)}"
        yield _pure(f"conv_{ending}", stack, f"Convert to {datatype}, {manner}.", convert)


def _control() -> Iterator[StackOpcode]:
    yield _row("br", "->", "Jump.", _TARGET)
    yield _row("br_true", "a ->", "Jump if a is not 0.", _TARGET)
    yield _row("br_false", "a ->", "Jump if a is 0.", _TARGET)
    yield _row("ret", "->", "End the function or the `call`, as running off the end does.")
    meaning = (
        "Run the code at the target on an empty stack, with the popped values as its arguments. "
        "It must return with one value on its stack, which is pushed."
    )
    stack = "argument:any * -> result:any"
    yield _extension(_row("call", stack, meaning, {"args": U8, **_TARGET}, each=("args",)))
    meaning = (
        "Call the Python function that is imported as `ecall_N`, where N is the service, with the "
        "arguments. Push the number that it returns, or 0 for None."
    )
    stack = "argument:any * service -> result:any"
    yield _extension(_row("ecall", stack, meaning, {"args": U8}, each=("args",)))
    yield _extension(_row("throw", "code:any ->", "Stop with an error that shows the code."))
    yield _extension(_row("break", "->", "Stop in the debugger. Without one, do nothing."))


def padding_slots(dialect: str, prefix: str = "") -> str:
    names = ("before", "after", "interior") if since(dialect, "1.1") else ("before", "after")
    return " ".join(prefix + name for name in names)


def _in_order(dialect: str) -> Iterator[StackOpcode]:
    yield _row("nop", "->", "Nothing.")
    yield _pure("ldnull", "-> zero", "Push 0, the address of nothing.", lambda: 0)
    yield _pure("ldc_i4", "-> value", "Push an integer.", int, fields={"imm": I32})
    yield _pure("ldc_i4_0", "-> zero", "Push 0.", lambda: 0)
    yield _pure("ldc_i4_1", "-> one", "Push 1.", lambda: 1)
    yield _pure("ldc_r4", "-> value:real", "Push a real.", np.float32, fields={"imm": F32})
    yield from _accesses("ind", "addr", "at addr")
    meaning = "Push a general register plus the offset. All 32 hold 0: no instruction sets them."
    yield _row("lea_gp", "-> addr", meaning, {"gpid": U8, "offset": I32})
    meaning = (
        "Push the address of a byte of a pool. In the input and output pools, it lies in the "
        "tensor that starts last at or before the offset. `subres_id` is ignored."
    )
    fields = {"location": _LOCATION, "subres_id": U8, "offset": U32}
    yield _row("lea_buffer", "-> addr", meaning, fields)
    yield from _accesses("elem", "addr index", "at that index of the array at addr")
    yield from map(_extension, _arguments())
    yield _row("dup", "a:alike -> a:alike a:alike", "Copy the top of the stack.")
    yield _row("pop", "a:any ->", "Drop the top of the stack.")
    meaning = "Set a shape register, which may also hold strides, axes or bounds."
    yield _row("stshape", "length * ->", meaning, {"rshape": U8, "rank": U8}, each=("rank",))
    meaning = "Set a padding register. Before dialect 1.1 there is no interior."
    stack, fields = f"{padding_slots(dialect)} * ->", {"rpaddings": U8, "rank": U8}
    yield _row("stpaddings", stack, meaning, fields, each=("rank",))
    yield from _arithmetic()
    yield from _comparisons()
    yield from _conversions()
    yield from _control()


def scalar_opcodes(dialect: str) -> list[StackOpcode]:
    return [replace(row, code=bytes([code])) for code, row in enumerate(_in_order(dialect))]
