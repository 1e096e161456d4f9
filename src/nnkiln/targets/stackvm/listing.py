"""A kmodel as text, and back.

    .kmodel dialect=1.9
    .module stackvm
    .pool data 64
    .function
    .input f32 [1, 4]
    .output f32 [1, 4]
        lea_buffer input, 0, 0
    .section ".rdata"
        0000803f
    .values f32 2.0 3.0

Only what differs from the usual is written as `name=value`, and a text may leave out `.kmodel`,
the first `.module` and the first `.function`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nnkiln.errors import FormatError, OptionError, within
from nnkiln.targets.bytecode import text
from nnkiln.targets.bytecode.encoding import U32, parse_float
from nnkiln.targets.stackvm import container
from nnkiln.targets.stackvm.container import (
    DATATYPES,
    LOCATIONS,
    Function,
    KModel,
    Module,
    Port,
    Section,
)
from nnkiln.targets.stackvm.dialects import NEWEST, dialect_named, has_early_container
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.rows import StackInstruction
from nnkiln.targets.tokens import Line, lines_of, quoted

_MODEL_DEFAULTS = {"alignment": 8, "flags": 0, "entry_module": 0, "entry_function": 0}
_MODULE_DEFAULTS = {"version": 1}
_SECTION_DEFAULTS = {"flags": 0, "padding": None}
_MOST_PADDING = 1 << 16


def _pool_end(ports: Sequence[Port]) -> int:
    """Where the next tensor would start."""
    end = ports[-1].start + ports[-1].size if ports else 0
    return end + -end % 8


def _usual_port(role: str, datatype: str, shape: Sequence[int], before: Sequence[Port]) -> Port:
    size = math.prod(shape) * DATATYPES[datatype].itemsize
    return Port(role, datatype, _pool_end(before), size, tuple(shape))


def _unusual(record: object, usual: Mapping[str, Any]) -> str:
    found = ((name, getattr(record, name)) for name in usual)
    return "".join(f" {name}={value}" for name, value in found if value != usual[name])


def _holds_only_code(module: Module) -> bool:
    """Whether `.text` is the code of the functions, one after another."""
    bounds = [0, *itertools.accumulate(function.text_size for function in module.functions)]
    sections = [section for section in module.sections if section.name == ".text"]
    return (
        module.type == "stackvm"
        and [function.entrypoint for function in module.functions] == bounds[:-1]
        and [(section.flags, len(section.body)) for section in sections] == [(0, bounds[-1])]
    )


def list_model(
    model: KModel,
    dialect: str,
    code: Mapping[tuple[int, int], Sequence[StackInstruction]],
    comments: Mapping[tuple[int, int], Mapping[int, str]],
) -> Iterator[str]:
    """`code` and `comments` go by the numbers of the module and the function."""
    yield f".kmodel dialect={dialect}{_unusual(model, _MODEL_DEFAULTS)}"
    for number, module in enumerate(model.modules):
        yield ""
        yield f".module {quoted(module.type)}{_unusual(module, _MODULE_DEFAULTS)}"
        yield from (f".pool {location} {size}" for location, size in module.pools)
        yield from (f".shared_pool {owner} {size}" for owner, size in module.shared_pools)
        is_plain = _holds_only_code(module)
        for index, function in enumerate(module.functions):
            yield ""
            yield from _list_function(function, is_plain)
            key = number, index
            for line in text.list_code(code.get(key, ()), comments.get(key)):
                yield line if is_plain else f"; {line}"
        for section in module.sections:
            yield ""
            yield from _list_section(section, is_plain and section.name == ".text")


def _list_function(function: Function, is_plain: bool) -> Iterator[str]:
    usual: dict[str, int | None] = {
        "input_pool_size": _pool_end(function.inputs),
        "output_pool_size": _pool_end(function.outputs),
    }
    if not is_plain:
        usual |= {"entrypoint": None, "text_size": None}
    yield f".function{_unusual(function, usual)}"
    for role, ports in (("input", function.inputs), ("output", function.outputs)):
        for index, port in enumerate(ports):
            like = _usual_port(role, port.datatype, port.shape, ports[max(index - 1, 0) : index])
            names = ("location", "start", "size", "shared_module")
            rest = _unusual(port, {name: getattr(like, name) for name in names})
            yield f".{role} {port.datatype} {list(port.shape)}{rest}"


def _list_section(section: Section, is_listed_as_code: bool) -> Iterator[str]:
    head = f".section {quoted(section.name)}{_unusual(section, _SECTION_DEFAULTS)}"
    if section.flags & container.INSIDE_RDATA:
        head += " start={} size={}".format(*section.window)
    yield head
    if not is_listed_as_code:
        yield from text.list_data(section.body)


@dataclass
class _FunctionDraft:
    settings: dict[str, Any] = field(default_factory=dict)
    ports: dict[str, list[Port]] = field(default_factory=lambda: {"input": [], "output": []})
    code: list[Line] = field(default_factory=list)


@dataclass
class _ModuleDraft:
    type: str = "stackvm"
    settings: dict[str, Any] = field(default_factory=dict)
    pools: list[tuple[str, int]] = field(default_factory=list)
    shared_pools: list[tuple[int, int]] = field(default_factory=list)
    functions: list[_FunctionDraft] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)


@dataclass
class _Draft:
    settings: dict[str, Any] = field(default_factory=dict)
    modules: list[_ModuleDraft] = field(default_factory=list)
    is_in_section: bool = False

    def module(self) -> _ModuleDraft:
        self.modules = self.modules or [_ModuleDraft()]
        return self.modules[-1]

    def function(self) -> _FunctionDraft:
        module = self.module()
        module.functions = module.functions or [_FunctionDraft()]
        return module.functions[-1]

    def add_data(self, data: bytes) -> None:
        sections = self.module().sections
        if not self.is_in_section:
            raise FormatError("data belongs after a .section")
        if data and sections[-1].flags & container.INSIDE_RDATA:
            raise FormatError("a section that lies inside .rdata has no data of its own")
        sections[-1] = replace(sections[-1], body=sections[-1].body + data)


def _word(line: Line) -> int:
    number = line.integer()
    U32.write(number)
    return number


def _location(line: Line) -> str:
    return line.choice({word: word for word in LOCATIONS.values()}, "a location")


def _datatype(line: Line) -> str:
    return line.choice({word: word for word in DATATYPES}, "a datatype")


def _settings(line: Line, *numbers: str, **others: Callable[[Line], Any]) -> dict[str, Any]:
    parsers = dict.fromkeys(numbers, _word) | others
    found = {}
    while line:
        name = line.choice({name: name for name in parsers}, "a setting")
        line.expect("=")
        found[name] = parsers[name](line)
    return found


def _model(draft: _Draft, line: Line) -> None:
    draft.settings = _settings(line, *_MODEL_DEFAULTS, dialect=lambda at: dialect_named(at.take()))


def _module(draft: _Draft, line: Line) -> None:
    draft.modules.append(_ModuleDraft(line.string("a type"), _settings(line, *_MODULE_DEFAULTS)))


def _function(draft: _Draft, line: Line) -> None:
    names = "input_pool_size", "output_pool_size", "entrypoint", "text_size"
    draft.module().functions.append(_FunctionDraft(_settings(line, *names)))


def _port(draft: _Draft, line: Line, role: str) -> None:
    ports = draft.function().ports[role]
    port = _usual_port(role, _datatype(line), [*map(_word, line.items())], ports)
    settings = _settings(line, "start", "size", "shared_module", location=_location)
    ports.append(replace(port, **settings))


def _section(draft: _Draft, line: Line) -> None:
    name, settings = line.string(), _settings(line, *_SECTION_DEFAULTS, "start", "size")
    if settings.get("padding", 0) > _MOST_PADDING:
        raise FormatError(f"a section's padding is at most {_MOST_PADDING} bytes")
    window = settings.pop("start", 0), settings.pop("size", 0)
    draft.module().sections.append(Section(name, window=window, **settings))


def _values(draft: _Draft, line: Line) -> None:
    dtype = DATATYPES[datatype := _datatype(line)]
    values: list[Any] = []
    while line:
        values.append(line.integer() if dtype.kind in "iu" else parse_float(line, np.float64))
    try:
        with np.errstate(all="ignore"):
            draft.add_data(np.array(values, dtype).tobytes())
    except OverflowError:
        raise FormatError(f"a value does not fit in {datatype}") from None


_DIRECTIVES: dict[str, Callable[[_Draft, Line], None]] = {
    ".kmodel": _model,
    ".module": _module,
    ".pool": lambda draft, line: draft.module().pools.append((_location(line), _word(line))),
    ".shared_pool": lambda draft, at: draft.module().shared_pools.append((_word(at), _word(at))),
    ".function": _function,
    ".input": lambda draft, line: _port(draft, line, "input"),
    ".output": lambda draft, line: _port(draft, line, "output"),
    ".section": _section,
    ".values": _values,
}


def parse_model(source: str, dialect: str | None) -> KModel:
    """`dialect` is for a text that names none."""
    draft = _Draft()
    for head, lines in text.blocks(lines_of(source)):
        with head.reading():
            name = head.choice({name: name for name in _DIRECTIVES}, "a directive")
            draft.is_in_section = name == ".section" or (name == ".values" and draft.is_in_section)
            _DIRECTIVES[name](draft, head)
        if draft.is_in_section:
            draft.add_data(text.parse_data(lines))
        elif lines:
            draft.function().code += lines
    if not draft.modules:
        raise FormatError("the text has no function")
    asked = dialect_named(dialect) if dialect else None
    stated = draft.settings.pop("dialect", asked or NEWEST)
    if asked not in (None, stated):
        raise OptionError(f"the text is in dialect {stated}, not {asked}")
    modules = tuple(_finished_module(module, stated) for module in draft.modules)
    return KModel(modules, early=has_early_container(stated), **draft.settings)


def _finished_module(draft: _ModuleDraft, dialect: str) -> Module:
    table, code, functions = instruction_set(dialect), b"", []
    for index, each in enumerate(draft.functions):
        items = text.parse_code(table, each.code)
        with within(f"function {index}"):
            own = table.encode(items)
        inputs, outputs = map(tuple, each.ports.values())
        pools = _pool_end(inputs), _pool_end(outputs)
        functions.append(
            replace(Function(inputs, outputs, *pools, len(code), len(own)), **each.settings)
        )
        code += own
    sections = _with_code(draft.sections, code) if code else draft.sections
    return Module(
        tuple(functions),
        tuple(sections),
        tuple(draft.pools),
        draft.type,
        shared_pools=tuple(draft.shared_pools),
        **draft.settings,
    )


def _with_code(sections: list[Section], code: bytes) -> list[Section]:
    """An empty `.text` marks the code's place. Without one, it goes last."""
    marks = [section for section in sections if section.name == ".text"]
    if any(section.body for section in marks):
        raise FormatError("a module has either instructions or data in .text, not both")
    if not marks:
        return [*sections, Section(".text", code)]
    return [replace(each, body=code) if each is marks[0] else each for each in sections]
