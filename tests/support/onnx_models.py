"""Builds small ONNX models, and compares nnkiln with an outside engine on them."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import nnkiln
from support.targets import TARGETS


class Stored(NamedTuple):
    """An operand that is an initializer. A plain array is an input, and None is absent."""

    array: np.ndarray


def model(nodes, inputs, outputs, stored=None, opset=22, functions=()):
    """`inputs` and `stored` map names to arrays. The types of the `outputs` are inferred."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    weights = [numpy_helper.from_array(np.asarray(x), name) for name, x in (stored or {}).items()]
    results = [helper.make_empty_tensor_value_info(y) if isinstance(y, str) else y for y in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, weights)
    domains = {each.domain for each in (*nodes, *functions)} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    built = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)
    return onnx.shape_inference.infer_shapes(built)


def one_node(op, *operands, outputs=1, opset=22, domain="", **attrs):
    """The model and its inputs by name."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    named = {name: x for name, x in zip(names, operands, strict=True) if name}
    stored = {name: x.array for name, x in named.items() if isinstance(x, Stored)}
    inputs = {name: np.asarray(x) for name, x in named.items() if name not in stored}
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, domain=domain, **attrs)
    return model([node], inputs, results, stored, opset), inputs


def with_shapes(built, **shapes):
    """Declares inputs and outputs anew. A size may be a name or None, and a shape None."""
    del built.graph.value_info[:]
    for end in (*built.graph.input, *built.graph.output):
        if end.name in shapes:
            element = end.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
            end.CopyFrom(helper.make_tensor_value_info(end.name, element, shapes[end.name]))
    return built


def in_runtime(built, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(built.SerializeToString(), options).run(None, inputs)


def in_evaluator(built, inputs):
    return ReferenceEvaluator(built).run(None, inputs)


def ours(built, inputs, target="reference"):
    return list(nnkiln.compile(built.SerializeToString(), target=target).run(inputs).values())


def matches(built, inputs, engine=in_runtime, tolerance=1e-5):
    """On every target. Floats may differ by `tolerance` of the largest, and integers not at all."""
    expected = list(map(np.asarray, engine(built, inputs)))
    for target in TARGETS:
        for y, wanted in zip(ours(built, inputs, target), expected, strict=True):
            if wanted.dtype.kind != "f":
                np.testing.assert_array_equal(y, wanted, target, strict=True)
                continue
            largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            np.testing.assert_allclose(
                y, wanted, 0, tolerance * largest, err_msg=target, strict=True
            )


def agrees(op, *operands, engine=in_runtime, tolerance=1e-5, **options):
    matches(*one_node(op, *operands, **options), engine, tolerance)
