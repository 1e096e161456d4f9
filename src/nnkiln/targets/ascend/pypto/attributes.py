"""Our attributes, from those of an operation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.errors import FormatError
from nnkiln.targets.ascend.opcodes.table import Opcode
from nnkiln.targets.ascend.pypto.records import field, integers, is_integer, looked_up

_PIPES = {0: "S", 1: "V", 2: "M", 3: "MTE1", 4: "MTE2", 5: "MTE3", 10: "FIX"}
# What PyPTO writes for a symbolic scalar or a list of scalars. For an infinity it writes null.
_NOT_WRITTEN = ("Unsupported type", None)
_SLOPE_AXES = 5  # PRELU counts its axis in a shape that is padded to this rank


def _number(value: Any) -> Any:
    if type(value) not in (bool, int, float):
        raise FormatError(f"an attribute must be a number, not {value!r:.40}")
    return value


def _word(what: str, words: str) -> Callable[[Any], str]:
    return lambda number: looked_up(dict(enumerate(words.split())), number, what)


def _scale(word: Any) -> float:
    """The bits of a float32, or zero for none."""
    if not is_integer(word):
        raise FormatError(f"a scale must be the bits of a float, not {word!r:.40}")
    return float(np.uint32(word & 0xFFFFFFFF).view(np.float32)) if word else 1.0


def _pair(value: Any) -> tuple[int, ...]:
    return integers({"shape": value}, "shape")


# For each of PyPTO's attributes, ours that it may stand for, and how it converts. Whichever of
# those an opcode has is set. Others tell its code generator what the tiles tell us.
_MEANINGS: Mapping[str, tuple[str, Callable[[Any], Any]]] = {
    "scalar": ("scalar", _number),
    "vectorscalar": ("scalar otherwise", _number),
    "dyn_scalar": ("diagonal", _number),
    "reverseoperand": ("reverse", bool),
    "axis": ("axis", _number),
    "shape": ("axes", _pair),
    "start": ("start", _number),
    "step": ("step", _number),
    "decimals": ("decimals", _number),
    "is_upper": ("upper", bool),
    "mode": ("rounding", _word("rounding", "none rint round floor ceil trunc odd")),
    "satmode": ("saturate", lambda mode: mode == 0),
    "cmp_operation": ("relation", _word("relation", "eq ne lt le gt ge")),
    "patternmode": ("pattern", _number),
    "scatter_mode": ("mode", _word("scatter mode", "assign add multiply")),
    "accumulate": ("accumulate", bool),
    "block_size": ("block_size", _number),
    "startoffset": ("start_column", _number),
    "order": ("descending", bool),
    "offset": ("start_index", _number),
    "makemode": ("indices", bool),
    "mergesize": ("run", _number),
    "firstshape": ("first_run", lambda floats: _number(floats) // 2),
    "scale_value": ("scale", _scale),
    "relu_type": ("relu", bool),
    "atomic_add": ("atomic", lambda adds: "add" if adds else "none"),
}


def attributes_of(operation: Any, opcode: Opcode) -> tuple[dict[str, Any], list[str]]:
    """With the names of those whose values the file lacks. They get their defaults, or zero."""
    if opcode.sync:
        return _of_flag(field(operation, "sync_queue", dict, {}), opcode), []
    attrs, lost = {}, []
    for key, given in field(operation, "op_attr", dict, {}).items():
        names, convert = _MEANINGS.get(key.removeprefix("op_attr_").lower(), ("", _number))
        value = given.get("value") if isinstance(given, dict) else given
        for name in filter(opcode.attrs.__contains__, names.split()):
            if value in _NOT_WRITTEN:
                lost.append(name)
                attrs[name] = 0 if opcode.attrs[name] is REQUIRED else opcode.attrs[name]
            else:
                attrs[name] = convert(value)
    if opcode.name == "PRELU" and is_integer(attrs.get("axis")):
        attrs["axis"] -= _SLOPE_AXES
    return attrs, lost


def _of_flag(queue: Any, opcode: Opcode) -> dict[str, Any]:
    ends = {"source": "pipe_id", "target": "trig_pipe"}
    return {
        name: looked_up(_PIPES, field(queue, ends[name], int), "pipe")
        if name in ends
        else field(queue, "event_id", int)
        for name in opcode.attrs
    }
