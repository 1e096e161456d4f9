"""Executes the instructions that compute: checks their operands, then runs a core graph."""

from __future__ import annotations

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.ir.types import FLOAT16, INT16, INT32, Array, Shape, limits
from nnkiln.targets.v0 import meanings
from nnkiln.targets.v0.buffers import reshaped
from nnkiln.targets.v0.kernels import Meaning
from nnkiln.targets.v0.operands import ELEMENTS
from nnkiln.targets.v0.state import Execute, State, described

_MOST_EXPONENT = 31


def _leading(array: Array, local: int, count: int) -> Array:
    """The first elements. An operand may be longer than the result, as nothing broadcasts."""
    if array.size < count:
        raise ExecutionError(f"%{local} has {array.size} elements, but {count} are needed")
    return array.ravel() if array.size == count else array.ravel()[:count]


def _walked(vm: State, sources: tuple[int, ...], kind: str, dst: int) -> list[Array]:
    count = vm.read(dst).size
    arrays = [_leading(vm.typed(local, kind), local, count) for local in sources]
    if len({array.itemsize for array in arrays}) > 1:
        sizes = ", ".join(f"%{n} has {a.itemsize}" for n, a in zip(sources, arrays, strict=True))
        raise ExecutionError(f"the operands differ in the bytes of an element: {sizes}")
    return arrays


def elementwise(kind: str, meaning: Meaning | str) -> Execute:
    """`kind` says how operands are read, and a `meaning` that is a string names a core op."""
    graph = meanings.core(meaning) if isinstance(meaning, str) else meaning

    def execute(vm: State, *operands: int) -> None:
        dst = operands[-1]
        vm.compute(dst, graph, _walked(vm, operands[:-1], kind, dst))

    return execute


def compare_integers(vm: State, predicate: str, a: int, b: int, dst: int) -> None:
    kind = "u" if predicate.startswith("u") else "i"
    as_for_floats = "une" if predicate == "ne" else f"o{predicate[-2:]}"
    vm.compute(dst, meanings.compare, _walked(vm, (a, b), kind, dst), as_for_floats)


def compare_floats(vm: State, predicate: str, a: int, b: int, dst: int) -> None:
    vm.compute(dst, meanings.compare, _walked(vm, (a, b), "f", dst), predicate)


def select(vm: State, condition: int, a: int, b: int, dst: int) -> None:
    (flags,) = _walked(vm, (condition,), "i", dst)
    if flags.itemsize != 1:
        raise ExecutionError(f"the condition %{condition} must have 1-byte elements")
    vm.compute(dst, meanings.select, [flags, *_walked(vm, (a, b), "i", dst)])


def conversion(source_kind: str, target_kind: str) -> Execute:
    def execute(vm: State, source_type: str, src: int, target_type: str, dst: int) -> None:
        source, target = ELEMENTS[source_type], ELEMENTS[target_type]
        if (source.kind, source_kind) == ("f", "u") or (target.kind, target_kind) == ("f", "u"):
            raise ExecutionError("a float cannot be unsigned")
        if (source == FLOAT16) != (target == FLOAT16):
            raise ExecutionError("f16 converts only to f16")
        (array,) = _walked(vm, (src,), source_kind, dst)
        if array.itemsize != source.itemsize:
            raise ExecutionError(f"%{src} is not {source_type}: it has {described(vm.read(src))}")
        array = array.view(source) if source.kind == "f" else array
        target = target if target_kind == "i" else np.dtype(f"u{target.itemsize}")
        vm.compute(dst, meanings.convert, [array], target)

    return execute


def _check_result_shape(vm: State, dst: int, shape: Shape) -> None:
    if vm.read(dst).shape != shape:
        raise ExecutionError(
            f"the result has the shape {list(shape)}, but %{dst} has {list(vm.read(dst).shape)}"
        )


def _single(vm: State, local: int, kind: str, like: Array) -> Array:
    array = vm.typed(local, kind)
    if (array.size, array.itemsize) != (1, like.itemsize):
        raise ExecutionError(
            f"%{local} must be one {like.itemsize}-byte element, but has {described(array)}"
        )
    return array.ravel()


