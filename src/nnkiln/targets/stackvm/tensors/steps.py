"""Turns a tensor instruction into windows that are read and written, and a core graph between."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nnkiln.core.evaluate import Evaluator
from nnkiln.errors import ExecutionError, GraphError, UnsupportedError
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import Array
from nnkiln.targets.stackvm.container import DATATYPES
from nnkiln.targets.stackvm.tensors.table import DEFINITIONS, Operation, Setting, integer
from nnkiln.targets.stackvm.tensors.windows import Window

Entry: TypeAlias = int | float | np.float32

_MOST_REMEMBERED = 4096
_MOST_REMEMBERED_CONSTANT = 1 << 16


@dataclass(frozen=True, slots=True)
class Step:
    """All windows are read before any is written."""

    reads: tuple[Window, ...]
    graph: Graph
    writes: tuple[Window, ...]
    is_reusable: bool
    evaluator: Evaluator

    def run(self, view: Callable[[Window, bool], Array]) -> None:
        """`view(window, is_written)` checks the access, and gives the window's very memory."""
        operands = [view(window, False) for window in self.reads]
        destinations = [view(window, True) for window in self.writes]
        results = self.evaluator(operands)
        if len(results) > 1:  # one may be a view of what another overwrites
            results = tuple(result.copy() for result in results)
        for destination, result in zip(destinations, results, strict=True):
            destination[...] = result


def plan(name: str, fields: Mapping[str, Any], popped: Sequence[Entry], setting: Setting) -> Step:
    """For any function but `call`. `popped` has the first pushed first."""
    operation = Operation({field: _plain(x) for field, x in fields.items()}, setting)
    try:
        with np.errstate(all="ignore"):
            DEFINITIONS[name](operation, *map(_plain, popped))
        graph = operation.b.graph(*(y for _, y in operation.writes), name=name)
        for node in graph.walk():
            for y in node.outputs:
                operation.allow(y.dtype, y.shape)
    except GraphError as error:
        raise ExecutionError(str(error)) from None
    except UnsupportedError as error:
        raise ExecutionError(f"it is not supported {error}") from None
    writes = tuple(window for window, _ in operation.writes)
    values = (*graph.outputs, *(x for node in graph.walk() for x in node.inputs))
    is_small = all(x.data is None or x.type.nbytes <= _MOST_REMEMBERED_CONSTANT for x in values)
    is_reusable = is_small and not operation.has_peeked
    return Step(tuple(operation.reads), graph, writes, is_reusable, Evaluator(graph))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def remembering_plan() -> Callable[[str, Mapping[str, Any], Sequence[Entry], Setting], Step]:
    """A `plan` for one program, which builds an instruction's graph once for the same operands."""
    steps: dict[Any, Step] = {}

    def planned(
        name: str, fields: Mapping[str, Any], popped: Sequence[Entry], setting: Setting
    ) -> Step:
        # As text, because 1 equals 1.0, and 0.0 equals -0.0.
        numbers = repr((*fields.values(), *popped))
        key = name, numbers, *setting.shapes.items(), None, *setting.paddings.items()
        if (step := steps.get(key)) is None:
            step = plan(name, fields, popped, setting)
            if step.is_reusable and len(steps) < _MOST_REMEMBERED:
                steps[key] = step
        return step

    return planned


def call_windows(
    fields: Mapping[str, Any], popped: Sequence[Entry], setting: Setting
) -> tuple[list[Window], list[Window]]:
    """The buffers that the tensor `call` binds to the callee's inputs, and to its outputs."""
    operation, dtypes, windows = Operation(fields, setting), [*DATATYPES.values()], []
    try:
        for first in range(0, len(popped), 4):
            address, code, shape, strides = (
                integer(_plain(value), "each operand") for value in popped[first : first + 4]
            )
            if not 0 <= code < len(dtypes):
                raise GraphError(f"{code} is not a datatype")
            windows.append(operation.window(address, dtypes[code], operation.shape(shape), strides))
        inputs, outputs = windows[: fields["num_src"]], windows[fields["num_src"] :]
        if any(window.overlaps_itself() for window in outputs):
            raise GraphError("the strides of an output make it overlap itself")
    except GraphError as error:
        raise ExecutionError(str(error)) from None
    return inputs, outputs
