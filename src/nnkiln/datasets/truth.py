"""The true class of each sample."""

from __future__ import annotations

import csv
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from nnkiln.datasets.folders import Folder, is_litter
from nnkiln.datasets.samples import Samples
from nnkiln.datasets.stacks import stored_arrays
from nnkiln.errors import FormatError, InputError, within
from nnkiln.formats.plain_files import read_lines
from nnkiln.ir.types import Array
from nnkiln.wording import counted, shape_text

# As a spreadsheet or np.savetxt writes one: 3, 3.0, 3,0 or 3.000e+00.
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_EXTENSION = re.compile(r"\.[a-z]\w*$", re.IGNORECASE)
_FILE_HEADING = re.compile(r"file|path|image|sample|^id$", re.IGNORECASE)
_CLASS_HEADING = re.compile(r"label|class|target|truth|category", re.IGNORECASE)
_MOST_CLASSES = 2**31
_MOST_NAMED = 5


def read_truth(
    source: str | os.PathLike[str] | Iterable[int] | None,
    samples: Samples,
    names: Mapping[int, str] | None = None,
) -> Sequence[int]:
    """From a file, from numbers, or from the samples' sub-folders if `source` is a folder or None.

    Classes that are given by name are looked up in `names`. Without it they are numbered in sorted
    order, as Keras and torchvision do.
    """
    sample_names = [record.name for record in samples.records]
    if source is not None and not isinstance(source, str | os.PathLike):
        with within("the truth"):
            return _from_array(np.array(list(source)), len(sample_names))
    path = None if source is None else Path(os.fsdecode(source))
    if path is None or path.is_dir():
        classes, known = _from_folders(path, samples)
        return _numbered(classes, known, names, samples)
    if path.suffix.lower() in (".npy", ".npz"):
        array = _truth_array(path, len(sample_names))
        with within(str(path)):
            return _from_array(array, len(sample_names))
    lines = read_lines(path)
    with within(str(path)):
        classes, known = _from_rows(_rows(lines), sample_names)
        return _numbered(classes, known, names, samples)


def _truth_array(path: Path, count: int) -> Array:
    arrays = list(stored_arrays(path).values())
    if len(arrays) != 1:  # such as the archive that holds the samples too
        arrays = [x for x in arrays if x.shape in ((count,), (count, 1)) and x.dtype.kind in "iu"]
    if len(arrays) != 1:
        raise InputError(f"{path} must hold exactly one array of {count:,} whole numbers")
    if arrays[0].dtype.hasobject:
        raise FormatError(f"{path}: holds Python objects, which are never unpickled")
    return np.array(list(arrays[0]))


def _from_array(array: Array, count: int) -> list[int]:
    """Numbers of classes, or one-hot rows."""
    if array.dtype.kind not in "biuf":
        raise InputError("the classes must be numbers")
    if array.size == count:
        return [_class_number(float(number)) for number in array.reshape(-1)]
    is_one_hot = array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()
    if is_one_hot and len(array) == count:
        return [int(number) for number in array.argmax(1)]
    raise InputError(
        f"the shape {shape_text(array.shape)} is not a class or a one-hot row "
        f"for each of {counted(count, 'sample')}"
    )


def _from_folders(path: Path | None, samples: Samples) -> tuple[list[str], list[str]]:
    """Each sample's class, and all the classes, of which some may have no sample."""
    folder = samples.records
    if not isinstance(folder, Folder) or (path and not path.samefile(folder.root)):
        raise InputError("sub-folders give the classes only of the samples that are in them")
    if loose := [name for name in folder.names if "/" not in name]:
        raise InputError(f"{folder.root / loose[0]} is in no sub-folder, and so has no class")
    # Unpacking an archive often leaves one more folder around the classes.
    parents = [PurePosixPath(name).parent.parts for name in folder.names]
    levels = [set(level) for level in zip(*parents, strict=False)]
    shared = next((depth for depth, level in enumerate(levels) if len(level) > 1), len(levels) - 1)
    entries = folder.root.joinpath(*parents[0][:shared]).iterdir()
    known = [entry.name for entry in entries if entry.is_dir() and not is_litter(entry.name)]
    return [parts[shared] for parts in parents], known


def _rows(lines: Sequence[str]) -> list[list[str]]:
    """The cells, parted by the first separator that most lines have."""
    lines = [x.strip() for x in lines if x.strip(" \t,;") and not re.match(r'#|"?sep=', x)]
    if len(lines) == 1 and all(map(_NUMBER.fullmatch, cells := re.split(r"[,;\s]+", lines[0]))):
        return [[cell] for cell in cells]
    for separator in "\t;,":
        if 2 * sum(separator in line for line in lines) > len(lines):
            return _table(lines, separator)
    # ImageNet's lists have "file.jpg 3".
    if all(re.fullmatch(r".+\.\w+\s+\S+", line) for line in lines):
        return [line.rsplit(None, 1) for line in lines]
    return [[line.strip('"')] for line in lines]


