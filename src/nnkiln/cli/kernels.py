"""Says what each kernel call of a native program is for."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnkiln.cli.work import multiply_accumulates
from nnkiln.core.ops import OPS
from nnkiln.ir.graph import Graph, Node, Origin
from nnkiln.ir.types import DType, Shape
from nnkiln.passes.fusion import ANCHORS
from nnkiln.targets.native.planning import Call
from nnkiln.targets.native.schedules.nest import NestSchedule


@dataclasses.dataclass(frozen=True, slots=True)
class Purpose:
    layers: tuple[Origin, ...]
    kind: str
    shape: Shape  # of the result
    weights: Shape | None  # or of the second factor
    schedule: str
    operations: float  # two for each product that the layers' definition has
    sums: DType | None  # the type that products are summed in


def purposes(calls: Sequence[Call]) -> list[Purpose]:
    """Where several calls compute one node, each is given an equal part of its operations."""
    parts = Counter(call.node for call in calls if not _prepares(call, calls))
    return [
        _preparation(call) if _prepares(call, calls) else _computation(call, parts[call.node])
        for call in calls
    ]


def _nodes(call: Call) -> Sequence[Node]:
    if call.node is None:
        return ()
    return call.node.attrs["body"].nodes if call.node.op == "composite" else (call.node,)


def _anchors(call: Call) -> list[Node]:
    return [node for node in _nodes(call) if OPS[node.op].kind in ANCHORS]


def _prepares(call: Call, calls: Sequence[Call]) -> bool:
    """Whether it only brings a tensor into the place or the layout that another call needs."""
    if call.node is None:
        return True
    if not (_anchors(call) and isinstance(call.schedule, NestSchedule | None)):
        return False
    return call is not next(other for other in reversed(calls) if other.node is call.node)


def _preparation(call: Call) -> Purpose:
    shapes = [x.shape for x in call.arguments if not isinstance(x, int)]
    layers = (call.origin,) if call.origin and call.node else ()
    kind = "copy" if call.schedule else "border"
    return Purpose(layers, kind, shapes[0] if shapes else (), None, _spelt(call.schedule), 0, None)


def _computation(call: Call, parts: int) -> Purpose:
    assert call.node is not None
    nodes, anchors = _nodes(call), _anchors(call)
    layers = tuple(dict.fromkeys(node.origin for node in nodes if node.origin))
    kind = "elementwise" if call.node.op == "composite" else call.node.op
    kind = "+".join(node.op for node in anchors) or kind
    shape = call.node.outputs[0].shape if call.node.outputs else ()
    products = multiply_accumulates(Graph((), tuple(anchors), ())).total()
    weights, sums = None, None
    if products:
        weights = next(node.inputs[1].shape for node in anchors if len(node.inputs) > 1)
        sums = anchors[0].output.dtype
    return Purpose(layers, kind, shape, weights, _spelt(call.schedule), 2 * products / parts, sums)


def _spelt(schedule: object) -> str:
    """As in `contraction pixels=6 vectors=2 wraps`. Defaults are left out."""
    if not dataclasses.is_dataclass(schedule):
        return "" if schedule is None else str(schedule)
    words = [re.sub("Schedule$", "", type(schedule).__name__).lower()]
    for field in dataclasses.fields(schedule):
        value = getattr(schedule, field.name)
        if isinstance(value, int) and value == field.default:
            continue
        if dataclasses.is_dataclass(value):
            words.append(f"({_spelt(value)})")
        elif value is True:
            words.append(field.name)
        elif isinstance(value, int | str | tuple | np.dtype) and value is not False:
            words.append(f"{field.name}={value}".replace(" ", ""))
    return " ".join(words)
