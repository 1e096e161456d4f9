"""If, in terms of the layer op IF."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.errors import GraphError
from nnkiln.formats.onnx.translation import Translation, onnx_structure
from nnkiln.ir.graph import constant
from nnkiln.layers.scope import Lowered
from nnkiln.layers.structure.control import BranchError, if_, subgraph
from nnkiln.layers.table import ValueNeeded


@onnx_structure("If", "condition", "A branch that does not fit the shapes fails only if taken")
def branch(t: Translation) -> Sequence[Lowered] | None:
    count = len(t.node.inputs) - 1
    graphs = {role: subgraph(t.node, f"{role}_branch", count) for role in ("then", "else")}
    node, condition = replace(t.node, attrs=graphs), t.scope.tensor(t.node.inputs[0])
    try:
        return if_(t.scope, node)
    except ValueNeeded:
        raise ValueNeeded(condition, "condition") from None
    except BranchError as failure:
        if not isinstance(failure.error, GraphError):
            raise
        is_then_broken = failure.is_then
        message = f"its branch cannot run on these shapes: {failure.node.place}: {failure.error}"
    avoided = t.op("logical_not", condition) if is_then_broken else condition
    t.builder.results("check", avoided, message=message)
    return if_(t.scope, replace(node, inputs=(constant(not is_then_broken), *node.inputs[1:])))
