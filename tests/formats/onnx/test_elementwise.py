"""Arithmetic, logic, functions of one tensor, and activations."""

import math

import numpy as np
import pytest
from onnx import helper

import nnkiln
from support.onnx_models import Stored, agrees, in_evaluator, matches, model, one_node, ours
from support.targets import TARGETS

INF, NAN = math.inf, math.nan


def drawn(dtype, *shape, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.random(shape) < 0.5 if dtype is bool else rng.normal(0, 3, shape).astype(dtype)


def side_by_side(ops, inputs, opset=22):
    """One model with a node for each operator, which is quicker to compile than one for each."""
    nodes = [helper.make_node(op, list(inputs), [op]) for op in ops]
    return model(nodes, inputs, list(ops), opset=opset), inputs


def gives(expected, op, *operands, **options):
    for target in TARGETS:
        (y,) = ours(*one_node(op, *operands, **options), target)
        np.testing.assert_array_equal(y, expected, target, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint16", "int64"])
def test_arithmetic_broadcasts_and_wraps(dtype):
    a, b = drawn(dtype, 3, 1, 5), drawn(dtype, 4, 1)
    b[b == 0] = 1
    ops = ["Add", "Sub", "Mul", "Max", "Min", "Mod", "Equal", "Less", "GreaterOrEqual"]
    matches(*side_by_side(ops, {"a": a, "b": b}, opset=28), in_evaluator)


def test_operators_of_many_operands():
    inputs = {name: drawn("float32", *[4] * i) for i, name in enumerate("abc")}
    matches(*side_by_side(["Sum", "Mean", "Max", "Min"], inputs, opset=8))


def test_logic_and_bits():
    flags = {"a": drawn(bool, 6, 1), "b": drawn(bool, 7)}
    matches(*side_by_side(["And", "Or", "Xor", "Equal"], flags))
    numbers = {"a": drawn("int16", 6, 1), "b": drawn("int16", 7)}
    matches(*side_by_side(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], numbers))
    agrees("Where", *flags.values(), drawn(bool, 2, 1, 1), engine=in_evaluator)


def test_empty_operands_give_empty_results():
    inputs = {"a": drawn("int32", 0, 3), "b": drawn("int32", 3)}
    matches(*side_by_side(["Add", "Div", "Mod", "Pow", "Less"], inputs))


def test_integer_quotients_truncate():
    a, b = np.int32([-11, 11, -11, 11]), np.int32([3, -3, -3, 3])
    gives(np.int32([-3, -3, 3, 3]), "Div", a, b)
    gives(np.int32([-2, 2, -2, 2]), "Mod", a, b, fmod=1)
    gives(np.int32([1, -1, -2, 2]), "Mod", a, b)


@pytest.mark.parametrize("target", TARGETS)
def test_integer_division_by_zero_is_an_error(target):
    with pytest.raises(nnkiln.Error, match="division by zero"):
        ours(*one_node("Div", np.int64([4, 5]), np.int64([2, 0])), target)


@pytest.mark.parametrize("exponent", [1, 2, 3, 7, 0, -2, 0.5, 20])
def test_constant_powers(exponent):
    agrees("Pow", drawn("float32", 9), Stored(np.float32([[exponent]])))


def test_powers_of_integers_are_exact():
    bases, exponents = np.int64([3, -3, -1, -1, 2, 1, 0]), np.int32([39, 5, -3, 2**30, -1, -9, 0])
    gives(np.int64([3**39, -243, -1, 1, 0, 1, 1]), "Pow", bases, exponents)
    gives(np.int64([3**39]), "Pow", np.int64([3]), Stored(np.float32(39)))
    bases, exponents = np.arange(-12, 13, dtype="int32")[:, None], np.arange(9, dtype="int32")
    gives(bases**exponents, "Pow", bases, exponents.astype("float32"))


def test_a_huge_integer_exponent_keeps_its_parity():
    gives(np.float32([-1, 1]), "Pow", np.float32(-1), np.int64([2**24 + 1, 2**24 + 2]))


def test_shifts_beyond_the_width_shift_every_bit_out():
    x, counts = np.int8([-128, -3, 5, 5, -3]), np.int8([1, 8, 8, -1, 2])
    gives(np.int8([-64, -1, 0, 0, -1]), "BitShift", x, counts, direction="RIGHT", opset=28)
    gives(np.int8([0, 0, 0, 0, -12]), "BitShift", x, counts, direction="LEFT", opset=28)


def softplus(x):
    return np.logaddexp(x, 0)


FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Cosh": np.cosh,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Round": np.rint,
    "Sign": np.sign,
    "Sinh": np.sinh,
    "Softplus": softplus,
    "Tan": np.tan,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", TARGETS)
def test_functions_are_accurate_over_the_whole_range(dtype, target):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    near_one = 1 + info.eps * np.array([-9, -1, 0, 1, 9])
    edges = [0, 0.5, 1.5, 2.5, INF, NAN, info.max, info.tiny, np.log(info.max) + 0.5, *near_one]
    anywhere = 2 ** rng.uniform(info.minexp, info.maxexp - 1, 300)
    sizes = np.array([*edges, *anywhere, *2 ** rng.uniform(-12, 6, 700)], dtype)
    x = np.concatenate([sizes, -sizes])
    results = ours(*side_by_side(FUNCTIONS, {"x": x}, opset=29), target)
    for (name, function), y in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.longdouble)).astype(dtype)
        np.testing.assert_allclose(y, expected, 5 * info.eps, info.tiny, err_msg=name, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 2e-3)])
