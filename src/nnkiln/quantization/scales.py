"""Gives the activations their scales. Tensors that must have the same one form a class."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import INT8, Array, DType, Quantization, limits
from nnkiln.quantization.planning import Plan, Range
from nnkiln.quantization.rules import RULES, activations, floats

# A float tensor in one integer type. It has two forms where int8 and int16 layers meet.
Form: TypeAlias = tuple[Value, DType]

# A part of a concatenation that others read too may lose one bit to it. Beyond, it is requantised.
_MOST_WIDENING = 2
# Products of two scales must stay normal float32 numbers.
_LEAST_SCALE = 2.0**-50


def quantization_for(span: Range, dtype: DType, symmetric: bool = False) -> Quantization:
    """Zero is exact. int16 is always symmetric."""
    low, high = _union([span])
    least, most = limits(dtype)
    if symmetric or dtype != INT8:
        return Quantization((_stored_scale(max(-low, high), most),), (0,))
    scale = _stored_scale(high - low, most - least)
    return Quantization((scale,), (min(round(least - low / scale), most),))


def range_of(data: Array) -> Range:
    return float(data.min(initial=0)), float(data.max(initial=0))


def choose_scales(plan: Plan, ranges: Mapping[Value, Range]) -> dict[Form, Quantization]:
    """A layer that shares its scale takes its result's, and an operand may then have another."""
    classes = _Classes(ranges)
    for x in plan.integer_interface:
        classes.of((x, plan.dtype)).readers.update([None] * (x in plan.graph.outputs))
    joins = []
    for node in plan.integer_nodes:
        dtype, rule = plan.precisions[node], RULES[node.op]
        operands = [classes.of((x, dtype)) for x in activations(node)]
        results = [classes.of((y, dtype)) for y in floats(node.outputs)]
        if rule.shares_scale and len(floats(node.inputs)) == 1:
            whole = classes.merge([*operands, *results])
            # Calibration need not have gathered every row of a table.
            tables = (range_of(x.data) for x in floats(node.inputs) if x.data is not None)
            whole.span = _union([whole.span, *tables])
            continue
        for operand in operands:
            operand.readers.add(node)
        for result in results:
            result.fixed = rule.fixed.get(dtype)
        if rule.shares_scale:
            joins.append(node)
    if not plan.integer_io:
        for node in plan.integer_nodes:
            for y in set(floats(node.outputs)).intersection(plan.graph.outputs):
                classes.of((y, plan.precisions[node])).readers.add(None)
    for node in joins:
        _join(classes, node, plan.precisions[node])
    for node in plan.integer_nodes:
        _limit_refinement(classes, node, plan.precisions[node])
    return {form: each.quantization for form, each in classes.by_form.items()}


@dataclass(slots=True, eq=False)
class _Class:
    dtype: DType
    span: Range
    members: list[Form]
    fixed: Quantization | None = None
    readers: set[Node | None] = field(default_factory=set)  # None is the model's caller
    most_scale: float = math.inf  # that the other readers of earlier parts put up with

    @property
    def quantization(self) -> Quantization:
        return self.fixed or quantization_for(self.span, self.dtype)


class _Classes:
    def __init__(self, ranges: Mapping[Value, Range]) -> None:
        self._ranges = ranges
        self.by_form: dict[Form, _Class] = {}

    def of(self, form: Form) -> _Class:
        if form not in self.by_form:
            self.by_form[form] = _Class(form[1], self._ranges.get(form[0], (0, 0)), [form])
        return self.by_form[form]

    def merge(self, classes: Iterable[_Class]) -> _Class:
        whole, *parts = dict.fromkeys(classes)
        for part in parts:
            whole.span = _union([whole.span, part.span])
            whole.fixed = whole.fixed or part.fixed
            whole.most_scale = min(whole.most_scale, part.most_scale)
            whole.members += part.members
            whole.readers |= part.readers
            self.by_form.update(dict.fromkeys(part.members, whole))
        return whole


def _join(classes: _Classes, node: Node, dtype: DType) -> None:
    """The result takes in each operand that it does not spoil. The others are requantised."""
    result = classes.of((node.outputs[0], dtype))
    parts = list(dict.fromkeys(classes.of((x, dtype)) for x in activations(node)))
    fixed = {part.fixed for part in parts}
    if len(fixed) == 1 and parts[0].fixed and len(activations(node)) == len(floats(node.inputs)):
        classes.merge([result, *parts])
        return
    parts = [part for part in parts if not part.fixed]
    widest = _union(each.span for each in (result, *parts))
    scale = quantization_for(widest, dtype).scales[0]
    for part in parts:
        most = part.most_scale
        if part.readers - {node}:
            most = min(most, _MOST_WIDENING * part.quantization.scales[0])
        if scale <= most:
            part.most_scale = most
            part.readers.discard(node)
            result = classes.merge([result, part])


def _limit_refinement(classes: _Classes, node: Node, dtype: DType) -> None:
    if not (most := RULES[node.op].most_refinement):
        return
    operands = (
        classes.of((x, dtype)).quantization
        if x.data is None
        else quantization_for(range_of(x.data), dtype)
        for x in node.inputs
    )
    result = classes.of((node.output, dtype))
    shortfall = max(each.scales[0] for each in operands) / most / result.quantization.scales[0]
    if shortfall > 1:
        low, high = result.span if any(result.span) else (0, 1)
        result.span = (low * shortfall, high * shortfall)


def _union(spans: Iterable[Range]) -> Range:
    ends = [0.0, *(end for span in spans for end in span)]
    return min(ends), max(ends)


def _stored_scale(width: float, steps: int) -> float:
    """As a file holds it. A tensor of zeros is taken to reach 1."""
    return float(np.float32(max((width or 1) / steps, _LEAST_SCALE)))
