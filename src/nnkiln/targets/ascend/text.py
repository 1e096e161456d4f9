"""The text form of a tile program, which is also its file format.

.chip 910b
.input "x" GM(0, f32[4,8])
.output "y" GM(512, f32[4,8])
.task "double" aiv0
    UB_COPY_IN UB(0, f32[4,8]) <- GM(0, f32[4,8])
    SYNC_SRC source=MTE2, target=V, event=1
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nnkiln.errors import FormatError
from nnkiln.ir.types import Quantization, Shape
from nnkiln.targets.ascend.chips import CHIPS, Chip
from nnkiln.targets.ascend.opcodes import OPCODES, instruction
from nnkiln.targets.ascend.program import Core, Instruction, Program, Task, Tensor
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, DTYPES, LAYOUTS, Tile
from nnkiln.targets.bytecode.text import blocks, list_data, parse_data
from nnkiln.targets.tokens import Line, bounded, lines_of, quoted, with_comment

_ROLES = ("input", "output", "constant", "window", "workspace")
_MEMORIES = {memory.lower(): memory for chip in CHIPS.values() for memory in chip.capacities}
_MEMORIES["vector_reg"] = "VECTOR_REG"
_OPCODE_NAMES = {name.upper(): name for name in OPCODES}
_WORD = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)


def show_program(program: Program) -> Iterator[str]:
    yield f".chip {program.chip.name}"
    if program.ranks != 1:
        yield f".ranks {program.ranks}"
    # Constants come last, so that the code is at the top of the file.
    for tensor in program.tensors:
        if tensor.role != "constant":
            yield _show_tensor(tensor)
    for task in program.tasks:
        yield ""
        fields = {"rank": task.rank or None, "after": task.after or None}
        yield f".task {quoted(task.name)} {task.core} {_show_fields(fields)}".rstrip()
        for each in task.instructions:
            yield with_comment(f"    {show_instruction(each)}", each.comment)
    for tensor in program.with_role("constant"):
        yield ""
        yield _show_tensor(tensor)
        yield from list_data(tensor.data)


def show_instruction(it: Instruction) -> str:
    defaults = it.opcode.attrs
    attrs = {key: value for key, value in it.attrs.items() if repr(value) != repr(defaults[key])}
    outputs, inputs = (", ".join(map(show_tile, tiles)) for tiles in (it.outputs, it.inputs))
    parts = (it.opcode.name, outputs, inputs and f"<- {inputs}", _show_fields(attrs))
    return " ".join(filter(None, parts))


def show_tile(tile: Tile) -> str:
    fields = _show_fields(
        {
            "layout": None if tile.layout == "nd" else tile.layout,
            "strides": tile.strides,
            "room": None if tile.room == tile.shape else tile.room,
            "buffer": tile.buffer or None,
            "rank": tile.rank,
            "core": tile.core,
        }
    )
    kind = f"{DTYPE_NAMES[tile.dtype]}{_show_value(tile.shape)}"
    return f"{tile.memory}({', '.join(filter(None, (str(tile.address), kind, fields)))})"


def _show_tensor(tensor: Tensor) -> str:
    line = f".{tensor.role} {quoted(tensor.name)} {show_tile(tensor.tile)}"
    if (quantization := tensor.quantization) and not quantization.per_channel:
        line += f" scale={quantization.scales[0]!r}, zero_point={quantization.zero_points[0]}"
    return line


def _show_fields(fields: dict[str, Any]) -> str:
    return ", ".join(f"{key}={_show_value(x)}" for key, x in fields.items() if x is not None)


def _show_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_show_value, value))}]"
    if isinstance(value, str):
        is_plain = _WORD.fullmatch(value) and _literal(value) == value
        return value if is_plain else quoted(value)
    return str(value).lower()


def parse_program(text: str) -> Program:
    chip: Chip | None = None
    ranks, tensors, tasks = 1, [], []
    for head, body in blocks(lines_of(text)):
        with head.reading():
            known = {f".{name}": name for name in ("chip", "ranks", "task", *_ROLES)}
            directive = head.choice(known, "the directive")
            if body and directive not in ("task", "constant"):
                raise FormatError(f"line {body[0].number} belongs in a .task")
            if directive == "chip":
                chip = head.choice(CHIPS, "the chip")
            elif directive == "ranks":
                ranks = head.integer()
            elif directive == "task":
                tasks.append(_parse_task(head))
            else:
                tensors.append(_parse_tensor(directive, head))
        if directive == "task":
            tasks[-1] = replace(tasks[-1], instructions=tuple(map(_parse_instruction, body)))
        elif directive == "constant":
            tensors[-1] = replace(tensors[-1], data=parse_data(body))
    if chip is None:
        raise FormatError("the text must begin with .chip")
    return Program(chip, tuple(tensors), tuple(tasks), ranks)


def _parse_task(line: Line) -> Task:
    name, core = line.string(), line.take("a core")
    if not (found := re.fullmatch(r"(aic|aiv|cpu)([0-9]{1,6})", core.lower())):
        raise FormatError(f"a core is like aic0, aiv3 or cpu0, and not {core!r}")
    return Task(name, Core(found[1], int(found[2])), (), **_parse_fields(line, _TASK_FIELDS))


def _parse_tensor(role: str, line: Line) -> Tensor:
    tensor = Tensor(role, line.string(), _parse_tile(line))
    fields = _parse_fields(line, {"scale": _parse_value, "zero_point": Line.integer})
    if not fields:
        return tensor
    if not isinstance(fields.get("scale"), int | float):
        raise FormatError("a quantised tensor needs a number as its scale")
    quantization = Quantization((float(fields["scale"]),), (fields.get("zero_point", 0),))
    return replace(tensor, quantization=quantization)


def _parse_instruction(line: Line) -> Instruction:
    with line.reading():
        written, outputs = line.take().upper(), _parse_tiles(line)
        name = _OPCODE_NAMES.get(written, written)
        inputs = _parse_tiles(line) if line.skip("<-") else []
        attrs = {}
        while line:
            key = line.take()
            line.expect("=")
            attrs[key] = _parse_value(line)
        return replace(instruction(name, outputs, *inputs, **attrs), comment=line.comment)


def _parse_tiles(line: Line) -> list[Tile]:
    tiles = []
    while line.peek(1) == "(":
        tiles.append(_parse_tile(line))
    return tiles


def _parse_tile(line: Line) -> Tile:
    memory = line.choice(_MEMORIES, "the memory")
    line.expect("(")
    address, dtype = line.integer("an address"), line.choice(DTYPES, "the type")
    tile = Tile(memory, address, dtype, _parse_shape(line), **_parse_fields(line, _TILE_FIELDS))
    line.expect(")")
    return tile


def _parse_shape(line: Line) -> Shape:
    return tuple(map(Line.integer, line.items()))


_TASK_FIELDS: dict[str, Callable[[Line], Any]] = {
    "rank": Line.integer,
    "after": lambda line: tuple(map(Line.string, line.items())),
}
_TILE_FIELDS: dict[str, Callable[[Line], Any]] = {
    "layout": lambda line: line.choice({name: name for name in ("nd", *LAYOUTS)}, "the layout"),
    "strides": _parse_shape,
    "room": _parse_shape,
    "buffer": Line.string,
    "rank": Line.integer,
    "core": Line.integer,
}


def _parse_fields(line: Line, readers: dict[str, Callable[[Line], Any]]) -> dict[str, Any]:
    fields = {}
    while line.peek(1) == "=":
        key = line.choice({key: key for key in readers}, "the field")
        line.expect("=")
        fields[key] = readers[key](line)
    return fields


def _parse_value(line: Line) -> Any:
    if line.peek() == "[":
        return tuple(_literal(item.take()) for item in line.items())
    return line.string() if line.peek().startswith('"') else _literal(line.take())


def _literal(token: str) -> Any:
    if token.lower() in ("true", "false"):
        return token.lower() == "true"
    with contextlib.suppress(ValueError):
        return bounded(int(token))
    with contextlib.suppress(ValueError):
        return float(token)
    return token
