"""What V0's types cannot say, kept as JSON in a function's attrs, which IREE ignores.

A compiler passes `attrs_for(...)` to the `Function`. Notes are as untrusted as the code.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nnkiln.core.checks import check_tensor
from nnkiln.errors import FormatError, GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.literals import dtype_named
from nnkiln.ir.types import Quantization, TensorType, is_integer, limits
from nnkiln.targets.bytecode.encoding import Instruction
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
        INPUTS: _dumped([_tensor_note(value) for value in inputs]),
        OUTPUTS: _dumped([_tensor_note(value) for value in outputs]),
        LAYERS: layer_note(placed),
    }


def layer_note(placed: Iterable[Instruction[Any]]) -> str:
    """Each offset at which the comment changes, with the comment."""
    changes: list[tuple[int, str]] = []
    for instruction in placed:
        if instruction.comment != (changes[-1][1] if changes else ""):
            changes.append((instruction.offset, instruction.comment))
    return _dumped(changes)


def _dumped(note: object) -> str:
    return json.dumps(note, separators=(",", ":"))


def _tensor_note(value: Value) -> dict[str, Any]:
    note: dict[str, Any] = {"name": value.name, "dtype": value.dtype.name, "shape": value.shape}
    if steps := value.type.quantization:
        note["quantization"] = (
            [*map(float, steps.scales)],
            [*map(int, steps.zero_points)],
            steps.axis,
        )
    return note


@contextlib.contextmanager
def _reading(function: Function, key: str) -> Iterator[Any]:
    try:
        yield json.loads(function.attrs[key])
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, GraphError) as error:
        raise FormatError(f"the attribute {key} is damaged: {error}") from None


def _exactly(kind: type, item: Any) -> Any:
    if type(item) is not kind:
        raise TypeError(f"expected {kind.__name__}, but found {type(item).__name__}")
    return item


def layers(function: Function, offsets: Iterable[int]) -> dict[int, str]:
    """The source layer of the instruction at each of the offsets, which ascend."""
    if LAYERS not in function.attrs:
        return {}
    with _reading(function, LAYERS) as note:
        changes = {_exactly(int, offset): _exactly(str, layer) for offset, layer in note}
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
        return tuple(map(_noted_value, notes, declared))


def _tensor_type(declared: Type) -> TensorType:
    free_axes = tuple(axis for axis, size in enumerate(declared.shape) if size == FREE)
    shape = tuple(1 if size == FREE else size for size in declared.shape)
    return TensorType(ELEMENTS[declared.element], shape, free_axes=free_axes)


def _noted_value(note: Any, declared: Type) -> Value:
    plain = _tensor_type(declared)
    dtype, shape = dtype_named(_exactly(str, note["dtype"])), tuple(note["shape"])
    if dtype is None:
        raise ValueError(f"there is no type {note['dtype']!r}")
    noted = TensorType(dtype, shape)
    check_tensor(noted)
    reshaped = noted.size == plain.size and not plain.free_axes
    if dtype.itemsize != plain.dtype.itemsize or not (shape == plain.shape or reshaped):
        raise ValueError(f"{noted} cannot be stored as {declared}")
    steps = _quantization(noted, *note["quantization"]) if "quantization" in note else None
    return Value(TensorType(dtype, shape, steps, plain.free_axes), _exactly(str, note["name"]))


def _quantization(noted: TensorType, scales: Any, zero_points: Any, axis: Any) -> Quantization:
    steps = Quantization(
        tuple(map(float, scales)),
        tuple(_exactly(int, each) for each in zero_points),
        _exactly(int, axis),
    )
    count = noted.shape[axis] if steps.per_channel else 1
    least, most = limits(noted.dtype) if is_integer(noted.dtype) else (-math.inf, math.inf)
    if (
        not len(steps.scales) == len(steps.zero_points) == count
        or not all(0 <= scale < math.inf for scale in steps.scales)
        or not all(least <= zero_point <= most for zero_point in steps.zero_points)
    ):
        raise ValueError(f"the scales and zero points do not suit {noted}")
    return steps
