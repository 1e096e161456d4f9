"""The values of a fused group at one site, each emitted when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from nnkiln.ir.graph import Node, Value
from nnkiln.ir.types import DType, TensorType, is_integer, limits
from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.emitters.integers import Pending
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.integer_lines import IntegerLine
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.requantization import FloatScale
from nnkiln.targets.native.views import View

Element: TypeAlias = Reg | Pending
Rule: TypeAlias = Callable[["Scope", Node], Element]


@dataclass(frozen=True, slots=True)
class Group:
    """Core ops that become one kernel: at most one anchor, and elementwise ops around it."""

    nodes: tuple[Node, ...]
    operands: Mapping[Value, View]
    result: Value
    destination: View
    float_scales: Mapping[Node, FloatScale] = field(default_factory=dict)
    integer_lines: Mapping[Node, IntegerLine] = field(default_factory=dict)

    @staticmethod
    def copying(source: View, destination: View) -> Group:
        value = Value(TensorType(destination.dtype, destination.shape))
        return Group((), {value: source}, value, destination)


class Scope:
    def __init__(self, kernel: Kernel, group: Group, site: Site, rules: Mapping[str, Rule]) -> None:
        self.kernel, self.cpu, self.site = kernel, kernel.cpu, site
        self.known: dict[Value, Element] = {}
        self.group, self._rules = group, rules
        self._producers = {node.output: node for node in group.nodes}

    def element(self, value: Value) -> Element:
        if value not in self.known:
            if node := self._producers.get(value):
                self.known[value] = self._rules[node.op](self, node)
            elif value.data is not None:
                self.known[value] = self.kernel.constant(value.data, self.site)
            else:
                self.known[value] = self._load(self.group.operands[value])
        return self.known[value]

    def reg(self, value: Value) -> Reg:
        return plain(self.cpu, self.element(value), value.dtype)

    def pending(self, value: Value) -> Pending:
        return _pending(self.element(value))

    def store_result(self) -> None:
        destination, element = self.group.destination, self.element(self.group.result)
        self.kernel.store(destination, self.site, encoded(self.cpu, destination, element))

    def _load(self, view: View) -> Element:
        return decoded(view, self.kernel.load(view, self.site))


def plain(cpu: Processor, element: Element, dtype: DType) -> Reg:
    return element.to(dtype) if isinstance(element, Reg) else element.settled(cpu, dtype)


def decoded(view: View, stored: Reg) -> Element:
    if not is_integer(view.dtype):
        return stored
    (low, high), offset = limits(view.dtype), view.encoding.offset
    return Pending.of(stored, (low + offset, high + offset), -offset)


def encoded(cpu: Processor, view: View, element: Element) -> Reg:
    dtype, offset = view.encoding
    return plain(cpu, _pending(element).plus(offset) if is_integer(dtype) else element, dtype)


def _pending(element: Element) -> Pending:
    return element if isinstance(element, Pending) else Pending.of(element)
