"""The `METH_FASTCALL` function through which Python enters a model. ctypes would take longer than
a small model does.

One function serves all models. Its `self` is an array of words: a `Header`, and then for each
input and output a `Tensor`. It keeps `Program.call`'s contract.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import cache

import numpy as np

from nnkiln.ir.types import INT32, DType
from nnkiln.targets.native.code.builder import INDEX, POINTER, WORD, Function, Index, Reg
from nnkiln.targets.native.code.llvm_text import print_function, print_module
from nnkiln.targets.native.code.machine import host_machine, object_code
from nnkiln.targets.native.runtime.loader import Loaded, load, support_code
from nnkiln.targets.native.runtime.watch import STOPPED


class Header(IntEnum):
    RUN = 0  # the model's function
    WEIGHTS = auto()
    INPUTS = auto()  # how many
    OUTPUTS = auto()
    RELEASES_GIL = auto()
    # A workspace is a link to the next idle one, the `io` pointers, and then the arena.
    IDLE_WORKSPACE = auto()
    ARENA_OFFSET = auto()
    NEW_WORKSPACE = auto()  # a Python function that returns an address
    FAIL = auto()  # a Python function that raises the error for a status
    # From Python and NumPy, by the names that `addresses` looks up
    NOT_IMPLEMENTED = auto()
    PyArray_Type = auto()
    PyArray_New = auto()
    PyArray_EquivTypes = auto()
    Py_IncRef = auto()
    Py_DecRef = auto()
    PyEval_SaveThread = auto()
    PyEval_RestoreThread = auto()
    PyLong_AsVoidPtr = auto()
    PyLong_FromLong = auto()
    PyObject_CallNoArgs = auto()
    PyObject_CallOneArg = auto()
    PyTuple_New = auto()
    PyTuple_SetItem = auto()


class Tensor(IntEnum):
    DTYPE = 0  # the object
    TYPE_NUMBER = auto()
    RANK = auto()
    SHAPE = auto()  # a pointer to the sizes


# Positions in NumPy's table of C functions, which are part of its stable interface.
_NUMPY_API = {Header.PyArray_Type: 2, Header.PyArray_New: 93, Header.PyArray_EquivTypes: 182}
# Offsets in an object, and in an ndarray.
_TYPE = object.__basicsize__ - WORD
_DATA, _RANK, _SHAPE, _, _, _DTYPE, _FLAGS = (object.__basicsize__ + i * WORD for i in range(7))
_CONTIGUOUS_AND_ALIGNED = 0x101


@cache
def addresses() -> dict[Header, int]:
    """The words of the header that are the same for every model."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    found = {field: table[position] for field, position in _NUMPY_API.items()}
    for field in Header:
        if field.name.startswith("Py") and field not in found:
            found[field] = ctypes.cast(getattr(ctypes.pythonapi, field.name), ctypes.c_void_p).value
    return found | {Header.NOT_IMPLEMENTED: id(NotImplemented)}


@cache
def entry_code() -> Loaded:
    def compile_it() -> bytes:
        text = print_module([print_function(_Entry().function(), "enter")])
        return object_code(text, host_machine())

    return load([support_code("entry", compile_it)], "enter")


