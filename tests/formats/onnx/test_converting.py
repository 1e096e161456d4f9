"""ONNX models are written as TFLite files, which LiteRT must run with ONNX Runtime's results."""

import json
import re

import numpy as np
import onnx.parser
import pytest

import nnkiln
from nnkiln.cli import main
from support import engines
from support.onnx_models import Stored, in_evaluator, in_runtime, model, one_node
from support.outside import shared

node = onnx.helper.make_node


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def stored(*values, dtype=np.int64):
    return Stored(np.array(values, dtype))


def ops(path):
    return [each.op for each in nnkiln.load(path).graph.nodes]


@pytest.fixture
def convert(tmp_path):
    """Gives the converted file, once both sets of LiteRT's kernels have run it rightly."""

    def check(built, inputs, engine=in_runtime, steps=0):
        path = tmp_path / "model.tflite"
        nnkiln.load(built.SerializeToString()).save(path)
        expected, result = engine(built, inputs), nnkiln.load(path)
        assert [x.name for x in result.inputs] == list(inputs)
        assert [y.name for y in result.outputs] == [y.name for y in built.graph.output]
        for kernels in ("AUTO", "BUILTIN_REF"):
            got = engines.litert(path.read_bytes(), list(inputs.values()), kernels)
            for y, wanted in zip(got, expected, strict=True):
                room = 1e-5 * np.abs(wanted).max(initial=0.1) if wanted.dtype.kind == "f" else steps
                assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape)
                np.testing.assert_allclose(y.astype(float), wanted, 0, room, err_msg=kernels)
        return path

    return check


IMAGE = floats(2, 4, 7, 8)
BYTES = np.random.default_rng(0).integers(0, 256, (1, 4, 6, 6), np.uint8)
ONE_NODE = {
    "uneven_pads": ("Conv", [IMAGE, Stored(floats(6, 4, 3, 2))], {"pads": [2, 0, 0, 3]}),
    "groups": ("Conv", [IMAGE, Stored(floats(6, 2, 3, 3))], {"group": 2, "strides": [2, 1]}),
    "depthwise": ("Conv", [IMAGE, Stored(floats(8, 1, 3, 3))], {"group": 4, "dilations": [2, 1]}),
    "computed_weights": ("Conv", [IMAGE, floats(3, 4, 2, 2), floats(3)], {}),
    "volume": ("Conv", [floats(1, 2, 4, 5, 3), Stored(floats(3, 2, 2, 3, 1))], {"pads": [1] * 6}),
    "transposed": (
        "ConvTranspose",
        [IMAGE, Stored(floats(4, 3, 3, 2)), Stored(floats(3))],
        {"strides": [2, 3], "pads": [1, 0, 0, 0], "output_padding": [1, 2]},
    ),
    "average": ("AveragePool", [IMAGE], {"kernel_shape": [3, 3], "pads": [2, 1, 0, 2]}),
    "maximum": ("MaxPool", [IMAGE - 9], {"kernel_shape": [3, 2], "pads": [2, 1, 0, 0]}),
    "linear": ("Resize", [IMAGE, None, None, stored(2, 4, 11, 5)], {"mode": "linear"}),
    "cubic": ("Resize", [IMAGE, None, None, stored(2, 4, 11, 5)], {"mode": "cubic"}),
    "grid": ("GridSample", [IMAGE, floats(2, 3, 5, 2)], {}),
    "rows": ("MatMul", [IMAGE, Stored(floats(8, 3))], {}),
    "batches": ("MatMul", [IMAGE, floats(4, 8, 3)], {}),
    "erf": ("Erf", [np.float32([-9, -2, -0.5, -0.099, 0, 1e-4, 0.101, 1, 4])], {}),
    "six_axes": ("Sub", [floats(2, 1, 2, 1, 2, 1), floats(1, 3, 1, 3, 1, 3)], {}),
    "wrapping": ("Mul", [BYTES, BYTES[0, 0]], {}),
    "fmod": ("Mod", [IMAGE * 4, floats(8)], {"fmod": 1}),
    "negative_indices": ("Gather", [IMAGE, np.array([[-1, 2], [0, -7]])], {"axis": 2}),
    "repeated_indices": (
        "ScatterElements",
        [floats(3, 4), np.array([[1, 1, 0], [3, 3, 3]]), floats(2, 3)],
        {"axis": 1, "reduction": "mul"},
    ),
    "top": ("TopK", [IMAGE, stored(3)], {"axis": 2, "outputs": 2}),
    "neighbours": ("LRN", [IMAGE * 9], {"size": 3, "alpha": 0.1}),
    "bytes": ("MaxPool", [BYTES], {"kernel_shape": [2, 2]}),
    "unchanged": ("Identity", [IMAGE], {}),
    "constant": ("Shape", [IMAGE], {}),
}


