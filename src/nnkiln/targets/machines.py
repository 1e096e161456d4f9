"""The targets that have a file format of their own. Each is imported when it is first needed."""

from __future__ import annotations

import importlib

from nnkiln.targets.machine import Machine

# By the name of the format, which is its extension too: the target, and how the files begin.
_FORMATS = {
    "kmodel": ("stackvm", rb"LDMK"),
    "emod": ("v0", rb"....EMOD"),
}
TARGET_OF = {format: target for format, (target, _) in _FORMATS.items()}
BEGINNINGS = {format: beginning for format, (_, beginning) in _FORMATS.items()}


def machine_for(target: str) -> Machine:
    machine: Machine = importlib.import_module(f"nnkiln.targets.{target}").MACHINE
    return machine
