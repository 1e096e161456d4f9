"""Reductions, scans and pooling.

The device's order of summation is not published, so floats are accumulated in float64 and rounded
once. Integers wrap. Of equal extremes the first is taken, and NaN beats every number.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.errors import FormatError
from nnkiln.ir.types import Array, DType, Shape
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes import vector_rules as rules
from nnkiln.targets.ascend.opcodes.table import Compute, Opcode, enter
from nnkiln.targets.ascend.opcodes.vector_rules import FLOATS, PRODUCTS, SUMS, Rule, Types, row
from nnkiln.targets.ascend.program import Instruction

_FAMILY = "reduce-scan"
_COMMON = Types("f16 f32 i16 i32")
_EXTREMES = Types(_COMMON.everywhere, "i8 u8")
_INDICES = Types("i32 u32")
_LINE = {"axis": -2}

# How two values join, its word, and its types along the last axis and along the others.
_FOLDS: dict[str, tuple[np.ufunc, str, Types, Types]] = {
    "SUM": (np.add, "sum", _COMMON, SUMS),
    "PROD": (np.multiply, "product", _COMMON, PRODUCTS),
    "MAX": (np.maximum, "greatest", _EXTREMES, SUMS),
    "MIN": (np.minimum, "least", _EXTREMES, SUMS),
}
_SEARCHES: dict[str, rules.Function] = {"MAX": np.argmax, "MIN": np.argmin}


def _accumulator(dtype: DType) -> DType:
    return dtype if rules.is_whole(dtype) else np.dtype(np.float64)


def _reducing(join: np.ufunc) -> Compute:
    def compute(it: Instruction, a: Array) -> Array:
        totals = join.reduce(a, it.attrs.get("axis", -1), _accumulator(a.dtype), keepdims=True)
        return np.broadcast_to(totals, it.output.shape)

    return compute


def _pairing(join: np.ufunc) -> Compute:
    def compute(it: Instruction, a: Array, b: Array) -> Array:
        both = tuple(map(slice, b.shape))
        a[both] = join(a[both], b)
        return a

    return compute


def _need_whole_and_part(chip: Chip, it: Instruction) -> None:
    a, b = it.inputs
    rules.need_shape(a, "a", it.output.shape)
    if len(b.shape) != len(a.shape) or np.greater(b.shape, a.shape).any():
        raise FormatError(f"b must fit in the shape {list(a.shape)}, unlike {list(b.shape)}")


def _reduced_shape(it: Instruction) -> Shape:
    shape = it.inputs[0].shape
    if "axis" in it.attrs and rules.checked_axis(it) == len(shape) - 1:
        raise FormatError("axis cannot be the last, for which there is an opcode ending in SINGLE")
    return rules.resized(shape, it.attrs.get("axis", -1), 1)


def _need_reduced(chip: Chip, it: Instruction) -> None:
    rules.need_shape(it.output, "the result", _reduced_shape(it))


def _need_reduced_or_whole(chip: Chip, it: Instruction) -> None:
    rules.need_shape(it.output, "the result", _reduced_shape(it), it.inputs[0].shape)


def _need_indices(chip: Chip, it: Instruction) -> None:
    rules.need_type(chip, it.outputs[1], _INDICES, "the indices")
    rules.need_shape(it.outputs[1], "the indices", it.output.shape)


def _need_two_pairs(chip: Chip, it: Instruction) -> None:
    rules.need_type(chip, it.output, FLOATS, "the values")
    for first, result in enumerate(it.outputs):
        rules.need_one_type(result, *it.inputs[first::2])


def _folds(key: str) -> Iterator[Opcode]:
    join, word, row_types, line_types = _FOLDS[key]
    yield row(
        f"ROW{key}_SINGLE",
        _FAMILY,
        f"The {word} of each row, as a column.",
        _reducing(join),
        costs.vector("reduce"),
        (rules.keeps(row_types), _need_reduced),
        scratch=1,
    )
    yield row(
        f"ROW{key}LINE",
        _FAMILY,
        f"The {word} along `axis`, which is not the last, and is left with a size of 1.",
        _reducing(join),
        costs.vector("add"),
        (rules.keeps(line_types), _need_reduced),
        scratch=key not in _SEARCHES,
        attrs=_LINE,
    )
    yield row(
        f"PAIR{key}",
        _FAMILY,
        f"The {word} of a and b, which are two parts' results of one reduction. Where b is"
        " smaller, the rest is a.",
        _pairing(join),
        costs.vector("add"),
        (rules.keeps(line_types), _need_whole_and_part),
        inputs=2,
    )


def _spread(name: str, key: str, shapes: Rule, place: str, is_inferred: bool) -> Opcode:
    join, word, _, _ = _FOLDS[key]
    return row(
        name,
        _FAMILY,
        f"The {word} of each row, {place}.",
        _reducing(join),
        costs.vector("reduce", "fill"),
        (rules.keeps(FLOATS), shapes),
        is_inferred=is_inferred,
    )


def _searches(key: str) -> Iterator[Opcode]:
    find, word = _SEARCHES[key], _FOLDS[key][1]

    def search(it: Instruction, a: Array) -> tuple[Array, Array]:
        axis = it.attrs.get("axis", -1)
        indices = find(a, axis, keepdims=True)
        return np.take_along_axis(a, indices, axis), indices

    def choose(it: Instruction, a: Array, i: Array, b: Array, j: Array) -> tuple[Array, Array]:
        takes_second = find(np.stack((a, b)), 0)
        return np.where(takes_second, b, a), np.where(takes_second, j, i)

    for form, where, attrs in (("SINGLE", "in each row", {}), ("LINE", "along `axis`", _LINE)):
        yield row(
            f"ROWARG{key}WITHVALUE_{form}",
            _FAMILY,
            f"The {word} value {where}, and the first index at which it stands.",
            search,
            costs.vector("reduce", "select"),
            (rules.keeps(FLOATS), _need_reduced, _need_indices),
            results=2,
            scratch=1,
            attrs=attrs,
        )
    yield row(
        f"PAIRARG{key}",
        _FAMILY,
        f"Given values, indices, other values and theirs: the {word} value and its index.",
        choose,
        costs.vector("compare", "select", "select"),
        (_need_two_pairs, rules.need_one_shape, _need_indices),
        inputs=4,
        results=2,
    )


def _scan(key: str, types: Types) -> Opcode:
    join, word, _, _ = _FOLDS[key]

    def need_axis(chip: Chip, it: Instruction) -> None:
        rules.checked_axis(it)

    return row(
        f"CUM_{key}",
        _FAMILY,
        f"The running {word} along `axis`, each element included.",
        lambda it, a: join.accumulate(a, it.attrs["axis"], _accumulator(a.dtype)),
        costs.vector("software"),
        (rules.keeps(types), rules.need_one_shape, need_axis),
        attrs={"axis": -1},
    )


def _need_windows(chip: Chip, it: Instruction) -> None:
    shape, window, strides = it.inputs[0].shape, it.attrs["window"], it.attrs["strides"]
    if not all(isinstance(each, tuple) and len(each) == len(shape) for each in (window, strides)):
        raise FormatError(f"window and strides must each list {len(shape)} sizes, one for an axis")
    counts = []
    for size, length, stride in zip(shape, window, strides, strict=True):
        rules.need_integer(length, "a window's size", 1, size)
        rules.need_integer(stride, "a stride", 1, 2**31 - 1)
        counts.append((size - length) // stride + 1)
    rules.need_shape(it.output, "the result", tuple(counts))


def _max_pool(it: Instruction, a: Array) -> Array:
    for axis, (length, stride) in enumerate(
        zip(it.attrs["window"], it.attrs["strides"], strict=True)
    ):
        windows = np.lib.stride_tricks.sliding_window_view(a, length, axis)
        a = windows.take(range(0, windows.shape[axis], stride), axis).max(-1)
    return a


enter(
    *(opcode for key in _FOLDS for opcode in _folds(key)),
    *(opcode for key in _SEARCHES for opcode in _searches(key)),
    *(
        _spread(f"ROWEXP{key}", key, rules.need_one_shape, "in all of that row", False)
        for key in ("MAX", "SUM")
    ),
    *(
        _spread(f"ROW{key}", key, _need_reduced_or_whole, "as a column or in all of that row", True)
        for key in ("MAX", "SUM")
    ),
    _scan("SUM", _COMMON),
    _scan("PROD", FLOATS),
    row(
        "MAX_POOL",
        _FAMILY,
        "The greatest value in each `window`. Windows lie `strides` apart, with no padding.",
        _max_pool,
        costs.vector("add", passes=2),
        (rules.keeps(FLOATS), _need_windows),
        attrs={"window": REQUIRED, "strides": REQUIRED},
        is_inferred=True,
    ),
)