@pytest.mark.parametrize("name", ONE_NODE)
def test_one_operator(convert, name):
    op, operands, options = ONE_NODE[name]
    convert(*one_node(op, *operands, **options))


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> main {text}')


def test_branches_and_loops(convert):
    built = parsed("""(float[3] x, int64 turns, bool flip) => (float[3] y) {
        y = Loop(turns, , x) <body = step (int64 i, bool go, float[3] a) => (bool on, float[3] b) {
            on = Identity(go)
            b = If(flip) <
                then_branch = one () => (float[3] p) { s = Softmax(a)  p = Sub(x, s) },
                else_branch = two () => (float[3] q) { q = Add(a, x) }>
        }>
    }""")
    for turns, flip in ((0, True), (3, True), (2, False)):
        path = convert(built, {"x": floats(3), "turns": np.array(turns), "flip": np.array(flip)})
    assert {"WHILE", "IF"} <= {each.op for each in nnkiln.load(path).graph.walk()}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "u = Div(x, root)  e = Erf(u)  g = Add(e, one)  p = Mul(x, g)  y = Mul(p, half)",
            ["GELU"],
        ),
        (
            "u = Div(x, root)  e = Erf(u)  g = Add(one, e)  p = Mul(x, half)  y = Mul(g, p)",
            ["GELU"],
        ),
        ("e = Erf(x)  g = Add(e, one)  y = Mul(x, g)", ["MUL", "GELU", "MUL"]),
        (
            "u = Add(x, three)  g = Clip(u, zero, six)  p = Mul(x, g)  y = Div(p, six)",
            ["HARD_SWISH"],
        ),
        ("u = Add(x, one)  g = Clip(u, zero, six)  y = Mul(x, g)", ["ADD", "MUL"]),
    ],
)
def test_gated_activations_are_found(convert, body, expected):
    numbers = {"zero": 0, "half": 0.5, "one": 1, "root": 2**0.5, "three": 3, "six": 6}
    constants = ", ".join(f"float {name} = {{{value}}}" for name, value in numbers.items())
    built = parsed(f"(float[40] x) => (float[40] y) <{constants}> {{ {body} }}")
    assert ops(convert(built, {"x": floats(40) * 3})) == expected


def residual_block():
    nodes = [
        node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        node("BatchNormalization", ["c", "a", "b", "b", "a"], ["n"]),
        node("Add", ["n", "x"], ["s"]),
        node("Relu", ["s"], ["y"]),
    ]
    weights = {"w": floats(4, 4, 3, 3), "a": np.exp(floats(4)), "b": floats(4, seed=1)}
    return model(nodes, {"x": IMAGE}, ["y"], weights)


def test_transposes_cancel_and_layers_fuse(convert):
    built = residual_block()
    built.graph.node[-1].output[0] = "r"
    built.graph.node.append(node("Conv", ["r", "w"], ["y"], pads=[1] * 4))
    path = convert(built, {"x": IMAGE})
    assert ops(path) == ["TRANSPOSE", "CONV_2D", "ADD", "CONV_2D", "TRANSPOSE"]


def test_the_last_layers_fuse_before_the_output_is_transposed(convert):
    built = residual_block()
    built.graph.node[2].CopyFrom(node("Identity", ["n"], ["s"]))
    assert ops(convert(built, {"x": IMAGE})) == ["TRANSPOSE", "CONV_2D", "TRANSPOSE"]


@pytest.mark.parametrize("extension", ["tflite", "circle", "tosa", "vgf", "kmodel", "emod"])
def test_channels_last_in_every_format(tmp_path, extension):
    built, path = residual_block(), tmp_path / f"block.{extension}"
    nnkiln.load(built.SerializeToString()).save(path, layout="nhwc")
    y = nnkiln.compile(path, target="v0" if extension == "emod" else "reference")(
        IMAGE.transpose(0, 2, 3, 1)
    )
    engines.assert_same(y.transpose(0, 3, 1, 2), in_runtime(built, {"x": IMAGE}))
    if extension in ("tflite", "circle"):
        assert ops(path) == ["CONV_2D", "ADD"]


