"""The kinds of operand, each known by its letter in an opcode's signature."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.types import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    Array,
    DType,
    Shape,
)
from nnkiln.targets.bytecode.encoding import (
    I32,
    U32,
    Cursor,
    Kind,
    branch_target,
    choice,
    counted,
    integer,
    parse_float,
    record,
    show_float,
)
from nnkiln.targets.tokens import Line

MOST_RANK = 5
MOST_LOCALS = 1 << 16

ELEMENTS: dict[str, DType] = {
    "i8": INT8,
    "i16": INT16,
    "i32": INT32,
    "i64": INT64,
    "f16": FLOAT16,
    "f32": FLOAT32,
    "f64": FLOAT64,
}
_SIZELESS = {
    0x80: "device",
    0x81: "command_buffer",
    0x82: "event",
    0x83: "semaphore",
    0x84: "fence",
    0xFF: "opaque",
}

INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
FLOAT_PREDICATES = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)
ORIGINAL_FLOAT_PREDICATES = ("oeq", "ogt", "oge", "olt", "ole", "une")

_TYPE = choice("type", dict(enumerate(ELEMENTS)) | _SIZELESS)
_ENCODING = choice("encoding", ("dense", "splat"))
_INTEGERS = counted(I32)


def element_of(dtype: DType) -> str:
    """The machine's type for these bits. It has neither booleans nor unsigned types."""
    return f"{'f' if dtype in (FLOAT16, FLOAT32, FLOAT64) else 'i'}{8 * dtype.itemsize}"


@dataclass(frozen=True, slots=True)
class Constant:
    """`data` has every element, or one for a splat. Text may name a `block` that holds it."""

    element: str
    shape: Shape
    data: bytes | memoryview = field(repr=False)
    splat: bool = False
    block: str = ""

    @staticmethod
    def of(array: Array) -> Constant:
        return Constant(element_of(array.dtype), array.shape, array.tobytes())

    def values(self) -> Array:
        """The stored elements, on one axis."""
        return np.frombuffer(self.data, ELEMENTS[self.element])


def _stored_size(element: str, shape: Shape, splat: bool) -> int:
    if element not in ELEMENTS:
        raise FormatError(f"a constant cannot be of the type {element}")
    if any(size < 0 for size in shape):
        raise FormatError(f"a constant cannot have the shape {list(shape)}")
    return ELEMENTS[element].itemsize * (1 if splat else math.prod(shape))


def _read_constant(at: Cursor) -> Constant:
    element, shape, splat = _TYPE.read(at), _INTEGERS.read(at), _ENCODING.read(at) == "splat"
    return Constant(element, shape, at.take(_stored_size(element, shape, splat)), splat)


def _write_constant(value: Constant) -> bytes:
    head = _TYPE.write(value.element) + _INTEGERS.write(value.shape) + bytes([value.splat])
    size = _stored_size(value.element, value.shape, value.splat)
    if len(value.data) != size:
        width = ELEMENTS[value.element].itemsize
        raise FormatError(
            f"{value.element}{list(value.shape)} needs {size // width} elements, "
            f"but has {len(value.data) / width:.12g}"
        )
    return head + value.data


def _show_constant(value: Constant) -> str:
    head = f"{value.element}{_INTEGERS.show(value.shape)}"
    if value.block:
        return f"{head} data {value.block}"
    numbers = ", ".join(map(show_float if value.element[0] == "f" else str, value.values()))
    return f"{head} splat {numbers}" if value.splat else f"{head} {{{numbers}}}"


def _parse_constant(line: Line) -> Constant:
    element = line.choice({name: name for name in ELEMENTS}, "the type of a constant")
    shape, dtype = _INTEGERS.parse(line), ELEMENTS[element]
    if line.skip("data"):
        return Constant(element, shape, b"", block=line.take("the name of a data block"))
    if line.skip("splat"):
        return Constant(element, shape, _parse_element(line, dtype), splat=True)
    data = b"".join(_parse_element(line, dtype) for _ in line.items("{", "}"))
    return Constant(element, shape, data)


def _parse_element(line: Line, dtype: DType) -> bytes:
    """An integer may be written signed or unsigned."""
    if dtype.kind == "f":
        return parse_float(line, dtype.type).tobytes()
    number = line.integer()
    try:
        return number.to_bytes(dtype.itemsize, "little", signed=number < 0)
    except OverflowError:
        raise FormatError(f"the number does not fit in {element_of(dtype)}") from None


_LOCAL = integer("local", "<H", "%")

KINDS: dict[str, Kind] = {
    "s": _LOCAL,
    "o": _LOCAL,
    "r": _LOCAL,
    "S": counted(_LOCAL),
    "R": counted(_LOCAL),
    "T": counted(record("pair of locals", _LOCAL, _LOCAL)),
    "b": branch_target(U32, "start"),
    "f": U32,
    "F": U32,
    "t": _TYPE,
    "i": I32,
    "I": _INTEGERS,
    "p": choice("predicate", INTEGER_PREDICATES),
    "P": choice("predicate", FLOAT_PREDICATES),
    "c": Kind("constant", _read_constant, _write_constant, _show_constant, _parse_constant),
}
