"""The names of a classifier's classes, from files as people save them."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnkiln.cli.terminal import counted, note
from nnkiln.errors import FormatError, InputError
from nnkiln.formats.plain_files import read_lines

# `3 cat`, `3,cat`, `"3";"cat"`, and `3: 'cat',` from a printed Python dictionary.
_NUMBERED = re.compile(r"""\{?\s*["']?(\d{1,9})["']?(?:\s*[:,;|=]\s*|[.)]?\s+)(\S.*?)\}?""")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_BACKGROUND = re.compile(r"[\W_]*(background|bg|dummy|\?+)[\W_]*", re.IGNORECASE)
_PADDING = " \t,;"
_WHOLE = re.compile(r"(\d{1,9})([.,]0+)?")
_NAME_HEADING = re.compile(r"name|label", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Labels:
    """A file's names by their numbers, which may have gaps, or else by their lines from 0."""

    path: Path
    names: dict[int, str]
    numbered: bool
    _matched: dict[int, dict[int, str] | None] = field(default_factory=dict, repr=False)

    def for_classes(self, count: int) -> dict[int, str] | None:
        """The name of each class of an output with `count` scores, if the file can be for it."""
        if count not in self._matched:  # so that a note is given once
            self._matched[count] = self._match(count)
        return self._matched[count]

    def _match(self, count: int) -> dict[int, str] | None:
        names = list(self.names.values())
        first, last = min(self.names), max(self.names)
        has_gaps = last - first + 1 != len(names)
        if has_gaps and last < count and (self.numbered or last - first + 1 == count):
            return self.names
        if len(names) == count:
            return dict(enumerate(names))
        sizes = f"{self.path}: {counted(len(names), 'label')} for {count:,} scores"
        if len(names) == count - 1 and not _BACKGROUND.fullmatch(names[0]):
            note(f"{sizes}; class 0 is taken to be the background")
            return dict(enumerate(["background", *names]))
        if len(names) == count + 1:
            note(f"{sizes}; the first, '{names[0]}', is taken to be the background or a heading")
            return dict(enumerate(names[1:]))
        return None

    def misfit(self, counts: Sequence[int]) -> InputError:
        scores = " or ".join(f"{count:,}" for count in counts) or "no vector of"
        found = counted(len(self.names), "label")
        return InputError(f"{self.path} has {found}, but the model gives {scores} scores")


def read_labels(path: Path) -> Labels:
    lines = [line.replace("\N{NO-BREAK SPACE}", " ") for line in read_lines(path)]
    if path.suffix.lower() == ".json":
        names, numbered = _from_json("\n".join(lines), path), True
    else:
        tables = (_tabled(lines, separator) for separator in ",;\t")
        by_number = next(filter(None, tables), None)
        lines = [line.strip(_PADDING) for line in lines]
        by_number = by_number or _numbered(lines)
        names, numbered = by_number or _listed(lines), bool(by_number)
    if not names:
        raise FormatError(f"{path}: holds no labels")
    return Labels(path, names, numbered)


def _tabled(lines: Sequence[str], separator: str) -> dict[int, str]:
    """Empty unless a column numbers the rows. Of several others, a heading chooses the names."""
    try:
        text = (f"{line}\n" for line in lines if line.strip(_PADDING))
        rows = list(csv.reader(text, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return {}
    if len(set(map(len, rows))) != 1 or len(rows) < 3:
        return {}
    columns = [[" ".join(cell.split()) for cell in column] for column in zip(*rows, strict=True)]
    for numbering in columns:
        numbers = [int(match[1]) for match in map(_WHOLE.fullmatch, numbering) if match]
        has_heading = not _WHOLE.fullmatch(numbering[0])
        if len(set(numbers)) != len(rows) - has_heading or min(numbers) > 1:
            continue
        others = [column for column in columns if column is not numbering and any(column[1:])]
        headed = [column for column in others if has_heading and _NAME_HEADING.search(column[0])]
        if headed or len(others) == 1:
            names = map(_unquoted, (headed or others)[-1][has_heading:])
            return dict(sorted(zip(numbers, names, strict=True)))
    return {}


def _numbered(lines: Sequence[str]) -> dict[int, str]:
    """Empty unless, after any headings, each line has a number of its own and then a name."""
    matches = [_NUMBERED.fullmatch(line) for line in lines if line.strip("{}")]
    body = list(itertools.dropwhile(lambda match: match is None, matches))
    names = {int(match[1]): _unquoted(match[2]) for match in body if match}
    # Names such as "20 km/h" and "30 km/h" are not numbering, which starts at 0 or 1.
    if len(names) == len(body) > max(1, len(matches) - len(body)) and min(names) <= 1:
        return dict(sorted(names.items()))
    return {}


def _listed(lines: Sequence[str]) -> dict[int, str]:
    """A name on each line, or all on one. Blank lines between names keep their places."""
    lines = "\n".join(lines).strip("\n").split("\n")
    if len(lines) == 1:
        lines = re.split(r"[,;\t]", lines[0])
    return {index: _unquoted(line) for index, line in enumerate(lines) if line.strip()}


def _unquoted(text: str) -> str:
    text = text.strip(_PADDING)
    quoted = _QUOTED.fullmatch(text)
    return quoted[2].replace('""', '"').strip() if quoted else text


def _from_json(text: str, path: Path) -> dict[int, str]:
    """A list of names, or an object from numbers to names or from names to numbers."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: not JSON ({error})") from None
    match content:
        case list():
            pairs = list(enumerate(content))
        case dict() if all(isinstance(number, int) for number in content.values()):
            pairs = [(number, name) for name, number in content.items()]
        case dict() if all(map(str.isdecimal, content)):
            pairs = [(int(number), name) for number, name in content.items()]
        case _:
            raise FormatError(f"{path}: neither a list of names nor names by class number")
    # Keras pairs each name with an identifier: ["n02123045", "tabby"].
    names = {n: " ".join(map(str, v)) if isinstance(v, list) else str(v) for n, v in pairs}
    return dict(sorted(names.items()))
