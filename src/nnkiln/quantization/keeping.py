"""Finds the layers that the user wants in higher precision."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import TypeAlias

from nnkiln.errors import OptionError
from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import FLOAT32, INT16, DType
from nnkiln.model import Model, check_choice
from nnkiln.quantization.rules import floats

# Each is a layer's number, a tensor's name or a glob, or an operator's type. It may end in
# "=float" or "=int16"; a mapping has those words as its values.
Keep: TypeAlias = str | int | Iterable[str | int] | Mapping[str | int, str]

_PRECISIONS = {"float": FLOAT32, "int16": INT16}
# In the spellings of TFLite and of ONNX.
_ABSORBED = {
    "ADD",
    "SUB",
    "MUL",
    "DIV",
    "BATCHNORMALIZATION",
    "CLIP",
    "RELU",
    "RELU6",
    "RELU_N1_TO_1",
}
_NUMBER = re.compile(r"(?:([0-9]{1,9}):)?([0-9]{1,9})")


def kept_nodes(source: Model, layers: Model, keep: Keep) -> dict[Node, DType]:
    """`keep` speaks of `source`, and the result of `layers`, which was made from it.

    Where several entries name one layer, the last wins.
    """
    before, after = _nodes(source), _nodes(layers)
    producers = {y: node for node in before for y in node.outputs}
    kept: dict[Node, DType] = {}
    for name, precision in _entries(keep):
        named = _matching(name, [*before, *after])
        if not named:
            raise OptionError(f"keep: no layer matches {name!r}; {_advice(name, before)}")
        found = [
            node
            for each in named
            for node in _successors(each, after, producers)
            if floats((*node.inputs, *node.outputs))
        ]
        if not found:
            raise OptionError(
                f"keep: {name!r} is {named[0].place}, which is optimised away or has no floats to "
                "keep; name the layer that reads or makes its data"
            )
        kept.update(dict.fromkeys(found, precision))
    return kept


def _successors(node: Node, after: Sequence[Node], producers: Mapping[Value, Node]) -> list[Node]:
    """What a node has become. A scale, a shift or a clamp may be part of the layer before it."""
    while True:
        found = [n for n in after if n is node or (node.origin and n.origin == node.origin)]
        computed = [x for x in node.inputs if x.data is None]
        if found or _types(node)[-1].upper() not in _ABSORBED or not computed:
            return found
        if computed[0] not in producers:
            return []
        node = producers[computed[0]]


def _nodes(model: Model) -> list[Node]:
    return [node for graph in model.module.graphs() for node in graph.nodes]


def _entries(keep: Keep) -> list[tuple[str, DType]]:
    if isinstance(keep, Mapping):
        pairs = [(_text(name), precision) for name, precision in keep.items()]
    else:
        given = keep if isinstance(keep, Iterable) and not isinstance(keep, str | bytes) else [keep]
        pairs = [_split(_text(each)) for each in given]
    for _, precision in pairs:
        check_choice("a precision in keep", precision, _PRECISIONS)
    return [(name, _PRECISIONS[precision]) for name, precision in pairs]


def _text(name: object) -> str:
    if isinstance(name, bool) or not isinstance(name, str | Integral):
        raise OptionError(f"keep takes the numbers and names of layers, not {name!r}")
    return str(name)


def _split(entry: str) -> tuple[str, str]:
    found = re.fullmatch(r"(.+)=(u?int\d*|float\d*)", entry, re.DOTALL)
    return (found[1], found[2]) if found else (entry, "float")


def _matching(name: str, nodes: Sequence[Node]) -> list[Node]:
    """The first reading of the name that matches anything."""
    number = _NUMBER.fullmatch(name)
    place = (int(number[1] or 0), int(number[2])) if number else None
    readings = (
        [n for n in nodes if n.origin and (n.origin.subgraph, n.origin.index) == place],
        [n for n in nodes if name in _types(n)],
        [n for n in nodes if name in _names(n)],
        [n for n in nodes if name.upper() in map(str.upper, _types(n))],
        [n for n in nodes if any(fnmatchcase(each, name) for each in _names(n))],
    )
    return next(filter(None, readings), [])


def _types(node: Node) -> list[str]:
    return [node.op, node.origin.op] if node.origin else [node.op]


def _names(node: Node) -> list[str]:
    return [y.name for y in node.outputs if y.name]


def _advice(name: str, nodes: Sequence[Node]) -> str:
    if _NUMBER.fullmatch(name):
        numbers = (n.origin.index for n in nodes if n.origin and not n.origin.subgraph)
        return f"the layers are numbered from 0 to {max(numbers, default=0)}"
    known = {each.lower(): each for n in nodes for each in (_types(n)[-1], *_names(n))}
    containing = sorted((each for each in known if name.lower() in each), key=len)
    near = dict.fromkeys([*containing, *difflib.get_close_matches(name.lower(), known)])
    if near:
        return f"did you mean {' or '.join(repr(known[each]) for each in list(near)[:3])}?"
    return f"the operators are {', '.join(sorted({_types(node)[-1] for node in nodes}))}"
