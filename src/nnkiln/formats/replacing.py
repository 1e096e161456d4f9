"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nnkiln.errors import OptionError


class _Checked(io.BufferedWriter):
    def fileno(self) -> int:
        """Given a descriptor, NumPy writes through C's buffer, and misses a disk that is full."""
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def folder_for_files(folder: Path) -> Iterator[None]:
    """Makes the folder. If the block fails, the folders that were new and are still empty go."""
    new = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(f"{folder}: cannot be made a directory ({error.strerror})") from None
        yield
    except BaseException:
        for each in new:
            with contextlib.suppress(OSError):
                each.rmdir()
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well. A link is written through."""
    if "\0" in str(path):
        raise OptionError("a path cannot hold NUL")
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise OptionError(f"{path}: cannot be written (it is not a regular file)")
        partial = target.with_name(f".nnkiln-{os.urandom(6).hex()}.partial")
        name = str(partial)
        try:
            with _Checked(io.FileIO(partial, "xb")) as file:
                yield file
            if target.exists():
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            partial.replace(target)
        finally:
            # No Python function comes first, on whose entry a second Ctrl-C could skip this.
            try:  # noqa: SIM105
                os.unlink(name)  # noqa: PTH108
            except FileNotFoundError:
                pass
    except OSError as error:
        raise OptionError(f"{path}: cannot be written ({error.strerror})") from None
