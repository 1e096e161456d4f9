"""The records of program.json, with the type of each field checked as it is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nnkiln.errors import FormatError, UnsupportedError, within
from nnkiln.ir.types import DType, Shape
from nnkiln.targets.ascend.tiles import DTYPES

T = TypeVar("T")

_KINDS = {int: "an integer", str: "a string", list: "a list", dict: "an object"}
_MOST_AXES = 8
_LARGEST = 1 << 48
# fmt: off
_TYPES = {0: "i4", 1: "i8", 2: "i16", 3: "i32", 4: "i64", 6: "f16", 7: "f32", 8: "bf16", 11: "u8",
          12: "u16", 13: "u32", 14: "u64", 15: "bool", 17: "e5m2", 18: "e4m3", 19: "e8m0"}
# fmt: on
_MEMORIES = {0: "UB", 1: "L1", 2: "L0A", 3: "L0B", 4: "L0C", 12: "BT", 15: "GM"}


@dataclass(frozen=True, slots=True)
class Value:
    """One of PyPTO's tensors: a box in a buffer."""

    memory: str
    span: Shape  # the buffer's first byte on chip, and the one after its last
    dtype: DType
    shape: Shape  # the valid part
    offset: Shape
    room: Shape  # the buffer's shape; a size known only at run time is negative
    buffer: int
    name: str
    is_nz: bool


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    number: int
    hash: str
    operations: Sequence[Any]
    values: Mapping[int, Value]
    inputs: frozenset[int]
    outputs: frozenset[int]

    def operands(self, operation: Any, key: str) -> list[Value]:
        return [looked_up(self.values, each, "tensor") for each in integers(operation, key)]


def field(record: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(record, dict):
        raise FormatError(f"what should be an object with {key!r} is {record!r:.40}")
    value = record.get(key, default)
    if value is None:
        raise FormatError(f"an object lacks {key!r}")
    if type(value) is not kind:
        raise FormatError(f"{key!r} must be {_KINDS[kind]}, not {value!r:.40}")
    return value


def integers(record: Any, key: str, default: list[int] | None = None) -> Shape:
    values = field(record, key, list, default)
    if not all(is_integer(value) for value in values):
        raise FormatError(f"{key!r} must list integers of under 48 bits, not {values!r:.60}")
    return tuple(values)


def is_integer(value: Any) -> bool:
    return type(value) is int and abs(value) < _LARGEST


def looked_up(table: Mapping[int, T], number: Any, what: str) -> T:
    if not is_integer(number) or number not in table:
        raise FormatError(f"there is no {what} with the number {number!r:.40}")
    return table[number]


def read_function(record: Any) -> Function:
    name = field(record, "func_magicname", str)
    with within(f"function {name!r}"):
        buffers = {field(raw, "rawmagic", int): raw for raw in field(record, "rawtensors", list)}
        tensors = {field(each, "magic", int): each for each in field(record, "tensors", list)}
        values = {}
        for number, tensor in tensors.items():
            with within(f"tensor {number}"):
                raw = looked_up(buffers, field(tensor, "rawtensor", int), "raw tensor")
                values[number] = _read_value(tensor, raw)
        inputs, outputs = (
            frozenset(
                values[number].buffer
                for number, tensor in tensors.items()
                if field(tensor, "nodetype", int, 0) == node_type
            )
            for node_type in (1, 2)
        )
        number, digest = field(record, "funcmagic", int), field(record, "hash", str)
        operations = field(record, "operations", list)
        return Function(name, number, digest, operations, values, inputs, outputs)


def _read_value(tensor: Any, raw: Any) -> Value:
    memory, dtype = field(field(tensor, "mem_type", dict), "tobe", int), field(raw, "datatype", int)
    for what, number, known in (("memory", memory, _MEMORIES), ("type", dtype, _TYPES)):
        if number not in known:
            raise UnsupportedError(f"PyPTO's {what} number {number} is not known")
    room = integers(raw, "rawshape")
    shape = integers(tensor, "validshape", []) or integers(tensor, "shape")
    offset, span = integers(tensor, "offset"), integers(tensor, "mem_range")
    if not 0 < len(room) == len(shape) == len(offset) <= _MOST_AXES:
        raise FormatError(f"its shapes and offset must have one rank, of 1 to {_MOST_AXES}")
    if len(span) != 2:
        raise FormatError(f"'mem_range' must have a start and an end, not {len(span)} entries")
    # A reshaped buffer has a record of its own, which names the original.
    buffer = field(raw, "actual_rawmagic", int, raw["rawmagic"])
    name, is_nz = field(raw, "symbol", str, ""), field(raw, "format", int, 0) == 1
    return Value(
        _MEMORIES[memory], span, DTYPES[_TYPES[dtype]], shape, offset, room, buffer, name, is_nz
    )


def constant(expression: Any) -> int | None:
    """None for what is known only at run time, such as a multiple of a loop's index."""
    match expression:
        case [0, int(value)] if is_integer(value):
            return value
        case [1 | 2, *_]:
            return None
    raise FormatError(f"{expression!r:.40} is neither a constant, a symbol nor an expression")
