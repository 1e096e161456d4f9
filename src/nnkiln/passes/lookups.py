"""Turns arithmetic that only chooses among the rows of a constant into a gather, exactly."""

from __future__ import annotations

import math

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import INT32, is_float, is_integer
from nnkiln.passes.rewriting import Rules, rewrite

_RULES = Rules()
_ELEMENTWISE = [op for op, each in OPS.items() if each.kind is Kind.ELEMENTWISE and op != "table"]


def use_lookups(graph: Graph) -> Graph:
    has_choice = any(node.op == "equal" or _is_small_lookup(node) for node in graph.walk())
    return rewrite(graph, _RULES) if has_choice else graph


@_RULES.on("conv2d")
def product_with_one_hot(b: Builder, node: Node) -> Value | None:
    """One-hot rows times finite weights are rows of the weights. A row of zeros gives the bias."""
    x, weights, bias = node.inputs
    classes, channels = x.shape[3], weights.shape[0]
    is_product = weights.shape[1:] == (1, 1, classes) and node.attrs["stride"] == (1, 1)
    if not is_product or any(node.attrs["pad"]) or weights.data is None or bias.data is None:
        return None
    if not is_float(x.dtype) or not (one_hot := _one_hot(b, x)):
        return None
    if not np.isfinite(weights.data).all():
        return None
    labels, first = one_hot
    rows = b.transpose(b.reshape(weights, (1, channels, classes)), (0, 2, 1))
    rows = b.op("pad", b.cast(rows, bias.dtype), 0, padding=((0, 0), (0, 1), (0, 0)))
    labels = b.reshape(labels, (1, labels.type.size))
    nearest = b.op("clamp", labels, low=first, high=first + classes - 1)
    offsets = b.op("sub", b.cast(nearest, INT32), first) if first else b.cast(nearest, INT32)
    indices = b.op("select", b.op("equal", nearest, labels), offsets, classes)
    return b.reshape(b.op("gather", b.op("add", rows, bias), indices), node.output.shape)


@_RULES.on(*_ELEMENTWISE)
def arithmetic_on_the_table(b: Builder, node: Node) -> Value | None:
    """What is done alike to every row that is looked up can be done to the table, once."""
    shape = node.output.shape
    tables, indices = [], set()
    for x in node.inputs:
        if x.data is not None and math.prod(x.shape[:-1]) == 1:
            tables.append(b.reshape(x, x.shape[-1:]))
        elif x.shape == shape and (lookup := _maker(b, x)) and _is_small_lookup(lookup):
            tables.append(lookup.inputs[0])
            indices.add((lookup.inputs[1], lookup.inputs[0].shape))
        else:
            return None
    if len(indices) != 1:
        return None
    table = b.op(node.op, *tables, **node.attrs)
    if table.data is None:
        return None
    return b.reshape(b.op("gather", table, indices.pop()[0]), shape)


def _is_small_lookup(node: Node) -> bool:
    """Whether it gathers from constant floats, and no fewer rows than there are."""
    if node.op != "gather":
        return False
    table, indices = node.inputs
    return table.data is not None and is_float(table.dtype) and table.shape[1] <= indices.shape[1]


def _maker(b: Builder, x: Value) -> Node | None:
    """The producer, behind any reshapes, if it gave the rows the length that they have in x."""
    node = b.producer(x)
    while node and node.op == "reshape":
        node = b.producer(node.inputs[0])
    return node if node and node.outputs[0].shape[-1:] == x.shape[-1:] else None


def _one_hot(b: Builder, x: Value) -> tuple[Value, int] | None:
    """If x is 1 where an integer equals its place in a range: the integers, and the start."""
    numbers = _maker(b, x)
    if not numbers or numbers.op not in ("cast", "select"):
        return None
    condition, *choices = numbers.inputs
    for choice, wanted in zip(choices, (1, 0), strict=False):
        if choice.data is None or (choice.data != wanted).any():
            return None
    equal = _maker(b, condition)
    if not equal or equal.op != "equal" or not 0 < condition.type.size == x.type.size:
        return None
    labels, classes = sorted(equal.inputs, key=lambda operand: operand.data is not None)
    if classes.data is None or not is_integer(classes.dtype) or labels.shape[-1:] not in ((), (1,)):
        return None
    first = int(classes.data.flat[0])
    is_range = classes.data.reshape(-1).tolist() == list(range(first, first + x.shape[-1]))
    fits = classes.shape[-1:] == x.shape[-1:] and abs(first) + x.shape[-1] < 2**31
    return (labels, first) if is_range and fits else None
