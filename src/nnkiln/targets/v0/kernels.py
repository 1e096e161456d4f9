"""The core graph of a tensor instruction, built once for each combination of operand types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import MEANINGS
from nnkiln.core.semantics.numbers import narrow
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import INT64, Array, DType, Shape, TensorType

# Takes a builder, a value for each tensor operand, and then the settings.
Meaning: TypeAlias = Callable[..., Value]

# The reference computes these in 64 bits, which is up to eight times the operands' size.
_WIDENING_OPS = ("matmul", "reduce_sum", "rescale")


class _Step(NamedTuple):
    compute: Callable[..., Any]
    result: TensorType
    operands: tuple[int, ...]
    attrs: Mapping[str, Any]


def _working_bytes(node: Node) -> int:
    if node.op in _WIDENING_OPS:
        return INT64.itemsize * sum(value.type.size for value in (*node.inputs, node.output))
    return 0 if node.op == "reshape" else node.output.type.nbytes


class Kernel:
    """Does what `core.evaluate` does, with the look-ups done ahead. Each node has one result."""

    def __init__(self, graph: Graph) -> None:
        (output,) = graph.outputs
        used = dict.fromkeys((output, *(value for node in graph.nodes for value in node.inputs)))
        constants = [value for value in used if value.data is not None]
        made = [node.output for node in graph.nodes]
        slots = {value: slot for slot, value in enumerate((*graph.inputs, *constants, *made))}
        self.result = output.type
        self.scratch = sum(map(_working_bytes, graph.nodes))
        self._constants = [value.data for value in constants]
        self._output = slots[output]
        self._steps = [
            _Step(MEANINGS[n.op], n.output.type, tuple(slots[x] for x in n.inputs), n.attrs)
            for n in graph.nodes
        ]

    def run(self, arrays: Sequence[Array]) -> Array:
        """The caller silences NumPy's warnings. The result may be a view of an operand."""
        slots: list[Any] = [*arrays, *self._constants]
        for compute, result, operands, attrs in self._steps:
            array = np.asarray(compute(result, *[slots[slot] for slot in operands], **attrs))
            slots.append(narrow(array, result.dtype))
        output: Array = slots[self._output]
        return output


@functools.lru_cache(maxsize=4096)
def kernel_for(
    meaning: Meaning, settings: tuple[Hashable, ...], *types: tuple[DType, Shape]
) -> Kernel:
    b = Builder()
    operands = [b.input(dtype, shape) for dtype, shape in types]
    return Kernel(b.graph(meaning(b, *operands, *settings)))
