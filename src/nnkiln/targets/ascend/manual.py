"""The manual's page of opcodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from nnkiln.core.ops import REQUIRED
from nnkiln.targets.ascend.opcodes import OPCODES
from nnkiln.targets.ascend.opcodes.table import Opcode

_INTRODUCTION = """\
# Ascend tile opcodes

`make docs` writes this page from the table in `targets/ascend/opcodes/`.
[Ascend tile programs](../ascend.md) describes the text form and the commands.

There are {total}: {executable} executable, {lowered} lowered to those, {marker} markers, and
{refused} that are refused.

Operands are listed by their memories, as outputs ← inputs. One with `?` may be left out, and `...`
repeats. An instruction on `S>V` waits on the first pipe, and the second signals that it is done.

| Mark | Count | The meaning |
|---|---|---|
| inferred | {inferred} | Comes from the name and the signature alone |
| confirmed | {confirmed} | Gave the values of PyPTO's own interpreter in `make conformance-pypto` |
| disputed | {disputed} | Differs from that interpreter's, for the reason given |
"""


def manual() -> str:
    from nnkiln.targets.ascend.opcodes.confirmed import CONFIRMED, DISPUTED

    rows = sorted(OPCODES.values(), key=lambda row: (row.family, row.name))
    counts = Counter(row.kind for row in rows)
    introduction = _INTRODUCTION.format(
        total=len(rows),
        **{kind: counts[kind] for kind in ("executable", "lowered", "marker", "refused")},
        inferred=sum(row.is_inferred for row in rows),
        confirmed=len(CONFIRMED),
        disputed=len(DISPUTED),
    )
    lines = introduction.splitlines()
    for family in dict.fromkeys(row.family for row in rows):
        lines += ["", f"## {family}", ""]
        lines += [
            "| Opcode | Core | Pipes | Operands | Attributes | Meaning | Marks |",
            "|---" * 7 + "|",
        ]
        for row in (row for row in rows if row.family == family):
            marks = {
                row.kind: row.kind != "executable",
                "inferred": row.is_inferred,
                "confirmed": row.name in CONFIRMED,
                f"disputed: {DISPUTED.get(row.name)}": row.name in DISPUTED,
            }
            cells = (*_cells(row), ", ".join(mark for mark, applies in marks.items() if applies))
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def _cells(row: Opcode) -> Iterator[str]:
    yield f"`{row.name}`"
    yield row.core
    yield row.pipes if isinstance(row.pipes, str) else "varies"
    yield f"{row.outputs} ← {row.inputs}".strip() if row.outputs or row.inputs else ""
    yield ", ".join(
        f"`{name}`" if default is REQUIRED else f"`{name}={str(default).lower()}`"
        for name, default in row.attrs.items()
    )
    yield row.meaning
