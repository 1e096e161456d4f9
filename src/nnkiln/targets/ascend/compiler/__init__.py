"""From core ops to a tile program: the graph is legalised, and then each node takes its step."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import Quantization, is_integer
from nnkiln.passes.expansions import general, transposed, volumes
from nnkiln.passes.rewriting import rewrite
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.compiler import movement, views  # noqa: F401 - they enter their steps
from nnkiln.targets.ascend.compiler.context import RULES, STEPS, Context
from nnkiln.targets.ascend.compiler.cube import legalization as cube
from nnkiln.targets.ascend.compiler.cube import steps as cube_steps  # noqa: F401
from nnkiln.targets.ascend.compiler.vector import steps as vector_steps  # noqa: F401
from nnkiln.targets.ascend.compiler.vector.chains import gather_chains
from nnkiln.targets.ascend.program import Program
from nnkiln.targets.ascend.tiles import DTYPE_NAMES, Tile
from nnkiln.targets.bytecode.notes import sound_quantization

# The general rules come first, so that no other meets an empty tensor.
_FAMILIES = (general.RULES, RULES, transposed.RULES, volumes.RULES)


def compile_program(core: Graph, interface: Graph, chip: Chip) -> Program:
    """`interface` gives the names and the quantisation of the core graph's inputs and outputs."""
    context = Context(_legalized(core, chip), chip)
    graph, blockers = context.graph, _foreign_types(core)
    if blockers:
        blockers += [f"{n.place}: {_no_step(n)}" for n in graph.nodes if n.op not in STEPS]
        raise _refusal(chip, blockers)
    inputs = _declare(context, "input", graph.inputs, interface.inputs)
    outputs = _declare(context, "output", graph.outputs, interface.outputs)
    for value, tile in zip(graph.inputs, inputs, strict=True):
        context.define(value, tile)
    _aim_at_outputs(context, outputs)
    for node in graph.nodes:
        context.comment = node.place
        try:
            _take_step(context, node)
        except UnsupportedError as error:
            blockers.append(f"{node.place}: {error}")
            for value in node.outputs:
                context.result(value)
    if blockers:
        raise _refusal(chip, blockers)
    context.comment = "output"
    for value, tile in zip(graph.outputs, outputs, strict=True):
        source, target = views.merged(context.view(value), tile)
        if source != target:
            context.copy(source, target)
    return context.plan.program()


def notes_on(core: Graph, chip: Chip) -> tuple[str, ...]:
    """What the user should know about the program that the graph becomes."""
    if not cube.forces_float16(core, chip):
        return ()
    return (
        f"the only float on the cube of the {chip.name} is float16, so the factors of convolutions "
        "and products are scaled into its range, and each wider product takes three",
    )


def _legalized(graph: Graph, chip: Chip) -> Graph:
    families = (*_FAMILIES, cube.rules_for(chip))

    def first_rule(b: Builder, node: Node) -> Value | tuple[Value, ...] | None:
        results = (rules(b, node) for rules in families)
        return next((result for result in results if result is not None), None)

    return gather_chains(cube.with_relus_absorbed(rewrite(graph, first_rule)))


def _take_step(context: Context, node: Node) -> None:
    if node.op not in STEPS:
        raise UnsupportedError(_no_step(node))
    if node.outputs and not any(value.type.size for value in node.outputs):
        for value in node.outputs:
            context.result(value)
    else:
        STEPS[node.op](context, node)


def _no_step(node: Node) -> str:
    return f"no core can do {node.op}"


def _foreign_types(graph: Graph) -> list[str]:
    made = ((node.place, value) for node in graph.nodes for value in node.outputs)
    given = (("an input or output", value) for value in (*graph.inputs, *graph.outputs))
    return [
        f"{place}: no tile can hold {value.dtype.name}"
        for place, value in (*given, *made)
        if value.dtype not in DTYPE_NAMES
    ]


def _refusal(chip: Chip, blockers: list[str]) -> UnsupportedError:
    message = f"the model cannot be compiled for the Ascend {chip.name}:"
    return UnsupportedError(message, dict.fromkeys(blockers))


def _declare(
    context: Context, role: str, values: tuple[Value, ...], named: tuple[Value, ...]
) -> list[Tile]:
    return [
        context.plan.tensor(value.dtype, value.shape, "nd", role, x.name, _quantization(x))
        for value, x in zip(values, named, strict=True)
    ]


def _quantization(value: Value) -> Quantization | None:
    """That of floats, or with a scale of 0, says nothing, and a program cannot hold it."""
    steps = sound_quantization(value) if is_integer(value.dtype) else None
    return steps if steps and all(steps.scales) else None


def _aim_at_outputs(context: Context, outputs: list[Tile]) -> None:
    """A result that leaves the graph, reshaped or not, is written straight to its tensor."""
    wanted = context.destinations
    wanted.update(zip(context.graph.outputs, outputs, strict=True))
    for node in reversed(context.graph.nodes):
        if node.op == "reshape" and (tile := wanted.get(node.output)):
            x = node.inputs[0]
            wanted.setdefault(x, Tile("GM", tile.address, x.dtype, x.shape, buffer=tile.buffer))
