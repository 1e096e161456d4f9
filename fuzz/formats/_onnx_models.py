"""Small ONNX models: control flow, sequences, functions, and chains that the reader fuses."""

import numpy as np
from onnx import helper

from support.onnx_models import Stored, model, one_node
from support.onnx_text import parsed

TEXTS = [
    """g (bool c, float[?,3] x) => (float[] y) {
        y = If(c) <then_branch = t () => (float[] a) { a = Neg(x) },
                   else_branch = e () => (float[] b) { b = Add(x, x) }>
    }""",
    """g (bool c, float[2,3] x) => (float[] y, int64[] n) {
        y = If(c) <then_branch = t () => (float[] a) { a = Transpose(x) },
                   else_branch = e () => (float[] b) { b = Concat <axis = 0> (x, x) }>
        n = Shape(y)
    }""",
    """g (bool c, float[2] x, float top) => (float[2] y, float[?,2] all) <int64 n = {5}> {
        y, all = Loop(n, c, x) <body = b (int64 i, bool go, float[2] v)
                                      => (bool on, float[2] w, float[2] row) {
            w = Add(v, v)
            turn = Cast <to = 1> (i)
            row = Add(w, turn)
            most = ReduceMax <keepdims = 0> (w)
            on = Less(most, top)
        }>
    }""",
    """g (float[4,3] x) => (float[3] y, float[4,3] all)
    <int64 four = {4}, int64 two = {2}, float[3] zero = {0, 0, 0}> {
        y, all = Loop(four, "", zero) <body = b (int64 i, bool go, float[3] v)
                                             => (bool on, float[3] w, float[3] seen) {
            on = Identity(go)
            row = Gather(x, i)
            w = Loop(two, "", v) <body = c (int64 j, bool more, float[3] u)
                                        => (bool again, float[3] sum) {
                again = Identity(more)
                sum = Add(u, row)
            }>
            seen = Neg(w)
        }>
    }""",
    """g (float[4,3] x) => (float[?,3] y, float[?] all) <int64 n = {2}> {
        y, all = Loop(n, "", x) <body = b (int64 i, bool go, float[?,3] v)
                                       => (bool on, float[?,3] w, float sum) {
            on = Identity(go)
            w = Concat <axis = 0> (v, x)
            sum = ReduceSum <keepdims = 0> (w)
        }>
    }""",
    """g (float[3] s, float[4,3] x, float[3,4] z) => (float[3] y, float[?,?] all) {
        y, all = Scan(s, x, z) <num_scan_inputs = 2, scan_input_axes = [0, -1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[3] v, float[3] p, float[3] q) => (float[3] w, float[3] row) {
            product = Mul(v, p)
            w = Add(product, q)
            row = Sub(w, s)
        }>
    }""",
    """g (float[4,3] x) => (float[] y, float[] z, int64 n, float[] w)
    <int64 three = {3}, int64 back = {-2}, int64 at = {1}> {
        rows = SplitToSequence <keepdims = 0> (x)
        row = SequenceAt(rows, at)
        fewer = SequenceErase(rows)
        more = SequenceInsert(fewer, row, back)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (more)
        parts = SplitToSequence(x, three)
        z = SequenceAt(parts, at)
        n = SequenceLength(fewer)
        mapped = SequenceMap(parts, row) <body = b (float[] p, float[] q) => (float[] r) {
            r = Mul(p, q)
        }>
        w = ConcatFromSequence <axis = 0> (mapped)
    }""",
    """g (bool c, float[4,3] x) => (float[] y) <int64 n = {3}> {
        none = SequenceEmpty()
        rows = Loop(n, "", none) <body = b (int64 i, bool go, seq(float[]) s)
                                         => (bool on, seq(float[]) longer) {
            on = Identity(go)
            row = Gather(x, i)
            longer = SequenceInsert(s, row)
        }>
        chosen = If(c) <then_branch = t () => (seq(float[]) a) { a = SequenceErase(rows) },
                        else_branch = e () => (seq(float[]) b) { b = SequenceConstruct(x, x) }>
        y = ConcatFromSequence <axis = 0> (chosen)
    }""",
    """g (float[4,3] x) => (bool has, float[4,3] y) {
        full = Optional(x)
        has = OptionalHasElement(full)
        y = OptionalGetElement(full)
    }""",
    """g (float[2,3] x) => (float[] y) {
        half = own.Outer <by = 0.5> (x)
        y = own.Scale(half)
    }
    <domain: "own", opset_import: ["": 21, "own": 1]>
    Outer <by> (a) => (b) { c = own.Scale <factor: float = @by> (a)  b = Softmax(c) }
    <domain: "own", opset_import: ["": 21]>
    Scale <factor: float = 2.0> (a) => (b) {
        k = Constant <value_float: float = @factor> ()
        b = Mul(a, k)
    }""",
    """g (float[?,2,3] x, int64[2] at) => (float[] y, float[] z)
    <int64[1] one = {1}, int64[1] rest = {-1}, int64[1] zero = {0}> {
        sizes = Shape(x)
        batch = Slice(sizes, zero, one)
        flat = Concat <axis = 0> (batch, rest)
        rows = Reshape(x, flat)
        y = Gather <axis = 1> (rows, at)
        ones = ConstantOfShape <value = float[1] {1}> (sizes)
        z = Sub(ones, x)
    }""",
    """g (float[2,3] x) => (float[] y, float[] z, int64[] counts) {
        at = NonZero(x)
        pairs = Transpose(at)
        y = GatherND(x, pairs)
        z, first, back, counts = Unique(y)
    }""",
    """g (float[1,2,4,4] x) => (float[] y)
    <float[2,2,1,1] w = {1, 2, 3, 4}, float[2] k = {1, 2}, float[4] twice = {1, 1, 2, 2},
     int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, float low = {0}, float high = {6}> {
        padded = Pad(x, pads)
        sums = Conv(padded, w, k)
        normal = BatchNormalization(sums, k, k, k, k)
        clipped = Clip(normal, low, high)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (clipped)
        large = Resize <mode = "linear"> (pooled, "", twice)
        joined = Concat <axis = 1> (large, sums)
        y = GlobalAveragePool(joined)
    }""",
    """g (float[1,3,4] x) => (float[] y)
    <float[4,2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[2] k = {1, 2}> {
        q = MatMul(x, w)
        normal = LayerNormalization(q, k, k)
        turned = Transpose <perm = [0, 2, 1]> (normal)
        scores = MatMul(q, turned)
        shares = Softmax(scores)
        y = Gelu(shares)
    }""",
    """g (float[1,2,4,4] x, float[1,5] boxes) => (float[] y) {
        y = MaxRoiPool <pooled_shape = [2, 2], spatial_scale = 0.5> (x, boxes)
    }""",
]


