"""The files of the cache. Whatever goes wrong with one, it is just not there.

A file is the length and the CRC of a JSON index, the index, and then blocks of bytes. The index
holds the file's key, a description, and the length and the CRC of each block.
"""

from __future__ import annotations

import json
import os
import re
import stat
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nnkiln.ir.types import Array

MOST_BYTES = 2 << 30
MOST_FILES = 2000
_ABANDONED_AFTER_SECONDS = 3600
_HEAD = struct.Struct("<QI")
# The folder may hold the user's own files too.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.nnkiln(?P<partial>-[0-9a-f]+)?")


def location() -> Path | None:
    """None if the cache is off, as it is on a system whose files have no owner to check."""
    chosen = os.environ.get("NNKILN_CACHE")
    if chosen == "" or not hasattr(os, "geteuid"):
        return None
    if chosen is None:
        import platformdirs

        try:
            chosen = platformdirs.user_cache_dir("nnkiln")
        except RuntimeError:  # The user has no home.
            return None
        return Path(chosen) if Path(chosen).is_absolute() else None
    try:
        return Path(chosen).expanduser().absolute()
    except (OSError, RuntimeError):
        return None


def read(
    folder: Path, key: str, allocate_last: Callable[[int], Array] | None = None
) -> tuple[Any, list[Array]] | None:
    """The description and the blocks. The last is read straight into memory of the caller's."""
    path = folder / f"{key}.nnkiln"
    try:
        if not _is_private(folder.stat()):
            return None
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found = _checked(file, key, allocate_last)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path, follow_symlinks=False)  # The files that were used last stay longest.
    return found


def write(
    folder: Path, key: str, description: Any, blocks: Sequence[bytes | memoryview] = ()
) -> None:
    """It is not synchronised to the disk: what a power cut leaves of it fails its checksums."""
    if sum(map(len, blocks)) > MOST_BYTES // 2:
        return
    sums = [(len(block), zlib.crc32(block)) for block in blocks]
    index = json.dumps([key, description, sums]).encode()
    partial = folder / f"{key}.nnkiln-{os.urandom(6).hex()}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            return
        # Beforehand, so that writers who are killed, or who find the disk full, make room too.
        _trim(folder, _HEAD.size + len(index) + sum(map(len, blocks)))
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.writelines([_HEAD.pack(len(index), zlib.crc32(index)), index, *blocks])
        partial.replace(folder / f"{key}.nnkiln")
    except OSError:
        pass
    finally:
        with suppress(OSError):
            partial.unlink()


def _is_private(status: os.stat_result) -> bool:
    """Whoever can write to a folder can move any of the user's files into it."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checked(
    file: BinaryIO, key: str, allocate_last: Callable[[int], Array] | None
) -> tuple[Any, list[Array]] | None:
    status = os.fstat(file.fileno())
    if not (_is_private(status) and stat.S_ISREG(status.st_mode)):
        return None
    if len(head := file.read(_HEAD.size)) < _HEAD.size:
        return None
    length, checksum = _HEAD.unpack(head)
    if not 0 < length <= status.st_size or zlib.crc32(index := file.read(length)) != checksum:
        return None
    own_key, description, sums = json.loads(index)
    if own_key != key:
        return None
    blocks: list[Array] = []
    for size, checksum in sums:
        is_last = len(blocks) == len(sums) - 1
        block = allocate_last(size) if allocate_last and is_last else np.empty(size, np.uint8)
        count = file.readinto(block.data)  # type: ignore[attr-defined]
        if count != size or zlib.crc32(block.data) != checksum:
            return None
        blocks.append(block)
    return description, blocks


def _trim(folder: Path, coming_bytes: int) -> None:
    """Remove the files that were used longest ago, and those that a killed writer left."""
    files = []
    for path in folder.iterdir():
        if match := _OUR_NAMES.fullmatch(path.name):
            with suppress(OSError):  # Another process may be trimming too.
                status = path.lstat()
                if match["partial"] and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()
                else:
                    files.append((status.st_mtime_ns, status.st_size, path))
    total = coming_bytes
    for position, (_, size, path) in enumerate(sorted(files, reverse=True), 1):
        total += size
        if total > MOST_BYTES or position >= MOST_FILES:
            with suppress(OSError):
                path.unlink()
