"""Hashes of everything that compiled code depends on."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nnkiln.compiled import Request
from nnkiln.cores import usable_cores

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
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError


@cache
def _toolchain() -> tuple[object, ...] | None:
    import llvmlite

    from nnkiln.targets.native.code.machine import host_machine

    if not (source := _source_digest(_PACKAGE)):
        return None
    versions = llvmlite.__version__, np.__version__, sys.version, object.__basicsize__
    return source, versions, astuple(host_machine())


def _source_digest(package: Path) -> str | None:
    """None where the package is not installed as source files."""
    digest, count = hashlib.sha256(), 0
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            try:
                text = Path(folder, name).read_bytes()
            except OSError:
                return None
            digest.update(f"{folder.removeprefix(str(package))}/{name} {len(text)}\n".encode())
            digest.update(text)
            count += 1
    return digest.hexdigest() if count else None