class _Entry:
    """Workspaces are taken and given back while the GIL is held, so they need no lock."""

    def __init__(self) -> None:
        self.f = Function(POINTER)
        own, self.arguments = self.f.parameter(POINTER), self.f.parameter(POINTER)
        self.given = self.f.parameter(INDEX)
        self.words = self.f.load(own, _DATA, POINTER)
        self.null = self.f.literal(0, POINTER)

    def function(self) -> Function:
        f, inputs = self.f, self.header(Header.INPUTS, INDEX)
        self.decline_unless(self.given.equals(inputs))
        with f.loop(inputs.index) as position:
            self.check_input(position)
        workspace = self.take_workspace()
        io = f.address(workspace, WORD)
        with f.loop(inputs.index) as position:
            array = f.load(self.arguments, position * WORD, POINTER)
            f.store(io, position * WORD, f.load(array, _DATA, POINTER))
        result = self.new_outputs(workspace, io, inputs.index)
        status = self.run(workspace, io)
        self.give_back(workspace)
        with f.when(status.equals(STOPPED)):
            self.python(Header.Py_DecRef, result)
            f.return_(self.null)
        with f.when(status > 0):
            self.python(Header.Py_DecRef, result)
            number = self.python(Header.PyLong_FromLong, status.to(INDEX))
            self.python(Header.PyObject_CallOneArg, self.header(Header.FAIL), number)
            self.python(Header.Py_DecRef, number)
            f.return_(self.null)
        f.return_(result)
        return f

    def header(self, field: Header, dtype: DType = POINTER) -> Reg:
        return self.f.load(self.words, field * WORD, dtype)

    def tensor(self, position: Index, field: Tensor, dtype: DType = POINTER) -> Reg:
        return self.f.load(self.words, (position * len(Tensor) + len(Header) + field) * WORD, dtype)

    def python(self, function: Header, *arguments: Reg, result: DType = POINTER) -> Reg:
        return self.f.call(self.header(function), result, *arguments)

    def decline_unless(self, condition: Reg) -> None:
        with self.f.when(~condition):
            self.python(Header.Py_IncRef, self.header(Header.NOT_IMPLEMENTED))
            self.f.return_(self.header(Header.NOT_IMPLEMENTED))

    def check_input(self, position: Index) -> None:
        f, array = self.f, self.f.load(self.arguments, position * WORD, POINTER)
        self.decline_unless(f.load(array, _TYPE, POINTER).equals(self.header(Header.PyArray_Type)))
        rank = self.tensor(position, Tensor.RANK, INDEX)
        flags = f.load(array, _FLAGS, INT32) & _CONTIGUOUS_AND_ALIGNED
        same_rank = f.load(array, _RANK, INT32).to(INDEX).equals(rank)
        self.decline_unless(same_rank & flags.equals(_CONTIGUOUS_AND_ALIGNED))
        dtypes = f.load(array, _DTYPE, POINTER), self.tensor(position, Tensor.DTYPE)
        with f.when(~dtypes[0].equals(dtypes[1])):
            same = self.python(Header.PyArray_EquivTypes, *dtypes, result=np.dtype(np.uint8))
            self.decline_unless(same > 0)
        shapes = f.load(array, _SHAPE, POINTER), self.tensor(position, Tensor.SHAPE)
        with f.loop(rank.index) as axis:
            given, wanted = (f.load(shape, axis * WORD, INDEX) for shape in shapes)
            self.decline_unless(given.equals(wanted))

    def take_workspace(self) -> Reg:
        f = self.f
        workspace = f.variable(self.header(Header.IDLE_WORKSPACE))
        with f.when(workspace.get().equals(self.null)):
            address = self.python(Header.PyObject_CallNoArgs, self.header(Header.NEW_WORKSPACE))
            with f.when(address.equals(self.null)):
                f.return_(self.null)
            workspace.set(self.python(Header.PyLong_AsVoidPtr, address))
            self.python(Header.Py_DecRef, address)
            # Other threads may have given theirs back while Python ran.
            f.store(workspace.get(), 0, self.header(Header.IDLE_WORKSPACE))
        f.store(self.words, Header.IDLE_WORKSPACE * WORD, f.load(workspace.get(), 0, POINTER))
        return workspace.get()

    def give_back(self, workspace: Reg) -> None:
        self.f.store(workspace, 0, self.header(Header.IDLE_WORKSPACE))
        self.f.store(self.words, Header.IDLE_WORKSPACE * WORD, workspace)

    def new_outputs(self, workspace: Reg, io: Reg, first: Index) -> Reg:
        f, count = self.f, self.header(Header.OUTPUTS, INDEX)
        result, single, zero = f.variable(self.null), count.equals(1), f.literal(0, INT32)

        def give_up_if_null(created: Reg) -> None:
            with f.when(created.equals(self.null)):
                self.python(Header.Py_DecRef, result.get())
                self.give_back(workspace)
                f.return_(self.null)

        with f.when(~single):
            result.set(self.python(Header.PyTuple_New, count))
            give_up_if_null(result.get())
        with f.loop(count.index) as output:
            position = first + output
            rank, number = (
                self.tensor(position, n, INT32) for n in (Tensor.RANK, Tensor.TYPE_NUMBER)
            )
            kind, shape = self.header(Header.PyArray_Type), self.tensor(position, Tensor.SHAPE)
            defaults = (self.null, self.null, zero, zero, self.null)
            array = self.python(Header.PyArray_New, kind, rank, shape, number, *defaults)
            give_up_if_null(array)
            f.store(io, position * WORD, f.load(array, _DATA, POINTER))
            with f.when(single):
                result.set(array)
            with f.when(~single):
                self.python(Header.PyTuple_SetItem, result.get(), f.compute(output), array)
        return result.get()

    @contextmanager
    def default_float_mode(self) -> Iterator[None]:
        """Some integers are computed in floats, and a trap would end the process."""
        from nnkiln.targets.native.processors import host  # A start from the cache needs none.

        mode = host().float_mode
        assert mode
        callers = mode.get(self.f)
        is_odd = ~(callers & ~mode.flags).equals(mode.default)
        with self.f.when(is_odd):
            mode.set(self.f.literal(mode.default, mode.dtype))
        yield
        with self.f.when(is_odd):
            mode.set(callers)

    def run(self, workspace: Reg, io: Reg) -> Reg:
        f, releases = self.f, self.header(Header.RELEASES_GIL, INDEX) > 0
        thread = f.variable(self.null)
        with f.when(releases):
            thread.set(self.python(Header.PyEval_SaveThread))
        arena = f.address(workspace, self.header(Header.ARENA_OFFSET, INDEX).index)
        with self.default_float_mode():
            status = f.call(self.header(Header.RUN), INT32, self.header(Header.WEIGHTS), arena, io)
        with f.when(releases):
            self.python(Header.PyEval_RestoreThread, thread.get())
        return status
