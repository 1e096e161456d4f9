"""Hashes of everything that compiled code depends on."""

from __future__ import annotations

import hashlib
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nnkiln import started
from nnkiln.compiled import Request
from nnkiln.cores import usable_cores
from nnkiln.limits import Limits

_PACKAGE = Path(__file__).parent.parent


def key_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=_plain).encode()).hexdigest()


def request_key(model_digest: str, request: Request) -> str | None:
    """None if the cache cannot serve the request, or if an option is not plain data."""
    if not (toolchain := _toolchain()):
        return None
    try:
        return key_of(model_digest, vars(request), usable_cores(request.threads), toolchain)
    except (TypeError, ValueError, OverflowError):
        return None


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Limits):  # A timeout changes no code.
        return astuple(replace(value, seconds=None))
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError


@cache
def _toolchain() -> tuple[object, ...] | None:
    import llvmlite

    from nnkiln.targets.native.code.machine import host_machine

    if not (source := _source_digest(_PACKAGE)) or source_has_changed():
        return None
    versions = llvmlite.__version__, np.__version__, sys.version, object.__basicsize__
    return source, versions, astuple(host_machine())


def source_has_changed() -> bool:
    """After an upgrade under a running process, its modules are of no one version."""
    try:
        changes = map(os.path.getctime, _source_files(_PACKAGE))
        return max(changes, default=math.inf) > started.IMPORTED_AT
    except OSError:
        return True


def _source_files(package: Path) -> Iterator[str]:
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        yield from (f"{folder}/{name}" for name in sorted(names) if name.endswith(".py"))


def _source_digest(package: Path) -> str | None:
    """None where the package is not installed as source files."""
    digest, files = hashlib.sha256(), list(_source_files(package))
    for file in files:
        try:
            text = Path(file).read_bytes()
        except OSError:
            return None
        digest.update(f"{file.removeprefix(str(package))} {len(text)}\n".encode())
        digest.update(text)
    return digest.hexdigest() if files else None
