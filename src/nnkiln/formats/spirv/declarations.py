"""The types and constants of a module that is being read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.formats.spirv.binary import Binary, Statement
from nnkiln.formats.spirv.opcodes import ELEMENTS, MOST_WORDS, OPCODES, dtype_named
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import BOOL, Array, DType, TensorType, is_integer

# Far above the 6 of TOSA's usual level, and within what NumPy can hold.
_HIGHEST_RANK = 32

# Nothing here can specialise a constant, so a specialisation constant has its default value.
_TRUE = ("OpConstantTrue", "OpSpecConstantTrue")
_ZERO = ("OpConstantFalse", "OpSpecConstantFalse", "OpConstantNull")
_NUMBER = ("OpConstant", "OpSpecConstant")
_COMPOSITE = ("OpConstantComposite", "OpSpecConstantComposite")
_REPLICATED = ("OpConstantCompositeReplicateEXT", "OpSpecConstantCompositeReplicateEXT")
CONSTANT_OPS = (*_TRUE, *_ZERO, *_NUMBER, *_COMPOSITE, *_REPLICATED)
TYPE_OPS = tuple(name for name in OPCODES if name.startswith("OpType"))

# The words of a constant instruction.
_TYPE, _CONTENT = 1, 3


@dataclass(frozen=True, slots=True)
class Compound:
    """A structure, a pointer, or a graph with its `inputs` first among the members."""

    op: str
    members: tuple[Type, ...] = ()
    inputs: int = 0

    def __str__(self) -> str:
        names = [str(member) for member in self.members]
        if self.op == "OpTypeGraphARM":
            return f"({', '.join(names[: self.inputs])}) -> ({', '.join(names[self.inputs :])})"
        return f"({', '.join(names)})" if self.op == "OpTypeStruct" else "*" + "".join(names)


# A scalar is a tensor of rank 0, which SPIR-V lacks, and an array of scalars one of rank 1.
Type: TypeAlias = TensorType | Compound


class Allowance:
    """Bounds the work that one file can cause: a few words can describe a vast constant."""

    def __init__(self, file_size: int) -> None:
        self._most = 2**24 + 4 * file_size
        self._spent = 0

    def spend(self, count: int, place: str) -> None:
        self._spent += count
        if self._spent > self._most:
            raise UnsupportedError(f"{place}: the file unfolds to more than {self._most:,} values")


class Declarations:
    """Types are read in order, so none can depend on itself. Constants are read when asked for."""

    def __init__(self, binary: Binary, allowance: Allowance) -> None:
        self.binary = binary
        self._allowance = allowance
        self._types: dict[int, Type] = {}
        self._constants: dict[int, Array] = {}
        for statement in binary.statements(TYPE_OPS):
            self._types[statement["result"]] = self._declared(statement)

    def type(self, id: int, user: Statement) -> Type:
        if id not in self._types:
            raise user.damaged(f"%{id} is not a type that has been declared")
        return self._types[id]

    def tensor_type(self, id: int, user: Statement) -> TensorType:
        """Or that of a scalar."""
        found = self.type(id, user)
        if not isinstance(found, TensorType):
            raise user.damaged(f"%{id} is neither a tensor's type nor a scalar's")
        return found

    def constant(self, id: int, user: Statement) -> Array:
        if id not in self._constants:
            statement = self.binary.definition(id, user)
            if statement.op not in CONSTANT_OPS:
                raise user.damaged(f"%{id} must be a constant, but is an {statement.op}")
            self._constants[id] = self._unfolded(statement)
        return self._constants[id]

    def integers(self, id: int, user: Statement) -> tuple[int, ...]:
        return short_list(self.constant(id, user), id, user)

    def integer(self, id: int, user: Statement) -> int:
        value = self.constant(id, user)
        if value.ndim or not is_integer(value.dtype):
            found = TensorType(value.dtype, value.shape)
            raise user.damaged(f"%{id} must be an integer, but is {found}")
        return int(value)

    def _declared(self, statement: Statement) -> Type:
        match statement.op:
            case "OpTypeTensorARM":
                if statement["shape"] is None:
                    raise statement.unsupported("a tensor's shape is not known before it runs")
                sizes = self.integers(statement["shape"], statement)
                rank = self.integer(statement["rank"], statement)
                if len(sizes) != rank or rank > _HIGHEST_RANK:
                    raise statement.damaged(f"the rank is {rank}, with {len(sizes)} sizes")
                return self._shaped(statement, sizes)
            case "OpTypeArray":
                return self._shaped(statement, (self.integer(statement["length"], statement),))
            case "OpTypeStruct":
                return self._compound(statement, statement["members"])
            case "OpTypePointer":
                return self._compound(statement, (statement["pointee"],))
            case "OpTypeGraphARM":
                return self._compound(statement, statement["types"], statement["inputs"])
            case "OpTypeVoid":
                return Compound("OpTypeStruct")
        return TensorType(_element(statement), ())

    def _shaped(self, statement: Statement, shape: tuple[int, ...]) -> TensorType:
        element = self.tensor_type(statement["element"], statement)
        if element.shape:
            raise statement.unsupported(f"its elements are {element}, and not scalars")
        if min(shape) < 1:
            raise statement.damaged(f"its sizes must be positive, but are {list(shape)}")
        return TensorType(element.dtype, shape)

    def _compound(self, statement: Statement, ids: tuple[int, ...], inputs: int = 0) -> Compound:
        return Compound(statement.op, tuple(self.tensor_type(id, statement) for id in ids), inputs)

    def _unfolded(self, statement: Statement) -> Array:
        """Follows all the parts of a constant at once, an axis at a time."""
        tensor = self.tensor_type(statement["type"], statement)
        self._allowance.spend(tensor.size, statement.place)
        offsets = np.array([statement.offset], np.uint32)
        followed = []
        for axis in range(len(tensor.shape)):
            whole = TensorType(tensor.dtype, tensor.shape[axis:])
            offsets = self._parts(offsets.ravel(), whole, statement)
            followed.append(offsets.shape[1])
        scalars = self._scalars(offsets.ravel(), tensor.dtype, statement)
        return np.broadcast_to(scalars.reshape(followed), tensor.shape).copy()

    def _parts(self, offsets: Array, whole: TensorType, user: Statement) -> Array:
        """A row of the offsets of its parts for each constant of the type `whole`.

        A null or a scalar is its own part. If all parts of each are alike, the rows have only one.
        """
        words, count = self.binary.words, whole.shape[0]
        part, scalar = TensorType(whole.dtype, whole.shape[1:]), TensorType(whole.dtype, ())
        composite, replicated = self._are(offsets, _COMPOSITE), self._are(offsets, _REPLICATED)
        parts = np.repeat(offsets[:, None], count if composite.any() else 1, axis=1)
        if replicated.any():
            # Arm's converter replicates a scalar at any rank.
            ids = words[offsets[replicated] + _CONTENT]
            parts[replicated] = self._constants_of(ids, (part, scalar), user)[:, None]
        if composite.any():
            starts = offsets[composite]
            self._check_lengths(starts, count, f"{whole} needs {count} parts")
            ids = words[starts[:, None] + np.arange(_CONTENT, _CONTENT + count, dtype=np.uint32)]
            parts[composite] = self._constants_of(ids, (part,), user)
        return parts

    def _constants_of(self, ids: Array, types: tuple[TensorType, ...], user: Statement) -> Array:
        """The offsets of constants that must have one of these types."""
        offsets = self.binary.offsets_of(ids, user)
        if not (fits := self._are(offsets, CONSTANT_OPS)).all():
            raise user.damaged(f"its part %{ids[~fits][0]} is not a constant")
        type_ids = self.binary.words[offsets + _TYPE]
        for id in np.unique(type_ids).tolist():
            if (found := self.type(id, user)) not in types:
                raise user.damaged(f"its part %{ids[type_ids == id][0]} is {found}, not {types[0]}")
            if found != types[0] and self._are(offsets[type_ids == id], _COMPOSITE).any():
                raise user.damaged(f"a part of the type {found} is a composite")
        return offsets

    def _scalars(self, offsets: Array, dtype: DType, user: Statement) -> Array:
        number, true = self._are(offsets, _NUMBER), self._are(offsets, _TRUE)
        if not (self._are(offsets, _ZERO) | (true if dtype == BOOL else number)).all():
            raise user.damaged(f"it holds an element that is no {dtype.name}")
        if dtype == BOOL:
            return true
        starts, length = offsets[number], ceil_div(dtype.itemsize, 4)
        self._check_lengths(starts, length, f"{dtype.name} takes {length} words")
        bits = np.zeros(len(offsets), f"u{dtype.itemsize}")
        for index in range(length):
            words = self.binary.words[starts + _CONTENT + index]
            bits[number] |= words.astype(bits.dtype) << 32 * index
        return bits.view(dtype)

    def _check_lengths(self, offsets: Array, content: int, rule: str) -> None:
        found = (self.binary.words[offsets] >> 16).astype(np.int64) - _CONTENT
        if (wrong := found != content).any():
            culprit = self.binary.statement_at(int(offsets[wrong][0]))
            raise culprit.damaged(f"{rule}, but has {found[wrong][0]}")

    def _are(self, offsets: Array, ops: tuple[str, ...]) -> Array:
        numbers = self.binary.words[offsets] & MOST_WORDS
        found = np.zeros(numbers.shape, bool)
        for op in ops:
            found |= numbers == OPCODES[op].number
        return found


def short_list(values: Array, id: int, user: Statement) -> tuple[int, ...]:
    """The integers of a shape or an attribute. The longest, a padding, has two for each axis."""
    if values.ndim != 1 or values.size > 2 * _HIGHEST_RANK or not is_integer(values.dtype):
        found = TensorType(values.dtype, values.shape)
        raise user.damaged(f"%{id} must be a short list of integers, but is {found}")
    return tuple(values.tolist())


def _element(statement: Statement) -> DType:
    declared = (statement.op, statement.operands.get("width"), statement.operands.get("encoding"))
    for name, element in ELEMENTS.items():
        if (element.op, element.width, element.encoding) == declared:
            return dtype_named(name)
    raise statement.unsupported(f"TOSA has no such type of {statement['width']} bits")
