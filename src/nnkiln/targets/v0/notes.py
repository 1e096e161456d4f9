"""What V0's types cannot say, kept as JSON in a function's attrs, which IREE ignores.

A compiler passes `attrs_for(...)` to the `Function`. Notes are as untrusted as the code.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from nnkiln.ir.graph import Value
from nnkiln.ir.types import TensorType
from nnkiln.targets.bytecode.encoding import Instruction
from nnkiln.targets.bytecode.notes import dumped, exactly, noted_value, reading, tensor_note
from nnkiln.targets.v0.container import FREE, Function, Type
from nnkiln.targets.v0.operands import ELEMENTS

INPUTS, OUTPUTS, LAYERS = "nnkiln.inputs", "nnkiln.outputs", "nnkiln.layers"


def attrs_for(
    inputs: Sequence[Value], outputs: Sequence[Value], placed: Iterable[Instruction[Any]] = ()
) -> dict[str, str]:
    """The values give names, true types and quantisation; the instructions' comments give layers.

    A value may differ from its declared type in anything but the size and count of its elements.
    """
    return {
        INPUTS: dumped([tensor_note(value) for value in inputs]),
        OUTPUTS: dumped([tensor_note(value) for value in outputs]),
        LAYERS: layer_note(placed),
    }


def layer_note(placed: Iterable[Instruction[Any]]) -> str:
    """Each offset at which the comment changes, with the comment."""
    changes: list[tuple[int, str]] = []
    for instruction in placed:
        if instruction.comment != (changes[-1][1] if changes else ""):
            changes.append((instruction.offset, instruction.comment))
    return dumped(changes)


def _reading(function: Function, key: str) -> AbstractContextManager[Any]:
    return reading(function.attrs[key], f"the attribute {key}")


def layers(function: Function, offsets: Iterable[int]) -> dict[int, str]:
    """The source layer of the instruction at each of the offsets, which ascend."""
    if LAYERS not in function.attrs:
        return {}
    with _reading(function, LAYERS) as note:
        changes = {exactly(int, offset): exactly(str, layer) for offset, layer in note}
    found, layer = {}, ""
    for offset in offsets:
        layer = found[offset] = changes.get(offset, layer)
    return found


def interface(function: Function) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """The inputs and the outputs. The function's types must all be tensors of `ELEMENTS`."""
    return _values(function, INPUTS, function.inputs), _values(function, OUTPUTS, function.results)


def _values(function: Function, key: str, declared: Sequence[Type]) -> tuple[Value, ...]:
    if key not in function.attrs:
        return tuple(Value(_tensor_type(each)) for each in declared)
    with _reading(function, key) as notes:
        if len(notes) != len(declared):
            raise ValueError(f"it describes {len(notes)} tensors, not {len(declared)}")
        return tuple(map(noted_value, notes, map(_tensor_type, declared)))


def _tensor_type(declared: Type) -> TensorType:
    free_axes = tuple(axis for axis, size in enumerate(declared.shape) if size == FREE)
    shape = tuple(1 if size == FREE else size for size in declared.shape)
    return TensorType(ELEMENTS[declared.element], shape, free_axes=free_axes)
