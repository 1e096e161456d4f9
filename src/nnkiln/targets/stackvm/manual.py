"""The manual page, from the table."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from nnkiln.targets.stackvm.dialects import DIALECTS, NEWEST
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.rows import ALIKE, INTEGER, Slot, StackOpcode
from nnkiln.targets.stackvm.tensor_instructions import (
    FUNCTIONS,
    PADDING_REGISTER,
    SHAPE_REGISTER,
    enumerations,
)

_INTRODUCTION = """\
# StackVM instructions

`make docs` writes this page from the table in `targets/stackvm/`.
[Bytecode machines](../bytecode.md) describes the commands.

The StackVM runs the `.kmodel` files of nncase 1.x, which are version 5 of that format. Versions 4,
6 and 7 are other formats, and are refused. A file with a `k210` module can be inspected and
disassembled, with that module's code as bytes, but not run.

## The machine

- An entry of the stack is a 64-bit integer, which wraps, or a real, which is an f32. nncase would
  take the bits of one for the other; here that is an error.
- An address is an integer. It points into a module's constants (`rdata`, which cannot be written),
  its scratch memory (`data`), or one input or output. No access may leave its region. Scratch
  memory and outputs start as zeros in each call.
- A module has 256 shape registers (`s0`...) and 256 padding registers (`p0`...), which its functions
  share. The first value pushed is element 0. Strides count elements.
- A branch counts from its own end, and must land on an instruction of its function.
- Errors name a function as `MODULE.FUNCTION`, and give the offset in its code.

Before code runs, the verifier follows every path. The stack must have the same depth and tags on all
paths to an instruction, and a register must be set on all of them before it is used. Where addresses
and shapes are the same on all paths, each access is checked too. The interpreter checks the rest.

The meaning of a tensor instruction is a graph of core ops, which the interpreter evaluates with
NumPy. The exception is a `tensor.conv2d` of at least 16,384 products whose weights are in `rdata`: its
graph is compiled to machine code when it first runs.

In the debugger, `stack`, `arguments` and the registers have their own names, and so have `rdata`,
`data`, `input0` and `output0`. `read0` and `wrote0` are the tensors of the last tensor instruction.

## Text

```text
.kmodel dialect=1.9
.input f32 [4]
.output f32 [4]
    ldc_i4 4
    stshape 0, 1
    ldc_i4 1
    stshape 1, 1
    lea_buffer input, 0, 0
    lea_buffer output, 0, 0
    tensor.unary datatype=f32, rshape_src=s0, rstride_src=s1, rstride_dest=s1, unary_op=square
```

| Directive | Meaning | Optional settings, as `name=value` |
|---|---|---|
| `.kmodel` | The header | `dialect`, `alignment`, `flags`, `entry_module`, `entry_function` |
| `.module TYPE` | Begins a module. The first may be left out | `version` |
| `.pool LOCATION SIZE` | A pool of memory; `data` is the one that matters | |
| `.shared_pool MODULE SIZE` | A pool shared with another module | |
| `.function` | Begins a function. A module's first may be left out | `input_pool_size`, `output_pool_size`, `entrypoint`, `text_size` |
| `.input TYPE [SHAPE]`, `.output TYPE [SHAPE]` | A tensor of the function. Code follows the last | `start`, `size`, `location`, `shared_module` |
| `.section NAME` | Bytes in hexadecimal follow. An empty `.text` stands for the code | `flags`, `padding`, `start`, `size` |
| `.values TYPE NUMBERS` | More data for the section | |

nnkiln's own files have a section `.nnkiln`, which nncase ignores. It holds the names, true types and
quantisation of the inputs and outputs, the dialect, and the source layers, which a listing shows as
comments. The last two are dropped once the code has been changed.

## Dialects

Most releases renumbered the tensor functions, and none recorded that in the file. nnkiln tries each
dialect that the container allows, and takes the newest of those in which the verifier finds least
fault. `nnkiln check` warns if another fits as well with a different meaning, and `--dialect` decides.

`seed` (May 2021) and `jul2021` come from before the first release, and have an earlier container in
which a module is one function. nncase 1.5 has the dialect 1.4, and 1.7.0 has 1.6. 1.0.0-rc1 mixes the
function numbers of `1.0beta` with the unary codes of `1.0`, and cannot be told from the former.
"""  # noqa: E501

_SCALARS = """\
## Scalar instructions