def test_a_channel_shuffle_stays_channels_last(convert):
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Reshape", ["c", "split"], ["s"]),
        node("Transpose", ["s"], ["t"], perm=[0, 2, 1, 3, 4]),
        node("Reshape", ["t", "merged"], ["m"]),
        node("Conv", ["m", "v"], ["y"]),
    ]
    weights = {"w": floats(6, 4, 1, 1), "v": floats(5, 6, 1, 1)}
    shapes = {"split": np.array([2, 2, 3, 7, 8]), "merged": np.array([2, 6, 7, 8])}
    path = convert(model(nodes, {"x": IMAGE}, ["y"], weights | shapes), {"x": IMAGE})
    assert ops(path).count("TRANSPOSE") == 3


# Each keeps the shape [2, 4, 4, 4]. A and B are earlier tensors, and Y is the result.
STEPS = (
    "Y = Conv<pads = [1, 1, 1, 1]>(A, w)",
    "Y = Conv<pads = [2, 0, 0, 2]>(A, w)",
    "Y = MaxPool<kernel_shape = [2, 2], pads = [1, 0, 0, 1]>(A)",
    "Y = Add(A, B)",
    "Y = Sub(c, A)",
    "Y = Mul(A, c)",
    "Y = Relu(A)",
    "Y = Softmax<axis = 1>(A)",
    "Y = MatMul(A, m)",
    "Y = Transpose<perm = [0, 2, 3, 1]>(A)",
    "Y = Transpose<perm = [0, 3, 1, 2]>(A)",
    "Ya = GlobalAveragePool(A)  Y = Sub(B, Ya)",
    "Ya = Concat<axis = 1>(A, B)  Y = Slice(Ya, start, end, axes)",
    "Ya = Reshape(A, split)  Yb = Transpose<perm = [0, 2, 1, 3, 4]>(Ya)  Y = Reshape(Yb, whole)",
)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs(convert, seed):
    rng, names, lines = np.random.default_rng(seed), ["x"], []
    for index in range(10):
        a, b = rng.choice(names[-3:], 2)
        words = {"A": a, "B": b, "Y": f"t{index}", "Ya": f"a{index}", "Yb": f"b{index}"}
        lines.append(re.sub(r"\b(A|B|Y[ab]?)\b", lambda m, w=words: w[m[0]], rng.choice(STEPS)))
        names.append(words["Y"])
    nodes = parsed(f"() => () {{ {' '.join(lines)} }}").graph.node
    weights = {"w": floats(4, 4, 3, 3) / 6, "c": floats(4, 1, 1), "m": floats(4, 4) / 2}
    lists = {"split": [2, 2, 2, 4, 4], "whole": [2, 4, 4, 4], "start": [1], "end": [5], "axes": [1]}
    inputs = {"x": floats(2, 4, 4, 4)}
    convert(model(list(nodes), inputs, ["t9", "t5"], weights | lists), inputs)


def quantized_convolution(weights, scales, zero_points):
    x, y = (np.float32(0.05), np.uint8(120)), (np.float32(0.4), np.uint8(100))
    constants = (*x, weights, np.float32(scales), np.array(zero_points, weights.dtype), *y)
    bias = stored(900, -700, 0, dtype=np.int32)
    return one_node("QLinearConv", BYTES, *map(Stored, constants), bias, pads=[2, 0, 0, 1])


WEIGHTS = np.random.default_rng(1).integers(-127, 128, (3, 4, 3, 3), np.int8)


