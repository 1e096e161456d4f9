"""Executes the instructions that make, describe, share and copy buffers."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.ir.types import INT32, Array, Shape
from nnkiln.targets.v0.container import FREE
from nnkiln.targets.v0.operands import ELEMENTS, Constant
from nnkiln.targets.v0.state import State, check_room, check_shape, described


class Loaded(NamedTuple):
    """What a constant becomes before the code runs. A splat is a view of its one element."""

    array: Array
    is_splat: bool


def loaded(value: Constant) -> Loaded:
    # The code is not aligned, and NumPy is slow on arrays that are not.
    values = np.require(value.values(), requirements="A")
    values.flags.writeable = False
    if value.splat:
        return Loaded(np.broadcast_to(values.reshape(()), value.shape), True)
    return Loaded(values.reshape(value.shape), False)


def _copy_of(vm: State, array: Array) -> Array:
    vm.reserve(array.nbytes)
    return array.copy()


def constant(vm: State, value: Loaded, result: int) -> None:
    array, is_splat = value
    vm.locals[result] = _copy_of(vm, array) if is_splat else array


def _allocated(vm: State, element: str, shape: Shape, sizes: Sequence[int]) -> Array:
    if sizes:
        given = map(vm.integer, sizes)
        shape = tuple(next(given) if size == FREE else size for size in shape)
    return vm.allocate(ELEMENTS[element], shape)


def _filled(buffer: Array, value: Loaded) -> Array:
    array, is_splat = value
    if (is_splat and array.size) or array.size == 1:
        buffer[...] = array.flat[0]
    elif array.size == buffer.size:
        buffer[...] = array.reshape(buffer.shape)
    else:
        raise ExecutionError(f"{array.size} elements cannot fill the shape {list(buffer.shape)}")
    return buffer


def _on_stack(vm: State, buffer: Array) -> Array:
    frame = vm.frames[-1]
    if frame.stack is None:
        frame.stack = weakref.WeakValueDictionary()
    frame.stack[id(buffer)] = buffer
    return buffer


def alloc_heap(
    vm: State, _: int, element: str, shape: Shape, sizes: Sequence[int], result: int
) -> None:
    vm.locals[result] = _allocated(vm, element, shape, sizes)


def alloc_stack(
    vm: State, _: int, element: str, shape: Shape, sizes: Sequence[int], result: int
) -> None:
    vm.locals[result] = _on_stack(vm, _allocated(vm, element, shape, sizes))


def alloc_stack_init(
    vm: State,
    element: str,
    shape: Shape,
    sizes: Sequence[int],
    value: Loaded,
    result: int,
) -> None:
    vm.locals[result] = _on_stack(vm, _filled(_allocated(vm, element, shape, sizes), value))


def alloc_static(vm: State, shape: Shape, value: Loaded, result: int) -> None:
    frame, statics = vm.frames[-1], vm.image.statics
    place = vm.image.routines.index(frame.routine), frame.next
    if place not in statics:
        statics[place] = _filled(vm.allocate(value.array.dtype, shape), value)
    vm.locals[result] = statics[place]


def discard(vm: State, local: int) -> None:
    vm.locals[local] = None


def _store(vm: State, dst: int, numbers: Sequence[int]) -> None:
    target = vm.writable(dst)
    check_room(dst, target, len(numbers), INT32.itemsize)
    if any(number >= 2**31 for number in numbers):
        raise ExecutionError(f"{max(numbers)} does not fit in i32")
    target.view(INT32).reshape(-1)[:] = numbers


def _axis(array: Array, axis: int) -> int:
    if not -array.ndim <= axis < array.ndim:
        raise ExecutionError(f"the shape {list(array.shape)} has no axis {axis}")
    return axis % array.ndim


def rank(vm: State, src: int, dst: int) -> None:
    _store(vm, dst, [vm.read(src).ndim])


def dim(vm: State, axis: int, src: int, dst: int) -> None:
    array = vm.read(src)
    _store(vm, dst, [array.shape[_axis(array, axis)]])


def shape(vm: State, src: int, dst: int) -> None:
    _store(vm, dst, vm.read(src).shape)


def length(vm: State, src: int, dst: int) -> None:
    _store(vm, dst, [vm.read(src).size])


def _box(array: Array, starts: Shape, lengths: Shape) -> Array:
    if len(starts) == len(lengths) == array.ndim:
        sides = [
            slice(start, start + count)
            for start, count, size in zip(starts, lengths, array.shape, strict=True)
            if 0 <= start <= start + count <= size
        ]
        if len(sides) == array.ndim:
            return array[tuple(sides)] if sides else array
    raise ExecutionError(
        f"a box of size {list(lengths)} at {list(starts)} "
        f"does not lie within the shape {list(array.shape)}"
    )


def static_slice(vm: State, src: int, starts: Shape, lengths: Shape, result: int) -> None:
    array = vm.read(src)
    view = _box(array, starts, lengths)
    if not view.flags.c_contiguous:
        raise ExecutionError(
            f"a box of size {list(lengths)} in the shape {list(array.shape)} is not contiguous"
        )
    vm.locals[result] = view


def dynamic_slice(vm: State, src: int, starts: int, lengths: int, result: int) -> None:
    static_slice(vm, src, vm.integers(starts), vm.integers(lengths), result)


def static_copy(
    vm: State, src: int, src_starts: Shape, dst: int, dst_starts: Shape, lengths: Shape
) -> None:
    source, target = vm.read(src), vm.writable(dst)
    if source.itemsize != target.itemsize:
        raise ExecutionError(f"%{src} has {described(source)}, but %{dst} {described(target)}")
    _box(target, dst_starts, lengths)[...] = _box(source, src_starts, lengths).view(target.dtype)


def dynamic_copy(
    vm: State, src: int, src_starts: int, dst: int, dst_starts: int, lengths: int
) -> None:
    static_copy(
        vm, src, vm.integers(src_starts), dst, vm.integers(dst_starts), vm.integers(lengths)
    )


def clone(vm: State, src: int, result: int) -> None:
    vm.locals[result] = _copy_of(vm, vm.read(src))


def split(vm: State, axis: int, src: int, results: Sequence[int]) -> None:
    array = vm.read(src)
    axis = _axis(array, axis)
    if not results or array.shape[axis] % len(results):
        raise ExecutionError(f"an axis of {array.shape[axis]} has no {len(results)} equal parts")
    vm.reserve(array.nbytes)
    for result, part in zip(results, np.split(array, len(results), axis), strict=True):
        vm.locals[result] = part.copy()


def assign(vm: State, src: int, result: int) -> None:
    vm.locals[result] = vm.locals[src]


def cond_assign(vm: State, condition: int, a: int, b: int, result: int) -> None:
    vm.locals[result] = vm.locals[a if vm.is_true(condition) else b]


def reshaped(array: Array, shape: Shape) -> Array:
    check_shape(shape)
    if math.prod(shape) != array.size:
        raise ExecutionError(f"{array.size} elements cannot have the shape {list(shape)}")
    return array.reshape(shape)


def reshape(vm: State, src: int, shape: int, result: int) -> None:
    vm.locals[result] = reshaped(vm.read(src), vm.integers(shape))
