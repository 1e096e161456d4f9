"""Every row of the tables, in LiteRT's reference kernels and beside the float result."""

import numpy as np
import pytest

import nnkiln
from nnkiln.quantization.compressing import HYBRIDS
from nnkiln.quantization.rules import RULES
from support import engines
from support.float_layers import PLAIN, file_of, one_layer
from support.outside import package


def assert_close(got, expected, share):
    for ours, theirs in zip(got, expected, strict=True):
        bound = share * np.ptp(np.append(theirs, 0)) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)


def stored(array, info):
    if info.scale is None:
        return array
    bounds = np.iinfo(info.dtype)
    steps = np.rint(array / info.scale) + info.zero_point
    return np.clip(steps, bounds.min, bounds.max).astype(info.dtype)


def meant(array, info):
    return array if info.scale is None else (array.astype("f4") - info.zero_point) * info.scale


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("op", RULES)
def test_row(op, scheme):
    data, samples = one_layer(op)
    quantized = nnkiln.quantize(data, samples, scheme=scheme, **PLAIN)
    dtype = np.dtype(scheme.removesuffix("x8"))
    tensors = [x for n in quantized.graph.nodes if n.op == op for x in (*n.inputs, *n.outputs)]
    assert tensors
    if dtype in RULES[op].dtypes:
        assert [node.op for node in quantized.graph.nodes] == [op]
        assert not any(x.dtype.kind == "f" for x in tensors)
        assert quantized.notes == ()
    else:
        assert quantized.notes == (f"{op} (node 0) stays float: it has no {dtype} kernel",)

    file = file_of(quantized)
    inputs = list(map(stored, samples[0], quantized.inputs))
    results = engines.litert(file, inputs)
    ours = nnkiln.compile(file, target="reference")(*inputs)
    if dtype in RULES[op].dtypes:
        engines.assert_same(ours, results)
    has_int8_weights = RULES[op].product or op == "PRELU"
    share = 0.015 if scheme == "int8" else 0.004 if has_int8_weights else 0.001
    got = list(map(meant, results, quantized.outputs))
    assert_close(got, engines.litert(data, samples[0]), share)


@pytest.mark.parametrize(("scheme", "share"), [("dynamic", 0.04), ("float16", 0.002)])
@pytest.mark.parametrize("op", HYBRIDS)
def test_weights_alone(op, scheme, share):
    data, (inputs, *_) = one_layer(op)
    quantized = nnkiln.quantize(data, scheme=scheme)
    assert quantized.notes == ()
    large = [x for n in quantized.graph.nodes for x in n.inputs if np.size(x.data) > 32]
    assert {x.dtype.name for x in large} == {"int8" if scheme == "dynamic" else "float16"}
    file = file_of(quantized)
    results = engines.litert(file, inputs)
    assert_close(results, engines.litert(data, inputs), share)
    engines.assert_same(nnkiln.compile(file, target="reference")(*inputs), results)


# From op_version.cc of LiteRT, and for 16x8 products from its notes on the versions.
@pytest.mark.parametrize(
    ("op", "versions"),
    [
        ("CONV_2D", {"int8": 3, "int16x8": 4, "dynamic": 5}),
        ("DEPTHWISE_CONV_2D", {"int8": 3, "int16x8": 5, "dynamic": 6}),
        ("FULLY_CONNECTED", {"int8": 4, "int16x8": 7, "dynamic": 12}),
        ("ADD", {"int8": 2, "int16x8": 3}),
        ("SUB", {"int8": 2, "int16x8": 5}),
        ("SPLIT", {"int8": 2, "int16x8": 4}),
        ("SOFTMAX", {"int8": 2, "int16x8": 3}),
    ],
)
def test_versions(op, versions):
    data, samples = one_layer(op)
    schema = package("ai_edge_litert.schema_py_generated")
    for scheme, version in versions.items():
        file = file_of(nnkiln.quantize(data, samples, scheme=scheme, **PLAIN))
        assert schema.Model.GetRootAs(file).OperatorCodes(0).Version() == version