def _steps(*shape, dtype=np.int8):
    return (np.arange(np.prod(shape)) % 7).astype(dtype).reshape(shape)


def _between_quantizers(op, shape, weights=(), **attrs):
    """As a quantiser writes an operator. `weights` are the integers of its other operands."""
    stored = {"scale": np.float32(0.1), "zero": np.int8(3), "small": np.float32(0.01)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["a0"]),
    ]
    for i, array in enumerate(weights, 1):
        stored[f"w{i}"] = array
        scale = "small" if array.dtype == np.int32 else "scale"
        nodes.append(helper.make_node("DequantizeLinear", [f"w{i}", scale], [f"a{i}"]))
    nodes += [
        helper.make_node(op, [f"a{i}" for i in range(len(weights) + 1)], ["r"], **attrs),
        helper.make_node("Relu", ["r"], ["positive"]),
        helper.make_node("QuantizeLinear", ["positive", "scale", "zero"], ["p"]),
        helper.make_node("DequantizeLinear", ["p", "scale", "zero"], ["y"]),
    ]
    return model(nodes, {"x": np.zeros(shape, np.float32)}, ["y"], stored, opset=21)


def _quantized_groups():
    image, bias = (1, 2, 4, 4), _steps(2, dtype=np.int32)
    yield _between_quantizers("Conv", image, [_steps(2, 2, 3, 3), bias], pads=[1] * 4)
    yield _between_quantizers("Conv", image, [_steps(2, 1, 2, 2)], group=2)
    yield _between_quantizers("ConvTranspose", image, [_steps(2, 2, 2, 2), bias], strides=[2, 2])
    yield _between_quantizers("Gemm", (3, 4), [_steps(2, 4), bias], transB=1)
    yield _between_quantizers("MatMul", (2, 3, 4), [_steps(4, 2)])
    yield _between_quantizers("Add", image, [_steps(4)])
    yield _between_quantizers("Concat", image, [_steps(*image)], axis=1)
    for op in ("MaxPool", "AveragePool"):
        yield _between_quantizers(op, image, kernel_shape=[2, 2])
    for op in ("Flatten", "Softmax"):
        yield _between_quantizers(op, image)


def _microsoft_operators():
    scaling = Stored(np.float32(0.1)), Stored(np.int8(3))
    image, rows = (_steps(1, 2, 4, 4), *scaling), (_steps(3, 4), *scaling)
    weights = Stored(_steps(4, 2))
    calls = [
        ("QLinearAdd", (*rows, *rows, *scaling), {}),
        ("QLinearMul", (*rows, *rows, *scaling), {}),
        ("QLinearSoftmax", (*rows, *scaling), {"axis": 1}),
        ("QLinearSigmoid", (*rows, *scaling), {}),
        ("QLinearLeakyRelu", (*rows, *scaling), {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", (*image, *scaling), {"channels_last": 1}),
        ("QLinearAveragePool", (*image, *scaling), {"kernel_shape": [2, 2], "channels_last": 0}),
        ("QLinearReduceMean", (*image, *scaling), {"axes": [1], "keepdims": 1}),
        ("QLinearConcat", (*scaling, *rows, *rows), {"axis": -1}),
        ("QLinearWhere", (rows[0] > 2, *rows, *rows, *scaling), {}),
        ("QGemm", (*rows, weights, *scaling, None, *scaling), {"alpha": 0.5, "transB": 0}),
        ("MatMulIntegerToFloat", (rows[0], weights, scaling[0], *scaling), {}),
        ("DynamicQuantizeMatMul", (_steps(3, 4, dtype=np.float32), weights, *scaling), {}),
    ]
    for op, operands, attrs in calls:
        yield one_node(op, *operands, domain="com.microsoft", **attrs)[0]


def own_models():
    return [*map(parsed, TEXTS), *_quantized_groups(), *_microsoft_operators()]
