"""Long runs, and what the process holds before and after them. For Linux with glibc."""

import ctypes
import gc
import mmap
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array

import nnkiln
from support.tflite_models import Operator, Subgraph, Tensor, const, model


class Holdings(NamedTuple):
    heap_bytes: int
    resident_bytes: int
    python_blocks: int
    mappings: int
    descriptors: int
    threads: int

    def since(self, before):
        return Holdings(*(now - then for now, then in zip(self, before, strict=True)))


class _Mallinfo(ctypes.Structure):
    _fields_ = (
        ("_", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("___", ctypes.c_size_t * 2),
    )


def can_measure():
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "mallinfo2")


def holdings():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    gc.collect()
    heap, own = mallinfo(), Path("/proc/self")
    return Holdings(
        heap.mapped + heap.in_use,
        int((own / "statm").read_text().split()[1]) * mmap.PAGESIZE,
        sys.getallocatedblocks(),
        len((own / "maps").read_text().splitlines()),
        len(list((own / "fd").iterdir())),
        len(list((own / "task").iterdir())),
    )


def _settle_interned_strings():
    """Python's table of them takes its due size only when its slots run out, in a step of
    megabytes. Every path uses up some slots, so the step could fall within a measurement."""
    for number in range(400_000):
        sys.intern(f"slot {number}")


def growth(action, warming, measured):
    """Over the numbers `measured`, after `warming` has filled what is filled once."""
    _settle_interned_strings()
    for number in warming:
        action(number)
    before = holdings()
    for number in measured:
        action(number)
    return holdings().since(before)


def lookup_model(table):
    """Rows of the table, for any count of indices. One that is out of range fails the run."""
    # Not through `onnx_models`: ONNX Runtime starts threads some seconds after its import.
    indices = helper.make_tensor_value_info("i", TensorProto.INT64, ["n"])
    rows = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    nodes, stored = [helper.make_node("Gather", ["w", "i"], ["y"])], from_array(table, "w")
    graph = helper.make_graph(nodes, "lookup", [indices], [rows], [stored])
    opsets = [helper.make_opsetid("", 22)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def counter_model(size):
    """Adds its input to a variable, and returns the sum."""
    x, old, new = (Tensor("float32", (size,)) for _ in range(3))

    def opened():
        handle = Tensor("resource")
        return handle, Operator("VAR_HANDLE", [], [handle], "VarHandle", {"shared_name": "total"})

    (handle, opening), (first, first_opening) = opened(), opened()
    zeroing = Operator("ASSIGN_VARIABLE", [first, const(np.zeros(size), "float32")], [])
    steps = [
        Operator("CALL_ONCE", [], [], "CallOnce", {"init_subgraph_index": 1}),
        opening,
        Operator("READ_VARIABLE", [handle], [old]),
        Operator("ADD", [old, x], [new]),
        Operator("ASSIGN_VARIABLE", [handle, new], []),
    ]
    return model(steps, [x], [new], [Subgraph([first_opening, zeroing], [], [])])


def mixed_calls():
    """A function that makes the call of that number: good, converted, refused or failing."""
    table = np.arange(32, dtype=np.float32).reshape(8, 4)
    run, count = nnkiln.compile(lookup_model(table)), nnkiln.compile(counter_model(4))
    good, longer, outside = np.int64([3]), np.int64([1, 2]), np.int64([8])

    def refused(error, *inputs):
        try:
            run(*inputs)
        except error:
            return True
        return False

    kinds = [
        lambda: run(good)[0, 0] == 12,
        lambda: refused(nnkiln.ExecutionError, outside),
        lambda: run([5])[0, 0] == 20,
        lambda: run(longer)[1, 0] == 8,
        lambda: run(good)[0, 1] == 13,
        lambda: refused(nnkiln.InputError, table),
        lambda: count(table[0])[3] == 3,
        lambda: count.reset() is None,
    ]

    def call(number):
        assert kinds[number % len(kinds)]()

    return call


def numbered_layer(number):
    """An int8 layer with sizes of its own, an input, and the exact result."""
    rng = np.random.default_rng(number)
    depth, width = 3 + number % 37, 2 + number // 37 % 41
    weights, x = (rng.integers(-9, 9, (rows, depth), np.int8) for rows in (width, 1))
    # A scale of 1/7 leaves no result near a tie.
    y = np.rint(x.astype(int) @ weights.T.astype(int) / 7).clip(-128, 127).astype(np.int8)
    operands = [Tensor("int8", x.shape, 1.0, 0), const(weights, scale=1.0, zero_point=0)]
    layer = Operator(
        "FULLY_CONNECTED", operands, [Tensor("int8", y.shape, 7.0, 0)], "FullyConnected"
    )
    return model([layer]), x, y


def compile_and_drop(number):
    data, x, y = numbered_layer(number)
    np.testing.assert_array_equal(nnkiln.compile(data)(x), y, strict=True)
