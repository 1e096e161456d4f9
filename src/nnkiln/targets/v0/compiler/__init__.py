"""From a core graph to an `.emod` file of one function.

1. `legalization` rewrites the graph into the core ops that have instructions.
2. `flow` and `selection` choose those instructions, on as many slots as they like.
3. `allocation` maps the slots to locals.

The code uses only what IREE's own interpreter did correctly, and nothing that it left undefined.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph, Value, constant
from nnkiln.passes.flattening import inline_composites
from nnkiln.targets.machine import Options, Written
from nnkiln.targets.v0 import container, notes
from nnkiln.targets.v0.compiler.allocation import allocate
from nnkiln.targets.v0.compiler.blockers import refuse_blocked
from nnkiln.targets.v0.compiler.code import Code, Slot, held_shape
from nnkiln.targets.v0.compiler.flow import emit_graph
from nnkiln.targets.v0.compiler.frame import Frame
from nnkiln.targets.v0.compiler.legalization import legalize
from nnkiln.targets.v0.instructions import INSTRUCTIONS
from nnkiln.targets.v0.operands import MOST_LOCALS, element_of


def write(core: Graph, interface: Graph, _: Options) -> Written:
    """`interface` gives the names and the quantisation of the inputs and outputs."""
    legal = legalize(inline_composites(core))
    refuse_blocked(legal)
    code, arguments = Code(), [Slot(held_shape(x.shape)) for x in legal.inputs]
    _return(emit_graph(code, legal, arguments), legal.outputs)
    items, local_count = allocate(code, arguments)
    if local_count > MOST_LOCALS:
        raise UnsupportedError(
            f"V0 has {MOST_LOCALS:,} locals, but the model needs {local_count:,} at once"
        )
    encoded, placed = INSTRUCTIONS.place(items)
    inputs = _described(core.inputs, interface.inputs)
    outputs = _described(core.outputs, interface.outputs)
    attrs = notes.attrs_for(inputs, outputs, placed)
    main = container.Function("main", _types(inputs), _types(outputs), local_count, encoded, attrs)
    return Written(container.write(container.Emod("model", (main,))))


def _return(frame: Frame, outputs: Sequence[Value]) -> None:
    """The original empties each local as it returns it, so none may come twice."""
    results: list[Slot] = []
    for y in outputs:
        slot = frame.shaped(y, held_shape(y.shape)) if y.shape else _scalar(frame, y)
        results.append(frame.code.bound(slot.shape, "assign", slot) if slot in results else slot)
    frame.code.emit("return", tuple(results))


def _scalar(frame: Frame, y: Value) -> Slot:
    """Adding up one integer keeps its bits, and removes its axis."""
    code, slot = frame.code, frame.slot(y)
    if slot.shape == ():
        return slot
    operands = code.viewed(slot, (1,)), frame.slot(constant(0, y.dtype)), 0
    return code.computed(y.dtype, (), "reduce_sum_i", *operands)


def _described(values: Sequence[Value], named: Sequence[Value]) -> list[Value]:
    return [
        Value(replace(x.type, quantization=source.type.quantization), source.name)
        for x, source in zip(values, named, strict=True)
    ]


def _types(values: Sequence[Value]) -> tuple[container.Type, ...]:
    return tuple(container.Type(element_of(x.dtype), held_shape(x.shape)) for x in values)
