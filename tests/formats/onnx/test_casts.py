import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import nnkiln
from support.onnx_models import Stored, agrees, in_evaluator, matches, model, one_node, ours
from support.targets import TARGETS

USUAL = ("bool", "int8", "uint16", "int32", "int64", "float16", "float32", "float64")


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@pytest.mark.parametrize("source", USUAL)
def test_casts_between_the_usual_types(source):
    x = np.array([0, 0.9, 1.5, 2.5, 100.7] if "float" in source else [0, 1, -1, 200, 70001])
    inputs = {"x": x.astype(source)}
    nodes = [helper.make_node("Cast", ["x"], [dtype], to=code(dtype)) for dtype in USUAL]
    matches(model(nodes, inputs, USUAL, opset=9), inputs, tolerance=0)


def test_cast_like_truncates_towards_zero():
    agrees("CastLike", np.float32([-1.9, -0.5, 1.9]), np.int64([]))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_rounds_and_saturates(dtype, saturate):
    sizes = [np.inf, np.nan, 0, 464, 465, *2 ** np.random.default_rng(0).uniform(-18, 18, 99)]
    inputs = {"x": np.float32([sizes, np.negative(sizes)])}
    nodes = [
        helper.make_node("Cast", ["x"], ["small"], to=code(dtype), saturate=saturate),
        helper.make_node("Cast", ["small"], ["y"], to=TensorProto.FLOAT),
    ]
    matches(model(nodes, inputs, ["y"]), inputs, in_evaluator, tolerance=0)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
)
def test_integers_of_under_a_byte_wrap(dtype):
    x = np.arange(-20, 20)
    for target in TARGETS:
        (y,) = ours(*one_node("Cast", x, to=code(dtype), opset=25), target)
        assert y.tolist() == x.astype(dtype).astype(int).tolist()


@pytest.mark.parametrize("dtype", [ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fnuz])
def test_rare_floats_are_read_from_constants_and_otherwise_refused(dtype):
    x, options = np.float32([-6, 0.5, 1.5]), {"to": TensorProto.FLOAT, "opset": 25}
    (y,) = ours(*one_node("Cast", Stored(x.astype(dtype)), **options))
    np.testing.assert_array_equal(y, x, strict=True)
    with pytest.raises(nnkiln.UnsupportedError, match=np.dtype(dtype).name):
        ours(*one_node("Cast", x, to=code(dtype), opset=25))
    with pytest.raises(nnkiln.UnsupportedError, match=np.dtype(dtype).name):
        ours(*one_node("Cast", x.astype(dtype), **options))


@pytest.mark.parametrize(("source", "dtype"), [("float16", "int16"), ("bool", "int8")])
def test_bit_cast(source, dtype):
    x = np.array([0, -1.5, 3]).astype(source)
    for target in TARGETS:
        (y,) = ours(*one_node("BitCast", x, to=code(dtype), opset=26), target)
        np.testing.assert_array_equal(y, x.view(dtype), strict=True)


def test_bit_cast_keeps_the_width():
    inputs, y = {"x": np.float32([1])}, helper.make_tensor_value_info("y", TensorProto.INT64, [1])
    node = helper.make_node("BitCast", ["x"], ["y"], to=TensorProto.INT64)
    with pytest.raises(nnkiln.Error, match="differ in width"):
        ours(model([node], inputs, [y], opset=26), inputs)
