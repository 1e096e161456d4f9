"""Every ONNX operator alone, from the node tests that the `onnx` package generates."""

import warnings
from collections import defaultdict

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

from fuzz.formats import onnx

CASES, QUICK_CASES = 17_000, 0  # The seeds take seconds to make.
exercise, mutations = onnx.exercise, onnx.mutations

_SEEDS_OF_AN_OPERATOR = 24
_MOST_ELEMENTS = 2_000


def seeds():
    """Each operator has as many as the others, however many tests it has."""
    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    found = defaultdict(list)
    for test in tests:
        arrays = [_array(x) for x in test.data_sets[0][0]]
        node, *others = test.model.graph.node
        if not others and not node.domain and all(map(_is_small, arrays)):
            found[node.op_type].append(_with_constants(test.model, arrays))
    shares = np.arange(_SEEDS_OF_AN_OPERATOR) / _SEEDS_OF_AN_OPERATOR
    return [
        files[int(share * len(files))] for _, files in sorted(found.items()) for share in shares
    ]


def _array(x):
    return numpy_helper.to_array(x) if isinstance(x, TensorProto) else x


def _is_small(x):
    is_tensor = isinstance(x, np.ndarray | np.generic)
    return is_tensor and x.size <= _MOST_ELEMENTS and x.dtype.kind not in "OU"


def _with_constants(model, arrays):
    """All inputs but the first keep the test's values, which are valid as shapes and indices."""
    graph = model.graph
    for x, array in list(zip(graph.input, arrays, strict=True))[1:]:
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), x.name))
    del graph.input[1:]
    return model.SerializeToString()
