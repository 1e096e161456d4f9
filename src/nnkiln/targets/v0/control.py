"""Executes calls, branches and the instructions for the debugger."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.ir.types import Array
from nnkiln.targets.machine import Event
from nnkiln.targets.v0.container import Function, Type
from nnkiln.targets.v0.operands import ELEMENTS
from nnkiln.targets.v0.state import State, as_declared, fits, owner

Locals: TypeAlias = Sequence[int]
Pairs: TypeAlias = Sequence[tuple[int, int]]


def call_problem(callee: Function, arguments: Locals, results: Locals) -> str | None:
    if (len(arguments), len(results)) == (len(callee.inputs), len(callee.results)):
        return None
    return (
        f"{callee.name!r} has {len(callee.inputs)} inputs and {len(callee.results)} results, "
        f"but the call has {len(arguments)} and {len(results)}"
    )


def call(vm: State, function: int, arguments: Locals, results: Locals) -> None:
    vm.enter(vm.image.routines[function], [vm.locals[local] for local in arguments], results)


def call_indirect(vm: State, _: str, callee: int, arguments: Locals, results: Locals) -> None:
    index, routines = vm.integer(callee), vm.image.routines
    if not 0 <= index < len(routines) or not routines[index].steps:
        raise ExecutionError(f"%{callee} is {index}, which is no function with code")
    if problem := call_problem(routines[index].function, arguments, results):
        raise ExecutionError(problem)
    call(vm, index, arguments, results)


def call_import(vm: State, ordinal: int, arguments: Locals, results: Locals) -> None:
    imported = vm.image.imports[ordinal].function
    what = f"the import {imported.name!r}"
    if imported.name not in vm.image.hosts:
        raise ExecutionError(f"{what} is not bound to a Python function")
    vm.reserve(sum(vm.read(local).nbytes for local in arguments))
    given = [
        as_declared(vm.locals[local], declared, f"input {index} of {what}")
        for index, (local, declared) in enumerate(zip(arguments, imported.inputs, strict=True))
    ]
    try:
        found = vm.image.hosts[imported.name](*given)
        several = found if isinstance(found, tuple) else () if found is None else (found,)
        arrays = [np.asarray(each) for each in several]
    except Exception as error:
        raise ExecutionError(f"{what} failed with {error!r}") from error
    if len(arrays) != len(results):
        raise ExecutionError(f"{what} must give {len(results)} results, not {len(arrays)}")
    for local, array, declared in zip(results, arrays, imported.results, strict=True):
        vm.locals[local] = _received(vm, array, declared, what)


def _received(vm: State, array: Array, declared: Type, what: str) -> Array:
    dtype = ELEMENTS[declared.element]
    if array.dtype.kind not in f"biu{dtype.kind}" or not fits(array.shape, declared.shape):
        raise ExecutionError(f"{what} must give {declared}, not {array.dtype}{list(array.shape)}")
    if dtype.kind == "i" and array.size:
        half = 1 << (8 * dtype.itemsize - 1)
        for end in (int(array.min()), int(array.max())):
            if not -half <= end < 2 * half:  # It may be meant as signed or as unsigned.
                raise ExecutionError(f"{what} gave {end}, which does not fit in {declared.element}")
    buffer = vm.allocate(dtype, array.shape)
    buffer[...] = array
    return buffer


def return_(vm: State, values: Locals) -> None:
    frame = vm.frames[-1]
    arrays = [frame.locals[local] for local in values]
    for local, array in zip(values, arrays, strict=True):
        if frame.stack and array is not None and id(owner(array)) in frame.stack:
            raise ExecutionError(f"%{local} is on the stack, and cannot outlive its frame")
    if len(vm.frames) == 1:
        declared = zip(values, frame.routine.function.results, strict=True)
        vm.reserve(sum(array.nbytes for array in arrays if array is not None))
        vm.returned = [
            as_declared(frame.locals[n], each, f"the result %{n}") for n, each in declared
        ]
        vm.frames.pop()
        return
    vm.frames.pop()
    vm.locals = vm.frames[-1].locals
    for local, array in zip(frame.results, arrays, strict=True):
        vm.locals[local] = array


def branch(vm: State, target: int, pairs: Pairs) -> None:
    for source, destination in pairs:
        vm.locals[destination] = vm.locals[source]
    vm.frames[-1].next = target


def branch_if(vm: State, condition: int, *ways: Any) -> None:
    branch(vm, *(ways[:2] if vm.is_true(condition) else ways[2:]))


def trace(vm: State, value: int) -> Event:
    return Event("trace", vm.locals[value])


def break_if(vm: State, condition: int) -> Event | None:
    return Event("break") if vm.is_true(condition) else None


def break_(vm: State) -> Event:
    return Event("break")
