"""Compiles a model for the shapes, and the shape-valued tensors, that it meets while running."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnkiln import limits, pipeline
from nnkiln.core.memo import Entry, Memo
from nnkiln.files import Code
from nnkiln.float_mode import default_float_mode
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import Array, Shape, TensorType
from nnkiln.layers.lowering import Remainder, Stage, lower_stage
from nnkiln.layers.table import core_dtype
from nnkiln.locks import new_lock
from nnkiln.state import State
from nnkiln.targets.program import Binary, Program, checked

_MOST_SPECIALISATIONS = 16


@dataclass(frozen=True, slots=True)
class Step:
    stage: Stage
    program: Program
    following: Specialisations | None
    shared: Collection[Entry] = ()  # what other specialisations can have while this one lasts


class Specialisations:
    """The programs made lately of one model, or of what remains of it after a stop."""

    def __init__(
        self, source: Remainder, settings: pipeline.Settings, state: State, memo: Memo | None = None
    ) -> None:
        self._source, self._settings, self._state = source, settings, state
        # A memo holds on to what went into the weights, which is wasted on the only shapes.
        self._can_vary = memo is not None or any(
            x.type.free_axes or x.type.is_open for x in source.graph.inputs
        )
        self._memo = memo or Memo()
        self._steps: OrderedDict[Hashable, Step] = OrderedDict()
        self._lock = new_lock()

    def for_shapes(self, shapes: Sequence[Shape], needed: Sequence[Array] = ()) -> Step:
        key = (*shapes, *(array.tobytes() for array in needed))
        with self._lock:
            if key not in self._steps:
                self._steps[key] = self._compile(shapes, needed)
                if len(self._steps) > _MOST_SPECIALISATIONS:
                    self._steps.popitem(last=False)
            self._steps.move_to_end(key)
            return self._steps[key]

    def for_arrays(self, arrays: Sequence[Array]) -> Step:
        needed = [arrays[position] for position in self._source.needed]
        return self.for_shapes([array.shape for array in arrays], needed)

    @default_float_mode()
    def _compile(self, shapes: Sequence[Shape], needed: Sequence[Array]) -> Step:
        settings, state = self._settings, self._state
        recording = self._memo.recording() if self._can_vary else nullcontext(set[Entry]())
        with limits.applied(settings.machine.limits), recording as shared:
            stage = lower_stage(self._source, shapes, needed, settings.rounding)
            for name, initial in stage.initials.items():
                state.declare(name, initial)
            program = pipeline.TARGETS[settings.target](stage.graph, settings, state.arrays)
        following = Specialisations(stage.rest, settings, state, self._memo) if stage.rest else None
        return Step(stage, program, following, shared)


class StoredCode:
    """Stands in for `Specialisations` where a file's own code runs, whatever the shapes."""

    def __init__(
        self, code: Code, interface: Graph, settings: pipeline.Settings, state: State
    ) -> None:
        self._code, self._options = code, replace(settings.machine, dialect=code.dialect)
        self._stage, self._state = Stage(interface, {}, {}, None), state
        self._load()

    def reset(self) -> None:
        """Code may keep buffers between calls."""
        self._state.buffers[self._options.entry] = {}
        self._load()

    def _load(self) -> None:
        kept = self._state.buffers.setdefault(self._options.entry, {})
        self._run = self._code.machine.program(self._code.data, replace(self._options, kept=kept))

    def for_shapes(self, shapes: Sequence[Shape]) -> Step:
        """Like any step it is given the core's types, but the code takes the file's own."""
        dtypes = [x.dtype for x in self._stage.graph.inputs]
        types = list(map(TensorType, map(core_dtype, dtypes), shapes))
        program = checked(lambda arrays: self._run([*map(held_as, arrays, dtypes)]), types)
        return Step(self._stage, program, None)


def caller(model: Graph, first: Step, state: State) -> Callable[..., Any]:
    """Runs all the stages, under the contract of `Program.call`. Usually there is just one."""
    call = first.program.call
    if not _is_one_call(model, first):

        def call(*inputs: Any) -> Any:
            return _run_stages(model, first, inputs)

    if not first.following:
        return state.one_at_a_time(call) if first.stage.initials else call

    def call_alone(*inputs: Any) -> Any:
        with state.restored_on_failure():
            return call(*inputs)

    is_stateless = not any(node.op in ("VARIABLE", "VAR_HANDLE") for node in model.walk())
    return call if is_stateless and not first.stage.initials else call_alone


def standalone_binary(model: Graph, step: Step) -> Binary | None:
    """The step's machine code, if that and the first values of its variables are all it takes."""
    binary = step.program.binary
    if binary and _is_one_call(model, step) and step.stage.initials.keys() >= {*binary.variables}:
        return binary
    return None


def _is_one_call(model: Graph, step: Step) -> bool:
    held_otherwise = any(core_dtype(x.dtype) != x.dtype for x in (*model.inputs, *model.outputs))
    return not (step.following or step.stage.sized or held_otherwise)


def _run_stages(model: Graph, step: Step, inputs: Sequence[Any]) -> Any:
    dtypes = [x.dtype if type(x) is np.ndarray else None for x in inputs]
    if dtypes != [x.dtype for x in model.inputs] or any(dtype is None for dtype in dtypes):
        return NotImplemented
    arrays = [held_as(array, core_dtype(array.dtype)) for array in inputs]
    while True:
        limits.check_time()
        results = step.program.call(*arrays)
        if results is NotImplemented:
            return results
        arrays = trimmed(step.stage, results)
        if not step.following:
            outputs = tuple(
                held_as(array, y.dtype) for array, y in zip(arrays, model.outputs, strict=True)
            )
            return outputs[0] if len(outputs) == 1 else outputs
        step = step.following.for_arrays(arrays)


def trimmed(stage: Stage, results: Array | tuple[Array, ...]) -> list[Array]:
    """The results of a stage's program, cut to the sizes that come after them."""
    arrays = list(results) if isinstance(results, tuple) else [results]
    for position, axis in reversed([*stage.sized.items()]):
        kept = (*[slice(None)] * axis, slice(arrays.pop().item()))
        arrays[position] = arrays[position][kept].copy()
    return arrays


def held_as(array: Array, dtype: np.dtype[Any]) -> Array:
    """Complex numbers are held as their bits, and narrow integers by their value."""
    return (
        array.view(dtype)
        if "c" in (dtype.kind, array.dtype.kind)
        else array.astype(dtype, copy=False)
    )
