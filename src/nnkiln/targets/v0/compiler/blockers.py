"""What the machine cannot express."""

from __future__ import annotations

from collections.abc import Iterator

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph, Node
from nnkiln.layers.blockers import Blocker, describe
from nnkiln.targets.v0.compiler.legalization.windows import MOST_TAPS, has_too_many_taps
from nnkiln.targets.v0.operands import MOST_RANK

_MOST_RESULTS = 255  # a list's count is one byte
_MOST_ELEMENTS = 2**31 - 1  # sizes are int32
_TOO_LARGE = f"a tensor of more than {_MOST_ELEMENTS:,} elements"


def refuse_blocked(graph: Graph) -> None:
    """For a legalised graph, because a convolution's patches are larger than its input."""
    if blockers := describe(_blockers(graph)):
        raise UnsupportedError("V0 cannot express all of the model:", blockers)


def _blockers(graph: Graph) -> Iterator[Blocker]:
    if len(graph.outputs) > _MOST_RESULTS:
        yield f"{len(graph.outputs)} outputs, where a function has {_MOST_RESULTS} at most", None
    if any(x.type.size > _MOST_ELEMENTS for x in (*graph.inputs, *graph.outputs)):
        yield f"an input or output that is {_TOO_LARGE}", None
    for node in graph.walk():
        name = node.origin.op if node.origin else node.op
        yield from ((f"{name} with {reason}", node.origin) for reason in _reasons(node))


def _reasons(node: Node) -> Iterator[str]:
    if node.op in ("variable", "assign"):
        yield "state that is not among the inputs and outputs"
    if any(x.type.size > _MOST_ELEMENTS for x in (*node.inputs, *node.outputs)):
        yield _TOO_LARGE
    if has_too_many_taps(node):
        yield f"a window that would take more than {MOST_TAPS:,} copies"
    if node.op.startswith("dynamic_") and len(node.output.shape) > MOST_RANK:
        yield f"a start known only at run time, on more than {MOST_RANK} axes"