def test_activations_with_their_defaults(dtype, tolerance):
    ops = ["Relu", "Elu", "Selu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Softsign"]
    ops += ["ThresholdedRelu", "Shrink", "Sigmoid", "Tanh", "Erf", "Neg", "Abs", "Floor", "Ceil"]
    matches(*side_by_side(ops, {"x": drawn(dtype, 3, 11)}, opset=20), tolerance=tolerance)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("Elu", {"alpha": 0.3}),
        ("Celu", {"alpha": 2.5}),
        ("Selu", {"alpha": 2.0, "gamma": 3.0, "opset": 7}),
        ("HardSigmoid", {"alpha": 0.1, "beta": 0.7}),
        ("LeakyRelu", {"alpha": -2.0}),
        ("Gelu", {"approximate": "tanh"}),
        ("Clip", {"min": -1.0, "opset": 7}),
        ("Swish", {"alpha": 1.7, "opset": 24, "engine": in_evaluator}),
    ],
)
def test_activations_with_attributes(op, options):
    agrees(op, drawn("float32", 21), **options)


def test_activations_of_integers():
    x = np.int8([-128, -3, 0, 2, 127])
    matches(*side_by_side(["Relu", "Neg", "Abs", "Sign"], {"x": x}), in_evaluator)
    gives(np.int8([-126, -1, 0, 0, 125]), "Shrink", x, lambd=2.0, bias=1.5)
    gives(np.int32([-384, -9, 0, 2, 127]), "PRelu", x.astype("int32"), np.int32([3]))


@pytest.mark.parametrize("bounds", [(-1, 2), (2, -1), (None, 1), (-1, None), (None, None)])
@pytest.mark.parametrize(("dtype", "kind"), [("float32", Stored), ("int64", np.asarray)])
def test_clip(bounds, dtype, kind):
    ends = [None if end is None else kind(np.array(end, dtype)) for end in bounds]
    agrees("Clip", np.arange(-4, 5, dtype=dtype), *ends)


@pytest.mark.parametrize("target", TARGETS)
def test_relu_then_clip_in_float64(target):
    """As reported in microsoft/onnxruntime#24158."""
    nodes = [helper.make_node("Relu", ["x"], ["r"]), helper.make_node("Clip", [*"rab"], ["y"])]
    inputs, bounds = {"x": np.float64([-2, 0.5, 9])}, {"a": np.float64(-1), "b": np.float64(6)}
    (y,) = ours(model(nodes, inputs, ["y"], bounds), inputs, target)
    np.testing.assert_array_equal(y, np.float64([0, 0.5, 6]), strict=True)


FLOATS, INTEGERS = np.float32([1, 2]), np.int32([1, 2])


@pytest.mark.parametrize(
    ("op", "operands", "options", "message"),
    [
        ("Add", [FLOATS, np.float16([1])], {}, "float16"),
        ("Mul", [FLOATS, np.float32([1, 2, 3])], {}, "broadcast"),
        ("Softplus", [INTEGERS], {}, "must be float"),
        ("Clip", [FLOATS, FLOATS], {}, "one element"),
        ("PRelu", [FLOATS, np.float32([[1], [2]])], {}, "exceeds"),
        ("BitShift", [INTEGERS, INTEGERS], {}, "direction is missing"),
        ("Gelu", [FLOATS], {"approximate": "erf"}, "approximate 'erf'"),
        ("SwiGLU", [FLOATS, FLOATS[:1]], {"opset": 28}, "the gate is"),
    ],
)
def test_broken_nodes_are_refused(op, operands, options, message):
    built, inputs = one_node(op, *operands, **options)
    built.graph.output[0].type.CopyFrom(built.graph.input[0].type)  # inference finds none
    with pytest.raises(nnkiln.Error, match=message):
        ours(built, inputs)
