"""Turns an image, a sound, an array or a table in a file into a model's input."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from nnkiln.errors import FormatError, OptionError
from nnkiln.input_files.arrays import read_numpy, read_raw
from nnkiln.input_files.audio import read_audio
from nnkiln.input_files.fitting import Preparation, Source
from nnkiln.input_files.images import read_image
from nnkiln.input_files.spreadsheets import read_csv
from nnkiln.ir.types import Array

Reader = Callable[[Source], Array]

READERS: dict[str, Reader] = {
    **dict.fromkeys((".npy", ".npz"), read_numpy),
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_csv),
    **dict.fromkeys((".bin", ".raw"), read_raw),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp"), read_image),
    **dict.fromkeys((".tif", ".tiff", ".ppm", ".pgm"), read_image),
    **dict.fromkeys((".wav", ".flac"), read_audio),
}
MEDIA_READERS = (read_image, read_audio)


def reader_for(path: Path) -> Reader:
    if path.is_dir():
        raise FormatError(f"{path}: a folder, not a file")
    if path.suffix.lower() not in READERS:
        raise FormatError(f"{path}: an input file must end in one of {' '.join(READERS)}")
    return READERS[path.suffix.lower()]


def check_rescaling(preparation: Preparation, readers: Iterable[Reader]) -> None:
    if preparation.rescales and set(MEDIA_READERS).isdisjoint(readers):
        raise OptionError("--range, --mean and --std are for images and audio, and none was given")
