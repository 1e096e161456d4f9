"""Instructions as bytes, driven by a table of opcodes."""

from __future__ import annotations

import difflib
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from nnkiln.errors import FormatError, within
from nnkiln.targets.tokens import Line


class Cursor:
    """Reads from the front of some bytes, and never past their end."""

    def __init__(self, data: bytes | memoryview, offset: int = 0) -> None:
        self.data, self.offset = memoryview(data), offset

    @property
    def remaining(self) -> int:
        return len(self.data) - self.offset

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= self.remaining:
            raise FormatError(f"it is cut short: {count} bytes are needed, {self.remaining} remain")
        self.offset += count
        return self.data[self.offset - count : self.offset]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))


@dataclass(frozen=True, slots=True)
class Kind:
    """One kind of operand, as bytes and as text. `name` is for the manual."""

    name: str
    read: Callable[[Cursor], Any]
    write: Callable[[Any], bytes]
    show: Callable[[Any], str]
    parse: Callable[[Line], Any]
    # Of a branch target, which in an `Instruction` is an offset in the function or a label's name.
    counts_from: str | None = None  # the "start" of the function, or the "end" of the instruction


def integer(name: str, layout: str, prefix: str = "") -> Kind:
    """`layout` is as for `struct`. In text the number follows `prefix`, as in %3."""

    def write(value: int) -> bytes:
        try:
            return struct.pack(layout, value)
        except struct.error:
            raise FormatError(f"{value} does not fit in {name}") from None

    def parse(line: Line) -> int:
        return Line(line.number, [line.take().lower().removeprefix(prefix)]).integer()

    return Kind(name, lambda at: at.unpack(layout)[0], write, lambda n: f"{prefix}{n}", parse)


U8, U16, U32 = integer("u8", "<B"), integer("u16", "<H"), integer("u32", "<I")
I32 = integer("i32", "<i")


def show_float(value: np.floating[Any]) -> str:
    """The shortest text that gives the same bits. A NaN is shown by its bits."""
    bits = int.from_bytes(value.tobytes(), "little")
    return f"nan#{bits:x}" if np.isnan(value) else str(value)


def parse_float(line: Line, dtype: type[np.floating[Any]] = np.float32) -> np.floating[Any]:
    token = line.take("a number").lower()
    try:
        if token.startswith("nan#"):
            bits = int(token[4:], 16).to_bytes(np.dtype(dtype).itemsize, "little")
            return dtype(np.frombuffer(bits, dtype)[0])
        with np.errstate(over="ignore"):
            return dtype(float(token))
    except (ValueError, OverflowError):
        raise FormatError(f"expected a number, but found {token!r}") from None


# Its values are np.float32, which keeps the bits of a NaN.
F32 = Kind(
    "f32",
    lambda at: np.frombuffer(at.take(4), "<f4")[0],
    lambda value: np.float32(value).tobytes(),
    lambda value: show_float(np.float32(value)),
    parse_float,
)


def choice(name: str, words: Sequence[str] | Mapping[int, str]) -> Kind:
    """One byte, whose value in an `Instruction` is its word."""
    by_code = dict(words) if isinstance(words, Mapping) else dict(enumerate(words))
    codes = {word: code for code, word in by_code.items()}

    def read(at: Cursor) -> str:
        (code,) = at.take(1)
        if code not in by_code:
            raise FormatError(f"{code} stands for no {name}")
        return by_code[code]

    def write(word: str) -> bytes:
        if word not in codes:
            raise FormatError(f"there is no {name} {word!r}")
        return bytes([codes[word]])

    return Kind(name, read, write, str, lambda line: line.choice({w: w for w in codes}, name))


def counted(item: Kind, count: Kind = U8) -> Kind:
    """A count and that many items, as a tuple."""
    return Kind(
        f"list of {item.name}",
        lambda at: tuple(item.read(at) for _ in range(count.read(at))),
        lambda items: count.write(len(items)) + b"".join(map(item.write, items)),
        lambda items: f"[{', '.join(map(item.show, items))}]",
        lambda line: tuple(map(item.parse, line.items())),
    )


def record(name: str, *parts: Kind) -> Kind:
    """Several operands that belong together, as a tuple."""

    def parse(line: Line) -> tuple[Any, ...]:
        line.expect("(")
        values = tuple(part.parse(line) for part in parts)
        line.expect(")")
        return values

    return Kind(
        name,
        lambda at: tuple(part.read(at) for part in parts),
        lambda values: b"".join(part.write(x) for part, x in zip(parts, values, strict=True)),
        lambda values: f"({', '.join(p.show(x) for p, x in zip(parts, values, strict=True))})",
        parse,
    )


def branch_target(stored: Kind, counts_from: str) -> Kind:
    """In text it is a label, or @ and an offset from the start of the function."""

    def show(target: int | str) -> str:
        return target if isinstance(target, str) else f"@{target}"

    def parse(line: Line) -> int | str:
        token = line.take("a label")
        return Line(line.number, [token[1:]]).integer() if token.startswith("@") else token

    return Kind("label", stored.read, stored.write, show, parse, counts_from)