An instruction is its opcode's byte and then its operands, little-endian and unaligned. The stack is
shown with its top last. An entry is an integer unless it is marked `:real`, `:any`, or `:T` for either
tag if all so marked agree. What is in braces repeats.

nncase refuses the instructions marked †, or computes something else. Their meanings are nnkiln's own:
`nnkiln check` warns of them, and the compiler never uses them.
"""  # noqa: E501

_TENSORS = """\
## Tensor instructions

Each is the byte 0x5E, a u16 function number, and its operands. It pops addresses and numbers, and
pushes nothing. An operand without a kind is a shape register. The layout is that of the newest
dialect that has the function, and the last column says how older ones differ. Before 1.1 no
`interior` is pushed.
"""


def manual() -> str:
    parts = (
        _INTRODUCTION,
        _SCALARS,
        _table(("Opcode", "Instruction", "Stack", "Meaning"), _scalar_rows()),
        _TENSORS,
        _table(("Function", "Operands", "Pops", "Meaning", "Older layouts"), _tensor_rows()),
        "### Function numbers\n",
        _table(("Function", *DIALECTS), _number_rows()),
        "### Enumerations\n\nEach is one byte, and counts from 0 over the words of its dialect.\n",
        _table(("Kind", "Words"), _enumeration_rows()),
    )
    return "\n".join(parts)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(row)} |\n" for row in rows)
    return f"| {' | '.join(head)} |\n{'|---' * len(head)}|\n{''.join(lines)}"


def _stack(slots: Sequence[Slot]) -> str:
    marks = {INTEGER: "", ALIKE: ":T"}
    groups = []
    for repeats, group in itertools.groupby(slots, lambda slot: slot.repeats):
        words = " ".join(slot.name + marks.get(slot.tag, f":{slot.tag}") for slot in group)
        groups.append(f"{{{words}}}" if repeats else words)
    return " ".join(groups)


def _fields(opcode: StackOpcode) -> list[str]:
    brief = {SHAPE_REGISTER: "", PADDING_REGISTER: ":paddings"}
    return [
        name + brief.get(kind, "" if kind.name == name else f":{kind.name}")
        for name, kind in opcode.fields.items()
    ]


def _scalar_rows() -> Iterator[Sequence[str]]:
    for opcode in instruction_set(NEWEST).opcodes.values():
        if opcode.family != "tensor":
            form = f"{opcode.name} {', '.join(_fields(opcode))}".rstrip()
            stack = f"{_stack(opcode.pops)} → {_stack(opcode.pushes)}".strip()
            mark = " †" if opcode.is_extension else ""
            yield f"0x{opcode.code.hex().upper()}", f"`{form}`{mark}", f"`{stack}`", opcode.meaning


def _by_dialect() -> Iterator[tuple[str, dict[str, StackOpcode]]]:
    for function in FUNCTIONS:
        name = "tensor." + function.name.partition("@")[0]
        tables = {dialect: instruction_set(dialect).opcodes for dialect in DIALECTS}
        yield name, {dialect: table[name] for dialect, table in tables.items() if name in table}


def _tensor_rows() -> Iterator[Sequence[str]]:
    for name, forms in _by_dialect():
        newest = [*forms.values()][-1]
        changes = []
        for (_, old), (dialect, new) in itertools.pairwise(forms.items()):
            lacks = [field for field in _fields(new) if field not in _fields(old)]
            has = [field for field in _fields(old) if field not in _fields(new)]
            if lacks:
                instead = f", but `{' '.join(has)}`" if has else ""
                changes.append(f"Before {dialect} no `{' '.join(lacks)}`{instead}")
        operands = f"`{' '.join(_fields(newest))}`"
        yield f"`{name}`", operands, f"`{_stack(newest.pops)}`", newest.meaning, "; ".join(changes)


def _number_rows() -> Iterator[Sequence[str]]:
    for name, forms in _by_dialect():
        numbers = {each: int.from_bytes(form.code[1:], "little") for each, form in forms.items()}
        yield f"`{name}`", *(str(numbers.get(dialect, "")) for dialect in DIALECTS)


def _enumeration_rows() -> Iterator[Sequence[str]]:
    history = {dialect: enumerations(dialect) for dialect in DIALECTS}
    for kind, words in history[NEWEST].items():
        firsts = {word: next(d for d in DIALECTS if word in history[d][kind]) for word in words}
        shown = (
            w if first == DIALECTS[0] else f"{w} (from {first})" for w, first in firsts.items()
        )
        yield f"`{kind}`", ", ".join(shown)
