"""Raises a core graph to layer ops, which is how a model from elsewhere gets into a TFLite file.

A composite with the attribute `layer` is a layer op that lowering has kept, and becomes that again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nnkiln.core.builder import Builder
from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.types import FLOAT16, FLOAT32, INT32, INT64, Quantization, TensorType
from nnkiln.layers.blockers import Blocker, blockers_of, describe
from nnkiln.layers.raising import elementwise, expansions, kept, movement, windows  # noqa: F401
from nnkiln.layers.raising.raiser import RAISINGS, Entry, Raiser, signed
from nnkiln.passes.rewriting import rewrite

# Where a kernel lacks a type, it computes in one that holds all of its values.
_WIDER = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), INT32),
    "uint32": INT64,
    "float16": FLOAT32,
}


@dataclass(frozen=True, slots=True)
class Raised:
    graph: Graph
    notes: tuple[str, ...]  # on the operators that no longer do quite the same


def raise_graph(core: Graph, names: Sequence[str], stored_options: kept.StoredOptions) -> Raised:
    """`names` are those of the outputs. One `UnsupportedError` lists every blocker."""

    def expand(b: Builder, node: Node) -> Value | tuple[Value, ...] | None:
        if node.op != "composite":
            return expansions.RULES(b, node)
        is_kept = "layer" in node.attrs and kept.is_writable(node.attrs["layer"], stored_options)
        return None if is_kept else b.inline(node.attrs["body"], node.inputs)

    walk = _Walk()
    graph = walk.graph(rewrite(core, expand), names)
    if walk.blockers:
        raise UnsupportedError("TFLite's operators cannot say:", describe(walk.blockers))
    return Raised(graph, describe(walk.notes))


@dataclass(frozen=True, slots=True)
class _Walk:
    blockers: list[Blocker] = field(default_factory=list)
    notes: list[Blocker] = field(default_factory=list)

    def graph(self, core: Graph, names: Sequence[str] | None = None, handed_on: int = 0) -> Graph:
        """The last `handed_on` inputs are outputs too, as in the body of a WHILE."""
        r = Raiser({y: node for node in core.nodes for y in node.outputs})
        wanted = _wanted_scales(core)
        for x in core.inputs:
            r.raised[x] = Value(TensorType(x.dtype, x.shape, wanted.get(x)), x.name)
        inputs = tuple(r.raised[x] for x in core.inputs)
        for node in core.nodes:
            r.origin = node.origin
            try:
                results = self._node(r, node, wanted)
            except UnsupportedError as error:
                self.blockers.append((f"{_source(node)}, which needs {error}", node.origin))
                results = [Value(y.type) for y in node.outputs]
            r.raised.update(zip(node.outputs, results, strict=True))
        outputs: list[Value] = []
        for y in map(r.plain, core.outputs):
            # Each output is a computed tensor of its own, so that it has its own name and memory.
            outputs.append(y if y in r.producers and y not in outputs else r.copy(y, y.type))
        named = {y: replace(y, name=name) for y, name in zip(outputs, names or (), strict=False)}
        nodes = tuple(
            replace(
                node,
                inputs=tuple(named.get(x, x) for x in node.inputs),
                outputs=tuple(named.get(y, y) for y in node.outputs),
            )
            for node in r.made
        )
        results = [*(named.get(y, y) for y in outputs), *inputs[len(inputs) - handed_on :]]
        graph = Graph(inputs, nodes, tuple(results), core.name).pruned()
        for node in graph.nodes:
            if not node.subgraphs():
                self.blockers.extend(blockers_of(node, set()))
        return graph

    def _node(self, r: Raiser, node: Node, wanted: dict[Value, Quantization]) -> Sequence[Value]:
        match node.op:
            case "composite":
                return kept.raise_kept(r, node)
            case "check":
                self.notes.append((f"{_source(node)} leaves its checks to the engine", node.origin))
                return ()
            case "if":
                graphs = {"then": node.attrs["then"], "else": node.attrs["otherwise"]}
                branches = {role: self.graph(graph) for role, graph in graphs.items()}
                tensors = [y.type for y in node.outputs]
                return r.results("IF", tensors, *map(r.plain, node.inputs), **branches)
            case "while":
                carried = len(node.outputs)
                test = self.graph(node.attrs["condition"])
                body = self.graph(node.attrs["body"], handed_on=len(node.inputs) - carried)
                tensors, operands = [x.type for x in node.inputs], map(r.plain, node.inputs)
                return r.results("WHILE", tensors, *operands, cond=test, body=body)[:carried]
            case "erf":
                b = Builder(node.origin)
                x = b.input(node.output.dtype, node.output.shape)
                series = b.graph(expansions.erf(b, x))
                r.raised[x] = r.plain(node.inputs[0])
                for each in series.nodes:
                    r.raised[each.output] = self._node(r, each, {})[0]
                return [r.raised[series.outputs[0]]]
        if node.op not in RAISINGS:
            raise UnsupportedError(node.op)
        if windows.is_integer_product(node):
            self.notes.append((f"{_source(node)} sums its integers in float32", node.origin))
            y = RAISINGS[node.op].run(r, node, *windows.as_floats(r, node))
            return [r.cast(y, node.output.dtype)]
        return [_raise(r, node, RAISINGS[node.op], wanted.get(node.output))]


def _source(node: Node) -> str:
    return node.origin.op if node.origin else node.op


def _raise(r: Raiser, node: Node, entry: Entry, wanted: Quantization | None) -> Value:
    picked = _picked(node)
    known = (r.scale_of(x) for x in picked)
    scale = next((each for each in (*known, wanted) if each and not each.per_channel), None)
    if picked and scale and node.output.dtype.name in ("int8", "uint8"):
        dtype = signed(node.output.dtype, scale)
        operands = [r.scaled(x, scale, dtype) if x in picked else r.plain(x) for x in node.inputs]
        return entry.run(r, node, *operands)
    operands = [r.scaled(x, None, x.dtype) if x in picked else r.plain(x) for x in node.inputs]
    operands = [x if x.dtype.name in entry.types else _widened(r, node, x) for x in operands]
    y = entry.run(r, node, *operands)
    result = r.cast(y, node.output.dtype)
    if (y.dtype, result.dtype) == (FLOAT32, FLOAT16):
        r.unrounded[result] = y
    return result


def _widened(r: Raiser, node: Node, x: Value) -> Value:
    """Floats hold small integers too, but only an op that picks elements treats them alike."""
    floats = [FLOAT32] if _picked(node) and x.dtype.itemsize <= 2 else []
    for dtype in (_WIDER.get(x.dtype.name, x.dtype), *floats):
        if dtype.name in RAISINGS[node.op].types:
            return r.cast(r.unrounded.get(x, x), dtype)
    raise UnsupportedError(f"{node.op} of {x.dtype.name}")


def _picked(node: Node) -> tuple[Value, ...]:
    """The operands whose scale is the result's."""
    positions = RAISINGS[node.op].keeps_scale if node.op in RAISINGS else None
    return () if positions is None else tuple(node.inputs[i] for i in positions) or node.inputs


def _wanted_scales(core: Graph) -> dict[Value, Quantization]:
    """The scales that layer ops state for their operands, spread back through movement."""
    wanted: dict[Value, Quantization] = {}
    for node in reversed(core.nodes):
        if node.op == "composite":
            wanted.update((x, scale) for x, scale in kept.core_operands(node) if scale)
        elif (picked := _picked(node)) and (scale := wanted.get(node.output)):
            wanted.update(dict.fromkeys(() if scale.per_channel else picked, scale))
    return wanted
