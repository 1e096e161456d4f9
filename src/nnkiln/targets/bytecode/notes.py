"""Names, true types and quantisation as JSON, for files with no other place for them."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

from nnkiln.core.checks import check_tensor
from nnkiln.errors import FormatError, GraphError
from nnkiln.ir.graph import Value
from nnkiln.ir.literals import dtype_named
from nnkiln.ir.types import Quantization, TensorType, is_integer, limits


def dumped(note: object) -> str:
    return json.dumps(note, separators=(",", ":"))


def sound_quantization(value: Value) -> Quantization | None:
    """A model may declare any for a tensor that is only moved, but no reader would take it back."""
    if (steps := value.type.quantization) and not _suits(steps, value.type):
        raise GraphError(f"the scales and zero points of {value.name!r} do not suit {value.type}")
    return steps


def tensor_note(value: Value) -> dict[str, Any]:
    note: dict[str, Any] = {"name": value.name, "dtype": value.dtype.name, "shape": value.shape}
    if steps := sound_quantization(value):
        note["quantization"] = (
            [*map(float, steps.scales)],
            [*map(int, steps.zero_points)],
            steps.axis,
        )
    return note


@contextlib.contextmanager
def reading(text: str | bytes, what: str) -> Iterator[Any]:
    """Whatever is wrong with the note's structure becomes a FormatError."""
    try:
        yield json.loads(text)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, GraphError) as error:
        raise FormatError(f"{what} is damaged: {error}") from None


def exactly(kind: type, item: Any) -> Any:
    if type(item) is not kind:
        raise TypeError(f"expected {kind.__name__}, but found {type(item).__name__}")
    return item


def noted_value(note: Any, plain: TensorType) -> Value:
    """The inverse of `tensor_note`, for a tensor that the file stores as `plain`."""
    dtype, shape = dtype_named(exactly(str, note["dtype"])), tuple(note["shape"])
    if dtype is None:
        raise ValueError(f"there is no type {note['dtype']!r}")
    noted = TensorType(dtype, shape)
    check_tensor(noted)
    reshaped = noted.size == plain.size and not plain.free_axes
    if dtype.itemsize != plain.dtype.itemsize or not (shape == plain.shape or reshaped):
        raise ValueError(f"{noted} cannot be stored as {plain}")
    steps = _quantization(noted, *note["quantization"]) if "quantization" in note else None
    return Value(TensorType(dtype, shape, steps, plain.free_axes), exactly(str, note["name"]))


def _quantization(noted: TensorType, scales: Any, zero_points: Any, axis: Any) -> Quantization:
    steps = Quantization(
        tuple(map(float, scales)),
        tuple(exactly(int, each) for each in zero_points),
        exactly(int, axis),
    )
    if not _suits(steps, noted):
        raise ValueError(f"the scales and zero points do not suit {noted}")
    return steps


def _suits(steps: Quantization, tensor: TensorType) -> bool:
    count = tensor.shape[steps.axis] if steps.per_channel else 1
    least, most = limits(tensor.dtype) if is_integer(tensor.dtype) else (-math.inf, math.inf)
    return (
        len(steps.scales) == len(steps.zero_points) == count
        and all(0 <= scale < math.inf for scale in steps.scales)
        and all(least <= zero_point <= most for zero_point in steps.zero_points)
    )
