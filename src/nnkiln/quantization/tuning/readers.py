"""Narrows a tensor's range to the values that its readers can tell apart."""

from __future__ import annotations

import math
from collections.abc import Mapping

from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.quantization.planning import Range

_EVERYTHING = (-math.inf, math.inf)
_BENDING = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "HARD_SWISH": (-3.0, math.inf),
}
_MOVING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")


def narrowed(
    graph: Graph, ranges: Mapping[Value, Range], peaks: Mapping[Value, float], bits: int
) -> dict[Value, Range]:
    """`peaks` has, for the input of each softmax, the least that the winner of a row ever was."""
    needed = dict.fromkeys(graph.outputs, _EVERYTHING)
    for node in reversed(graph.nodes):
        if node.op in _MOVING:
            low, high = needed.get(node.output, _EVERYTHING)
        else:
            low, high = _distinguished(node, peaks, bits)
        for x in node.inputs:
            others = needed.get(x, (low, high))
            needed[x] = (min(low, others[0]), max(high, others[1]))

    def within(tensor: Value, low: float, high: float) -> Range:
        least, most = needed.get(tensor, _EVERYTHING)
        return min(max(low, least), high), max(min(high, most), low)

    return {tensor: within(tensor, *bounds) for tensor, bounds in ranges.items()}


def _distinguished(node: Node, peaks: Mapping[Value, float], bits: int) -> Range:
    """Beyond this range, the result changes by less than half of its own step."""
    reach = math.log(2 ** (bits + 1))
    if node.op == "SOFTMAX" and node.inputs[0] in peaks and node.attrs["beta"] > 0:
        classes = node.inputs[0].shape[-1]
        return peaks[node.inputs[0]] - (reach + math.log(classes)) / node.attrs["beta"], math.inf
    saturating = {"LOGISTIC": (-reach, reach), "TANH": (-reach / 2, reach / 2)}
    return (saturating | _BENDING).get(node.op, _EVERYTHING)