@pytest.mark.parametrize(
    ("weights", "scales", "zero_points", "dtype"),
    [
        (WEIGHTS, [0.004, 0.002, 0.003], [0, 0, 0], "int8"),
        (WEIGHTS.view(np.uint8) ^ 128, 0.004, 128, "int8"),
        ((WEIGHTS // 2 + 100.0).astype(np.uint8), 0.004, 100, "int8"),
        (WEIGHTS.view(np.uint8), 0.004, 90, "uint8"),
    ],
)
def test_integers_stay_integers(convert, weights, scales, zero_points, dtype):
    path = convert(*quantized_convolution(weights, scales, zero_points), in_evaluator, steps=1)
    result = nnkiln.load(path)
    (layer,) = (each for each in result.graph.nodes if each.op == "CONV_2D")
    assert [x.dtype.name for x in layer.inputs] == [dtype, dtype, "int32"]
    assert layer.inputs[1].type.quantization.scales == tuple(np.float32(scales).ravel().tolist())
    assert (result.inputs[0].scale, result.inputs[0].zero_point) == (np.float32(0.05), 120)


def test_integers_are_rescaled_in_one_step_in_tosa(tmp_path):
    built, inputs = quantized_convolution(WEIGHTS, [0.004, 0.002, 0.003], [0, 0, 0])
    nnkiln.load(built.SerializeToString()).save(tmp_path / "model.tosa")
    assert not {"gather", "table", "cast"} & {*ops(tmp_path / "model.tosa")}
    y = nnkiln.compile(tmp_path / "model.tosa", target="reference")(BYTES.view(np.int8))
    assert np.abs(y.view(np.uint8).astype(int) - in_evaluator(built, inputs)[0]).max() <= 1


def test_the_same_integers_may_have_two_scales(convert):
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        node("Transpose", ["q"], ["t"]),
        node("DequantizeLinear", ["t", "r"], ["y"]),
        node("Cast", ["t"], ["raw"], to=onnx.TensorProto.INT32),
    ]
    scales = {"s": np.float32(0.02), "z": np.uint8(77), "r": np.float32(3)}
    convert(model(nodes, {"x": floats(3, 5)}, ["y", "raw"], scales), {"x": floats(3, 5)})


def test_sums_of_integers_keep_their_weights_as_bytes(convert, tmp_path):
    built, inputs = one_node("ConvInteger", BYTES, Stored(WEIGHTS), Stored(np.uint8(31)))
    operands = (
        x
        for each in nnkiln.load(convert(built, inputs, in_evaluator)).graph.nodes
        for x in each.inputs
    )
    assert [x.dtype for x in operands if x.data is not None and x.type.size > 9] == [np.int8]
    notes = nnkiln.load(built.SerializeToString()).save(tmp_path / "again.tflite")
    assert notes == ("ConvInteger sums its integers in float32: node 0",)


def test_every_blocker_is_listed_and_nothing_is_written(tmp_path):
    built = parsed("""(double[2] a, int32[2] b) => (double[2] x, int32[2] y) {
        x = Exp(a)  y = BitwiseOr(b, b)
    }""")
    with pytest.raises(nnkiln.UnsupportedError) as caught:
        nnkiln.load(built.SerializeToString()).save(tmp_path / "model.tflite")
    assert caught.value.blockers == (
        "Exp, which needs exp of float64: node 0",
        "BitwiseOr, which needs bitwise_or: node 1",
    )
    assert not list(tmp_path.iterdir())


def test_a_size_that_depends_on_data_is_refused(tmp_path):
    built, _ = one_node("NonZero", IMAGE)
    with pytest.raises(nnkiln.UnsupportedError, match="shape that depends on data: node 0"):
        nnkiln.load(built.SerializeToString()).save(tmp_path / "model.tflite")


def test_free_axes(tmp_path, capsys):
    source, path = tmp_path / "pool.onnx", tmp_path / "pool.tflite"
    onnx.save(parsed("(float[n, 2, h, w] x) => (float[n, 2, a, b] y) { y = Relu(x) }"), source)
    assert main(["convert", str(source), str(path)]) == 0
    assert "input 'x' at [1, 2, 1, 1]; --shape" in capsys.readouterr().err

    pool = "y = MaxPool<kernel_shape = [4, 4]>(x)"
    onnx.save(parsed(f"(float[n, 2, h, w] x) => (float[n, 2, a, b] y) {{ {pool} }}"), source)
    assert main(["convert", str(source), str(path)]) == 2
    assert "give the sizes with --shape" in capsys.readouterr().err

    options = ["--shape", "3,2,5,6", "--layout", "nhwc", "--json"]
    assert main(["convert", str(source), str(path), *options]) == 0
    assert json.loads(capsys.readouterr().out)["checks"][0]["largest_difference"] == 0
    result = nnkiln.load(path)
    assert (result.inputs[0].shape, result.outputs[0].shape) == ((3, 5, 6, 2), (3, 2, 3, 2))


def test_layout_is_for_onnx_alone(convert, tmp_path):
    result = nnkiln.load(convert(*one_node("Relu", IMAGE)))
    with pytest.raises(nnkiln.OptionError, match="only to ONNX"):
        result.save(tmp_path / "other.circle", layout="nhwc")


def test_mnist(convert):
    built = onnx.load(shared("models/onnx_zoo_mnist_f32.onnx"))
    path = convert(built, {"Input3": floats(1, 1, 28, 28)})
    assert not {"ADD", "RELU", "PAD"} & {*ops(path)}
