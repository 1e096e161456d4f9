"""From a chain of core ops to one of instructions' ops, over the fewest axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nnkiln.core.ops import Kind
from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import BOOL, FLOAT32, Shape, TensorType
from nnkiln.passes.expansions.ranks import aligned, merged
from nnkiln.passes.ranges import Range
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.vector import folds, recipes, rescaling  # noqa: F401
from nnkiln.targets.ascend.compiler.vector.builder import RECIPES, Arithmetic, Recipe
from nnkiln.targets.ascend.compiler.vector.chains import (
    computed_with,
    in_step,
    kind_of,
    reduced_axes,
)
from nnkiln.targets.ascend.compiler.vector.conversions import (
    as_number,
    kind_of_type,
    narrowed,
    rounded,
    widened,
)
from nnkiln.targets.ascend.tiles import Tile


@dataclass(frozen=True, slots=True)
class Lowered:
    graph: Graph
    sources: Mapping[Value, Tile]  # where its inputs are
    shape: Shape  # of the result, to which its output is broadcast


def lower(body: Graph, ranges: Mapping[Value, Range], view: Callable[[Value], Tile]) -> Lowered:
    runs = _runs(body, view)
    rank = sum(map(len, runs))
    b, sources = Arithmetic(), {}
    wide: dict[tuple[Value, Shape], Value] = {}

    def shape_of(value: Value) -> Shape:
        return merged(aligned(value.shape, rank), runs)

    def operand(value: Value, shape: Shape) -> Value:
        if value.data is not None:
            return widened(b, constant(value.data.reshape(shape)))
        if (value, shape) not in wide:
            stored = b.input(value.dtype, shape)
            sources[stored] = _reshaped(view(value), shape)
            wide[value, shape] = widened(b, b.knowing(stored, ranges.get(value) or b.range(stored)))
        return wide[value, shape]

    for node in body.nodes:
        recipe = _recipe(node)
        shapes = _operand_shapes(node, shape_of)
        operands = list(map(operand, computed_with(node), shapes))
        shape = shape_of(node.output)
        attrs = dict(node.attrs)
        if kind_of(node) is Kind.REDUCTION:
            axis = attrs["axis"] + rank - len(node.output.shape)
            attrs["axis"] = next(i for i, run in enumerate(runs) if axis in run)
        inputs, result = tuple(map(_in_shape, node.inputs, shapes)), _in_shape(node.output, shape)
        value = recipe(b, Node(node.op, inputs, (result,), attrs), *operands)
        value = rounded(b, value, result.dtype)
        value = b.knowing(value, ranges.get(node.output) or b.range(value))
        wide[node.output, shape] = _broadcast(b, value, shape)
    output = narrowed(b, wide[body.outputs[0], shape], result.dtype)
    return Lowered(b.graph(output), sources, shape)


def _recipe(node: Node) -> Recipe:
    for value in (*computed_with(node), node.output):
        if not kind_of_type(node.op, value.dtype):
            raise UnsupportedError(f"the vector unit cannot do {node.op} with {value.dtype.name}")
    if node.op == "select" and node.output.dtype == BOOL:
        return _select_bools
    return RECIPES[node.op, str(kind_of_type(node.op, node.inputs[0].dtype))]


def _select_bools(b: Arithmetic, _: Node, condition: Value, *choices: Value) -> Value:
    numbers = (as_number(b, choice, FLOAT32) for choice in choices)
    return b.op("equal", b.op("select", condition, *numbers), 1)


def _broadcast(b: Arithmetic, x: Value, shape: Shape) -> Value:
    """A recipe drops the axes of a constant whose elements are all alike."""
    if x.shape == shape:
        return x
    return b.knowing(b.opaque("expand", (x,), x.dtype, shape), b.range(x))


def _in_shape(value: Value, shape: Shape) -> Value:
    if value.data is not None:
        return constant(value.data.reshape(shape))
    return Value(TensorType(value.dtype, shape))


def _reshaped(tile: Tile, shape: Shape) -> Tile:
    result = views.reshaped(tile, shape)
    assert result, (tile, shape)
    return result


def _operand_shapes(node: Node, shape_of: Callable[[Value], Shape]) -> list[Shape]:
    x, *others = node.inputs
    if node.op == "table":
        return [shape_of(x), others[0].shape]
    if node.op == "depthwise_conv2d":
        return [x.shape, (1, *others[0].shape[:3]), shape_of(others[1])]
    return list(map(shape_of, node.inputs))


def _runs(body: Graph, view: Callable[[Value], Tile]) -> list[list[int]]:
    """The neighbouring axes that every value walks as if they were one."""
    values = {x: None for node in body.nodes for x in (*in_step(node), node.output)}
    rank = max(1, *(len(x.shape) for x in values))
    if any(kind_of(node) is Kind.WINDOW for node in body.nodes):
        return [[axis] for axis in range(rank)]
    shapes = [aligned(x.shape, rank) for x in values]
    stored = [views.broadcast(view(x), aligned(x.shape, rank)) for x in body.inputs if x in values]
    reduced = {rank + axis for axis in reduced_axes(body.nodes)}

    def are_one(run: Sequence[int], axis: int) -> bool:
        sizes = [(math.prod(shape[i] for i in run), shape[axis]) for shape in shapes]
        if any(all(pair[side] == 1 for pair in sizes) for side in (0, 1)):
            return True
        if reduced & {*run, axis} or any((outer > 1) != (inner > 1) for outer, inner in sizes):
            return False
        runs = [[i] for i in range(run[0])] + [[*run, axis]] + [[i] for i in range(axis + 1, rank)]
        return all(views.reshaped(tile, merged(tile.shape, runs)) for tile in stored)

    runs = [[0]]
    for axis in range(1, rank):
        if are_one(runs[-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs
