"""The table of raisings, and what a raising is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnkiln.core.builder import Operand
from nnkiln.ir.graph import Node, Value, constant
from nnkiln.ir.types import INT8, INT32, UINT8, DType, Quantization, Shape, TensorType
from nnkiln.layers.rewrites.editing import NodeMaker

# Takes the Raiser, the core node and then its operands as tensors of layer ops. It raises
# UnsupportedError with words that can follow "needs" for what the layer ops cannot say.
Raising: TypeAlias = Callable[..., Value]
_Raising = TypeVar("_Raising", bound=Raising)


@dataclass(frozen=True, slots=True)
class Entry:
    """An op that `keeps_scale` only picks among its operands' elements, whatever they stand for."""

    run: Raising
    types: tuple[str, ...]  # that LiteRT's kernel takes; narrower ones are widened to these
    keeps_scale: tuple[int, ...] | None  # the operands that it picks from, or () for all


RAISINGS: dict[str, Entry] = {}


def raises(
    ops: str, types: str = "float32 int32 int64 bool", keeps_scale: tuple[int, ...] | None = None
) -> Callable[[_Raising], _Raising]:
    def register(run: _Raising) -> _Raising:
        RAISINGS.update(dict.fromkeys(ops.split(), Entry(run, tuple(types.split()), keeps_scale)))
        return run

    return register


class Raiser(NodeMaker):
    """Makes the layer ops of one graph. It holds quantised uint8 as int8, 128 lower."""

    def __init__(self, core_producers: Mapping[Value, Node]) -> None:
        super().__init__()
        self.core_producers = core_producers
        self.raised: dict[Value, Value] = {}
        self.unrounded: dict[Value, Value] = {}  # the float32 that a float16 result was cast from
        self.producers: dict[Value, Node] = {}
        self._converted: dict[tuple[Value, DType, Quantization | None], Value] = {}

    def add(self, node: Node, tensors: Sequence[TensorType]) -> tuple[Value, ...]:
        results = super().add(node, tensors)
        self.producers.update(dict.fromkeys(results, self.made[-1]))
        return results

    def map(self, op: str, *operands: Operand, dtype: DType | None = None, **attrs: Any) -> Value:
        """An elementwise op. A number takes the type of the last tensor, and so does the result."""
        like = [x for x in operands if isinstance(x, Value)][-1]
        inputs = [x if isinstance(x, Value) else scalar(x, like) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        tensor = replace(like.type, shape=shape) if dtype is None else TensorType(dtype, shape)
        return self.op(op, tensor, *inputs, **attrs)

    def moved(self, op: str, shape: Shape, x: Value, *others: Value, **attrs: Any) -> Value:
        """An op whose result has the type and the scale of its first operand."""
        return self.op(op, replace(x.type, shape=shape), x, *others, **attrs)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if x.data is not None:
            return constant(x.data.astype(dtype), name=x.name)
        return self.map("CAST", x, dtype=dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        if x.data is not None:
            return Value(replace(x.type, shape=shape), x.name, x.data.reshape(shape))
        before = self.producers.get(x)
        if before and before.op == "DEQUANTIZE" and before.inputs[0].data is not None:
            # Engines know weights by the DEQUANTIZE right before the product.
            return self.map("DEQUANTIZE", self.reshape(before.inputs[0], shape), dtype=x.dtype)
        return x if x.shape == shape else self.copy(x, replace(x.type, shape=shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        shape = tuple(x.shape[axis] for axis in order)
        if x.data is not None:
            data = np.ascontiguousarray(x.data.transpose(order))
            return Value(replace(x.type, shape=shape), x.name, data)
        return self.moved("TRANSPOSE", shape, x, integers(order))

    def copy(self, x: Value, tensor: TensorType) -> Value:
        """The same bytes as a tensor of its own, with any shape and scale."""
        return self.op("RESHAPE", tensor, x, integers(tensor.shape), new_shape=tensor.shape)

    def plain(self, core: Value) -> Value:
        """A value of the core graph in its own type, for an op that ignores scales."""
        x = self.raised.get(core, core)
        return x if x.dtype == core.dtype else self._flipped(x)

    def scale_of(self, core: Value) -> Quantization | None:
        """What the integers of the core graph are known to stand for."""
        x = self.raised.get(core, core)
        quantization = x.type.quantization
        return quantization and _shifted(quantization, x.dtype, core.dtype)

    def scaled(self, core: Value, quantization: Quantization | None, dtype: DType) -> Value:
        """A value of the core graph with a scale, as `dtype`, which may flip its sign."""
        key = core, dtype, quantization
        if key not in self._converted:
            x = self.raised.get(core, core)
            x = x if quantization else self.plain(core)
            tensor = held_type(core.dtype, core.shape, quantization, x.dtype)
            if x.data is not None:
                x = Value(tensor, x.name, x.data)
            elif x.type != tensor:
                x = self.copy(x, tensor)
            self._converted[key] = x if x.dtype == dtype else self._flipped(x)
        return self._converted[key]

    def _flipped(self, x: Value) -> Value:
        """The same real numbers in the other 8-bit type."""
        dtype = INT8 if x.dtype == UINT8 else UINT8
        tensor = held_type(x.dtype, x.shape, x.type.quantization, dtype)
        if x.data is not None:
            return Value(tensor, x.name, np.asarray(x.data.view(UINT8) ^ 0x80).view(dtype))
        return self.op("QUANTIZE", tensor, x)


def signed(dtype: DType, quantization: Quantization | None) -> DType:
    """The type that a quantised tensor is held in. LiteRT cannot flip one with several scales."""
    return INT8 if dtype == UINT8 and quantization and not quantization.per_channel else dtype


def held_type(
    dtype: DType, shape: Shape, quantization: Quantization | None, held: DType
) -> TensorType:
    return TensorType(held, shape, quantization and _shifted(quantization, dtype, held))


def _shifted(quantization: Quantization, old: DType, new: DType) -> Quantization:
    shift = 0 if old == new else 128 if new == UINT8 else -128
    return replace(quantization, zero_points=tuple(z + shift for z in quantization.zero_points))


def scalar(number: float, like: Value) -> Value:
    return constant(number, like.dtype, quantization=like.type.quantization)


def integers(values: Sequence[int] | Sequence[Sequence[int]] | int) -> Value:
    return constant(values, INT32)
