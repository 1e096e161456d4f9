"""Code before it has addresses and registers, and the tensors that it moves about."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkiln.ir.graph import Value
from nnkiln.ir.sizes import permuted
from nnkiln.ir.types import BOOL, Array, DType, Shape
from nnkiln.targets.bytecode.encoding import Label
from nnkiln.targets.stackvm.compiler.abilities import Abilities, BlockedError
from nnkiln.targets.stackvm.compiler.layouts import Buffer, Tensor, plain
from nnkiln.targets.stackvm.container import DATATYPES

_DATATYPE_WORDS = {dtype: word for word, dtype in DATATYPES.items()} | {BOOL: "u8"}
_LARGEST_U16 = 0xFFFF
_SHORT_FIELDS = ("groups", "stride_", "filter_", "dilation_")


class Address(NamedTuple):
    buffer: Buffer
    offset: int = 0


class Padding(NamedTuple):
    before: int
    after: int


Pushed: TypeAlias = Tensor | Address | Padding | int | float


@dataclass(slots=True, eq=False)
class Step:
    """An instruction, and what is pushed just before it.

    An operand that is a tuple goes into a register. Those that the dialect lacks are left out.
    """

    name: str
    pushed: tuple[Pushed, ...] = ()
    operands: dict[str, Any] = field(default_factory=dict)
    layer: str = ""


def datatype(dtype: DType) -> str:
    if dtype not in _DATATYPE_WORDS:
        raise BlockedError(f"the machine has no {dtype.name}")
    return _DATATYPE_WORDS[dtype]


def source(x: Tensor, suffix: str = "") -> dict[str, Shape]:
    return {f"rshape_src{suffix}": x.stored_shape, f"rstride_src{suffix}": x.strides}


def destination(y: Tensor) -> dict[str, Shape]:
    return {"rshape_dest": y.stored_shape, "rstride_dest": y.strides}


class Writer:
    """Appends steps, and knows where each value lies."""

    def __init__(self, abilities: Abilities) -> None:
        self.abilities = abilities
        self.items: list[Step | Label] = []
        self.tensors: dict[Value, Tensor] = {}
        self.layer = ""
        self._constants: dict[bytes, Buffer] = {}
        self._labels = 0
        # Copies in another order, which are valid until control flow parts or joins.
        self._reordered: dict[tuple[Tensor, Shape], Tensor] = {}

    def scalar(self, name: str, *pushed: Pushed, **operands: Any) -> None:
        self.items.append(Step(name, pushed, operands, self.layer))

    def tensor(self, function: str, *pushed: Pushed, **operands: Any) -> None:
        self.abilities.require(function, operands)
        for name in operands:
            if name.startswith(_SHORT_FIELDS) and operands[name] > _LARGEST_U16:
                raise BlockedError(f"{name} is {operands[name]}, and at most 65535 can be written")
        self.scalar(f"tensor.{function}", *pushed, **operands)

    def label(self) -> Label:
        self._labels += 1
        return Label(f"L{self._labels}")

    def mark(self, label: Label) -> None:
        self.items.append(label)
        self._reordered.clear()

    def new(self, dtype: DType, shape: Shape, order: Shape | None = None) -> Tensor:
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        return Tensor(buffer, dtype, shape, plain(shape) if order is None else order)

    def result(self, y: Value, order: Shape | None = None) -> Tensor:
        self.tensors[y] = self.new(y.dtype, y.shape, order)
        return self.tensors[y]

    def constant(self, data: Array, order: Shape) -> Tensor:
        contents = data.transpose(order).tobytes()
        buffer = Buffer(len(contents), "rdata", contents=contents)
        buffer = self._constants.setdefault(hashlib.sha256(contents).digest(), buffer)
        return Tensor(buffer, data.dtype, data.shape, order)

    def any_order(self, x: Value) -> Tensor:
        return self.tensors[x] if x.data is None else self.constant(x.data, plain(x.shape))

    def operand(self, x: Value, order: Shape | None = None, shape: Shape | None = None) -> Tensor:
        """The value as it must lie in memory, after it has been given `shape`."""
        shape = x.shape if shape is None else shape
        order = plain(shape) if order is None else order
        if x.data is not None:
            return self.constant(np.reshape(x.data, shape), order)
        return self.ordered(self.reshaped(self.tensors[x], shape), order)

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        if not math.prod(shape):
            return Tensor(x.buffer, x.dtype, shape, plain(shape))
        view = x.reshaped(shape)
        return view or Tensor(self.ordered(x, plain(x.shape)).buffer, x.dtype, shape, plain(shape))

    def ordered(self, x: Tensor, order: Shape) -> Tensor:
        if x.lies_in(order):
            return Tensor(x.buffer, x.dtype, x.shape, order)
        if (x, order) not in self._reordered:
            self._reordered[x, order] = self.new(x.dtype, x.shape, order)
            self.move(x, self._reordered[x, order])
        return self._reordered[x, order]

    def move(self, x: Tensor, y: Tensor) -> None:
        """Copy a whole tensor, from any order to any other."""
        if not y.buffer.nbytes:
            return
        if x.lies_in(y.order):
            self.copy(x, Address(y.buffer), (math.prod(x.shape),), (1,))
            return
        perm = permuted([x.order.index(axis) for axis in plain(x.shape)], y.order)
        fields = {**source(x), **destination(y), "rshape_perm": perm}
        self.tensor("transpose", x, y, datatype=datatype(x.dtype), **fields)

    def copy(self, x: Tensor, to: Address, shape: Shape, strides: Shape) -> None:
        """x, seen as `shape`, goes into a window. The oldest dialect does it by a transpose."""
        dense = Tensor(x.buffer, x.dtype, shape, plain(shape))
        fields = {**source(dense), "rshape": shape, "rshape_perm": dense.order}
        function = "copy" if self.abilities.has("copy") else "transpose"
        self.tensor(function, x, to, datatype=datatype(x.dtype), rstride_dest=strides, **fields)
