"""Makes a Python function of a model's machine code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np

from nnkiln.errors import ExecutionError
from nnkiln.ir.sizes import CACHE_LINE, rounded_up
from nnkiln.ir.types import Array
from nnkiln.targets.native.code.builder import WORD
from nnkiln.targets.native.runtime.entry import Header, Tensor, addresses, entry_code
from nnkiln.targets.native.runtime.loader import Loaded, load
from nnkiln.targets.native.runtime.memory import aligned_bytes
from nnkiln.targets.native.runtime.pool import pool_for
from nnkiln.targets.native.runtime.watch import watch_words
from nnkiln.targets.program import Binary

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Words(np.ndarray[Any, Any]):
    """The entry's `self`. It keeps alive all that its words point to."""

    referents: object


@cache
def _definition() -> int:
    """It is never freed: a function reads it as it dies, which may be after its `self` has."""
    entry = entry_code()
    definition = _MethodDefinition(b"run", entry.address, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, entry)))
    return ctypes.addressof(definition)


def bind(
    binary: Binary,
    variables: Sequence[Array],
    code: Loaded | None = None,
    borrowed: Sequence[Array] = (),
) -> Callable[..., Any]:
    """`code` is the binary's, if it is loaded already. It finds `borrowed` from its own weights."""
    code = code or load(binary.objects, binary.symbol)
    inputs, outputs, threads = binary.inputs, binary.outputs, binary.threads
    weights = (binary.weights, *borrowed)
    arena_bytes, failures = binary.arena_bytes, binary.failures
    tensors = [*inputs, *outputs]
    shapes = [np.array(tensor.shape, np.intp) for tensor in tensors]
    fixed = [array.ctypes.data for array in variables]
    if threads > 1:
        fixed.append(pool_for(threads))
    if binary.polls:
        fixed.append(watch_words().ctypes.data)
    arena_offset = rounded_up((1 + len(tensors) + len(fixed)) * WORD, CACHE_LINE)
    workspaces: list[Array] = []

    def new_workspace() -> int:
        workspace = aligned_bytes(arena_offset + arena_bytes)
        io = workspace[WORD:arena_offset].view(np.uintp)
        io[len(tensors) :][: len(fixed)] = fixed
        workspaces.append(workspace)
        return workspace.ctypes.data

    def fail(status: int) -> NoReturn:
        raise ExecutionError(failures[status - 1])

    header = addresses() | {
        Header.RUN: code.address,
        Header.WEIGHTS: weights[0].ctypes.data,
        Header.INPUTS: len(inputs),
        Header.OUTPUTS: len(outputs),
        Header.RELEASES_GIL: binary.releases_gil,
        Header.IDLE_WORKSPACE: 0,
        Header.ARENA_OFFSET: arena_offset,
        Header.NEW_WORKSPACE: id(new_workspace),
        Header.FAIL: id(fail),
    }
    numbers = [header[field] for field in Header]
    for tensor, shape in zip(tensors, shapes, strict=True):
        fields = {
            Tensor.DTYPE: id(tensor.dtype),
            Tensor.TYPE_NUMBER: tensor.dtype.num,
            Tensor.RANK: len(shape),
            Tensor.SHAPE: shape.ctypes.data,
        }
        numbers += [fields[field] for field in Tensor]

    words = np.array(numbers, np.uintp).view(_Words)
    arrays = (weights, variables, shapes)
    words.referents = (code, arrays, tensors, new_workspace, fail)
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., Any] = new_function(_definition(), words, None)
    return function
