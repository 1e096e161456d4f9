"""What the lowerings that move elements have in common.

Nothing here allocates in proportion to a size: the builder folds only what is small.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import tiled
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import INT32, DType
from nnkiln.layers.common.axes import check_single
from nnkiln.layers.table import Operand, Result, core_dtype, for_each

# Moving an element takes no arithmetic, so these are more than most of LiteRT's kernels take.
EVERY_TYPE = (
    "float32 float16 bfloat16 float64 float8_e4m3fn float8_e5m2 complex64 bool "
    "int2 int4 int8 int16 int32 int64 uint4 uint8 uint16 uint32 uint64"
)


def for_every_type(pattern: str) -> list[str]:
    return for_each(pattern, EVERY_TYPE)


def scalar(builder: Builder, operand: Operand) -> Value:
    check_single(operand)
    return builder.reshape(operand.value, ())


def stored_zero(tensor: Result) -> Value:
    """The element that stands for 0."""
    has_zero_point = tensor.quantization is not None and any(tensor.quantization.zero_points)
    is_narrow = tensor.is_integer and tensor.dtype.itemsize <= 2
    zero = tensor.zero_point if has_zero_point and is_narrow else 0
    return constant(zero, core_dtype(tensor.dtype))


def are_quantized_alike(first: Result, second: Result) -> bool:
    """Integers without a scale are taken as they are."""
    one, other = first.quantization, second.quantization
    if one is None or other is None or not first.is_integer:
        return True
    return (one.scales, one.zero_points) == (other.scales, other.zero_points)


def check_quantized_alike(first: Result, second: Result) -> None:
    if not are_quantized_alike(first, second):
        raise GraphError(
            f"the {first.role} has the scale {first.scale:g} and the zero point "
            f"{first.zero_point}, but the {second.role} {second.scale:g} and {second.zero_point}"
        )


def broadcast_to(builder: Builder, x: Value, shape: Sequence[int]) -> Value:
    aligned = (1,) * (len(shape) - len(x.shape)) + x.shape
    pairs = list(zip(aligned, shape, strict=False))
    if len(aligned) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise GraphError(f"the shape {list(x.shape)} cannot be broadcast to {list(shape)}")
    multiples = [wanted if size == 1 else 1 for size, wanted in pairs]
    return tiled(builder, builder.reshape(x, aligned), multiples)


def progression(builder: Builder, first: Value, step: Value, count: int) -> Value:
    """Each element is the one before it plus `step`, which for floats is not first + i * step."""
    head = broadcast_to(builder, first, [min(count, 1)])
    steps = broadcast_to(builder, step, [max(count - 1, 0)])
    return builder.op("cumsum", joined(builder, [head, steps], 0), axis=0)


def positions(builder: Builder, count: int, dtype: DType = INT32) -> Value:
    return progression(builder, constant(0, dtype), constant(1, dtype), count)


def joined(builder: Builder, parts: Sequence[Value], axis: int) -> Value:
    """The parts' other sizes must be known to agree, because the empty ones are left out."""
    kept = [part for part in parts if part.shape[axis]] or parts[:1]
    return kept[0] if len(kept) == 1 else builder.op("concat", *kept, axis=axis)


def padded(builder: Builder, x: Value, fill: Value, margins: Sequence[tuple[int, int]]) -> Value:
    return builder.op("pad", x, fill, padding=tuple(margins)) if any(map(any, margins)) else x


def padded_along(builder: Builder, x: Value, axis: int, before: int = 0, after: int = 0) -> Value:
    """With stored zeros."""
    margins = [(before, after) if each == axis else (0, 0) for each in range(len(x.shape))]
    return padded(builder, x, constant(0, x.dtype), margins)


def flipped(builder: Builder, x: Value, axes: Iterable[int]) -> Value:
    for axis in sorted(axes):
        if x.shape[axis] > 1:
            x = builder.op("reverse", x, axis=axis)
    return x


def check_between(
    builder: Builder, x: Value, low: int | Sequence[int], high: int | Sequence[int], message: str
) -> None:
    """The run fails unless all of x is within the bounds, which count as within."""
    above = builder.op("greater_equal", x, constant(low, x.dtype))
    below = builder.op("greater_equal", constant(high, x.dtype), x)
    builder.results("check", builder.op("logical_and", above, below), message=message)
