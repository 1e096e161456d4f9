"""A module as text, in both directions. The manual page describes the directives."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nnkiln.errors import FormatError, within
from nnkiln.targets.bytecode.encoding import I32, U32, InstructionSet, Kind
from nnkiln.targets.bytecode.text import blocks, list_code, list_data, parse_code, parse_data, show
from nnkiln.targets.machine import Options
from nnkiln.targets.tokens import Line, lines_of, quoted, with_comment
from nnkiln.targets.v0 import container, notes
from nnkiln.targets.v0.container import FREE, HANDLES, Emod, Function, Type
from nnkiln.targets.v0.instructions import INSTRUCTIONS, V0Instruction, V0Opcode, locals_of
from nnkiln.targets.v0.operands import ELEMENTS, KINDS, Constant

_MOST_INLINE_ELEMENTS = 16
_DIRECTIVES = (".module", ".exports", ".imports", ".function", ".import", ".attr", ".data")
_ELEMENT = re.compile(r"[if][0-9]{1,10}|opaque")


def _is_large(value: Any) -> bool:
    return (
        isinstance(value, Constant)
        and len(value.data) > _MOST_INLINE_ELEMENTS * ELEMENTS[value.element].itemsize
    )


def show_briefly(instruction: V0Instruction, comment: str) -> str:
    """For the debugger, which has no use for the elements of a large constant."""
    operands = {
        name: replace(operand, block="...") if _is_large(operand) else operand
        for name, operand in instruction.operands.items()
    }
    return with_comment(show(replace(instruction, operands=operands)), comment)


def _reference(names: Sequence[str], what: str, stored: Kind = U32) -> Kind:
    """An index, which text may give by its name."""
    indices = {name: index for index, name in reversed(list(enumerate(names)))}

    def show_index(index: int) -> str:
        is_named = 0 <= index < len(names) and indices[names[index]] == index
        return quoted(names[index]) if is_named else str(index)

    def parse(line: Line) -> int:
        if line.peek().removeprefix("-")[:1].isdigit():
            return _parse_number(line, stored)
        name = line.string(f"the name of the {what}")
        if name not in indices:
            raise FormatError(f"there is no {what} {name!r}")
        return indices[name]

    return replace(stored, show=show_index, parse=parse)


def _spelling(module: Emod, constant: Kind) -> InstructionSet[V0Opcode]:
    """The instruction set, with operands that know this module's names and data blocks."""
    names = module.names()
    imported = [names[i] if 0 <= i < len(names) else f"#{i}" for i in module.imports]
    kinds = KINDS | {
        "f": _reference(names, "function"),
        "F": _reference(imported, "import"),
        "c": constant,
    }
    return InstructionSet(
        replace(
            row, fields=dict(zip(row.fields, map(kinds.__getitem__, row.signature), strict=True))
        )
        for row in INSTRUCTIONS.opcodes.values()
    )


def _bodiless(functions: Sequence[Function]) -> tuple[int, ...]:
    return tuple(index for index, function in enumerate(functions) if function.code is None)


def disassemble(data: bytes, _: Options) -> Iterator[str]:
    module = container.read(data)
    large: dict[str, Constant] = {}

    def show_constant(value: Constant) -> str:
        if _is_large(value):
            value = large[f"d{len(large)}"] = replace(value, block=f"d{len(large)}")
        return KINDS["c"].show(value)

    spelling = _spelling(module, replace(KINDS["c"], show=show_constant))
    reference = _reference(module.names(), "function", I32)
    yield f".module {quoted(module.name)}"
    yield f".exports [{', '.join(map(reference.show, module.exports))}]"
    if module.imports != _bodiless(module.functions):
        yield f".imports [{', '.join(map(reference.show, module.imports))}]"
    for function, name in zip(module.functions, module.names(), strict=True):
        yield ""
        with within(f"function {name}"):
            yield from _list_function(function, spelling)
    for name, value in large.items():
        yield ""
        yield f".data {name}"
        yield from list_data(value.data)


def _list_function(function: Function, spelling: InstructionSet[V0Opcode]) -> Iterator[str]:
    inputs, results = (", ".join(map(_show_type, x)) for x in (function.inputs, function.results))
    head = f"{quoted(function.name)} ({inputs}) -> ({results})"
    if function.code is None:
        yield f".import {head}"
    else:
        yield f".function {head} locals={function.local_count}"
        body = spelling.decode(function.code)
        yield from list_code(body, notes.layers(function, (each.offset for each in body)))
    for key, value in function.attrs.items():
        yield f".attr {quoted(key)} {quoted(value)}"


def _show_type(declared: Type) -> str:
    return f"{declared} space={declared.memory_space}" if declared.memory_space else str(declared)


@dataclass(slots=True)
class _Draft:
    """A function whose code can be parsed only once all names and data blocks are known."""

    head: Function
    local_count: int | None
    attrs: dict[str, str] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)


