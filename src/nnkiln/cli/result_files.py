"""The files that a folder's results go to: one for each sample, and a table of them all."""

from __future__ import annotations

import csv
import hashlib
import io
import os
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnkiln.cli.outputs import Summary
from nnkiln.formats.replacing import replacing
from nnkiln.wording import printable

Row = dict[str, object]

TABLE = "summary.csv"
_LONGEST_BYTES = 200  # file systems take 255, and the hash and the extension need some
_RANKED = {"index": "class", "label": "label", "score": "score"}


def result_names(samples: Sequence[str]) -> dict[str, str]:
    """A plain file name for each. They differ even where letter case and accents' forms do not."""
    escaped = {sample: _escaped(sample) for sample in samples}
    uses = Counter(map(_folded, escaped.values()))
    names = {}
    for sample, name in escaped.items():
        if uses[_folded(name)] > 1 or len(name.encode()) > _LONGEST_BYTES:
            start = name.encode()[:_LONGEST_BYTES].decode(errors="ignore")
            name = f"{start}~{hashlib.sha256(os.fsencode(sample)).hexdigest()[:16]}"
        names[sample] = f"{name}.npz"
    return names


def _escaped(sample: str) -> str:
    """`/` becomes `+`. What could mislead a shell or a file system is spelt as in a URL."""

    def spelt(position: int, char: str) -> str:
        if char.isalnum() or unicodedata.combining(char) or char in ("_.- " if position else "_"):
            return char
        return "+" if char == "/" else "".join(f"%{byte:02X}" for byte in os.fsencode(char))

    return "".join(spelt(position, char) for position, char in enumerate(sample))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def columns_of(summaries: Sequence[Summary]) -> Row:
    """Of each output the best classes, or its one value, or its range."""
    row: Row = {}
    for summary in summaries:
        prefix = f"{summary['name']} " if len(summaries) > 1 else ""
        if "top" in summary:
            cells = {
                f"{heading} {rank}": entry[key]
                for rank, entry in enumerate(summary["top"], 1)
                for key, heading in _RANKED.items()
                if key in entry
            }
        elif len(summary.get("values", ())) == 1:
            cells = {"value": summary["values"][0]}
        else:
            cells = {name: summary[name] for name in ("min", "mean", "max") if name in summary}
        row |= {prefix + heading: cell for heading, cell in cells.items()}
    return row


def save_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, headings))
    writer.writerows([_cell(row.get(heading, "")) for heading in headings] for row in rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def _cell(value: object) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    text = f"{value:.9g}" if isinstance(value, float) else printable(str(value))
    is_formula = isinstance(value, str) and value != "-inf" and text.startswith(tuple("=+-@"))
    return f"'{text}" if is_formula else text
