"""A folder with a file for each sample."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnkiln.datasets.records import Notes, Record
from nnkiln.errors import InputError
from nnkiln.input_files import MEDIA_READERS, READERS, Reader
from nnkiln.input_files.spreadsheets import read_csv
from nnkiln.wording import counted

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_ABOUT_THE_SAMPLES = re.compile(
    r"readme.*|licen[cs]e.*|(.*[-_ ])?(labels|classes|truth|annotations|metadata)|label|y"
)
_MOST_NAMED = 3


@dataclass(frozen=True, slots=True)
class Folder:
    root: Path
    names: Sequence[str]

    @property
    def count(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Record]:
        return (record_in(self.root, name) for name in self.names)


def record_in(root: Path, name: str) -> Record:
    return Record(name, root / name, (root / name,))


def open_folder(root: Path, notes: Notes) -> Folder:
    """The files of the commonest kind are the samples."""
    paths = (path.relative_to(root) for path in _files(root, frozenset()))
    readers = {path.as_posix(): _reader(path) for path in paths}
    kinds = Counter(filter(None, readers.values()))
    # A text or an array beside each picture is an annotation.
    chosen = max(kinds, key=lambda k: (kinds[k], k in MEDIA_READERS, k != read_csv), default=None)
    others = [name for name, reader in readers.items() if not reader or reader != chosen]
    if chosen is None:
        found = f", only {_listed(others)}" if others else ""
        raise InputError(f"{root} holds no samples{found}; they end in {' '.join(READERS)}")
    if others:
        notes(f"{root}: {counted(len(others), 'file')} not taken for samples: {_listed(others)}")
    return Folder(root, [name for name, reader in readers.items() if reader == chosen])


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """`2.png` comes before `10.png`, whatever the system and the locale."""
    pieces = re.split(r"(\d+)", path.stem.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, except those that lead back up."""
    if folder.resolve() in ancestors:
        return
    paths = [path for path in folder.iterdir() if not is_litter(path.name)]
    for path in sorted(paths, key=_natural_order):
        if path.is_dir():
            yield from _files(path, ancestors | {folder.resolve()})
        else:
            yield path


def _reader(path: Path) -> Reader | None:
    reader = READERS.get(path.suffix.lower())
    is_about = reader not in MEDIA_READERS and _ABOUT_THE_SAMPLES.fullmatch(path.stem.lower())
    return None if is_about else reader


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
