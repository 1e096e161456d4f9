"""Results on standard output and notes on standard error. Text from files stays mere text."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Iterable, Sequence

from nnkiln.wording import counted as counted
from nnkiln.wording import printable as printable

# A pipe or a file has no edge to fold rows at.
_UNLIMITED_WIDTH = 100_000


def say(line: str = "") -> None:
    print(printable(line))


def note(line: str) -> None:
    print(printable(f"note: {line}"), file=sys.stderr)


def complain(message: str) -> None:
    print(*map(printable, f"nnkiln: {message}".split("\n")), sep="\n", file=sys.stderr)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], figures: Collection[str] = ()
) -> None:
    """The columns named in `figures` are aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(
            heading, justify="right" if heading in figures else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())


def duration_text(seconds: float) -> str:
    units = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))
    unit, size = next((pair for pair in units if seconds >= pair[1]), units[-1])
    amount = seconds / size
    decimals = (amount < 10) + (amount < 100)
    return f"{amount:.{decimals}f} {unit}"
