"""Tables of numbers in text files.

`0,5` may be one number or two, and a first row `0,1,2` may be data or column numbers. So the
possible readings are tried in turn, the plainest first, and the input's shape decides.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.formats.plain_files import read_lines
from nnkiln.input_files.fitting import Source, fit, fitting_shape
from nnkiln.ir.types import Array
from nnkiln.wording import counted

_Reading = tuple[Array, list[str]]  # the numbers, and what was assumed to get them

_SEPARATORS = ",;\t| "
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
# Up to 18 digits always fit int64, which keeps them exact.
_WHOLE_NUMBER = re.compile(r"[-+]?\d{1,18}")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z]+(/0)?[!?])|\"?sep=)")


@dataclass(frozen=True, slots=True)
class _Row:
    line: int
    cells: list[str]
    separator: str

    @property
    def number_count(self) -> int:
        return sum(bool(_NUMBER.fullmatch(cell)) for cell in self.cells)


def read_csv(source: Source) -> Array:
    lines = read_lines(source.path)
    splits = [_rows(lines, separator) for separator in _SEPARATORS]
    # The split that finds the most numbers says where they begin, and explains any failure.
    splits.sort(key=lambda rows: -sum(row.number_count for row in rows))
    first_line = next((row.line for row in splits[0] if not _is_heading(row)), len(lines) + 1)
    readings: list[_Reading] = []
    problems = []
    for rows in splits:
        try:
            readings += _readings(rows, first_line)
        except ValueError as problem:
            problems.append(problem)
    if not readings:
        raise FormatError(f"{source.path}: {problems[0]}")
    fitting = (r for r in readings if fitting_shape(r[0].shape, source.tensor) is not None)
    data, choices = next(fitting, readings[0])
    for choice in choices:
        source.note(choice)
    return fit(data, source)


def _rows(lines: Sequence[str], separator: str) -> list[_Row]:
    """The rows that hold anything, without the empty cells at their ends."""
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # too long for one cell: the separator is another
            cells = [line]
        cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not _COMMENT.match(line):
            rows.append(_Row(number, cells, separator))
    return rows


def _readings(rows: list[_Row], first_line: int) -> Iterator[_Reading]:
    """Each way to see the rows from `first_line` on as an array. ValueError if there is none."""
    body = [row for row in rows if row.line >= first_line]
    if not body:
        raise ValueError("no row of numbers was found")
    choices = []
    if headings := len(rows) - len(body):
        choices.append(f"skipped {counted(headings, 'line')} of headings")
    # pandas and R write row numbers under an empty heading.
    if headings and not rows[headings - 1].cells[0]:
        choices.append("skipped the first column, which has no heading")
        body = [replace(row, cells=row.cells[1:]) for row in body]
    if any("," in cell for row in body for cell in row.cells):
        choices.append("commas read as decimal points")
    yield _array(body), choices
    if len(body) > 1 and _numbers_the_columns(body[0].cells):
        yield _array(body[1:]), [*choices, "skipped the row of column numbers"]


def _is_heading(row: _Row) -> bool:
    return not row.number_count or (not row.cells[0] and _numbers_the_columns(row.cells[1:]))


def _numbers_the_columns(cells: Sequence[str]) -> bool:
    return any(list(cells) == [str(first + i) for i in range(len(cells))] for first in (0, 1))


def _array(rows: Sequence[_Row]) -> Array:
    has_points = any("." in cell for row in rows for cell in row.cells)
    for row in rows:
        for column, cell in enumerate(row.cells, 1):
            place = f"line {row.line}, column {column}"
            if not _NUMBER.fullmatch(cell):
                raise ValueError(f"{place}: '{cell[:40]}' is not a number")
            if has_points and "," in cell:
                raise ValueError(f"{place}: '{cell}' has a comma, but other numbers have points")
        if len(row.cells) != len(rows[0].cells):
            raise ValueError(
                f"line {row.line} has {counted(len(row.cells), 'value')}, "
                f"but line {rows[0].line} has {len(rows[0].cells)}"
            )
    _refuse_thousands(rows)
    return np.array([list(map(_number, row.cells)) for row in rows])


def _refuse_thousands(rows: Sequence[_Row]) -> None:
    """Whole numbers beside nothing but the likes of 3,000 are how spreadsheets group digits."""
    cells = [(row, cell) for row in rows for cell in row.cells]
    others = [(row, cell) for row, cell in cells if not _WHOLE_NUMBER.fullmatch(cell)]
    if 0 < len(others) < len(cells) and all(_THOUSANDS.fullmatch(cell) for _, cell in others):
        row, cell = others[0]
        # Where points group digits, semicolons part the cells.
        if "," in cell or row.separator == ";":
            whole = cell.replace(",", "").replace(".", "")
            raise ValueError(
                f"line {row.line}: '{cell}' could be {whole} or a fraction; "
                f"write {whole} or {cell}0"
            )


def _number(cell: str) -> float:
    return int(cell) if _WHOLE_NUMBER.fullmatch(cell) else float(cell.replace(",", "."))
