"""The forms that a core graph takes before it is planned."""

from __future__ import annotations

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import INT16, is_float
from nnkiln.passes.constant_folding import fold_constants
from nnkiln.passes.dead_channels import drop_dead_channels, has_empty_filters
from nnkiln.passes.fusion import fuse
from nnkiln.passes.repetitions import broadcast_repetitions
from nnkiln.passes.simplification import simplify
from nnkiln.passes.unit_axes import sink_unit_reshapes
from nnkiln.targets.native.emitters.tables import is_shuffled
from nnkiln.targets.native.legalization import legalize
from nnkiln.targets.native.legalization.curves import with_curves_computed
from nnkiln.targets.native.pairing import pair_channels
from nnkiln.targets.native.processors import FloatMode, Processor


def legal_form(graph: Graph, cpu: Processor) -> Graph:
    graph = with_curves_computed(graph) if cpu.is_microcontroller else graph
    legal = sink_unit_reshapes(simplify(fold_constants(legalize(graph))))
    multiple = max(4, cpu.lanes(INT16))  # a word of bytes, or a vector of them widened
    # The search takes some 30 ms for a million weights, which firmware can always afford.
    if cpu.is_microcontroller or has_empty_filters(legal, multiple):
        legal = drop_dead_channels(legal, multiple)
    return pair_channels(legal, cpu)


def fused_form(legal: Graph, cpu: Processor) -> Graph:
    # Shuffles need full vectors of bytes, and more registers than an epilogue has to spare.
    return broadcast_repetitions(fuse(legal, apart=lambda node: is_shuffled(cpu, node)))


def flushing_mode(legal: Graph, cpu: Processor) -> FloatMode | None:
    """In sums of float products, subnormal numbers can cost a hundred cycles each."""
    sums_floats = any(
        OPS[node.op].kind in (Kind.CONTRACTION, Kind.WINDOW) and is_float(node.output.dtype)
        for node in legal.walk()
    )
    return cpu.float_mode if sums_floats and not cpu.strict else None
