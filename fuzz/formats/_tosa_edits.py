"""Changes to a graph of TOSA operators, for the three formats that hold one.

Each takes a graph and a generator, and gives a graph. One that finds nothing to change raises
IndexError.
"""

import contextlib
import math
from dataclasses import replace

import numpy as np

from nnkiln.errors import GraphError
from nnkiln.formats.tosa import schema
from nnkiln.formats.tosa.instructions import ENUMS, INSTRUCTIONS, instruction_of
from nnkiln.formats.tosa.strict.element_rules import ELEMENT_RULES, elementwise
from nnkiln.formats.tosa.strict.layout_rules import LAYOUT_RULES
from nnkiln.formats.tosa.strict.spatial_rules import SPATIAL_RULES
from nnkiln.ir.graph import Graph, Value, constant
from nnkiln.ir.types import TensorType

SMALL = [-2, -1, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5]
WILD = [-(2**31), -128, 31, 32, 62, 63, 64, 127, 255, 2048, 8192, 2**15, 2**30, 2**31 - 1]
REALS = [0.0, -0.0, 1.0, -1.0, 1e-45, 3e38, math.inf, -math.inf, math.nan]
SIZES = [0, 1, 1, 2, 2, 3, 4, 5, 8, 17]
SHAPE_RULES = SPATIAL_RULES | ELEMENT_RULES | LAYOUT_RULES


def integer(rng):
    return rng.choice(SMALL if rng.random() < 0.8 else WILD)


def dtype(rng):
    return schema.dtype_of(rng.choice(sorted(schema.DTYPE_NAMES)))


def edited_list(items, rng, fresh):
    items, at = list(items), rng.randrange(max(len(items), 1))
    before, after = items[:at], items[at + 1 :]
    ways = [*[[*before, fresh(), *after]] * 8, before + after, [*items, fresh()], items[::-1]]
    return tuple(rng.choice([*ways, [fresh()] * len(items)]))


def values_of(graph):
    blocks = [graph, *(each for node in graph.walk() for each in node.subgraphs().values())]
    ends = (x for block in blocks for x in (*block.inputs, *block.outputs))
    used = (x for node in graph.walk() for x in (*node.inputs, *node.outputs))
    return list(dict.fromkeys((*ends, *used)))


def substituted(graph, changes):
    """`changes` maps values and nodes to what takes their place, in subgraphs too."""

    def each(values):
        return tuple(changes.get(x, x) for x in values)

    def node(old):
        new = changes.get(old, old)
        blocks = {name: substituted(block, changes) for name, block in new.subgraphs().items()}
        attrs = {**new.attrs, **blocks}
        return replace(new, inputs=each(new.inputs), outputs=each(new.outputs), attrs=attrs)

    return Graph(each(graph.inputs), tuple(map(node, graph.nodes)), each(graph.outputs), graph.name)


def retyped(x, dtype, shape):
    if x.data is None:
        return Value(TensorType(dtype, shape), x.name)
    return constant(np.resize(x.data.astype(np.float64).astype(dtype), shape), name=x.name)


def with_implied_shapes(graph):
    """Results take the shapes that their operands imply, so that more graphs pass the check."""
    for position in range(len(graph.nodes)):
        node = graph.nodes[position]
        if node.subgraphs() or "VARIABLE" in node.op:
            continue
        # The rules count on checks of the operands, which have not been made.
        with contextlib.suppress(GraphError, ArithmeticError, LookupError, TypeError, ValueError):
            shape = tuple(SHAPE_RULES.get(instruction_of(node.op).name, elementwise)(node))
            if any(y.shape != shape for y in node.outputs) and 0 < math.prod(shape) < 2**16:
                graph = substituted(graph, {y: retyped(y, y.dtype, shape) for y in node.outputs})
    return graph


