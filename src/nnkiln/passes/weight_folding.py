"""Folds constant arithmetic after a convolution, and transposes before one, into its weights.

A division by a constant that only convolutions come to read becomes a product, which is faster.
Floats then round differently in their last bits. A quantiser, a rounding or a test of equality
could turn that into a whole step, so whatever leads to one is left as it is.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, Array, is_float, is_integer

_PRODUCTS = ("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d")
_ARITHMETIC = ("add", "sub", "mul", "divide")
_STEPPED = ("floor", "ceil", "equal")
_CONTINUOUS = ("add", "sub", "mul", "avg_pool2d", "max_pool2d", "resize", "reshape", "concat")


def fold_into_weights(graph: Graph) -> Graph:
    if not any(node.op in _PRODUCTS for node in graph.nodes):
        return graph
    readers, outputs = graph.consumers(), set(graph.outputs)
    sole_reader = {x: of[0] for x, of in readers.items() if len(of) == 1 and x not in outputs}
    uses = Counter(x for node in graph.nodes for x in node.inputs)
    exact, summed = _leading_to_steps(graph), _only_summed(graph, readers)
    b = Builder()
    current = {x: b.input(x.dtype, x.shape, x.name) for x in graph.inputs}
    folded: set[Node] = set()
    for node in graph.nodes:
        b.origin = node.origin
        inputs = tuple(map(current.get, node.inputs, node.inputs))
        if node in folded:
            current[node.output] = next(x for x in inputs if x.data is None)
            continue
        if node.op in _PRODUCTS and node.output not in exact and _has_stored_floats(node):
            (x, weights, bias), is_shared = inputs, uses[node.inputs[1]] > 1
            steps = list(_affine_steps(node.output, sole_reader, may_scale=not is_shared))
            if steps and (scaled := _scaled(b, node, steps)):
                weights, bias = scaled
                folded.update(step for step, _, _ in steps)
            if node.op == "conv2d" and not is_shared:
                x, weights = _without_transpose(b, x, weights)
            inputs = x, weights, bias
        if node.op == "divide" and node.output in summed and node.output not in exact:
            current[node.output] = _divided(b, *inputs)
            continue
        current.update(zip(node.outputs, b.add(node.reading(inputs)), strict=True))
    return b.graph(*(current.get(y, y) for y in graph.outputs), name=graph.name)


def _has_stored_floats(product: Node) -> bool:
    x, *parameters = product.inputs
    are_stored = all(each.data is not None and each.dtype == FLOAT32 for each in parameters)
    return are_stored and x.data is None and product.output.type.size > 0


def _leading_to_steps(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        nested = (inner for body in node.subgraphs().values() for inner in body.walk())
        if any(map(_is_stepped, (node, *nested))) or not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _is_stepped(node: Node) -> bool:
    quantizes = node.op == "cast" and is_integer(node.output.dtype)
    return (quantizes or node.op in _STEPPED) and is_float(node.inputs[0].dtype)


def _only_summed(graph: Graph, readers: Mapping[Value, Sequence[Node]]) -> set[Value]:
    """The values that reach the outputs through convolutions alone, whose last bits are free."""
    found: set[Value] = set()
    for y in (y for node in reversed(graph.nodes) for y in node.outputs if y not in graph.outputs):
        others = (node for node in readers.get(y, ()) if node.op not in _PRODUCTS)
        if all(node.op in _CONTINUOUS and node.output in found for node in others):
            found.add(y)
    return found


def _divided(b: Builder, x: Value, divisor: Value) -> Value:
    if divisor.data is not None and divisor.dtype == FLOAT32:
        sizes = np.abs(divisor.data)
        if ((sizes > 2.0**-100) & (sizes < 2.0**100)).all():
            return b.op("mul", x, b.op("divide", 1, divisor))
    return b.op("divide", x, divisor)


def _affine_steps(
    y: Value, sole_reader: Mapping[Value, Node], may_scale: bool
) -> Iterator[tuple[Node, Array, Array]]:
    """The nodes that in turn scale and shift each channel, with their scales and shifts.

    Reshapes and slices may stand between them, since the channels still follow each other in turn.
    """
    channels = y.shape[-1]
    while node := sole_reader.get(y):
        crops = node.op == "slice" and y.shape[-1:] == node.output.shape[-1:] == (channels,)
        if node.op in _ARITHMETIC:
            step = _scale_and_shift(node, y, channels)
            if step is None or not (may_scale or (step[0] == 1).all()):
                return
            yield node, *step
        elif node.op != "reshape" and not crops:
            return
        y = node.output


def _scale_and_shift(node: Node, y: Value, channels: int) -> tuple[Array, Array] | None:
    is_first = node.inputs[0] is y
    other, one, zero = node.inputs[is_first], np.ones(()), np.zeros(())
    if other.data is None or node.output.shape != y.shape:
        return None
    if other.type.size != 1:
        last_axes = tuple(itertools.dropwhile(lambda size: size == 1, other.shape))
        if other.type.size != channels or last_axes != y.shape[-len(last_axes) :]:
            return None
    values = other.data.astype(FLOAT64).reshape(-1)
    if node.op == "divide":
        return (1 / values, zero) if is_first and values.all() else None
    if node.op == "sub":
        return (one, -values) if is_first else (-one, values)
    return (values, zero) if node.op == "mul" else (one, values)


def _scaled(
    b: Builder, product: Node, steps: Sequence[tuple[Node, Array, Array]]
) -> tuple[Value, Value] | None:
    """(W x + b) * scale + shift = (scale W) x + (b * scale + shift), unless that overflows."""
    _, weights, bias = product.inputs
    assert bias.data is not None
    factors = np.ones(product.output.shape[-1])
    with np.errstate(all="ignore"):
        start = factors * bias.data
        for _, scale, shift in steps:
            factors, start = factors * scale, start * scale + shift
        start, factors = start.astype(FLOAT32), factors.astype(FLOAT32)
    if (factors != 1).any():
        filters, *rest = weights.shape
        along = rest[1:] if product.op == "depthwise_conv2d" else (filters, *[1] * len(rest))
        weights = b.op("mul", weights, constant(factors.reshape(along)))
    is_finite = weights.data is not None and np.isfinite(weights.data).all()
    return (weights, constant(start)) if is_finite and np.isfinite(start).all() else None


def _without_transpose(b: Builder, x: Value, weights: Value) -> tuple[Value, Value]:
    """Where axes are exchanged and then flattened into the channels, the weights can be instead."""
    reshape = b.producer(x)
    transpose = b.producer(reshape.inputs[0]) if reshape and reshape.op == "reshape" else None
    if not transpose or transpose.op != "transpose" or x.shape[-1] != weights.shape[-1]:
        return x, weights
    perms, shape = transpose.attrs["perms"], transpose.output.shape
    for kept in range(len(shape)):
        if math.prod(shape[kept:]) == x.shape[-1] and perms[:kept] == tuple(range(kept)):
            apart = b.reshape(weights, (math.prod(weights.shape[:-1]), *shape[kept:]))
            back = (1 + perms.index(axis) - kept for axis in range(kept, len(shape)))
            turned = b.reshape(b.transpose(apart, (0, *back)), weights.shape)
            return b.reshape(transpose.inputs[0], x.shape), turned
    return x, weights
