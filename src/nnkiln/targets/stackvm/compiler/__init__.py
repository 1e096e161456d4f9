"""Compiles core ops to a kmodel, using only what works in nncase's runtime of the dialect.

`structure`, `floats` and `integers` rewrite the graph into the ops that `selection` has steps for.
`linking` makes instructions of those. `rewriting` takes finished code to another dialect.

NaN is not followed through `reduce_max`, `reduce_min`, `max_pool2d` and `argmax`: nncase skips it.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph, Value
from nnkiln.passes.expansions import fourier, general, transposed, volumes
from nnkiln.targets.machine import Options, Written
from nnkiln.targets.stackvm import container
from nnkiln.targets.stackvm.compiler import floats, integers, linking, structure
from nnkiln.targets.stackvm.compiler.abilities import Abilities, BlockedError
from nnkiln.targets.stackvm.compiler.layouts import Tensor, plain
from nnkiln.targets.stackvm.compiler.legalizer import Legalizer
from nnkiln.targets.stackvm.compiler.selection import select
from nnkiln.targets.stackvm.compiler.steps import Writer, datatype
from nnkiln.targets.stackvm.dialects import NEWEST, dialect_named, has_early_container
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.notes import Notes, layers_of, with_notes

QUANTISED_NOTE = (
    "the StackVM has no integer convolution: the quantised layers are computed in float32, "
    "and their results may differ from the model's"
)
_MOST_POOL_BYTES = (1 << 32) - 1
_RULES = (
    structure.EMPTY,
    general.RULES,
    transposed.RULES,
    volumes.RULES,
    fourier.RULES,
    integers.RULES,
    floats.RULES,
    structure.RULES,
)


def write(core: Graph, interface: Graph, options: Options) -> Written:
    abilities = Abilities(dialect_named(options.dialect or NEWEST))
    inexact: set[Value] = set()
    legal = Legalizer(abilities, _RULES, inexact).legalized(core)
    w, blockers = Writer(abilities), _unstorable(core)
    inputs = [w.new(x.dtype, x.shape) for x in legal.inputs]
    for x in inputs:
        x.buffer.pool = "input"
    results = select(w, legal, inputs, blockers)
    _refuse(blockers, abilities)
    outputs = [_as_output(w, y) for y in results]
    module, layers = _module(w, inputs, outputs)
    model = container.KModel((module,), early=has_early_container(abilities.dialect))
    model = with_notes(model, Notes(interface.inputs, interface.outputs, abilities.dialect, layers))
    return Written(container.write(model), (QUANTISED_NOTE,) if inexact else ())


def _refuse(blockers: Sequence[str], abilities: Abilities) -> None:
    if blockers:
        message = f"a kmodel of dialect {abilities.dialect} cannot express this model:"
        raise UnsupportedError(message, dict.fromkeys(blockers))


def _unstorable(core: Graph) -> list[str]:
    blockers = []
    for role, values in (("input", core.inputs), ("output", core.outputs)):
        for index, value in enumerate(values):
            try:
                datatype(value.dtype)
            except BlockedError as error:
                blockers.append(f"{role} {index}: {error}")
    return blockers


def _as_output(w: Writer, result: Tensor) -> Tensor:
    """A result is computed in its final place, unless it has a place already."""
    y = w.ordered(result, plain(result.shape))
    if y.buffer.pool != "data":
        x, y = y, w.new(y.dtype, y.shape)
        w.move(x, y)
    y.buffer.pool = "output"
    return y


def _port(x: Tensor) -> container.Port:
    buffer = x.buffer
    return container.Port(buffer.pool, datatype(x.dtype), buffer.start, buffer.nbytes, x.shape)


def _module(
    w: Writer, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[container.Module, dict[int, str]]:
    """Also returns the source layers, by the offsets of their instructions."""
    rdata = linking.constants(w.items)
    sizes = {
        "input": linking.in_a_row(x.buffer for x in inputs),
        "output": linking.in_a_row(y.buffer for y in outputs),
        "rdata": len(rdata),
        "data": linking.plan_data(w.items),
    }
    too_large = (pool for pool, size in sizes.items() if size > _MOST_POOL_BYTES)
    _refuse([f"the {pool} pool needs more than 4 GiB" for pool in too_large], w.abilities)
    dialect = w.abilities.dialect
    code, placed = instruction_set(dialect).place(linking.instructions(w.items, dialect))
    ports = tuple(map(_port, inputs)), tuple(map(_port, outputs))
    function = container.Function(*ports, sizes["input"], sizes["output"], 0, len(code))
    sections = container.Section(".rdata", rdata), container.Section(".text", code)
    pools = tuple((pool, sizes[pool]) for pool in ("rdata", "data"))
    return container.Module((function,), sections, pools), layers_of(placed)
