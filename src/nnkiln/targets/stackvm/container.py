"""The bytes of a kmodel of version 5, in the final container and in the early one."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from nnkiln.errors import FormatError, within
from nnkiln.ir.types import DType, Shape

MAGIC = b"LDMK"
VERSION = 5
OTHER_VERSIONS = {4: "nncase 0.2", 6: "nncase 2.0", 7: "nncase 2.9"}

# In the order of their codes.
DATATYPES: dict[str, DType] = {
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "u8": np.dtype(np.uint8),
    "u16": np.dtype(np.uint16),
    "u32": np.dtype(np.uint32),
    "u64": np.dtype(np.uint64),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
# The pools that StackVM code can address. From 64 on, a location belongs to an accelerator.
POOLS = ("input", "output", "rdata", "data")
LOCATIONS = dict(enumerate((*POOLS, "shared_data"))) | {n: f"private{n}" for n in range(64, 256)}
_LOCATION_CODES = {word: code for code, word in LOCATIONS.items()}

# A section with this flag has no body of its own, and names a part of `.rdata`.
INSIDE_RDATA = 1
_PADDING = 8
_MODULE_ALIGNMENTS = {"k210": 256}

_MODEL = struct.Struct("<4s7I")
_MODULE = struct.Struct("<16s7I4x")
_EARLY_MODEL = struct.Struct("<4s5I")
_EARLY_MODULE = struct.Struct("<16s5I4x")
_POOL = struct.Struct("<B3xI")
_SHARED_POOL = struct.Struct("<2I")
_FUNCTION = struct.Struct("<8I")
_RANGE = struct.Struct("<BBH2I")
_SECTION = struct.Struct("<16s3I4x")
_WORD = struct.Struct("<I")


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of a function: `size` bytes at `start` in its pool."""

    location: str
    datatype: str
    start: int
    size: int
    shape: Shape
    shared_module: int = 0

    @property
    def dtype(self) -> DType:
        return DATATYPES[self.datatype]