def assemble(text: str, _: Options) -> bytes:
    """It does not verify, so that a faulty module can be listed, edited and assembled again."""
    name = ""
    drafts: list[_Draft] = []
    lists: dict[str, Line] = {}
    data: dict[str, bytes] = {}
    for line, following in blocks(lines_of(text)):
        with within(f"line {line.number}"):
            directive = line.choice({each: each for each in _DIRECTIVES}, "a directive")
        if directive in (".exports", ".imports"):
            lists[directive] = line
        elif directive == ".data":
            data[_block_name(line, data)] = parse_data(following)
            continue
        elif directive == ".module":
            with line.reading():
                name = line.string()
        elif directive == ".attr":
            _add_attribute(line, drafts)
        else:
            drafts.append(_parse_head(line, has_code=directive == ".function"))
        if following:
            if not drafts or drafts[-1].head.code is None:
                raise FormatError(f"line {following[0].number}: code must follow a .function")
            drafts[-1].lines += following
    outline = _outline(name, tuple(draft.head for draft in drafts), lists)
    spelling = _spelling(outline, replace(KINDS["c"], parse=_constant_parser(data)))
    functions = tuple(_finished(draft, spelling) for draft in drafts)
    return container.write(replace(outline, functions=functions))


def _block_name(line: Line, data: Mapping[str, bytes]) -> str:
    with line.reading():
        name = line.take("the name of the block")
        if name in data:
            raise FormatError(f"the data block {name!r} is defined twice")
    return name


def _add_attribute(line: Line, drafts: Sequence[_Draft]) -> None:
    with line.reading():
        if not drafts:
            raise FormatError("an attribute must follow a function")
        key = line.string("a key")
        drafts[-1].attrs[key] = line.string("a value")


def _parse_head(line: Line, has_code: bool) -> _Draft:
    with line.reading():
        name = line.string()
        inputs = tuple(map(_parse_type, line.items("(", ")")))
        results = tuple(map(_parse_type, line.items("(", ")"))) if line.skip("->") else ()
        count = _parse_setting(line, "locals") if has_code else None
    return _Draft(Function(name, inputs, results, code=b"" if has_code else None), count)


def _parse_number(line: Line, stored: Kind = I32) -> int:
    number = line.integer()
    stored.write(number)  # Fails while the line is known.
    return number


def _parse_setting(line: Line, key: str) -> int | None:
    if not line.skip(key):
        return None
    line.expect("=")
    return _parse_number(line)


def _parse_type(line: Line) -> Type:
    element = line.take("a type").lower()
    if element in HANDLES:
        return Type(element)
    if not _ELEMENT.fullmatch(element) or (element != "opaque" and int(element[1:]) >= 2**32):
        raise FormatError(f"expected a type such as f32[2,3], but found {element!r}")
    shape = tuple(FREE if line.skip("?") else _parse_number(line) for _ in line.items())
    return Type(element, shape, _parse_setting(line, "space") or 0)


def _outline(name: str, functions: tuple[Function, ...], lists: Mapping[str, Line]) -> Emod:
    """The module without its code. By default it exports the first function that has any."""
    with_code = [index for index, function in enumerate(functions) if function.code is not None]
    if not functions:
        raise FormatError("the text has no .function")
    module = Emod(name, functions, _bodiless(functions), tuple(with_code[:1]))
    reference = _reference(module.names(), "function", I32)
    for directive, line in lists.items():
        with line.reading():
            indices: Any = tuple(map(reference.parse, line.items()))
        module = replace(module, **{directive.removeprefix("."): indices})
    return module


def _constant_parser(data: Mapping[str, bytes]) -> Callable[[Line], Constant]:
    def parse(line: Line) -> Constant:
        value: Constant = KINDS["c"].parse(line)
        if value.block and value.block not in data:
            raise FormatError(f"there is no data block {value.block!r}")
        return replace(value, data=data[value.block]) if value.block else value

    return parse


def _finished(draft: _Draft, spelling: InstructionSet[V0Opcode]) -> Function:
    head, count, attrs = draft.head, draft.local_count, draft.attrs
    if head.code is None:
        return replace(head, attrs=attrs)
    items = parse_code(spelling, draft.lines)
    with within(f"function {head.name}"):
        code, placed = spelling.place(items)
    if count is None:
        named = (local for each in placed for group in locals_of(each) for local in group)
        count = max(len(head.inputs), max(named, default=-1) + 1)
    if notes.LAYERS in attrs:
        # An edit moves the offsets, but the comments stay with their instructions.
        attrs[notes.LAYERS] = notes.layer_note(map(_with_plain_comment, placed))
    return replace(head, local_count=count, code=code, attrs=attrs)


def _with_plain_comment(instruction: V0Instruction) -> V0Instruction:
    """A listing escapes its comments as it does strings. A user's own are taken as they are."""
    if "\\" in instruction.comment:
        with contextlib.suppress(ValueError):
            return replace(instruction, comment=json.loads(f'"{instruction.comment}"'))
    return instruction