@dataclass(frozen=True, eq=False)
class Opcode:
    """A row of a machine's table, which may add columns in a subclass. No code begins another."""

    name: str
    code: bytes
    fields: Mapping[str, Kind]
    meaning: str
    # Whether a listing writes `name=value`, rather than the values alone.
    names_fields: bool = field(default=False, kw_only=True)


Row = TypeVar("Row", bound=Opcode)


@dataclass(frozen=True, slots=True, eq=False)
class Instruction(Generic[Row]):
    opcode: Row
    operands: Mapping[str, Any] = field(default_factory=dict)
    offset: int = 0  # in its function, once it has been decoded or placed
    comment: str = ""

    def targets(self) -> dict[str, Any]:
        """The operands that are branch targets."""
        fields = self.opcode.fields
        return {name: self.operands[name] for name in fields if fields[name].counts_from}


@dataclass(frozen=True, slots=True)
class Label:
    """Names the offset of the instruction that follows it."""

    name: str


class InstructionSet(Generic[Row]):
    def __init__(self, opcodes: Iterable[Row]) -> None:
        self.opcodes = {opcode.name: opcode for opcode in opcodes}
        self._by_code = {opcode.code: opcode for opcode in self.opcodes.values()}
        self._code_lengths = sorted({len(code) for code in self._by_code})

    def __getitem__(self, name: str) -> Row:
        if name not in self.opcodes:
            near = difflib.get_close_matches(name[:64], self.opcodes, n=1)
            hint = f"; did you mean {near[0]}?" if near else ""
            raise FormatError(f"there is no instruction {name!r}{hint}")
        return self.opcodes[name]

    def instruction(
        self, name: str, /, *values: Any, comment: str = "", **named: Any
    ) -> Instruction[Row]:
        """Operands are given in the order of the fields, or by their names."""
        opcode = self[name]
        operands = dict(zip(opcode.fields, values, strict=False)) | named
        assert operands.keys() == opcode.fields.keys(), (name, operands)
        return Instruction(opcode, operands, comment=comment)

    def decode(self, code: bytes | memoryview) -> list[Instruction[Row]]:
        at, instructions = Cursor(code), []
        while at.remaining:
            with within(f"offset {at.offset}"):
                instructions.append(self._decode_one(at))
        return instructions

    def encode(self, items: Iterable[Instruction[Row] | Label]) -> bytes:
        return self.place(items)[0]

    def place(
        self, items: Iterable[Instruction[Row] | Label]
    ) -> tuple[bytes, list[Instruction[Row]]]:
        """The code, and the instructions with their offsets and with labels resolved."""
        labels: dict[str, int] = {}
        pieces: list[tuple[Instruction[Row], int, bytes]] = []
        offset = 0
        for item in items:
            if isinstance(item, Label):
                if item.name in labels:
                    raise FormatError(f"the label {item.name!r} is defined twice")
                labels[item.name] = offset
            else:
                draft = encoded(item, dict.fromkeys(item.targets(), 0))
                pieces.append((item, offset, draft))
                offset += len(draft)
        code, placed = bytearray(), []
        for item, offset, draft in pieces:
            targets = {name: _resolved(to, labels) for name, to in item.targets().items()}
            end = offset + len(draft)
            stored = {name: to - _base(item.opcode, name, end) for name, to in targets.items()}
            code += encoded(item, stored) if targets else draft
            placed.append(
                Instruction(item.opcode, {**item.operands, **targets}, offset, item.comment)
            )
        return bytes(code), placed

    def _decode_one(self, at: Cursor) -> Instruction[Row]:
        start = at.offset
        codes = [bytes(at.data[start : start + length]) for length in self._code_lengths]
        opcode = next((self._by_code[code] for code in codes if code in self._by_code), None)
        if opcode is None:
            raise FormatError(f"no instruction begins with the bytes {codes[-1].hex(' ')}")
        at.take(len(opcode.code))
        with within(opcode.name):
            operands = {name: kind.read(at) for name, kind in opcode.fields.items()}
        instruction = Instruction(opcode, operands, start)
        for name in instruction.targets():
            operands[name] += _base(opcode, name, at.offset)
        return instruction


def encoded(instruction: Instruction[Any], stored_targets: Mapping[str, int]) -> bytes:
    opcode, operands = instruction.opcode, {**instruction.operands, **stored_targets}
    with within(opcode.name):
        fields = (kind.write(operands[name]) for name, kind in opcode.fields.items())
        return b"".join((opcode.code, *fields))


def _base(opcode: Opcode, target: str, end: int) -> int:
    return end if opcode.fields[target].counts_from == "end" else 0


def _resolved(target: int | str, labels: Mapping[str, int]) -> int:
    if isinstance(target, str) and target not in labels:
        raise FormatError(f"there is no label {target!r}")
    return labels[target] if isinstance(target, str) else target