@dataclass(frozen=True)
class Function:
    """Its code is `text_size` bytes at `entrypoint` in the module's `.text`."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    input_pool_size: int
    output_pool_size: int
    entrypoint: int
    text_size: int

    @functools.cached_property
    def starts(self) -> dict[str, list[tuple[int, int]]]:
        """For each pool, the start of each port with its place among all ports, in rising order."""
        sides = ("input", self.inputs, 0), ("output", self.outputs, len(self.inputs))
        return {
            pool: sorted((port.start, index) for index, port in enumerate(ports, first))
            for pool, ports, first in sides
        }


@dataclass(frozen=True, slots=True)
class Section:
    name: str
    body: bytes = b""
    flags: int = 0
    window: tuple[int, int] = (0, 0)  # the start and size in `.rdata`, under INSIDE_RDATA
    padding: int | None = None  # before the body, where it is not what aligning the body gives


@dataclass(frozen=True)
class Module:
    """`pools` lists (location, size), and `shared_pools` (module, size).

    In the early container a module is one function, all of `.text`. Only that container lists the
    input and output pools, in no fixed order; it is the function's sizes that are written.
    """

    functions: tuple[Function, ...]
    sections: tuple[Section, ...]
    pools: tuple[tuple[str, int], ...] = ()
    type: str = "stackvm"
    version: int = 1
    shared_pools: tuple[tuple[int, int], ...] = ()

    def section(self, name: str) -> bytes:
        """The body of a section, which is empty if there is none."""
        if name not in self._bodies:
            self._bodies[name] = self._body(name)
        return self._bodies[name]

    def pool_size(self, location: str) -> int:
        return self._pool_sizes.get(location, 0)

    def code(self, function: Function) -> bytes:
        return self.section(".text")[function.entrypoint : function.entrypoint + function.text_size]

    def _body(self, name: str) -> bytes:
        section = next((each for each in self.sections if each.name == name), Section(name))
        if not section.flags & INSIDE_RDATA or name == ".rdata":
            return section.body
        start, size = section.window
        return self.section(".rdata")[start : start + size]

    # These are asked for each function or instruction, and a file may have any number of entries.
    @functools.cached_property
    def _bodies(self) -> dict[str, bytes]:
        return {}

    @functools.cached_property
    def _pool_sizes(self) -> dict[str, int]:
        return dict(self.pools)


@dataclass(frozen=True, slots=True)
class KModel:
    modules: tuple[Module, ...]
    entry_module: int = 0
    entry_function: int = 0
    early: bool = False
    alignment: int = 8
    flags: int = 0

    @property
    def entry(self) -> Function:
        return self.modules[self.entry_module].functions[self.entry_function]


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, size: int, what: str) -> bytes:
        if size > len(self.data) - self.at:
            raise FormatError(f"the file ends inside {what}, which starts at byte {self.at}")
        self.at += size
        return self.data[self.at - size : self.at]

    def record(self, layout: struct.Struct, what: str) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size, what))

    def records(self, layout: struct.Struct, count: int, what: str) -> list[tuple[Any, ...]]:
        return list(layout.iter_unpack(self.take(layout.size * count, what)))

    def finish(self, start: int, size: int, what: str) -> None:
        """Go to the end of something that says how long it is."""
        if self.at > start + size:
            raise FormatError(f"{what} says it has {size} bytes, but has {self.at - start}")
        self.take(start + size - self.at, what)


def read(data: bytes) -> KModel:
    if data[:4] != MAGIC:
        raise FormatError("not a kmodel: it does not start with LDMK")
    cursor = _Cursor(data)
    _, version, third_word, *_ = _Cursor(data).record(_EARLY_MODEL, "the header")
    if version != VERSION:
        maker = f", written by {OTHER_VERSIONS[version]}," if version in OTHER_VERSIONS else ""
        raise FormatError(
            f"a kmodel of version {version}{maker} is another format: "
            "only version 5, of nncase 1.x, can be read"
        )
    if early := third_word == 0:
        _, _, flags, alignment, count, entry_module = cursor.record(_EARLY_MODEL, "the header")
        entry_function = 0
    else:
        _, _, header_size, *rest = cursor.record(_MODEL, "the header")
        cursor.finish(0, header_size, "the header")
        flags, alignment, count, entry_module, entry_function = rest
    modules = []
    for index in range(count):
        with within(f"module {index}"):
            modules.append(_read_early_module(cursor) if early else _read_module(cursor))
    return _validated(KModel(tuple(modules), entry_module, entry_function, early, alignment, flags))


def _read_module(cursor: _Cursor) -> Module:
    start = cursor.at
    name, version, header_size, size, *counts = cursor.record(_MODULE, "its header")
    cursor.finish(start, header_size, "its header")
    pool_count, shared_count, section_count, function_count = counts
    pools = _read_pools(cursor, pool_count)
    shared = cursor.records(_SHARED_POOL, shared_count, "the shared pools")
    functions = tuple(_read_function(cursor) for _ in range(function_count))
    sections = tuple(_read_section(cursor, _name(name)) for _ in range(section_count))
    cursor.finish(start, size, "the module")
    return Module(functions, sections, pools, _name(name), version, tuple(shared))


def _read_early_module(cursor: _Cursor) -> Module:
    name, size, *counts = cursor.record(_EARLY_MODULE, "its header")
    start = cursor.at
    pool_count, input_count, output_count, section_count = counts
    pools = _read_pools(cursor, pool_count)
    inputs, outputs = _read_ports(cursor, input_count), _read_ports(cursor, output_count)
    sections = tuple(_read_section(cursor, _name(name)) for _ in range(section_count))
    cursor.finish(start, size, "the module")
    module = Module((), sections, pools, _name(name))
    sizes = module.pool_size("input"), module.pool_size("output")
    function = Function(inputs, outputs, *sizes, 0, len(module.section(".text")))
    return replace(module, functions=(function,))


def _read_pools(cursor: _Cursor, count: int) -> tuple[tuple[str, int], ...]:
    return tuple((_location(code), size) for code, size in cursor.records(_POOL, count, "a pool"))


def _read_function(cursor: _Cursor) -> Function:
    start = cursor.at
    header_size, size, *fields = cursor.record(_FUNCTION, "a function's header")
    cursor.finish(start, header_size, "a function's header")
    input_pool, output_pool, input_count, output_count, entrypoint, text_size = fields
    inputs, outputs = _read_ports(cursor, input_count), _read_ports(cursor, output_count)
    cursor.finish(start, size, "a function")
    return Function(inputs, outputs, input_pool, output_pool, entrypoint, text_size)


def _read_ports(cursor: _Cursor, count: int) -> tuple[Port, ...]:
    ports = []
    for location, code, shared, start, size in cursor.records(_RANGE, count, "a memory range"):
        if code >= len(DATATYPES):
            raise FormatError(f"{code} is not a datatype")
        (rank,) = cursor.record(_WORD, "a shape")
        shape = tuple(length for (length,) in cursor.records(_WORD, rank, "a shape"))
        ports.append(Port(_location(location), [*DATATYPES][code], start, size, shape, shared))
    return tuple(ports)


def _read_section(cursor: _Cursor, module_type: str) -> Section:
    name, flags, start, size = cursor.record(_SECTION, "a section's header")
    if flags & INSIDE_RDATA:
        return Section(_name(name), flags=flags, window=(start, size))
    padding = None if start == _padding_before_body(cursor.at, module_type) else start
    what = f"section {_name(name)!a}"
    cursor.take(start, what)
    return Section(_name(name), cursor.take(size, what), flags, padding=padding)


def _name(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("latin-1")


def _location(code: int) -> str:
    if code not in LOCATIONS:
        raise FormatError(f"{code} is not a memory location")
    return LOCATIONS[code]


def _padding_before_body(offset: int, module_type: str) -> int:
    return -offset % _MODULE_ALIGNMENTS.get(module_type, _PADDING)


def _validated(model: KModel) -> KModel:
    functions = [module.functions for module in model.modules]
    module, function = model.entry_module, model.entry_function
    if module >= len(functions) or function >= len(functions[module]):
        raise FormatError(f"the entry, function {function} of module {module}, does not exist")
    for index, each in enumerate(model.modules):
        with within(f"module {index}"):
            _validate_windows(each)
    return model


def _validate_windows(module: Module) -> None:
    rdata, text = len(module.section(".rdata")), len(module.section(".text"))
    for section in module.sections:
        if sum(section.window) > rdata:
            raise FormatError(f"section {section.name!a} ends beyond the {rdata} bytes of .rdata")
    for index, function in enumerate(module.functions):
        if function.entrypoint + function.text_size > text:
            raise FormatError(f"function {index} ends beyond the {text} bytes of .text")


def write(model: KModel) -> bytes:
    """The inverse of `read`. Padding and reserved words are zero."""
    middle = _validated(model).flags, model.alignment, len(model.modules), model.entry_module
    try:
        if model.early:
            if model.flags:
                raise FormatError("the early container has no flags")
            data = _EARLY_MODEL.pack(MAGIC, VERSION, *middle)
        else:
            data = _MODEL.pack(MAGIC, VERSION, _MODEL.size, *middle, model.entry_function)
        for module in model.modules:
            data += (_early_module if model.early else _module)(module, len(data))
    except struct.error as error:
        raise FormatError(f"a size or count does not fit its field in a kmodel: {error}") from None
    return data


def _module(module: Module, offset: int) -> bytes:
    pools = [pool for pool in module.pools if pool[0] not in ("input", "output")]
    tables = _pools(pools) + b"".join(_SHARED_POOL.pack(*p) for p in module.shared_pools)
    tables += b"".join(map(_function, module.functions))
    body = _padded(tables + _sections(module, offset + _MODULE.size + len(tables)))
    counts = map(len, (pools, module.shared_pools, module.sections, module.functions))
    sizes = _MODULE.size, _MODULE.size + len(body)
    return _MODULE.pack(_name_field(module.type), module.version, *sizes, *counts) + body


def _early_module(module: Module, offset: int) -> bytes:
    if [module.code(function) for function in module.functions] != [module.section(".text")]:
        raise FormatError("in the early container, a module is one function: all of .text")
    if module.shared_pools:
        raise FormatError("the early container has no shared pools")
    (function,) = module.functions
    sizes = ("input", function.input_pool_size), ("output", function.output_pool_size)
    pools = (dict(module.pools) | dict(sizes)).items()
    tables = _pools(pools) + _ports(function.inputs) + _ports(function.outputs)
    body = _padded(tables + _sections(module, offset + _EARLY_MODULE.size + len(tables)))
    counts = map(len, (pools, function.inputs, function.outputs, module.sections))
    return _EARLY_MODULE.pack(_name_field(module.type), len(body), *counts) + body


def _pools(pools: Iterable[tuple[str, int]]) -> bytes:
    return b"".join(_POOL.pack(_LOCATION_CODES[location], size) for location, size in pools)


def _function(function: Function) -> bytes:
    body = _padded(_ports(function.inputs) + _ports(function.outputs))
    sizes = _FUNCTION.size, _FUNCTION.size + len(body)
    pools = function.input_pool_size, function.output_pool_size
    counts = len(function.inputs), len(function.outputs)
    return _FUNCTION.pack(*sizes, *pools, *counts, function.entrypoint, function.text_size) + body


def _ports(ports: Sequence[Port]) -> bytes:
    ranges: list[bytes] = []
    shapes: list[bytes] = []
    for port in ports:
        codes = _LOCATION_CODES[port.location], [*DATATYPES].index(port.datatype)
        ranges.append(_RANGE.pack(*codes, port.shared_module, port.start, port.size))
        shapes += map(_WORD.pack, (len(port.shape), *port.shape))
    return b"".join(ranges + shapes)


def _sections(module: Module, offset: int) -> bytes:
    data = b""
    for section in module.sections:
        name = _name_field(section.name)
        if section.flags & INSIDE_RDATA:
            data += _SECTION.pack(name, section.flags, *section.window)
            continue
        padding = section.padding
        if padding is None:
            padding = _padding_before_body(offset + len(data) + _SECTION.size, module.type)
        data += _SECTION.pack(name, section.flags, padding, len(section.body))
        data += bytes(padding) + section.body
    return data


def _name_field(name: str) -> bytes:
    if len(name) > 16 or not all(0 < ord(letter) < 256 for letter in name):
        raise FormatError(f"the name {name!a} does not fit a field of 16 bytes")
    return name.encode("latin-1")


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % _PADDING)