def _table(lines: Sequence[str], separator: str) -> list[list[str]]:
    """Short rows are filled with empty cells, and empty columns are left out."""
    try:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise FormatError(f"not a table ({error})") from None
    columns = filter(any, itertools.zip_longest(*rows, fillvalue=""))
    return [[cell.strip() for cell in row] for row in zip(*columns, strict=True)]


def _from_rows(rows: list[list[str]], sample_names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Each sample's class, and all the classes that the rows mention."""
    if not rows:
        raise InputError("holds no classes")
    # Files called 0.png and 1.png could be what any column of numbers means.
    columns = sorted(
        range(len(rows[0])),
        key=lambda c: (not _EXTENSION.search(rows[-1][c]), not _FILE_HEADING.search(rows[0][c])),
    )
    for column in columns:
        if len(columns) > 1 and (table := _by_file(rows, column, sample_names)):
            return table
    count = len(sample_names)
    has_heading = len(rows) == count + 1 and _is_heading(rows[0][-1], [r[-1] for r in rows[1:]])
    rows = rows[has_heading:]
    # pandas and R write a column of row numbers first.
    numbering = [[str(first + index) for index in range(len(rows))] for first in (0, 1)]
    if len(rows[0]) > 2 or (len(rows[0]) == 2 and [row[0] for row in rows] not in numbering):
        raise InputError(f"no column names the samples' files, such as {sample_names[0]}")
    if len(rows) != count:
        raise InputError(f"has {counted(len(rows), 'row')} for {counted(count, 'sample')}")
    classes = [row[-1] for row in rows]
    return classes, classes


def _by_file(
    rows: list[list[str]], column: int, sample_names: Sequence[str]
) -> tuple[list[str], list[str]] | None:
    """None unless this column names samples. The class is under its heading, or else last."""
    others = [each for each in range(len(rows[0])) if each != column]
    class_column = max(others, key=lambda c: (bool(_CLASS_HEADING.search(rows[0][c])), c))
    whole: dict[str, set[str]] = {}
    endings: dict[str, set[str]] = {}
    for row in rows:
        spellings = _endings(row[column])
        whole.setdefault(spellings[0], set()).add(row[class_column])
        for ending in spellings:
            endings.setdefault(ending, set()).add(row[class_column])

    def classes_of(name: str) -> set[str]:
        """A row may have more or fewer folders than the sample's name, or no extension."""
        own = _endings(name)
        stems = [ending.removesuffix(PurePosixPath(ending).suffix) for ending in own]
        found = (whole.get(own[0]), endings.get(own[0]), *map(whole.get, own + stems))
        return next(filter(None, found), set())

    found = list(map(classes_of, sample_names))
    if not any(found):
        return None
    for name, classes in zip(sample_names, found, strict=True):
        if len(classes) != 1:
            problem = f"the classes {', '.join(sorted(classes))}" if classes else "no class"
            raise InputError(f"gives {problem} for {name}")
    mentioned = [row[class_column] for row in rows]
    own = [next(iter(classes)) for classes in found]
    has_heading = "." not in rows[0][column] and _is_heading(mentioned[0], mentioned[1:] + own)
    return own, mentioned[has_heading:]


def _endings(file: str) -> list[str]:
    """`a/b.png` and `b.png`, without regard to letter case or the kind of slash."""
    parts = PurePosixPath(_folded(file).replace("\\", "/")).parts
    return ["/".join(parts[first:]) for first in range(len(parts))] or [""]


def _folded(name: str) -> str:
    """macOS spells the accents of file names apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_heading(first: str, rest: Sequence[str]) -> bool:
    return not _NUMBER.fullmatch(first) and first not in rest


def _numbered(
    classes: Sequence[str], known: Sequence[str], names: Mapping[int, str] | None, samples: Samples
) -> list[int]:
    numbers = {_folded(name): number for number, name in (names or {}).items()}
    if all(_folded(name) in numbers for name in classes):
        return [numbers[_folded(name)] for name in classes]
    is_number = [bool(_NUMBER.fullmatch(name)) for name in classes]
    if all(is_number):
        return [_class_number(float(name.replace(",", "."))) for name in classes]
    if "" in classes:
        raise InputError(f"the class of sample {classes.index('')} is empty")
    if names:
        unknown = next(name for name in classes if _folded(name) not in numbers)
        raise InputError(f"the class '{unknown}' is not among the labels")
    if sum(is_number) > len(classes) / 2:
        raise InputError(f"'{classes[is_number.index(False)]}' is not a number, like the others")
    order = {name: number for number, name in enumerate(sorted(set(known)))}
    shown = [f"{number} {name}" for name, number in order.items()]
    more = ", ..." if len(shown) > _MOST_NAMED else ""
    samples.data.note(f"classes numbered in sorted order: {', '.join(shown[:_MOST_NAMED])}{more}")
    return [order[name] for name in classes]


def _class_number(number: float) -> int:
    if not (0 <= number < _MOST_CLASSES and number.is_integer()):
        raise InputError(f"{number:g} is not the number of a class")
    return int(number)