def reduction(kind: str, op: str, combine: Meaning) -> Execute:
    meaning = meanings.reduction(op, combine)

    def execute(vm: State, src: int, initial: int, axis: int, dst: int) -> None:
        array = vm.typed(src, kind)
        if not 0 <= axis < array.ndim:
            raise ExecutionError(f"the shape {list(array.shape)} has no axis {axis}")
        _check_result_shape(vm, dst, array.shape[:axis] + array.shape[axis + 1 :])
        vm.compute(dst, meaning, [array, _single(vm, initial, kind, array)], axis)

    return execute


def _factors(vm: State, a: int, b: int, kind: str, dst: int) -> list[Array]:
    x, y = vm.typed(a, kind), vm.typed(b, kind)
    if (x.ndim, y.ndim) != (2, 2) or x.shape[1] != y.shape[0] or x.itemsize != y.itemsize:
        raise ExecutionError(
            f"the factors must be [M, K] and [K, N], with one size of element, "
            f"but %{a} has {described(x)} and %{b} has {described(y)}"
        )
    _check_result_shape(vm, dst, (x.shape[0], y.shape[1]))
    return [x, y]


def matmul_floats(vm: State, a: int, b: int, dst: int) -> None:
    vm.compute(dst, meanings.product, _factors(vm, a, b, "f", dst))


def _within(array: Array, least: int, most: int) -> bool:
    return bool(least <= array.min(initial=0) and array.max(initial=0) <= most)


def matmul_integers(vm: State, a: int, b: int, mantissa: int, exponent: int, dst: int) -> None:
    x, y = _factors(vm, a, b, "i", dst)
    scales = [vm.typed(local, "i").reshape(-1, 1) for local in (mantissa, exponent)]
    if any(scale.dtype != INT32 or scale.size not in (1, len(x)) for scale in scales):
        raise ExecutionError(f"the mantissa and the exponent must have 1 or {len(x)} i32 elements")
    if x.itemsize > INT32.itemsize:
        raise ExecutionError("the sums are i32, so the factors cannot be i64")
    if x.dtype == INT32:
        if any(map(np.count_nonzero, scales)):
            raise ExecutionError("with i32 factors, the mantissa and the exponent must be 0")
        short = _within(x, *limits(INT16)) and _within(y, *limits(INT16))
        vm.compute(dst, meanings.short_product if short else meanings.long_product, [x, y])
    elif _within(scales[1], -_MOST_EXPONENT, _MOST_EXPONENT):
        vm.compute(dst, meanings.scaled_product, [x, y, *scales])
    else:
        raise ExecutionError(f"the exponent must be from {-_MOST_EXPONENT} to {_MOST_EXPONENT}")


def transpose(vm: State, src: int, permutation: int, dst: int) -> None:
    vm.compute(dst, meanings.transpose, [vm.typed(src, "i")], vm.integers(permutation))


def reverse(vm: State, src: int, axes: int, dst: int) -> None:
    vm.compute(dst, meanings.reverse, [vm.typed(src, "i")], vm.integers(axes))


def broadcast(vm: State, src: int, shape: int, dst: int) -> None:
    target = reshaped(vm.read(dst), vm.integers(shape))
    vm.compute(dst, meanings.tile, [_leading(vm.typed(src, "i"), src, 1)], (target.size,))
    vm.locals[dst] = target


def tile(vm: State, src: int, shape: int, dst: int) -> None:
    array, target = vm.typed(src, "i"), reshaped(vm.read(dst), vm.integers(shape))
    if array.ndim != target.ndim:
        raise ExecutionError(f"the shape {list(array.shape)} cannot tile {list(target.shape)}")
    vm.compute(dst, meanings.tile, [array], target.shape)
    vm.locals[dst] = target


def pad(vm: State, src: int, value: int, low: int, high: int, interior: int, dst: int) -> None:
    array, amounts = vm.typed(src, "i"), [vm.integers(local) for local in (low, high, interior)]
    if any(len(each) != array.ndim or min(each, default=0) < 0 for each in amounts):
        raise ExecutionError(
            f"the padding must have {array.ndim} amounts of each kind, none of them negative, "
            f"but has {[list(each) for each in amounts]}"
        )
    sides = zip(array.shape, *amounts, strict=True)
    shape = tuple(before + n + max(n - 1, 0) * gap + after for n, before, after, gap in sides)
    _check_result_shape(vm, dst, shape)
    vm.compute(dst, meanings.pad, [array, _single(vm, value, "i", array)], *amounts)
