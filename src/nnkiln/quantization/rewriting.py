"""Rewrites a float graph with integer activations, given their ranges."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph, Node, Origin, Value
from nnkiln.ir.types import FLOAT32, INT16, DType, Quantization, is_integer
from nnkiln.layers.rewrites.versions import with_version
from nnkiln.model import Model
from nnkiln.quantization import weights
from nnkiln.quantization.planning import Plan, Range
from nnkiln.quantization.rules import RULES, Product, Rule, floats
from nnkiln.quantization.scales import choose_scales, quantization_for, range_of
from nnkiln.quantization.weights import WeightQuantizer, nearest_weights


@dataclass(frozen=True, slots=True)
class Rewritten:
    """Every integer layer with weights has a bias, at the position that its rule gives."""

    graph: Graph
    sources: Mapping[Node, Node]  # the float node of each node, but for QUANTIZE and DEQUANTIZE
    notes: tuple[str, ...]


def rewrite(
    plan: Plan, ranges: Mapping[Value, Range], quantize_weights: WeightQuantizer = nearest_weights
) -> Rewritten:
    """`ranges` has each of `plan.tensors`."""
    plan = plan.given(ranges)
    return _Rewriter(plan, {x: ranges[x] for x in plan.tensors}, quantize_weights).run()


def entry_graph(model: Model) -> Graph:
    """The graph of the model's signature, with its inputs and outputs in the file's order."""
    module = model.module
    return module.graph if model.signature is None else module.signatures[model.signature].graph


def with_entry_graph(model: Model, graph: Graph, notes: tuple[str, ...] = ()) -> Model:
    """The model with `graph` in the place of its `entry_graph`, and with further notes."""
    module, old = model.module, entry_graph(model)
    if any(old in node.subgraphs().values() for each in module.graphs() for node in each.nodes):
        raise UnsupportedError(f"{model.name}: another subgraph calls the one to be quantised")
    signatures = {
        key: replace(each, graph=graph) if each.graph is old else each
        for key, each in module.signatures.items()
    }
    main = graph if module.graph is old else module.graph
    module = replace(module, graph=main, signatures=signatures, numberings=())
    return replace(model, module=module, notes=(*model.notes, *notes))


def notes_on_other_signatures(model: Model) -> tuple[str, ...]:
    return tuple(
        f"signature '{key}' stays float: the samples are for another; quantise it by its name"
        for key, each in model.module.signatures.items()
        if each.graph is not entry_graph(model) and not integer_activation(each.graph)
    )


def integer_activation(graph: Graph) -> Value | None:
    """The first tensor that is quantised and no constant."""
    computed = (*graph.inputs, *(y for node in graph.nodes for y in node.outputs))
    return next((x for x in computed if x.type.quantization and is_integer(x.dtype)), None)


class _Rewriter:
    def __init__(
        self, plan: Plan, ranges: Mapping[Value, Range], quantize_weights: WeightQuantizer
    ) -> None:
        self._plan, self._quantize_weights = plan, quantize_weights
        self._scales = choose_scales(plan, ranges)
        self._nodes: list[Node] = []
        self._sources: dict[Node, Node] = {}
        # The first form of a tensor is the one in which it is computed.
        self._forms: dict[Value, dict[tuple[DType, Quantization | None], Value]] = {}
        graph, integers = plan.graph, set(plan.integer_interface)
        self._interface = {
            x: plan.dtype if x in integers else FLOAT32
            for x in floats((*graph.inputs, *graph.outputs))
            if x.data is None
        }

    def run(self) -> Rewritten:
        graph = self._plan.graph
        inputs = tuple(self._define(x, self._interface.get(x, FLOAT32)) for x in graph.inputs)
        makers = {y: node.origin for node in graph.nodes for y in node.outputs}
        for node in graph.nodes:
            made = self._converted(node)
            self._nodes.append(made)
            self._sources[made] = node
        outputs = tuple(
            self._read(y, self._interface[y], makers.get(y)) if y in self._interface else y
            for y in graph.outputs
        )
        graph = replace(graph, inputs=inputs, nodes=tuple(self._nodes), outputs=outputs)
        return Rewritten(graph, self._sources, self._plan.notes)

    def _converted(self, node: Node) -> Node:
        dtype = self._plan.precisions.get(node, FLOAT32)
        outputs = tuple(self._define(y, dtype) for y in node.outputs)
        if dtype == FLOAT32:
            inputs = tuple(self._read(x, dtype, node.origin) for x in node.inputs)
            return replace(node, inputs=inputs, outputs=outputs)
        rule = RULES[node.op]
        if rule.product:
            inputs = self._product_operands(node, rule.product, dtype)
        else:
            inputs = tuple(self._operand(node, rule, x, dtype) for x in node.inputs)
        attrs = {**node.attrs, **(rule.int16_options if dtype == INT16 else {})}
        return with_version(Node(node.op, inputs, outputs, attrs, node.origin))

    def _operand(self, node: Node, rule: Rule, x: Value, dtype: DType) -> Value:
        if x.dtype != FLOAT32:
            return x
        shared = self._scales[node.outputs[0], dtype] if rule.shares_scale else None
        if x.data is None:
            return self._read(x, dtype, node.origin, shared)
        dtype = rule.constant_dtype or dtype
        quantization = shared or quantization_for(range_of(x.data), dtype, rule.symmetric_constants)
        forms = self._forms.setdefault(x, {})
        if (dtype, quantization) not in forms:
            forms[dtype, quantization] = weights.quantized_constant(x, dtype, quantization)
        return forms[dtype, quantization]

    def _product_operands(self, node: Node, product: Product, dtype: DType) -> tuple[Value, ...]:
        x = self._operand(node, RULES[node.op], node.inputs[product.input], dtype)
        assert x.type.quantization
        input_scale = x.type.quantization.scales[0]
        output_scale = self._scales[node.output, dtype].scales[0]
        filters, bias = node.inputs[product.weights], product.bias_of(node)
        # Not every integer kernel does without a bias.
        offsets = np.asarray(bias.data).ravel() if bias else np.zeros(filters.shape[product.axis])
        name = bias.name if bias else f"{node.output.name}_bias"
        wide = weights.bias_dtype(dtype)
        least = weights.least_weight_scales(offsets, wide, input_scale, output_scale)
        filters = self._quantize_weights(node, filters, product.axis, least)
        operands = {
            **dict(enumerate(node.inputs)),
            product.input: x,
            product.weights: filters,
            product.bias: weights.quantized_bias(offsets, name, wide, input_scale, filters),
        }
        return tuple(operands[position] for position in sorted(operands))

    def _define(self, x: Value, dtype: DType) -> Value:
        if x.dtype != FLOAT32:
            return x
        quantization = self._scales.get((x, dtype))
        # An input or an output keeps its name for the form that the caller sees.
        is_named = self._interface.get(x, dtype) == dtype
        made = _retyped(x, dtype, quantization, is_named)
        self._forms[x] = {(dtype, quantization): made}
        return made

    def _read(
        self, x: Value, dtype: DType, origin: Origin | None, shared: Quantization | None = None
    ) -> Value:
        """A tensor in this type, which is converted when it is first needed so."""
        if x.dtype != FLOAT32 or x.data is not None:
            return x
        own = self._scales.get((x, dtype))
        forms, key = self._forms[x], (dtype, shared or own)
        if key not in forms:
            is_named = x in self._interface and key == (self._interface[x], own)
            forms[key] = _retyped(x, *key, is_named)
            op = "DEQUANTIZE" if dtype == FLOAT32 else "QUANTIZE"
            first = next(iter(forms.values()))
            self._nodes.append(with_version(Node(op, (first,), (forms[key],), {}, origin)))
        return forms[key]


def _retyped(x: Value, dtype: DType, quantization: Quantization | None, is_named: bool) -> Value:
    tensor = replace(x.type, dtype=dtype, quantization=quantization, recorded_range=())
    return Value(tensor, x.name if is_named or not x.name else f"{x.name}_{dtype.name}")
