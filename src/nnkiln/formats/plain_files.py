"""Reads a whole file that the user names, as bytes or as lines."""

from __future__ import annotations

import re
from pathlib import Path

from nnkiln.errors import FormatError, within
from nnkiln.formats.text import decoded
from nnkiln.sources import refuse_placeholder


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FormatError(f"{path}: {error.strerror}") from None
    if not data:
        raise FormatError(f"{path}: the file is empty")
    refuse_placeholder(data, f"{path}: the file")
    return data


def read_lines(path: Path) -> list[str]:
    """The file's lines, whatever its encoding and line endings."""
    data = read_bytes(path)
    with within(str(path)):
        return re.split(r"\r*\n|\r", decoded(data))
