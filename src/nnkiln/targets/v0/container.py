"""The `.emod` file: a flatbuffer of functions, with their types and their code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from nnkiln.errors import FormatError, UnsupportedError
from nnkiln.formats.flatbuffer import Flatbuffer, Table, damaged
from nnkiln.formats.packer import Fields, Number, Packer
from nnkiln.ir.types import Shape

IDENTIFIER = b"EMOD"
FREE = -1  # the size of an axis that is known only at run time

# The members of the two unions, whose tags count from 1.
HANDLES = ("device", "command_buffer", "event", "semaphore", "fence")
_MEMREF, _FLOAT, _INTEGER, _UNKNOWN = 1, 1, 2, 3
_LETTERS = {_FLOAT: "f", _INTEGER: "i"}
_MOST_BYTES = 2**31 - 1  # a flatbuffer's offsets are 32 bits wide
_MOST_OVERHEAD = 1 << 20


@dataclass(frozen=True, slots=True)
class Type:
    """`element` is a letter and a width ("i8", "f32"), "opaque", or one of the `HANDLES`."""

    element: str
    shape: Shape = ()
    memory_space: int = 0

    def __str__(self) -> str:
        sizes = ",".join("?" if size == FREE else str(size) for size in self.shape)
        return self.element if self.element in HANDLES else f"{self.element}[{sizes}]"


@dataclass(frozen=True, slots=True)
class Function:
    """An imported function has no `code`. The original runtime ignores `attrs`."""

    name: str
    inputs: tuple[Type, ...] = ()
    results: tuple[Type, ...] = ()
    local_count: int = 0
    code: bytes | None = field(default=None, repr=False)
    attrs: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True)
class Emod:
    """`imports` and `exports` are positions among the `functions`."""

    name: str
    functions: tuple[Function, ...]
    imports: tuple[int, ...] = ()
    exports: tuple[int, ...] = (0,)

    def names(self) -> list[str]:
        """A different one for each function. Where its own will not do, it is # and its index."""
        uses = Counter(function.name for function in self.functions)
        return [
            f.name if f.name[:1] not in ("", "#") and uses[f.name] == 1 else f"#{index}"
            for index, f in enumerate(self.functions)
        ]


def read(data: bytes) -> Emod:
    if data[4:8] != IDENTIFIER:
        raise FormatError("this is not an .emod file: it lacks the identifier EMOD")
    root = Flatbuffer(data).root()
    executables = root.table(3)
    if executables is not None and executables.tables(0):
        raise UnsupportedError(
            "the module holds executables, so its functions are code for IREE's sequencer; "
            "nnkiln has only the interpreter, which runs the modules inside those executables"
        )
    table = _required(root, 2, "the module has no function table")
    functions = tuple(map(_read_function, table.tables(0)))
    return Emod(root.text(0), functions, table.numbers(1, "<i"), table.numbers(2, "<i"))


def _required(table: Table, slot: int, problem: str) -> Table:
    found = table.table(slot)
    if found is None:
        raise damaged(problem)
    return found


def _read_function(table: Table) -> Function:
    name, bytecode = table.text(0), table.table(3)
    signature = _required(table, 1, f"function {name!r} has no type")
    return Function(
        name,
        inputs=tuple(map(_read_type, signature.tables(0))),
        results=tuple(map(_read_type, signature.tables(1))),
        local_count=0 if bytecode is None else bytecode.integer(0, "<i"),
        code=None if bytecode is None else bytecode.blob(1),
        attrs={attr.text(0): attr.text(1) for attr in table.tables(2)},
    )


def _read_type(table: Table) -> Type:
    tag = table.integer(0, "<B")
    if _MEMREF < tag <= _MEMREF + len(HANDLES):
        return Type(HANDLES[tag - _MEMREF - 1])
    if tag != _MEMREF:
        raise damaged(f"a type is of the unknown kind {tag}")
    memref = _required(table, 1, "a tensor type is empty")
    element = _read_element(_required(memref, 0, "a tensor type has no element type"))
    return Type(element, memref.numbers(1, "<i"), memref.integer(2, "<i"))


def _read_element(table: Table) -> str:
    tag = table.integer(0, "<B")
    if tag == _UNKNOWN:
        return "opaque"
    if tag not in _LETTERS:
        raise damaged(f"an element type is of the unknown kind {tag}")
    width = _required(table, 1, "an element type has no width").integer(0, "<I")
    return f"{_LETTERS[tag]}{width}"


def write(module: Emod) -> bytes:
    size = sum(len(f.code or b"") + sum(map(len, f.attrs.values())) for f in module.functions)
    if size > _MOST_BYTES - _MOST_OVERHEAD:
        raise UnsupportedError(f"an .emod file holds under 2 GiB, but the code has {size:,} bytes")
    packer = Packer(alignment=4)
    name = packer.text(module.name)
    functions = packer.tables([_write_function(packer, f) for f in module.functions])
    imports, exports = packer.numbers("<i", module.imports), packer.numbers("<i", module.exports)
    table = _table(packer, functions, imports, exports)
    executables = _table(packer, packer.tables([]))
    return packer.finish(_table(packer, name, None, table, executables), IDENTIFIER)


def _table(packer: Packer, *fields: Number | int | None) -> int:
    """The builder works backwards, so this leaves the fields in the order of their slots."""
    by_slot: Fields = dict(reversed(list(enumerate(fields))))
    return packer.table(by_slot)


def _write_function(packer: Packer, function: Function) -> int:
    name = packer.text(function.name)
    inputs = packer.tables([_write_type(packer, each) for each in function.inputs])
    results = packer.tables([_write_type(packer, each) for each in function.results])
    signature = _table(packer, inputs, results)
    pairs = [_table(packer, *map(packer.text, pair)) for pair in function.attrs.items()]
    attrs = packer.tables(pairs) if pairs else None
    bytecode = None
    if function.code is not None:
        bytecode = _table(packer, Number("<i", function.local_count), packer.blob(function.code))
    return _table(packer, name, signature, attrs, bytecode)


def _write_type(packer: Packer, written: Type) -> int:
    if written.element in HANDLES:
        tag = _MEMREF + 1 + HANDLES.index(written.element)
        return _table(packer, Number("<B", tag), _table(packer))
    element = _write_element(packer, written.element)
    shape = packer.numbers("<i", written.shape)
    memref = _table(packer, element, shape, Number("<i", written.memory_space))
    return _table(packer, Number("<B", _MEMREF), memref)


def _write_element(packer: Packer, element: str) -> int:
    if element == "opaque":
        return _table(packer, Number("<B", _UNKNOWN), _table(packer))
    tag = _FLOAT if element.startswith("f") else _INTEGER
    return _table(packer, Number("<B", tag), _table(packer, Number("<I", int(element[1:]))))
