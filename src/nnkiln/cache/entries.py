"""The two kinds of entry: what a model looks like, and its code for one set of shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnkiln.cache import folder
from nnkiln.compiled import Interface, Ready, Standalone
from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array, DType, TensorType
from nnkiln.sources import Part
from nnkiln.state import State
from nnkiln.targets.native.runtime import loader
from nnkiln.targets.native.runtime.binding import bind
from nnkiln.targets.native.runtime.memory import aligned_bytes
from nnkiln.targets.program import Binary


class Summary(NamedTuple):
    interface: Interface
    external: Sequence[Part]
    custom_codes: Sequence[str]


def write_summary(place: Path, key: str, summary: Summary) -> None:
    interface = summary.interface
    if all(_is_numpys_own(x.dtype) for x in interface.inputs):
        inputs = [_fields(x) | {"dtype": x.dtype.str} for x in interface.inputs]
        folder.write(place, key, [inputs, *interface[1:], *summary[1:]])


def read_summary(place: Path, key: str) -> Summary | None:
    if not (found := folder.read(place, key)):
        return None
    inputs, output_names, is_settled, external, custom_codes = _tuples(found[0])
    infos = tuple(TensorInfo(**x | {"dtype": np.dtype(x["dtype"])}) for x in inputs)
    parts = [Part(*part) for part in external]
    return Summary(Interface(infos, output_names, is_settled), parts, custom_codes)


def write_program(place: Path, key: str, standalone: Standalone, ready: Ready) -> None:
    binary, initials = standalone
    dtypes = [x.dtype for x in (*binary.inputs, *binary.outputs)]
    if not all(map(_is_numpys_own, dtypes + [x.dtype for x in initials.values()])):
        return
    support = dict(loader.SUPPORT_CODE)
    plain = replace(binary, objects=(), inputs=(), outputs=())
    description = {
        "binary": _fields(plain) | {"weights": None},
        "inputs": [(x.dtype.str, x.shape) for x in binary.inputs],
        "outputs": [(y.dtype.str, y.shape) for y in binary.outputs],
        "output_shapes": ready.output_shapes,
        "initials": [(name, x.dtype.str, x.shape) for name, x in initials.items()],
        "support": list(support),
    }
    small = (*(x.tobytes() for x in initials.values()), *support.values(), *binary.objects)
    folder.write(place, key, description, [*small, binary.weights.data])


def read_program(place: Path, key: str, state: State) -> Ready | None:
    if not (found := folder.read(place, key, aligned_bytes)):
        return None
    description, (*small, weights) = _tuples(found[0]), found[1]
    blocks = iter(small)
    for name, dtype, shape in description["initials"]:
        state.declare(name, next(blocks).view(dtype).reshape(shape))
    for name in description["support"]:
        loader.SUPPORT_CODE.setdefault(name, next(blocks).tobytes())
    arrays: dict[str, Any] = {"objects": tuple(x.tobytes() for x in blocks), "weights": weights}
    for side in ("inputs", "outputs"):
        arrays[side] = [TensorType(np.dtype(dtype), shape) for dtype, shape in description[side]]
    binary = Binary(**description["binary"] | arrays)
    variables: list[Array] = [state.arrays[name] for name in binary.variables]
    call = bind(binary, variables)
    if description["initials"]:
        call = state.one_at_a_time(call)
    return Ready(call, binary.arena_bytes, description["output_shapes"])


def _is_numpys_own(dtype: DType) -> bool:
    """Such a type can be named without ml_dtypes."""
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _tuples(value: Any) -> Any:
    """JSON makes lists of them."""
    if isinstance(value, Mapping):
        return {name: _tuples(each) for name, each in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
