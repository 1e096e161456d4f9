"""The manual page, from the table."""

from __future__ import annotations

from nnkiln.targets.v0.instructions import GROUPS, INSTRUCTIONS, Original, V0Opcode
from nnkiln.targets.v0.operands import (
    ELEMENTS,
    FLOAT_PREDICATES,
    INTEGER_PREDICATES,
    MOST_RANK,
)

_INTRODUCTION = f"""\
# V0 instructions

`make docs` writes this page from `targets/v0/instructions.py`. [Bytecode machines](../bytecode.md)
describes the commands.

V0 is the tensor bytecode that IREE's interpreter ran in October 2019. nnkiln has all
{len(INSTRUCTIONS.opcodes)} opcodes. Where the last column of a table is filled, the original lacked the opcode or
got it wrong: the meaning is then nnkiln's own, `nnkiln check` warns of it, and the compiler avoids it.

## The machine

- A function has numbered locals, and its arguments arrive in the first. A local is empty, or a
  dense, row-major view of a buffer with up to {MOST_RANK} axes.
- A local has a size of element but no type: the opcode says how the bits are read. Opcodes for
  integers take 1, 2, 4 or 8 bytes and wrap. Those for floats take 4 or 8.
- Nothing broadcasts. An elementwise instruction reads as many elements of each operand as `dst` has,
  and `dst` may be one of them.
- A value is true if any of its bytes is not 0. So -0.0 is true, and an empty local is false.
- Locals that give indices, shapes or axes hold i32 or i64.
- Code ends in a return or a branch.
- The limit on memory counts the live buffers, the results inside one instruction, and 8 bytes for
  each local. Dense constants are not counted, and a single instruction may briefly need a few
  times what is counted for it.

Each export of a module is a signature, and the first is the main one. An import is called with an
array for each input, of the declared type, and returns one array, a tuple of several, or `None`.
A module that holds executables is code for IREE's sequencer, another machine, and is refused.

## Text

```text
.module "example"
.function "double" (f32[?]) -> (f32[?])
    clone %0, %1
    add_f %0, %0, %1
    return [%1]
```

| Directive | Meaning |
|---|---|
| `.module NAME` | The module's name |
| `.function NAME (TYPES) -> (TYPES) locals=N` | A function, whose code follows. `?` is a free axis. By default it has the locals that the code names |
| `.import NAME (TYPES) -> (TYPES)` | A function without code |
| `.exports [NAMES]` | By default, the first `.function` |
| `.imports [NAMES]` | In the order of their ordinals. By default, each `.import` |
| `.attr KEY VALUE` | An attribute of the function before it |
| `.data NAME` | Bytes in hexadecimal, on the lines that follow |

IREE ignores attributes. In `nnkiln.inputs` and `nnkiln.outputs` nnkiln keeps the names, true types
and quantisation, and in `nnkiln.layers` the source layers, which a listing shows as comments. Where
a function has that attribute, the assembler fills it anew from the comments.

## Operands

An instruction is its opcode's byte and then an operand for each letter of its signature,
little-endian and unaligned.

| Letter | Bytes | Text | Meaning |
|---|---|---|---|
| `s` | u16 | `%3` | A local that is read |
| `o` | u16 | `%3` | A local whose buffer is written |
| `r` | u16 | `%3` | A local that is bound to a new value |
| `S`, `R` | u8 count, u16 each | `[%1, %2]` | Lists of `s` and of `r` |
| `T` | u8 count, two u16 each | `[(%1, %2)]` | Pairs of a source and a destination |
| `b` | u32 | `loop`, `@40` | An offset in the function |
| `f`, `F` | u32 | `"name"`, `0` | A function, and an import's ordinal |
| `t` | u8 | `f32` | From 0: {", ".join(ELEMENTS)} |
| `i` | i32 | `-1` | An integer |
| `I` | u8 count, i32 each | `[2, 3]` | A list of integers |
| `p` | u8 | `slt` | From 0: {", ".join(INTEGER_PREDICATES)} |
| `P` | u8 | `olt` | From 0: {", ".join(FLOAT_PREDICATES)} |
| `c` | `t`, `I`, u8, elements | `i8[2] {{1, 2}}`, `i8[2] data NAME`, `i8[2] splat 1` | A constant: dense (0), or a splat (1) of one element |
"""  # noqa: E501
_HEADER = "| Opcode | Instruction | Signature | Meaning | In the original |\n|---|---|---|---|---|"


def manual() -> str:
    sections = [
        "\n".join((f"## {title}\n", _HEADER, *map(_table_row, rows), ""))
        for title, rows in GROUPS.items()
    ]
    return "\n".join((_INTRODUCTION, *sections))


def _table_row(row: V0Opcode) -> str:
    form = f"{row.name} {', '.join(row.fields)}".rstrip()
    signature = f"`{row.signature}`" if row.signature else ""
    original = "" if row.original is Original.CORRECT else row.original.value
    return f"| 0x{row.code.hex().upper()} | `{form}` | {signature} | {row.meaning} | {original} |"
