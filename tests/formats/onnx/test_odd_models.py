"""Well-formed files that say something that no exporter would."""

import numpy as np
import pytest
from onnx import TensorProto

import nnkiln
from support.onnx_models import Stored, one_node, ours
from support.onnx_text import parsed


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("kind", [Stored, np.asarray])
def test_complex_numbers_are_not_added_as_integers(kind, dtype):
    x = kind(np.array([1 + 2j, 3], dtype))
    with pytest.raises(nnkiln.UnsupportedError, match=f"tensors of the type {dtype.__name__}"):
        ours(*one_node("Add", x, x))


@pytest.mark.parametrize("op", ["Trilu", "Mean"])
def test_an_input_without_a_type_is_the_only_blocker(op):
    built, _ = one_node(op, np.zeros((2, 2), np.float32))
    built.graph.input[0].type.tensor_type.elem_type = TensorProto.UNDEFINED
    blockers = nnkiln.load(built.SerializeToString()).blockers()
    assert blockers == ("inputs or outputs whose type the file does not declare",)


@pytest.mark.parametrize("value", ["[1.0, 2.0]", "[1]", "1.0", '"yes"'])
def test_a_function_of_onnx_checks_the_kinds_of_its_attributes(value):
    built = parsed(f"""g (float[1,2,3] theta) => (float[] y) <int64[4] size = {{1, 1, 2, 2}}> {{
        y = AffineGrid <align_corners = {value}> (theta, size)
    }}""")
    with pytest.raises(nnkiln.GraphError, match="the attribute align_corners must be int"):
        nnkiln.compile(built.SerializeToString(), target="reference")


def test_an_empty_result_must_have_sizes_that_can_be_addressed():
    scales = Stored(np.float32([1, 1, 2**30, 2**30]))
    with pytest.raises(nnkiln.GraphError, match="too large to address"):
        ours(*one_node("Resize", np.zeros((0, 1, 2, 2), np.float32), None, scales))


def test_an_attribute_cannot_refer_to_that_of_no_function():
    built = parsed("g (float[2] x) => (float[2] y) { y = Elu <alpha: float = @alpha> (x) }")
    with pytest.raises(nnkiln.GraphError, match="'alpha' refers to a function's, but is in none"):
        nnkiln.load(built.SerializeToString())


def test_an_attribute_cannot_have_two_values():
    built = parsed("g (float[2] x) => (float[2] y) { y = Elu <alpha = 1.0, alpha = 2.0> (x) }")
    with pytest.raises(nnkiln.GraphError, match="the attribute 'alpha' twice"):
        nnkiln.load(built.SerializeToString())


def test_an_initializer_may_be_repeated_but_not_contradicted():
    def with_second(value):
        stored = f"<float k = {{2}}, float k = {{{value}}}>"
        return parsed(f"g (float x) => (float y) {stored} {{ y = Mul(x, k) }}")

    assert ours(with_second(2), {"x": np.float32(3)}) == [6]
    with pytest.raises(nnkiln.GraphError, match="two different initializers are named 'k'"):
        nnkiln.load(with_second(5).SerializeToString())
