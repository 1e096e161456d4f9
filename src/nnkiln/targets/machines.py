"""The targets that have a file format of their own. Each is imported when it is first needed."""

from __future__ import annotations

import importlib

from nnkiln.targets.machine import Machine

# Text in UTF-8 or UTF-16 that has .chip after any comments, or only comments as far as is looked.
_TILE_TEXT = (
    rb"(?i)(?=.*[;.])[\xef\xbb\xbf\xff\xfe]{0,3}(?:[\s\0]|;[^\r\n]*+)*+"
    rb"(?:\.\0?c\0?h\0?i\0?p|(?<=.{512}))"
)
# PyPTO's program.json, by its first key. It is read as a tile program.
_PYPTO_JSON = rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:curr_funcmagic|enable_cvfuse|entryhash|functions)"'
# The target, the module with its MACHINE, its format and extension, and how its files begin.
_MACHINES = (
    ("stackvm", "stackvm", "kmodel", rb"LDMK"),
    ("v0", "v0", "emod", rb"....EMOD"),
    ("ascend", "ascend.machine", "tile", _TILE_TEXT + b"|" + _PYPTO_JSON),
)
TARGET_OF = {format: target for target, _, format, _ in _MACHINES}
BEGINNINGS = {format: beginning for _, _, format, beginning in _MACHINES}
_MODULES = {target: module for target, module, _, _ in _MACHINES}


def machine_for(target: str) -> Machine:
    machine: Machine = importlib.import_module(f"nnkiln.targets.{_MODULES[target]}").MACHINE
    return machine
