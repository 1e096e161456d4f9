"""A model's own functions, and the operators that ONNX defines as functions."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.formats.onnx import operators  # noqa: F401 - it fills the table
from nnkiln.formats.onnx.functions import expand_function
from nnkiln.layers.scope import STRUCTURAL_OPS
from support.onnx_models import Stored, agrees, matches, one_node, ours
from support.onnx_text import parsed

ROOT = Path(__file__).parents[3]
X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
OWN = '<domain: "own", opset_import: ["": 21, "own": 1]>'


@pytest.fixture
def untranslated(monkeypatch):
    """Has an operator expanded even if it has a translator."""
    return lambda op: monkeypatch.setitem(STRUCTURAL_OPS, f"onnx.{op}", expand_function)


def test_own_functions_with_attributes_defaults_and_absent_operands():
    built = parsed(f"""g (float[4,3] x, bool c) => (float[4,3] y, float[4,3] z) {{
        y = own.Outer <slope = 0.5> (x, c)
        z = own.Outer(y, c)
    }}
    {OWN} Outer <slope: float = 0.25> (x, c) => (y) {{
        y = If(c) <then_branch = t () => (float[] a) {{a = own.Inner <alpha: float = @slope> (x)}},
                   else_branch = e () => (float[] b) {{ b = Neg(x) }}>
    }}
    {OWN} Inner <alpha> (x, low) => (y) {{
        clipped = Clip(x, low)
        y = LeakyRelu <alpha: float = @alpha> (clipped)
    }}""")
    y, z = ours(built, {"x": X, "c": np.array(True)})
    np.testing.assert_array_equal(y, np.maximum(X, X / 2))
    np.testing.assert_array_equal(z, np.maximum(X, X / 8))


def test_overloads():
    built = parsed(f"""g (float[4,3] x) => (float[4,3] y) {{ y = own.F(x) }}
    {OWN} F (x) => (y) {{ y = Neg(x) }}
    {OWN} F (x) => (y) {{ y = Abs(x) }}""")
    built.graph.node[0].overload = built.functions[0].overload = "first"
    np.testing.assert_array_equal(ours(built, {"x": X})[0], -X)


def test_functions_that_never_end():
    main = "g (float[1] x) => (float[1] y) { y = own.F0(x) }"
    endless = parsed(f"{main} {OWN} F0 (x) => (y) {{ y = own.F0(x) }}")
    with pytest.raises(nnkiln.LimitError, match="nesting=32"):
        nnkiln.load(endless.SerializeToString())
    twice = "".join(
        f"{OWN} F{i} (x) => (y) {{ t = own.F{i + 1}(x) y = own.F{i + 1}(t) }}" for i in range(30)
    )
    with pytest.raises(nnkiln.LimitError, match="nodes=250,000"):
        nnkiln.load(parsed(main + twice).SerializeToString())


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        ("Selu", [X], {}),
        ("Selu", [X], {"alpha": 2.0, "opset": 9}),
        ("Gelu", [X], {"approximate": "tanh"}),
        ("LogSoftmax", [X], {"axis": 0}),
        ("Clip", [X, None, Stored(np.float32(0.5))], {}),
        ("LayerNormalization", [X, Stored(X[0])], {"outputs": 2}),
        ("SoftmaxCrossEntropyLoss", [X, np.array([0, 2, 1, 1])], {"ignore_index": 1}),
    ],
)
def test_onnx_s_functions(untranslated, op, operands, options):
    untranslated(op)
    agrees(op, *operands, **options)


def test_a_function_inside_a_branch():
    built = parsed("""g (bool c, float[4,3] x) => (float y) <int64[4] labels = {0, 1, 2, 0}> {
        y = If(c) <then_branch = t () => (float a) { a = NegativeLogLikelihoodLoss(x, labels) },
                   else_branch = e () => (float b) { b = ReduceSum <keepdims = 0> (x) }>
    }""")
    matches(built, {"c": np.array(True), "x": X})


def test_a_function_s_call_is_checked(untranslated):
    untranslated("LayerNormalization")
    built = parsed("g (float[4,3] x) => (float[4,3] y) { y = LayerNormalization(x) }")
    with pytest.raises(nnkiln.GraphError, match="input size 1"):
        ours(built, {"x": X})
    scalar = parsed("g (uint32 x) => (uint8[] y) { y = Unpack <bits = 4, axis = 0> (x, x) }", 29)
    with pytest.raises(nnkiln.GraphError, match="axis is out of range"):
        ours(scalar, {"x": np.uint32(1)})


@pytest.mark.parametrize(
    ("node", "blocker"),
    [
        ("NoSuchThing(x)", "operator onnx.NoSuchThing: node 0"),
        ("own.Missing(x)", "operator onnx.own.Missing: node 0"),
        ("RandomNormalLike(x)", "operator onnx.RandomNormalLike: node 0"),
        ("Bernoulli(x)", "Bernoulli through the operator onnx.RandomUniformLike: node 0"),
    ],
)
def test_blockers(node, blocker):
    built = parsed(f"g (float[2] x) => (float[2] y) {{ y = {node} }}")
    assert nnkiln.load(built.SerializeToString()).blockers() == (blocker,)


def test_the_onnx_package_is_not_imported_for_translated_operators():
    script = (
        "import sys, nnkiln; nnkiln.compile(sys.stdin.buffer.read(), target='reference');"
        "print('onnx' in sys.modules)"
    )
    data = one_node("Relu", X)[0].SerializeToString()
    done = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True)
    assert done.stdout.strip() == b"False", done.stderr


def test_the_table_of_operators_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "onnx_operator_table.py"))
    assert script["MANUAL"].read_text(encoding="utf-8") == script["manual"](), "run `make docs`"
