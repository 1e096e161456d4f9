"""Puts all that native code may touch between pages that fault.

Calls still come through the executable and the generated entry. Only the last step is diverted,
to a function that moves the tensors into guarded memory and runs the model's code there.
"""

import ctypes
import mmap
from dataclasses import replace

import numpy as np

from nnkiln.targets.native import compiling, linking
from nnkiln.targets.native.runtime.binding import bind

_MOAT = 16 << 20  # A stray index is rarely off by one only.
_FILL = 0xA5
_POISON = 0xFF  # a NaN in every float type
_SIGNATURE = ctypes.c_int, *[ctypes.c_void_p] * 3

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# Memory can touch the faulting pages at one end only. Cases take turns.
at_start = False


def install():
    linking.aligned_bytes = lambda size: _Fenced(size).bytes
    compiling.bind = _guarded_bind


class _Fenced:
    def __init__(self, size):
        usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            pages = mmap.mmap(-1, usable + 2 * _MOAT, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError from None
        whole = np.frombuffer(pages, np.uint8)
        for moat in (0, _MOAT + usable):
            assert _mprotect(whole.ctypes.data + moat, _MOAT, 0) == 0
        inside, start = whole[_MOAT : _MOAT + usable], 0 if at_start else usable - size
        self.bytes = inside[start : start + size]
        self.slack = inside[size:] if at_start else inside[:start]
        self.slack[:] = _FILL
        self.address = whole.ctypes.data + _MOAT + start


def _guarded_bind(binary, variables, code, *others, **options):
    sizes = [x.nbytes for x in (*binary.inputs, *binary.outputs, *variables)]
    tensors, arena = [_Fenced(size) for size in sizes], _Fenced(binary.arena_bytes)
    first_output, first_variable = len(binary.inputs), len(sizes) - len(variables)
    weights, raised = binary.weights.copy(), []
    run = ctypes.PYFUNCTYPE(*_SIGNATURE)(code.address)

    @ctypes.CFUNCTYPE(*_SIGNATURE)
    def diverted(weights_address, _, io):
        pointers = (ctypes.c_size_t * len(sizes)).from_address(io)
        homes = list(pointers)
        for memory, home, size in zip(tensors, homes, sizes, strict=True):
            ctypes.memmove(memory.address, home, size)
        for memory in (arena, *tensors[first_output:first_variable]):
            memory.bytes[:] = _POISON
        pointers[:] = [memory.address for memory in tensors]
        try:
            status = run(weights_address, arena.address, io)
        except BaseException as stop:  # A timeout or a signal. A callback cannot pass it on.
            status = 0
            raised.append(stop)
        pointers[:] = homes
        for position, (memory, home, size) in enumerate(zip(tensors, homes, sizes, strict=True)):
            if position >= first_output:
                ctypes.memmove(home, memory.address, size)
            elif memory.bytes.tobytes() != ctypes.string_at(home, size):
                raised.append(AssertionError("wrote to an input"))
        return status

    address = ctypes.cast(diverted, ctypes.c_void_p).value
    detour = replace(code, address=address, library=(code, diverted))
    call = bind(binary, variables, detour, *others, **options)

    def checked_call(*inputs):
        try:
            return call(*inputs)
        finally:
            assert np.array_equal(binary.weights, weights), "wrote to the weights"
            assert all((x.slack == _FILL).all() for x in (arena, *tensors)), "wrote beside a buffer"
            if raised:
                raise raised.pop()

    return checked_call
