"""Takes a batch through a run of layers one sample at a time, so that its tensors stay in cache.

Threads would rather share whole batches. Results must not depend on their number, so only layers
whose sums are formed in the same order for any batch are taken apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value, constant
from nnkiln.ir.types import INT32, is_float
from nnkiln.targets.native.problems import WINDOWED_OPS
from nnkiln.targets.native.processors import Processor

# What enters or leaves the loop is copied, so much more must stay within it.
_LEAST_BYTES_KEPT_PER_BYTE_COPIED = 4


def sample_by_sample(graph: Graph, cpu: Processor) -> Graph:
    if cpu.threads > 1:
        return graph
    nodes: list[Node] = []
    for batch, group in groupby(graph.nodes, lambda node: _separable_batch(cpu, node)):
        run = list(group)
        length = _spilling_length(cpu, run) if batch > 1 else 0
        nodes += [*_looped(graph, run[:length], batch), *run[length:]]
    return replace(graph, nodes=tuple(nodes))


def _computed(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.data is None]


def _separable_batch(cpu: Processor, node: Node) -> int:
    """The number of images that the node treats each on its own, or else 1."""
    if node.op not in WINDOWED_OPS and OPS[node.op].kind is not Kind.ELEMENTWISE:
        return 1
    if len(shape := node.output.shape) != 4 or _may_use_float_winograd(cpu, node):
        return 1
    stored = [
        x for x in node.inputs[: 1 if node.op in WINDOWED_OPS else None] if x.data is not None
    ]
    are_images = all(len(x.shape) == 4 and x.shape[0] == shape[0] for x in _computed(node))
    are_shared = all(len(x.shape) < 4 or x.shape[0] == 1 for x in stored)
    return shape[0] if are_images and are_shared else 1


def _may_use_float_winograd(cpu: Processor, node: Node) -> bool:
    if node.op != "conv2d" or not is_float(node.output.dtype) or max(node.attrs["stride"]) > 1:
        return False
    _, height, width, depth = node.inputs[1].shape
    return height == width == 3 and depth >= cpu.lanes(node.output.dtype)


def _spilling_length(cpu: Processor, run: Sequence[Node]) -> int:
    """Up to the last layer that reads more than the cache holds, with its epilogue.

    Later layers are better off with the whole batch, which reads their weights only once.
    """
    length = 0
    for position, node in enumerate(run):
        if node.op not in WINDOWED_OPS:
            length += 0 < length == position
        elif node.inputs[0].type.nbytes > cpu.l2_bytes // 2:
            length = position + 1
    return length


def _looped(graph: Graph, run: Sequence[Node], batch: int) -> Sequence[Node]:
    """A `while` that computes the results of the run, or the run itself if that gains nothing."""
    if not run:
        return run
    made, members = dict.fromkeys(node.output for node in run), set(run)
    needed = {x for node in graph.nodes if node not in members for x in node.inputs}
    leaving = [y for y in made if y in needed or y in graph.outputs]
    entering = list(dict.fromkeys(x for node in run for x in _computed(node) if x not in made))
    kept = sum(node.inputs[0].type.nbytes for node in run if node.op in WINDOWED_OPS)
    copied = sum(x.type.nbytes for x in (*entering, *leaving))
    if not leaving or kept < _LEAST_BYTES_KEPT_PER_BYTE_COPIED * copied:
        return run

    b = Builder(run[0].origin)
    blanks = [b.op("tile", constant([[[[0]]]], y.dtype), multiples=y.shape) for y in leaving]
    operands = (constant([0] * 4, INT32), *blanks, *entering)
    test = Builder(run[0].origin)
    corner, *_ = [test.input(x.dtype, x.shape) for x in operands]
    sample = test.op("slice", corner, start=(0,), size=(1,))
    condition = test.graph(test.op("greater", batch, sample))
    body = _turn(run, operands, entering, leaving)
    results = (Value(operands[0].type), *leaving)
    loop = Node("while", operands, results, {"condition": condition, "body": body}, run[0].origin)
    return [*b.graph(*blanks).nodes, loop]


def _turn(
    run: Sequence[Node],
    operands: Sequence[Value],
    entering: Sequence[Value],
    leaving: Sequence[Value],
) -> Graph:
    """Its operands are the corner of a sample, the results so far, and the entering batches."""
    b = Builder(run[0].origin)
    corner, *batches = (b.input(x.dtype, x.shape) for x in operands)
    current = {
        x: b.op("dynamic_slice", whole, corner, size=(1, *x.shape[1:]))
        for x, whole in zip(entering, batches[len(leaving) :], strict=True)
    }
    for node in run:
        b.origin = node.origin
        current[node.output] = b.op(
            node.op, *(current.get(x, x) for x in node.inputs), **node.attrs
        )
    results = [
        b.op("dynamic_update_slice", whole, current[y], corner)
        for y, whole in zip(leaving, batches, strict=False)
    ]
    return b.graph(b.op("add", corner, constant([1, 0, 0, 0], INT32)), *results)
