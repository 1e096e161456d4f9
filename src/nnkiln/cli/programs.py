"""What the commands for the machines' programs share."""

from __future__ import annotations

from nnkiln import files
from nnkiln.errors import FormatError
from nnkiln.targets.machine import Finding, Machine
from nnkiln.targets.machines import TARGET_OF, machine_for

KINDS = " or ".join(f".{format}" for format in TARGET_OF)


def machine_of(data: bytes, dialect: str | None) -> Machine:
    format = files.identify(data)
    if format not in TARGET_OF:
        raise FormatError(
            f"the file is a {format} model and not a program; `nnkiln convert` writes it as "
            f"{KINDS}, and `nnkiln inspect --ir` prints its graph"
        )
    files.check_dialect(dialect, format)
    return machine_for(TARGET_OF[format])


def finding_text(finding: Finding) -> str:
    return f"{finding.place}: {'warning' if finding.is_warning else 'error'}: {finding.message}"
