"""Code and data as text. Each machine adds the directives that describe its container."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nnkiln.errors import FormatError
from nnkiln.targets.bytecode.encoding import Instruction, InstructionSet, Label, Row, encoded
from nnkiln.targets.tokens import Line, with_comment

_BYTES_PER_LINE = 48


def show(instruction: Instruction[Any], labels: Mapping[int, str] | None = None) -> str:
    opcode, operands = instruction.opcode, dict(instruction.operands)
    for name, target in instruction.targets().items():
        operands[name] = (labels or {}).get(target, target)
    shown = (
        f"{name}={kind.show(operands[name])}" if opcode.names_fields else kind.show(operands[name])
        for name, kind in opcode.fields.items()
    )
    return f"{opcode.name} {', '.join(shown)}".rstrip()


def list_code(
    instructions: Sequence[Instruction[Any]], comments: Mapping[int, str] | None = None
) -> Iterator[str]:
    """`comments` go by offset. A label is named for its offset, which is how errors point to it."""
    targets = {to for instruction in instructions for to in instruction.targets().values()}
    labels = {each.offset: f"L{each.offset}" for each in instructions if each.offset in targets}
    for instruction in instructions:
        if instruction.offset in labels:
            yield f"{labels[instruction.offset]}:"
        comment = (comments or {}).get(instruction.offset, instruction.comment)
        yield with_comment(f"    {show(instruction, labels)}", comment)


def parse_code(
    instruction_set: InstructionSet[Row], lines: Iterable[Line]
) -> list[Instruction[Row] | Label]:
    """For `InstructionSet.encode`."""
    items: list[Instruction[Row] | Label] = []
    for line in lines:
        with line.reading():
            head = line.take()
            is_label = line.skip(":")
            items.append(Label(head) if is_label else _parse(instruction_set[head.lower()], line))
    return items


def _parse(opcode: Row, line: Line) -> Instruction[Row]:
    operands: dict[str, Any] = {}
    while unset := [name for name in opcode.fields if name not in operands]:
        name = unset[0]
        if not line:
            raise FormatError(f"{opcode.name} lacks {', '.join(unset)}")
        if line.peek(1) == "=":
            name = line.choice({each.lower(): each for each in unset}, "the name of the operand")
            line.expect("=")
        operands[name] = opcode.fields[name].parse(line)
    instruction = Instruction(opcode, operands, comment=line.comment)
    encoded(instruction, dict.fromkeys(instruction.targets(), 0))  # Fails while the line is known.
    return instruction


def blocks(lines: Iterable[Line]) -> list[tuple[Line, list[Line]]]:
    """Each directive, with the lines that follow it up to the next."""
    found: list[tuple[Line, list[Line]]] = []
    for line in lines:
        if line.peek().startswith(".") and line.peek(1) != ":":
            found.append((line, []))
        elif found:
            found[-1][1].append(line)
        else:
            raise FormatError(f"line {line.number}: the text must begin with a directive")
    return found


def list_data(data: bytes | memoryview) -> Iterator[str]:
    for start in range(0, len(data), _BYTES_PER_LINE):
        yield f"    {data[start : start + _BYTES_PER_LINE].hex(' ', -4)}"


def parse_data(lines: Iterable[Line]) -> bytes:
    data = bytearray()
    for line in lines:
        with line.reading():
            while line:
                token = line.take()
                try:
                    data += bytes.fromhex(token)
                except ValueError:
                    raise FormatError(f"{token!r} is not bytes in hexadecimal") from None
    return bytes(data)
