"""Machine code for single large convolutions, made from the core graphs that define them.

NumPy is several times as slow on them. Every other instruction's graph is evaluated with NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Graph, constant
from nnkiln.ir.types import FLOAT32, Array
from nnkiln.locks import new_lock
from nnkiln.targets.stackvm.tensors import Step, Window

View: TypeAlias = Callable[[Window, bool], Array]
_Runner: TypeAlias = Callable[[View], None]

# Compiling one takes some 30 ms, so it is done neither for little work nor without end.
_FEWEST_PRODUCTS = 1 << 14
_MOST_KERNELS = 1024
# A kernel stores its input with the padding, which the limit on memory knows nothing of.
_MOST_GROWTH_BY_PADDING = 16


class Kernels:
    """Those of one program. Each is compiled when its instruction first runs."""

    def __init__(self, is_constant: Callable[[Window], bool], most_bytes: int) -> None:
        self._is_constant, self._spare_bytes = is_constant, most_bytes
        self._runners: dict[Graph, _Runner] = {}
        self._lock = new_lock()

    def run(self, step: Step, view: View) -> None:
        runner = self._runners.get(step.graph)
        if runner is None and step.graph.name == "conv2d":
            with self._lock:
                runner = self._runners.get(step.graph) or self._prepared(step, view)
        (runner or step.run)(view)

    def _prepared(self, step: Step, view: View) -> _Runner | None:
        weights = step.reads[1:]
        size = sum(window.size * window.dtype.itemsize for window in weights)
        if len(self._runners) == _MOST_KERNELS or size > self._spare_bytes:
            return None
        if not (all(map(self._is_constant, weights)) and _is_worth_compiling(step)):
            return None
        self._runners[step.graph] = _compiled(step, view)
        self._spare_bytes -= size
        return self._runners[step.graph]


def _is_worth_compiling(step: Step) -> bool:
    (source, filters, _), (result,) = step.reads, step.writes
    if result.dtype != FLOAT32 or result.size * math.prod(filters.shape[1:]) < _FEWEST_PRODUCTS:
        return False
    height, width = source.shape[2:]
    pads = (node.attrs["pad"] for node in step.graph.nodes if "pad" in node.attrs)
    padded = ((height + top + bottom) * (width + left + right) for top, bottom, left, right in pads)
    return all(size <= _MOST_GROWTH_BY_PADDING * height * width for size in padded)


def _compiled(step: Step, view: View) -> _Runner:
    from nnkiln.targets import native  # LLVM is slow to load.

    graph, source, (result,) = step.graph, step.reads[0], step.writes
    fixed = zip(graph.inputs[1:], step.reads[1:], strict=True)
    weights = {x: constant(view(window, False).copy()) for x, window in fixed}
    nodes = (replace(n, inputs=tuple(weights.get(x, x) for x in n.inputs)) for n in graph.nodes)
    # Strict code treats infinities and subnormal numbers as nncase's plain loops do.
    kernel = native.compile_graph(Graph(graph.inputs[:1], (*nodes,), graph.outputs), strict=True)

    def run(view: View) -> None:
        x, y = view(source, False), view(result, True)
        y[...] = kernel.call(
            x if x.flags.c_contiguous and x.flags.aligned else np.array(x, order="C")
        )

    return run