def attribute(graph, rng):
    node, name = rng.choice([(node, name) for node in graph.walk() for name in node.attrs])
    old = node.attrs[name]
    match kind := instruction_of(node.op).attributes[name]:
        case "int":
            new = integer(rng)
        case "ints":
            new = edited_list(old, rng, lambda: integer(rng))
        case "bool":
            new = not old
        case "element":
            new = rng.choice(REALS if isinstance(old, float) else SMALL)
        case "graph":
            new = rng.choice([each for n in graph.walk() for each in n.subgraphs().values()])
            if node in new.walk():
                raise IndexError
        case "text":
            new = "other"
        case _:
            new = rng.choice(ENUMS[kind])
    return substituted(graph, {node: replace(node, attrs={**node.attrs, name: new})})


def constant_values(graph, rng):
    x = rng.choice([x for x in values_of(graph) if x.data is not None])
    is_real = x.dtype.kind not in "iub"
    values = edited_list(
        x.data.ravel(), rng, lambda: rng.choice(REALS) if is_real else integer(rng)
    )
    array = np.array(values, np.float64).astype(x.dtype)
    shaped = array.reshape(x.shape) if array.size == x.type.size else array
    return substituted(graph, {x: constant(shaped, name=x.name)})


def one_shape(graph, rng):
    x = rng.choice(values_of(graph))
    shape = edited_list(x.shape, rng, lambda: rng.choice(SIZES))
    return substituted(graph, {x: retyped(x, x.dtype, shape)})


def every_size(graph, rng):
    values = [x for x in values_of(graph) if len(x.shape) > 1 or x.data is None]
    old, new = rng.choice([size for x in values for size in x.shape]), rng.choice(SIZES)
    shapes = {x: tuple(new if size == old else size for size in x.shape) for x in values}
    return substituted(graph, {x: retyped(x, x.dtype, shapes[x]) for x in values if old in x.shape})


def one_type(graph, rng):
    x = rng.choice(values_of(graph))
    return substituted(graph, {x: retyped(x, dtype(rng), x.shape)})


def every_type(graph, rng):
    values = values_of(graph)
    old, new = rng.choice(values).dtype, dtype(rng)
    return substituted(graph, {x: retyped(x, new, x.shape) for x in values if x.dtype == old})


def to_input(graph, rng):
    """A shape, a zero point or a table then comes at run time, as EXT-DYNAMIC allows."""
    x = rng.choice([x for node in graph.nodes for x in node.inputs if x.data is not None])
    given = Value(x.type)
    return replace(substituted(graph, {x: given}), inputs=(*graph.inputs, given))


def to_constant(graph, rng):
    x = rng.choice(graph.inputs)
    data = np.resize([integer(rng) for _ in range(5)], x.shape).astype(x.dtype)
    rest = replace(graph, inputs=tuple(each for each in graph.inputs if each is not x))
    return substituted(rest, {x: constant(data)})


def operands(graph, rng):
    node = rng.choice(list(graph.walk()))
    side = rng.choice(["inputs", "inputs", "outputs"])
    edited = edited_list(getattr(node, side), rng, lambda: rng.choice(values_of(graph)))
    return substituted(graph, {node: replace(node, **{side: edited})})


def operator(graph, rng):
    node = rng.choice(list(graph.walk()))
    alike = [
        row.op
        for row in INSTRUCTIONS.values()
        if row.attributes.keys() <= node.attrs.keys() and row.input_kinds(len(node.inputs))
    ]
    op = rng.choice(alike)
    attrs = {name: node.attrs[name] for name in instruction_of(op).attributes}
    return substituted(graph, {node: replace(node, op=op, attrs=attrs)})


def interface(graph, rng):
    def edited(block):
        side = rng.choice(["inputs", "outputs", "outputs"])
        ends = edited_list(getattr(block, side), rng, lambda: rng.choice(values_of(block)))
        return replace(block, **{side: ends})

    holders = [(node, name) for node in graph.walk() for name in node.subgraphs()]
    if not holders:
        return edited(graph)
    node, name = rng.choice(holders)
    attrs = {**node.attrs, name: edited(node.attrs[name])}
    return substituted(graph, {node: replace(node, attrs=attrs)})


# Each with how often it is chosen.
EDITS = {
    attribute: 6, constant_values: 6, one_shape: 3, every_size: 4, one_type: 1, every_type: 3,
    to_input: 3, to_constant: 2, operands: 2, operator: 2, interface: 1,
}  # fmt: skip
